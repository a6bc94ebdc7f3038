"""Implements `backfill`, which indexes a range of ledgers from a source.

A scope is a span of ledgers and a set of contracts. A selector, such as a factory, chooses contracts by a rule.
"""

from contextlib import suppress

from rich.filesize import decimal

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.cli.execution import execute_steps
from lumen_etl.cli.pipelines import find_sources, open_pipeline
from lumen_etl.cli.progress import console, showing_progress
from lumen_etl.cli.status.selectors import describe_selectors
from lumen_etl.config.settings import Settings
from lumen_etl.errors import ChainError, ConfigError, LumenError, MissingLedgerError, SourceError, UnavailableError
from lumen_etl.orchestration import partitions
from lumen_etl.orchestration.assets import IngestConfig
from lumen_etl.orchestration.cancellation import request_of_command
from lumen_etl.orchestration.runs import backfilling
from lumen_etl.pipeline import disk
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plan import Job, WriteStep, gap_jobs, plan
from lumen_etl.pipeline.report import Report
from lumen_etl.pipeline.table_choice import job_for, with_companions
from lumen_etl.sources.choice import Sources
from lumen_etl.sources.dates import parse_bound, resolve_span
from lumen_etl.sources.rpc import TIP_SKEW
from lumen_etl.store.coverage.chosen import read_chosen
from lumen_etl.store.coverage.groups import groups_in, name_of
from lumen_etl.store.coverage.members import expand, expand_again, resolve_keys
from lumen_etl.store.coverage.notices import hole_advice
from lumen_etl.store.coverage.progress import read_progress
from lumen_etl.store.coverage.records import read_coverage
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.coverage.surveys import unsurveyed_ledgers
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.tables import EVENTS


def run_backfill(settings: Settings, start: str, end: str, *, force: bool) -> None:
    """Indexes from `start` to `end`, each a ledger or a date. `force` also redoes the ledgers that are stored."""
    bounds = parse_bound(start, is_end=False), parse_bound(end, is_end=True)
    sources = find_sources(settings)
    span = resolve_span(sources, *bounds)
    with open_pipeline(settings, sources) as pipeline:
        with_companions(pipeline.catalog, settings.tables)  # This refuses an unknown name before a long survey.
        scope = Scope(span, expand(pipeline.prepare_database(), settings.selection))
        if groups_in(scope.contracts) and not settings.worker_runs:  # Otherwise each worker surveys its own partition.
            scope = _survey(pipeline, scope)
        floor = read_progress(pipeline.connection).retention_floor
        if settings.retention_ledgers and scope.span.first < floor:
            console.print(f"Ledgers below {floor} will reach latest tables and webhooks; then retention drops them.")
        job = job_for(pipeline.catalog, sources, scope, settings.tables, force=force)
        steps = plan(pipeline.connection, pipeline.catalog, job)
        if to_read := [step.scope for step in steps if step.from_source]:
            _check_last_ledger(sources, to_read[-1].span.last)
            _check_disk_space(pipeline, to_read)
        partitions.keys_of([scope.span], pipeline.database.partition_ledgers)  # This refuses too many partitions.
        pipeline.record_table_versions(job.tables)
        config = IngestConfig(
            from_ledger=scope.span.first,
            to_ledger=scope.span.last,
            contract_ids=sorted(settings.contract_ids),
            factory_ids=sorted(settings.factory_ids),
            wasm_hashes=sorted(settings.wasm_hashes),
            tables=list(settings.tables),
            force=force,
        )
        nothing_to_do = f"Ledgers {scope.span} are covered already; --force redoes them."
        # The lock comes before the request, or else the sensor would take the wanted ledgers for gaps of its own.
        with (
            backfilling(pipeline.database) as lock_connection,
            request_of_command(pipeline.database, job),
            pipeline.fetching_interfaces(),
        ):
            # Retention may have dropped ledgers since the first plan, and the request has made those wanted again.
            steps = plan(pipeline.connection, pipeline.catalog, job)
            execute_steps(pipeline, lock_connection, job, steps, config, nothing_to_do)
            _fill_gaps_of_new_members(pipeline, lock_connection, job)
        for line in describe_selectors(pipeline.connection, settings.selection):
            print(line)
        if pipeline.interface_fetcher:
            pipeline.interface_fetcher.catch_up()
        named = [spec for spec in pipeline.catalog.specs if spec.name in settings.tables]
        for advice in hole_advice([TableStatus.read(pipeline.connection, spec) for spec in named or [EVENTS]]):
            print(advice)


