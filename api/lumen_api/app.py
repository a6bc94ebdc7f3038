"""Builds the Flask application from the API's own routes and those of the installed plugins."""

import re
from collections.abc import Mapping

from apiflask import APIBlueprint, APIFlask
from flask import Request, abort, request
from flask_cors import CORS

from lumen_api import explorer, metrics, mounts
from lumen_api.access import guard, shares
from lumen_api.backend import Backend
from lumen_api.database_access import DatabaseAccess
from lumen_api.explorer import sign_in
from lumen_api.extensions import Extensions
from lumen_api.graphql import schema
from lumen_api.http import errors, openapi, query_strings
from lumen_api.http.common_headers import with_common_headers
from lumen_api.http.parameters import check_path
from lumen_api.http.replies import COMPLETE_HEADER, HINT_HEADER, LEDGERS_HEADER
from lumen_api.routes import admin, events, feed, graphql, health, interfaces, tables, webhooks
from lumen_api.routes.plugins import flask_routes
from lumen_api.shortcut import with_shortcut
from lumen_etl.config.settings import Settings
from lumen_etl.errors import PluginError
from lumen_etl.formats.signatures import FEED_HEADER
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.pipeline.plugins.installation import load_installation
from lumen_etl.store.postgres.database import Database
from lumen_etl.store.schema.tables import TableSpec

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
    app.extensions |= {"metrics": request_metrics, "gate": gate}
    admit = guard.checker(app, settings, gate)
    check_query = query_strings.checker(app)

    @app.before_request
    def admit_and_check() -> None:
        # Each use of the proxy `request` costs as much as a small check does, so they all get the object itself.
        current: Request = request._get_current_object()  # type: ignore[attr-defined]
        if current.url_rule:
            current.environ[metrics.ROUTE] = current.url_rule.rule
        admit(current)
        check_query(current)
        _check_chunked_body(current, settings.api_max_body_bytes)
        check_path(current.view_args or {})

    own_hooks = admit_and_check, sign_in.forget_unusable_key
    served = with_common_headers(with_shortcut(app, app.extensions["lumen"], gate, own_hooks))
    app.wsgi_app = shares.closing_tickets(request_metrics.counting(served))  # type: ignore[assignment,method-assign]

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

    return app


def _check_chunked_body(current: Request, max_bytes: int) -> None:
    """Refuses a chunked body that is too large. Werkzeug would truncate it, or ignore it."""
    if "HTTP_TRANSFER_ENCODING" in current.environ:
        current.environ["wsgi.input_terminated"], current.max_content_length = True, max_bytes + 1
        if len(current.get_data()) > max_bytes:
            abort(413)


def _check_for_clashes(app: APIFlask) -> None:
    """Raises `PluginError` if two routes have the same method and path."""
    owners: dict[tuple[str, str], str] = {}
    for rule in app.url_map.iter_rules():
        for method in (rule.methods or set()) - {"HEAD", "OPTIONS"}:
            if owners.setdefault((method, re.sub("<[^>]*>", "*", rule.rule)), rule.endpoint) != rule.endpoint:
                raise PluginError(
                    f"the route {method} {rule.rule} of {rule.endpoint} is taken already; choose another path"
                )
