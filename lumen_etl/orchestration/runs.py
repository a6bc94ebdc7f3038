"""Runs launched from the command line. They are recorded like any other, and need no daemon."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import dagster as dg
import stamina
from dagster_shared.error import SerializableErrorInfo

from lumen_etl.errors import LumenError
from lumen_etl.orchestration import partitions
from lumen_etl.orchestration.assets import STEP, IngestConfig, build_assets
from lumen_etl.orchestration.liveness import fail_abandoned_runs, liveness_tag
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.store.postgres.database import Connection, Database, Lock

_JOB = "command_line"
# What Dagster raises for a partition that is gone before its run, and during it.
_MISSING_PARTITION = dg.DagsterUnknownPartitionError, dg.DagsterInvalidInvocationError


def run_config(config: IngestConfig, log_level: str) -> dict[str, object]:
    step = {STEP: {"config": config.model_dump(exclude_none=True)}}
    return {"ops": step, "loggers": {"console": {"config": {"log_level": log_level}}}}


@contextmanager
def backfilling(instance: dg.DagsterInstance, database: Database) -> Iterator[Connection]:
    """Meanwhile the sensor leaves the gaps alone."""
    with database.connect() as connection:
        connection.execute("select pg_advisory_lock_shared(%s, 0)", [Lock.BACKFILL.value])
        fail_abandoned_runs(instance, connection)
        try:
            yield connection
        except Exception:
            # A crash of PostgreSQL loses Dagster's last records, and is then the cause of whatever Dagster raises.
            connection.execute("")
            raise


def run_partitions(
    instance: dg.DagsterInstance, pipeline: Pipeline, keys: Iterable[str], tables: Iterable[str], config: IngestConfig
) -> None:
    """A run for each partition. The pipeline's totals say how they went; only an error that ends a job stops them."""
    job = dg.Definitions(
        assets=[build_assets(pipeline.catalog)],
        jobs=[dg.define_asset_job(_JOB, dg.AssetSelection.assets(*tables))],
        resources={"pipeline": pipeline},
    ).resolve_job_def(_JOB)
    quietly = run_config(config, "CRITICAL")
    for key in keys:
        try:
            for attempt in stamina.retry_context(on=_MISSING_PARTITION, attempts=5, timeout=None):
                with attempt:
                    if attempt.num > 1:  # Another process has retired the partition, or is putting them in order.
                        partitions.register(instance, pipeline.database, [partitions.span_of(key)])
                    run_id = str(uuid.uuid4())
                    job.execute_in_process(quietly, instance, key, run_id=run_id, tags=liveness_tag(run_id))
        except dg.Failure as failure:
            if isinstance(failure.__cause__, LumenError):
                raise failure.__cause__ from None
        except dg.DagsterExecutionInterruptedError:
            raise KeyboardInterrupt from None


def errors_of(instance: dg.DagsterInstance, run: dg.DagsterRun) -> list[SerializableErrorInfo]:
    """Those that the run itself reported, which one whose process was killed did not."""
    failures = {dg.DagsterEventType.STEP_FAILURE, dg.DagsterEventType.RESOURCE_INIT_FAILURE}
    details = (entry.get_dagster_event().event_specific_data for entry in instance.all_logs(run.run_id, failures))
    return [error for detail in details if (error := getattr(detail, "error", None))]


def is_interruption(error: SerializableErrorInfo) -> bool:
    return error.cls_name == dg.DagsterExecutionInterruptedError.__name__
