"""Builds the routes that plugins add, through the hooks `extend_api` and `register_routes`."""

from collections.abc import Iterator, Sequence
from functools import wraps
from typing import Any

from apiflask import APIBlueprint
from flask import Response

from lumen_api.backend import backend
from lumen_api.http import shapes
from lumen_api.http.query_strings import FILTERED_TABLE, with_every_value
from lumen_api.http.replies import page_reply, reply
from lumen_api.queries.plugin_reader import run_handler
from lumen_etl.errors import PluginError
from lumen_etl.pipeline.plugins.discovery import Plugin
from lumen_etl.plugin.api import Listing, Parameters, Reply, Route, Row
from lumen_etl.plugin.api.parameters import Filtered


def add_route(routes: APIBlueprint, plugin: str, route: Route) -> None:
    """Adds the view of one `@route` of the named plugin to the blueprint."""

    @wraps(route.handler, assigned=("__doc__",), updated=())  # APIFlask takes the summary from the docstring.
    def view(parameters: Parameters, **path: str) -> Response:
        if isinstance(parameters, Filtered):
            with_every_value(parameters)
        result = run_handler(backend().db, route.handler, parameters, **path)
        if isinstance(result, Listing):
            return page_reply(result)
        return reply(result.body, coverage=result.coverage) if isinstance(result, Reply) else reply(result)

    extensions = {FILTERED_TABLE: route.filtered_table} if route.filtered_table else None
    documented = routes.doc(tags=[route.tag], extensions=extensions)(view)
    documented = routes.output(route.response or shapes.AnyObject)(documented)
    documented = routes.input(route.parameters, "query", "parameters")(documented)
    for path in route.paths:
        routes.get(path, endpoint=endpoint_name(plugin, route.paths[0]))(documented)


def endpoint_name(plugin: str, path: str) -> str:
    """Returns the Flask endpoint of a plugin's route. It names the plugin, since a clash of paths is reported by it."""
    return f"{plugin}:{path}".replace(".", "_")


def flask_routes(plugins: Sequence[Plugin]) -> Iterator[APIBlueprint]:
    """Yields a blueprint for each plugin that has the hook `register_routes`, which fills it."""
    for plugin in (plugin for plugin in plugins if plugin.has_routes):
        routes = APIBlueprint(f"plugin_{plugin.name.replace('.', '_')}", __name__, tag=f"Plugin {plugin.name}")
        try:
            plugin.hooks.register_routes(routes=routes, query=_query)
        except Exception as error:
            raise PluginError(f"register_routes of the plugin {plugin.name} failed: {error!r}") from error
        yield routes


def _query(statement: str, *parameters: Any) -> list[Row]:
    """Runs a plugin's SQL on a connection of its own. This is the `query` that `register_routes` is given."""
    return run_handler(backend().db, lambda reader: reader.query(statement, *parameters))
