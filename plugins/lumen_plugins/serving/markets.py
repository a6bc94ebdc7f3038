"""Finds where a token trades: the verified pools of a pair, and the tokens that it has traded against.

A pair's *base* is the token whose address comes first, and its *quote* is the other. In `swap_candles`, a Soroswap
pair's tokens can be placeholders, which `pair_tokens` resolves.
"""

from collections import Counter
from collections.abc import Sequence

from lumen_etl.plugin.api import Row, TableReader
from lumen_plugins.candles import BASE_PLACEHOLDER
from lumen_plugins.serving.periods import recent_days

MARKET_DAYS = 7
_TABLES = ("trade_candles", "swap_candles", "pools", "pair_tokens")
_PAIR = ("base_token", "quote_token")

# Only the key's index has the subquery's order, so PostgreSQL takes one step for each pool, however long its history.
_POOLS_OF_PAIR = """
select pool from pools
where (select (base_token, quote_token, contract_id) = (%s, %s, pool) from swap_candles
       where (base_token, quote_token, contract_id) >= (%s, %s, pool)
       order by base_token, quote_token, contract_id limit 1)
union select pool from pools join pair_tokens on pair_tokens.contract_id = pool where (token_a, token_b) = (%s, %s)"""


def has_candles(reader: TableReader) -> bool:
    """Returns whether the database has the tables that prices are read from."""
    return all(map(reader.has_table, _TABLES))


def verified_pools(reader: TableReader, base: str, quote: str) -> list[str]:
    """Returns the verified pools in which the pair can have been swapped."""
    return [row["pool"] for row in reader.query(_POOLS_OF_PAIR, *[base, quote] * 3)]


def with_pool_facts(reader: TableReader, totals: Sequence[Row]) -> list[Row]:
    """Adds `verified` to totals of `swap_candles` by pool and pair, and replaces placeholders with tokens or None."""
    if not (pools := sorted({row["contract_id"] for row in totals})):
        return []
    verified = {row["pool"] for row in reader.find("pools", ["pool"], pool=pools)}
    pairs: dict[str, tuple[str | None, str | None]] = {}
    if unknown := [row["contract_id"] for row in totals if row["base_token"] == BASE_PLACEHOLDER]:
        stored = reader.query("select * from pair_tokens where contract_id = any(%s)", unknown)
        pairs = {row["contract_id"]: (row["token_a"], row["token_b"]) for row in stored}
    rows = []
    for row in totals:
        base, quote = row["base_token"], row["quote_token"]
        if base == BASE_PLACEHOLDER:
            base, quote = pairs.get(row["contract_id"], (None, None))
        rows.append(row | {"base_token": base, "quote_token": quote, "verified": row["contract_id"] in verified})
    return rows


def quote_tokens(reader: TableReader, token: str, limit: int = 10) -> list[Row]:
    """Returns the tokens that this one has traded against in the newest indexed week, with the most trades first."""
    if not has_candles(reader) or not (days := recent_days(reader, MARKET_DAYS, "trade_candles", "swap_candles")):
        return []
    classic, swapped = list[Row](), list[Row]()
    for side in ({"base_token": [token, BASE_PLACEHOLDER]}, {"quote_token": [token]}):
        options: Row = {"since": days[0], "largest": "trades", **side}
        classic += reader.totals("trade_candles", by=_PAIR, **options)
        swapped += reader.totals("swap_candles", by=[*_PAIR, "contract_id"], **options)
    trades = Counter[str]()
    for row in [*classic, *(row for row in with_pool_facts(reader, swapped) if row["verified"])]:
        if token in (pair := [row[side] for side in _PAIR]):
            trades[pair[1 - pair.index(token)]] += row["trades"]
    busiest = sorted(trades, key=lambda quote: (-trades[quote], quote))[:limit]
    known = reader.tokens(busiest)
    return [
        {"contract_id": quote, "trades": trades[quote]}
        | {name: known.get(quote, {}).get(name) for name in ("symbol", "decimals", "asset")}
        for quote in busiest
    ]
