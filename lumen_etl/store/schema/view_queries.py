"""Installs a plugin view's query in the database, and takes it out of the way while a table under it changes.

A *plugin view* is a table that a plugin declares as a SQL query. It is two PostgreSQL views. The *inner* one, in the
schema `lumen_rows`, has the query and the columns that a stored table would have. The public one selects from it as any
table's view selects from its table. Replacing the inner view's query therefore leaves users' views and grants alone.
"""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

import psycopg
from psycopg import sql

from lumen_etl.errors import PluginError
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.columns import CONTRACT_ID, CREATED_AT, LEDGER_CLOSED_AT, POSITION, TX_HASH, Column
from lumen_etl.store.schema.ddl import physical
from lumen_etl.store.schema.kinds import ColumnKind
from lumen_etl.store.schema.view_specs import ViewSpec, declared_views, store_view
from lumen_etl.store.schema.views import search_views_first, view_schema

_log = logging.getLogger(__name__)

QUERY_ERRORS = (psycopg.ProgrammingError, psycopg.DataError, psycopg.NotSupportedError)
"""What PostgreSQL raises for a query that is wrong in itself, as opposed to a lock or a lost connection."""

# The SQL for each shared column that a query need not select.
_DEFAULTS = {POSITION: "0", LEDGER_CLOSED_AT: "null", CONTRACT_ID: "''", TX_HASH: "null", CREATED_AT: "null"}
# The SQL that converts what a query selects, for the kinds that a cast alone does not suit.
_CONVERSIONS = {ColumnKind.AMOUNT: "round({}::numeric)", ColumnKind.HASH: "decode({}, 'hex')"}

# Selects the name of each table or plugin view, and that of its public view.
_PUBLIC_NAMES = """
select name, coalesce(nullif(declaration->>'view', ''), name) as view
from (select * from lumen.tables union all select * from lumen.views) as declared where declaration['public']::bool"""

# Selects those of our relations that an inner view reads: a public view by its table's name, and others in full.
_RELATIONS_READ = f"""
select distinct coalesce(ours.name, nspname || '.' || relname)
from pg_rewrite join pg_depend on (classid, objid, refclassid) = ('pg_rewrite'::regclass, pg_rewrite.oid,
                                                                  'pg_class'::regclass)
join pg_class on pg_class.oid = refobjid join pg_namespace on pg_namespace.oid = relnamespace
left join ({_PUBLIC_NAMES}) as ours on (nspname, relname) = (%(views)s::name, ours.view::name)
where ev_class = %(inner)s::regclass and refobjid <> ev_class and (ours.name is not null or nspname = 'lumen_rows')"""


def rows_query(connection: Connection, spec: ViewSpec) -> sql.Composed:
    """Returns the view's query, wrapped so that it gives the columns of a stored table. Call it in a transaction.

    Raises PluginError if a source or a column is missing, and one of `QUERY_ERRORS` if the query is not valid.
    """
    search_views_first(connection)
    public_names = dict[str, str](connection.execute(_PUBLIC_NAMES).fetchall())
    if absent := [name for name in spec.sources if name not in public_names]:
        raise PluginError(f"it needs the table {absent[0]}, which the database does not have")
    # A table's public view has another name if a user's object had its own name first.
    aliases = [
        sql.SQL("{} as not materialized (table {})").format(sql.Identifier(name), sql.Identifier(public_names[name]))
        for name in spec.sources
        if public_names[name] != name
    ]
    prefix = sql.SQL("with {} ").format(sql.SQL(", ").join(aliases)) if aliases else sql.SQL("")
    source = sql.SQL("({}\n) as query").format(sql.SQL(spec.query.strip().removesuffix(";")))
    # A binary result makes psycopg send the text as one statement, so a query with several is refused.
    probe = connection.execute(sql.SQL("{}select * from {} limit 0").format(prefix, source), binary=True)
    selected = {column.name for column in probe.description or ()}
    if missing := [c.name for c in spec.stored_columns if c.name not in selected and c not in _DEFAULTS]:
        raise PluginError(f"its query does not select {', '.join(missing)}")
    if missing := [name for name in spec.key if name not in selected]:
        raise PluginError(f"its query does not select {', '.join(missing)}; select that, or declare another `key`")
    values = (_value_of(column, is_selected=column.name in selected) for column in _inner_columns(spec))
    has_key = (sql.SQL("{} is not null").format(sql.Identifier(name)) for name in spec.key)
    return sql.SQL("{}select {} from {} where {}").format(
        prefix, sql.SQL(", ").join(values), source, sql.SQL(" and ").join(has_key)
    )


