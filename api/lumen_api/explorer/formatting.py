"""Defines the Jinja filters that write values on a page. The templates escape what they return."""

import json
import re
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from lumen_etl.chain.addresses import is_address
from lumen_etl.plugin.api.display import (
    clipped,
    format_amount,
    format_number,
    format_time,
    token_decimals,
    token_symbol,
    whole_tokens,
)
from lumen_etl.plugin.api.listings import Row

_MAX_JSON_CHARS, _MAX_FIELDS, _HUES = 20_000, 12, 8
# In these events of a token, the data is an amount of that token. In others it may be an amount of anything.
_TOKEN_EVENTS = ("transfer", "mint", "burn", "clawback", "approve", "fee")
# For each function of the token standard, this gives the index of the argument that is an amount.
_AMOUNT_ARGUMENTS = {
    "transfer": 2,
    "transfer_from": 3,
    "approve": 2,
    "burn": 1,
    "burn_from": 2,
    "mint": 1,
    "clawback": 1,
}


class Field(NamedTuple):
    """One part of an event or a call. `name` is empty if no interface gives one."""

    name: str
    value: Any
    is_amount: bool = False
    """Whether it is an amount of the contract's own token, provided that the contract is one."""


def event_fields(enriched: Row | None, topics: list[Any], data: Any) -> list[Field]:
    """Returns an event's named parameters, or else its topics after the first and its data."""
    moves_tokens = bool(topics) and topics[0] in _TOKEN_EVENTS
    if enriched:
        named = [(name, parameter["value"]) for name, parameter in enriched["params"].items()]
    elif isinstance(data, dict):
        named = list(data.items())[:_MAX_FIELDS]
    else:
        named = [] if data is None else [("", data)]
    fields = [Field(name, value, moves_tokens and name in ("amount", "")) for name, value in named]
    return fields if enriched else [*(Field("", topic) for topic in topics[1:]), *fields]


def call_fields(call: Row) -> list[Field]:
    """Returns a call's arguments, with their names if an interface gives them."""
    if call["enriched"] and call["enriched"]["args"] is not None:
        named = [(name, argument["value"]) for name, argument in call["enriched"]["args"].items()]
    else:
        named = [("", value) for value in (call["args"] if isinstance(call["args"], list) else [call["args"]])]
    amount_at = _AMOUNT_ARGUMENTS.get(call["function"])
    return [Field(name, value, index == amount_at) for index, (name, value) in enumerate(named[:_MAX_FIELDS])]


def result_fields(call: Row) -> list[Field]:
    """Returns a call's result as one field, or no field if it returned nothing."""
    named = call["enriched"] and call["enriched"]["result"]
    result = named["value"] if named else call["result"]
    return [] if result is None else [Field("→", result, call["function"] in ("balance", "allowance"))]


def failure_reason(call: Row) -> str:
    """Returns a few words for why a call failed, which are the same for calls that failed in the same way."""
    if not (error := call["error"]):
        return "rolled back" if call["depth"] else call["result_code"] or "failed"
    code = error.get("code")
    if call["enriched"] and call["enriched"]["error"]:
        return f"{clipped(call['enriched']['error'], 80)} (#{code})"
    return f"{error.get('type')} error {'#' * isinstance(code, int)}{code}"


def hue(address: str) -> int:
    """Returns the number of the colour that marks an address, which is the same on every page."""
    return zlib.crc32(address.encode()) % _HUES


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
    "amount": format_amount,
    "as_json": as_json,
    "call_fields": call_fields,
    "clipped": clipped,
    "decimals": token_decimals,
    "event_fields": event_fields,
    "failure_reason": failure_reason,
    "hue": hue,
    "pairs": pairs,
    "result_fields": result_fields,
    "rounded": format_number,
    "short": short,
    "symbol": token_symbol,
    "thousands": thousands,
    "units": units,
    "when": format_time,
    "whole_tokens": whole_tokens,
}
