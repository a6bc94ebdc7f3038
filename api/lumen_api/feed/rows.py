"""One table's matching rows, in chain order."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec

from lumen_api.filters import Filter
from lumen_api.http.replies import Row
from lumen_api.queries import events, tables
from lumen_api.queries.layouts import layout_of
from lumen_api.reader import Reader
from lumen_etl.chain.ranges import Span
from lumen_etl.formats.cursors import Cursor, row_ids
from lumen_etl.store.coverage.frontier import Frontier
from lumen_etl.store.read.fetching import MAX_LIST_BYTES, MAX_PAGE_BYTES
from lumen_etl.store.read.paging import SCAN_SECS
from lumen_etl.store.read.scanning import Scan
from lumen_etl.store.read.selection import Selection
from lumen_etl.store.schema.tables import EVENTS, TableSpec, feed_name

Placed = tuple[int, int, Row]  # With its ledger and position.

SHARED_LEDGERS = 8
_MAX_SHARED_ROWS = 20_000
_MEMORY_PER_BYTE = 3  # A row takes this much more room as Python objects than as it was fetched.
_LEAST_ROWS_PER_STEP, _MOST_ROWS_PER_STEP = 100, 2_000


class OvertakenError(Exception):
    """A rewind or retention came between reading the frontier and the rows."""


def matching(
    reader: Reader, frontier: Frontier, filters: Sequence[Filter], cursor: Cursor, last: int, count: int
) -> tuple[list[Placed], int]:
    """The rows from the cursor's position, until there are `count` or time or room is up, and the last ledger
    finished. The caller may change them."""
    spec, span, searches = filters[0].spec, Span(cursor.ledger, last), [own.search for own in filters]
    if last == frontier.newest and span.size <= SHARED_LEDGERS and (shared := _shared(reader, frontier, spec, span)):
        contracts = (
            frozenset().union(*(s.contracts for s in searches)) if all(s.contracts for s in searches) else [None]
        )
        near = sorted(entry for contract in contracts for entry in shared.get(contract, ()))
        start = cursor.ledger, cursor.position
        return _sifted(filters, [placed for _, placed in near if placed[:2] >= start], copy=True), last
    found: list[Placed] = []
    deadline, through = time.monotonic() + min(SCAN_SECS, reader.max_scan_secs), span.first - 1
    size, room = min(max(count, _LEAST_ROWS_PER_STEP), _MOST_ROWS_PER_STEP), MAX_PAGE_BYTES
    for step in _scan(reader, spec, [own.selection(reader.connection) for own in filters]).steps(
        span, cursor.position, size
    ):
        kept = _sifted(filters, _spelled(reader, spec, step.rows), copy=False)
        through = step.through
        room -= step.size * len(kept) // (len(step.rows) or 1)
        found += kept
        if len(found) >= count or (through >= span.first and (room < 0 or time.monotonic() > deadline)):
            break
    if not frontier.still_holds(reader.connection, spec.name, span):
        raise OvertakenError
    return found, through


def _shared(reader: Reader, frontier: Frontier, spec: TableSpec, span: Span) -> dict[str | None, list[Any]]:
    """The newest ledgers' rows, numbered, by contract and under None. Every stream and subscription wants them at
    the same moment, so they are read once. Empty if there are too many."""

    def read() -> dict[str | None, list[Any]]:
        found: list[Any] = []
        size = 0
        for step in _scan(reader, spec, [Selection(spec)]).steps(span, 0, _MAX_SHARED_ROWS):
            size += step.size
            if len(found := found + step.rows) >= _MAX_SHARED_ROWS or size > MAX_LIST_BYTES:
                return {}
        if not frontier.still_holds(reader.connection, spec.name, span):
            raise OvertakenError
        shared: dict[str | None, list[Any]] = defaultdict(list, {None: list(enumerate(_spelled(reader, spec, found)))})
        for entry in shared[None]:
            shared[entry[1][2]["contract_id"]].append(entry)
        reader.add_cached_bytes(_MEMORY_PER_BYTE * size)
        return shared

    # Keyed by the frontier, since a later one can cover more contracts in the same ledgers.
    return reader.cached(("newest rows", frontier, spec.name, span), read)


def _scan(reader: Reader, spec: TableSpec, searches: Sequence[Selection]) -> Scan:
    return Scan(reader.connection, reader.database.segment_ledgers, spec, tables.columns_of(reader, spec), searches)


def _spelled(reader: Reader, spec: TableSpec, found: Sequence[tuple[Any, ...]]) -> list[Placed]:
    """As REST has them, with `row_id` and `event_type`."""
    name, id_column = spec.name, spec.id_column
    if spec == EVENTS:
        rows = list(map(msgspec.structs.asdict, events.serialize(reader, found)))
    else:
        rows = layout_of(reader, spec).rows(found)
    for column in (column.name for column in spec.declared_columns if feed_name(spec, column.name) != column.name):
        for row in rows:
            row[feed_name(spec, column)] = row.pop(column)
    ids, *key = ([row[column] for row in rows] for column in (id_column, *(feed_name(spec, c) for c in spec.key)))
    for row, row_id in zip(rows, row_ids(name, ids, key), strict=True):
        row["row_id"] = row_id
        row.setdefault("event_type", name)
    return [(stored[0], stored[1], row) for stored, row in zip(found, rows, strict=True)]


def _sifted(filters: Sequence[Filter], rows: list[Placed], *, copy: bool) -> list[Placed]:
    if filters[0].label is None:
        kept = rows
        for clause in filters[0].clauses:
            kept = [placed for placed in kept if clause.test(placed[2])]
        return [(ledger, position, row.copy()) for ledger, position, row in kept] if copy else kept
    labelled = ((placed, [own.label for own in filters if own.matches(placed[2])]) for placed in rows)
    return [(ledger, position, row | {"labels": labels}) for (ledger, position, row), labels in labelled if labels]
