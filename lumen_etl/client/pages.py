"""What to read of the feed, and a page of it."""

import binascii
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, TypedDict

from lumen_etl.client.errors import UsageError
from lumen_etl.formats.feed import Page as Page
from lumen_etl.formats.feed import Rewind as Rewind
from lumen_etl.formats.feed import Row as Row
from lumen_etl.formats.feed import Types as Types

DECODED_TABLES = ("transfers", "swaps", "liquidity_events", "nft_events")
PARSERS: dict[str, Callable[[Any], Any]] = {
    "amount": int,
    "timestamp": lru_cache(256)(datetime.fromisoformat),  # A ledger's rows share their time.
    "bytes": binascii.a2b_base64,
    "bytes_list": lambda items: list(map(binascii.a2b_base64, items)),
}


class Reading(TypedDict, total=False):
    """Every method that reads the feed takes these."""

    table: str | Sequence[str]
    """`events` unless given."""
    decoded: bool
    """Short for the tables of transfers, swaps, liquidity and NFTs."""
    where: Mapping[str, Any]
    filters: Mapping[str, Mapping[str, Any]]
    fields: Sequence[str]


def parameters_of(reading: Reading) -> dict[str, Any]:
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
    """Amounts become ints, times datetimes, and base64 bytes."""
    for event_type, columns in types.items():
        own = rows if len(types) == 1 else [row for row in rows if row["event_type"] == event_type]
        for name, kind in columns.items():
            parse = PARSERS[kind]
            for row in own:
                if (value := row[name]) is not None:
                    row[name] = parse(value)
