"""The only module that uses parts of Dagster which are not in its public API.

Each function here exists because Dagster 1.13 has no public way to do its job. `tests/orchestration/test_internals.py`
keeps such uses out of every other module, and fails when a new Dagster changes something that is used here.
"""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import dagster as dg
import sqlalchemy
from dagster._core.definitions.asset_checks.asset_check_evaluation import AssetCheckEvaluationTargetMaterializationData
from dagster._core.definitions.partitions.context import partition_loading_context
from dagster._core.definitions.reconstruct import ReconstructableRepository
from dagster._core.events import StepMaterializationData
from dagster._core.instance.ref import InstanceRef
from dagster._core.instance.types import CachingDynamicPartitionsLoader
from dagster._core.instance.utils import RUNLESS_JOB_NAME, RUNLESS_RUN_ID
from dagster._core.storage.asset_check_execution_record import AssetCheckExecutionRecordStatus
from dagster._core.storage.event_log.schema import (
    AssetCheckExecutionsTable,
    AssetKeyTable,
    DynamicPartitionsTable,
    SqlEventLogStorageTable,
)
from dagster._core.storage.event_log.sql_event_log import SqlEventLogStorage
from dagster._core.storage.noop_compute_log_manager import NoOpComputeLogManager as NoOpComputeLogManager
from dagster._core.storage.partition_status_cache import AssetStatusCacheValue, get_and_update_asset_status_cache_value
from dagster._core.storage.tags import PARTITION_NAME_TAG as PARTITION_NAME_TAG
from dagster._core.storage.tags import WILL_RETRY_TAG
from dagster._core.workspace.context import WorkspaceProcessContext
from dagster._core.workspace.load_target import WorkspaceFileTarget
from dagster._grpc.types import ExecuteRunArgs
from dagster._serdes import deserialize_value, unpack_value

if TYPE_CHECKING:
    from starlette.types import ASGIApp

# The module behind the `dagster-daemon` script, which need not be on PATH.
DAEMON_MODULE = "dagster._daemon"

_CHECK_PASSED: dict[str, bool] = {
    AssetCheckExecutionRecordStatus.SUCCEEDED.value: True,
    AssetCheckExecutionRecordStatus.FAILED.value: False,
}

_MATERIALIZED = dg.DagsterEventType.ASSET_MATERIALIZATION.value
_PLANNED = dg.DagsterEventType.ASSET_MATERIALIZATION_PLANNED.value

# The mirror runs these for every table. They are built once, because that takes longer than running them.
_EVENT, _CHECK = SqlEventLogStorageTable.c, AssetCheckExecutionsTable.c
_ASSET = sqlalchemy.bindparam("asset", type_=sqlalchemy.Text)
_CACHE_ENTRY = sqlalchemy.select(AssetKeyTable.c.cached_status_data, AssetKeyTable.c.wipe_timestamp).where(
    AssetKeyTable.c.asset_key == _ASSET
)
_NEWEST_EVENTS = (
    sqlalchemy.select(_EVENT.dagster_event_type, _EVENT.partition, sqlalchemy.func.max(_EVENT.id))
    .where(_EVENT.asset_key == _ASSET, _EVENT.id > sqlalchemy.bindparam("after"))
    .where(_EVENT.dagster_event_type.in_([_MATERIALIZED, _PLANNED]))
    .group_by(_EVENT.dagster_event_type, _EVENT.partition)
)
_NEWEST_OF_PARTITION = (
    sqlalchemy.select(_EVENT.event, AssetKeyTable.c.wipe_timestamp)
    .join(AssetKeyTable, AssetKeyTable.c.asset_key == _EVENT.asset_key)
    .where(
        _EVENT.id.in_(
            sqlalchemy.select(sqlalchemy.func.max(_EVENT.id))
            .where(_EVENT.asset_key == _ASSET, _EVENT.partition == sqlalchemy.bindparam("key"))
            .where(_EVENT.dagster_event_type.in_([_MATERIALIZED, dg.DagsterEventType.ASSET_OBSERVATION.value]))
            .group_by(_EVENT.dagster_event_type)
            .correlate(None)
        )
    )
    .order_by(_EVENT.id)
)
_SAME_CHECK = _CHECK.asset_key == _ASSET, _CHECK.check_name == sqlalchemy.bindparam("check")
_CHECK_RESULTS = sqlalchemy.select(_CHECK.partition, _CHECK.execution_status).where(
    _CHECK.id.in_(sqlalchemy.select(sqlalchemy.func.max(_CHECK.id)).where(*_SAME_CHECK).group_by(_CHECK.partition))
)
_NEWEST_CHECK = (
    sqlalchemy.select(_CHECK.create_timestamp, _CHECK.execution_status)
    .where(*_SAME_CHECK)
    .order_by(_CHECK.id.desc())
    .limit(1)
)


