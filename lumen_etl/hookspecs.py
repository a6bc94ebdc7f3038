"""Defines the hooks that a plugin can implement. A plugin is a module in the `lumen_etl` entry-point group."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import pluggy

if TYPE_CHECKING:
    from apiflask import APIBlueprint

    from lumen_etl.plugin.api import ApiExtension
    from lumen_etl.plugin.rollups import Rollup
    from lumen_etl.plugin.tables import AppendTable, Extension, LatestTable
    from lumen_etl.plugin.views import View

PROJECT = "lumen_etl"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


class Query(Protocol):
    def __call__(self, statement: str, *parameters: Any) -> list[dict[str, Any]]:
        """Runs read-only SQL, with `%s` for each parameter. Amounts come back as decimal text."""


@hookspec
def register_tables() -> "Sequence[AppendTable | LatestTable | Rollup | View]":
    """Returns the plugin's tables."""
    raise NotImplementedError


@hookspec
def extend_tables() -> "Sequence[Extension]":
    """Returns what the plugin adds to tables, its own or another plugin's."""
    raise NotImplementedError


@hookspec
def extend_api() -> "Sequence[ApiExtension]":
    """Returns the plugin's routes, MCP tools, GraphQL fields and explorer pages. See `lumen_etl.plugin.api`.

    Only processes that serve requests or send webhooks call it, so imports inside it cost the pipeline nothing.
    """
    raise NotImplementedError


@hookspec
def register_routes(routes: "APIBlueprint", query: Query) -> None:
    """Adds Flask routes of any method to the API. They get its keys, limits, errors and OpenAPI document."""
