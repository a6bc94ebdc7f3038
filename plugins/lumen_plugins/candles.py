"""Builds price candles from classic trades and from pools' swaps.

A pair's *base* is the token whose address comes first, and its *quote* is the other. A *price* is the quote's smallest
units for one of the base's. A pool can turn out to be `verified` long after its swaps were stored, so each pool has
candles of its own, and those of the verified pools are merged when they are read.
"""

import polars as pl

from lumen_etl.plugin import (
    Address,
    Amount,
    Count,
    First,
    Float,
    Integer,
    Last,
    Max,
    Min,
    Rollup,
    Sum,
    Timestamp,
    rollup,
    view,
)
from lumen_plugins.pairs import comes_before

# A trade with less than this on either side is dust. Rounding to whole units can move its price by over 0.1%.
MIN_AMOUNT = 1_000
# `swaps` stores these for the tokens of a Soroswap pair that only `pair_tokens` knows. The first is always the base.
BASE_PLACEHOLDER, QUOTE_PLACEHOLDER = "@token_a", "@token_b"


def _with_prices(rows: pl.DataFrame) -> pl.DataFrame:
    """Leaves out dust, and adds each trade's pair, its amounts in the pair's order, and its price."""
    sold, bought = pl.col("sell_token"), pl.col("buy_token")
    is_unknown = sold.is_in([BASE_PLACEHOLDER, QUOTE_PLACEHOLDER]) | bought.is_in([BASE_PLACEHOLDER, QUOTE_PLACEHOLDER])
    sold_first = (sold == BASE_PLACEHOLDER) | (bought == QUOTE_PLACEHOLDER)
    if rows["sell_amount"].dtype != rows["buy_amount"].dtype:  # One is text, since it has more than 128 bits.
        rows = rows.cast({"sell_amount": pl.String, "buy_amount": pl.String})
    rows = rows.filter(
        sold != bought, *(pl.col(name).cast(pl.Float64) >= MIN_AMOUNT for name in ("sell_amount", "buy_amount"))
    ).with_columns(sold_base=pl.when(is_unknown).then(sold_first).otherwise(comes_before(sold, bought)))

    def pick(if_sold_base: str, otherwise: str) -> pl.Expr:
        return pl.when("sold_base").then(if_sold_base).otherwise(otherwise)

    return rows.with_columns(
        base_token=pl.when(is_unknown).then(pl.lit(BASE_PLACEHOLDER)).otherwise(pick("sell_token", "buy_token")),
        quote_token=pl.when(is_unknown).then(pl.lit(QUOTE_PLACEHOLDER)).otherwise(pick("buy_token", "sell_token")),
        base_amount=pick("sell_amount", "buy_amount"),
        quote_amount=pick("buy_amount", "sell_amount"),
    ).with_columns(price=pl.col("quote_amount").cast(pl.Float64) / pl.col("base_amount").cast(pl.Float64))


_PAIR = [
    Address("base_token", "The pair's token whose address comes first, by its bytes."),
    Address("quote_token", "The other token."),
]
_PRICE = "price, in the quote's smallest units for one of the base's."
_DESCRIPTIONS = {
    "open": f"The first {_PRICE}",
    "high": "The highest price.",
    "low": "The lowest price.",
    "close": "The last price.",
    "base_volume": "How much of the base was bought or sold.",
    "quote_volume": "Likewise, of the quote.",
    "trades": f"The number of trades. One with under {MIN_AMOUNT:,} units on either side is dust, and is left out.",
}


def _candles_of(name: str, source: str, *by: str, description: str) -> Rollup:
    """Declares a rollup with a candle for each minute, pair and value of `by`."""
    return rollup(
        name,
        of=source,
        by=["base_token", "quote_token", *by],
        every="minute",
        prepare=_with_prices,
        reads=["sell_token", "buy_token", "sell_amount", "buy_amount"],
        adds=[*_PAIR, Amount("base_amount"), Amount("quote_amount"), Float("price")],
        keep_placeholders=True,
        fingerprint="306a2cd7",
        measures=[
            First("open", "price", _DESCRIPTIONS["open"]),
            Max("high", "price", _DESCRIPTIONS["high"]),
            Min("low", "price", _DESCRIPTIONS["low"]),
            Last("close", "price", _DESCRIPTIONS["close"]),
            Sum("base_volume", "base_amount", _DESCRIPTIONS["base_volume"]),
            Sum("quote_volume", "quote_amount", _DESCRIPTIONS["quote_volume"]),
            Count("trades", _DESCRIPTIONS["trades"]),
            Min("open_ledger", "ledger", "The ledger of the first trade."),
            First("open_position", "position", "Its position in that ledger."),
        ],
        indexes=["bucket"],
        description=description,
    )