def _inner_columns(spec: ViewSpec) -> tuple[Column, ...]:
    return *spec.stored_columns, CREATED_AT


def _type_of(column: Column) -> str:
    return column.traits.sql_type + (' collate "C"' if column.traits.sql_type == "text" else "")


def _value_of(column: Column, *, is_selected: bool) -> sql.Composed:
    """Returns the item of a select list that gives a column its declared type."""
    value = _CONVERSIONS.get(column.kind, "{}") if is_selected else _DEFAULTS[column]
    name = sql.Identifier(column.name)
    return sql.SQL("{}::{} as {}").format(sql.SQL(value).format(name), sql.SQL(_type_of(column)), name)


def install_query(connection: Connection, spec: ViewSpec) -> None:
    """Creates or replaces the inner view. Raises PluginError, with nothing changed, if the query does not work."""
    inner = physical(spec.name)
    try:
        with connection.transaction():
            connection.execute(sql.SQL("create or replace view {} as {}").format(inner, rows_query(connection, spec)))
            read = connection.execute(_RELATIONS_READ, {"inner": inner.as_string(), "views": view_schema(connection)})
            if unnamed := sorted({name for (name,) in read} - set(spec.sources)):
                raise PluginError(f"its query reads {', '.join(unnamed)}, which `of` does not name")
    except (PluginError, *QUERY_ERRORS) as error:
        raise view_error(spec, error) from error


def view_error(spec: ViewSpec, cause: Exception) -> PluginError:
    """Returns the error to show for a view whose query failed."""
    reason = cause.diag.message_primary if isinstance(cause, psycopg.Error) else None
    return PluginError(f"the view {spec.name} does not work: {reason or cause}")


def install_failure(connection: Connection, spec: ViewSpec, message: str) -> None:
    """Creates or replaces the inner view with one that depends on no table, and that raises `message` when read."""
    columns = (sql.SQL("{} " + _type_of(column)).format(sql.Identifier(column.name)) for column in _inner_columns(spec))
    statement = sql.SQL("create or replace view {} as select * from lumen.fail({}) as failed ({})")
    connection.execute(statement.format(physical(spec.name), message, sql.SQL(", ").join(columns)))


def views_reading(connection: Connection, tables: Collection[str]) -> list[ViewSpec]:
    """Returns the plugin views whose queries read any of these tables."""
    return [spec for spec in declared_views(connection).values() if not set(spec.sources).isdisjoint(tables)]


@contextmanager
def remaking_views_of(connection: Connection, tables: Collection[str]) -> Iterator[None]:
    """Removes the queries that read these tables, lets the block change the tables, and installs the queries again.

    A query that no longer fits leaves its view broken, and does not undo the change. Call it under the schema lock, in
    a transaction that publishes.
    """
    views = views_reading(connection, tables) if tables else []
    for spec in views:
        install_failure(connection, spec, f"the view {spec.name} is being remade")
    yield
    for spec in views:
        try:
            install_query(connection, spec)
            store_view(connection, replace(spec, error=""))
        except PluginError as error:
            _log.warning("After the change to %s, %s", ", ".join(tables), error)
            install_failure(connection, spec, str(error))
            store_view(connection, replace(spec, error=str(error)))
