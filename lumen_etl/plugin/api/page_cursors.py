"""Reads and writes the cursors of pages.

A cursor of an append table names an event. A cursor of a latest table holds the values that a row is sorted by.
"""

import base64
import binascii
import re
from contextlib import suppress
from datetime import datetime
from typing import Annotated, NamedTuple

import msgspec

from lumen_etl.chain.positions import format_id, parse_id
from lumen_etl.chain.ranges import LAST_LEDGER
from lumen_etl.store.read.key_paging import SortOrder
from lumen_etl.store.read.paging import RowPosition, is_storable

_ROW_CURSOR = re.compile(r"([0-9]+)[:|]([0-9-]+)(?::([0-9]{1,6}))?")
_KEY_PREFIX = "key:"
_NOT_A_CURSOR = "not a cursor; pass the next_cursor of the page before"


class FirstPage(NamedTuple):
    """A first page that had the most recently changed keys. The pages after it go by key, and leave those out."""

    oldest_id: str
    newest_ledger: Annotated[int, msgspec.Meta(ge=0, le=LAST_LEDGER)]
    stored_at: Annotated[datetime, msgspec.Meta(tz=True)]
    """When the last of its rows was stored. A change that was backfilled later was not on it."""


class KeyCursor(NamedTuple):
    """A place in a sorted list of a latest table."""

    order: SortOrder
    values: tuple[str, ...]
    """The sort values of the last row that was given. They are empty before the first key."""
    first_page: FirstPage | None = None


def parse_cursor(given: object) -> RowPosition | KeyCursor | None:
    """Returns None for an empty cursor, which means the first page. Raises ValueError for a malformed one."""
    if given is None or given == "":
        return None
    text = str(given)
    if text.startswith(_KEY_PREFIX):
        return _parse_key_cursor(text.removeprefix(_KEY_PREFIX))
    if ":" not in text:
        with suppress(binascii.Error, ValueError):
            text = base64.b64decode(text.replace(" ", "+"), validate=True).decode()
    match = _ROW_CURSOR.fullmatch(text)
    if not match or (place := parse_id(match[2])) is None or str(place[0]) != match[1]:
        raise ValueError(_NOT_A_CURSOR)
    return RowPosition(*place, int(match[3] or 0))


def _parse_key_cursor(text: str) -> KeyCursor:
    with suppress(binascii.Error, ValueError, msgspec.MsgspecError):
        cursor = msgspec.json.decode(base64.urlsafe_b64decode(text + "=="), type=KeyCursor)
        if all(map(is_storable, cursor.values)):
            return cursor
    raise ValueError(_NOT_A_CURSOR)


def format_cursor(cursor: RowPosition | KeyCursor) -> str:
    if isinstance(cursor, KeyCursor):
        return _KEY_PREFIX + base64.urlsafe_b64encode(msgspec.json.encode(cursor)).decode().rstrip("=")
    ledger, position, served = cursor
    return f"{ledger}:{format_id(ledger, position)}" + (f":{served}" if served else "")
