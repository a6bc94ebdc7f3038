"""Checks stored rows a segment at a time, and redoes the ledgers that fail."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

from lumen_etl.errors import UnavailableError
from lumen_etl.pipeline.encoding import EncodedBatch, Encoder
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plan import Job
from lumen_etl.ranges import Ranges, Span
from lumen_etl.sources.base import checked
from lumen_etl.store import audit, chain, comparison, latest
from lumen_etl.store.coverage import read_coverage
from lumen_etl.store.schema import declared_tables
from lumen_etl.store.scope import Scope
from lumen_etl.store.tables import CHANGES, EVENTS, RAW_TABLES, TableSpec

_MAX_SEPARATE_REPAIRS = 20


@dataclass
class Findings:
    bad: dict[str, Ranges] = field(default_factory=lambda: defaultdict(Ranges))
    """By table."""
    unsourced: Ranges = field(default_factory=Ranges)
    """Ledgers that the source does not have."""

    @property
    def bad_raw(self) -> Ranges:
        return Ranges.union(self.bad[spec.name] for spec in RAW_TABLES)

    @property
    def by_table(self) -> list[tuple[str, Ranges]]:
        return [(name, ledgers) for name, ledgers in self.bad.items() if ledgers]


class Verifier:
    def __init__(self, pipeline: Pipeline, *, against_chain: bool) -> None:
        self._pipeline, self._against_chain = pipeline, against_chain

    def segments(self, span: Span) -> list[Span]:
        """Whole ones, since summaries are of whole segments."""
        database = self._pipeline.database
        held = Ranges.union(e.ledgers for e in read_coverage(self._pipeline.connection, EVENTS.name, span).entries)
        return sorted({database.segment_of(p.first) for part in held for p in part.split(database.segment_ledgers)})

    def check(self, segment: Span) -> Findings:
        connection, found = self._pipeline.connection, Findings()
        declared = declared_tables(connection).values()
        for spec in RAW_TABLES:
            found.bad[spec.name] = audit.altered(connection, spec, segment)
        if self._against_chain:
            for scope in self._held(EVENTS, segment):
                self._compare_with_chain(scope, found)
        for spec in RAW_TABLES:
            self._count(spec, segment, found, is_compared=self._against_chain and spec.public and not found.unsourced)
        installed = [table.spec for table in self._pipeline.catalog.appends.values()]
        # What a hidden table keeps depends on where its batches happened to end.
        rebuilt = [spec for spec in installed if spec.public and spec in declared]
        for span in Ranges([segment]) - found.bad_raw:
            for scope in self._held(EVENTS, span):
                self._compare(self._encoder(rebuilt).from_database(scope), rebuilt, scope, found)
        for spec in (spec for spec in declared if spec not in RAW_TABLES and not spec.latest_of):
            self._count(spec, segment, found, is_compared=spec in rebuilt)
            for follower in latest.followers(declared, spec):
                for scope in self._held(spec, segment):
                    found.bad[follower.name] |= audit.not_newest(connection, follower, scope)
        return found

    def _count(self, spec: TableSpec, segment: Span, found: Findings, *, is_compared: bool) -> None:
        """A comparison names the very ledgers, so it is preferred."""
        if not (is_compared and found.bad[spec.name]):
            found.bad[spec.name] |= audit.miscounted(self._pipeline.connection, spec, segment)

    def _held(self, spec: TableSpec, span: Span) -> list[Scope]:
        return list(read_coverage(self._pipeline.connection, spec.name, span).scopes(Scope(span)))

    def _encoder(self, specs: Sequence[TableSpec]) -> Encoder:
        pipeline = self._pipeline
        plugins = pipeline.catalog.needed_for(spec.name for spec in specs)
        return Encoder(pipeline.database, pipeline.constants, specs, plugins)

    def _compare_with_chain(self, scope: Scope, found: Findings) -> None:
        first, last = scope.span
        while first <= last:
            try:
                source, span = self._pipeline.sources.pick(Span(first, last), with_state=True)
            except UnavailableError as error:
                found.unsourced |= Ranges([(first, error.through)])
                first = error.through + 1
                continue
            with closing(source.read(part := Scope(span, scope.contracts))) as ledgers:
                specs, known = (EVENTS, CHANGES), checked(ledgers, self._pipeline.settings.max_protocol)
                self._compare(self._encoder(specs).from_source(known), specs, part, found)
            first = span.last + 1

    def _compare(
        self, batches: Generator[EncodedBatch], specs: Sequence[TableSpec], scope: Scope, found: Findings
    ) -> None:
        connection = self._pipeline.connection
        coverages = {spec: read_coverage(connection, spec.name, scope.span) for spec in specs}
        with closing(batches):
            for batch in batches:
                if batch.headers:
                    chain.check(connection, batch.headers)
                for spec, coverage in coverages.items():
                    rows = batch.rows.get(spec.name)
                    for held in coverage.scopes(Scope(batch.span, scope.contracts)):
                        if current := coverage.current(spec.code_version, held.contracts) & Ranges([held.span]):
                            if spec.name in batch.failures:
                                raise batch.failures[spec.name]
                            differing = comparison.unlike(connection, spec, held, rows.data if rows else None)
                            found.bad[spec.name] |= differing & current

    def repair(self, found: Findings) -> None:
        """Raw rows come from the source, and plugins' rows from those. Readers are told, as of any rewrite."""
        for job in self._repairs(found):
            if problems := self._pipeline.run(job).problems:
                raise problems[0]

    def _repairs(self, found: Findings) -> Iterator[Job]:
        catalog, reread = self._pipeline.catalog, _few(found.bad_raw)
        for span in reread:
            with_state = bool(self._held(CHANGES, span))
            for scope in self._held(EVENTS, span):
                yield Job(scope, catalog.everything, with_state, force=True, distrust=True)
        for name, ledgers in found.by_table:
            if name in catalog.appends or name in catalog.latests:
                for span in _few(ledgers - reread):
                    yield Job(Scope(span), catalog.select([name]), force=True, distrust=True)


def _few(ledgers: Ranges) -> Ranges:
    spans = list(ledgers)
    return ledgers if len(spans) <= _MAX_SEPARATE_REPAIRS else Ranges([(spans[0].first, spans[-1].last)])
