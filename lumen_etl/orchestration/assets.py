"""`events` and an asset for each plugin table. They are one step, so that a batch is decoded once for them all."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import dagster as dg
from pydantic import Field

from lumen_etl.chain.addresses import is_contract
from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.errors import ConfigError, LumenError, PluginError, SourceError, StoreError
from lumen_etl.orchestration.checks import checks_of
from lumen_etl.orchestration.names import Names
from lumen_etl.orchestration.partitions import is_key, key_of, span_of
from lumen_etl.orchestration.resources import pipeline_of
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plan import Job, gap_jobs
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.pipeline.report import Report
from lumen_etl.store.coverage.gaps import record_wanted
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.schema.tables import EVENTS, TableSpec
from lumen_etl.store.write import summaries

warnings.filterwarnings("ignore", category=dg.PreviewWarning)  # Partitioned checks.


class IngestConfig(dg.Config):
    from_ledger: int | None = Field(default=None, description="Start here, inside the partition.")
    to_ledger: int | None = Field(default=None, description="Stop here. Unset, the run goes as far as the source does.")
    contract_ids: list[str] | None = Field(default=None, description="Empty is every contract. Unset, CONTRACT_IDS.")
    force: bool = Field(default=False, description="Redo the ledgers that are covered already.")
    only_gaps: bool = Field(
        default=False, description="Fill what was asked for earlier and is missing, and nothing else."
    )


class UnloadedTables(NamedTuple):
    """Tables that the database has and no working plugin declares. They stay assets, which fail with the reason."""

    tables: list[TableSpec]
    reason: str


def asset_tables(catalog: Catalog) -> list[TableSpec]:
    """Upstream first."""
    specs = [EVENTS, *(table.spec for table in catalog.appends.values()), *catalog.latests.values()]
    return [spec for spec in specs if spec.public]


def upstream_of(catalog: Catalog, spec: TableSpec) -> list[str]:
    if spec == EVENTS:
        return []
    if (base := catalog.appends.get(spec.latest_of or spec.name)) is None:  # Its plugin did not load.
        return [EVENTS.name]
    return [spec.latest_of] if spec.latest_of and base.spec.public else [EVENTS.name, *base.upstream]


def build_assets(names: Names, catalog: Catalog, held_back: UnloadedTables | None = None) -> dg.AssetsDefinition:
    unloaded, reason = held_back or UnloadedTables([], "")
    tables = [*asset_tables(catalog), *unloaded]

    @dg.multi_asset(
        name=names.ingest_op,
        specs=[_asset_spec(names, catalog, spec) for spec in tables],
        check_specs=[
            dg.AssetCheckSpec(
                check.name,
                asset=names.asset_key(spec.name),
                description=check.description,
                partitions_def=names.partitions_def,
            )
            for spec in tables
            for check in checks_of(spec)
        ],
        can_subset=True,
        required_resource_keys={names.pipeline_resource},
        # No backfill policy, so a run for each partition: a run for a range would lose the checks' partitions.
    )
    def ingest(context: dg.AssetExecutionContext, config: IngestConfig) -> Iterator[Any]:
        pipeline = pipeline_of(context, names)
        if not is_key(context.partition_key, size := pipeline.database.partition_ledgers):
            raise dg.Failure(f"A partition is {size} ledgers from a multiple of {size}, such as {key_of(size, size)}.")
        partition = span_of(context.partition_key)
        selected = [spec for spec in tables if dg.AssetKey(spec.name) in context.selected_asset_keys]
        report, fatal = Report(), None
        working = [spec for spec in selected if spec not in unloaded]
        try:
            pipeline.prepare_database()
            for job in _jobs(pipeline, config, partition, catalog.select([spec.name for spec in working])):
                report.add(pipeline.run(job))
        except StoreError as error:
            raise dg.Failure(str(error)) from error
        except LumenError as error:
            fatal = error
            pipeline.prepare_database()  # A job that fails closes the connection.
        for spec in working:
            yield _outcome(context, pipeline, spec, partition, report)
        for spec in tables:
            for check in checks_of(spec):
                if dg.AssetCheckKey(dg.AssetKey(spec.name), check.name) in context.selected_asset_check_keys:
                    yield check.result(pipeline.connection, spec, partition)
        left_out = ", ".join(spec.name for spec in selected if spec in unloaded)
        load_failure = PluginError(f"{left_out} could not be built: {reason}") if left_out else None
        if problems := [*report.problems, *filter(None, [load_failure, fatal])]:
            raise dg.Failure("\n".join(map(str, problems))) from fatal

    return ingest


def _asset_spec(names: Names, catalog: Catalog, spec: TableSpec) -> dg.AssetSpec:
    columns = [dg.TableColumn(column.name, column.traits.view_type, column.description) for column in spec.view_columns]
    also = " The same ledgers' `storage_changes` are stored with them." if spec == EVENTS else ""
    return dg.AssetSpec(
        spec.name,
        description=spec.description + also,
        deps=upstream_of(catalog, spec),
        group_name=names.tables_group,
        kinds={"postgres", "python" if spec == EVENTS else "polars"},
        code_version=spec.code_version,
        partitions_def=names.partitions_def,
        skippable=True,
        metadata={"dagster/column_schema": dg.TableSchema(columns), "dagster/table_name": spec.name},
    )


def _jobs(pipeline: Pipeline, config: IngestConfig, partition: Span, tables: frozenset[str]) -> list[Job]:
    if config.only_gaps:
        return gap_jobs(pipeline.connection, partition, tables)
    contracts = pipeline.settings.contract_ids if config.contract_ids is None else frozenset(config.contract_ids)
    if wrong := [contract for contract in contracts if not is_contract(contract)]:
        raise ConfigError(f"contract_ids: {wrong[0]!r} is not a contract address")
    span = Span(max(config.from_ledger or 0, partition.first), min(config.to_ledger or partition.last, partition.last))
    if span.size < 1:
        raise ConfigError(f"from_ledger and to_ledger leave nothing of the partition {partition}")
    if EVENTS.name not in tables:
        if tables and not TableStatus.read(pipeline.connection, EVENTS, span).coverage.entries:
            raise ConfigError(f"ledgers {span} have no events to build from yet; materialize `events` too")
        return [Job(Scope(span, contracts), tables, force=config.force)]
    if config.to_ledger is None:
        asked, span = span, pipeline.sources.clip(span)
        if span.size < 1:
            raise SourceError(f"the source has none of the ledgers {asked}")
    record_wanted(pipeline.connection, Scope(span, contracts), with_state=pipeline.sources.gives_state)
    return [Job(Scope(span, contracts), tables, pipeline.sources.gives_state, config.force)]


def _outcome(
    context: dg.AssetExecutionContext, pipeline: Pipeline, spec: TableSpec, partition: Span, report: Report
) -> dg.MaterializeResult[None] | dg.AssetObservation:
    """Only a whole partition counts as materialized. Anything less is observed."""
    complete = TableStatus.read(pipeline.connection, spec, partition).complete
    written = report.tables[spec.latest_of or spec.name]
    metadata: dict[str, Any] = {"ledgers": str(complete), "compared with before": written.comparison}
    if not spec.latest_of:
        metadata |= {"rows written": written.rows, **row_counts(pipeline, spec, partition)}
    context.log.info(f"{spec.name}: holds ledgers {complete}; {written.comparison}")
    if complete == Ranges([partition]) and not written.error:
        return dg.MaterializeResult(asset_key=spec.name, metadata=metadata)
    return dg.AssetObservation(
        spec.name, description="Partly covered.", partition=context.partition_key, metadata=metadata
    )


def row_counts(pipeline: Pipeline, spec: TableSpec, partition: Span) -> dict[str, int]:
    with pipeline.database.connect() as connection:
        return {"dagster/partition_row_count": summaries.rows_in(connection, spec.name, partition, pipeline.database)}
