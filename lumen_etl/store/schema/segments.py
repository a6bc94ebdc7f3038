"""Names, lists and inspects segments, which are the PostgreSQL partitions of an append table.

A segment is identified by its first ledger. Its name is `table$first ledger$layout` and a random ending, where the
*layout* is a digest of the columns, key and indexes that the table had when the segment was made.
"""

import secrets
from collections.abc import Collection

from psycopg import sql

from lumen_etl.store.postgres.database import Connection, Lock, scalar
from lumen_etl.store.schema import time_indexes
from lumen_etl.store.schema.ddl import managed_indexes, physical
from lumen_etl.store.schema.tables import ACCOUNT_CHANGES, LEDGERS, TRADES, TableSpec

# Dropping a segment locks its whole table, and readers queue behind a drop that waits, so it gives up soon.
BRIEF_LOCK_WAIT = "set local lock_timeout = '200ms'"


def new_name(spec: TableSpec, segment: int) -> str:
    """Returns an unused name for the table's segment that starts at the ledger `segment`."""
    return f"{spec.name}${segment:010d}${spec.layout}{secrets.token_hex(3)}"


def has_layout(name: str, spec: TableSpec) -> bool:
    """Returns whether the named segment was made with the table's present columns, key and indexes."""
    return name.split("$")[2].startswith(spec.layout)


def indexes(spec: TableSpec) -> list[tuple[str, ...]]:
    """Returns the columns of each index that a segment needs. The first is the unique key.

    A plugin's index ends with the ledger, unless it is on one column that has locators, which already name a value's
    ledgers. PostgreSQL then stores an address once for the segment and not once for each ledger, in a quarter of the
    space.
    """
    located = {(name,) for name in spec.located_columns}
    declared = [index if index in located else (*index, "ledger") for index in spec.indexes]
    # Trades and ledgers have no contract, and account changes are only ever read by ledger.
    by_contract = [] if spec in (TRADES, LEDGERS, ACCOUNT_CHANGES) else [("contract_id", "ledger")]
    return [("ledger", "position", *spec.key), *by_contract, *declared]


def attached(connection: Connection, table: str, segment: int | None = None) -> list[str]:
    """Returns the names of a table's segments, newest first, or only of the one that starts at `segment`."""
    return attached_to_any(connection, [table], segment)


def attached_to_any(connection: Connection, tables: Collection[str], segment: int | None = None) -> list[str]:
    """Returns what `attached` does for each of several tables, with one query."""
    rows = connection.execute(
        """select name from unnest(%b::text[]) as prefix, lateral (
               select relname::text as name from pg_class
               where relname > prefix::name and relname < (prefix || 'z')::name and relispartition and relkind = 'r'
                 and relnamespace = 'lumen_rows'::regnamespace offset 0) as found
           order by name desc""",
        [[f"{table}$" if segment is None else f"{table}${segment:010d}$" for table in tables]],
    )
    return [name for (name,) in rows]


def with_segments(connection: Connection, tables: Collection[str]) -> list[str]:
    """Returns the names of the tables, each followed by the names of its segments."""
    return [name for table in tables for name in (table, *attached(connection, table))]


def compare_indexes(connection: Connection, name: str, spec: TableSpec) -> tuple[bool, bool]:
    """Returns whether a segment has the table's present unique key, and whether it has just its present indexes."""
    if has_layout(name, spec):
        return True, True
    wanted = [tuple(dict.fromkeys(columns)) for columns in indexes(spec)]
    present = [index for index in managed_indexes(connection, name) if index.columns != time_indexes.COLUMNS]
    has_key = [index.columns for index in present if index.is_unique] == wanted[:1]
    return has_key, has_key and {index.columns for index in present} == set(wanted)


def without_indexes(
    connection: Connection, spec: TableSpec, columns: Collection[str], segment: int | None = None
) -> list[str]:
    """Returns the names of the segments in which one of the columns leads no index.

    Such a segment was made before the plugin indexed that column. `segment` limits the search to the one that starts
    there.
    """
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
    """Returns the first ledger of the segment with this name."""
    return int(name.split("$")[1])


def drop_abandoned(connection: Connection) -> None:
    """Drops the tables that killed writers filled and never attached as segments.

    A live writer's table is safe, because it is either uncommitted or under its segment's lock.
    """
    query = """select relname::text from pg_class where relnamespace = 'lumen_rows'::regnamespace
               and relkind = 'r' and not relispartition and relname like '%$%'"""
    for (name,) in connection.execute(query).fetchall():
        with connection.transaction():
            lock = [Lock.SEGMENT.value, first_ledger(name)]
            is_unlocked = scalar(connection, "select pg_try_advisory_xact_lock(%s, %s)", lock)
            # Its writer may have attached or dropped the table before the lock was taken, so look again.
            if is_unlocked and (name,) in connection.execute(query).fetchall():
                connection.execute(sql.SQL("drop table {}").format(physical(name)))
