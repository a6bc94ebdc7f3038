"""Builds the health report, which says how far indexing has come and which ledgers are missing.

A *gap* is ledgers that are wanted and not held. A *hole* is ledgers between wanted ranges that nobody asked for.
"""

from typing import Any

from lumen_api.queries.tables import shown_ranges
from lumen_api.reader import Reader
from lumen_etl import __version__
from lumen_etl.chain.networks import SIMULATED_PASSPHRASE
from lumen_etl.chain.ranges import Ranges
from lumen_etl.store.coverage.follower_state import follower_notice, read_follower_state
from lumen_etl.store.coverage.notices import read_notices
from lumen_etl.store.coverage.progress import read_progress

_DEGRADED_LAG, _DEGRADED_AGE_SECS = 100, 120
_RANGES_SHOWN = 20


def _missing_ledgers(reader: Reader) -> dict[str, Any]:
    """Returns the report's fields about the gaps and holes of all the public tables together."""
    statuses = [reader.status(spec) for spec in reader.tables().values()]
    gaps, holes = Ranges.union(status.gaps for status in statuses), Ranges.union(status.holes for status in statuses)
    return {
        "gap_ledgers": gaps.size,
        "gaps": shown_ranges(gaps)[:_RANGES_SHOWN],
        "hole_ledgers": holes.size,
        "holes": shown_ranges(holes)[:_RANGES_SHOWN],
        "notices": read_notices(reader.connection, statuses),
    }


def read_health(reader: Reader) -> dict[str, Any]:
    """Returns the body of `/health`. Its status is `starting` until the indexer has first advanced."""
    progress, network = read_progress(reader.connection), reader.database.network
    follower = read_follower_state(reader.connection, progress)
    body: dict[str, Any] = {
        "status": "starting",
        "follower": follower,
        "network": network and network.name,
        "network_passphrase": network and network.passphrase,
        "simulated": bool(network and network.passphrase == SIMULATED_PASSPHRASE),
        "version": __version__,
        "commit": None,
        "build_time": None,
        **reader.cached("missing ledgers", lambda: _missing_ledgers(reader)),
    }
    if notice := follower_notice(follower, progress):
        body["notices"] = [notice, *body["notices"]]
    if progress.seconds_since_advance is not None:
        degraded = progress.lag >= _DEGRADED_LAG or progress.seconds_since_advance > _DEGRADED_AGE_SECS
        body |= {
            "status": "degraded" if degraded or notice else "ok",
            "last_processed_ledger": progress.last_ledger,
            "chain_tip_ledger": progress.chain_tip,
            "lag_ledgers": progress.lag,
            "seconds_since_cursor_update": progress.seconds_since_advance,
            "events_stored": progress.events_stored,
            "events_ingested_total": progress.events_ingested,
            "errors_total": progress.errors,
        }
    return body
