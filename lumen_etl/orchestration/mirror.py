"""Tells Dagster of partitions that were completed outside its runs: by the follower, or just before a crash."""

import hashlib
from typing import Any

import dagster as dg

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.orchestration import partitions
from lumen_etl.orchestration.assets import asset_tables, row_counts, upstream_of
from lumen_etl.orchestration.checks import checks_of
from lumen_etl.orchestration.names import Names
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.store.coverage.progress import read_progress
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.postgres.database import Lock
from lumen_etl.store.schema.tables import EVENTS, TableSpec


def mirror(instance: dg.DagsterInstance, names: Names, pipeline: Pipeline) -> None:
    database = pipeline.database
    with database.connect() as connection:
        # Dagster refuses a second result of one check, so two processes must not report the same partition.
        connection.execute("select pg_advisory_lock(%s, 3)", [Lock.SCHEMA.value])
        progress = read_progress(connection)
        if progress.last_ledger is None:
            return
        # The unfinished partition is not offered, since a backfill that included it could only end as failed.
        newest = (progress.follower_next or progress.last_ledger + 1) - database.partition_ledgers
        if newest >= progress.retention_floor:
            partitions.register(instance, names, database, [Span(newest, newest)])
        partitions.remove_pruned(instance, names, database, TableStatus.read(connection, EVENTS).gaps)
        for spec in asset_tables(pipeline.catalog):
            standing = TableStatus.read(connection, spec)
            held = standing.coverage.held_for_any
            large = [span for span in held if span.size + 2 >= database.partition_ledgers]
            listed = instance.get_dynamic_partitions(names.partitions)
            states = instance.get_status_by_partition(names.asset_key(spec.name), listed, names.partitions_def) or {}
            known = {key for key, state in states.items() if state}
            for key in sorted(set(partitions.keys_of(large, database.partition_ledgers)) - known):
                span = partitions.span_of(key)
                if TableStatus.read(connection, spec, span).complete == Ranges([span]):
                    partitions.register(instance, names, database, [span])
                    _report(instance, pipeline, spec, key)
                    for check in checks_of(spec):
                        passed = not check.find_bad_ledgers(connection, spec, span)
                        evaluation = dg.AssetCheckEvaluation(dg.AssetKey(spec.name), check.name, passed, partition=key)
                        instance.report_runless_asset_event(evaluation)


def _report(instance: dg.DagsterInstance, pipeline: Pipeline, spec: TableSpec, key: str) -> None:
    """Dagster judges a runless materialization stale or fresh by these tags."""
    tags = {"dagster/code_version": spec.code_version}
    for upstream in upstream_of(pipeline.catalog, spec):
        found = instance.fetch_materializations(dg.AssetRecordsFilter(dg.AssetKey(upstream), asset_partitions=[key]), 1)
        for record in found.records:
            assert record.asset_materialization
            tags[f"dagster/input_data_version/{upstream}"] = (record.asset_materialization.tags or {}).get(
                "dagster/data_version", ""
            )
            tags[f"dagster/input_event_pointer/{upstream}"] = str(record.storage_id)
    tags["dagster/data_version"] = hashlib.sha256(repr((key, tags)).encode()).hexdigest()
    span = partitions.span_of(key)
    metadata: dict[str, Any] = {"ledgers": str(span), **({} if spec.latest_of else row_counts(pipeline, spec, span))}
    instance.report_runless_asset_event(dg.AssetMaterialization(spec.name, partition=key, metadata=metadata, tags=tags))
