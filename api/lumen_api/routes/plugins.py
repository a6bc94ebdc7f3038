"""The routes that plugins add."""

from collections.abc import Iterator, Sequence
from typing import Any

from apiflask import APIBlueprint
from psycopg.rows import dict_row
from psycopg.types.string import TextLoader

from lumen_api.backend import backend
from lumen_api.http.errors import BadRequestError
from lumen_api.http.replies import plain
from lumen_api.reader import Reader
from lumen_etl.errors import PluginError
from lumen_etl.pipeline.plugins.discovery import Plugin
from lumen_etl.store.read.paging import is_storable
from lumen_etl.store.schema.views import search_views_first


def plugin_routes(plugins: Sequence[Plugin]) -> Iterator[APIBlueprint]:
    for plugin in (plugin for plugin in plugins if plugin.has_routes):
        routes = APIBlueprint(f"plugin_{plugin.name.replace('.', '_')}", __name__, tag=f"Plugin {plugin.name}")
        try:
            plugin.hooks.register_routes(routes=routes, query=_query)
        except Exception as error:
            raise PluginError(f"register_routes of the plugin {plugin.name} failed: {error!r}") from error
        yield routes


def _query(statement: str, *parameters: Any) -> list[dict[str, Any]]:
    def run(reader: Reader) -> list[dict[str, Any]]:
        with reader.connection.transaction():  # Its SQL is not written for one index, as the API's own is.
            reader.connection.execute("set local enable_seqscan = on; set local enable_bitmapscan = on")
            search_views_first(reader.connection)
            cursor = reader.connection.cursor(row_factory=dict_row)
            cursor.adapters.register_loader("numeric", TextLoader)
            return cursor.execute(statement, parameters or None).fetchall()

    if not all(is_storable(value) for value in parameters if isinstance(value, str)):
        raise BadRequestError("a parameter holds a NUL or is not valid text")
    return plain(backend().db.read(run))  # type: ignore[no-any-return]
