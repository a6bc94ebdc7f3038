"""Decides what a job has to write."""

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
    scope: Scope
    tables: frozenset[str]
    """`events`, which stands for all the raw tables, and append tables."""
    with_state: bool = True
    """Ledgers that have events but no storage changes are read again."""
    force: bool = False
    distrust: bool = False
    """The stored rows may be damaged, so they are compared by content and not by digest."""


@dataclass(frozen=True)
class WriteStep:
    scope: Scope
    plugins: frozenset[str]
    from_source: bool


def gap_jobs(connection: Connection, span: Span, tables: frozenset[str]) -> list[Job]:
    """Jobs for what is wanted and missing in the span: whole ledgers, then events alone, then plugins alone."""
    specs = declared_tables(connection)
    jobs = []
    if EVENTS.name in tables:
        for raw in (CHANGES, EVENTS):
            jobs += [
                Job(scope, tables, with_state=raw == CHANGES)
                for scope in TableStatus.read(connection, raw, span).gap_scopes()
            ]
    behind: dict[Scope, set[str]] = defaultdict(set)
    # A latest table's own gaps are ledgers that it has yet to merge, which any job for its append table does.
    merging = [spec for spec in latest.all_followers(specs.values()) if latest.is_queued(connection, [spec], span)]
    for spec in (*(spec for spec in specs.values() if not spec.latest_of), *merging):
        if (name := spec.latest_of or spec.name) in tables - {EVENTS.name}:
            for scope in TableStatus.read(connection, spec, span).gap_scopes():
                behind[scope].add(name)
    return jobs + [Job(scope, frozenset(names)) for scope, names in behind.items()]


def plan(connection: Connection, catalog: Catalog, job: Job) -> list[WriteStep]:
    """Ledgers without events are read from the source. Elsewhere, plugins are built from the stored events."""
    span, contracts = job.scope.span, job.scope.contracts
    raw = {spec.name: read_coverage(connection, spec.name, span) for spec in (EVENTS, CHANGES)}
    plugins = job.tables - {EVENTS.name}
    to_read = Ranges()
    if EVENTS.name in job.tables:
        deciding = CHANGES if job.with_state else EVENTS  # Storage changes never come without their events.
        to_read = Ranges([span]) - (
            Ranges() if job.force else raw[deciding.name].current(deciding.code_version, contracts)
        )
    steps = [WriteStep(Scope(part, contracts), plugins, from_source=True) for part in to_read]

    behind: dict[Scope, set[str]] = defaultdict(set)
    for name in plugins if to_read.size < span.size else ():
        spec, coverage = catalog.appends[name].spec, read_coverage(connection, name, span)
        for stored in raw[spec.raw_table].scopes(job.scope):
            done = Ranges() if job.force else coverage.current(spec.code_version, stored.contracts)
            for part in Ranges([stored.span]) - to_read - done:
                behind[Scope(part, stored.contracts)].add(name)
    steps += [WriteStep(scope, frozenset(names), from_source=False) for scope, names in behind.items()]
    return sorted(steps, key=lambda step: step.scope.span)
