"""Decides which ledgers a job must read from a source, and which it can build from rows that are stored already.

A scope is a span of ledgers and a set of contracts. Coverage is the record of which ledgers a table holds, and a gap
is a range of ledgers that is wanted and not held. The raw tables store events and storage changes, plugins build
append tables from them, and a latest table keeps the newest row for each key of an append table.
"""

from collections import defaultdict
from dataclasses import dataclass

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.store.coverage.records import read_coverage
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.store.schema.tables import CHANGES, EVENTS
from lumen_etl.store.write import latest


@dataclass(frozen=True)
class Job:
    """A request that some tables hold a scope."""

    scope: Scope
    tables: frozenset[str]
    """Names of append tables. The name `events` stands for all the raw tables."""
    with_state: bool = True
    """If True, storage changes are needed too, so ledgers that were stored with events alone are read again."""
    force: bool = False
    """If True, ledgers that the tables hold already are written again."""
    is_repair: bool = False
    """If True, the stored rows may be damaged, so they are compared by content and not by digest."""


@dataclass(frozen=True)
class WriteStep:
    """A part of a job in which every ledger needs the same work."""

    scope: Scope
    plugins: frozenset[str]
    """The names of the plugin tables to build."""
    from_source: bool
    """If True, the ledgers are read from a source and the raw tables written too. If False, stored rows are read."""


def gap_jobs(connection: Connection, span: Span, tables: frozenset[str]) -> list[Job]:
    """Returns jobs that fill these tables' gaps in the span.

    Jobs for whole ledgers come first, then those for events alone, then those that only build plugin tables.
    """
    specs = declared_tables(connection)
    jobs = []
    if EVENTS.name in tables:
        for raw in (CHANGES, EVENTS):
            jobs += [
                Job(scope, tables, with_state=raw == CHANGES)
                for scope in TableStatus.read(connection, raw, span).gap_scopes()
            ]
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
    raw_coverage = {spec.name: read_coverage(connection, spec.name, span) for spec in (EVENTS, CHANGES)}
    plugins = job.tables - {EVENTS.name}
    to_read = Ranges()
    if EVENTS.name in job.tables:
        raw_spec = CHANGES if job.with_state else EVENTS  # Storage changes never come without their events.
        held = Ranges() if job.force else raw_coverage[raw_spec.name].current(raw_spec.code_version, contracts)
        to_read = Ranges([span]) - held
    steps = [WriteStep(Scope(part, contracts), plugins, from_source=True) for part in to_read]

    tables_by_scope: dict[Scope, set[str]] = defaultdict(set)
    for name in plugins if to_read.size < span.size else ():
        spec, coverage = catalog.appends[name].spec, read_coverage(connection, name, span)
        for stored in raw_coverage[spec.raw_table].scopes(job.scope):
            done = Ranges() if job.force else coverage.current(spec.code_version, stored.contracts)
            for part in Ranges([stored.span]) - to_read - done:
                tables_by_scope[Scope(part, stored.contracts)].add(name)
    steps += [WriteStep(scope, frozenset(names), from_source=False) for scope, names in tables_by_scope.items()]
    return sorted(steps, key=lambda step: step.scope.span)
