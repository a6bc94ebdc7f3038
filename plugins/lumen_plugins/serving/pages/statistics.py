"""Shows a token's daily volume, a contract's calls and fees, and the busiest tokens, pools and contracts."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from lumen_etl.plugin.api import (
    ApiExtension,
    Chart,
    ContractSection,
    Figure,
    HomeSection,
    ListCoverage,
    Listing,
    PanelRequest,
    Row,
    Series,
    TableReader,
    format_number,
    whole_tokens,
)
from lumen_plugins.serving import read_template, statistics
from lumen_plugins.serving.pages import PREVIEW_ROWS, is_token, rounded_amount
from lumen_plugins.serving.statistics import Busiest, DayRange

_DAY, _CHARTED_DAYS = timedelta(days=1), DayRange(limit=60)
_LUMEN = {"symbol": "XLM", "decimals": 7, "asset": "native"}
_BUSIEST = read_template("busiest.html")


def _coverage_of(reader: TableReader, table: str, contract: str, days: list[Row]) -> ListCoverage:
    """Returns the coverage from the start of the first of these days, which can be before the first indexed ledger."""
    return reader.coverage(table, contract, since=datetime.fromisoformat(days[0]["day"]).replace(tzinfo=UTC))


def _period(days: list[Row], coverage: ListCoverage) -> str:
    """Returns the words for the days that a total covers."""
    first, last = days[0]["day"], days[-1]["day"]
    period = f"On {first}" if first == last else f"{first} to {last}"
    return period if coverage.is_complete else f"{period}, partly indexed"


def _without_rows(label: str, listing: Listing) -> Figure:
    if listing.coverage.is_complete:
        return Figure(label, "0", f"In ledgers {listing.coverage.ledgers}")
    return Figure(label, None, "Some ledgers are not indexed")


def _load_volume(reader: TableReader, request: PanelRequest) -> Row:
    listing = statistics.token_days(reader, request.address, _CHARTED_DAYS)
    days, token = listing.rows, reader.tokens([request.address]).get(request.address)
    labels = [f"{rounded_amount(day['volume'], token)} in {day['transfers']:,} transfers" for day in days]
    volumes = Series("Volume", [whole_tokens(day["volume"], token) for day in days], labels=labels)
    figure = _without_rows("Volume", listing)
    if days:
        period = _period(days[-1:], _coverage_of(reader, "token_stats", request.address, days[-1:]))
        figure = Figure("Volume", rounded_amount(days[-1]["volume"], token), period)
    chart = Chart("Daily volume", [day["day"] for day in days], [volumes], _DAY)
    return {"listing": listing, "chart": chart, "figures": [figure]}


def _load_calls(reader: TableReader, request: PanelRequest) -> Row:
    listing = statistics.call_totals(reader, request.address, _CHARTED_DAYS)
    if not (days := listing.extra["days"]):
        return {"figures": [_without_rows("Calls", listing)]}
    calls, failures, fees = ([int(day[name]) for day in days] for name in ("calls", "failures", "fees"))
    figures = [
        Figure("Calls", f"{sum(calls):,}", _period(days, _coverage_of(reader, "call_stats", request.address, days))),
        Figure(
            "Failures",
            f"{sum(failures):,}",
            f"{format_number(round(100 * sum(failures) / sum(calls), 1))}% of those calls",
        ),
        Figure("Fees", rounded_amount(str(sum(fees)), _LUMEN), "Paid for direct calls"),
    ]
    series = [Series("Calls", calls), Series("Failed", failures, "failures")]
    chart = Chart("Daily calls", [day["day"] for day in days], series, _DAY)
    return {"listing": listing, "chart": chart, "figures": figures, "lumen": _LUMEN, "max_rows": PREVIEW_ROWS}


def busiest_section(kind: str, read: Callable[[TableReader, Busiest], Listing], order: int) -> HomeSection:
    """Returns the home page's ranking of `tokens`, `pools` or `contracts`."""

    def load(reader: TableReader, request: PanelRequest) -> Row:
        listing = read(reader, Busiest(limit=PREVIEW_ROWS))
        named = (row.get(column) for row in listing.rows for column in ("contract_id", "base_token", "quote_token"))
        return {"kind": kind, "listing": listing, "tokens": reader.tokens(named)}

    return HomeSection(f"busiest {kind}", load, _BUSIEST, order)


PANELS: list[ApiExtension] = [
    ContractSection(
        "volume", _load_volume, "{{ parts.chart(chart, listing, is_half=true) }}", order=30, applies=is_token
    ),
    ContractSection("calls", _load_calls, read_template("call_totals.html"), order=50),
    busiest_section("tokens", statistics.busiest_tokens, order=10),
    busiest_section("contracts", statistics.busiest_contracts, order=30),
]
