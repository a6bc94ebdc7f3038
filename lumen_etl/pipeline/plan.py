"""Decides which ledgers a job must read from a source, and which it can build from rows that are stored already.

A scope is a span of ledgers and a set of contracts. Coverage is the record of which ledgers a table holds, and a gap
is a range of ledgers that is wanted and not held. The raw tables store events and storage changes, plugins build
append tables from them, and a latest table keeps the newest row for each key of an append table.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.store.coverage.details import read_detail_coverage
from lumen_etl.store.coverage.records import Coverage, read_coverage
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.declarations import declared_tables, raw_tables_in
from lumen_etl.store.schema.tables import CHANGES, EVENTS, TableSpec
from lumen_etl.store.write import latest


@dataclass(frozen=True)
class Job:
    """A request that some tables hold a scope."""

    scope: Scope
    tables: frozenset[str]
    """Names of append tables. The name `events` stands for all the raw tables."""
    with_state: bool = True
    """If True, storage changes and the detail tables are needed too, so ledgers that lack them are read again."""
    force: bool = False
    """If True, ledgers that the tables hold already are written again."""
    is_repair: bool = False
    """If True, the stored rows may be damaged, so they are compared by content and not by digest."""
    with_details: bool = True
    """If False, the detail tables are left out. A repair of ledgers that never had them does not add them."""


@dataclass(frozen=True)
class WriteStep:
    """A part of a job in which every ledger needs the same work."""

    scope: Scope
    plugins: frozenset[str]
    """The names of the plugin tables to build."""
    from_source: bool
    """If True, the ledgers are read from a source and the raw tables written too. If False, stored rows are read."""


def _detail_tables(connection: Connection) -> list[TableSpec]:
    return [spec for spec in raw_tables_in(connection) if spec.details]


def gap_jobs(connection: Connection, span: Span, tables: frozenset[str]) -> list[Job]:
    """Returns jobs that fill these tables' gaps in the span.

    Jobs for whole ledgers come first, then those for events alone, then those that only build plugin tables.
    """
    specs = declared_tables(connection)
    jobs = []
    if EVENTS.name in tables:
        for raw in (*_detail_tables(connection), CHANGES, EVENTS):
            jobs += [
                Job(scope, tables, with_state=raw.needs_state)
                for scope in TableStatus.read(connection, raw, span).gap_scopes()
            ]
        jobs = list(dict.fromkeys(jobs))
    tables_by_scope: dict[Scope, set[str]] = defaultdict(set)
    # A latest table also has a gap where ledgers wait to be merged into it. A job for its append table merges them.
    unmerged = [spec for spec in latest.all_latest_tables(specs.values()) if latest.is_queued(connection, [spec], span)]
    append_specs = [spec for spec in specs.values() if not spec.latest_of]
    for spec in (*append_specs, *unmerged):
        if (name := spec.latest_of or spec.name) in tables - {EVENTS.name}:
            for scope in TableStatus.read(connection, spec, span).gap_scopes():
                tables_by_scope[scope].add(name)
    return jobs + [Job(scope, frozenset(names)) for scope, names in tables_by_scope.items()]


def plan(connection: Connection, catalog: Catalog, job: Job) -> list[WriteStep]:
    """Returns the steps that write what the database lacks of the job, in ledger order.

    Ledgers that the raw tables do not hold are read from a source. For the others, each plugin table that is missing
    or out of date is built from the stored raw rows.
    """
    span, contracts = job.scope.span, job.scope.contracts
    raw_coverage = cache(lambda name: read_coverage(connection, name, span))
    plugins = job.tables - {EVENTS.name}
    to_read = Ranges()
    if EVENTS.name in job.tables:
        # Storage changes never come without their events.
        first = CHANGES if job.with_state else EVENTS
        held = Ranges() if job.force else raw_coverage(first.name).current(first.code_version, contracts)
        for raw in _detail_tables(connection) if held and job.with_state else ():
            held &= raw_coverage(raw.name).current(raw.code_version, contracts)
        to_read = Ranges([span]) - held
    scopes = [Scope(part, contracts) for part in to_read]
    if contracts and any(catalog.appends[name].mixes_contracts for name in plugins):
        details = read_detail_coverage(connection, _detail_tables(connection), span)
        scopes = [part for scope in scopes for part in _with_stored_contracts(scope, details)]
    steps = [WriteStep(scope, plugins, from_source=True) for scope in scopes]

    tables_by_scope: dict[Scope, set[str]] = defaultdict(set)
    for name in plugins if to_read.size < span.size else ():
        spec, coverage = catalog.appends[name].spec, read_coverage(connection, name, span)
        for scope in raw_coverage(spec.raw_table).scopes(job.scope.of_rows_in(spec)):
            done = Ranges() if job.force else coverage.current(spec.code_version, scope.contracts)
            for part in Ranges([scope.span]) - to_read - done:
                tables_by_scope[Scope(part, scope.contracts)].add(name)
    steps += [WriteStep(scope, frozenset(names), from_source=False) for scope, names in tables_by_scope.items()]
    return sorted(steps, key=lambda step: step.scope.span)


def _with_stored_contracts(scope: Scope, coverage: Coverage) -> list[Scope]:
    """Splits a scope under a contract filter, and adds to each part the contracts that are stored there already."""
    stored = list(coverage.scopes(Scope(scope.span)))
    widened = [Scope(part.span, part.contracts and part.contracts | scope.contracts) for part in stored]
    return widened + [Scope(span, scope.contracts) for span in Ranges([scope.span]) - coverage.stored_for_any]
