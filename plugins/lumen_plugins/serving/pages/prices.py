"""Shows a token's last price and its candles, in a quote token and at a resolution that the visitor can choose."""

from collections import Counter
from collections.abc import Mapping
from datetime import timedelta

from lumen_etl.plugin.api import (
    ApiExtension,
    BadRequestError,
    Chart,
    ContractSection,
    Figure,
    Listing,
    PanelRequest,
    Row,
    Series,
    TableReader,
    format_number,
    format_time,
    token_symbol,
    whole_tokens,
)
from lumen_plugins.serving import read_template
from lumen_plugins.serving.markets import quote_tokens
from lumen_plugins.serving.pages import first_sentence, is_token, rounded_amount
from lumen_plugins.serving.prices import CandleQuery, candles, last_price

_STEPS = {"1m": timedelta(minutes=1), "15m": timedelta(minutes=15), "1h": timedelta(hours=1), "1d": timedelta(days=1)}
_CANDLES, _ENOUGH_CANDLES, _QUOTES = 120, 12, 4


def _load(reader: TableReader, request: PanelRequest) -> Row:
    token, markets = request.address, [row["contract_id"] for row in quote_tokens(reader, request.address, _QUOTES)]
    query = request.parameters(CandleQuery, "quote", limit=_CANDLES)
    query.quote = query.quote or next(iter(markets), None)
    if query.quote is None:
        is_known = reader.coverage("candles").is_complete
        return {
            "figures": [Figure("Price", None, "It has no recent trade" if is_known else "No recent trade is indexed")]
        }
    tokens = reader.tokens([token, query.quote, *markets])
    last, quote = last_price(reader, token, query.quote), token_symbol(tokens.get(query.quote))
    if last["price"] is None:
        figure = Figure("Price", None, first_sentence(last["reason"]))
    else:
        figure = Figure("Price", f"{format_number(last['price'])} {quote}", f"At {format_time(last['priced_at'])}")
    listing = _choose_candles(reader, token, query, request.query.get("resolution"))
    return {
        "figures": [figure],
        "listing": listing,
        "chart": _chart(listing, tokens),
        "quotes": _quote_labels([*markets, query.quote], tokens),
        "resolutions": {name: name for name in _STEPS},
    }


def _choose_candles(reader: TableReader, token: str, query: CandleQuery, resolution: str | None) -> Listing:
    """Returns the candles at this resolution. Without one they are hourly, unless those would be too few."""

    def at(chosen: str) -> Listing:
        return candles(reader, token, query.model_copy(update={"resolution": chosen}))

    if resolution and resolution not in _STEPS:
        raise BadRequestError(f"resolution: expected one of {', '.join(_STEPS)}")
    listing = at(resolution or "1h")
    if resolution or len(listing.rows) >= _ENOUGH_CANDLES:
        return listing
    return max(listing, at("1m"), at("1d"), key=lambda one: len(one.rows))


def _chart(listing: Listing, tokens: Mapping[str, Row]) -> Chart:
    rows, base, quote = listing.rows, tokens.get(listing.extra["base"]), tokens.get(listing.extra["quote"])
    title = f"Price in {token_symbol(quote)}" if listing.extra["scaled"] else "Price, in both tokens' smallest units"
    prices = Series("Price", [(row["open"], row["high"], row["low"], row["close"]) for row in rows], "candles")
    volumes = [whole_tokens(row["base_volume"], base) for row in rows]
    traded = Series("Traded", volumes, labels=[rounded_amount(row["base_volume"], base) for row in rows])
    return Chart(title, [row["time"] for row in rows], [prices, traded], _STEPS[listing.extra["resolution"]])


def _quote_labels(quotes: list[str], tokens: Mapping[str, Row]) -> dict[str, str]:
    """Returns each quote token's symbol. Anyone can copy a symbol, so one that is shared gets its address's end too."""
    symbols = {quote: token_symbol(tokens.get(quote)) for quote in quotes}
    uses = Counter(symbols.values())
    return {quote: symbol if uses[symbol] == 1 else f"{symbol} …{quote[-4:]}" for quote, symbol in symbols.items()}


PANELS: list[ApiExtension] = [ContractSection("price", _load, read_template("price.html"), order=15, applies=is_token)]