def _survey(pipeline: Pipeline, scope: Scope) -> Scope:
    """Finds the contracts that the scope's selectors match in its ledgers, and returns the scope with them."""
    connection, selectors = pipeline.connection, [group.selector for group in groups_in(scope.contracts)]
    if unsurveyed := unsurveyed_ledgers(connection, selectors, scope.span):
        _check_last_ledger(pipeline.sources, scope.span.last)
        partitions.keys_of([scope.span], pipeline.database.partition_ledgers)  # This refuses too many partitions.
        console.print(f"Looking for the chosen contracts in {unsurveyed.size:,} ledgers.")
    first, last = scope.span
    # The backfill reports a source's error itself, after storing the ledgers before it.
    with showing_progress(pipeline.surveyor, unsurveyed.size), suppress(SourceError, ChainError):
        while first <= last:
            source, span = pipeline.sources.pick(Span(first, last), with_state=True)
            first = pipeline.surveyor.survey(connection, source, span, selectors).last + 1
    pipeline.surveyor.on_progress = lambda ledgers, events: None
    return Scope(scope.span, expand_again(connection, scope.contracts))


def _fill_gaps_of_new_members(pipeline: Pipeline, lock_connection: Connection, job: Job) -> None:
    """Fills the gaps in which the job's selectors are stored, but not for the contracts that were found later.

    That includes the tables which an earlier `--table` chose. Ledgers that this process's sources lack stay gaps.
    """
    selectors, attempted = {group.selector for group in groups_in(job.scope.contracts)}, list[WriteStep]()
    job = Job(job.scope, pipeline.catalog.everything)
    while selectors:
        connection, partly_stored = pipeline.prepare_database(), Ranges()
        keys = resolve_keys(connection, selectors).values()
        for name in {EVENTS.name, *read_chosen(connection)}:
            entries = read_coverage(connection, name).entries
            older = (e for e in entries if name_of(e.contract) in selectors and e.contract not in keys)
            partly_stored |= Ranges.union(entry.ledgers for entry in older)
        extent = pipeline.sources.extent() if partly_stored else None
        spans = partly_stored & Ranges([extent] if extent else [])
        jobs = [one for span in spans for one in gap_jobs(connection, span, job.tables)]
        if (steps := [step for one in jobs for step in plan(connection, pipeline.catalog, one)]) in ([], attempted):
            return
        console.print(f"Reading ledgers {spans} again, for contracts that were found after they were stored.")
        pipeline.totals, attempted = Report(), steps
        execute_steps(pipeline, lock_connection, job, steps, IngestConfig(only_gaps=True), "")


def _check_last_ledger(sources: Sources, last: int) -> None:
    """Raises if `last` is beyond the sources' ledgers, so that a mistyped --to is not recorded as wanted."""
    if sources.is_extracted(last):
        return
    if sources.rpc and not sources.lake_stands_in(last):
        if last > (tip := sources.poll().latest_ledger) + TIP_SKEW:
            raise ConfigError(f"ledger {last} has not closed yet; the RPC server is at {tip}")
        return
    try:
        sources.header(last)
    except (MissingLedgerError, UnavailableError) as error:
        if (extent := sources.extent()) is None or not extent.first <= last <= extent.last:
            raise MissingLedgerError(f"{error}" + (f" (it holds ledgers {extent})" if extent else "")) from None
    except LumenError:
        pass  # The backfill reports this error itself, after storing the ledgers before it.


def _check_disk_space(pipeline: Pipeline, scopes: list[Scope]) -> None:
    """Prints the estimated size of the scopes. Raises if that is over twice the private server's free space."""
    estimate = disk.estimate_bytes(pipeline.sources, scopes, pipeline.settings, pipeline.catalog)
    ledgers = sum(scope.span.size for scope in scopes)
    console.print(f"{ledgers:,} ledgers of {pipeline.sources.network} to read; about {decimal(estimate)} on disk.")
    if cluster := pipeline.database.cluster:
        free = disk.free_bytes(cluster.folder)
        if estimate > 2 * free:
            raise ConfigError(
                f"that cannot fit in the {decimal(free)} free in {cluster.folder}. Narrow the range, "
                "choose with --contract, --wasm or --table, or set LUMEN_HOME or DATABASE_URL to somewhere larger"
            )
