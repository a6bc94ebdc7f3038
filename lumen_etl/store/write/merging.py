"""Brings latest tables up to date with their queued ledgers, in short transactions that hold up no writer.

History is read into temporary tables under no lock that a writer needs, and then applied a few thousand keys at a
time. Merging an entry of the queue twice does no harm, so a crash loses only time.

One session at a time merges a table. If rows are rewritten after it has read them, that write queues its own entry,
and merging that one corrects the table.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psycopg
from psycopg import sql

from lumen_etl.chain.ranges import Span
from lumen_etl.errors import PluginError
from lumen_etl.store.coverage import rewinds
from lumen_etl.store.coverage.records import ALL_LEDGERS
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import Connection, Lock, scalar
from lumen_etl.store.publishing import publishing
from lumen_etl.store.schema import segments
from lumen_etl.store.schema.ddl import all_columns, names, physical
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.store.write import latest
from lumen_etl.store.write.latest import RANK, qualified
from lumen_etl.store.write.loading import RejectedRowsError, blaming
from lumen_etl.store.write.writer import SESSION_SETTINGS

_KEYS_PER_STEP = 2_500
_MAX_RESTARTS = 5


class _Entry(NamedTuple):
    id: int
    table: str
    scope: Scope
    rewinds_lookups: bool


class _RedeclaredError(Exception):
    """The table was declared anew while an entry was being merged."""


def has_work(connection: Connection) -> bool:
    if not scalar(connection, "select exists (select from lumen.unmerged)"):
        return False
    return latest.is_queued(connection, latest.all_followers(declared_tables(connection).values()))


def merge(
    connection: Connection, appends: Collection[str] | None = None, span: Span = ALL_LEDGERS, *, wait: bool
) -> dict[str, PluginError]:
    """Merges what is queued in the span for the latest tables of `appends`, or of every table, newest first.

    Unless it may `wait`, it passes over a table that another session is merging. Returns an error for each append
    table whose rows PostgreSQL refused; those entries stay queued.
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
            for spec in latest.all_followers(declared_tables(connection).values())
            if spec.name not in passed_over and (appends is None or spec.latest_of in appends)
        }
        # A caller that waits is not kept by what other writers go on queueing.
        if not (entry := _next_entry(connection, specs, span, failed, newest if wait else None)):
            return failures
        spec = specs[entry.table]
        with _merging(connection, spec, wait=wait) as is_ours:
            try:
                if not is_ours:
                    passed_over.add(spec.name)
                elif scalar(connection, "select true from lumen.unmerged where id = %s", [entry.id]):
                    with blaming(spec):
                        _Merge(connection, spec, entry).run()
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
    row = connection.execute(
        """select id, table_name, first_ledger, last_ledger, contract_ids, rewinds_lookups from lumen.unmerged
           where table_name = any(%s) and last_ledger >= %s and first_ledger <= %s
             and id <> all(%s::int8[]) and id <= coalesce(%s, id)
           order by last_ledger desc, id limit 1""",
        [list(tables), *span, excluded, highest_id],
    ).fetchone()
    return _Entry(row[0], row[1], Scope(Span(row[2], row[3]), frozenset(row[4])), row[5]) if row else None


@contextmanager
def _merging(connection: Connection, spec: TableSpec, *, wait: bool) -> Iterator[bool]:
    """Yields whether this session has the right to merge the table."""
    key = [Lock.MERGE.value, spec.name]
    take = (
        "select true from pg_advisory_lock(%s, hashtext(%s))"
        if wait
        else "select pg_try_advisory_lock(%s, hashtext(%s))"
    )
    is_ours = bool(scalar(connection, take, key))
    try:
        yield is_ours
    finally:
        if is_ours and not connection.closed:
            connection.execute("drop table if exists pg_temp.offered, pg_temp.orphans, pg_temp.fallbacks")
            connection.execute("select pg_advisory_unlock(%s, hashtext(%s))", key)


