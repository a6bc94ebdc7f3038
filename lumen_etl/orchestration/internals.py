"""The only module that uses parts of Dagster which are not in its public API.

Each function here exists because Dagster 1.13 has no public way to do its job. `tests/orchestration/test_internals.py`
keeps such uses out of every other module, and fails when a new Dagster changes something that is used here.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import dagster as dg
from dagster._core.definitions.reconstruct import ReconstructableRepository
from dagster._core.storage.event_log.schema import DynamicPartitionsTable
from dagster._core.storage.event_log.sql_event_log import SqlEventLogStorage
from dagster._core.storage.noop_compute_log_manager import NoOpComputeLogManager as NoOpComputeLogManager
from dagster._core.storage.tags import PARTITION_NAME_TAG as PARTITION_NAME_TAG
from dagster._core.storage.tags import WILL_RETRY_TAG
from dagster._core.workspace.context import WorkspaceProcessContext
from dagster._core.workspace.load_target import WorkspaceFileTarget
from dagster._grpc.types import ExecuteRunArgs
from dagster._serdes import unpack_value

if TYPE_CHECKING:
    from sqlalchemy import Connection
    from starlette.types import ASGIApp

# The module behind the `dagster-daemon` script, which need not be on PATH.
DAEMON_MODULE = "dagster._daemon"


class RunError(NamedTuple):
    """An error that a run wrote to its own log."""

    message: str
    has_cause: bool
    """True if the error wraps another one, whose message is then the one given here."""
    is_interruption: bool
    """True if a signal or a cancellation stopped the step."""


def load_instance(home: Path) -> dg.DagsterInstance:
    """Opens the instance of a folder. The public `DagsterInstance.get` can only read DAGSTER_HOME."""
    return dg.DagsterInstance.from_config(str(home))


def add_run_tags(instance: dg.DagsterInstance, run_id: str, tags: Mapping[str, str]) -> None:
    instance.add_run_tags(run_id, tags)


def fail_run(instance: dg.DagsterInstance, run: dg.DagsterRun, reason: str) -> None:
    instance.report_run_failed(run, reason)


def cancel_run(instance: dg.DagsterInstance, run_id: str) -> bool:
    """Asks a run to stop, and ends it at once if no process has started it. Returns False if it is over already."""
    run = instance.get_run_by_id(run_id)
    if run is None or run.is_finished:
        return False
    instance.report_run_canceling(run)
    if run.status != dg.DagsterRunStatus.STARTED:
        instance.report_run_canceled(run)
    return True


def instance_of_launcher(launcher: Any) -> dg.DagsterInstance:
    return cast(dg.DagsterInstance, launcher._instance)


def will_retry(run: dg.DagsterRun) -> bool:
    """Returns whether the instance's `run_retries` setting allows another attempt after this failed run."""
    return run.tags.get(WILL_RETRY_TAG) == "true"


def run_errors(instance: dg.DagsterInstance, run: dg.DagsterRun) -> list[RunError]:
    """Returns the errors of a run's steps and resources. A run whose process was killed has none."""
    failure_types = {dg.DagsterEventType.STEP_FAILURE, dg.DagsterEventType.RESOURCE_INIT_FAILURE}
    errors = []
    for entry in instance.all_logs(run.run_id, failure_types):
        if error := getattr(entry.get_dagster_event().event_specific_data, "error", None):
            _class_name, _, message = (error.cause or error).message.partition(": ")
            is_interruption = error.cls_name == dg.DagsterExecutionInterruptedError.__name__
            errors.append(RunError(message.strip(), bool(error.cause), is_interruption))
    return errors


def launch_run(
    instance: dg.DagsterInstance,
    module: str,
    job_name: str,
    assets: frozenset[dg.AssetKey],
    run_config: Mapping[str, object],
    partition: str,
    retry_of: dg.DagsterRun | None,
) -> str:
    """Hands a run of a job in `module.defs` straight to the instance's run launcher, and returns the run's id.

    The public ways to launch a run all need a web server or a daemon.
    """
    repository = ReconstructableRepository.for_module(module, "defs")
    job = repository.get_reconstructable_job(job_name).get_subset(asset_selection=assets)
    run = instance.create_run_for_job(
        job.get_definition(),
        run_config=run_config,
        tags={PARTITION_NAME_TAG: partition},
        asset_selection=assets,
        job_code_origin=job.get_python_origin(),
        parent_run_id=retry_of.run_id if retry_of else None,
        root_run_id=(retry_of.root_run_id or retry_of.run_id) if retry_of else None,
    )
    return instance.launch_run(run.run_id, None).run_id  # type: ignore[arg-type]


def run_id_of_task(task_arguments: Mapping[str, Any]) -> str:
    """Returns the id of the run that a Celery task of dagster-celery's launcher executes."""
    return unpack_value(task_arguments["execute_job_args_packed"], ExecuteRunArgs).run_id


@contextmanager
def web_application(instance: dg.DagsterInstance, workspace_file: Path) -> Iterator["ASGIApp"]:
    """Yields Dagster's UI and GraphQL API as an ASGI application. `dagster-webserver` accepts no middleware."""
    from dagster_webserver.app import create_app_from_workspace_process_context  # Only one process needs it.

    workspace = WorkspaceFileTarget(paths=[str(workspace_file)])
    with WorkspaceProcessContext(instance, workspace, version=dg.__version__) as context:
        yield create_app_from_workspace_process_context(context)


def append_partitions(instance: dg.DagsterInstance, name: str, keys: Sequence[str]) -> None:
    """Puts these dynamic partitions at the end of the list in this order, whether or not they exist already.

    The public API can only move a partition by deleting it first, and a run that starts at that moment fails.
    """
    table = DynamicPartitionsTable
    with _event_log_transaction(instance) as connection:
        connection.execute(table.delete().where(table.c.partitions_def_name == name, table.c.partition.in_(keys)))
        connection.execute(table.insert(), [{"partitions_def_name": name, "partition": key} for key in keys])


@contextmanager
def _event_log_transaction(instance: dg.DagsterInstance) -> Iterator["Connection"]:
    with cast(SqlEventLogStorage, instance.event_log_storage).index_transaction() as connection:
        yield connection