class RunError(NamedTuple):
    """An error that a run wrote to its own log."""

    message: str
    has_cause: bool
    """True if the error wraps another one, whose message is then the one given here."""
    is_interruption: bool
    """True if a signal or a cancellation stopped the step."""


class PartitionStates(NamedTuple):
    """The keys of an asset's partitions, by the state that the UI shows. A key that is in no set is missing."""

    materialized: set[str]
    failed: set[str]
    running: set[str]


class NewestCheck(NamedTuple):
    """The newest record of an asset check."""

    created_at: datetime | None
    """None if the check has no record."""
    passed: bool | None
    """None if the check has no record, or is only planned."""


def load_instance(home: Path) -> dg.DagsterInstance:
    """Opens the instance of a folder. The public `DagsterInstance.get` can only read DAGSTER_HOME."""
    return dg.DagsterInstance.from_config(str(home))


def load_instance_without_output_capture(home: Path) -> dg.DagsterInstance:
    """Opens the instance of a folder, but leaves this process's output alone. Capturing it breaks the progress bar."""
    no_capture = {"compute_logs": {"module": __name__, "class": NoOpComputeLogManager.__name__}}
    return dg.DagsterInstance.from_ref(InstanceRef.from_dir(str(home), overrides=no_capture))


def close_instance(instance: dg.DagsterInstance) -> None:
    instance.dispose()


def storage_id(instance: dg.DagsterInstance) -> str:
    """Returns the id of the instance's storage, which is the same from every machine and DAGSTER_HOME that uses it."""
    return str(instance.run_storage.get_run_storage_id())  # type: ignore[attr-defined]


def read_notes(instance: dg.DagsterInstance, names: set[str]) -> Mapping[str, str]:
    """Returns the text that `write_note` last stored under each of these names, leaving out those that have none."""
    return instance.daemon_cursor_storage.get_cursor_values(names)


def write_note(instance: dg.DagsterInstance, name: str, text: str) -> None:
    """Stores a text in the instance's key-value table, where every process that uses the instance can read it."""
    instance.daemon_cursor_storage.set_cursor_values({name: text})


def has_storage(instance: dg.DagsterInstance, storage_class: type) -> bool:
    """Returns whether the instance's dagster.yaml names this class as its storage."""
    storage = instance.get_ref().storage_data
    return storage is not None and storage.class_name == storage_class.__name__


def is_in_memory(instance: dg.DagsterInstance) -> bool:
    return instance.is_ephemeral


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


def assets_of_run(instance: dg.DagsterInstance, run: dg.DagsterRun) -> Set[dg.AssetKey]:
    """Returns the assets that a run is to materialize. A run of a whole job names them only in its plan."""
    if run.asset_selection or not run.execution_plan_snapshot_id:
        return run.asset_selection or set()
    return instance.get_execution_plan_snapshot(run.execution_plan_snapshot_id).asset_selection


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
    with _event_log(instance).index_transaction() as connection:
        connection.execute(table.delete().where(table.c.partitions_def_name == name, table.c.partition.in_(keys)))
        connection.execute(table.insert(), [{"partitions_def_name": name, "partition": key} for key in keys])


