"""Builds the assets of all the tables. They share one step, so that each batch of ledgers is decoded only once."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import dagster as dg
from pydantic import Field

from lumen_etl.chain.addresses import is_contract
from lumen_etl.chain.ranges import Span
from lumen_etl.chain.selectors import is_wasm_choice, selection_of
from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError, LumenError, PluginError, SourceError, StoreError
from lumen_etl.orchestration import cancellation
from lumen_etl.orchestration.checks import checks_of, without_partition
from lumen_etl.orchestration.contents import PartitionContents
from lumen_etl.orchestration.graph import asset_spec, asset_tables, job_table
from lumen_etl.orchestration.mirror import mirror_run
from lumen_etl.orchestration.names import Names
from lumen_etl.orchestration.partitions import is_key, key_of, span_from, span_of
from lumen_etl.orchestration.resources import pipeline_of
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plan import Job, gap_jobs
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.pipeline.report import Report
from lumen_etl.pipeline.table_choice import job_for, with_companions
from lumen_etl.store.coverage.chosen import read_chosen
from lumen_etl.store.coverage.groups import groups_in
from lumen_etl.store.coverage.members import expand
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.schema.tables import EVENTS, TableSpec

warnings.filterwarnings("ignore", category=dg.PreviewWarning)  # Checks with partitions are a preview feature.


_FROM_SETTINGS = ["CONTRACT_IDS"]
_TABLES_FROM_SETTINGS = ["TABLES"]


class IngestConfig(dg.Config):
    """What a run stores of its partition."""

    # No default is None, because the launchpad would then leave that field out. None is accepted as the default.
    from_ledger: int | None = Field(default=0, description="Leave out the ledgers before this one.")
    to_ledger: int | None = Field(
        default=0, description="Leave out the ledgers after this one. With 0, go as far as the source does."
    )
    contract_ids: list[str] | None = Field(
        default=_FROM_SETTINGS,
        description="Store only these contracts. [] is every contract, and [CONTRACT_IDS] is what the settings choose.",
    )
    factory_ids: list[str] | None = Field(
        default=[],
        description="Store these contracts and those that they deploy, in place of what the settings choose.",
    )
    wasm_hashes: list[str] | None = Field(
        default=[], description="Store the contracts that run these WASM hashes, or `any`, in the same way."
    )
    tables: list[str] | None = Field(
        default=_TABLES_FROM_SETTINGS,
        description="Store only these tables, without their inputs. [] is all, and [TABLES] is those of that setting.",
    )
    force: bool = Field(default=False, description="Redo the ledgers that are held already.")
    only_gaps: bool = Field(
        default=False, description="Fill what was asked for earlier and is missing, and nothing else."
    )
    partitions: int = Field(
        default=1, description="Store this many partitions, from the run's own on. The others turn green without a run."
    )

    def selection(self, settings: Settings) -> frozenset[str]:
        """Returns the addresses and selectors to store. Empty means every contract."""
        is_default, factories = self.contract_ids in (None, _FROM_SETTINGS), self.factory_ids or []
        named = [] if is_default else self.contract_ids or []
        hashes = [wasm_hash.lower() for wasm_hash in self.wasm_hashes or []]
        for field, addresses in (("contract_ids", named), ("factory_ids", factories)):
            if wrong := [address for address in addresses if not is_contract(address)]:
                raise ConfigError(f"{field}: {wrong[0]!r} is not a contract address")
        if wrong := [wasm_hash for wasm_hash in hashes if not is_wasm_choice(wasm_hash)]:
            raise ConfigError(f"wasm_hashes: {wrong[0]!r} is neither `any` nor a WASM hash")
        return selection_of(named, factories, hashes) or (settings.selection if is_default else frozenset())

    def run_config(self, names: Names) -> dict[str, Any]:
        return {"ops": {names.ingest_op: {"config": self.model_dump()}}}


class UnloadedTables(NamedTuple):
    """Tables that the database has and no working plugin declares. They stay assets, which fail with the reason."""

    tables: list[TableSpec]
    reason: str


def build_assets(names: Names, catalog: Catalog, unloaded: UnloadedTables | None = None) -> dg.AssetsDefinition:
    unloaded_tables, load_error = unloaded or UnloadedTables([], "")
    tables = [*asset_tables(catalog), *unloaded_tables]

    @dg.multi_asset(
        name=names.ingest_op,
        specs=[asset_spec(names, catalog, spec) for spec in tables],
        check_specs=[check.spec(names, spec) for spec in tables for check in checks_of(spec)],
        can_subset=True,
        required_resource_keys={names.pipeline_resource},
        # With no backfill policy, each partition has its own run. A run for a range would lose the checks' partitions.
    )
    def ingest(context: dg.AssetExecutionContext, config: IngestConfig) -> Iterator[Any]:
        pipeline = pipeline_of(context, names)
        key = _partition_key(context, pipeline.database.partition_ledgers)
        selected = [spec for spec in tables if names.asset_key(spec.name) in context.selected_asset_keys]
        problems: list[LumenError] = []
        fatal = None
        if loaded := [spec for spec in selected if spec not in unloaded_tables]:
            assert key
            span = span_from(key, max(config.partitions, 1), pipeline.database.partition_ledgers)
            report, fatal = _write(context, pipeline, config, span, loaded)
            yield from _outcomes(
                context, names, pipeline, loaded, report, is_cut_short=bool(fatal or report.unavailable)
            )
            problems += report.problems
        for spec in tables:
            for check in checks_of(spec):
                if names.check_key(spec.name, check.name) in context.selected_asset_check_keys:
                    result = check.evaluate(pipeline.connect(), names, spec, key)
                    yield result if key else without_partition(result)
        if left_out := ", ".join(spec.name for spec in selected if spec in unloaded_tables):
            problems.append(PluginError(f"{left_out} could not be built: {load_error}"))
        if fatal:
            problems.append(fatal)
        if problems:
            raise dg.Failure("\n".join(map(str, problems))) from fatal

    return ingest


def _partition_key(context: dg.AssetExecutionContext, size: int) -> str | None:
    """Returns the run's partition key, or None for a run of checks alone, which the UI launches with no partition."""
    if not context.has_partition_key:
        if context.selected_asset_keys:
            raise dg.Failure("Choose a partition to materialize.")
        return None
    key: str = context.partition_key
    if not is_key(key, size):
        raise dg.Failure(f"A partition is {size} ledgers from a multiple of {size}, such as {key_of(size, size)}.")
    return key


