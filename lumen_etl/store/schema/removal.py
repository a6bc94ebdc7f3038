"""Removes a plugin's tables while other tables are read and written."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from psycopg import errors, sql

from lumen_etl.errors import ConfigError
from lumen_etl.store.coverage import rewinds
from lumen_etl.store.locators import locator_index
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.postgres.table_locks import change_when_free
from lumen_etl.store.publishing import publishing
from lumen_etl.store.rollups import schema as rollup_schema
from lumen_etl.store.rollups.statements import unmeasured_name
from lumen_etl.store.schema import segments
from lumen_etl.store.schema.ddl import physical
from lumen_etl.store.schema.declarations import store_declaration
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.store.schema.user_objects import dependents
from lumen_etl.store.schema.views import view_name


def drop_tables(connection: Connection, specs: Sequence[TableSpec]) -> None:
    """Removes the tables and all record of them, once no query is reading them. Safe to run again after a crash."""
    names = [spec.name for spec in specs]
    relations = segments.with_segments(connection, names)
    if in_the_way := dependents(connection, relations):
        raise ConfigError(f"{names[-1]} is still used by {', '.join(in_the_way)}; drop that first")
    try:
        change_when_free(connection, names[-1], relations, partial(_mark_dropped, connection, specs))
        for spec in specs:
            # Segments are dropped one at a time, because PostgreSQL limits how many locks a transaction holds.
            for name in segments.attached(connection, spec.name):
                statement = sql.SQL("drop table if exists {}").format(physical(name))
                change_when_free(connection, spec.name, [spec.name, name], partial(connection.execute, statement))
            change_when_free(connection, spec.name, [spec.name], partial(_drop_table, connection, spec))
    except errors.DependentObjectsStillExist as error:
        raise ConfigError(f"{names[-1]} is still in use: {error.diag.message_detail}") from None


def _mark_dropped(connection: Connection, specs: Sequence[TableSpec]) -> None:
    """Drops the tables' views and coverage, and marks their table specs as dropped.

    After this commits, no writer adds to the tables and no reader is told of them.
    """
    for spec in specs:
        if spec.public:
            connection.execute(sql.SQL("drop view if exists {}").format(view_name(connection, spec)))
    with publishing(connection):
        for spec in specs:
            for table in ("coverage", "skipped", "pruned", "unmerged"):
                statement = sql.SQL("delete from {} where table_name = %s").format(sql.Identifier("lumen", table))
                connection.execute(statement, [spec.name])
            connection.execute("delete from lumen.pruned where table_name = %s", [unmeasured_name(spec)])
            rewinds.record(connection, rewinds.Rewind(rewinds.RewindTarget(spec.name)))
            store_declaration(connection, replace(spec, public=False, is_dropped=True))


def _drop_table(connection: Connection, spec: TableSpec) -> None:
    """Drops a table whose segments are gone, with its summaries, locators and table spec."""
    # Summaries and locators can be many, so they are deleted before the table is locked.
    connection.execute("delete from lumen.summaries where table_name = %s", [spec.name])
    connection.execute("delete from lumen.locators where lookup = any(%s)", [locator_index.lookups_of(spec)])
    connection.execute(sql.SQL("drop table if exists {}").format(physical(spec.name)))
    rollup_schema.drop(connection, spec)
    with publishing(connection):
        connection.execute("delete from lumen.tables where name = %s", [spec.name])