trade_candles = _candles_of(
    "trade_candles",
    "trades",
    description="One row for each pair and minute with trades on the order book or in classic pools.",
)
swap_candles = _candles_of(
    "swap_candles",
    "swaps",
    "contract_id",
    description="One row for each pool, pair and minute with swaps, whether or not the pool is verified. "
    f"The tokens are `{BASE_PLACEHOLDER}` and `{QUOTE_PLACEHOLDER}` where only `pair_tokens` can tell them.",
)

_CARRIED = """bucket, open, high, low, close, base_volume, quote_volume, trades, open_ledger, open_position,
              ledger, position, ledger_closed_at, contract_id"""
_IS_VERIFIED = "exists (select from pools where pool = swap_candles.contract_id)"
_TOKENS_BY_POOL = "join (select contract_id, token_a, token_b from pair_tokens) as pairs using (contract_id)"
# `offset 0` makes PostgreSQL look up each candle's pool. It would otherwise read every pool for each minute.
_TOKENS_BY_CANDLE = """, lateral (
    select token_a, token_b from pair_tokens where contract_id = swap_candles.contract_id offset 0) as pairs"""


def _parts(tokens: str) -> str:
    """Returns a query for the stored candles that count. A pair's minute has one for the classic venues, and one for
    each pool. `tokens` joins a pool's tokens to a candle that has placeholders for them.

    The condition on named tokens is applied after the union, because a branch with a `where` of its own must be sorted.
    """
    return f"""
    select base_token, quote_token, {_CARRIED} from (
        select base_token, quote_token, {_CARRIED}, true as counts from trade_candles
        union all
        select base_token, quote_token, {_CARRIED}, base_token <> '{BASE_PLACEHOLDER}' and {_IS_VERIFIED}
        from swap_candles
        union all
        select token_a, token_b, {_CARRIED}, true from swap_candles {tokens}
        where (base_token, quote_token) = ('{BASE_PLACEHOLDER}', '{QUOTE_PLACEHOLDER}') and {_IS_VERIFIED}
    ) as stored where counts"""


# The newest part of each minute gives a row, and the others are merged into it. With `group by` or `with`, PostgreSQL
# would merge every minute before it could give the first page in any order but the ascending one.
candles = view(
    "candles",
    f"""
    select base_token, quote_token, bucket, close, ledger, position, ledger_closed_at, merged.*
    from ({_parts(_TOKENS_BY_POOL)}) as newest, lateral (
        select (array_agg(open order by open_ledger, open_position))[1] as open, max(high) as high,
               min(low) as low, sum(base_volume) as base_volume, sum(quote_volume) as quote_volume,
               sum(trades) as trades
        from ({_parts(_TOKENS_BY_CANDLE)}) as part
        where (base_token, quote_token, bucket) = (newest.base_token, newest.quote_token, newest.bucket)
        having bool_and((ledger, position, contract_id) <= (newest.ledger, newest.position, newest.contract_id))
    ) as merged""",
    of=[trade_candles, swap_candles, "pools", "pair_tokens"],
    columns=[
        *_PAIR,
        Timestamp("bucket", "The start of the minute."),
        *(Float(name, _DESCRIPTIONS[name]) for name in ("open", "high", "low", "close")),
        *(Amount(name, _DESCRIPTIONS[name]) for name in ("base_volume", "quote_volume")),
        Integer("trades", _DESCRIPTIONS["trades"]),
    ],
    key=["base_token", "quote_token", "bucket"],
    description="One row for each pair and minute with classic trades or with swaps in verified pools.",
)
