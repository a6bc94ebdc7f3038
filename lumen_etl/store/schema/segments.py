"""Segments: the physical partitions of a table, named `table$first ledger$layout`, and a random ending."""

import secrets
from collections.abc import Collection

from psycopg import sql

from lumen_etl.store.postgres.database import Connection, Lock, scalar
from lumen_etl.store.schema.ddl import own_indexes, physical
from lumen_etl.store.schema.tables import TableSpec

# Dropping a segment locks its whole table, and readers queue behind a drop that waits, so it gives up soon.
BRIEF_LOCK_WAIT = "set local lock_timeout = '200ms'"


def new_name(spec: TableSpec, segment: int) -> str:
    return f"{spec.name}${segment:010d}${spec.layout}{secrets.token_hex(3)}"


def has_layout(name: str, spec: TableSpec) -> bool:
    """Whether a segment was made with the table's present key and indexes."""
    return name.split("$")[2].startswith(spec.layout)


def indexes(spec: TableSpec) -> list[tuple[str, ...]]:
    """A locator names the ledgers of a located value, so its index does without them: PostgreSQL then stores an
    address once for the segment and not once for each ledger, in a quarter of the space."""
    located = {(name,) for name in spec.located_columns}
    own = [index if index in located else (*index, "ledger") for index in spec.indexes]
    return [("ledger", "position", *spec.key), ("contract_id", "ledger"), *own]


def attached(connection: Connection, table: str, segment: int | None = None) -> list[str]:
    """The names of a table's segments, or of one of them, newest first."""
    prefix = f"{table}$" if segment is None else f"{table}${segment:010d}$"
    rows = connection.execute(
        """select relname::text from pg_class
           where relname > %s::name and relname < %s::name and relispartition and relkind = 'r'
             and relnamespace = 'lumen_rows'::regnamespace
           order by relname desc""",
        [prefix, prefix + "z"],
    )
    return [name for (name,) in rows]


def with_segments(connection: Connection, tables: Collection[str]) -> list[str]:
    return [name for table in tables for name in (table, *attached(connection, table))]


def compare_indexes(connection: Connection, name: str, spec: TableSpec) -> tuple[bool, bool]:
    """Whether a segment has the table's present unique key, and whether it has exactly its present indexes."""
    if has_layout(name, spec):
        return True, True
    wanted, present = [tuple(dict.fromkeys(columns)) for columns in indexes(spec)], own_indexes(connection, name)
    has_key = [index.columns for index in present if index.is_unique] == wanted[:1]
    return has_key, has_key and {index.columns for index in present} == set(wanted)


def without_indexes(
    connection: Connection, spec: TableSpec, columns: Collection[str], segment: int | None = None
) -> list[str]:
    """The segments that were made before each of the columns led one of the table's indexes."""
    older = [name for name in attached(connection, spec.name, segment) if not has_layout(name, spec)]
    rows = connection.execute(
        """select name from unnest(%s::text[]) as name where not %s::name[] <@ array(
               select attname from pg_index join pg_class on oid = indexrelid
               join pg_attribute on (attrelid, attnum) = (indrelid, indkey[0])
               where indrelid = to_regclass(format('lumen_rows.%%I', name)) and starts_with(relname, name || '$'))""",
        [older, list(columns)],
    )
    return [name for (name,) in rows]


def first_ledger(name: str) -> int:
    return int(name.split("$")[1])


def drop_abandoned(connection: Connection) -> None:
    """Drops what killed writers staged. A live writer's table is either uncommitted or under its segment's lock."""
    query = """select relname::text from pg_class where relnamespace = 'lumen_rows'::regnamespace
               and relkind = 'r' and not relispartition and relname like '%$%'"""
    for (name,) in connection.execute(query).fetchall():
        with connection.transaction():
            lock = [Lock.SEGMENT.value, first_ledger(name)]
            if scalar(connection, "select pg_try_advisory_xact_lock(%s, %s)", lock) and (name,) in list(
                connection.execute(query)
            ):
                connection.execute(sql.SQL("drop table {}").format(physical(name)))
