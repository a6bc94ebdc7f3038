"""The cursors of pages. Those of an append table name an event, and those of a latest table a row's sort values."""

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

_PLACE = re.compile(r"([0-9]+)[:|]([0-9-]+)(?::([0-9]{1,6}))?")
_KEY_PREFIX = "key:"
_NOT_A_CURSOR = "not a cursor; pass the next_cursor of the page before"


class FirstPage(NamedTuple):
    """A first page that had the most recently changed keys. The pages after it go by key, and leave those out."""

    oldest_id: str
    newest_ledger: Annotated[int, msgspec.Meta(ge=0, le=LAST_LEDGER)]
    stored_at: Annotated[datetime, msgspec.Meta(tz=True)]
    """When the last of its rows was stored. A change that was backfilled later was not on it."""


class KeyCursor(NamedTuple):
    order: SortOrder
    values: tuple[str, ...]
    """Empty before the first key."""
    first_page: FirstPage | None = None


def parse_cursor(given: object) -> RowPosition | KeyCursor | None:
    if given is None or given == "":
        return None
    text = str(given)
    if text.startswith(_KEY_PREFIX):
        return _key_cursor(text.removeprefix(_KEY_PREFIX))
    if ":" not in text:
        with suppress(binascii.Error, ValueError):
            text = base64.b64decode(text.replace(" ", "+"), validate=True).decode()
    match = _PLACE.fullmatch(text)
    if not match or (place := parse_id(match[2])) is None or str(place[0]) != match[1]:
        raise ValueError(_NOT_A_CURSOR)
    return RowPosition(*place, int(match[3] or 0))


def _key_cursor(text: str) -> KeyCursor:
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
