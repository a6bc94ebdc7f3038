"""Finds and moves the schema that holds the tables' views. The database records it, so that every process agrees."""

import logging
from dataclasses import replace
from typing import Any

import psycopg
from psycopg import errors, sql

from lumen_etl.errors import ConfigError, StoreError
from lumen_etl.store.schema.tables import TableSpec

_log = logging.getLogger(__name__)

_RESERVED_PREFIXES = ("pg_", "lumen_dagster")
_RESERVED = ("lumen", "lumen_rows", "information_schema")


def view_schema(connection: psycopg.Connection[Any]) -> str:
    return str(connection.execute("select name from lumen.view_schema").fetchall()[0][0])


def view_name(connection: psycopg.Connection[Any], spec: TableSpec) -> sql.Identifier:
    """Returns the qualified name of a table's view for use in DDL.

    It takes a lock that keeps the views in their schema until the caller's transaction ends.
    """
    schema = connection.execute("select name from lumen.view_schema for share").fetchall()[0][0]
    return sql.Identifier(schema, spec.view or spec.name)


def with_free_view(connection: psycopg.Connection[Any], spec: TableSpec) -> TableSpec:
    """Returns the table spec of a new table, with another name for its view if a user's object has the usual one.

    Only the detail tables, those built from them and rollups do that. An upgrade adds them to a schema that is in use.
    """
    query = "select to_regclass(%(name)s) is not null or to_regtype(%(name)s) is not null"
    name = {"name": view_name(connection, spec).as_string()}
    is_recent_kind = spec.details or spec.rollup
    if not (is_recent_kind and spec.public and connection.execute(query, name).fetchall()[0][0]):
        return spec
    _log.warning("The name %s is taken in the views' schema, so that table's view is lumen_%s.", spec.name, spec.name)
    return replace(spec, view=f"lumen_{spec.name}")


def search_views_first(connection: psycopg.Connection[Any]) -> None:
    """Lets the rest of the transaction name the views without their schema."""
    connection.execute(
        """select set_config('search_path', concat_ws(', ', quote_ident(name), current_setting('search_path')), true)
           from lumen.view_schema"""
    )


def move_views(connection: psycopg.Connection[Any], schema: str) -> None:
    """Moves the views to `schema`. Grants on them, and users' views that select from them, are kept."""
    if schema == view_schema(connection):
        return
    if schema in _RESERVED or schema.startswith(_RESERVED_PREFIXES):
        raise ConfigError(f"DATABASE_SCHEMA: the name {schema} is reserved; choose another, such as stellar")
    target = sql.Identifier(schema)
    try:
        with connection.transaction():
            # Readers of a view queue behind a move that waits, so it gives up soon.
            connection.execute("set local lock_timeout = '2s'")
            ((old,),) = connection.execute("select name from lumen.view_schema for update")
            if old == schema:
                return
            # CREATE SCHEMA IF NOT EXISTS would need the right to create one even where it exists.
            if not connection.execute("select from pg_namespace where nspname = %s", [schema]).rowcount:
                connection.execute(sql.SQL("create schema {}").format(target))
            tables = connection.execute(
                "select coalesce(nullif(declaration->>'view', ''), name) "
                "from (table lumen.tables union all table lumen.views) as declared where declaration['public']::bool"
            ).fetchall()
            for (table,) in tables:
                statement = sql.SQL("alter view if exists {} set schema {}")
                connection.execute(statement.format(sql.Identifier(old, table), target))
            connection.execute("update lumen.view_schema set name = %s", [schema])
    except errors.LockNotAvailable:
        raise StoreError(f"cannot move the views to DATABASE_SCHEMA={schema} while a query reads them") from None
    except (errors.DuplicateTable, errors.InsufficientPrivilege, errors.ReadOnlySqlTransaction) as error:
        raise StoreError(f"cannot move the views to DATABASE_SCHEMA={schema}: {error}") from error
    if tables:
        _log.warning("Moved the views from the schema %s to %s, as DATABASE_SCHEMA asks.", old, schema)
