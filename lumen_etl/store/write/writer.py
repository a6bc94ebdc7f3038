"""Writes the rows of one scope to several tables, so that all of them change or none does.

A scope is a span of ledgers and a set of contracts, and here it lies within one segment (a PostgreSQL partition).
Rows first load into new, unindexed tables, with no lock held. A second transaction then publishes them together with
their coverage, the record of which ledgers each table holds. Many rows are swapped in as the segment itself, and few
are merged into it. That transaction also gives a few new rows to the latest tables, and queues any others for them.

The follower's rows may be stored *early*: a table at a time, while plugins still make the others. That takes the locks
at once, and makes the two transactions one.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from types import TracebackType
from typing import NamedTuple, Self

from psycopg import errors, sql

from lumen_etl.chain.headers import Header
from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.contracts.spec import Code
from lumen_etl.contracts.timeline import Observation
from lumen_etl.errors import StoreError
from lumen_etl.runtime.concurrency import CORES, ordered_map
from lumen_etl.store.coverage import headers, progress, rewinds
from lumen_etl.store.coverage.details import record_call_coverage
from lumen_etl.store.coverage.gaps import end_skips
from lumen_etl.store.coverage.records import (
    PLUGIN_SOURCE,
    Stored,
    mark_outdated,
    read_coverage,
    record_coverages,
    watched_ledgers,
)
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.interfaces import contract_versions, specs
from lumen_etl.store.interfaces.enrichment_rewinds import EnrichmentWatch
from lumen_etl.store.postgres.database import Connection, Database, Lock
from lumen_etl.store.postgres.table_locks import SHORT_LOCK_TIMEOUT, TableBusyError, lasting_lock_holders
from lumen_etl.store.publishing import publishing
from lumen_etl.store.rollups.writing import RollupWrite
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.store.schema.tables import CALLS, EVENTS, RAW_TABLES, TableSpec
from lumen_etl.store.schema.user_objects import dependents
from lumen_etl.store.write import latest, summaries
from lumen_etl.store.write.comparison import WriteOutcome
from lumen_etl.store.write.latest_share import LatestShare
from lumen_etl.store.write.loading import EncodedRows, NewRows, RejectedRowsError, rejecting_bad_rows
from lumen_etl.store.write.staging import Replacement, StoredSegment

_ROWS_WORTH_A_CONNECTION = 50_000
_MAX_INDEX_BUILDERS = 6
_SWAP_ATTEMPTS = 5
# Sorts get little memory, since one that stays in the processor's cache and then merges is faster than a large one.
SESSION_SETTINGS = """
set maintenance_work_mem = '16MB'; set work_mem = '64MB'; set default_statistics_target = 10; set jit = off;
set statement_timeout = 0; set lock_timeout = 0; set idle_in_transaction_session_timeout = 0;
set default_transaction_isolation = 'read committed'
"""


class InputsChangedError(StoreError):
    """Raw rows were rewritten while other rows were being built from them. Planning again will work."""


class _Locked(NamedTuple):
    """What a writer has read under the segment's lock."""

    segment: StoredSegment
    latest: LatestShare