class _Merge:
    """Of one entry. Its temporary tables have a column `$step`, a name that no plugin's column can have."""

    def __init__(self, connection: Connection, spec: TableSpec, entry: _Entry) -> None:
        assert spec.latest_of
        self._connection, self._spec, self._entry = connection, spec, entry
        attached = segments.attached(connection, spec.latest_of)
        self._segments = [name for name in attached if segments.first_ledger(name) <= entry.scope.span.last]

    def run(self) -> None:
        connection, spec, scope = self._connection, self._spec, self._entry.scope
        is_rewrite = latest.has_rows(connection, spec, scope)
        steps = self._stage("offered", self._newest_rows(0, scope.condition))
        for step in steps:
            with self._step():
                latest.offer(connection, spec, self._sql('select {columns} from offered where "$step" = {0}', step))
        if is_rewrite:
            self._replace_orphans()
        with publishing(connection):
            declared = self._check_declaration()
            connection.execute("delete from lumen.unmerged where id = %s", [self._entry.id])
            if self._entry.rewinds_lookups:
                rewinds.record_listing(connection, spec, scope, declared)

    def _replace_orphans(self) -> None:
        """An orphan is a row that the append table no longer has. Its key falls back to the newest row that is left,
        in the same transaction, so that readers never miss a key that still exists."""
        connection = self._connection
        orphans = self._sql(
            """select {columns} from {table} as held where {0}
               and not exists (select from offered where ({1}) = ({held}))""",
            self._entry.scope.condition,
            qualified("offered", (*self._spec.key, *RANK)),
        )
        if not (steps := self._stage("orphans", orphans)):
            return
        connection.execute("create temporary table fallbacks (like orphans including indexes)")
        unresolved = self._sql("select {key} from orphans except select {key} from fallbacks")
        for number in range(len(self._segments)):
            found = connection.execute(
                self._sql(
                    """insert into fallbacks ("$step", {columns})
                       select orphans."$step", found.* from ({0}) as found join orphans using ({key})""",
                    self._newest_rows(number, self._sql("({key}) in ({0})", unresolved)),
                )
            )
            if found.rowcount and not scalar(connection, self._sql("select exists ({0})", unresolved)):
                break
        delete = 'delete from {table} as held using orphans where "$step" = {0} and ({1}) = ({held})'
        for step in steps:
            with self._step():
                connection.execute(self._sql(delete, step, qualified("orphans", (*self._spec.key, *RANK))))
                rows = self._sql('select {columns} from fallbacks where "$step" = {0}', step)
                latest.offer(connection, self._spec, rows, are_fallbacks=True)

    def _newest_rows(self, number: int, condition: sql.Composable) -> sql.Composed:
        """From the segment of that number, counting back from the entry's own."""
        if not self._segments:
            return self._sql("select {columns} from {table} where false")
        return latest.newest_rows(self._spec, self._segments[number], condition)

    def _stage(self, name: str, rows: sql.Composable) -> range:
        """Copies the rows of a query to a temporary table, and returns the numbers of its steps."""
        statement = (
            'create temporary table {0} as select (row_number() over () - 1) / {1} as "$step", * from ({2}) as r'
        )
        count = self._connection.execute(self._sql(statement, sql.Identifier(name), _KEYS_PER_STEP, rows)).rowcount
        if count > _KEYS_PER_STEP:
            self._connection.execute(self._sql('create index on {0} ("$step")', sql.Identifier(name)))
        self._connection.execute(self._sql('analyze {0} ("$step", {key})', sql.Identifier(name)))
        return range(-(-count // _KEYS_PER_STEP))

    @contextmanager
    def _step(self) -> Iterator[None]:
        with self._connection.transaction():
            # A step that a crash loses is done again, because the entry leaves the queue in a later commit.
            self._connection.execute("set local synchronous_commit = off")
            latest.lock_rows(self._connection, self._spec)
            yield
            self._check_declaration()

    def _check_declaration(self) -> Collection[TableSpec]:
        declared, spec = declared_tables(self._connection), self._spec
        now = declared.get(spec.name)
        if now is None or now.is_dropped or (now.shape, now.key) != (spec.shape, spec.key):
            raise _RedeclaredError
        return declared.values()

    def _sql(self, template: str, *values: object) -> sql.Composed:
        spec = self._spec
        held = qualified("held", (*spec.key, *RANK))
        return sql.SQL(template).format(
            *values, table=physical(spec.name), columns=all_columns(spec), key=names(spec.key), held=held
        )
