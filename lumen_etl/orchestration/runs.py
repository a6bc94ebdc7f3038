"""Executes a command's runs in the command's own process. Dagster records them like any other, with no daemon."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import dagster as dg

from lumen_etl.errors import LumenError
from lumen_etl.orchestration import partitions
from lumen_etl.orchestration.assets import IngestConfig, build_assets
from lumen_etl.orchestration.liveness import liveness_tag
from lumen_etl.orchestration.mirror import mirror
from lumen_etl.orchestration.names import Names
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.store.postgres.database import Connection, Database, Lock


def run_config(names: Names, config: IngestConfig, log_level: str) -> dict[str, object]:
    return config.run_config(names) | {"loggers": {"console": {"config": {"log_level": log_level}}}}


@contextmanager
def backfilling(database: Database) -> Iterator[Connection]:
    """Holds the lock that tells the sensor to leave the gaps to this command, and yields the lock's connection."""
    with database.connect() as connection:
        connection.execute("select pg_advisory_lock_shared(%s, 0)", [Lock.BACKFILL.value])
        try:
            yield connection
        except Exception:
            # A crash of PostgreSQL loses Dagster's last records, which makes Dagster raise misleading errors.
            # This statement then raises the true cause.
            connection.execute("")
            raise


def run_partitions(
    instance: dg.DagsterInstance,
    names: Names,
    pipeline: Pipeline,
    keys: Iterable[str],
    tables: Iterable[str],
    config: IngestConfig,
) -> None:
    """Executes a run for each key in turn.

    An error that stops every table, such as a source's, is raised. Other problems are left in `pipeline.totals`.
    """
    selection = dg.AssetSelection.assets(*map(names.asset_key, tables))
    job = dg.Definitions(
        assets=[build_assets(names, pipeline.catalog)],
        jobs=[dg.define_asset_job(names.command_job, selection)],
        resources={names.pipeline_resource: pipeline},
    ).resolve_job_def(names.command_job)
    quiet_config = run_config(names, config, "CRITICAL")
    for number, key in enumerate(keys):
        if number and config.partitions > 1:  # The run before has reported only the first of its partitions.
            mirror(instance, names, pipeline)
        if not instance.has_dynamic_partition(names.partitions, key):  # Someone has deleted it in the UI.
            partitions.register(instance, names, pipeline.database, [partitions.span_of(key)])
        run_id = str(uuid.uuid4())
        try:
            job.execute_in_process(quiet_config, instance, key, run_id=run_id, tags=liveness_tag(run_id))
        except dg.Failure as failure:
            if isinstance(failure.__cause__, LumenError):
                raise failure.__cause__ from None
        except dg.DagsterExecutionInterruptedError:
            raise KeyboardInterrupt from None
