"""Runs launched from the command line. They are recorded like any other, and need no daemon."""

import secrets
from collections.abc import Iterable

import dagster as dg

from lumen_etl.errors import LumenError
from lumen_etl.orchestration.assets import STEP, IngestConfig, build_assets
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.store.database import Connection, Lock, lock_holders

UNFINISHED = [
    dg.DagsterRunStatus.QUEUED,
    dg.DagsterRunStatus.NOT_STARTED,
    dg.DagsterRunStatus.STARTING,
    dg.DagsterRunStatus.STARTED,
]

_JOB = "command_line"
_COMMAND_TAG = "lumen/command"
_QUIET = {"console": {"config": {"log_level": "CRITICAL"}}}


def run_partitions(
    instance: dg.DagsterInstance, pipeline: Pipeline, keys: Iterable[str], tables: Iterable[str], config: IngestConfig
) -> None:
    """A run for each partition. The pipeline's totals say how they went; only an error that ends a job stops them."""
    job = dg.Definitions(
        assets=[build_assets(pipeline.catalog)],
        jobs=[dg.define_asset_job(_JOB, dg.AssetSelection.assets(*tables))],
        resources={"pipeline": pipeline},
    ).resolve_job_def(_JOB)
    run_config = {"ops": {STEP: {"config": config.model_dump(exclude_none=True)}}, "loggers": _QUIET}
    command = secrets.randbits(31)
    with pipeline.database.connect() as connection:
        connection.execute("select pg_advisory_lock(%s, %s)", [Lock.BACKFILL.value, command])
        fail_abandoned_runs(instance, connection)
        for key in keys:
            try:
                job.execute_in_process(run_config, instance, key, tags={_COMMAND_TAG: str(command)})
            except dg.Failure as failure:
                if isinstance(failure.__cause__, LumenError):
                    raise failure.__cause__ from None
            except dg.DagsterExecutionInterruptedError:
                raise KeyboardInterrupt from None


def fail_abandoned_runs(instance: dg.DagsterInstance, connection: Connection) -> None:
    """A killed command cannot end its own run, which Dagster would show as running for ever."""
    unfinished = instance.get_runs(dg.RunsFilter(statuses=UNFINISHED))
    alive = lock_holders(connection, Lock.BACKFILL)
    for run in unfinished:
        if _COMMAND_TAG in run.tags and int(run.tags[_COMMAND_TAG]) not in alive:
            instance.report_run_failed(run, "The command that launched this run was killed.")
