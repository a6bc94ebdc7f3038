"""Refuses a query parameter that its route does not know, since ignoring a filter would give the wrong rows."""

from collections.abc import Callable, Collection
from functools import cache
from typing import Any, NamedTuple, TypeVar

from flask import Flask, Request, request
from pydantic import BaseModel

from lumen_api.http.errors import BadRequestError
from lumen_api.http.parameters import Filtered, unknown_name

F = TypeVar("F", bound=Filtered)

FILTERED_TABLE = "x-filtered-table"
"""The key of an OpenAPI operation that names the table whose filters the route takes."""
# These endpoints are pages for a browser, or forward to another server.
_UNCHECKED = ("explorer.", "swagger_ui.", "graphql.graphiql", "mount")


class _KnownParameters(NamedTuple):
    """A route's query parameters, and whether it takes any other name as a filter on a table."""

    names: Collection[str]
    takes_filters: bool


def checker(app: Flask) -> Callable[[Request], None]:
    """Returns a function that refuses a request to `app` with an unknown parameter, or a single one given twice."""

    @cache
    def known_parameters(endpoint: str) -> _KnownParameters | None:
        """Returns the parameters that an endpoint declares, or None if its query string is not to be checked."""
        inputs = getattr(app.view_functions[endpoint], "_spec", {}).get("args") or ()
        schemas = [schema for schema, location in inputs if location in ("query", "querystring")]
        # A plugin's route that declares nothing may read the query by itself.
        if endpoint.startswith(_UNCHECKED) or (endpoint.startswith("plugin_") and not schemas):
            return None
        takes_filters = any(isinstance(schema, type) and issubclass(schema, Filtered) for schema in schemas)
        return _KnownParameters({name for schema in schemas for name in _parameter_names(schema)}, takes_filters)

    def check(current: Request) -> None:
        if not current.query_string or current.method == "OPTIONS" or current.endpoint is None:
            return
        if (known := known_parameters(current.endpoint)) is None:
            return
        for name, values in current.args.lists():
            if name not in known.names and not known.takes_filters:
                raise BadRequestError(unknown_name("there is no parameter", name, known.names))
            if name in known.names and len(values) > 1 and not current.endpoint.startswith("plugin_"):
                raise BadRequestError(f"{name} is given twice")

    return check


def _parameter_names(schema: Any) -> list[str]:
    """Returns the parameter names of a Pydantic model, or of a plugin's marshmallow schema."""
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        return [field.alias or name for name, field in schema.model_fields.items()]
    return [field.data_key or name for name, field in schema.fields.items()]


def with_every_value(parameters: F) -> F:
    """Gives each filter in `parameters` all its values from the query string, and returns `parameters`.

    APIFlask keeps only the first value of a repeated parameter, but a filter matches any of them.
    """
    for name in parameters.column_filters:
        parameters.column_filters[name] = request.args.getlist(name)
    return parameters
