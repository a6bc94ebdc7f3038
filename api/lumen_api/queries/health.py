"""How far indexing has come."""

from typing import Any

from lumen_api.queries.tables import shown_ranges
from lumen_api.reader import Reader
from lumen_etl import __version__
from lumen_etl.networks import SIMULATED_PASSPHRASE
from lumen_etl.ranges import Ranges
from lumen_etl.store.progress import read_progress

_DEGRADED_LAG, _DEGRADED_AGE_SECS = 100, 120
_GAPS_SHOWN = 20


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
