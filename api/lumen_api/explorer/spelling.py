"""How values are written on a page. Templates escape all of it."""

import json
import re
from datetime import datetime
from typing import Any

from lumen_api.http.replies import Row
from lumen_etl.chain.addresses import is_address

_MAX_DECIMALS, _MAX_SYMBOL_CHARS, _MAX_JSON_CHARS = 38, 24, 20_000


def decimals_of(token: Row | None) -> int | None:
    """A token can claim any number."""
    decimals = token and token["decimals"]
    return decimals if isinstance(decimals, int) and decimals <= _MAX_DECIMALS else None


def amount(units: str | None, token: Row | None) -> str:
    """Exactly, in whole tokens if the decimals are known."""
    if units is None:
        return "unknown"
    decimals = decimals_of(token) or 0
    whole, fraction = divmod(abs(int(units)), 10**decimals)
    return f"{'-' * units.startswith('-')}{whole:,}.{fraction:0{decimals}d}".rstrip("0").rstrip(".")


def symbol(token: Row | None) -> str:
    if token is None or decimals_of(token) is None:
        return "units"
    return "XLM" if token["asset"] == "native" else clipped(token["symbol"], _MAX_SYMBOL_CHARS)


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def short(text: str) -> str:
    return f"{text[:5]}…{text[-4:]}"


def when(time: datetime | str) -> str:
    return str(time)[:19].replace("T", " ")


def as_json(value: Any, indent: int | None = None) -> str:
    return clipped(json.dumps(value, ensure_ascii=False, indent=indent), _MAX_JSON_CHARS)


def is_strkey(value: Any) -> bool:
    return isinstance(value, str) and is_address(value)


def thousands(number: int) -> str:
    return f"{number:,}"


def units(value: Any) -> str | None:
    """A decoded amount, bare or under `amount`."""
    value = value.get("amount") if isinstance(value, dict) else value
    return value if isinstance(value, str) and re.fullmatch("-?[0-9]{1,78}", value) else None


def pairs(decoded_map: Any) -> list[tuple[Any, Any]]:
    return list(decoded_map.items()) if isinstance(decoded_map, dict) else [(p["key"], p["val"]) for p in decoded_map]


FILTERS = (amount, symbol, clipped, short, when, as_json, thousands, units, pairs)
