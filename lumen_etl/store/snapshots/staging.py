"""Loads a snapshot's seeds into new tables that no reader sees, by binary COPY, and then indexes them in bulk."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress

import psycopg
from psycopg import errors, sql

from lumen_etl.errors import StoreError
from lumen_etl.native.jit import Buffer
from lumen_etl.runtime.concurrency import CORES, ordered_map
from lumen_etl.store.postgres import wire
from lumen_etl.store.postgres.database import Connection, Database, Lock, scalar
from lumen_etl.store.schema import segments
from lumen_etl.store.schema.alterations import latest_index_columns
from lumen_etl.store.schema.ddl import index_statements, names, physical, sent_columns
from lumen_etl.store.schema.replication import set_replica_identity
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.store.snapshots import seeds
from lumen_etl.store.write.loading import rejecting_bad_rows
from lumen_etl.store.write.writer import SESSION_SETTINGS

# A staged table is named like a segment that starts at this ledger, so any writer drops it if its snapshot is killed.
_STAGING_SEGMENT = -1
_MAX_INDEX_BUILDERS = 4
# Small sorts are the fastest, until there are too many runs to merge in one pass.
_ROWS_FOR_LARGER_SORTS = 4_000_000

# Keeps each key's newest seed, and among those of one ledger the one that tells the most.
_DELETE_DUPLICATES = """
delete from {table} where ctid = any(array(
    select ctid from (select ctid, row_number() over (partition by {key} order by ledger desc, num_nulls({columns}),
                                                      position desc, digest desc) as place from {table}) as ranked
    where place > 1))"""


def connect(database: Database) -> Connection:
    """Returns a connection for bulk work, whose statements the server abandons soon after this process dies."""
    connection = database.connect()
    connection.execute(SESSION_SETTINGS)
    with suppress(errors.InvalidParameterValue):  # A server on Windows cannot do this.
        connection.execute("set client_connection_check_interval = '500ms'")
    return connection


@contextmanager
def snapshot_session(database: Database) -> Iterator[Connection]:
    """Yields a connection that holds the lock which lets one snapshot load at a time, and waits for that lock.

    Whatever an earlier snapshot, or this one, staged and did not publish is removed.
    """
    with closing(connect(database)) as connection:
        connection.execute("select pg_advisory_lock(%s, 0)", [Lock.SNAPSHOT.value])
        _clean_up(connection)
        connection.execute("select pg_advisory_lock(%s, %s)", [Lock.SEGMENT.value, _STAGING_SEGMENT])
        try:
            yield connection
        finally:
            with suppress(psycopg.Error):  # Without a connection, the next writer cleans up.
                connection.execute("select pg_advisory_unlock(%s, %s)", [Lock.SEGMENT.value, _STAGING_SEGMENT])
                _clean_up(connection)
                connection.execute("select pg_advisory_unlock_all()")


def _clean_up(connection: Connection) -> None:
    segments.drop_abandoned(connection)
    seeds.delete_unused(connection)


def new_snapshot_id(connection: Connection) -> int:
    return int(scalar(connection, "select nextval('lumen.snapshot_ids')"))


class StagedSeeds:
    """One latest table's seeds, in a new table with the same columns. Make it inside `snapshot_session`."""

    def __init__(self, database: Database, connection: Connection, spec: TableSpec, snapshot_id: int) -> None:
        self.spec, self.count = spec, 0
        self.name = segments.new_name(spec, _STAGING_SEGMENT)
        self.table = physical(self.name)
        self._database, self._connection, self._snapshot_id = database, connection, snapshot_id
        self._copy: psycopg.Copy | None = None
        self._copying = ExitStack()
        with connection.transaction():
            statement = sql.SQL("create table {} (like {} including defaults)")
            connection.execute(statement.format(self.table, physical(spec.name)))
            set_replica_identity(connection, self.table)

    def add(self, rows: Buffer, count: int) -> None:
        """Sends encoded rows. All of them go through one COPY, on a connection of their own."""
        if self._copy is None:
            connection = self._copying.enter_context(connect(self._database))
            self._copying.enter_context(connection.transaction())
            # COPY can freeze its rows, which saves a vacuum, only in the transaction that emptied the table.
            connection.execute(sql.SQL("truncate {}").format(self.table))
            copying = wire.copying(connection, self.table, sent_columns(self.spec), freeze=True)
            self._copy = self._copying.enter_context(copying)
        with rejecting_bad_rows(self.spec):
            self._copy.write(rows.data)
        self.count += count

    def add_displaced(self, rows: Buffer) -> None:
        """Saves encoded rows that other seeds displace. Nothing reads them until the snapshot is published."""
        connection, spec, table = self._connection, self.spec, sql.Identifier("pg_temp", "displaced")
        with rejecting_bad_rows(spec), connection.transaction():
            statement = sql.SQL("create table {} (like {} including defaults) on commit drop")
            connection.execute(statement.format(table, physical(spec.name)))
            with wire.copying(connection, table, sent_columns(spec)) as copy:
                copy.write(rows.data)
            connection.execute(seeds.save_displaced(spec, sql.SQL("table {}").format(table), self._snapshot_id))

    def end_copy(self) -> None:
        """Commits the rows that were added."""
        with rejecting_bad_rows(self.spec):
            self._copying.close()

    def abandon(self) -> None:
        """Rolls back the rows that are not committed yet, and closes their connection."""
        with suppress(psycopg.Error):
            self._copying.__exit__(StoreError, StoreError("the seeds were abandoned"), None)


def build_indexes(database: Database, tables: Sequence[StagedSeeds]) -> None:
    """Gives staged tables their latest tables' indexes and statistics. A key with several seeds keeps the newest."""
    largest_first = sorted(tables, key=lambda staged: -staged.count)
    statements = {s: index_statements(s.name, latest_index_columns(s.spec)) for s in largest_first}
    builders = min(CORES, _MAX_INDEX_BUILDERS)

    def run(job: tuple[StagedSeeds, sql.Composed]) -> None:
        staged, statement = job
        with rejecting_bad_rows(staged.spec), connect(database) as connection:
            if staged.count > _ROWS_FOR_LARGER_SORTS:
                connection.execute("set maintenance_work_mem = '64MB'")
            connection.execute(f"set max_parallel_maintenance_workers = {CORES // builders - 1}")
            try:
                connection.execute(statement)
            except errors.UniqueViolation:
                key, columns = names(staged.spec.key), names(sent_columns(staged.spec))
                connection.execute(sql.SQL(_DELETE_DUPLICATES).format(table=staged.table, key=key, columns=columns))
                connection.execute(statement)

    jobs = [(staged, statement) for staged in largest_first for statement in statements[staged]]
    jobs += [(staged, sql.SQL("analyze {}").format(staged.table)) for staged in largest_first]
    list(ordered_map(run, jobs, threads=builders, ahead=len(jobs) or 1, wait=True))
