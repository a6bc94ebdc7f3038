"""Runs launched from the command line. They are recorded like any other, and need no daemon."""

import uuid
from collections.abc import Iterable

import dagster as dg

from lumen_etl.errors import LumenError
from lumen_etl.orchestration.assets import STEP, IngestConfig, build_assets
from lumen_etl.orchestration.liveness import fail_abandoned_runs, liveness_tag
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.store.database import Lock

_JOB = "command_line"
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
    with pipeline.database.connect() as connection:
        connection.execute("select pg_advisory_lock_shared(%s, 0)", [Lock.BACKFILL.value])
        fail_abandoned_runs(instance, connection)
        for key in keys:
            try:
                run_id = str(uuid.uuid4())
                job.execute_in_process(run_config, instance, key, run_id=run_id, tags=liveness_tag(run_id))
            except dg.Failure as failure:
                if isinstance(failure.__cause__, LumenError):
                    raise failure.__cause__ from None
            except dg.DagsterExecutionInterruptedError:
                raise KeyboardInterrupt from None
