"""Turns a caller's options for reading the feed into query parameters, and restores the types in a page's rows."""

import binascii
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, TypedDict

from lumen_etl.client.errors import UsageError
from lumen_etl.formats.feed import Row, Types

DECODED_TABLES = ("transfers", "swaps", "liquidity_events", "nft_events")
PARSERS: dict[str, Callable[[Any], Any]] = {
    "amount": int,
    "timestamp": lru_cache(256)(datetime.fromisoformat),  # A ledger's rows share their time.
    "bytes": binascii.a2b_base64,
    "bytes_list": lambda items: list(map(binascii.a2b_base64, items)),
}


class Reading(TypedDict, total=False):
    """The options that every method which reads the feed takes."""

    table: str | Sequence[str]
    """`events` unless given."""
    decoded: bool
    """Short for the tables of transfers, swaps, liquidity and NFTs."""
    where: Mapping[str, Any]
    filters: Mapping[str, Mapping[str, Any]]
    fields: Sequence[str]


def parameters_of(reading: Reading) -> dict[str, Any]:
    """Returns the query parameters for these options. Raises `UsageError` for an unknown or conflicting one."""
    if unknown := reading.keys() - Reading.__optional_keys__:
        raise UsageError(f"there is no option {min(unknown)}; a filter on a column goes in `where`")
    if reading.get("decoded") and "table" in reading:
        raise UsageError("give `decoded` or `table`, not both")
    tables = reading.get("table", DECODED_TABLES if reading.get("decoded") else "events")
    return {
        "table": _joined(tables),
        "where": reading.get("where"),
        "filters": reading.get("filters"),
        "fields": _joined(reading.get("fields", ())) or None,
    }


def _joined(names: str | Sequence[str]) -> str:
    return names if isinstance(names, str) else ",".join(names)


def restore_types(rows: list[Row], types: Types) -> None:
    """Converts the rows' values in place: amounts become ints, times become datetimes, and base64 becomes bytes."""
    for event_type, columns in types.items():
        matching = rows if len(types) == 1 else [row for row in rows if row["event_type"] == event_type]
        for name, kind in columns.items():
            parse = PARSERS[kind]
            for row in matching:
                if (value := row[name]) is not None:
                    row[name] = parse(value)
