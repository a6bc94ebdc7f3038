"""Gives segments an index on `ledger_closed_at`, so that SQL which is bounded by time reads only those ledgers' rows.

A tiny segment has none, since reading it whole is as quick, and each index costs every query a lock. A segment gets the
index when it is swapped in, or else from `build`: once it has grown, or if it was stored by version 0.3.0.
"""

from contextlib import suppress

from psycopg import errors, sql

from lumen_etl.chain.ranges import LAST_LEDGER, Span
from lumen_etl.store.postgres.database import Connection, Lock
from lumen_etl.store.schema.columns import LEDGER_CLOSED_AT
from lumen_etl.store.schema.ddl import physical

COLUMNS = (LEDGER_CLOSED_AT.name,)
MIN_ROWS = 100
"""A swapped segment with this many rows gets the index at once."""
_MIN_BYTES = 64 << 10
_ANY_START = Span(0, LAST_LEDGER)

# A segment's name is its table's, its first ledger and an ending, joined by `$`.
_UNINDEXED = """
select relname::text, first_ledger from lumen.tables,
lateral (select relname, oid, split_part(relname, '$', 2)::int8 as first_ledger from pg_class
         where relname > (name || %(after)s)::name and relname < (name || %(before)s)::name
           and relnamespace = 'lumen_rows'::regnamespace and relispartition and relkind = 'r' offset 0) as segment
where declaration['public']::bool
  and case when to_regclass(format('lumen_rows.%%I', relname || '$t')) is null
           then pg_relation_size(segment.oid) >= %(bytes)s end
order by first_ledger desc"""


def statement(segment: str) -> sql.Composed:
    """Returns the statement that indexes the named segment."""
    # Rows arrive in the order of time, so the index's pages need no room for later ones.
    return sql.SQL("create index if not exists {} on {} ({}) with (fillfactor = 100)").format(
        sql.Identifier(f"{segment}$t"), physical(segment), sql.Identifier(*COLUMNS)
    )


def build(connection: Connection, starts: Span = _ANY_START) -> None:
    """Adds the missing indexes of the segments whose first ledger is in `starts`, beginning with the newest.

    Readers are not blocked, and a writer waits only if it writes to the segment that is being indexed.
    """
    bounds = {"after": f"${starts.first:010d}", "before": f"${starts.last:010d}$z", "bytes": _MIN_BYTES}
    for name, first_ledger in connection.execute(_UNINDEXED, bounds).fetchall():
        # A segment may have been replaced meanwhile, or be locked by a user's maintenance. A later call sees to it.
        with suppress(errors.UndefinedTable, errors.LockNotAvailable), connection.transaction():
            connection.execute("set local statement_timeout = 0; set local lock_timeout = '200ms'")
            connection.execute("select pg_advisory_xact_lock(%s, %s::int4)", [Lock.SEGMENT.value, first_ledger])
            connection.execute(statement(name))
