"""Checks stored rows one segment (a PostgreSQL partition) at a time, and rewrites the ledgers that are damaged.

Rows of the raw tables, which store events and storage changes, are checked against their digests (a hash kept in each
row) and optionally against the chain. A plugin's rows are checked against a rebuild from the raw rows, or like raw
rows if `--table` stored them without their inputs. Coverage is the record of which ledgers a table holds, summaries are
its stored row counts, and a scope is a span of ledgers and a set of contracts.
"""

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.errors import SourceError, UnavailableError
from lumen_etl.pipeline.encoding import EncodedBatch, Encoder
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plan import Job
from lumen_etl.pipeline.reconciliation import Reconciler
from lumen_etl.pipeline.stored_details import StoredDetails
from lumen_etl.pipeline.verify import balances, derived_data
from lumen_etl.sources.base import check_ledgers
from lumen_etl.store.audit import row_audit
from lumen_etl.store.coverage import headers, rewinds
from lumen_etl.store.coverage.records import coverage_of, read_coverage, split_into_scopes
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.rollups import audit as rollup_audit
from lumen_etl.store.schema.declarations import declared_tables, raw_tables_in
from lumen_etl.store.schema.kinds import ColumnKind
from lumen_etl.store.schema.tables import (
    ACCOUNT_CHANGES,
    CALLS,
    CHANGE_CONTEXT,
    CHANGES,
    DETAIL_TABLES,
    EVENT_CONTEXT,
    EVENTS,
    RAW_TABLES,
    TRANSACTIONS,
    TableSpec,
)
from lumen_etl.store.write import comparison, latest, summaries

_MAX_SEPARATE_REPAIRS = 20
_MAX_CHECKS = 3
_BALANCES = "sums of events and balances"
# From this protocol on, all sources give the same events. Only some have added classic and fee events before it.
UNIFORM_SINCE_PROTOCOL = 23


@dataclass
class Findings:
    """The result of checking one segment."""

    segment: Span
    bad: dict[str, Ranges] = field(default_factory=lambda: defaultdict(Ranges))
    """The damaged ledgers, by the name of a table or of some derived data, such as "summaries of events"."""
    unsourced: Ranges = field(default_factory=Ranges)
    """The ledgers that could not be compared with the chain, because no source has them."""
    other_source: Ranges = field(default_factory=Ranges)
    """The ledgers of early protocols whose rows are undamaged, and for which this source gives other events."""
    uncovered: dict[str, dict[str, Ranges]] = field(default_factory=dict)
    """The ledgers that have rows but have lost their coverage, by table and then by contract."""

    @property
    def bad_raw(self) -> Ranges:
        """The ledgers that are damaged in any raw table."""
        return Ranges.union([self.bad[_BALANCES], *(self.bad[spec.name] for spec in RAW_TABLES)])

    @property
    def by_table(self) -> list[tuple[str, Ranges]]:
        """The name and damaged ledgers of each thing that has some. An empty list means that the segment is sound."""
        return [(name, ledgers) for name, ledgers in self.bad.items() if ledgers]


