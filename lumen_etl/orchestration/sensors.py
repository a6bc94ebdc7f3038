"""The sensor that keeps Dagster's view of the database current, and launches runs to fill gaps.

A gap is a ledger that is wanted and not held. The sensor never loads a ledger that nobody asked for.
"""

import time
from itertools import groupby

import dagster as dg
import msgspec

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.errors import LumenError
from lumen_etl.orchestration import internals, partitions
from lumen_etl.orchestration.assets import IngestConfig
from lumen_etl.orchestration.cancellation import settle_requests
from lumen_etl.orchestration.graph import asset_tables
from lumen_etl.orchestration.liveness import fail_abandoned_runs, unfinished_runs
from lumen_etl.orchestration.locks import DagsterLock
from lumen_etl.orchestration.mirror import mirror
from lumen_etl.orchestration.names import Names
from lumen_etl.orchestration.resources import pipeline_of
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.store.coverage.followed import record_followed_contracts
from lumen_etl.store.coverage.progress import read_progress
from lumen_etl.store.coverage.scope import EVERY_CONTRACT
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.postgres.database import Connection, Lock, lock_holders
from lumen_etl.store.schema.declarations import declared_tables

_MAX_UNFINISHED_RUNS = 4  # WORKER_RUNS raises it.
_FIRST_RETRY_SECS, _LAST_RETRY_SECS = 60, 6 * 3600
_LIST_LAKE_EVERY_SECS = 3600
_MIRROR_SECS = 5
_MIN_PARTITIONS_TO_SHARE_A_RUN = 10


class _Retry(msgspec.Struct):
    """When a partition whose gap outlasted its run may be launched again."""

    delay: float
    next: float


class _Cursor(msgspec.Struct):
    """What the sensor keeps between ticks, as JSON."""

    listed_lake_at: float = msgspec.field(default=0, name="listed")
    retries: dict[str, _Retry] = msgspec.field(default_factory=dict, name="tries")
    """By partition key."""
    grouped: list[str] = []
    """The keys of the unfinished runs that store several partitions."""


