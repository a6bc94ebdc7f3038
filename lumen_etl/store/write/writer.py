"""Writes a scope of one segment to several tables, all or nothing.

Rows load into new, unindexed tables, with no lock held. A second transaction then publishes them together with
their coverage: as the segment itself if they are many, or merged into it if they are few. Latest tables take a
few new rows in that transaction too, and have all others queued.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from types import TracebackType
from typing import Self

from psycopg import errors, sql

from lumen_etl.chain.headers import Header
from lumen_etl.chain.ranges import LAST_LEDGER, Span
from lumen_etl.contracts.spec import Code
from lumen_etl.contracts.timeline import Observation
from lumen_etl.errors import StoreError
from lumen_etl.runtime.concurrency import CORES, ordered_map
from lumen_etl.store.coverage import headers as chain
from lumen_etl.store.coverage import progress, rewinds
from lumen_etl.store.coverage.gaps import end_skips
from lumen_etl.store.coverage.records import OUTDATED, read_coverage, record_coverage, watched_ledgers
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.interfaces import contract_versions, specs
from lumen_etl.store.interfaces.enrichment_rewinds import EnrichmentWatch
from lumen_etl.store.postgres.database import Connection, Database, Lock
from lumen_etl.store.postgres.table_locks import SHORT_LOCK_TIMEOUT, TableBusyError, lasting_lock_holders
from lumen_etl.store.publishing import publishing
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.store.schema.tables import EVENTS, RAW_TABLES, TableSpec
from lumen_etl.store.schema.user_objects import dependents
from lumen_etl.store.write import latest, summaries
from lumen_etl.store.write.comparison import WriteOutcome
from lumen_etl.store.write.loading import EncodedRows, NewRows, RejectedRowsError, blaming
from lumen_etl.store.write.staging import Replacement

PLUGIN_SOURCE = "plugin"
_ROWS_WORTH_A_CONNECTION = 50_000
_MAX_INDEX_BUILDERS = 6
_SWAP_ATTEMPTS = 5
_MAX_ROWS_MERGED_AT_ONCE = 5_000
# A sort that stays in the processor's cache, and then merges, beats one that fills memory.
SESSION_SETTINGS = """
set maintenance_work_mem = '16MB'; set work_mem = '64MB'; set default_statistics_target = 10; set jit = off;
set statement_timeout = 0; set lock_timeout = 0; set idle_in_transaction_session_timeout = 0;
set default_transaction_isolation = 'read committed'
"""


class InputsChangedError(StoreError):
    """Raw rows were rewritten while a plugin's table was being built from them. Planning again will work."""