class PartitionStatusCache:
    """The cache from which Dagster reads the colours of assets' partitions.

    An object reads the list of partitions only once, so it is meant for one pass over the assets. The public
    `get_status_by_partition` reads and hashes that whole list twice for each asset.
    """

    def __init__(self, instance: dg.DagsterInstance, partitions_def: dg.DynamicPartitionsDefinition) -> None:
        self._instance, self._partitions_def = instance, partitions_def
        self._loader = CachingDynamicPartitionsLoader(instance)
        self.listed = set(partitions_def.get_partition_keys(dynamic_partitions_store=self._loader))
        """The keys of the partitions that Dagster lists."""
        with partition_loading_context(dynamic_partitions_store=self._loader):
            list_id, none = (
                partitions_def.get_serializable_unique_identifier(),
                partitions_def.empty_subset().serialize(),
            )
        self._empty = AssetStatusCacheValue(0, list_id, none, none, none)

    def _refresh(self, asset: dg.AssetKey) -> AssetStatusCacheValue | None:
        """Adds an asset's newest events to its cache entry and returns that, or None if it has no events.

        Dagster takes up to nine queries for this. Two are enough if each planned materialization has happened and the
        asset was never wiped, so Dagster is left only the other cases.
        """
        with _event_log(self._instance).index_connection() as connection:
            text, wiped_at = connection.execute(_CACHE_ENTRY, {"asset": asset.to_string()}).first() or (None, None)
            cached = AssetStatusCacheValue.from_db_string(text) if text else None
            if not cached or cached.partitions_def_id != self._empty.partitions_def_id:
                cached = self._empty
            since = {"asset": asset.to_string(), "after": cached.latest_storage_id}
            events = connection.execute(_NEWEST_EVENTS, since).all()
        materialized = {key: event_id for kind, key, event_id in events if kind == _MATERIALIZED}
        has_unfinished = any(event_id > materialized.get(key, 0) for _, key, event_id in events)
        if wiped_at or has_unfinished or cached.earliest_in_progress_materialization_event_id:
            return get_and_update_asset_status_cache_value(self._instance, asset, self._partitions_def, self._loader)
        if not events:
            return None if cached is self._empty else cached
        caught_up = cached._replace(latest_storage_id=max(materialized.values()))
        return self._store(asset, caught_up, green=self.listed.intersection(materialized))

    def _store(
        self,
        asset: dg.AssetKey,
        cached: AssetStatusCacheValue,
        *,
        green: Set[str] = frozenset(),
        missing: Set[str] = frozenset(),
    ) -> AssetStatusCacheValue:
        """Stores and returns a cache entry with these partitions turned green, and those turned missing."""
        with partition_loading_context(dynamic_partitions_store=self._loader):
            added, removed = (
                self._partitions_def.empty_subset().with_partition_keys(keys) for keys in (green, missing)
            )
            materialized = (cached.deserialize_materialized_partition_subsets(self._partitions_def) | added) - removed
            failed = cached.deserialize_failed_partition_subsets(self._partitions_def) - added - removed
            changed = cached._replace(
                serialized_materialized_partition_subset=materialized.serialize(),
                serialized_failed_partition_subset=failed.serialize(),
            )
        self._instance.update_asset_cached_status_data(asset, changed)
        return changed

    def states(self, asset: dg.AssetKey) -> PartitionStates:
        """Returns the states of an asset's listed partitions."""
        if not (cached := self._refresh(asset)):
            return PartitionStates(set(), set(), set())
        subsets = (
            cached.deserialize_materialized_partition_subsets(self._partitions_def),
            cached.deserialize_failed_partition_subsets(self._partitions_def),
            cached.deserialize_in_progress_partition_subsets(self._partitions_def),
        )
        materialized, failed, running = (self.listed.intersection(part.get_partition_keys()) for part in subsets)
        return PartitionStates(materialized - failed - running, failed - running, running)

    def show_as_missing(self, asset: dg.AssetKey, keys: set[str]) -> None:
        """Takes these partitions out of an asset's green and red ones.

        Only Dagster+ can wipe single partitions, and wiping the asset would lose its history and fail a backfill that
        is running. Dagster rebuilds the cache from the events whenever the list of partitions changes, so this must
        then be called again.
        """
        if cached := self._refresh(asset):
            self._store(asset, cached, missing=keys)


def report_materializations(instance: dg.DagsterInstance, events: Sequence[dg.AssetMaterialization]) -> None:
    """Reports materializations of one asset without a run, in one write. The public API makes several for each."""
    now = time.time()
    wrapped = (
        dg.DagsterEvent(_MATERIALIZED, RUNLESS_JOB_NAME, event_specific_data=StepMaterializationData(one))
        for one in events
    )
    entry: Any = dg.EventLogEntry  # Its constructor has no types.
    entries = [
        entry(None, logging.INFO, "", RUNLESS_RUN_ID, now, job_name=RUNLESS_JOB_NAME, dagster_event=event)
        for event in wrapped
    ]
    _event_log(instance).store_event_batch(entries)


