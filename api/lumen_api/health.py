"""Health and readiness."""

from typing import Any

import psycopg
from flask import Blueprint, Response

from lumen_api.backend import backend
from lumen_api.replies import reply
from lumen_etl import __version__
from lumen_etl.errors import StoreError
from lumen_etl.networks import SIMULATED_PASSPHRASE
from lumen_etl.store.progress import read_progress

probes = Blueprint("probes", __name__)

_DEGRADED_LAG, _DEGRADED_AGE_SECS = 100, 120
_GAPS_SHOWN = 20


@probes.get("/health")
def health() -> Response:
    """How far indexing has come, and its gaps."""
    progress, network = backend().read(read_progress), backend().network
    gaps = backend().completeness(progress.revision).gaps
    body: dict[str, Any] = {
        "status": "starting",
        "network": network and network.name,
        "network_passphrase": network and network.passphrase,
        "simulated": bool(network and network.passphrase == SIMULATED_PASSPHRASE),
        "version": __version__,
        "commit": None,
        "build_time": None,
        "gap_ledgers": gaps.size,
        "gaps": [
            {"from_ledger": gap.first, "to_ledger": gap.last} for gap, _ in zip(gaps, range(_GAPS_SHOWN), strict=False)
        ],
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
    return reply(body)


@probes.get("/livez")
def livez() -> Response:
    """200 while the server runs."""
    return Response()


@probes.get("/readyz")
def readyz() -> Response:
    """200 if the database answers and indexing is near the tip, else 503."""
    settings = backend().settings
    try:
        progress = backend().read(read_progress)
    except (psycopg.Error, StoreError):
        return Response(status=503)
    age = progress.seconds_since_advance
    ready = age is not None and age <= settings.readyz_max_age_secs and progress.lag < settings.readyz_lag_threshold
    return Response(status=200 if ready else 503)
