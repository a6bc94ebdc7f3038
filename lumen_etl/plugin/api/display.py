"""Defines the explorer's charts, and the ways of writing a value that a plugin needs to label one."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from lumen_etl.plugin.api.listings import Row

_MAX_DECIMALS, _MAX_SYMBOL_CHARS = 38, 24


class Bar(NamedTuple):
    """A bar in a box that is 100 wide and 100 high. `label` is its tooltip."""

    x: float
    width: float
    height: float
    label: str


@dataclass(frozen=True)
class Chart:
    """Bars or a line in a box that is 100 wide and 100 high, which the page stretches.

    `top` and `bottom` label the ends of the vertical axis, and `left` and `right` those of the horizontal one.
    """

    title: str
    top: str
    bottom: str
    left: str
    right: str
    bars: Sequence[Bar] = ()
    points: str = ""
    """The line's points, as SVG writes them: `x,y x,y`, with y counted from the top."""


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
