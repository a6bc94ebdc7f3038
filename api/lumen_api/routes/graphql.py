"""Serves GraphQL queries, within limits on their cost and on the size of the reply."""

import logging
from typing import Any

from apiflask import APIBlueprint
from ariadne import graphql_sync
from flask import Response, render_template
from graphql import DocumentNode, GraphQLError, parse
from pydantic import Field

from lumen_api.backend import backend
from lumen_api.graphql.cost import cost_rule
from lumen_api.graphql.schema import build_schema
from lumen_api.graphql.size import ReplyMeter
from lumen_api.http import shapes
from lumen_api.http.errors import NotFoundError, to_api_error
from lumen_api.http.parameters import Parameters
from lumen_api.http.replies import reply
from lumen_api.reader import Reader

routes = APIBlueprint("graphql", __name__, tag="GraphQL")

_MAX_TOKENS = 5000
_SILENT = logging.Logger(__name__, logging.CRITICAL)  # A caller's mistake is not logged, and `to_api_error` logs ours.


class Request(Parameters):
    query: str
    variables: dict[str, Any] | None = None
    operation_name: str | None = Field(None, alias="operationName")


def _parse(_: Any, data: dict[str, Any]) -> DocumentNode:
    try:
        return parse(data["query"], max_tokens=_MAX_TOKENS)
    except RecursionError:
        raise GraphQLError("the query is nested too deeply") from None


def _format_error(error: GraphQLError, debug: bool = False) -> dict[str, Any]:
    """Returns an error as the caller sees it. A resolver's failure gets the message and code that REST would give."""
    if error.path and error.original_error and not isinstance(error.original_error, GraphQLError):
        cause = to_api_error(error.original_error)
        return {**error.formatted, "message": str(cause), "extensions": {"code": cause.code}}
    return {**error.formatted, "message": error.message.encode(errors="replace").decode()}


@routes.post("/graphql")
@routes.input(Request, "json", "body")
@routes.output(shapes.AnyObject)
def graphql(body: Request) -> Response:
    """A GraphQL query. Its errors come with status 200."""
    settings, meter = backend().settings, ReplyMeter()
    _, result = graphql_sync(
        build_schema(tuple(backend().db.read(Reader.tables).values()), backend().db.extensions),
        body.model_dump(by_alias=True),
        query_parser=_parse,
        validation_rules=[cost_rule(settings.graphql_max_depth, settings.graphql_max_complexity, body.variables or {})],
        introspection=settings.graphql_introspection_enabled,
        error_formatter=_format_error,
        logger=_SILENT,
        middleware=[meter],  # type: ignore[list-item]  # graphql-core also takes an object with `resolve`.
    )
    return reply(meter.checked(result))


@routes.get("/graphql")
@routes.output(shapes.Text, content_type="text/html")
def graphiql() -> Response:
    """GraphiQL, an editor for queries."""
    if not backend().settings.graphql_introspection_enabled:
        raise NotFoundError("GraphiQL is turned off")
    return Response(render_template("graphiql.html"), mimetype="text/html")
