"""Runs a plugin's view on the stored tables, to compare its rows with those of the view that the database has."""

from psycopg import sql

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.errors import PluginError
from lumen_etl.pipeline.transform.detached import Row
from lumen_etl.pipeline.transform.preview import Preview, in_json_form
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.ddl import physical
from lumen_etl.store.schema.view_queries import QUERY_ERRORS, rows_query, view_error
from lumen_etl.store.schema.view_specs import ViewSpec, declared_views


def preview_view(connection: Connection, spec: ViewSpec, span: Span, examples: int) -> Preview:
    """Compares the rows whose `ledger` is in the span, and keeps up to `examples` for each outcome. Writes nothing.

    Raises PluginError if the view's query fails, or gives several rows for one key.
    """
    found, old = Preview(Ranges([span])), declared_views(connection).get(spec.name)
    after, before = view_rows(connection, spec, span), {}
    if old:
        try:
            before = _read(connection, old, physical(old.name), span)
        except (PluginError, *QUERY_ERRORS):  # The old view is broken, so it has no rows to compare.
            before = {}
    for key in {**after, **before}:
        found.add(", ".join(key), before.get(key, {}), after.get(key, {}), examples)
    return found


def view_rows(connection: Connection, spec: ViewSpec, span: Span) -> dict[tuple[str, ...], Row]:
    """Returns the rows of the view's query that are in the span, in the API's JSON form and in order, by their keys."""
    try:
        with connection.transaction():
            return _read(connection, spec, sql.SQL("({})").format(rows_query(connection, spec)), span)
    except (PluginError, *QUERY_ERRORS) as error:
        raise view_error(spec, error) from error


def _read(connection: Connection, spec: ViewSpec, source: sql.Composable, span: Span) -> dict[tuple[str, ...], Row]:
    key_texts = sql.SQL(", ").join(sql.SQL("{}::text").format(sql.Identifier(name)) for name in spec.key)
    query = sql.SQL("select array[{}], contract_id, {} from {} as shown where ledger between {} and {} order by {}")
    values = sql.SQL(", ").join([*map(in_json_form, spec.columns), sql.SQL("null")])
    order = sql.SQL(", ").join(sql.Identifier("shown", name) for name in spec.key)
    columns, rows = ["contract_id", *(column.name for column in spec.columns)], dict[tuple[str, ...], Row]()
    for key, *row in connection.execute(query.format(key_texts, values, source, *span, order)):
        if tuple(key) in rows:
            repeated = dict(zip(spec.key, key, strict=True))
            raise PluginError(f"it has several rows for {repeated}; declare a `key` that tells them apart")
        rows[tuple(key)] = dict(zip(columns, row, strict=False))
    return rows
