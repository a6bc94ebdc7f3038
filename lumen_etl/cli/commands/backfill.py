"""Implements `backfill`, which indexes a range from a source, and `rebuild`, which redoes plugins' tables.

Both plan their writes, and then execute them as one Dagster run for each partition (a fixed range of ledgers), or for
many if only some contracts or tables are stored. A scope is a span of ledgers and a set of contracts. A latest table
keeps the newest row for each key of an append table.
"""

import math
import os
import signal
import time
from collections.abc import Generator
from contextlib import closing, suppress

import psycopg
import typer
from rich.filesize import decimal

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.cli.pipelines import find_sources, open_indexed, open_pipeline
from lumen_etl.cli.progress import console, showing_progress
from lumen_etl.cli.status.selectors import describe_selectors
from lumen_etl.config.settings import Settings
from lumen_etl.errors import ChainError, ConfigError, LumenError, MissingLedgerError, SourceError, UnavailableError
from lumen_etl.orchestration import partitions
from lumen_etl.orchestration.assets import IngestConfig
from lumen_etl.orchestration.cancellation import request_of_command
from lumen_etl.orchestration.command_instance import open_command_instance
from lumen_etl.orchestration.graph import asset_tables, job_table
from lumen_etl.orchestration.liveness import fail_abandoned_runs
from lumen_etl.orchestration.mirror import mirror
from lumen_etl.orchestration.runs import backfilling, run_partitions
from lumen_etl.orchestration.worker_runs import RunOutcome, run_on_workers
from lumen_etl.pipeline import disk
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plan import Job, WriteStep, gap_jobs, plan
from lumen_etl.pipeline.report import Report
from lumen_etl.pipeline.table_choice import job_for
from lumen_etl.sources.choice import Sources
from lumen_etl.sources.dates import parse_bound, resolve_span
from lumen_etl.sources.rpc import TIP_SKEW
from lumen_etl.store.coverage.groups import groups_in, name_of
from lumen_etl.store.coverage.members import expand, expand_again, resolve_keys
from lumen_etl.store.coverage.notices import hole_advice
from lumen_etl.store.coverage.progress import read_progress
from lumen_etl.store.coverage.records import ALL_LEDGERS, read_coverage, read_pruned
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.coverage.surveys import unsurveyed_ledgers
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.publishing import publishing
from lumen_etl.store.rollups import queue as rollup_queue
from lumen_etl.store.rollups import recounting
from lumen_etl.store.schema.declarations import forget_extensions
from lumen_etl.store.schema.tables import EVENTS

_RUNS_PER_WORKER = 4


