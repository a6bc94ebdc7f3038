"""Fills the gaps in the wanted ranges, and nothing beyond them."""

import json
import time

import dagster as dg

from lumen_etl.chain.ranges import Ranges
from lumen_etl.errors import LumenError
from lumen_etl.orchestration import partitions
from lumen_etl.orchestration.assets import IngestConfig
from lumen_etl.orchestration.liveness import fail_abandoned_runs, unfinished_runs
from lumen_etl.orchestration.names import Names
from lumen_etl.orchestration.resources import pipeline_of
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.postgres.database import Lock, lock_holders
from lumen_etl.store.schema.declarations import declared_tables

_RUNS_AHEAD = 4
_FIRST_RETRY_SECS, _LAST_RETRY_SECS = 60, 6 * 3600
_LISTING_SECS = 3600


def build_gap_sensor(names: Names) -> dg.SensorDefinition:
    @dg.sensor(
        name=names.gap_sensor,
        job_name=names.tables_job,
        minimum_interval_seconds=10,
        default_status=dg.DefaultSensorStatus.RUNNING,
        required_resource_keys={names.pipeline_resource},
    )
    def fill_gaps(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Launches a run for each partition with ledgers that were asked for and are missing, newest first."""
        return _evaluate(context, names, pipeline_of(context, names))

    return fill_gaps


def _evaluate(context: dg.SensorEvaluationContext, names: Names, pipeline: Pipeline) -> dg.SensorResult:
    """Launches a run for each partition with ledgers that were asked for and are missing, newest first."""
    instance, connection, now = context.instance, pipeline.prepare_database(), time.time()
    memory = json.loads(context.cursor or '{"listed": 0, "tries": {}}')
    if now - memory["listed"] > _LISTING_SECS:
        memory["listed"] = now
        _offer_partitions(context, names, pipeline)
    fail_abandoned_runs(instance, connection)
    if pipeline.settings.rpc_url and not lock_holders(connection, Lock.FOLLOWER) and pipeline.interface_fetcher:
        pipeline.interface_fetcher.catch_up(rounds=5)
    if lock_holders(connection, Lock.BACKFILL):
        return dg.SensorResult(skip_reason="`lumen-etl backfill` is running.", cursor=json.dumps(memory))

    # A table that another process has moved to a newer version is not ours to fill.
    declared = declared_tables(connection)
    ours = [spec for spec in pipeline.catalog.specs if spec.public and declared.get(spec.name) == spec]
    gaps = Ranges.union(TableStatus.read(connection, spec).gaps for spec in ours)
    keys = partitions.keys_of(gaps, pipeline.database.partition_ledgers)
    tries = memory["tries"] = {key: memory["tries"][key] for key in keys if key in memory["tries"]}
    running = {run.tags.get("dagster/partition") for run in unfinished_runs(instance)}
    due = [key for key in reversed(keys) if key not in running and (key not in tries or now >= tries[key]["next"])]
    requests = []
    for key in due[: max(max(_RUNS_AHEAD, pipeline.settings.worker_runs) - len(running), 0)]:
        delay = min(2 * tries[key]["delay"], _LAST_RETRY_SECS) if key in tries else _FIRST_RETRY_SECS
        tries[key] = {"delay": delay, "next": now + delay}
        partitions.register(instance, names, pipeline.database, [partitions.span_of(key)])
        requests.append(
            dg.RunRequest(partition_key=key, run_config=dg.RunConfig({names.ingest_op: IngestConfig(only_gaps=True)}))
        )
    reason = None if requests else f"Waiting to fill the gaps at ledgers {gaps}." if gaps else "There are no gaps."
    return dg.SensorResult(requests, skip_reason=reason, cursor=json.dumps(memory))


def _offer_partitions(context: dg.SensorEvaluationContext, names: Names, pipeline: Pipeline) -> None:
    """Lets the UI launch a backfill of any partition up to the source's newest, before anything is indexed."""
    if pipeline.settings.lake_url and not pipeline.settings.rpc_url and not pipeline.settings.retention_ledgers:
        try:
            if extent := pipeline.sources.extent():
                partitions.register(context.instance, names, pipeline.database, [extent])
        except LumenError as error:
            context.log.warning(f"No partitions were added for the lake: {error}")
