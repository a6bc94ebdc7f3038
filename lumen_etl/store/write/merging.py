"""Brings latest tables up to date with their queued ledgers, in short transactions that hold up no writer.

A latest table holds the newest row for each key of an append table, and `lumen.unmerged` queues the ledgers that it has
yet to take. Those ledgers' rows are read into temporary tables under no lock that a writer needs, and then applied a
few thousand keys at a time. Merging an entry of the queue twice does no harm, so a crash loses only time.

One session at a time merges a table. If rows are rewritten after it has read them, that write queues its own entry,
and merging that one corrects the table. That session may divide many new rows by key into *shards*, which other
connections apply side by side.
"""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

import psycopg
from psycopg import sql

from lumen_etl.chain.ranges import Span
from lumen_etl.errors import PluginError
from lumen_etl.runtime.concurrency import CORES, ordered_map
from lumen_etl.store.coverage import rewinds
from lumen_etl.store.coverage.records import ALL_LEDGERS
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import Connection, Lock, scalar
from lumen_etl.store.publishing import publishing
from lumen_etl.store.schema import latest_indexes, segments
from lumen_etl.store.schema.ddl import all_columns, names, physical
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.store.snapshots import seeds
from lumen_etl.store.write import latest, summaries
from lumen_etl.store.write.latest import RANK, qualified
from lumen_etl.store.write.loading import RejectedRowsError, rejecting_bad_rows
from lumen_etl.store.write.writer import SESSION_SETTINGS

_KEYS_PER_STEP = 2_500
_MAX_RESTARTS = 5
_ROWS_PER_SHARD = 50_000
_MAX_SHARDS = min(CORES, 4)


class _Entry(NamedTuple):
    """A row of the queue: a scope that the latest table `table` has yet to merge."""

    id: int
    table: str
    scope: Scope
    rewinds_lookups: bool
    """Whether to rewind the readers that filter on whether a contract is listed in the table."""


class _Shard(NamedTuple):
    """The keys whose hash leaves the remainder `number` when it is divided by `total`."""

    number: int
    total: int
    lock_holder: int
    """The process id of the session that holds the table's merge lock for the shards."""


class _RedeclaredError(Exception):
    """The table was declared anew while an entry was being merged."""


def has_work(connection: Connection) -> bool:
    """Returns whether any latest table has queued ledgers."""
    if not scalar(connection, "select exists (select from lumen.unmerged)"):
        return False
    return latest.is_queued(connection, latest.all_latest_tables(declared_tables(connection).values()))


def merge(
    connection: Connection,
    appends: Collection[str] | None = None,
    span: Span = ALL_LEDGERS,
    *,
    wait: bool,
    connect: Callable[[], Connection] | None = None,
) -> dict[str, PluginError]:
    """Merges what is queued in the span for the latest tables of `appends`, or of every table, newest first.

    Unless it may `wait`, it passes over a table that another session is merging. With `connect`, it opens more
    connections for many rows. Returns an error for each append table whose rows PostgreSQL refused; those entries stay
    queued.
    """
    if not (newest := scalar(connection, "select max(id) from lumen.unmerged")):
        return {}
    connection.execute(SESSION_SETTINGS)
    failures: dict[str, PluginError] = {}
    failed: list[int] = []
    passed_over: set[str] = set()
    restarts = 0
    while True:
        specs = {
            spec.name: spec
            for spec in latest.all_latest_tables(declared_tables(connection).values())
            if spec.name not in passed_over and (appends is None or spec.latest_of in appends)
        }
        # A caller that waits merges only what was queued before the call, or other writers could keep it forever.
        if not (entry := _next_entry(connection, specs, span, failed, newest if wait else None)):
            return failures
        spec = specs[entry.table]
        with _merge_lock(connection, spec, wait=wait) as is_locked:
            try:
                if not is_locked:
                    passed_over.add(spec.name)
                elif scalar(connection, "select true from lumen.unmerged where id = %s", [entry.id]):
                    with rejecting_bad_rows(spec):
                        _Merge(connection, spec, entry).run(connect)
                restarts = 0
            except RejectedRowsError as error:
                failures[spec.latest_of or spec.name] = PluginError(f"{error} (in ledgers {entry.scope.span})")
                failed.append(entry.id)
            except _RedeclaredError:
                pass
            except psycopg.ProgrammingError:
                # A segment was swapped or a column dropped after its name was read.
                if (restarts := restarts + 1) > _MAX_RESTARTS:
                    raise


