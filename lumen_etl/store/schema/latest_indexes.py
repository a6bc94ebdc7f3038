"""Makes the indexes and totals of latest tables match their table specs, while the tables are read and written.

CREATE INDEX CONCURRENTLY waits for every older snapshot in the database, which a `pg_dump` keeps for hours. So this
must never run on the follower's main thread.
"""

import logging
import secrets
from collections.abc import Iterable, Iterator

from psycopg import errors, sql

from lumen_etl.errors import PluginError
from lumen_etl.store.postgres.database import Connection, Lock, scalar
from lumen_etl.store.schema.alterations import latest_index_columns
from lumen_etl.store.schema.contract_totals import count_totals, uncounted
from lumen_etl.store.schema.ddl import managed_indexes, names, physical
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
