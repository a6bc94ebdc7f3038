"""Serves the health report, and the liveness and readiness probes."""

from typing import Any

import psycopg
from apiflask import APIBlueprint
from flask import Response

from lumen_api.access.guard import needs
from lumen_api.backend import backend
from lumen_api.http import shapes
from lumen_api.http.errors import ApiError
from lumen_api.http.replies import reply
from lumen_api.queries.health import read_health
from lumen_etl.errors import StoreError
from lumen_etl.store.coverage.progress import read_progress

routes = APIBlueprint("probes", __name__)

_ALIVE: Any = {200: {"description": "Alive"}}
_READY: Any = {200: {"description": "Ready"}, 503: {"description": "Not ready"}}


@routes.get("/health")
@needs("nothing")
@routes.output(shapes.Health)
def health() -> Response:
    """How far indexing has come, and its gaps."""
    mounts = {name: f"/{name}" for name in backend().settings.instance_mounts}
    return reply(backend().db.read_health(read_health) | ({"mounts": mounts} if mounts else {}))


@routes.get("/livez")
@needs("nothing")
@routes.doc(responses=_ALIVE)
def livez() -> Response:
    """200 while the server runs."""
    return Response()


@routes.get("/readyz")
@needs("nothing")
@routes.doc(responses=_READY)
def readyz() -> Response:
    """200 if the database answers and indexing is near the tip, else 503."""
    settings = backend().settings
    try:
        progress = backend().db.read_health(lambda reader: read_progress(reader.connection))
    except (psycopg.Error, StoreError, ApiError):
        return Response(status=503)
    age = progress.seconds_since_advance
    ready = age is not None and age <= settings.readyz_max_age_secs and progress.lag < settings.readyz_lag_threshold
    return Response(status=200 if ready else 503)
