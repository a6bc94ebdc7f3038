"""Serves the tables `swaps` and `liquidity_events`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction

from lumen_etl.plugin.api import (
    AccountSection,
    ApiExtension,
    Chart,
    ContractTab,
    FilterRules,
    Paging,
    PanelRequest,
    Party,
    Row,
    TableReader,
    TableRoute,
    TableTool,
    TextFormat,
    format_time,
    token_decimals,
    token_symbol,
)
from lumen_plugins.serving import read_template

_CHARTED_SWAPS, _ACCOUNT_SWAPS = 200, 10
_TEMPLATE = read_template("swaps.html")


def _load_pool_swaps(reader: TableReader, request: PanelRequest) -> Row:
    paging = request.parameters(Paging)
    listing = reader.page("swaps", paging, contract=request.address)
    recent = reader.page("swaps", paging.model_copy(update={"limit": _CHARTED_SWAPS}), contract=request.address).rows
    tokens = _traded_tokens(reader, recent)
    return {"listing": listing, "chart": _price_chart(recent, tokens), "tokens": tokens}


def _load_account_swaps(reader: TableReader, request: PanelRequest) -> Row:
    listing = reader.page("swaps", Paging(limit=_ACCOUNT_SWAPS), party=Party(["sender"], request.account))
    return {"listing": listing, "of_account": True, "tokens": _traded_tokens(reader, listing.rows)}


def _traded_tokens(reader: TableReader, swaps: Sequence[Row]) -> dict[str, Row]:
    return reader.tokens(swap[column] for swap in swaps for column in ("sell_token", "buy_token"))


def _price_chart(swaps: Sequence[Row], tokens: Mapping[str, Row]) -> Chart | None:
    """Returns a chart of the price of the pair that these swaps trade most, or None if it has under two swaps.

    The swaps come newest first. If XLM is one of the pair, the chart shows the price of XLM.
    """
    priced = [swap for swap in reversed(swaps) if _has_price(swap)]
    pairs = Counter(tuple(sorted((swap["sell_token"], swap["buy_token"]))) for swap in priced)
    if not pairs:
        return None
    base, quote = sorted(pairs.most_common(1)[0][0], key=lambda token: tokens.get(token, {}).get("asset") != "native")
    scale = Fraction(10 ** (token_decimals(tokens.get(base)) or 0), 10 ** (token_decimals(tokens.get(quote)) or 0))
    prices, times = [], []
    for swap in priced:
        amounts = {swap["sell_token"]: int(swap["sell_amount"]), swap["buy_token"]: int(swap["buy_amount"])}
        if amounts.keys() == {base, quote}:
            prices.append(float(Fraction(amounts[quote], amounts[base]) * scale))
            times.append(swap["ledger_closed_at"])
    if len(prices) < 2:
        return None
    low, high = min(prices), max(prices)
    heights = [95 - 90 * (price - low) / (high - low) if high > low else 50 for price in prices]
    return Chart(
        f"Price of {token_symbol(tokens.get(base))} in {token_symbol(tokens.get(quote))}, by swap",
        top=f"{high:.5g}",
        bottom=f"{low:.5g}",
        left=format_time(times[0]),
        right=format_time(times[-1]),
        points=" ".join(f"{100 * index / (len(prices) - 1):.2f},{y:.2f}" for index, y in enumerate(heights)),
    )


def _has_price(swap: Row) -> bool:
    """Returns whether both of the swap's tokens are known and both of its amounts are positive."""
    has_tokens = bool(swap["sell_token"] and swap["buy_token"])
    return has_tokens and min(int(swap["sell_amount"]), int(swap["buy_amount"])) > 0


EXTENSIONS: list[ApiExtension] = [
    TableRoute("/contracts/<contract_id>/swaps", "swaps", "A page of a pool's swaps."),
    TableRoute("/swaps", "swaps", "A page of every pool's swaps."),
    TableRoute("/accounts/<address>/swaps", "swaps", "A page of the swaps that an address made.", ["sender"]),
    TableRoute(
        "/contracts/<contract_id>/liquidity", "liquidity_events", "A page of a pool's deposits and withdrawals."
    ),
    TableTool("swaps", "A pool's swaps, newest first."),
    TableTool("liquidity_events", "A pool's deposits and withdrawals, newest first."),
    ContractTab("swaps", _load_pool_swaps, _TEMPLATE, order=20),
    AccountSection("swaps", _load_account_swaps, _TEMPLATE, order=20),
    FilterRules("liquidity_events", {"event_kind": TextFormat.one_of("add", "remove")}),
]