def run_backfill(settings: Settings, start: str, end: str, *, force: bool) -> None:
    """Indexes from `start` to `end`, each a ledger or a date. `force` also redoes the ledgers that are stored."""
    bounds = parse_bound(start, is_end=False), parse_bound(end, is_end=True)
    sources = find_sources(settings)
    span = resolve_span(sources, *bounds)
    with open_pipeline(settings, sources) as pipeline:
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
            _execute(pipeline, lock_connection, job, steps, config, nothing_to_do)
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

    Those that this process's sources lack stay gaps.
    """
    selectors, attempted = {group.selector for group in groups_in(job.scope.contracts)}, list[WriteStep]()
    while selectors:
        connection, partly_stored = pipeline.prepare_database(), Ranges()
        for name in job.chosen or [EVENTS.name]:
            entries = read_coverage(connection, name).entries
            keys = resolve_keys(connection, selectors).values()
            older = (e for e in entries if name_of(e.contract) in selectors and e.contract not in keys)
            partly_stored |= Ranges.union(entry.ledgers for entry in older)
        extent = pipeline.sources.extent() if partly_stored else None
        spans = partly_stored & Ranges([extent] if extent else [])
        jobs = [one for span in spans for one in gap_jobs(connection, span, job.tables)]
        if (steps := [step for one in jobs for step in plan(connection, pipeline.catalog, one)]) in ([], attempted):
            return
        console.print(f"Reading ledgers {spans} again, for contracts that were found after they were stored.")
        pipeline.totals, attempted = Report(), steps
        _execute(pipeline, lock_connection, job, steps, IngestConfig(only_gaps=True), "")


def run_rebuild(settings: Settings, table: str | None, *, force: bool) -> None:
    """Rebuilds a table and those built from it, or with None every plugin table. `force` also redoes current rows."""
    with open_indexed(settings) as pipeline:
        catalog = pipeline.catalog
        rollups = frozenset(name for name in catalog.rollups if table in (None, name))
        chosen = catalog.select({table} - rollups) if table else frozenset(catalog.appends)
        if EVENTS.name in chosen:
            raise ConfigError("events come from the chain; redo them with `lumen-etl backfill --force`")
        job = Job(Scope(ALL_LEDGERS), catalog.dependants(chosen), force=force)
        if force and table:
            with pipeline.database.connect() as connection:
                forget_extensions(connection, job.tables)
        pipeline.record_table_versions(job.tables | rollups, insist=True)
        pipeline.wait_for_readers(job.tables | rollups)
        if force:
            with publishing(pipeline.connection):
                for name in rollups:
                    rollup_queue.enqueue_history(pipeline.connection, catalog.rollups[name].spec)
        is_recounting = recounting.has_work(pipeline.connection, [catalog.rollups[name] for name in rollups])
        no_steps = "The rollups are up to date now." if is_recounting else "Nothing is stale or missing."
        with backfilling(pipeline.database) as lock_connection:
            steps, config = (
                plan(pipeline.connection, catalog, job),
                IngestConfig(contract_ids=[], tables=[], force=force),
            )
            _require_source(settings, steps)
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            _execute(pipeline, lock_connection, job, steps, config, no_steps)
        _report_what_needs_a_source(pipeline, {name for step in steps for name in step.plugins})


def _require_source(settings: Settings, steps: list[WriteStep]) -> None:
    """Raises if a rebuild must read ledgers again, and no source was named. It never reads a public one unasked."""
    if not settings.names_a_source and (to_read := [step for step in steps if step.from_source]):
        names = ", ".join(sorted({name for step in to_read for name in step.plugins}))
        raise ConfigError(
            f"--table stored ledgers {Ranges(step.scope.span for step in to_read)} of {names} without their inputs; "
            "give --extract, --lake or --rpc to read those again"
        )


def _report_what_needs_a_source(pipeline: Pipeline, rebuilt: set[str]) -> None:
    """Prints the backfills that would finish what a rebuild of the `rebuilt` tables could not.

    A rebuild reads only stored events. So it cannot build ledgers that are missing, or redo a latest table's rows
    from ledgers that retention has dropped.
    """
    connection = pipeline.connection
    if gaps := TableStatus.read(connection, EVENTS).gaps:
        first, last = next(iter(gaps))
        print(f"Ledgers {gaps} are not stored. Start with `lumen-etl backfill --from {first} --to {last}`.")
    for spec in (spec for spec in pipeline.catalog.latests.values() if spec.latest_of in rebuilt):
        assert spec.latest_of
        dropped = (
            read_pruned(connection, spec.latest_of).stored_for_any - TableStatus.read(connection, spec).states.held
        )
        for first, last in dropped.hull:
            print(
                f"{spec.name} keeps its earlier rows from ledgers {dropped}, which retention has dropped. "
                f"To redo them too, run `lumen-etl backfill --from {first} --to {last}`."
            )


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


def _execute(
    pipeline: Pipeline,
    lock_connection: Connection,
    job: Job,
    steps: list[WriteStep],
    config: IngestConfig,
    nothing_to_do: str,
) -> None:
    """Executes the steps as Dagster runs, here or on workers, and prints the outcome. Exits with 1 if a table failed.

    `lock_connection` is the one that `backfilling` yields. `nothing_to_do` is the message for when there are no steps.
    """
    os.nice(10)  # The follower and the API get the CPU first.
    database, started = pipeline.database, time.monotonic()
    keys = partitions.keys_of((step.scope.span for step in steps), database.partition_ledgers)
    if keys and (job.scope.contracts or job.chosen):
        count = _partitions_per_run(len(keys), pipeline.settings.worker_runs)
        keys = partitions.first_keys(keys, count, database.partition_ledgers)
        config = config.model_copy(update={"partitions": count})
    table_of = (lambda spec: spec.latest_of or spec.name) if job.chosen else job_table
    assets = [spec.name for spec in asset_tables(pipeline.catalog) if table_of(spec) in job.tables]
    dagster = open_command_instance(pipeline.settings, for_workers=bool(pipeline.settings.worker_runs))
    names = dagster.read_names()
    with dagster.instance as instance:
        fail_abandoned_runs(instance, lock_connection)
        try:
            if keys:
                partitions.register(instance, names, database, [step.scope.span for step in steps])
                mirror(instance, names, pipeline, time_limit_secs=0)  # What is stale must not look green meanwhile.
                if at_once := pipeline.settings.worker_runs:
                    outcomes = run_on_workers(instance, lock_connection, keys, assets, config, at_once)
                    _wait_for_workers(outcomes, len(keys), at_once)
                else:
                    with showing_progress(pipeline, sum(step.scope.span.size for step in steps)):
                        run_partitions(instance, names, pipeline, keys, assets, config)
            else:
                pipeline.run(job)  # This writes nothing, but it reports a table that the database refuses.
            pipeline.finish_latest_tables(job.tables, pipeline.totals)
        except LumenError:
            if config.partitions > 1:  # The run that failed may have completed other partitions than its own.
                with suppress(LumenError, psycopg.Error):
                    mirror(instance, names, pipeline)
            raise
        finally:
            _print_summary(pipeline, started)
        mirror(instance, names, pipeline)
    if not keys and not pipeline.totals.problems:
        print(nothing_to_do)
    for problem in pipeline.totals.problems:
        console.print(f"error: {problem}")
    if pipeline.totals.problems:
        raise typer.Exit(1)


def _partitions_per_run(total: int, worker_runs: int) -> int:
    """Returns how many of a sparse backfill's partitions one run stores. Each worker gets several runs, to even out."""
    runs = _RUNS_PER_WORKER * worker_runs or 1
    return min(math.ceil(total / runs), partitions.SPARSE_PARTITIONS_PER_RUN)


def _wait_for_workers(outcomes: Generator[RunOutcome], total: int, at_once: int) -> None:
    """Prints a line as each run ends, and exits with status 1 unless all `total` partitions succeed."""
    done = 0
    console.print(f"Sending {total:,} runs to `lumen-etl worker` processes, {at_once} at a time.")
    with closing(outcomes):
        for outcome in outcomes:
            if outcome.problem is None:
                done, text = done + 1, "done"
            else:
                text = f"{outcome.problem}; sending it again" if outcome.is_retried else f"error: {outcome.problem}"
            console.print(f"{done:,}/{total:,} {outcome.partition}: {text}")
    if done < total:
        raise typer.Exit(1)


def _print_summary(pipeline: Pipeline, started: float) -> None:
    """Prints the rows written to each public table, and the time taken since `started`."""
    tables = pipeline.totals.tables
    shown = [spec.name for spec in pipeline.catalog.specs if spec.public and spec.name in tables]
    for name in (name for name in shown if tables[name].rows or tables[name].redone):
        print(f"{name}: {tables[name].rows:,} rows, {tables[name].comparison}")
    if any(table.rows for table in tables.values()):
        print(f"Took {time.monotonic() - started:.1f} s.")