class SegmentWriter:
    """Makes one write to the segment that contains `first_ledger`.

    Enter it with `with`, which begins a transaction. Then call `add` for each batch of ledgers, and `publish` once.
    It borrows the caller's connection, and closes it if the block ends without publishing.
    """

    def __init__(
        self, database: Database, connection: Connection, tables: Sequence[TableSpec], first_ledger: int
    ) -> None:
        self.segment = database.segment_of(first_ledger)
        self.undiagnosed = Ranges()
        """The ledgers for which the source had no diagnostics. Set it before publishing."""
        self.inputs_have_changed: Callable[[], bool] = lambda: False
        """Tells whether stored rows that went into the new ones have changed. It is called under the segment's lock."""
        self.stores_inputs = True
        """False if plugins' rows are made of inputs that are not stored. Their coverage then names the source."""
        self.rollups = RollupWrite(connection, self.segment)
        self._database = database
        self._connection = connection
        self._specs = {spec.name: spec for spec in tables}
        self._rows = {spec.name: NewRows(connection, self._connect, spec, self.segment) for spec in tables}
        self._replacements: dict[str, Replacement] = {}
        self._headers: list[Header] = []
        self._observations: dict[str, list[Observation]] = defaultdict(list)
        self._codes: dict[str, Code] = {}
        self._locked: _Locked | None = None
        self._whole: set[str] = set()
        """The tables that `add_early` has had all the rows of."""
        self._early_gains: dict[str, dict[str, int]] = {}
        """For each table whose rows are stored early, the number of rows that each contract has gained."""
        self._may_store_early = True
        self._published = False

    def __enter__(self) -> Self:
        self._connection.execute(SESSION_SETTINGS)
        self._starting_generation = rewinds.generation(self._connection)
        self._connection.execute("begin")
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        for rows in self._rows.values():
            rows.close()
        if self._published:
            self._unlock()
        else:
            self._connection.close()  # Closing rolls back what is unfinished, and frees the segment's lock.

    @property
    def has_locks(self) -> bool:
        return self._locked is not None

    def _lock(self, scope: Scope) -> _Locked:
        """Takes the segment's lock, unless this write has it already."""
        if self._locked is None:
            connection = self._connection
            connection.execute("select pg_advisory_lock(%s, %s)", [Lock.SEGMENT.value, self.segment.first])
            stored = StoredSegment(connection, self.segment, scope, self._rows.keys())
            self._locked = _Locked(stored, LatestShare(connection, scope, self._specs.values()))
        return self._locked

    def _unlock(self) -> None:
        self._connection.execute("select pg_advisory_unlock(%s, %s)", [Lock.SEGMENT.value, self.segment.first])
        self._locked = None

    def _connect(self) -> Connection:
        connection = self._database.connect()
        connection.execute(SESSION_SETTINGS)
        return connection

    def add_code(self, observations: contract_versions.Observations, codes: Iterable[Code]) -> None:
        """Adds what the next ledgers show of contracts' code: where it was seen, and the WASM that was uploaded."""
        for subject, seen in observations.items():
            self._observations[subject] += seen
        self._codes |= {code.wasm_hash: code for code in codes}

    def add(self, new_headers: Sequence[Header], rows: Mapping[str, EncodedRows]) -> None:
        """Adds the next ledgers' rows, by table. `new_headers` is empty for rows that were built from the database."""
        if len(new_headers) > 1 and not self._headers:
            # Fail early if these ledgers are from another chain, rather than after loading a whole segment.
            headers.check(self._connection, new_headers)
        self._headers += new_headers
        for name, encoded in rows.items():
            if name in self._rows and name not in self._whole:
                self._rows[name].add(encoded)

    def add_early(self, scope: Scope, table: str, encoded: EncodedRows) -> None:
        """Takes all of one table's rows ahead of `add`, and stores them at once if they need no staging.

        `scope` must be the one that will be published. Nothing is committed before that.
        """
        rows = self._rows[table]
        rows.add(encoded)
        self._whole.add(table)
        if self._may_store_early and (locked := self._lock(scope)).segment.takes_directly(rows):
            if not self._early_gains:
                locked.latest.lock_all()
            self._replacements[table] = replacement = locked.segment.prepare(rows)
            self._early_gains[table] = replacement.apply()
            locked.latest.apply([replacement])

    def take_back_early_rows(self) -> None:
        """Undoes what was stored early and frees the locks, so that all the rows wait for `publish`."""
        self._may_store_early = False
        if self._locked:
            self._connection.execute("rollback and chain")
            self._unlock()
            self._replacements, self._early_gains = {}, {}

    def withdraw(self, table: str) -> None:
        """Takes a table out of this write, so that it stays as it was."""
        if rows := self._rows.pop(table, None):
            rows.close()

    def publish(self, scope: Scope, source: str | None, *, distrust: bool = False) -> dict[str, WriteOutcome]:
        """Replaces the scope's rows with those that were added, commits, and returns the outcome for each table.

        `source` is the kind of source that the ledgers were read from, or None for a rebuild from the database. With
        `distrust`, the stored rows may be damaged, so they are compared by content and not by their digests.
        """
        for rows in self._rows.values():
            rows.end_copy()
        stored = self._lock(scope).segment
        if self.inputs_have_changed() or (not self._headers and self._raw_rows_changed(scope)):
            raise InputsChangedError(f"ledgers {scope.span} were rewritten during this write; run it again")
        self._replacements = {
            name: self._replacements.get(name) or stored.prepare(rows, distrust=distrust)
            for name, rows in self._rows.items()
        }
        outcomes = {name: table.outcome for name, table in self._replacements.items()}
        if not distrust:
            self.rollups.plan(outcomes, [name for name, table in self._replacements.items() if table.overlaps])
        with self._indexing() as builds:
            for attempt in itertools.count(1):
                try:
                    self._commit(scope, source, outcomes, builds)
                    break
                except errors.LockNotAvailable:
                    self._merge_busy_tables(is_last_attempt=attempt >= _SWAP_ATTEMPTS)
                except errors.DependentObjectsStillExist as error:
                    self._merge_segments_with_dependents(error)
        self._connection.commit()  # After early rows, `_commit` is only a savepoint in their transaction.
        self._published = True
        self.rollups.finish()
        return outcomes

    def _merge_busy_tables(self, *, is_last_attempt: bool) -> None:
        """Changes a swap to a merge if a long query is reading its table, or if this was the last attempt.

        A merge is slower, but waits for nobody. A table that cannot be merged fails the write with TableBusyError,
        which frees the segment for the writers of other tables.
        """
        for table in self._replacements.values():
            if not (relations := table.locked_by_swap):
                continue
            if (holders := lasting_lock_holders(self._connection, relations)) or is_last_attempt:
                if not table.can_merge:
                    raise TableBusyError(table.spec.name, relations, holders)
                table.swap = False

    def _merge_segments_with_dependents(self, error: errors.DependentObjectsStillExist) -> None:
        """Changes a swap to a merge if a user's view selects from the segment itself, which then cannot be dropped."""
        found = {table: dependents(self._connection, table.locked_by_swap[1:]) for table in self._replacements.values()}
        if not any(found.values()):
            raise error
        for table, users in found.items():
            if users and not table.can_merge:
                raise RejectedRowsError(table.spec.name, f"a segment must be replaced, and {', '.join(users)} uses it")
            table.swap &= not users

    @contextmanager
    def _indexing(self) -> Iterator[list[Future[None]]]:
        """Commits and indexes the staged tables, and yields the index builds that are still running.

        Small tables are indexed before the block. Each index of a large table is built during the block, on its own
        connection, which uses the cores better than PostgreSQL's parallel workers do.
        """
        tables = sorted(self._replacements.values(), key=lambda table: -table.rows_to_index)
        builds = [(table, statement) for table in tables for statement in reversed(table.index_statements())]
        # Early rows must not be committed yet, so no other connection can see what their connection has staged.
        uncommitted = {self._connection} if self._early_gains else set()
        large = []
        for table, statement in builds:
            connection = self._rows[table.spec.name].connection
            if table.rows_to_index >= _ROWS_WORTH_A_CONNECTION and connection not in uncommitted:
                large.append((table, statement))
            else:
                with rejecting_bad_rows(table.spec):
                    connection.execute(statement)
        if loaders := {self._connection, *(rows.connection for rows in self._rows.values())} - uncommitted:
            list(ordered_map(Connection.commit, loaders, threads=len(loaders), ahead=len(loaders), wait=True))
        builders = max(min(CORES, len(large), _MAX_INDEX_BUILDERS), 1)

        def build(table: Replacement, statement: sql.Composed) -> None:
            with rejecting_bad_rows(table.spec), self._connect() as connection:
                connection.execute(f"set max_parallel_maintenance_workers = {CORES // builders - 1}")
                connection.execute(statement)

        pool = ThreadPoolExecutor(builders)
        try:
            yield [pool.submit(build, *job) for job in large]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _raw_rows_changed(self, scope: Scope) -> bool:
        """Returns whether the raw rows that a rebuild read have since been rewritten, or dropped by retention."""
        raw, now = [rewinds.RewindTarget(spec.name) for spec in RAW_TABLES], rewinds.generation(self._connection)
        since = rewinds.between(self._connection, self._starting_generation, now, raw)
        if any(rewind.first <= scope.span.last and scope.span.first <= rewind.last for rewind in since):
            return True
        held = read_coverage(self._connection, EVENTS.name, scope.span).current(EVENTS.code_version, scope.contracts)
        return held.size < scope.span.size

    def _commit(
        self, scope: Scope, source: str | None, outcomes: Mapping[str, WriteOutcome], builds: Iterable[Future[None]]
    ) -> None:
        """Publishes every table's rows and coverage in one transaction, once the index `builds` have finished."""
        connection, tables, latest_share = self._connection, self._replacements, self._lock(scope).latest
        late = [table for name, table in tables.items() if name not in self._early_gains]
        with connection.transaction():
            gains = self._early_gains | {table.spec.name: table.apply() for table in late}
            added = {name: summary for name, table in tables.items() if (summary := table.added_summary) is not None}
            summaries.add(connection, self.segment.first, added)
            for build in builds:
                build.result()
            latest_share.apply(late)
            self.rollups.apply(scope)
            with publishing(connection):
                declared = {name: spec for name, spec in declared_tables(connection).items() if not spec.is_dropped}
                if self._headers:
                    events = outcomes.get(EVENTS.name)
                    self._record_ledgers(scope, events.rows if events else 0, gains.get(EVENTS.name, {}))
                    enrichment = EnrichmentWatch.start(connection, self._observations, self._codes.values(), scope)
                for table in self._replacements.values():
                    _check_declaration(table.spec, declared)
                with latest.enqueuing_released(connection, declared.values(), scope.span.first):
                    self._record_rewinds(scope)
                    self._record_coverage(scope, source)
                    latest_share.record(tables.values(), declared.values())
                self.rollups.record(scope, outcomes, declared)
                if self._headers:
                    self._mark_outdated([spec for name, spec in declared.items() if name not in outcomes], scope)
                    showing_activity = (EVENTS.name, CALLS.name) if self.stores_inputs else gains
                    self._record_code(
                        scope, {contract for name in showing_activity for contract in gains.get(name, ())}
                    )
                    enrichment.record_rewinds()
            # Dropping a segment locks readers out, so it comes last and gives up quickly.
            if any(table.replaces_segment for table in self._replacements.values()):
                connection.execute(SHORT_LOCK_TIMEOUT)
            for table in self._replacements.values():
                table.attach()

    def _record_ledgers(self, scope: Scope, events_written: int, event_gains: dict[str, int]) -> None:
        """Stores the ledgers' headers, and updates the totals by the number of events that each contract gained."""
        headers.check(self._connection, self._headers)
        headers.record(self._connection, self._headers)
        summaries.update_contracts(self._connection, event_gains)
        progress.record_write(self._connection, scope.span.last, events_written, sum(event_gains.values()))

    def _mark_outdated(self, unwritten: Iterable[TableSpec], scope: Scope) -> None:
        """Marks the plugin tables that this write left out as stale in the scope, if their raw rows have changed."""
        raw = {name: table.outcome for name, table in self._replacements.items() if table.spec in RAW_TABLES}
        has_changed = any(outcome.changed_at for outcome in raw.values())
        for spec in (spec for spec in unwritten if not spec.latest_of):  # Only append tables have coverage.
            gains_input = any(raw[name].is_partly_new for name in spec.optional_details if name in raw)
            gains_rows = spec.spans_contracts and any(raw[name].rewind for name in spec.details if name in raw)
            if (has_changed or gains_input or gains_rows) and spec not in RAW_TABLES:
                # Rows that were built straight from a source had all of their inputs already.
                mark_outdated(self._connection, spec.name, scope.of_rows_in(spec), only_rebuilt=not has_changed)

    def _record_rewinds(self, scope: Scope) -> None:
        """Rewinds the readers that have passed ledgers whose rows have changed, or have only now come."""
        written = []
        for name, table in self._replacements.items():
            if table.outcome.rewind:
                rewinds.record(self._connection, table.outcome.rewind)
            if table.spec.public and table.outcome.rows:
                contracts, firsts, lasts, *_ = (column.to_list() for column in self._rows[name].summary)
                written.append(rewinds.WrittenRows(table.spec, Span(min(firsts), max(lasts)), contracts))
        rewinds.record_late_rows(self._connection, scope, written)

    def _record_coverage(self, scope: Scope, source: str | None) -> None:
        """Records that every table of the write now stores the scope."""
        written, stored = [table.spec for table in self._replacements.values()], []
        for spec in written:
            origin = source if source and (spec in RAW_TABLES or not self.stores_inputs) else PLUGIN_SOURCE
            if spec == CALLS and self.undiagnosed:
                record_call_coverage(self._connection, scope, origin, self.undiagnosed)
            else:
                stored.append(Stored(spec.name, spec.code_version, origin))
        record_coverages(self._connection, stored, scope)
        end_skips(self._connection, written, scope.span)

    def _record_code(self, scope: Scope, active: Iterable[str]) -> None:
        """Stores what the ledgers showed of contracts' code, and queues a fetch of the instances of `active`, the
        contracts that have events or calls in the scope."""
        specs.record_specs(self._connection, self._codes.values())
        contract_versions.record(self._connection, self._observations)
        watched = watched_ledgers(self._connection, EVENTS, scope.coverage_keys).values()
        starts = [unbroken.first for ledgers in watched if (unbroken := ledgers.span_of(scope.span.first))]
        specs.want_instances(self._connection, list(active), unbroken_since=max(starts, default=None))


def _check_declaration(spec: TableSpec, declared: Mapping[str, TableSpec]) -> None:
    """Raises RejectedRowsError if another process has dropped the table or changed its version during the write."""
    if spec.name not in declared:
        raise RejectedRowsError(spec.name, "it has been dropped")
    if (version := declared[spec.name].code_version) != spec.code_version:
        raise RejectedRowsError(spec.name, f"another process moved it to version {version}")
