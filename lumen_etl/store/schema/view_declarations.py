"""Creates, changes and drops plugin views, which are the tables that plugins declare as SQL queries.

Each has an *inner* PostgreSQL view, which stands where a stored table would, and a public one that selects from it.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import psycopg
from psycopg import errors, sql

from lumen_etl.errors import ConfigError, PluginError
from lumen_etl.store.postgres.database import Connection, Lock
from lumen_etl.store.postgres.table_locks import TableBusyError, change_when_free, try_change
from lumen_etl.store.publishing import publishing
from lumen_etl.store.schema import alterations
from lumen_etl.store.schema.ddl import physical
from lumen_etl.store.schema.declarations import declared_tables, lock_without_timeout, setup_error_message
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.store.schema.view_definitions import changing_view, create_view, describe_view
from lumen_etl.store.schema.view_queries import install_failure, install_query, remaking_views_of, views_reading
from lumen_etl.store.schema.view_specs import ViewSpec, declared_views, store_view
from lumen_etl.store.schema.views import view_name, with_free_view


def declare_views(connection: Connection, specs: Iterable[ViewSpec]) -> dict[str, PluginError]:
    """Makes the database's views match the table specs, and returns an error for each one that does not, by name.

    Each view must come after those that it reads. One whose new query fails keeps its old query. If it has none, it is
    created broken, so that its readers are told why.
    """
    declared, refused = declared_views(connection), dict[str, PluginError]()
    for spec in specs:
        old = declared.get(spec.name)
        if failed := [name for name in spec.sources if name in refused]:
            refused[spec.name] = PluginError(f"the view {spec.name} is held back by the failure of {failed[0]}")
        elif old != spec or (old and old.error):
            relations = [spec.name, *(view.name for view in views_reading(connection, [spec.name]))]
            try:
                try_change(connection, spec.name, relations, partial(_declare, connection, spec))
            except PluginError as error:
                refused[spec.name] = error
                if old is None and not isinstance(error, TableBusyError):
                    broken = replace(spec, error=str(error))
                    with suppress(PluginError):  # The failure may have been that the view cannot be created at all.
                        try_change(connection, spec.name, relations, partial(_declare, connection, broken))
    return refused


def _declare(connection: Connection, spec: ViewSpec) -> None:
    """Creates or changes a view in the caller's transaction. One whose table spec has an `error` is created broken."""
    lock_without_timeout(connection, Lock.SCHEMA)
    if spec.name in declared_tables(connection):
        raise PluginError(f"the database has a table named {spec.name}; drop it, or give the view another name")
    try:
        if (old := declared_views(connection).get(spec.name)) is None:
            spec = replace(spec, view=with_free_view(connection, spec).view)
            if spec.error:
                install_failure(connection, spec, spec.error)
            else:
                install_query(connection, spec)
            create_view(connection, spec)
        elif spec.error:  # Another process has made the view meanwhile.
            return
        else:
            _change(connection, spec := replace(spec, view=old.view), old)
        describe_view(connection, spec)
    except (psycopg.ProgrammingError, errors.DependentObjectsStillExist) as error:
        raise PluginError(setup_error_message(spec, error)) from error
    with publishing(connection):
        store_view(connection, spec)


def _change(connection: Connection, spec: ViewSpec, old: ViewSpec) -> None:
    """Takes a view from the table spec `old` to `spec`. Its inner view is made anew, since its columns may differ."""
    if spec.version < old.version:
        remedy = f"restart with the current plugin, or raise its version to {old.version + 1}"
        raise PluginError(f"the database has a newer version of {spec.name}; {remedy}")
    alterations.check_dependents(connection, spec, old)
    replaced = f"{spec.name}$"
    with remaking_views_of(connection, [spec.name]):
        with changing_view(connection, spec, old, alterations.removed_columns(spec, old)):
            rename = sql.SQL("alter view {} rename to {}").format(physical(spec.name), sql.Identifier(replaced))
            connection.execute(rename)
            install_query(connection, spec)
        connection.execute(sql.SQL("drop view {}").format(physical(replaced)))


def drop_view(connection: Connection, spec: ViewSpec) -> None:
    """Removes a view, once no query is reading it. Raises ConfigError if something is built on it."""

    def drop() -> None:
        lock_without_timeout(connection, Lock.SCHEMA)
        connection.execute(
            sql.SQL("drop view if exists {}, {}").format(view_name(connection, spec), physical(spec.name))
        )
        with publishing(connection):
            connection.execute("delete from lumen.views where name = %s", [spec.name])

    try:
        change_when_free(connection, spec.name, [spec.name], drop)
    except errors.DependentObjectsStillExist as error:
        raise ConfigError(f"{spec.name} is still in use: {error.diag.message_detail}") from None


def declared_with_views(connection: Connection) -> dict[str, TableSpec]:
    """Returns the table specs of the database's stored tables and then those of its plugin views, by name."""
    return declared_tables(connection) | declared_views(connection)