class Verifier:
    """Checks and repairs the segments of a pipeline's database."""

    def __init__(self, pipeline: Pipeline, *, against_chain: bool) -> None:
        """The pipeline must be connected. With `against_chain`, raw rows are compared with a source as well."""
        self._pipeline, self._against_chain = pipeline, against_chain

    def segments(self, span: Span) -> list[Span]:
        """Returns the segments that have coverage or summaries within the span.

        Each is returned in whole, even if the span covers only a part, because a summary counts a whole segment.
        """
        database, connection = self._pipeline.database, self._pipeline.connection
        stored = Ranges.union(
            read_coverage(connection, name, span).stored_for_any for name in declared_tables(connection)
        )
        firsts = [piece.first for part in stored for piece in part.split(database.segment_ledgers)]
        return sorted(set(map(database.segment_of, [*firsts, *summaries.segments_in(connection, span)])))

    def check(self, segment: Span) -> Findings:
        """Checks one segment, and changes nothing.

        A check takes many queries, and retention or a rewrite between them would look like damage. If one of those
        happened and damage was found, the check is repeated.
        """
        for _ in range(_MAX_CHECKS):
            generation, scopes_before = rewinds.generation(self._pipeline.connection), self._raw_scopes(segment)
            found = self._check_once(segment)
            # Ledgers that the follower has added since do not count.
            earlier = Span(segment.first, max((scope.span.last for scope in scopes_before), default=segment.last))
            if not found.by_table or (
                self._raw_scopes(earlier) == scopes_before
                and rewinds.generation(self._pipeline.connection) == generation
            ):
                break
        return found

    def _raw_scopes(self, span: Span) -> list[Scope]:
        """Returns the scopes of the span that are stored in `events`, then in `storage_changes`, then in `calls`."""
        return [scope for spec in (EVENTS, CHANGES, CALLS) for scope in self._stored_scopes(spec, span)]

    def _check_once(self, segment: Span) -> Findings:
        """Checks the raw tables, then the plugins' tables, then the derived data of each table that is sound."""
        connection, found = self._pipeline.connection, Findings(segment)
        declared = list(declared_tables(connection).values())
        self._check_raw_tables(found)
        self._check_plugin_tables(declared, found)
        for spec in declared:
            if not spec.latest_of and not found.bad[spec.name]:
                found.bad |= derived_data.check(connection, spec, segment)
        for name, rollup in self._pipeline.catalog.rollups.items():
            if not any(found.bad[each.spec.name] for each in rollup.inputs):
                found.bad[name] |= rollup_audit.miscounted_ledgers(connection, rollup, segment)
        return found

    def _check_raw_tables(self, found: Findings) -> None:
        """Records the ledgers whose raw rows disagree with their digests, the chain, the summaries or the coverage."""
        connection, segment = self._pipeline.connection, found.segment
        raw_tables = raw_tables_in(connection)
        for spec in raw_tables:
            found.bad[spec.name] = row_audit.altered_ledgers(connection, spec, segment)
        if self._against_chain:
            self._compare_with_chain(found)
        is_compared = self._against_chain and not found.unsourced and not found.other_source
        for spec in raw_tables:
            self._check_counts(spec, found, is_compared=is_compared and (spec.public or spec in DETAIL_TABLES))
        found.other_source -= found.bad_raw
        if ACCOUNT_CHANGES in raw_tables and TRANSACTIONS in raw_tables:
            for span in Ranges([segment]) - found.bad_raw:
                for scope in self._stored_scopes(ACCOUNT_CHANGES, span):
                    found.bad[_BALANCES] |= balances.unbalanced_ledgers(connection, scope)

    def _check_plugin_tables(self, declared: list[TableSpec], found: Findings) -> None:
        """Records the ledgers where a plugin's table differs from a rebuild, or a latest table from its append table.

        `declared` is every table in the database. Ledgers whose raw rows are damaged are not rebuilt.
        """
        connection, segment = self._pipeline.connection, found.segment
        installed = [table.spec for table in self._pipeline.catalog.appends.values() if table.spec in declared]
        # What a hidden table keeps depends on where its batches happened to end, so only its digests are checked.
        rebuilt = [spec for spec in installed if spec.public]
        for span in Ranges([segment]) - found.bad_raw if rebuilt else ():
            tables: dict[Scope, list[TableSpec]] = defaultdict(list)
            for spec in rebuilt:
                source_table = spec.raw_table if spec.details else EVENTS.name
                if read_coverage(connection, spec.name, span).by_origin(from_source=False).entries:
                    for scope in read_coverage(connection, source_table, span).scopes(Scope(span)):
                        tables[scope].append(spec)
            for scope, specs in tables.items():
                self._compare(self._encoder(specs).from_database(scope, use_locators=False), specs, scope, found)
        self._check_tables_without_inputs(installed, found)
        for spec in (spec for spec in declared if not spec.latest_of and spec not in RAW_TABLES):
            if not spec.public and row_audit.has_checkable_digests(spec):
                found.bad[spec.name] |= row_audit.altered_ledgers(connection, spec, segment) - self._stale_ledgers(
                    spec, segment
                )
            self._check_counts(spec, found, is_compared=spec in rebuilt)
            for latest_spec in latest.latest_tables_of(declared, spec):
                for scope in coverage_of(connection, latest_spec, segment).scopes(Scope(segment)):
                    found.bad[latest_spec.name] |= row_audit.wrong_latest_ledgers(connection, latest_spec, scope)

    def _check_tables_without_inputs(self, specs: list[TableSpec], found: Findings) -> None:
        """Records where the rows that plugins built straight from a source disagree with the chain or their digests."""
        connection, tables = self._pipeline.connection, defaultdict[Scope, list[TableSpec]](list)
        for spec in specs:
            coverage = read_coverage(connection, spec.name, found.segment).by_origin(from_source=True)
            for scope in coverage.scopes(Scope(found.segment)):
                if spec.public and self._against_chain:
                    tables[scope].append(spec)
                elif not any(column.kind == ColumnKind.JSON for column in spec.columns):  # PostgreSQL rewrites JSON.
                    altered = row_audit.altered_ledgers(connection, spec, scope.span)
                    found.bad[spec.name] |= altered - self._stale_ledgers(spec, scope.span)
        for scope, compared in tables.items():
            self._compare(self._read_from_chain(scope, compared, found), compared, scope, found)

    def _check_counts(self, spec: TableSpec, found: Findings, *, is_compared: bool) -> None:
        """Records the ledgers where the table's rows disagree with its summaries, or have no coverage.

        `is_compared` says that the rows were already compared with the chain or a rebuild. If that found damage, the
        summaries are skipped, since they can only blame all of a contract's ledgers and a comparison is exact.
        """
        connection = self._pipeline.connection
        if not (is_compared and found.bad[spec.name]):
            found.bad[spec.name] |= row_audit.find_miscounts(connection, spec, found.segment).changed
        found.uncovered[spec.name] = row_audit.uncovered_ledgers(connection, spec, found.segment)
        found.bad[spec.name] |= Ranges.union(found.uncovered[spec.name].values())

    def _stored_scopes(self, spec: TableSpec, span: Span) -> list[Scope]:
        """Returns the parts of the span that the table stores, at any version, as scopes that do not overlap."""
        return list(read_coverage(self._pipeline.connection, spec.name, span).scopes(Scope(span)))

    def _stale_ledgers(self, spec: TableSpec, span: Span) -> Ranges:
        """Returns the ledgers of the span that were written by another version of the table than this one."""
        entries = read_coverage(self._pipeline.connection, spec.name, span).entries
        return Ranges.union(entry.ledgers for entry in entries if entry.version != spec.code_version)

    def _encoder(self, specs: Sequence[TableSpec]) -> Encoder:
        pipeline = self._pipeline
        plugins = pipeline.catalog.needed_for(spec.name for spec in specs)
        return Encoder(pipeline.database, pipeline.constants, specs, plugins, stores_inputs=not plugins)

    def _compare_with_chain(self, found: Findings) -> None:
        """Reads the segment's stored ledgers from a source again, and records where the raw tables differ.

        The context tables store what contracts outside a scope did in its operations, so their rows depend on the
        scope. They are compared by the scopes of `storage_changes`.
        """
        tables: dict[Scope, list[TableSpec]] = defaultdict(list)
        for scope in self._stored_scopes(EVENTS, found.segment):
            tables[scope].append(EVENTS)
        for scope in self._stored_scopes(CHANGES, found.segment):
            tables[scope].append(CHANGES)
            if scope.contracts:
                tables[scope] += EVENT_CONTEXT, CHANGE_CONTEXT
        for spec in raw_tables_in(self._pipeline.connection):
            for scope in self._stored_scopes(spec, found.segment) if spec.details else ():
                tables[scope].append(spec)
        for scope, specs in tables.items():
            self._compare(self._read_from_chain(scope, specs, found), specs, scope, found)

    def _read_from_chain(self, scope: Scope, specs: Sequence[TableSpec], found: Findings) -> Generator[EncodedBatch]:
        """Yields the rows that the sources give for these tables. Ledgers that they lack go in `found.unsourced`."""
        pipeline, (first, last) = self._pipeline, scope.span
        while first <= last:
            try:
                source, span = pipeline.sources.pick(Span(first, last), with_state=True)
            except UnavailableError as error:
                found.unsourced |= Ranges([(first, error.through)])
                first = error.through + 1
                continue
            part = Scope(span, scope.contracts)
            reconciler = Reconciler.read(pipeline.database, pipeline.connection, part, has_state=True)
            details = StoredDetails.read(pipeline.database, pipeline.connection, part, list(specs))
            with closing(source.read(part)) as ledgers:
                checked_ledgers = check_ledgers(ledgers, pipeline.settings.max_protocol)
                yield from self._encoder(specs).from_source(
                    checked_ledgers, scope.contracts, [reconciler.for_comparing, details.for_comparing]
                )
            first = span.last + 1

    def _compare(
        self, batches: Generator[EncodedBatch], specs: Sequence[TableSpec], scope: Scope, found: Findings
    ) -> None:
        """Records the ledgers whose stored rows differ from the expected ones in `batches`. Stale ones are skipped."""
        connection = self._pipeline.connection
        coverages = {spec: read_coverage(connection, spec.name, scope.span) for spec in specs}
        with closing(batches):
            for batch in batches:
                if batch.headers:
                    headers.check(connection, batch.headers)
                early = Ranges.of(h.sequence for h in batch.headers if (h.protocol or 0) < UNIFORM_SINCE_PROTOCOL)
                for spec, whole_coverage in coverages.items():
                    coverage = whole_coverage.by_origin(from_source=bool(batch.headers))
                    rows = batch.rows.get(spec.name)
                    for stored in coverage.scopes(Scope(batch.span, scope.contracts)):
                        if current := coverage.current(spec.code_version, stored.contracts) & Ranges([stored.span]):
                            if spec.name in batch.failures:
                                raise batch.failures[spec.name]
                            differing = (
                                comparison.differing_ledgers(connection, spec, stored, rows.data if rows else None)
                                & current
                            )
                            excused = Ranges() if spec in DETAIL_TABLES else differing & early
                            found.bad[spec.name] |= differing - excused
                            found.other_source |= excused

    def repair(self, found: Findings) -> None:
        """Rewrites what a check found damaged: raw rows from a source, and everything else from the raw rows.

        Readers of the feed get a rewind for the rows that change, as they do after any rewrite.
        """
        segment, catalog, reread = found.segment, self._pipeline.catalog, _coalesce_if_many(found.bad_raw)
        chosen_jobs = list(self._chosen_raw_jobs(found))
        reread -= Ranges(job.scope.span for job in chosen_jobs) - self._wanted_whole(segment)
        for job in (*self._reread_jobs(reread, found), *chosen_jobs):
            self._require_complete_source(job.scope, found)
            self._run_job(job)
        # This comes before the rebuilds, because they use the locators of events.
        for spec in raw_tables_in(self._pipeline.connection):
            derived_data.restore(self._pipeline.connection, spec, segment)
        for name, ledgers in found.by_table:
            if name in catalog.appends or name in catalog.latests:
                for span in _coalesce_if_many(ledgers - reread):
                    self._run_job(Job(Scope(span), catalog.select([name]), force=True, is_repair=True))
        for name, spec in declared_tables(self._pipeline.connection).items():
            # The rows of a plugin that is not installed could not be repaired.
            has_sound_rows = name in catalog.appends or not found.bad.get(name)
            if spec not in RAW_TABLES and not spec.latest_of and has_sound_rows:
                derived_data.restore(self._pipeline.connection, spec, segment)
        for name, rollup in catalog.rollups.items():
            if found.bad.get(name):
                rollup_audit.repair(self._pipeline.connection, self._pipeline.database, rollup, segment)

    def _run_job(self, job: Job) -> None:
        """Runs the job, and raises if it left anything out."""
        if problems := self._pipeline.run(job).problems:
            raise problems[0]

    def _chosen_raw_jobs(self, found: Findings) -> Iterator[Job]:
        """Yields a job for the damaged ledgers of each raw table that `--table` chose. It stores only that table."""
        for spec in raw_tables_in(self._pipeline.connection):
            for span in _coalesce_if_many(found.bad[spec.name]):
                for scope in split_into_scopes(TableStatus.read(self._pipeline.connection, spec, span).chosen):
                    yield Job(scope, frozenset([spec.name]), spec.needs_state, True, is_repair=True, with_inputs=False)

    def _wanted_whole(self, segment: Span) -> Ranges:
        """Returns the segment's ledgers that are wanted with every table, for any contract."""
        events = TableStatus.read(self._pipeline.connection, EVENTS, segment)
        return Ranges.union(ledgers - events.chosen.get(key, Ranges()) for key, ledgers in events.wanted.items())

    def _reread_jobs(self, ledgers: Ranges, found: Findings) -> Iterator[Job]:
        """Yields jobs that read these ledgers again, each for the contracts that were stored or lost their coverage."""
        tables = self._pipeline.catalog.everything
        for span in ledgers:
            with_state = bool(self._stored_scopes(CHANGES, span) or found.uncovered[CHANGES.name])
            for scope in self._stored_scopes(EVENTS, span):
                yield from self._by_details(Job(scope, tables, with_state, force=True, is_repair=True), found)
        if lost := found.uncovered[EVENTS.name]:
            for span in _coalesce_if_many(Ranges.union(lost.values())):
                # An event without a contract is only kept when every contract is.
                scope = Scope(span, frozenset() if "" in lost else frozenset(lost))
                with_state = bool(self._stored_scopes(CHANGES, span) or found.uncovered[CHANGES.name])
                yield from self._by_details(Job(scope, tables, with_state, force=True, is_repair=True), found)

    def _by_details(self, job: Job, found: Findings) -> Iterator[Job]:
        """Splits a job so that it writes the detail tables only in the ledgers that have any of their rows."""
        connection, span = self._pipeline.connection, job.scope.span
        had_them = Ranges()
        for spec in (spec for spec in raw_tables_in(connection) if spec.details):
            had_them |= read_coverage(connection, spec.name, span).stored_for_any
            had_them |= Ranges.union(found.uncovered[spec.name].values()) & Ranges([span])
        for ledgers, with_details in ((had_them, True), (Ranges([span]) - had_them, False)):
            for part in ledgers:
                yield replace(job, scope=Scope(part, job.scope.contracts), with_details=with_details)

    def _require_complete_source(self, scope: Scope, found: Findings) -> None:
        """Raises if a repair of the scope would lose stored events of an early protocol, as the source lacks them."""
        connection = self._pipeline.connection
        if (early := row_audit.before_protocol(connection, scope.span, UNIFORM_SINCE_PROTOCOL)) is None:
            return
        with closing(self._read_from_chain(Scope(early, scope.contracts), [EVENTS], found)) as batches:
            for batch in batches:
                rows, part = batch.rows.get(EVENTS.name), Scope(batch.span, scope.contracts)
                if lacking := comparison.ledgers_with_unexpected_rows(
                    connection, EVENTS, part, rows.data if rows else None
                ):
                    raise SourceError(
                        f"this source lacks events that are stored for ledgers {lacking}, because sources differ "
                        f"before protocol {UNIFORM_SINCE_PROTOCOL}; repair them from the source that they came from"
                    )


def _coalesce_if_many(ledgers: Ranges) -> Ranges:
    """Returns the ranges as they are if they are few, and otherwise one range from the first ledger to the last."""
    return ledgers if len(list(ledgers)) <= _MAX_SEPARATE_REPAIRS else ledgers.hull
