"""Defines the parameters that several routes share. A limit out of range is clamped, and a wrong type is refused."""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

import msgspec
from pydantic import (
    PlainValidator,
    WithJsonSchema,
)

from lumen_etl.plugin.api import BadRequestError
from lumen_etl.plugin.api.parameters import MAX_LIMIT as MAX_LIMIT
from lumen_etl.plugin.api.parameters import MAX_OFFSET as MAX_OFFSET
from lumen_etl.plugin.api.parameters import AsOf as AsOf
from lumen_etl.plugin.api.parameters import Cursor as Cursor
from lumen_etl.plugin.api.parameters import Filtered as Filtered
from lumen_etl.plugin.api.parameters import LedgerBounds as LedgerBounds
from lumen_etl.plugin.api.parameters import Limit as Limit
from lumen_etl.plugin.api.parameters import Paging as Paging
from lumen_etl.plugin.api.parameters import Parameters as Parameters
from lumen_etl.plugin.api.parameters import Time as Time
from lumen_etl.plugin.api.parameters import checked_address as checked_address
from lumen_etl.plugin.api.parameters import checked_contract as checked_contract
from lumen_etl.plugin.api.parameters import clamped as clamped

_PATH_CHECKS = {"contract_id": checked_contract, "address": checked_address}


def check_path(variables: Mapping[str, str]) -> None:
    """Raises BadRequestError if a route's path has a malformed contract id or address."""
    for name, value in variables.items():
        if name in _PATH_CHECKS:
            _PATH_CHECKS[name](value)


def checked_tx_hash(tx_hash: str) -> str:
    """Returns the transaction hash, or raises BadRequestError if it is not one."""
    if not re.fullmatch("[0-9a-fA-F]{64}", tx_hash):
        raise BadRequestError("invalid transaction hash: expected 64 hex digits")
    return tx_hash


def unknown_name(complaint: str, name: str, known: Collection[str]) -> str:
    """Returns an error message: `complaint` and `name`, then the closest of the `known` names or else all of them."""
    if nearest := difflib.get_close_matches(name[:100].lower(), known, 1):
        return f"{complaint} {name[:40]}; did you mean {nearest[0]}?"
    return f"{complaint} {name[:40]}; " + (
        f"expected one of {', '.join(sorted(set(known)))}" if known else "expected none"
    )


def json_object(text: str) -> dict[str, Any]:
    """Returns the JSON object in `text`, or raises ValueError."""
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.MsgspecError, RecursionError):
        raise ValueError("not a JSON object") from None


def _parse_optional_object(given: object) -> dict[str, Any] | None:
    """Returns a parameter as a dict, or None. A query string gives it as JSON text, and an MCP call may give a dict."""
    return given if given is None or isinstance(given, dict) else json_object(str(given))


JsonObject = Annotated[
    dict[str, Any] | None, PlainValidator(_parse_optional_object), WithJsonSchema({"type": "string"})
]


class TransactionFilters(Filtered):
    limit: Limit = 100


class ContractPaging(Parameters):
    limit: Limit = 100
    after: str | None = None
    sort: Literal["contract_id", "event_count"] = "contract_id"
    """`event_count` lists the busiest first. A count can change between two pages, and an id cannot."""


class Call(Parameters):
    function: str
    args: Annotated[Any, WithJsonSchema({"type": ["object", "array", "null"]})] = None
    """By name or by position."""
    source_account: str | None = None
    """`G…` or `M…`. Unset, the all-zero account."""
