"""Gives tables a replica identity, which tells logical replication how to identify a changed row.

Once a publication includes a table without one, PostgreSQL refuses the table's updates and deletes. So a table without
a primary key gets the identity FULL. That needs no index and adds nothing to an insert, and it adds to an update or a
delete only on a server with `wal_level = logical`.
"""

from contextlib import suppress
from typing import Any

import psycopg
from psycopg import errors, sql

_WITHOUT_IDENTITY = """
select nspname::text, relname::text from pg_class join pg_namespace on pg_namespace.oid = relnamespace
where nspname in ('lumen', 'lumen_rows', 'lumen_dagster') and relkind in ('r', 'p') and relpersistence = 'p'
  and relreplident = 'd' and not exists (select from pg_index where indrelid = pg_class.oid and indisprimary)
  and pg_has_role(relowner, 'usage') and not current_setting('transaction_read_only')::bool"""


def set_replica_identity(connection: psycopg.Connection[Any], table: sql.Identifier) -> None:
    connection.execute(sql.SQL("alter table {} replica identity full").format(table))


def add_missing_replica_identities(connection: psycopg.Connection[Any]) -> None:
    """Gives a replica identity to each of our tables that lacks one.

    The segments that 0.3.0 made lack one, and are too many for a migration's one transaction to lock. This waits for
    nobody: a table that is being read is left for the next start.
    """
    for schema, name in connection.execute(_WITHOUT_IDENTITY).fetchall():
        table = sql.Identifier(schema, name)
        with suppress(errors.LockNotAvailable, errors.UndefinedTable), connection.transaction():
            connection.execute("set local synchronous_commit = off")
            connection.execute(sql.SQL("lock table only {} nowait").format(table))
            set_replica_identity(connection, table)
