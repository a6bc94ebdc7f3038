"""Works out candles in plain Python with exact fractions, to compare the product's with."""

from datetime import UTC, datetime
from fractions import Fraction
from itertools import groupby
from typing import NamedTuple

import pytest

EPOCH, PRICES = datetime(1970, 1, 1, tzinfo=UTC), ("open", "high", "low", "close")


class Fill(NamedTuple):
    time: datetime
    sell_token: str
    buy_token: str
    sell_amount: int
    buy_amount: int


def candles_of(fills, base, quote, length, scale=1):
    """Returns the pair's candles, oldest first. The fills must be in chain order."""
    trades = []
    for fill in fills:
        amounts = {fill.sell_token: fill.sell_amount, fill.buy_token: fill.buy_amount}
        if amounts.keys() == {base, quote} and min(amounts.values()) >= 1_000:
            trades.append((fill.time - (fill.time - EPOCH) % length, amounts[base], amounts[quote]))
    candles = []
    for start, group in groupby(trades, key=lambda trade: trade[0]):
        _, bases, quotes = zip(*group, strict=True)
        prices = [Fraction(paid, amount) * scale for amount, paid in zip(bases, quotes, strict=True)]
        candle = dict(zip(PRICES, (prices[0], max(prices), min(prices), prices[-1]), strict=True))
        candles.append(
            candle | {"time": start, "base_volume": sum(bases), "quote_volume": sum(quotes), "trades": len(prices)}
        )
    return candles


def assert_same_candles(served, expected):
    """Volumes and counts must be equal, and prices as close as a float can be."""
    assert [datetime.fromisoformat(row["time"]) for row in served] == [row["time"] for row in expected]
    for row, wanted in zip(served, expected, strict=True):
        for name in ("base_volume", "quote_volume", "trades"):
            assert int(row[name]) == wanted[name], (name, row)
        for name in PRICES:
            assert row[name] == pytest.approx(float(wanted[name]), rel=1e-14, abs=0), (name, row)
