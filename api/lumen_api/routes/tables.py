"""Builds the routes that list tables.

`/tables/{table}` and `/contracts/{contract_id}/{table}` serve any table in the database, so a new one needs no restart.
Plugins add shorter or narrower routes for their own tables.
"""

from collections.abc import Mapping

from apiflask import APIBlueprint
from flask import Response

from lumen_api.backend import backend
from lumen_api.database_access import DatabaseAccess
from lumen_api.extensions import Extensions, by_name
from lumen_api.http import shapes
from lumen_api.http.query_strings import FILTERED_TABLE, with_every_value
from lumen_api.http.replies import Listing, PageBody, reply
from lumen_api.queries import tables
from lumen_api.reader import Reader
from lumen_api.routes.plugins import add_route, endpoint_name
from lumen_api.shortcut import has_shortcut
from lumen_etl.plugin.api import Paging, Party, Route, TableRoute
from lumen_etl.store.schema.tables import DETAIL_TABLES, TableSpec

_DETAIL_TABLES = {spec.name for spec in DETAIL_TABLES if spec.public}


def table_routes(extensions: Extensions, declared: Mapping[str, TableSpec]) -> APIBlueprint:
    """Returns the routes of any table, and the plugins' routes. `declared` only fills in the OpenAPI document."""
    _check_paths(extensions)
    routes = APIBlueprint("tables", __name__)
    for plugin, table_route in extensions.with_plugins(TableRoute):
        _add_table_route(routes, endpoint_name(plugin, table_route.path), table_route, declared)
    for plugin, route in extensions.with_plugins(Route):
        add_route(routes, plugin, route)

    @routes.get("/v1/tables")
    @routes.output(shapes.Tables)
    def list_tables() -> Response:
        """Every table, with its columns, version, coverage and gaps."""
        return reply({"tables": backend().db.read(tables.describe_tables)})

    @routes.get("/tables/<table>")
    @routes.get("/contracts/<contract_id>/<table>")
    @routes.input(Paging, "query", "paging")
    @routes.doc(hide=True)
    @has_shortcut(_any_table)
    def any_table(table: str, paging: Paging, contract_id: str | None = None) -> Response:
        return _any_table(backend().db, with_every_value(paging), table, contract_id).reply(offset=paging.offset)

    return routes


def _check_paths(extensions: Extensions) -> None:
    """Raises PluginError if plugins declare a path twice. The application checks for clashes with its other routes."""
    paths = [(plugin, route.path) for plugin, route in extensions.with_plugins(TableRoute)]
    paths += [(plugin, path) for plugin, route in extensions.with_plugins(Route) for path in route.paths]
    by_name("route", paths, str)


def documented_routes(declared: Mapping[str, TableSpec]) -> APIBlueprint:
    """Returns the two routes of `any_table` written out for each table. Only the OpenAPI document uses them."""
    routes = APIBlueprint("every_table", __name__, tag="Every table")
    for name, spec in declared.items():
        for path in (f"/tables/{name}", f"/contracts/<contract_id>/{name}"):
            route = TableRoute(path, name, spec.description.partition("\n")[0], tag="Every table")
            _add_table_route(routes, path, route, declared)
    return routes


def _add_table_route(routes: APIBlueprint, endpoint: str, route: TableRoute, declared: Mapping[str, TableSpec]) -> None:
    """Registers a paged list of a table's rows at the path that a plugin asked for."""
    row = shapes.row_of(declared[route.table]) if route.table in declared else shapes.Placed

    def read_page(
        db: DatabaseAccess, paging: Paging, contract_id: str | None = None, address: str | None = None
    ) -> PageBody:
        party = Party(route.address_columns, address) if address else None
        as_array = route.is_array and "after" not in paging.model_fields_set
        read = db.read_page if tables.is_plain(paging) and not party else db.read
        # An array has no cursor to resume from, so its search may not stop early.
        listing = read(tables.rows, route.table, contract_id, paging, party=party, may_stop_early=not as_array)
        return PageBody.of(listing, bare=as_array)

    @routes.get(route.path, endpoint=endpoint)
    @routes.input(Paging, "query", "paging")
    @routes.output(shapes.array_or_page_of(row) if route.is_array else shapes.page_of(row))
    @routes.doc(summary=route.summary, tags=[route.tag], extensions={FILTERED_TABLE: route.table})
    @has_shortcut(read_page)
    def view(paging: Paging, **path: str) -> Response:
        return read_page(backend().db, with_every_value(paging), **path).reply(offset=paging.offset)


def _any_table(db: DatabaseAccess, paging: Paging, table: str, contract_id: str | None = None) -> PageBody:
    read = db.read_page if tables.is_plain(paging) else db.read
    return PageBody.of(read(_rows_of_known_table, table, contract_id, paging))


def _rows_of_known_table(reader: Reader, table: str, contract: str | None, paging: Paging) -> Listing:
    if table not in _DETAIL_TABLES:  # An upgraded database gains those at its first write, and lists none before.
        reader.table(table)  # This raises NotFoundError for an unknown table.
    return tables.rows(reader, table, contract, paging)
