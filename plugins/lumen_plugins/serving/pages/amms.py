"""Shows the swaps of a pool, a token, an address or a transaction, and a pool's price and reserves."""

from collections import Counter
from collections.abc import Mapping, Sequence

from lumen_etl.plugin.api import (
    AccountTab,
    ApiExtension,
    Chart,
    ContractSection,
    ContractTab,
    Figure,
    Listing,
    Paging,
    PanelRequest,
    Party,
    Row,
    Series,
    TableReader,
    TransactionSection,
    format_number,
    token_symbol,
    whole_tokens,
)
from lumen_plugins.serving import read_template
from lumen_plugins.serving.amms import pool_reserves
from lumen_plugins.serving.pages import PREVIEW_ROWS, is_token, prices, rounded_amount
from lumen_plugins.serving.pages.statistics import busiest_section
from lumen_plugins.serving.statistics import busiest_pools

_CHARTED_SWAPS = 200
_TRADED = ("sell_token", "buy_token")
_TEMPLATE = read_template("swaps.html")


def _is_pool(reader: TableReader, contract: str) -> bool:
    return reader.first_ledger("swaps", contract) is not None or pool_reserves(reader, contract) is not None


def _with_tokens(reader: TableReader, listing: Listing) -> Row:
    return {"listing": listing, "tokens": reader.tokens(swap[column] for swap in listing.rows for column in _TRADED)}


def _load_of_contract(reader: TableReader, request: PanelRequest) -> Row:
    """Returns the swaps in a pool, those that trade a token, or those that another contract made."""
    contract, paging = request.address, request.parameters(Paging)
    if _is_pool(reader, contract):
        return _with_tokens(reader, reader.page("swaps", paging, contract=contract)) | {"hidden": "pool"}
    if is_token(reader, contract):
        return _with_tokens(reader, reader.page("swaps", paging, party=Party(_TRADED, contract)))
    made = reader.page("swaps", paging, party=Party(["sender"], contract))
    # A contract that has made none may be a pool without a swap yet, which a contract filter can still cover.
    listing = made if made.rows or made.next_cursor else reader.page("swaps", paging, contract=contract)
    return _with_tokens(reader, listing) | {"hidden": "trader"}


def _load_of_account(reader: TableReader, request: PanelRequest) -> Row:
    listing = reader.page("swaps", request.parameters(Paging), party=Party(["sender"], request.account))
    return _with_tokens(reader, listing) | {"hidden": "trader"}


def _load_of_transaction(reader: TableReader, request: PanelRequest) -> Row:
    paging = Paging.model_validate({"tx_hash": request.address, "ledger": request.ledger, "order": "asc", "limit": 100})
    return _with_tokens(reader, reader.page("swaps", paging)) | {"hidden": "time"}


def _load_pool(reader: TableReader, request: PanelRequest) -> Row:
    """Returns a pool's newest swaps with a chart of their price, and its last price and reserves as figures."""
    recent = reader.page("swaps", Paging(limit=_CHARTED_SWAPS), contract=request.address)
    variables, reserves = _with_tokens(reader, recent), pool_reserves(reader, request.address)
    held = reserves["reserves"] if reserves else []
    tokens = variables["tokens"] | reader.tokens(reserve["token"] for reserve in held)
    chart, figures = _price_chart(recent.rows, tokens), []
    if chart:
        figures.append(Figure("Last price", chart.series[0].labels[-1], chart.title))
    for reserve in held:
        amount = rounded_amount(reserve["amount"], tokens.get(reserve["token"]))
        figures.append(Figure("Reserve", amount, f"As of ledger {reserves and reserves['ledger']}"))
    shown = {"hidden": "pool", "is_preview": True, "max_rows": PREVIEW_ROWS}
    return variables | shown | {"tokens": tokens, "chart": chart, "figures": figures}


def _price_chart(swaps: Sequence[Row], tokens: Mapping[str, Row]) -> Chart | None:
    """Returns a chart of the price of the pair that these swaps trade most, or None if none of them has a price.

    The swaps come newest first. If XLM is one of the pair, the chart shows the price of XLM.
    """
    priced = [swap for swap in reversed(swaps) if _has_price(swap)]
    pairs = Counter(tuple(sorted((swap["sell_token"], swap["buy_token"]))) for swap in priced)
    if not pairs:
        return None
    base, quote = sorted(pairs.most_common(1)[0][0], key=lambda token: tokens.get(token, {}).get("asset") != "native")
    base_token, quote_token = tokens.get(base), tokens.get(quote)
    points, times = [], []
    for swap in priced:
        amounts = {swap["sell_token"]: swap["sell_amount"], swap["buy_token"]: swap["buy_amount"]}
        if amounts.keys() == {base, quote}:
            points.append(whole_tokens(amounts[quote], quote_token) / whole_tokens(amounts[base], base_token))
            times.append(swap["ledger_closed_at"])
    labels = [f"{format_number(price)} {token_symbol(quote_token)}" for price in points]
    names = (token_symbol(tokens[token]) if token in tokens else f"{token[:5]}…" for token in (base, quote))
    title = "Price of {} in {}".format(*names)
    return Chart(title, times, [Series("Price", points, "line", labels)])


def _has_price(swap: Row) -> bool:
    """Returns whether both of the swap's tokens are known and both of its amounts are positive."""
    has_tokens = bool(swap["sell_token"] and swap["buy_token"])
    return has_tokens and min(int(swap["sell_amount"]), int(swap["buy_amount"])) > 0


PANELS: list[ApiExtension] = [
    *prices.PANELS,
    busiest_section("pools", busiest_pools, order=20),
    ContractSection("pool", _load_pool, _TEMPLATE, order=10, applies=_is_pool),
    ContractTab("swaps", _load_of_contract, _TEMPLATE, order=30),
    AccountTab("swaps", _load_of_account, _TEMPLATE, order=40),
    TransactionSection("swaps", _load_of_transaction, _TEMPLATE, order=10),
]
