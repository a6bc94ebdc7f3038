"""Builds the Flask application."""

import re
import uuid

from flask import Flask, Response, request

from lumen_api import errors, health, metrics, routes
from lumen_api.backend import Backend
from lumen_etl.settings import Settings
from lumen_etl.store.database import Database

_REQUEST_ID = re.compile(r"[ -~]{1,200}")


def create_app(settings: Settings, database: Database) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.extensions["lumen"] = Backend(settings, database)
    errors.install(app)
    metrics.install(app)
    app.register_blueprint(health.probes)
    app.register_blueprint(routes.data)

    @app.after_request
    def identify(response: Response) -> Response:
        given = request.headers.get("x-request-id", "")
        response.headers["x-request-id"] = given if _REQUEST_ID.fullmatch(given) else str(uuid.uuid4())
        return response

    return app