class SegmentWriter:
    """Borrows a connection, and closes it if the write fails."""

    def __init__(
        self, database: Database, connection: Connection, tables: Sequence[TableSpec], first_ledger: int
    ) -> None:
        self.segment = database.segment_of(first_ledger)
        self._database = database
        self._connection = connection
        self._specs = {spec.name: spec for spec in tables}
        self._rows = {spec.name: NewRows(connection, self._connect, spec, self.segment) for spec in tables}
        self._tables: dict[str, Replacement] = {}
        self._headers: list[Header] = []
        self._observations: dict[str, list[Observation]] = defaultdict(list)
        self._codes: dict[str, Code] = {}
        self._published = False

    def __enter__(self) -> Self:
        self._connection.execute(SESSION_SETTINGS)
        self._last_rewind = rewinds.generation(self._connection)
        self._connection.execute("begin")
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        for rows in self._rows.values():
            rows.close()
        if self._published:
            self._connection.execute("select pg_advisory_unlock(%s, %s)", [Lock.SEGMENT.value, self.segment.first])
        else:
            self._connection.close()  # Rolls back what is unfinished, and frees the segment's lock.

    def _connect(self) -> Connection:
        connection = self._database.connect()
        connection.execute(SESSION_SETTINGS)
        return connection

    def add_code(self, observations: contract_versions.Observations, codes: Iterable[Code]) -> None:
        """What the next ledgers show of contracts' code."""
        for subject, own in observations.items():
            self._observations[subject] += own
        self._codes |= {code.wasm_hash: code for code in codes}

    def add(self, headers: Sequence[Header], rows: Mapping[str, EncodedRows]) -> None:
        """The next ledgers. `headers` is empty for rows built from the database."""
        if len(headers) > 1 and not self._headers:
            chain.check(self._connection, headers)  # Refuses a stranger before loading a whole segment of it.
        self._headers += headers
        for name, encoded in rows.items():
            if name in self._rows:
                self._rows[name].add(encoded)

    def withdraw(self, table: str) -> None:
        """Leaves a table as it was."""
        if rows := self._rows.pop(table, None):
            rows.close()

    def publish(self, scope: Scope, source: str | None, *, distrust: bool = False) -> dict[str, WriteOutcome]:
        for rows in self._rows.values():
            rows.end_copy()
        self._connection.execute("select pg_advisory_lock(%s, %s)", [Lock.SEGMENT.value, self.segment.first])
        if not self._headers and self._inputs_changed(scope):
            raise InputsChangedError(f"ledgers {scope.span} were rewritten during a rebuild; run it again")
        self._tables = {
            name: Replacement(self._connection, self._specs[name], self.segment, scope, rows, distrust=distrust)
            for name, rows in self._rows.items()
        }
        outcomes = {name: table.outcome for name, table in self._tables.items()}
        with self._indexing() as builds:
            for attempt in itertools.count(1):
                try:
                    self._commit(scope, source, outcomes, builds)
                    break
                except errors.LockNotAvailable:
                    self._yield_to_readers(is_last_attempt=attempt >= _SWAP_ATTEMPTS)
                except errors.DependentObjectsStillExist as error:
                    self._keep_segments_in_use(error)
        self._published = True
        return outcomes

    def _yield_to_readers(self, *, is_last_attempt: bool) -> None:
        """Merging is slower than a swap, but waits for nobody. A table that cannot be merged fails the write, which
        frees the segment for the writers of other tables."""
        for table in self._tables.values():
            if not (relations := table.locked_by_swap):
                continue
            if (holders := lasting_lock_holders(self._connection, relations)) or is_last_attempt:
                if not table.can_merge:
                    raise TableBusyError(table.spec.name, relations, holders)
                table.swap = False

    def _keep_segments_in_use(self, error: errors.DependentObjectsStillExist) -> None:
        """A segment cannot be dropped while a user's view selects from it directly."""
        found = {table: dependents(self._connection, table.locked_by_swap[1:]) for table in self._tables.values()}
        if not any(found.values()):
            raise error
        for table, users in found.items():
            if users and not table.can_merge:
                raise RejectedRowsError(table.spec.name, f"a segment must be replaced, and {', '.join(users)} uses it")
            table.swap &= not users

    @contextmanager
    def _indexing(self) -> Iterator[list[Future[None]]]:
        """Commits the staged tables. Large ones get a connection for each index, which fills the cores better than
        parallel workers do, and those builds go on during the block."""
        tables = sorted(self._tables.values(), key=lambda table: -table.rows_to_index)
        builds = [(table, statement) for table in tables for statement in reversed(table.index_statements())]
        large = [(table, statement) for table, statement in builds if table.rows_to_index >= _ROWS_WORTH_A_CONNECTION]
        for table, statement in builds[len(large) :]:
            with blaming(table.spec):
                self._rows[table.spec.name].connection.execute(statement)
        loaders = {self._connection, *(rows.connection for rows in self._rows.values())}
        list(ordered_map(Connection.commit, loaders, threads=len(loaders), ahead=len(loaders), wait=True))
        builders = max(min(CORES, len(large), _MAX_INDEX_BUILDERS), 1)

        def build(table: Replacement, statement: sql.Composed) -> None:
            with blaming(table.spec), self._connect() as connection:
                connection.execute(f"set max_parallel_maintenance_workers = {CORES // builders - 1}")
                connection.execute(statement)

        pool = ThreadPoolExecutor(builders)
        try:
            yield [pool.submit(build, *job) for job in large]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _inputs_changed(self, scope: Scope) -> bool:
        """Whether the raw rows that a rebuild read have since been rewritten, or dropped by retention."""
        raw, now = [spec.name for spec in RAW_TABLES], rewinds.generation(self._connection)
        since = rewinds.between(self._connection, self._last_rewind, now, raw)
        if any(rewind.first <= scope.span.last and scope.span.first <= rewind.last for rewind in since):
            return True
        held = read_coverage(self._connection, EVENTS.name, scope.span).current(EVENTS.code_version, scope.contracts)
        return held.size < scope.span.size

    def _commit(
        self, scope: Scope, source: str | None, outcomes: Mapping[str, WriteOutcome], builds: Iterable[Future[None]]
    ) -> None:
        connection = self._connection
        with connection.transaction():
            gains = {name: table.apply() for name, table in self._tables.items()}
            for build in builds:
                build.result()
            updated = self._update_latest_tables(scope)
            with publishing(connection):
                declared = {name: spec for name, spec in declared_tables(connection).items() if not spec.is_dropped}
                if self._headers:
                    chain.check(connection, self._headers)
                    chain.record(connection, self._headers)
                    summaries.update_contracts(connection, gains[EVENTS.name])
                    written, gained = outcomes[EVENTS.name].rows, sum(gains[EVENTS.name].values())
                    progress.record_write(connection, scope.span.last, written, gained)
                    enrichment = EnrichmentWatch(connection, self._observations, self._codes.values(), scope)
                for name, table in self._tables.items():
                    if name not in declared:
                        raise RejectedRowsError(name, "it has been dropped")
                    if declared[name].code_version != table.spec.code_version:
                        raise RejectedRowsError(
                            name, f"another process moved it to version {declared[name].code_version}"
                        )
                    origin = source if source and table.spec in RAW_TABLES else PLUGIN_SOURCE
                    self._record_table(table, scope, origin)
                    self._record_latest_tables(table, scope, declared.values(), updated)
                if any(outcomes[spec.name].changed_at for spec in RAW_TABLES if spec.name in outcomes):
                    for name in declared.keys() - outcomes.keys() - {spec.name for spec in RAW_TABLES}:
                        for held in list(read_coverage(connection, name, scope.span).scopes(scope)):
                            record_coverage(connection, name, held, OUTDATED, PLUGIN_SOURCE)
                if self._headers:
                    self._record_code(scope, gains[EVENTS.name])
                    enrichment.record_rewinds()
            if any(table.replaces_segment for table in self._tables.values()):
                connection.execute(SHORT_LOCK_TIMEOUT)
            for table in self._tables.values():
                table.attach()

    def _record_table(self, table: Replacement, scope: Scope, origin: str) -> None:
        """Records one table's coverage, and tells its readers what changed behind them."""
        connection, spec, outcome = self._connection, table.spec, table.outcome
        if outcome.rewind:
            rewinds.record(connection, outcome.rewind)
        if spec.public and outcome.rows:
            contracts, firsts, lasts, *_ = (column.to_list() for column in self._rows[spec.name].summary)
            rewinds.record_late_rows(connection, spec, scope, Span(min(firsts), max(lasts)), contracts)
        record_coverage(connection, spec.name, scope, spec.code_version, origin)
        end_skips(connection, spec, scope.span)

    def _update_latest_tables(self, scope: Scope) -> set[TableSpec]:
        """Returns those that now have the write's rows: a few, of ledgers that are new to them."""
        connection, updated = self._connection, set()
        for spec in latest.all_followers(declared_tables(connection).values()):
            table = self._tables.get(spec.latest_of or spec.name)
            if not table or table.spec.shape != spec.shape or table.outcome.rows > _MAX_ROWS_MERGED_AT_ONCE:
                continue
            if not table.overlaps and not latest.has_rows(connection, spec, scope):
                if table.outcome.rows and table.current_rows:
                    latest.lock_rows(connection, spec)
                    with blaming(table.spec):
                        latest.offer(connection, spec, latest.newest_rows(spec, table.current_rows, scope.condition))
                updated.add(spec)
        return updated

    def _record_latest_tables(
        self, table: Replacement, scope: Scope, declared: Collection[TableSpec], updated: Collection[TableSpec]
    ) -> None:
        connection, outcome = self._connection, table.outcome
        has_news = bool(outcome.rewind or (outcome.rows and not outcome.redone))
        for spec in latest.followers(declared, table.spec):
            # While later ledgers are queued, a row of theirs that is about to go may have outranked one of ours.
            onwards = Span(scope.span.first, LAST_LEDGER)
            if spec not in updated or (outcome.rows and latest.is_queued(connection, [spec], onwards)):
                latest.enqueue(connection, spec, [scope], rewinds_lookups=has_news)
            elif has_news:
                rewinds.record_listing(connection, spec, scope, declared)

    def _record_code(self, scope: Scope, emitters: Iterable[str]) -> None:
        specs.record_specs(self._connection, self._codes.values())
        contract_versions.record(self._connection, self._observations)
        watched = watched_ledgers(self._connection, EVENTS, scope.coverage_keys).values()
        since = max(island.first for ledgers in watched if (island := ledgers.span_of(scope.span.first)))
        specs.want_instances(self._connection, list(emitters), unbroken_since=since)
