"""Defines the explorer's charts and figures, and the ways of writing a value that a plugin needs to label them."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from lumen_etl.plugin.api.listings import Row

_MAX_DECIMALS, _MAX_SYMBOL_CHARS = 38, 24
_UNIT_SECS = {"days": 86_400, "hours": 3_600, "minutes": 60}
_SCALES = {"T": 1e12, "B": 1e9, "M": 1e6}


class Figure(NamedTuple):
    """A headline number at the top of a page."""

    label: str
    value: str | None
    """None means that it is not known, and `note` should then say why."""
    note: str = ""
    tone: Literal["", "good", "warn", "bad"] = ""


class Series(NamedTuple):
    """One quantity in a chart, with a value for each of the chart's times."""

    name: str
    values: Sequence[Any]
    """Numbers, or for candles a tuple of the open, high, low and close."""
    style: Literal["bars", "failures", "line", "candles"] = "bars"
    """`failures` are red bars in front of the others. Bars go in a strip of their own below a line or candles."""
    labels: Sequence[str] = ()
    """What hovering shows in place of each value, such as an exact amount with its symbol."""


@dataclass(frozen=True)
class Chart:
    """Quantities over time. The page shows the values under the pointer, and otherwise the newest."""

    title: str
    times: Sequence[datetime | str]
    """In UTC, oldest first."""
    series: Sequence[Series]
    step: timedelta = timedelta(seconds=5)
    """The period that one bar or candle covers."""


def token_decimals(token: Row | None) -> int | None:
    """Returns the token's decimals, or None if they are unknown or absurd. A token can claim any number."""
    decimals = token and token["decimals"]
    return decimals if isinstance(decimals, int) and decimals <= _MAX_DECIMALS else None


def token_symbol(token: Row | None) -> str:
    """Returns the word to write after an amount. It is "units" if amounts cannot be shown in whole tokens."""
    if token is None or token_decimals(token) is None:
        return "units"
    return "XLM" if token["asset"] == "native" else clipped(token["symbol"], _MAX_SYMBOL_CHARS)


def clipped(text: str, length: int) -> str:
    """Returns at most `length` characters, of which the last is an ellipsis if the text was cut."""
    return text if len(text) <= length else text[: length - 1] + "…"


def format_time(time: datetime | str) -> str:
    """Returns a UTC time to the second, such as `2026-06-19 00:22:11`."""
    return str(time)[:19].replace("T", " ")


def format_amount(units: str | None, token: Row | None) -> str:
    """Returns an exact amount, in whole tokens if the token's decimals are known."""
    if units is None:
        return "unknown"
    decimals = token_decimals(token) or 0
    whole, fraction = divmod(abs(int(units)), 10**decimals)
    return f"{'-' * units.startswith('-')}{whole:,}.{fraction:0{decimals}d}".rstrip("0").rstrip(".")


def whole_tokens(units: str, token: Row | None) -> float:
    """Returns an amount in whole tokens if the token's decimals are known. It is inexact, so it is for charts."""
    return float(Decimal(units).scaleb(-(token_decimals(token) or 0)))


def format_number(number: float) -> str:
    """Returns a price or a total rounded for reading, such as `0.23187`, `12,346` or `1.23M`."""
    size = abs(number)
    if size >= 1e15 or 0 < size < 1e-9:
        return f"{number:.3g}"
    for suffix, scale in _SCALES.items():
        if size >= scale:
            return f"{number / scale:.2f}".rstrip("0").rstrip(".") + suffix
    return f"{number:,.0f}" if size >= 10_000 else f"{Decimal(f'{number:.5g}'):,f}"


def format_duration(seconds: int) -> str:
    """Returns a length of time rounded down for reading, such as `12 days`."""
    unit = next((unit for unit, length in _UNIT_SECS.items() if seconds >= 2 * length), None)
    return f"{seconds // _UNIT_SECS[unit]:,} {unit}" if unit else f"{seconds} s"