def _next_entry(
    connection: Connection, tables: Collection[str], span: Span, excluded: list[int], highest_id: int | None
) -> _Entry | None:
    """Returns the entry of these tables with the newest ledgers in the span, leaving out the `excluded` ids and any
    above `highest_id`.

    Up to a snapshot's checkpoint, any entry after the span's start qualifies. Older rows count there only because the
    later ledgers are stored, so those must be merged first.
    """
    row = connection.execute(
        """select id, table_name, first_ledger, last_ledger, contract_ids, rewinds_lookups from lumen.unmerged
           where table_name = any(%s) and id <> all(%s::int8[]) and last_ledger >= %s
             and (first_ledger <= %s and id <= coalesce(%s, id) or first_ledger <=
                  (select max(ledger) from lumen.snapshots where snapshots.table_name = unmerged.table_name))
           order by last_ledger desc, id limit 1""",
        [list(tables), excluded, *span, highest_id],
    ).fetchone()
    return _Entry(row[0], row[1], Scope(Span(row[2], row[3]), frozenset(row[4])), row[5]) if row else None


@contextmanager
def _merge_lock(connection: Connection, spec: TableSpec, *, wait: bool) -> Iterator[bool]:
    """Holds the lock for merging a table during the block, and then drops the merge's temporary tables.

    It yields False, with no lock, if another session has the lock and `wait` is false.
    """
    key = [Lock.MERGE.value, spec.name]
    take = (
        "select true from pg_advisory_lock(%s, hashtext(%s))"
        if wait
        else "select pg_try_advisory_lock(%s, hashtext(%s))"
    )
    is_locked = bool(scalar(connection, take, key))
    try:
        yield is_locked
    finally:
        if is_locked and not connection.closed:
            connection.execute("drop table if exists pg_temp.candidates, pg_temp.orphans, pg_temp.fallbacks")
            connection.execute("select pg_advisory_unlock(%s, hashtext(%s))", key)