def _write(
    context: dg.AssetExecutionContext, pipeline: Pipeline, config: IngestConfig, partition: Span, specs: list[TableSpec]
) -> tuple[Report, LumenError | None]:
    """Writes the tables. Returns what was written, and the error that stopped every table, if there was one."""
    report, tables = Report(), frozenset(map(job_table, specs))
    try:
        connection = pipeline.prepare_database()
        if config.only_gaps:
            for job in gap_jobs(connection, partition, tables):
                report.add(pipeline.run(job))
        elif job_asked := _requested_job(pipeline, config, partition, tables):
            with cancellation.request_of_run(context, pipeline.database, job_asked):
                report.add(pipeline.run(job_asked))
    except StoreError as error:
        raise dg.Failure(str(error)) from error  # Without the database, there is nothing to report.
    except LumenError as error:
        return report, error
    return report, None


def _requested_job(pipeline: Pipeline, config: IngestConfig, partition: Span, tables: frozenset[str]) -> Job | None:
    """Returns the job that the run's config asks for, or None if it asks only for other partitions or tables."""
    contracts = expand(pipeline.connection, config.selection(pipeline.settings))
    first, last = config.from_ledger or 0, config.to_ledger or partition.last
    if config.to_ledger and first > last:
        raise ConfigError(f"from_ledger {first} is after to_ledger {last}")
    span = Span(max(first, partition.first), min(last, partition.last))
    if span.size < 1:
        return None
    names = pipeline.settings.tables if config.tables in (None, _TABLES_FROM_SETTINGS) else config.tables or ()
    if names:
        with_companions(pipeline.catalog, names)  # This refuses an unknown name.
        names = pipeline.catalog.without_views(names)
        names = [spec.name for spec in pipeline.catalog.specs if spec.name in names and job_table(spec) in tables]
        if not names and EVENTS.name in tables:
            return None
    if EVENTS.name not in tables and not names:
        has_events = TableStatus.read(pipeline.connection, EVENTS, span).coverage.entries
        if not has_events and tables.isdisjoint(read_chosen(pipeline.connection, span)):
            raise ConfigError(f"ledgers {span} have no events to build from yet; materialize `events` too")
        return Job(Scope(span, contracts), tables, force=config.force)
    available = span if config.to_ledger else pipeline.sources.clip(span)
    if available.size < 1:
        raise SourceError(f"the source has none of the ledgers {span}")
    if names:
        return job_for(pipeline.catalog, pipeline.sources, Scope(available, contracts), names, force=config.force)
    with_state = pipeline.sources.gives_state or bool(groups_in(contracts))
    return Job(Scope(available, contracts), tables, with_state, config.force)


def _outcomes(
    context: dg.AssetExecutionContext,
    names: Names,
    pipeline: Pipeline,
    specs: list[TableSpec],
    report: Report,
    *,
    is_cut_short: bool,
) -> Iterator[dg.MaterializeResult[None] | dg.AssetObservation]:
    """Yields a materialization for each table that stored what was asked, and an observation for each other table.

    Dagster fails a backfill and skips the downstream assets unless there is a materialization, so a partly filled
    partition gets one too. The mirror then takes that partition's green away.
    """
    key, connection = context.partition_key, pipeline.connect()
    has_incomplete, lines = False, []
    for spec in specs:
        contents = PartitionContents.read(connection, spec, span_of(key))
        written = report.tables[spec.latest_of or spec.name]
        metadata = contents.metadata(connection, pipeline.database) | {"compared with before": written.comparison}
        if not spec.latest_of:
            metadata["rows written"] = written.rows
        lines.append(f"{spec.name}: holds {contents.summary}; {written.comparison}")
        has_incomplete |= not contents.is_complete
        asset = names.asset_key(spec.name)
        if written.error or report.tables[spec.name].error or (is_cut_short and not contents.is_complete):
            yield dg.AssetObservation(asset, "The run could not store all that was asked.", metadata, key)
        else:
            yield dg.MaterializeResult(asset_key=asset, metadata=metadata)
    context.log.info("\n".join(lines))
    # A job also writes tables that were not selected: the other raw tables, and an append table's latest tables.
    job_tables, selected = set(map(job_table, specs)), {spec.name for spec in specs}
    also_written = [s for s in asset_tables(pipeline.catalog) if job_table(s) in job_tables and s.name not in selected]
    if has_incomplete or also_written:
        mirror_run(context.instance, names, pipeline, key, specs, also_written)
