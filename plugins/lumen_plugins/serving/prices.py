"""Serves a token's candles at any resolution, and its last price.

The rollups store each pair once, with the token whose address comes first as its *base*, and with prices in smallest
units. Here the caller chooses which token is priced, and prices are in whole tokens.
"""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from operator import itemgetter
from typing import Annotated

from pydantic import Field

from lumen_etl.plugin.api import (
    ApiExtension,
    BadRequestError,
    ContractId,
    Listing,
    Parameters,
    Row,
    TableReader,
    TimeBounds,
    clamped,
    route,
    token_decimals,
    tool,
)
from lumen_plugins.candles import BASE_PLACEHOLDER, QUOTE_PLACEHOLDER
from lumen_plugins.pairs import in_order
from lumen_plugins.serving import shapes
from lumen_plugins.serving.markets import MARKET_DAYS, has_candles, quote_tokens, verified_pools
from lumen_plugins.serving.periods import EARLIEST, LATEST, RESOLUTION_PATTERN, Resolution, earlier_by

_DEFAULT_CANDLES, _MAX_CANDLES = 200, 2_000
_MAX_BUCKETS = 50_000  # A request merges at most this many stored buckets of each pool.

# Each subquery reads one row, in an order that only the key's index has. With a test for equality, PostgreSQL could
# instead go back through every pair's minutes in search of a pair that seldom trades.
_LAST_TRADE = """
with pairs (base, quote) as (values (%s, %s), (%s, %s))
select close, ledger, position, ledger_closed_at from pairs, lateral (
    select * from trade_candles where (base_token, quote_token) <= (base, quote)
    order by base_token desc, quote_token desc, bucket desc limit 1) as newest
where (base_token, quote_token) = (base, quote)
union all
select close, ledger, position, ledger_closed_at from pairs, unnest(%s::text[]) as pool, lateral (
    select * from swap_candles where (base_token, quote_token, contract_id) <= (base, quote, pool)
    order by base_token desc, quote_token desc, contract_id desc, bucket desc limit 1) as newest
where (base_token, quote_token, contract_id) = (base, quote, pool)
order by ledger desc, position desc limit 1"""


class CandleQuery(TimeBounds):
    quote: ContractId | None = None
    """The token to give prices in. By default, the one that it has traded against most of late."""
    resolution: Annotated[str, Field(pattern=RESOLUTION_PATTERN)] = "1h"
    """A number of minutes, hours or days, such as `5m`, `4h` or `1d`; or `1w`; or `1M` for a month."""
    limit: Annotated[int, clamped(_MAX_CANDLES)] | None = None
    """How many periods to go back from `until`, or from the last trade. It is 200 unless `since` is given."""


@dataclass(frozen=True)
class _Market:
    """The trades of a token against a quote token, in the classic venues and in the verified pools."""

    reader: TableReader
    token: str
    quote: str
    pools: list[str]
    scale: float | None
    """Turns a price in smallest units into one in whole tokens. None if either token's decimals are unknown."""

    @classmethod
    def find(cls, reader: TableReader, token: str, quote: str | None) -> "_Market | None":
        """Returns the market, or None if there are no candles yet or no quote token to choose."""
        if token == quote:
            raise BadRequestError("quote: a token has no price in itself")
        quote = quote or next((row["contract_id"] for row in quote_tokens(reader, token, 1)), None)
        if quote is None or not has_candles(reader):
            return None
        known = reader.tokens([token, quote])
        own, quoted = token_decimals(known.get(token)), token_decimals(known.get(quote))
        scale = None if own is None or quoted is None else 10.0 ** (own - quoted)
        return cls(reader, token, quote, verified_pools(reader, *in_order(token, quote)), scale)

    @property
    def is_reversed(self) -> bool:
        """Whether the token is the stored pair's quote."""
        return in_order(self.token, self.quote)[0] != self.token

    def price_of(self, stored: float) -> float:
        """Turns a stored price into that of the token."""
        return (1 / stored if self.is_reversed else stored) * (self.scale or 1)

    def last_trade(self) -> Row | None:
        """Returns the stored `close`, the `ledger` and the `ledger_closed_at` of the newest trade, if there is one."""
        pair = in_order(self.token, self.quote)
        found = self.reader.query(_LAST_TRADE, *pair, BASE_PLACEHOLDER, QUOTE_PLACEHOLDER, self.pools)
        return found[0] if found else None

    def candles(self, resolution: Resolution, since: datetime, until: datetime) -> list[Row]:
        """Returns the candle of each period that has a trade, oldest first."""
        base, quote = in_order(self.token, self.quote)
        options: Row = {"every": resolution.every, "since": since, "until": until, "limit": _MAX_CANDLES + 1}
        parts = self.reader.totals("trade_candles", base_token=base, quote_token=quote, **options)
        if self.pools:
            options |= {"base_token": [base, BASE_PLACEHOLDER], "quote_token": [quote, QUOTE_PLACEHOLDER]}
            parts += self.reader.totals("swap_candles", contract_id=self.pools, **options)
        by_period = defaultdict(list)
        for part in parts:
            by_period[part["bucket"]].append(part)
        is_reversed, scale = self.is_reversed, self.scale or 1
        return [_merge(by_period[start], scale, is_reversed=is_reversed) for start in sorted(by_period)]