class _Merge:
    """Merges one entry of the queue into its latest table.

    Rows are copied to temporary tables and applied in *steps* of one transaction each. The column `$step` numbers
    them, because no plugin's column can have that name.
    """

    def __init__(self, connection: Connection, spec: TableSpec, entry: _Entry, shard: _Shard | None = None) -> None:
        self._connection, self._spec, self._entry, self._shard = connection, spec, entry, shard

    def run(self, connect: Callable[[], Connection] | None) -> None:
        """Applies each key's newest row in the entry's scope, and then takes the entry off the queue."""
        connection, spec, scope = self._connection, self._spec, self._entry.scope
        history = self._read_history_segments()
        is_rewrite = latest.has_rows(connection, spec, scope)
        # A rewrite is not sharded, because finding its orphans takes all of the candidates.
        if connect and not is_rewrite and (shards := self._count_shards(history)) > 1:
            self._apply_in_shards(history, shards, connect)
        else:
            self._apply_candidates(history)
        if is_rewrite:
            self._replace_orphans(history)
        with publishing(connection):
            declared = self._check_declaration()
            connection.execute("delete from lumen.unmerged where id = %s", [self._entry.id])
            if self._entry.rewinds_lookups:
                rewinds.record_listing(connection, spec, scope, declared)

    def _apply_candidates(self, history: list[str]) -> None:
        """Stages and applies the *candidates*, each key's newest row in the scope. A shard takes only its own keys."""
        scope, shard = self._entry.scope, self._shard
        condition: sql.Composable = scope.condition
        if shard:
            in_shard = "{0} and mod(abs(hash_record(row({key}))::int8), {1}) = {2}"
            condition = self._sql(in_shard, condition, shard.total, shard.number)
        if history:
            candidates = latest.newest_rows(self._spec, history[0], condition)
        else:
            candidates = self._sql("select {columns} from {table} where false")
        for step in self._stage("candidates", candidates):
            with self._step():
                rows = self._sql('select {columns} from candidates where "$step" = {0}', step)
                latest.upsert_newest(self._connection, self._spec, rows, scope.span.first)

    def _count_shards(self, history: list[str]) -> int:
        """Returns how many shards the entry is worth."""
        assert self._spec.latest_of
        if not history:
            return 1
        segment = segments.first_ledger(history[0])
        rows = summaries.estimate_rows(self._connection, self._spec.latest_of, segment, self._entry.scope.span)
        return min(rows // _ROWS_PER_SHARD, _MAX_SHARDS)

    def _apply_in_shards(self, history: list[str], total: int, connect: Callable[[], Connection]) -> None:
        """Applies the candidates over `total` new connections, and raises the first error once all have stopped."""
        lock_holder = scalar(self._connection, "select pg_backend_pid()")

        def connect_for_bulk() -> Connection:
            connection = connect()
            connection.execute(SESSION_SETTINGS)
            return connection

        def apply(number: int) -> Exception | None:
            try:
                with closing(connect_for_bulk()) as connection:
                    shard = _Shard(number, total, lock_holder)
                    _Merge(connection, self._spec, self._entry, shard)._apply_candidates(history)
            except Exception as error:
                return error
            return None

        with latest_indexes.deferred(self._connection, self._spec, connect_for_bulk):
            if errors := [error for error in ordered_map(apply, range(total), threads=total, ahead=total) if error]:
                raise errors[0]

    def _read_history_segments(self) -> list[str]:
        """Returns the names of the append table's segments, from the entry's own back to the oldest."""
        assert self._spec.latest_of
        attached = segments.attached(self._connection, self._spec.latest_of)
        return [name for name in attached if segments.first_ledger(name) <= self._entry.scope.span.last]

    def _replace_orphans(self, history: list[str]) -> None:
        """Deletes the *orphans*, the latest table's rows in the scope that the append table no longer has.

        Each orphan's key falls back to its newest row in the segments of `history`, or to its row from a snapshot.
        That happens in the transaction that deletes the orphan, so that readers never miss a key that still exists.
        """
        connection = self._connection
        orphans = self._sql(
            """select {columns} from {table} as stored where {0} and not {2}
               and not exists (select from candidates where ({1}) = ({stored}))""",
            self._entry.scope.condition,
            qualified("candidates", (*self._spec.key, *RANK)),
            seeds.is_seed(),
        )
        if not (steps := self._stage("orphans", orphans)):
            return
        connection.execute("create temporary table fallbacks (like orphans including indexes)")
        unresolved = self._sql("select {key} from orphans except select {key} from fallbacks")
        for segment in history:
            found = connection.execute(
                self._sql(
                    """insert into fallbacks ("$step", {columns})
                       select orphans."$step", found.* from ({0}) as found join orphans using ({key})""",
                    latest.newest_rows(self._spec, segment, self._sql("({key}) in ({0})", unresolved)),
                )
            )
            if found.rowcount and not scalar(connection, self._sql("select exists ({0})", unresolved)):
                break
        delete = 'delete from {table} as stored using orphans where "$step" = {0} and ({1}) = ({stored})'
        for step in steps:
            with self._step():
                connection.execute(self._sql(delete, step, qualified("orphans", (*self._spec.key, *RANK))))
                rows = self._sql('select {columns} from fallbacks where "$step" = {0}', step)
                latest.upsert_newest(connection, self._spec, rows, ALL_LEDGERS.first, are_fallbacks=True)
                latest.restore_seeds(
                    connection, self._spec, self._sql('select * from orphans where "$step" = {0}', step)
                )

    def _stage(self, name: str, rows: sql.Composable) -> range:
        """Copies the rows of a query to a temporary table, and returns the numbers of its steps."""
        statement = (
            'create temporary table {0} as select (row_number() over () - 1) / {1} as "$step", * from ({2}) as r'
        )
        count = self._connection.execute(self._sql(statement, sql.Identifier(name), _KEYS_PER_STEP, rows)).rowcount
        if count > _KEYS_PER_STEP:
            self._connection.execute(self._sql('create index on {0} ("$step")', sql.Identifier(name)))
        self._connection.execute(self._sql('analyze {0} ("$step", {key})', sql.Identifier(name)))
        return range(math.ceil(count / _KEYS_PER_STEP))

    @contextmanager
    def _step(self) -> Iterator[None]:
        """Runs the block in a transaction that locks the table's rows, and fails if the table is redeclared."""
        with self._connection.transaction():
            # A step that a crash loses is done again, because the entry leaves the queue in a later commit.
            self._connection.execute("set local synchronous_commit = off")
            latest.lock_rows(self._connection, self._spec, shared=self._shard is not None)
            yield
            self._check_declaration()
            if self._shard:
                self._check_merge_lock(self._shard.lock_holder)

    def _check_merge_lock(self, holder: int) -> None:
        """Raises unless that session still has the merge lock. Without it, the staged rows may be out of date."""
        query = """select true from pg_locks where locktype = 'advisory' and granted and pid = %s
                   and classid = %s::oid and objid = hashtext(%s)::oid"""
        if not scalar(self._connection, query, [holder, Lock.MERGE.value, self._spec.name]):
            raise psycopg.OperationalError(f"the session that was merging {self._spec.name} has ended")

    def _check_declaration(self) -> Collection[TableSpec]:
        """Returns every declared table. Raises _RedeclaredError if this one was dropped or changed its shape."""
        declared, spec = declared_tables(self._connection), self._spec
        now = declared.get(spec.name)
        if now is None or now.is_dropped or (now.shape, now.key) != (spec.shape, spec.key):
            raise _RedeclaredError
        return declared.values()

    def _sql(self, template: str, *values: object) -> sql.Composed:
        """Fills in a template. `{table}`, `{columns}` and `{key}` are the latest table's, and `{stored}` lists the key
        and rank columns of the alias `stored`."""
        spec = self._spec
        stored = qualified("stored", (*spec.key, *RANK))
        return sql.SQL(template).format(
            *values, table=physical(spec.name), columns=all_columns(spec), key=names(spec.key), stored=stored
        )
