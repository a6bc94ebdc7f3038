"""Serves the tables `swaps`, `liquidity_events` and `pool_reserves`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction

from lumen_etl.plugin.api import (
    AccountSection,
    ApiExtension,
    Chart,
    ContractId,
    ContractTab,
    FilterRules,
    NotFoundError,
    Paging,
    PanelRequest,
    Parameters,
    Party,
    Reply,
    Row,
    TableReader,
    TableRoute,
    TableTool,
    TextFormat,
    format_time,
    plain,
    route,
    token_decimals,
    token_symbol,
    tool,
)
from lumen_plugins.serving import read_template, shapes

_CHARTED_SWAPS, _ACCOUNT_SWAPS = 200, 10
_TEMPLATE = read_template("swaps.html")


def pool_reserves(reader: TableReader, pool: str) -> Row | None:
    """Returns a pool's newest reserves with their tokens, or None if the indexed ledgers do not tell them."""
    rows = plain(reader.page("pool_reserves", Paging(limit=1), contract=pool).rows)
    if not rows:
        return None
    row = rows[0]
    amounts = [row["amount_a"], row["amount_b"], *(row["extra_amounts"] or [])]
    tokens = [row["token_a"], row["token_b"], *(row["extra_tokens"] or [])]
    if not any(tokens):  # Ledgers that were read with `getEvents` lack them, but a factory may have named them.
        announced = plain(reader.find("pools", ["tokens"], pool=pool))
        tokens = (announced and announced[0]["tokens"]) or []
    if len(tokens) != len(amounts):
        tokens = [None] * len(amounts)
    reserves = [{"token": token, "amount": amount} for token, amount in zip(tokens, amounts, strict=True)]
    fields = "contract_id", "protocol", "verified", "ledger", "ledger_closed_at"
    return {name: row[name] for name in fields} | {"reserves": reserves}


def _reserves_reply(reader: TableReader, parameters: Parameters, contract_id: str) -> Reply:
    """A pool's reserves after its newest swap, deposit or withdrawal."""
    if (found := pool_reserves(reader, contract_id)) is None:
        raise NotFoundError("the indexed ledgers do not tell the reserves of a pool at this address")
    since_then = reader.page("pool_reserves", Paging(limit=1, from_ledger=found["ledger"]), contract=contract_id)
    return Reply(found, since_then.coverage)


class _PoolArguments(Parameters):
    contract_id: ContractId


@tool(_PoolArguments)
def get_pool_reserves(reader: TableReader, arguments: _PoolArguments) -> Row:
    """A pool's reserves after its newest swap, deposit or withdrawal."""
    reply = _reserves_reply(reader, arguments, arguments.contract_id)
    return {**reply.body, "complete": reply.coverage.is_complete}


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
    route("/contracts/<contract_id>/reserves", response=shapes.Reserves, tag="Prices")(_reserves_reply),
    get_pool_reserves,
    TableTool("swaps", "A pool's swaps, newest first."),
    TableTool("liquidity_events", "A pool's deposits and withdrawals, newest first."),
    ContractTab("swaps", _load_pool_swaps, _TEMPLATE, order=20),
    AccountSection("swaps", _load_account_swaps, _TEMPLATE, order=20),
    FilterRules("liquidity_events", {"event_kind": TextFormat.one_of("add", "remove")}),
]
