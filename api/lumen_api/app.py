"""Builds the Flask application from the API's own routes and those of the installed plugins."""

import random
import re
import uuid
from collections.abc import Mapping

from apiflask import APIBlueprint, APIFlask
from flask import Response, abort, request
from flask_cors import CORS

from lumen_api import explorer, metrics, mounts
from lumen_api.access import guard
from lumen_api.backend import Backend
from lumen_api.database_access import DatabaseAccess
from lumen_api.extensions import Extensions
from lumen_api.graphql import schema
from lumen_api.http import errors, openapi
from lumen_api.http.parameters import checked_address, checked_contract
from lumen_api.http.replies import COMPLETE_HEADER, HINT_HEADER, LEDGERS_HEADER
from lumen_api.routes import admin, events, feed, graphql, health, interfaces, tables, webhooks
from lumen_api.routes.plugins import flask_routes
from lumen_etl.config.settings import Settings
from lumen_etl.errors import PluginError
from lumen_etl.formats.signatures import FEED_HEADER
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.pipeline.plugins.installation import load_installation
from lumen_etl.store.postgres.database import Database
from lumen_etl.store.schema.tables import TableSpec

_REQUEST_ID = re.compile(r"[ -~]{1,200}")
_CORS_EXPOSED_HEADERS = [
    COMPLETE_HEADER,
    HINT_HEADER,
    LEDGERS_HEADER,
    FEED_HEADER,
    "x-request-id",
    "ETag",
    "Retry-After",
    "X-RateLimit-Limit",
    "X-RateLimit-Remaining",
]
_PATH_CHECKS = {"contract_id": checked_contract, "address": checked_address}


def create_app(
    settings: Settings, database: Database, catalog: Catalog | None = None, *, previous: APIFlask | None = None
) -> APIFlask:
    """Returns the API as a WSGI application. `catalog` replaces the catalog of the installed plugins.

    `previous` is the application that this one replaces in a running worker. They share their connections, rate
    limits and metrics.
    """
    app = openapi.new_app(__name__)
    app.config["MAX_CONTENT_LENGTH"] = settings.api_max_body_bytes
    app.url_map.merge_slashes = False
    installation = load_installation(settings.plugins_dir)
    installation.log_problems()
    errors.install(app)
    extensions, catalog = Extensions.load(installation.plugins), catalog or installation.catalog
    if previous:
        request_metrics, gate = previous.extensions["metrics"], previous.extensions["gate"]
        app.extensions["lumen"] = previous.extensions["lumen"].with_plugins(catalog, extensions)
    else:
        request_metrics = metrics.RequestMetrics()
        db = DatabaseAccess.open(database, extensions, request_metrics.count_enriched)
        gate = guard.Gate(settings, db.pools.admission)
        app.extensions["lumen"] = Backend.build(settings, db, catalog, gate.admit_to_rpc)
    request_metrics.install(app)
    guard.install(app, settings, gate)
    if origins := [origin.rstrip("/") for origin in settings.cors_allowed_origins]:
        # flask-cors would take an origin with brackets or a star for a pattern, so each is escaped.
        exact = "*" if "*" in origins else [re.compile(re.escape(origin) + "$", re.IGNORECASE) for origin in origins]
        CORS(app, origins=exact, send_wildcard=True, expose_headers=_CORS_EXPOSED_HEADERS, max_age=600)

    from_plugins = list(flask_routes(installation.plugins))

    def blueprints(declared: Mapping[str, TableSpec]) -> list[APIBlueprint]:
        """Returns the routes that the OpenAPI document describes, given the tables that the database declares."""
        built_in = [events.routes, tables.table_routes(extensions, declared), interfaces.routes, graphql.routes]
        return [*built_in, feed.routes, webhooks.routes, admin.routes, health.routes, metrics.routes, *from_plugins]

    explorer.install(app, extensions)
    schema.check_extensions(extensions)
    for blueprint in blueprints({}):
        app.register_blueprint(blueprint)
    _check_for_clashes(app)
    openapi.install(app, blueprints)
    mounts.install(app, settings.instance_mounts)

    @app.before_request
    def check_input() -> None:
        """Refuses a chunked body that is too large, and a malformed contract id or address in the path."""
        if "HTTP_TRANSFER_ENCODING" in request.environ:  # Werkzeug would truncate a chunked body, or ignore it.
            request.environ["wsgi.input_terminated"], request.max_content_length = True, settings.api_max_body_bytes + 1
            if len(request.get_data()) > settings.api_max_body_bytes:
                abort(413)
        for name, value in (request.view_args or {}).items():
            if name in _PATH_CHECKS:
                _PATH_CHECKS[name](value)

    @app.after_request
    def add_common_headers(response: Response) -> Response:
        given = request.environ.get("HTTP_X_REQUEST_ID", "")
        response.headers["x-request-id"] = given if _REQUEST_ID.fullmatch(given) else _new_request_id()
        response.headers.add("X-Content-Type-Options", "nosniff")
        return response

    return app


def _new_request_id() -> str:
    """Returns a random UUID. It need not be secret, and `uuid4` makes a system call that would give up the GIL."""
    return str(uuid.UUID(int=random.getrandbits(128), version=4))


def _check_for_clashes(app: APIFlask) -> None:
    """Raises `PluginError` if two routes have the same method and path."""
    owners: dict[tuple[str, str], str] = {}
    for rule in app.url_map.iter_rules():
        for method in (rule.methods or set()) - {"HEAD", "OPTIONS"}:
            if owners.setdefault((method, re.sub("<[^>]*>", "*", rule.rule)), rule.endpoint) != rule.endpoint:
                raise PluginError(
                    f"the route {method} {rule.rule} of {rule.endpoint} is taken already; choose another path"
                )
