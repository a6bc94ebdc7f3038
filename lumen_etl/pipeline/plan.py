"""Decides what a job has to write."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from lumen_etl.pipeline.catalog import Catalog
from lumen_etl.ranges import Ranges
from lumen_etl.store.coverage import read_coverage
from lumen_etl.store.database import Connection
from lumen_etl.store.scope import Scope
from lumen_etl.store.tables import EVENTS


@dataclass(frozen=True)
class Job:
    scope: Scope
    tables: frozenset[str]
    """`events`, which stands for all the raw tables, and append tables."""
    force: bool = False


@dataclass(frozen=True)
class Step:
    scope: Scope
    plugins: frozenset[str]
    from_source: bool


def plan(connection: Connection, catalog: Catalog, job: Job) -> list[Step]:
    """Ledgers without events are read from the source. Elsewhere, plugins are built from the stored events."""
    span, contracts = job.scope.span, job.scope.contracts
    raw, plugins = read_coverage(connection, EVENTS.name, span), job.tables - {EVENTS.name}
    to_read = Ranges()
    if EVENTS.name in job.tables:
        to_read = Ranges([span]) - (Ranges() if job.force else raw.current(EVENTS.code_version, contracts))
    steps = [Step(Scope(part, contracts), plugins, from_source=True) for part in to_read]

    coverages = {name: read_coverage(connection, name, span) for name in plugins}
    behind: dict[Scope, set[str]] = defaultdict(set)
    for stored in raw.scopes(job.scope):
        for name, coverage in coverages.items():
            version = catalog.appends[name].spec.code_version
            done = Ranges() if job.force else coverage.current(version, stored.contracts)
            for part in Ranges([stored.span]) - to_read - done:
                behind[Scope(part, stored.contracts)].add(name)
    steps += [Step(scope, frozenset(names), from_source=False) for scope, names in behind.items()]
    return sorted(steps, key=lambda step: step.scope.span)


def by_segment(steps: list[Step], segment_ledgers: int) -> Iterator[Step]:
    for step in steps:
        for span in step.scope.span.split(segment_ledgers):
            yield Step(Scope(span, step.scope.contracts), step.plugins, step.from_source)
