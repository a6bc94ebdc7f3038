"""Reads the rows of one table that match a feed's filters, in chain order.

The *frontier* is the snapshot of coverage and rewinds that a page is read against. A *rewind* is a record that rows of
some ledgers have changed.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import repeat
from math import ceil
from typing import Any

from lumen_api.feed import columns
from lumen_api.filters import Filter
from lumen_api.http.replies import Row
from lumen_api.queries import tables
from lumen_api.reader import Reader
from lumen_etl.chain.ranges import Span
from lumen_etl.formats.cursors import Cursor
from lumen_etl.store.coverage.frontier import Frontier
from lumen_etl.store.read.fetching import MAX_LIST_BYTES, MAX_PAGE_BYTES
from lumen_etl.store.read.paging import SCAN_SECS
from lumen_etl.store.read.scanning import Scan
from lumen_etl.store.read.selection import Row as StoredRow
from lumen_etl.store.read.selection import Selection
from lumen_etl.store.schema.tables import TableSpec

PositionedRow = tuple[int, int, Row]
"""A row's ledger, its position in that ledger, and the row."""

SHARED_LEDGERS = 8  # Readers that are this close to the newest ledger share one read of its rows.
_MAX_SHARED_ROWS = 20_000
_MEMORY_PER_BYTE = 3  # A row takes this many times more memory as Python objects than as it was fetched.
_LEAST_ROWS_PER_STEP, _MOST_ROWS_PER_STEP = 100, 4_000


class StaleSnapshotError(Exception):
    """A rewind or retention changed the rows after the frontier was read, so the page must be read again."""


def is_shared(frontier: Frontier, span: Span) -> bool:
    """Returns whether the ledgers are so new that all their readers share one read of them."""
    return span.last == frontier.newest and span.size <= SHARED_LEDGERS


def matching_rows(
    reader: Reader, frontier: Frontier, filters: Sequence[Filter], cursor: Cursor, last: int, count: int
) -> tuple[list[PositionedRow], int]:
    """Returns the matching rows from the cursor's position on, and the last ledger that was read to its end.

    It stops at ledger `last`, once it has `count` rows, or when its time or bytes run out. All the filters are for one
    table. The caller may modify the rows.
    """
    spec, span, searches = filters[0].spec, Span(cursor.ledger, last), [one.search for one in filters]
    if is_shared(frontier, span) and (shared := _newest_rows_by_contract(reader, frontier, spec, span)):
        contracts = (
            frozenset().union(*(s.contracts for s in searches)) if all(s.contracts for s in searches) else [None]
        )
        candidates = sorted(entry for contract in contracts for entry in shared.get(contract, ()))
        start = cursor.ledger, cursor.position
        return _apply_filters(filters, [entry for _, entry in candidates if entry[:2] >= start], copy=True), last

    def keep(stored: list[StoredRow]) -> list[PositionedRow]:
        return _apply_filters(filters, _serialize(reader, spec, stored), copy=False)

    return _collect(reader, frontier, filters, cursor, last, count, keep)


def stored_rows(
    reader: Reader, frontier: Frontier, table_filter: Filter, cursor: Cursor, last: int, count: int
) -> tuple[list[StoredRow], int]:
    """Does what `matching_rows` does for a filter that SQL alone decides, and leaves the rows as they were read."""
    return _collect(reader, frontier, [table_filter], cursor, last, count, lambda stored: stored)


def _collect(
    reader: Reader,
    frontier: Frontier,
    filters: Sequence[Filter],
    cursor: Cursor,
    last: int,
    count: int,
    keep: Callable[[list[StoredRow]], list[Any]],
) -> tuple[list[Any], int]:
    """Scans the filters' table, and returns what `keep` makes of its rows and the last ledger read to its end."""
    spec, span = filters[0].spec, Span(cursor.ledger, last)
    found: list[Any] = []
    deadline, through = time.monotonic() + min(SCAN_SECS, reader.max_scan_secs), span.first - 1
    # The steps are of equal size, so that the last one reads no more rows than the page takes.
    size, bytes_left = max(ceil(count / ceil(count / _MOST_ROWS_PER_STEP)), _LEAST_ROWS_PER_STEP), MAX_PAGE_BYTES
    scan = _scan(reader, spec, [one.selection(reader.connection) for one in filters])
    for step in scan.steps(span, cursor.position, size):
        kept = keep(step.rows)
        through = step.through
        bytes_left -= step.size * len(kept) // (len(step.rows) or 1)
        found += kept
        if len(found) >= count or (through >= span.first and (bytes_left < 0 or time.monotonic() > deadline)):
            break
    if not frontier.still_holds(reader.connection, spec.name, span):
        raise StaleSnapshotError
    return found, through


def _newest_rows_by_contract(
    reader: Reader, frontier: Frontier, spec: TableSpec, span: Span
) -> dict[str | None, list[Any]]:
    """Returns every row in `span` as (sequence number, row), listed under its contract and also under None.

    Every stream and subscription wants the newest ledgers at the same moment, so they are read once and cached. The
    result is empty if there are too many rows to cache.
    """

    def read() -> dict[str | None, list[Any]]:
        found: list[Any] = []
        size = 0
        for step in _scan(reader, spec, [Selection(spec)]).steps(span, 0, _MAX_SHARED_ROWS):
            size += step.size
            if len(found := found + step.rows) >= _MAX_SHARED_ROWS or size > MAX_LIST_BYTES:
                return {}
        if not frontier.still_holds(reader.connection, spec.name, span):
            raise StaleSnapshotError
        shared: dict[str | None, list[Any]] = defaultdict(
            list, {None: list(enumerate(_serialize(reader, spec, found)))}
        )
        for entry in shared[None]:
            shared[entry[1][2]["contract_id"]].append(entry)
        reader.add_cached_bytes(_MEMORY_PER_BYTE * size)
        return shared

    # Keyed by the frontier, since a later one can cover more contracts in the same ledgers.
    return reader.cached(("newest rows", frontier, spec.name, span), read)


def _scan(reader: Reader, spec: TableSpec, searches: Sequence[Selection]) -> Scan:
    return Scan(reader.connection, reader.database.segment_ledgers, spec, tables.columns_of(reader, spec), searches)


def _serialize(reader: Reader, spec: TableSpec, found: Sequence[tuple[Any, ...]]) -> list[PositionedRow]:
    """Turns stored rows into the feed's rows."""
    if not found:
        return []
    shown = columns.serialize(reader, spec, found)
    rows = map(dict, map(zip, repeat(tuple(shown)), zip(*shown.values(), strict=True)))
    return [(stored[0], stored[1], row) for stored, row in zip(found, rows, strict=True)]


def _apply_filters(filters: Sequence[Filter], rows: list[PositionedRow], *, copy: bool) -> list[PositionedRow]:
    """Returns the rows that match. Under labelled filters, each row gains `labels`, which lists those it matched.

    `copy` is for rows from the cache, which other readers share.
    """
    if filters[0].label is None:
        kept = rows
        for clause in filters[0].clauses:
            kept = [entry for entry in kept if clause.test(entry[2])]
        return [(ledger, position, row.copy()) for ledger, position, row in kept] if copy else kept
    labelled = ((entry, [one.label for one in filters if one.matches(entry[2])]) for entry in rows)
    return [(ledger, position, row | {"labels": labels}) for (ledger, position, row), labels in labelled if labels]
