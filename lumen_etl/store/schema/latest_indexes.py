"""Makes the indexes and totals of latest tables match their table specs, while the tables are read and written.

CREATE INDEX CONCURRENTLY waits for every older snapshot in the database, which a `pg_dump` keeps for hours. So this
must never run on the follower's main thread.
"""

import logging
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial

from psycopg import errors, sql

from lumen_etl.errors import PluginError
from lumen_etl.runtime.concurrency import CORES, ordered_map
from lumen_etl.store.postgres.database import Connection, Lock, scalar
from lumen_etl.store.postgres.table_locks import TableBusyError, try_change
from lumen_etl.store.schema.alterations import latest_index_columns
from lumen_etl.store.schema.contract_totals import count_totals, uncounted
from lumen_etl.store.schema.ddl import Index, managed_indexes, names, physical
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.store.schema.tables import TableSpec

_log = logging.getLogger(__name__)


def has_work(connection: Connection) -> bool:
    """Returns whether any latest table has an index to create or drop, or totals to count."""
    specs = declared_tables(connection).values()
    return any(_pending_statements(connection, specs)) or bool(uncounted(connection, specs))


def build(connection: Connection) -> dict[str, PluginError]:
    """Counts missing totals, creates missing indexes, and drops those that are undeclared or invalid after a crash.

    It does nothing if another session is doing this already. It returns an error for each append table that has a value
    too large for an index of its latest table.
    """
    take_lock = "select pg_try_advisory_lock(%s, 0)"
    if not (has_work(connection) and scalar(connection, take_lock, [Lock.INDEX_BUILD.value])):
        return {}
    failures: dict[str, PluginError] = {}
    try:
        connection.execute("set statement_timeout = 0; set lock_timeout = 0")
        count_totals(connection, declared_tables(connection).values())
        while True:
            steps = _pending_statements(connection, declared_tables(connection).values())
            pending = (step for step in steps if step[0].latest_of not in failures)
            if (step := next(pending, None)) is None:
                break
            spec, statement = step
            _log.info("Updating the indexes of %s. This waits for transactions that are already open", spec.name)
            try:
                connection.execute(statement)
            except errors.ProgramLimitExceeded as error:
                reason = f"PostgreSQL cannot build an index of {spec.name}: {error.diag.message_primary}"
                failures[spec.latest_of or spec.name] = PluginError(reason)
    finally:
        if not connection.closed:
            connection.execute("select pg_advisory_unlock(%s, 0)", [Lock.INDEX_BUILD.value])
    return failures


@contextmanager
def deferred(connection: Connection, spec: TableSpec, connect: Callable[[], Connection]) -> Iterator[None]:
    """Lets the block fill an empty latest table with only its key indexed, and then builds the other indexes in bulk.

    It changes nothing if the table has rows, if a query is using it, or if another session is building indexes. If the
    block fails, the next call of `build` restores the indexes.
    """
    table, lock = physical(spec.name), [Lock.INDEX_BUILD.value]
    has_rows = scalar(connection, sql.SQL("select exists (select from {})").format(table))
    if has_rows or not scalar(connection, "select pg_try_advisory_lock(%s, 0)", lock):
        yield
        return

    def create(index: Index) -> None:
        statement = sql.SQL("create index {} on {} ({})")
        with closing(connect()) as builder:
            builder.execute(statement.format(sql.Identifier(index.name), table, names(index.columns)))

    try:
        dropped = _drop_secondary_indexes(connection, spec)
        yield
        list(ordered_map(create, reversed(dropped), threads=CORES, ahead=len(dropped) + 1, wait=True))
    finally:
        if not connection.closed:
            connection.execute("select pg_advisory_unlock(%s, 0)", lock)


def _drop_secondary_indexes(connection: Connection, spec: TableSpec) -> list[Index]:
    """Drops our indexes on a table other than its key's, and returns them. It drops none if the table is in use."""
    indexes = [index for index in managed_indexes(connection, spec.name) if not index.is_unique]
    drops = sql.SQL("; ").join(sql.SQL("drop index {}").format(physical(index.name)) for index in indexes)
    try:
        try_change(connection, spec.name, [spec.name], partial(connection.execute, drops))
    except TableBusyError:
        return []
    return indexes


def _pending_statements(connection: Connection, specs: Iterable[TableSpec]) -> Iterator[tuple[TableSpec, sql.Composed]]:
    """Yields each statement that is still needed, in order, with the latest table that it is for.

    A valid index is dropped last, since it may serve queries until its replacement exists.
    """
    for spec in specs:
        if not spec.latest_of or spec.is_dropped:
            continue
        wanted, present = latest_index_columns(spec), managed_indexes(connection, spec.name)
        valid = [index.columns for index in present if index.is_valid]
        drop = sql.SQL("drop index concurrently if exists {}")
        yield from ((spec, drop.format(physical(index.name))) for index in present if not index.is_valid)
        for columns in wanted[1:]:
            if columns not in valid:
                name = sql.Identifier(f"{spec.name}${secrets.token_hex(3)}")
                create = sql.SQL("create index concurrently {} on {} ({})")
                yield spec, create.format(name, physical(spec.name), names(columns))
        yield from ((spec, drop.format(physical(index.name))) for index in present if index.columns not in wanted)