def build_gap_sensor(names: Names) -> dg.SensorDefinition:
    @dg.sensor(
        name=names.gap_sensor,
        job_name=names.tables_job,
        minimum_interval_seconds=10,
        default_status=dg.DefaultSensorStatus.RUNNING,
        required_resource_keys={names.pipeline_resource},
    )
    def fill_gaps(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Keeps the partitions' states current, and launches a run for each partition with a gap, newest first."""
        pipeline, cursor = pipeline_of(context, names), msgspec.json.decode(context.cursor or "{}", type=_Cursor)
        instance, connection = context.instance, pipeline.prepare_database()
        if time.time() - cursor.listed_lake_at > _LIST_LAKE_EVERY_SECS:
            cursor.listed_lake_at = time.time()
            _offer_lake(context, names, pipeline)
        fail_abandoned_runs(instance, connection)
        # The runs are listed before the requests are settled, so that a run which is canceled in between still counts.
        running = {run.tags.get(internals.PARTITION_NAME_TAG) for run in _ingest_runs(instance, names, pipeline)}
        is_command_running = bool(lock_holders(connection, Lock.BACKFILL))
        settle_requests(instance, connection)
        _stand_in_for_follower(pipeline, connection)
        # Waiting for another process's mirror could outlast the time that Dagster gives a tick.
        if DagsterLock.MIRROR not in lock_holders(connection, Lock.SCHEMA):
            mirror(instance, names, pipeline, _MIRROR_SECS)
        if is_command_running or lock_holders(connection, Lock.BACKFILL):
            requests, skip_reason = list[dg.RunRequest](), "`lumen-etl backfill` is running."
        else:
            requests, skip_reason = _request_runs(instance, names, pipeline, running, cursor)
        return dg.SensorResult(requests, None if requests else skip_reason, msgspec.json.encode(cursor).decode())

    return fill_gaps


def _ingest_runs(instance: dg.DagsterInstance, names: Names, pipeline: Pipeline) -> list[dg.DagsterRun]:
    """Returns the unfinished runs that write our tables. A team's other runs must not hold back the gaps."""
    tables = {names.asset_key(spec.name) for spec in asset_tables(pipeline.catalog)}
    return [
        run
        for run in unfinished_runs(instance)
        if run.job_name in (names.tables_job, names.command_job) or tables & internals.assets_of_run(instance, run)
    ]


def _request_runs(
    instance: dg.DagsterInstance, names: Names, pipeline: Pipeline, running: set[str | None], cursor: _Cursor
) -> tuple[list[dg.RunRequest], str]:
    """Returns the runs to launch, and the reason to give if there are none. It updates the cursor's retries."""
    connection, now = pipeline.connection, time.time()
    # A table that another process has moved to another version is left to that process.
    declared, tables = declared_tables(connection), asset_tables(pipeline.catalog)
    statuses = [TableStatus.read(connection, spec) for spec in tables if declared.get(spec.name) == spec]
    gaps, size = Ranges.union(status.gaps for status in statuses), pipeline.database.partition_ledgers
    keys = partitions.keys_of(gaps, size)
    retries = cursor.retries = {key: cursor.retries[key] for key in keys if key in cursor.retries}
    whole_gaps = Ranges.union(status.gaps_where(is_chosen=False).get(EVERY_CONTRACT, Ranges()) for status in statuses)
    counts = _partitions_by_run(keys, size, {*partitions.keys_of(whole_gaps, size), *retries}, running, cursor)
    due = [key for key in reversed(counts) if key not in running and (key not in retries or now >= retries[key].next)]
    free_places = max(_MAX_UNFINISHED_RUNS, pipeline.settings.worker_runs) - len(running)
    # A run loads the plugins again. Naming the assets keeps it from building one that the UI does not have yet.
    assets = [names.asset_key(spec.name) for spec in tables]
    requests = []
    for key in due[: max(free_places, 0)]:
        if instance.has_dynamic_partition(names.partitions, key):  # Otherwise the next mirror lists it.
            delay = min(2 * retries[key].delay, _LAST_RETRY_SECS) if key in retries else _FIRST_RETRY_SECS
            retries[key] = _Retry(delay, now + delay)
            config = IngestConfig(only_gaps=True, partitions=counts[key]).run_config(names)
            cursor.grouped += [key] * (counts[key] > 1)
            requests.append(dg.RunRequest(partition_key=key, run_config=config, asset_selection=assets))
    return requests, f"Waiting to fill the gaps at ledgers {gaps}." if gaps else "There are no gaps."


def _partitions_by_run(
    keys: list[str], size: int, alone: set[str], running: set[str | None], cursor: _Cursor
) -> dict[str, int]:
    """Returns the key of each run that would fill these partitions' gaps, with the number of partitions that it stores.

    Many gaps in one block of partitions share a run, unless one must run `alone`: it lacks whole ledgers, or its last
    run left it. A block gets no further run while such a shared one is unfinished.
    """

    def block_of(key: str) -> int:
        return partitions.span_of(key).first // (size * partitions.SPARSE_PARTITIONS_PER_RUN)

    cursor.grouped = [key for key in cursor.grouped if key in running]
    busy_blocks, counts = set(map(block_of, cursor.grouped)), dict[str, int]()
    for block, of_block in groupby(keys, block_of):
        if block in busy_blocks:
            continue
        if len(members := list(of_block)) >= _MIN_PARTITIONS_TO_SHARE_A_RUN and alone.union(running).isdisjoint(
            members
        ):
            first, last = partitions.span_of(members[0]), partitions.span_of(members[-1])
            counts[members[0]] = (last.last - first.last) // size + 1
        else:
            counts |= dict.fromkeys(members, 1)
    return counts


def _stand_in_for_follower(pipeline: Pipeline, connection: Connection) -> None:
    """Does two of the follower's jobs while there is none: naming the followed contracts, and fetching interfaces."""
    if lock_holders(connection, Lock.FOLLOWER):
        return
    if read_progress(connection).follower_next is None:
        record_followed_contracts(connection, pipeline.settings.selection)
    if pipeline.settings.rpc_url and pipeline.interface_fetcher:
        pipeline.interface_fetcher.catch_up(rounds=5)


def _offer_lake(context: dg.SensorEvaluationContext, names: Names, pipeline: Pipeline) -> None:
    """Lists the lake's partitions, so that the UI can backfill them. Of a very long lake it lists the newest."""
    settings, database = pipeline.settings, pipeline.database
    if settings.retention_ledgers:  # Retention would drop the ledgers, and the mirror would unlist their partitions.
        return
    try:
        sources = pipeline.sources
        if extent := sources.extent() if sources.extract else sources.lake and sources.lake.extent():
            oldest_offered = extent.last - (partitions.MAX_OFFERED - 1) * database.partition_ledgers
            partitions.register(
                context.instance, names, database, [Span(max(extent.first, oldest_offered), extent.last)]
            )
    except LumenError as error:
        context.log.warning(f"No partitions were added for the lake: {error}")
