"""Checks stored rows a segment at a time, and redoes the ledgers that fail."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.errors import SourceError, UnavailableError
from lumen_etl.pipeline.encoding import EncodedBatch, Encoder
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plan import Job
from lumen_etl.pipeline.reconciliation import Reconciler
from lumen_etl.pipeline.verify import derived_data
from lumen_etl.sources.base import check_ledgers
from lumen_etl.store.audit import row_audit
from lumen_etl.store.coverage import headers, rewinds
from lumen_etl.store.coverage.records import coverage_of, read_coverage
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.store.schema.tables import CHANGE_CONTEXT, CHANGES, EVENT_CONTEXT, EVENTS, RAW_TABLES, TableSpec
from lumen_etl.store.write import comparison, latest, summaries

_MAX_SEPARATE_REPAIRS = 20
_MAX_CHECKS = 3
# Only some sources have added classic and fee events to the ledgers of earlier protocols.
UNIFORM_SINCE_PROTOCOL = 23


@dataclass
class Findings:
    segment: Span
    bad: dict[str, Ranges] = field(default_factory=lambda: defaultdict(Ranges))
    """By table, or by what is kept about one."""
    unsourced: Ranges = field(default_factory=Ranges)
    """Ledgers that the source does not have."""
    other_source: Ranges = field(default_factory=Ranges)
    """Ledgers of early protocols whose rows are sound, and which this source tells differently."""
    uncovered: dict[str, dict[str, Ranges]] = field(default_factory=dict)
    """By table and contract, the ledgers that have rows and have lost their coverage."""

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
        database, connection = self._pipeline.database, self._pipeline.connection
        held = read_coverage(connection, EVENTS.name, span).held_for_any
        firsts = [piece.first for part in held for piece in part.split(database.segment_ledgers)]
        return sorted(set(map(database.segment_of, [*firsts, *summaries.segments_in(connection, span)])))

    def check(self, segment: Span) -> Findings:
        """A check takes many queries, so it is made again if retention or a rewrite came between them."""
        for _ in range(_MAX_CHECKS):
            generation, before = rewinds.generation(self._pipeline.connection), self._holdings(segment)
            found = self._check(segment)
            # Ledgers that the follower has added since do not count.
            earlier = Span(segment.first, max((scope.span.last for scope in before), default=segment.last))
            if not found.by_table or (
                self._holdings(earlier) == before and rewinds.generation(self._pipeline.connection) == generation
            ):
                break
        return found

    def _holdings(self, span: Span) -> list[Scope]:
        return [*self._held(EVENTS, span), *self._held(CHANGES, span)]

    def _check(self, segment: Span) -> Findings:
        connection, found = self._pipeline.connection, Findings(segment)
        declared = declared_tables(connection).values()
        appends = [spec for spec in declared if not spec.latest_of]
        for spec in RAW_TABLES:
            found.bad[spec.name] = row_audit.altered(connection, spec, segment)
        if self._against_chain:
            self._compare_with_chain(found)
        is_compared = self._against_chain and not found.unsourced and not found.other_source
        for spec in RAW_TABLES:
            self._count(spec, found, is_compared=is_compared and spec.public)
        found.other_source -= found.bad_raw

        installed = [table.spec for table in self._pipeline.catalog.appends.values() if table.spec in declared]
        # What a hidden table keeps depends on where its batches happened to end, so only its digests are checked.
        rebuilt = [spec for spec in installed if spec.public]
        for span in Ranges([segment]) - found.bad_raw if rebuilt else ():
            for scope in self._held(EVENTS, span):
                self._compare(self._encoder(rebuilt).from_database(scope, use_locators=False), rebuilt, scope, found)
        for spec in (spec for spec in appends if spec not in RAW_TABLES):
            if not spec.public and row_audit.has_checkable_digests(spec):
                found.bad[spec.name] |= row_audit.altered(connection, spec, segment) - self._stale(spec, segment)
            self._count(spec, found, is_compared=spec in rebuilt)
            for follower in latest.followers(declared, spec):
                for scope in coverage_of(connection, follower, segment).scopes(Scope(segment)):
                    found.bad[follower.name] |= row_audit.not_newest(connection, follower, scope)
        for spec in appends:
            if not found.bad[spec.name]:
                found.bad |= derived_data.check(connection, spec, segment)
        return found

    def _count(self, spec: TableSpec, found: Findings, *, is_compared: bool) -> None:
        """A comparison names the very ledgers, so it is preferred."""
        connection = self._pipeline.connection
        if not (is_compared and found.bad[spec.name]):
            found.bad[spec.name] |= row_audit.miscounted(connection, spec, found.segment).changed
        found.uncovered[spec.name] = row_audit.uncovered(connection, spec, found.segment)
        found.bad[spec.name] |= Ranges.union(found.uncovered[spec.name].values())

    def _held(self, spec: TableSpec, span: Span) -> list[Scope]:
        return list(read_coverage(self._pipeline.connection, spec.name, span).scopes(Scope(span)))

    def _stale(self, spec: TableSpec, span: Span) -> Ranges:
        entries = read_coverage(self._pipeline.connection, spec.name, span).entries
        return Ranges.union(entry.ledgers for entry in entries if entry.version != spec.code_version)

    def _encoder(self, specs: Sequence[TableSpec]) -> Encoder:
        pipeline = self._pipeline
        plugins = pipeline.catalog.needed_for(spec.name for spec in specs)
        return Encoder(pipeline.database, pipeline.constants, specs, plugins)

    def _compare_with_chain(self, found: Findings) -> None:
        """Context is what a scope leaves out, so it is compared by its own scopes, which are usually the events'."""
        tables: dict[Scope, list[TableSpec]] = defaultdict(list)
        for scope in self._held(EVENTS, found.segment):
            tables[scope] += EVENTS, CHANGES
        for scope in self._held(CHANGES, found.segment):
            if scope.contracts:
                tables[scope] += EVENT_CONTEXT, CHANGE_CONTEXT
        for scope, specs in tables.items():
            self._compare(self._from_chain(scope, specs, found), specs, scope, found)

    def _from_chain(self, scope: Scope, specs: Sequence[TableSpec], found: Findings) -> Generator[EncodedBatch]:
        pipeline, (first, last) = self._pipeline, scope.span
        while first <= last:
            try:
                source, span = pipeline.sources.pick(Span(first, last), with_state=True)
            except UnavailableError as error:
                found.unsourced |= Ranges([(first, error.through)])
                first = error.through + 1
                continue
            part = Scope(span, scope.contracts)
            reconciler = Reconciler.of(pipeline.database, pipeline.connection, part, has_state=True)
            with closing(source.read(part)) as ledgers:
                known = check_ledgers(ledgers, pipeline.settings.max_protocol)
                yield from self._encoder(specs).from_source(known, reconciler.for_comparing)
            first = span.last + 1

    def _compare(
        self, batches: Generator[EncodedBatch], specs: Sequence[TableSpec], scope: Scope, found: Findings
    ) -> None:
        connection = self._pipeline.connection
        coverages = {spec: read_coverage(connection, spec.name, scope.span) for spec in specs}
        with closing(batches):
            for batch in batches:
                if batch.headers:
                    headers.check(connection, batch.headers)
                early = Ranges.of(h.sequence for h in batch.headers if (h.protocol or 0) < UNIFORM_SINCE_PROTOCOL)
                for spec, coverage in coverages.items():
                    rows = batch.rows.get(spec.name)
                    for held in coverage.scopes(Scope(batch.span, scope.contracts)):
                        if current := coverage.current(spec.code_version, held.contracts) & Ranges([held.span]):
                            if spec.name in batch.failures:
                                raise batch.failures[spec.name]
                            differing = comparison.unlike(connection, spec, held, rows.data if rows else None) & current
                            found.bad[spec.name] |= differing - early
                            found.other_source |= differing & early

    def repair(self, found: Findings) -> None:
        """Raw rows come from the source, and all else from those. Readers are told, as of any rewrite."""
        segment, catalog, reread = found.segment, self._pipeline.catalog, _few(found.bad_raw)
        for job in self._rereads(reread, found):
            self._check_source(job.scope, found)
            self._run(job)
        for spec in RAW_TABLES:  # Before the rebuilds, which use the locators of events.
            derived_data.restore(self._pipeline.connection, spec, segment)
        for name, ledgers in found.by_table:
            if name in catalog.appends or name in catalog.latests:
                for span in _few(ledgers - reread):
                    self._run(Job(Scope(span), catalog.select([name]), force=True, distrust=True))
        for name, spec in declared_tables(self._pipeline.connection).items():
            if spec not in RAW_TABLES and not spec.latest_of and (name in catalog.appends or not found.bad.get(name)):
                derived_data.restore(self._pipeline.connection, spec, segment)

    def _run(self, job: Job) -> None:
        if problems := self._pipeline.run(job).problems:
            raise problems[0]

    def _rereads(self, ledgers: Ranges, found: Findings) -> Iterator[Job]:
        tables = self._pipeline.catalog.everything
        for span in ledgers:
            with_state = bool(self._held(CHANGES, span) or found.uncovered[CHANGES.name])
            for scope in self._held(EVENTS, span):
                yield Job(scope, tables, with_state, force=True, distrust=True)
        if lost := found.uncovered[EVENTS.name]:
            for span in _few(Ranges.union(lost.values())):
                # An event without a contract is only kept when every contract is.
                scope = Scope(span, frozenset() if "" in lost else frozenset(lost))
                with_state = bool(self._held(CHANGES, span) or found.uncovered[CHANGES.name])
                yield Job(scope, tables, with_state, force=True, distrust=True)

    def _check_source(self, scope: Scope, found: Findings) -> None:
        """Refuses to replace sound events of an early protocol from a source that lacks them."""
        connection = self._pipeline.connection
        if (early := row_audit.before_protocol(connection, scope.span, UNIFORM_SINCE_PROTOCOL)) is None:
            return
        with closing(self._from_chain(Scope(early, scope.contracts), [EVENTS], found)) as batches:
            for batch in batches:
                rows, part = batch.rows.get(EVENTS.name), Scope(batch.span, scope.contracts)
                if lacking := comparison.not_among(connection, EVENTS, part, rows.data if rows else None):
                    raise SourceError(
                        f"this source lacks events that are stored for ledgers {lacking}, because sources differ "
                        f"before protocol {UNIFORM_SINCE_PROTOCOL}; repair them from the source that they came from"
                    )


def _few(ledgers: Ranges) -> Ranges:
    return ledgers if len(list(ledgers)) <= _MAX_SEPARATE_REPAIRS else ledgers.hull
