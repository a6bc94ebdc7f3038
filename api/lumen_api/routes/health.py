"""Health and readiness."""

from typing import Any

import psycopg
from apiflask import APIBlueprint
from flask import Response

from lumen_api import shapes
from lumen_api.access import needs
from lumen_api.backend import backend
from lumen_api.queries.tables import shown_ranges
from lumen_api.reader import Reader
from lumen_api.replies import reply
from lumen_etl import __version__
from lumen_etl.errors import StoreError
from lumen_etl.networks import SIMULATED_PASSPHRASE
from lumen_etl.ranges import Ranges
from lumen_etl.store.progress import read_progress

routes = APIBlueprint("probes", __name__)

_DEGRADED_LAG, _DEGRADED_AGE_SECS = 100, 120
_GAPS_SHOWN = 20
_ALIVE: Any = {200: {"description": "Alive"}}
_READY: Any = {200: {"description": "Ready"}, 503: {"description": "Not ready"}}


@routes.get("/health")
@needs("nothing")
@routes.output(shapes.Health)
def health() -> Response:
    """How far indexing has come, and its gaps."""
    mounts = {name: f"/{name}" for name in backend().settings.instance_mounts}
    return reply(backend().read(read_health) | ({"mounts": mounts} if mounts else {}))


def gaps_by_table(reader: Reader) -> dict[str, Ranges]:
    return reader.remembered("gaps", lambda: {name: reader.standing(spec).gaps for name, spec in reader.tables.items()})


def _all_gaps(reader: Reader) -> dict[str, Any]:
    gaps = Ranges.union(gaps_by_table(reader).values())
    return {"gap_ledgers": gaps.size, "gaps": shown_ranges(gaps)[:_GAPS_SHOWN]}


def read_health(reader: Reader) -> dict[str, Any]:
    progress, network = read_progress(reader.connection), reader.database.network
    body: dict[str, Any] = {
        "status": "starting",
        "network": network and network.name,
        "network_passphrase": network and network.passphrase,
        "simulated": bool(network and network.passphrase == SIMULATED_PASSPHRASE),
        "version": __version__,
        "commit": None,
        "build_time": None,
        **reader.remembered("all gaps", lambda: _all_gaps(reader)),
    }
    if progress.seconds_since_advance is not None:
        degraded = progress.lag >= _DEGRADED_LAG or progress.seconds_since_advance > _DEGRADED_AGE_SECS
        body |= {
            "status": "degraded" if degraded else "ok",
            "last_processed_ledger": progress.last_ledger,
            "chain_tip_ledger": progress.chain_tip,
            "lag_ledgers": progress.lag,
            "seconds_since_cursor_update": progress.seconds_since_advance,
            "events_ingested_total": progress.events_ingested,
            "errors_total": progress.errors,
        }
    return body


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
        progress = backend().read(lambda reader: read_progress(reader.connection))
    except (psycopg.Error, StoreError):
        return Response(status=503)
    age = progress.seconds_since_advance
    ready = age is not None and age <= settings.readyz_max_age_secs and progress.lag < settings.readyz_lag_threshold
    return Response(status=200 if ready else 503)