def _merge(parts: list[Row], scale: float, *, is_reversed: bool) -> Row:
    """Returns one period's candle from its stored ones. With `is_reversed`, it is that of the pair's quote."""
    opening, closing = (
        min(parts, key=itemgetter("open_ledger", "open_position")),
        max(parts, key=itemgetter("ledger", "position")),
    )
    high, low = max(part["high"] for part in parts), min(part["low"] for part in parts)
    prices = [opening["open"], high, low, closing["close"]]
    volumes = [str(sum(int(part[name]) for part in parts)) for name in ("base_volume", "quote_volume")]
    if is_reversed:
        prices, volumes = [1 / opening["open"], 1 / low, 1 / high, 1 / closing["close"]], volumes[::-1]
    return {
        "time": f"{opening['bucket']:%Y-%m-%dT%H:%M:%SZ}",
        **{name: price * scale for name, price in zip(("open", "high", "low", "close"), prices, strict=True)},
        "base_volume": volumes[0],
        "quote_volume": volumes[1],
        "trades": sum(part["trades"] for part in parts),
    }


def candles(reader: TableReader, token: str, query: CandleQuery) -> Listing:
    """Returns the token's candles, oldest first. A period without a trade has none."""
    market = _Market.find(reader, token, query.quote)
    extra: Row = {"base": token, "quote": market.quote if market else query.quote, "resolution": query.resolution}
    extra["scaled"] = bool(market and market.scale)
    if not market or not (last_trade := market.last_trade()):
        return Listing([], None, reader.coverage("candles", since=query.since, until=query.until), extra)
    resolution = Resolution.parse(query.resolution)
    until = min(max(query.until or datetime.fromisoformat(last_trade["ledger_closed_at"]), EARLIEST), LATEST)
    since = min(max(query.since or EARLIEST, EARLIEST), LATEST)
    if limit := query.limit or (None if query.since else _DEFAULT_CANDLES):
        since = max(since, earlier_by(resolution.start_of(until) + resolution.length / 2, limit - 1, resolution.length))
    if until - since >= (longest := min(_MAX_CANDLES * resolution.length, _MAX_BUCKETS * resolution.bucket)):
        periods = longest // resolution.length
        raise BadRequestError(f"at this resolution, ask for at most {periods:,} periods at a time")
    # The coverage is read first, so that it never claims more than the candles hold.
    coverage = reader.coverage(
        "candles", since=resolution.start_of(since), until=query.until and resolution.end_of(until)
    )
    return Listing(market.candles(resolution, since, until)[-(limit or 0) :], None, coverage, extra)


def last_price(reader: TableReader, token: str, quote: str | None = None) -> Row:
    """Returns the price of the token's newest trade against `quote`. If `price` is null, `reason` says why."""
    market = _Market.find(reader, token, quote)
    found = {"price": None, "quote": market.quote if market else quote, "priced_at": None, "price_ledger": None}
    if not market and not quote:
        return found | {"reason": f"It has no trade in the newest {MARKET_DAYS} indexed days. Name a `quote` token."}
    if not market or not (trade := market.last_trade()):
        return found | {"reason": "The indexed ledgers have no trade or verified swap of this pair, apart from dust."}
    if market.scale is None:
        return found | {"reason": "The decimals of one of the two tokens are not known."}
    place = {"priced_at": trade["ledger_closed_at"], "price_ledger": trade["ledger"]}
    return found | place | {"price": market.price_of(trade["close"]), "reason": None}


@route("/tokens/<contract_id>/candles", parameters=CandleQuery, response=shapes.Candles, tag="Prices")
def _candles_route(reader: TableReader, query: CandleQuery, contract_id: str) -> Listing:
    """A token's price candles, from classic trades and verified pools."""
    return candles(reader, contract_id, query)


class _MarketQuery(Parameters):
    limit: Annotated[int, clamped(100)] = 10


@route("/tokens/<contract_id>/markets", parameters=_MarketQuery, response=shapes.Markets, tag="Prices")
def _markets_route(reader: TableReader, query: _MarketQuery, contract_id: str) -> Row:
    """The tokens that a token has traded against in the newest indexed week, with the most trades first."""
    return {"data": quote_tokens(reader, contract_id, query.limit)}


class _CandleArguments(CandleQuery):
    contract_id: ContractId


@tool(_CandleArguments)
def get_candles(reader: TableReader, arguments: _CandleArguments) -> Row:
    """A token's price candles in a quote token, oldest first, from classic trades and verified pools."""
    listing = candles(reader, arguments.contract_id, arguments)
    return listing.extra | {"candles": listing.rows} | listing.completeness()


EXTENSIONS: list[ApiExtension] = [_candles_route, _markets_route, get_candles]
