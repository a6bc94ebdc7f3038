"""Serves the home page: how the indexer is doing, the plugins' sections, and which ledgers the tables hold."""

from flask import request

from lumen_api.access.guard import gate, needs
from lumen_api.backend import backend
from lumen_api.explorer.blueprint import render_page, routes
from lumen_api.explorer.charts import CoverageBar, coverage_bar
from lumen_api.explorer.panels import panels
from lumen_api.http.errors import RateLimitedError, UnauthorizedError
from lumen_api.http.parameters import ContractPaging
from lumen_api.http.replies import Row
from lumen_api.queries import events
from lumen_api.queries.health import read_health
from lumen_api.queries.lookups import describe_tokens
from lumen_api.reader import Reader
from lumen_etl.config.settings import host_and_port
from lumen_etl.plugin.api import Figure, HomeSection, PanelRequest, format_duration
from lumen_etl.store.coverage.follower_state import FollowerState

_CONTRACTS_SHOWN = 8


@routes.get("/")
@needs("nothing")
def home() -> str:
    """Renders the home page. A visitor who needs a key, or is over the rate limit, is told so instead.

    The status is 200 even then, because load balancers check this path by default.
    """
    try:
        gate().admit("read")
    except (UnauthorizedError, RateLimitedError) as error:
        return render_page("error", error=error)
    host, port = host_and_port(backend().settings.dagster_bind_addr)
    host = request.host.rsplit(":", 1)[0] if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    variables = backend().db.read(_load)
    if variables["health"]["status"] != "starting":
        variables["sections"] = panels().show_all(HomeSection, PanelRequest("", request.args), {})
    return render_page("home", dagster=f"http://{host}:{port}/asset-groups", **variables)


def _load(reader: Reader) -> Row:
    """Returns the indexer's health, the tables grouped by their coverage, and the contracts with the most events."""
    health, groups = read_health(reader), dict[CoverageBar, list[str]]()
    for spec in sorted(reader.tables().values(), key=lambda spec: (spec.name != "events", spec.name)):
        groups.setdefault(coverage_bar(reader, spec), []).append(spec.name)
    contracts = events.contracts(reader, ContractPaging(limit=_CONTRACTS_SHOWN, sort="event_count"))
    return {
        "health": health,
        "figures": _figures(health) if health["status"] != "starting" else [],
        "whole": contracts.coverage.ledgers,
        "groups": groups,
        "contracts": contracts,
        "tokens": describe_tokens(reader, {row["contract_id"] for row in contracts.rows}),
    }


def _figures(health: Row) -> list[Figure]:
    missing = health["gap_ledgers"]
    return [
        _indexer_figure(health),
        Figure("Newest ledger", f"{health['last_processed_ledger']:,}"),
        Figure("Events stored", f"{health['events_stored']:,}"),
        Figure("Ledgers missing", f"{missing:,}", tone="bad" if missing else ""),
    ]


def _indexer_figure(health: Row) -> Figure:
    lag, last_write = health["lag_ledgers"], f"Last write {format_duration(health['seconds_since_cursor_update'])} ago"
    match health["follower"]:
        case FollowerState.FOLLOWING if health["status"] == "ok":
            return Figure("Indexer", "Following", f"{lag:,} behind the tip" if lag else "At the tip", "good")
        case FollowerState.FOLLOWING:
            return Figure("Indexer", "Catching up", f"{lag:,} behind the tip", "warn")
        case FollowerState.RETRYING:
            return Figure("Indexer", "Source down", last_write, "bad")
        case FollowerState.STALLED:
            return Figure("Indexer", "Stalled", last_write, "bad")
        case FollowerState.STOPPED:
            return Figure("Indexer", "Stopped", last_write, "bad")
        case FollowerState.NONE:
            return Figure("Indexer", "No follower", "History only")
    return Figure("Indexer", "Replica", last_write, "" if health["status"] == "ok" else "warn")
