"""Serves the OpenAPI document and its viewer. The document is built on request, since tables can be added later."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from apiflask import APIBlueprint, APIFlask
from flask import Response
from flask_swagger_ui import get_swaggerui_blueprint

from lumen_api.access.guard import needs
from lumen_api.backend import backend
from lumen_api.filters import json_schemas
from lumen_api.http import query_strings, shapes
from lumen_api.http.errors import ApiError
from lumen_api.http.replies import reply
from lumen_api.reader import Reader
from lumen_api.routes.tables import documented_routes
from lumen_etl import __version__
from lumen_etl.store.schema.tables import TableSpec

Blueprints = Callable[[Mapping[str, TableSpec]], Iterable[APIBlueprint]]
"""Returns the routes to describe, given the tables that the database declares."""
_SCHEMES = {
    "ApiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    "Bearer": {"type": "http", "scheme": "bearer"},
}


def new_app(name: str) -> APIFlask:
    """Returns an APIFlask application with its built-in document, error replies and static files turned off."""
    app = APIFlask(name, "Lumen ETL", __version__, enable_openapi=False, json_errors=False, static_folder=None)  # type: ignore[arg-type]
    # Flask would inspect each hook and view at every request, to see whether it is a coroutine.
    app.ensure_sync = lru_cache(1024)(app.ensure_sync)  # type: ignore[method-assign]
    return app


def document(blueprints: Blueprints, declared: Mapping[str, TableSpec]) -> dict[str, Any]:
    """Returns the OpenAPI document: the routes, a path for each declared table, the errors and the security schemes."""
    spec = _generate(blueprints(declared))
    by_table = _generate([documented_routes(declared)])
    spec["paths"] |= {path: item for path, item in by_table["paths"].items() if path not in spec["paths"]}
    # APIFlask lists only the blueprints' tags, and a plugin's route can have one of its own.
    used = [tag for item in spec["paths"].values() for operation in item.values() for tag in operation.get("tags", ())]
    listed = [tag["name"] for tag in spec["tags"]]
    spec["tags"] = [{"name": name} for name in dict.fromkeys([*listed, *used])]
    schemas = by_table.get("components", {}).get("schemas", {}) | spec["components"]["schemas"]
    spec["components"] = {"schemas": schemas | {"Error": shapes.Error.model_json_schema()}, "securitySchemes": _SCHEMES}
    spec["security"] = [{}, *({name: []} for name in _SCHEMES)]
    codes: dict[int, list[str]] = {413: ["bad_request"]}
    for kind in ApiError.__subclasses__():
        codes.setdefault(kind.status, []).append(kind.code)
    content = {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}}
    errors = {str(status): {"description": " or ".join(codes[status]), "content": content} for status in sorted(codes)}
    for item in spec["paths"].values():
        for operation in item.values():
            operation["responses"] |= errors
            if table := declared.get(operation.pop(query_strings.FILTERED_TABLE, "")):
                _add_filters(operation["parameters"], table)
            if "requestBody" in operation:
                operation["requestBody"]["required"] = True
    return spec


def _add_filters(parameters: list[dict[str, Any]], table: TableSpec) -> None:
    """Adds the table's filters to an operation's query parameters, except for names that it has already."""
    taken = {parameter["name"] for parameter in parameters if parameter["in"] == "query"}
    for name, schema in json_schemas(table, for_query=True).items():
        if name not in taken:
            parameters.append({"in": "query", "name": name, "description": schema.pop("description"), "schema": schema})


def _generate(blueprints: Iterable[APIBlueprint]) -> dict[str, Any]:
    """Returns the document that APIFlask generates for these routes, by registering them on a throwaway application."""
    app = new_app(__name__)
    app.enable_openapi = True
    app.config.update(
        OPENAPI_VERSION="3.1.0", AUTO_SERVERS=False, AUTO_404_RESPONSE=False, AUTO_VALIDATION_ERROR_RESPONSE=False
    )
    for blueprint in blueprints:
        app.register_blueprint(blueprint)
    with app.app_context():
        return {"tags": [], **app.spec}  # type: ignore[dict-item]


def install(app: APIFlask, blueprints: Blueprints) -> None:
    """Adds `/openapi.json` and Swagger UI to `app`."""
    documents: dict[tuple[TableSpec, ...], dict[str, Any]] = {}

    @app.get("/openapi.json")
    @needs("nothing")
    def openapi() -> Response:
        declared = backend().db.read(Reader.tables)
        if (key := tuple(declared.values())) not in documents:
            documents[key] = document(blueprints, declared)
        return reply(documents[key])

    viewer = get_swaggerui_blueprint(
        "/docs/swagger-ui", "/openapi.json", {"app_name": "Lumen ETL", "validatorUrl": None}
    )
    app.register_blueprint(viewer)
    app.add_url_rule("/docs/swagger-ui", "swagger_ui.show")
    needs("nothing")(app.view_functions["swagger_ui.show"])
