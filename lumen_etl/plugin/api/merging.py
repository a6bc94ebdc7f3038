"""Merges the lists of several append tables into one, newest first.

A row's *place* is its ledger and its position there. Rows of different tables can share a place, so the merged list's
cursor also counts how many rows of its last place have been given.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import msgspec

from lumen_etl.chain.positions import LAST_POSITION
from lumen_etl.chain.ranges import Span
from lumen_etl.plugin.api.errors import BadRequestError
from lumen_etl.plugin.api.listings import ListCoverage, Listing, Row
from lumen_etl.plugin.api.page_cursors import KeyCursor, format_cursor, parse_cursor
from lumen_etl.plugin.api.parameters import Paging
from lumen_etl.store.read.fetching import MAX_PAGE_BYTES
from lumen_etl.store.read.paging import RowPosition

Place = tuple[int, int]


class _Entry(NamedTuple):
    place: Place
    name: str
    """The name of the list that the row is from."""
    row: Row


def merge_pages(lists: Mapping[str, Callable[[Paging], Listing]], paging: Paging, newest_ledger: int) -> Listing:
    """Returns a page of several lists' rows, each as `{"type": the list's name, "details": the row}`.

    Each list is a function that returns a page, and it may have only one row at a place. The lists are read one after
    another, so they all stop at `newest_ledger`. Otherwise a ledger that arrived meanwhile would be in only some.
    `extra["not_indexed"]` names the lists that may lack rows.
    """
    after = paging.after
    if isinstance(after, KeyCursor):
        raise BadRequestError("after: not a cursor of this list")
    if paging.offset or paging.sort or paging.order == "asc":
        raise BadRequestError("this list goes newest first, and takes no `offset`, `sort` or ascending `order`")
    if (paging.from_ledger or 0) > newest_ledger:
        return Listing([], None, ListCoverage(None, is_complete=False), {"not_indexed": list(lists)})
    served = after.served if after else 0
    last = newest_ledger if paging.to_ledger is None else min(paging.to_ledger, newest_ledger)
    # If the last page ended among the rows of one place, each list is read again from that place.
    start = RowPosition(after.ledger, min(after.position + 1, LAST_POSITION)) if after and served else after
    each = paging.model_copy(update={"after": start, "to_ledger": last, "limit": paging.limit + bool(served)})
    pages = {name: read(each) for name, read in lists.items()}

    # A list that has more rows is known only as far back as its cursor, and so is the merged list.
    known_from = max((_place(page.next_cursor) for page in pages.values() if page.next_cursor), default=None)
    entries = [
        _Entry(place, name, row)
        for name, page in pages.items()
        for place, row in zip(map(_place, page.cursors()), page.rows, strict=True)
        if known_from is None or place >= known_from
    ]
    entries.sort(key=lambda entry: entry.place, reverse=True)
    repeated = sum(entry.place == after[:2] for entry in entries[:served]) if after else 0
    shown = _within_size(entries[repeated : repeated + paging.limit])
    cursors = _cursors(entries)[repeated : repeated + len(shown)]
    if repeated + len(shown) < len(entries):
        next_cursor: str | None = cursors[-1]
    else:
        next_cursor = format_cursor(RowPosition(*known_from)) if known_from else None

    spans = [page.coverage.ledgers for page in pages.values() if page.coverage.ledgers]
    ledgers = Span(min(span.first for span in spans), max(span.last for span in spans)) if spans else None
    not_indexed = [name for name, page in pages.items() if not page.coverage.is_complete]
    rows = [{"type": entry.name, "details": entry.row} for entry in shown]
    hint = next((page.coverage.hint for page in pages.values() if page.coverage.hint), None)
    coverage = ListCoverage(ledgers, not not_indexed, hint)
    return Listing(rows, next_cursor, coverage, {"not_indexed": not_indexed}, cursors.copy)


def _place(cursor: str) -> Place:
    position = parse_cursor(cursor)
    assert isinstance(position, RowPosition)
    return position.ledger, position.position


def _within_size(entries: list[_Entry]) -> list[_Entry]:
    """Returns as many of the first entries as fit in a page, and at least one."""
    size = 0
    for count, entry in enumerate(entries):
        size += len(msgspec.json.encode(entry.row))
        if count and size > MAX_PAGE_BYTES:
            return entries[:count]
    return entries


def _cursors(entries: list[_Entry]) -> list[str]:
    """Returns the cursor after each entry. One that has more rows of its place to come counts those so far."""
    cursors, served = [], 0
    for entry, following in zip(entries, [*entries[1:], None], strict=False):
        served = served + 1 if following and following.place == entry.place else 0
        cursors.append(format_cursor(RowPosition(*entry.place, served)))
    return cursors