def newest_materializations(
    instance: dg.DagsterInstance, asset: dg.AssetKey, keys: list[str]
) -> Sequence[dg.EventLogRecord]:
    """Returns the newest materialization of each of these partitions that has one."""
    if len(keys) == 1:
        return instance.fetch_materializations(dg.AssetRecordsFilter(asset, asset_partitions=keys), 1).records
    newest = instance.get_latest_storage_id_by_partition(asset, dg.DagsterEventType.ASSET_MATERIALIZATION, set(keys))
    by_id = dg.AssetRecordsFilter(asset, storage_ids=list(newest.values()))
    return instance.fetch_materializations(by_id, len(newest)).records if newest else []


def newest_reports(instance: dg.DagsterInstance, asset: dg.AssetKey, key: str) -> list[dg.EventLogEntry]:
    """Returns a partition's newest materialization and newest observation, if it has them, with the older first.

    The public API takes four queries for this.
    """
    with _event_log(instance).index_connection() as connection:
        rows = connection.execute(_NEWEST_OF_PARTITION, {"asset": asset.to_string(), "key": key}).all()
    entries = ((deserialize_value(text, dg.EventLogEntry), wiped_at) for text, wiped_at in rows)
    return [
        entry
        for entry, wiped_at in entries
        if not wiped_at or entry.timestamp > wiped_at.replace(tzinfo=UTC).timestamp()
    ]


def replace_observation(instance: dg.DagsterInstance, observation: dg.AssetObservation) -> None:
    """Reports an observation without a run, and deletes the partition's earlier ones, which would grow for ever."""
    instance.report_runless_asset_event(observation)
    same_partition = dg.AssetRecordsFilter(observation.asset_key, asset_partitions=[str(observation.partition)])
    _newest, *earlier = instance.fetch_observations(same_partition, limit=10).records
    if ids := [record.storage_id for record in earlier if record.run_id == RUNLESS_RUN_ID]:
        with _event_log(instance).index_transaction() as connection:
            connection.execute(SqlEventLogStorageTable.delete().where(SqlEventLogStorageTable.c.id.in_(ids)))


def check_results(instance: dg.DagsterInstance, check: dg.AssetCheckKey) -> dict[str | None, bool | None]:
    """Returns whether the check last passed in each partition. None means that its last run has given no result."""
    return {partition: _CHECK_PASSED.get(status) for partition, status in _read_check(instance, _CHECK_RESULTS, check)}


def newest_check(instance: dg.DagsterInstance, check: dg.AssetCheckKey) -> NewestCheck:
    """Returns the check's newest record in any partition. It is the one that the asset graph shows."""
    ((created_at, status),) = _read_check(instance, _NEWEST_CHECK, check) or [(None, "")]
    return NewestCheck(created_at, _CHECK_PASSED.get(status))


def _read_check(instance: dg.DagsterInstance, query: sqlalchemy.Executable, check: dg.AssetCheckKey) -> Sequence[Any]:
    with _event_log(instance).index_connection() as connection:
        return connection.execute(query, {"asset": check.asset_key.to_string(), "check": check.name}).all()


def report_check(instance: dg.DagsterInstance, result: dg.AssetCheckResult, partition: str | None) -> None:
    """Reports a check's result without a run, in place of the partition's previous such result.

    Dagster has room for only one of them. It also ignores one that does not name the newest materialization.
    """
    asset, name, table = result.asset_key, result.check_name, AssetCheckExecutionsTable
    assert asset
    assert name
    with _event_log(instance).index_transaction() as connection:
        same_check = table.c.asset_key == asset.to_string(), table.c.check_name == name
        connection.execute(
            table.delete().where(*same_check, table.c.run_id == RUNLESS_RUN_ID, table.c.partition == partition)
        )
    same_partition = dg.AssetRecordsFilter(asset, asset_partitions=[partition] if partition else None)
    target = None
    for newest in instance.fetch_materializations(same_partition, limit=1).records:
        target = AssetCheckEvaluationTargetMaterializationData(
            storage_id=newest.storage_id, run_id=newest.run_id, timestamp=newest.timestamp
        )
    instance.report_runless_asset_event(
        dg.AssetCheckEvaluation(asset, name, result.passed, result.metadata, target, partition=partition)
    )


def _event_log(instance: dg.DagsterInstance) -> SqlEventLogStorage:
    return cast(SqlEventLogStorage, instance.event_log_storage)
