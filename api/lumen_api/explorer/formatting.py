"""Defines the Jinja filters that write values on a page. The templates escape what they return."""

import json
import re
from collections.abc import Callable
from typing import Any

from lumen_etl.chain.addresses import is_address
from lumen_etl.plugin.api.display import clipped, format_time, token_decimals, token_symbol
from lumen_etl.plugin.api.listings import Row

_MAX_JSON_CHARS = 20_000


def amount(units: str | None, token: Row | None) -> str:
    """Returns an exact amount, in whole tokens if the token's decimals are known."""
    if units is None:
        return "unknown"
    decimals = token_decimals(token) or 0
    whole, fraction = divmod(abs(int(units)), 10**decimals)
    return f"{'-' * units.startswith('-')}{whole:,}.{fraction:0{decimals}d}".rstrip("0").rstrip(".")


def short(text: str) -> str:
    """Returns the two ends of an address or a hash."""
    return f"{text[:5]}…{text[-4:]}"


def as_json(value: Any, indent: int | None = None) -> str:
    return clipped(json.dumps(value, ensure_ascii=False, indent=indent), _MAX_JSON_CHARS)


def is_strkey(value: Any) -> bool:
    return isinstance(value, str) and is_address(value)


def thousands(number: int) -> str:
    return f"{number:,}"


def units(value: Any) -> str | None:
    """Returns the amount in a decoded value, where it is bare or under `amount`, or None if there is none."""
    value = value.get("amount") if isinstance(value, dict) else value
    return value if isinstance(value, str) and re.fullmatch("-?[0-9]{1,78}", value) else None


def pairs(decoded_map: Any) -> list[tuple[Any, Any]]:
    """Returns the keys and values of a decoded Map, which is an object or a list of `{key, val}`."""
    return list(decoded_map.items()) if isinstance(decoded_map, dict) else [(p["key"], p["val"]) for p in decoded_map]


FILTERS: dict[str, Callable[..., Any]] = {
    "amount": amount,
    "as_json": as_json,
    "clipped": clipped,
    "pairs": pairs,
    "short": short,
    "symbol": token_symbol,
    "thousands": thousands,
    "units": units,
    "when": format_time,
}
