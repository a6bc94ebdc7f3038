"""Gives the space of deleted rows back to the file system. PostgreSQL would otherwise keep it for later rows."""

from psycopg import sql

from lumen_etl.store.postgres.database import Connection, Lock
from lumen_etl.store.schema import segments
from lumen_etl.store.schema.ddl import physical
from lumen_etl.store.schema.declarations import declared_tables

# Before a rewrite frees anything, the disk holds two copies of the remaining rows, with their indexes and their WAL.
_ROOM_PER_BYTE_KEPT = 4


def shrink_segment(connection: Connection, segment: int, free_bytes: int) -> None:
    """Rewrites each of the segment's tables that is mostly empty space, if what remains of it fits in `free_bytes`.

    Readers of a table wait for its rewrite, so this is only for a disk that is nearly full. VACUUM FULL would copy the
    deleted rows too while an older transaction is open. Raises LockNotAvailable if a long query is reading a table.
    """
    for table in declared_tables(connection):
        with connection.transaction():
            connection.execute("select pg_advisory_xact_lock(%s, %s)", [Lock.SEGMENT.value, segment])
            for rows in map(physical, segments.attached(connection, table, segment)):
                measure = sql.SQL(
                    "select pg_table_size({}), coalesce(sum(pg_column_size(stored.*)), 0) from {} as stored"
                )
                ((size, kept),) = connection.execute(measure.format(rows.as_string(), rows))
                if 2 * kept < size and _ROOM_PER_BYTE_KEPT * kept < free_bytes:
                    connection.execute(segments.BRIEF_LOCK_WAIT)
                    rewrite = """create temporary table kept on commit drop as table {0};
                                 truncate {0}; insert into {0} table kept"""
                    connection.execute(sql.SQL(rewrite).format(rows))
