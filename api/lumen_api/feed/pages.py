"""Reads one page of the feed: the rows after a cursor, up to the first ledger that is not indexed.

A *rewind* is a record that rows of some ledgers have changed. If one concerns rows that the cursor has passed, the page
reports it and has no rows. The *frontier* is one snapshot of which ledgers are stored and which rewinds have happened.
A `GapPolicy` says which missing ledgers a reader may pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from lumen_api.feed import columns
from lumen_api.feed.filters import FeedQuery
from lumen_api.feed.rows import PositionedRow, StaleSnapshotError, is_shared, matching_rows, stored_rows
from lumen_api.http.errors import BadRequestError, CursorExpiredError
from lumen_api.http.replies import Row
from lumen_api.reader import Reader
from lumen_etl.chain.ranges import FIRST_LEDGER, LAST_LEDGER, Ranges, Span
from lumen_etl.formats.cursors import ANY_DATABASE, Cursor
from lumen_etl.formats.feed import MAX_ROWS, Columns, LedgerRange, Page, Rewind, Types
from lumen_etl.store.coverage import rewinds
from lumen_etl.store.coverage.frontier import Frontier, GapPolicy, MissingLedgers, ReadableLedgers
from lumen_etl.store.schema.tables import EVENTS

MAX_COLUMN_ROWS = 10_000


@dataclass(frozen=True)
class RewindNotice:
    """Says which of the rows that a cursor has passed were changed by rewinds."""

    ledgers: Ranges
    """The ledgers whose rows changed."""
    is_reset: bool
    """Whether every row is void, because the table was dropped or the chain began again."""
    depth: int
    """How many ledgers the reader has to go back."""
    cursor_in_place: Cursor
    """The reader's cursor, marked as having seen these rewinds, for a reader that does not go back."""

    @property
    def first(self) -> int:
        """The first ledger that changed."""
        return next(iter(self.ledgers)).first


@dataclass(frozen=True)
class FeedResult:
    """What one read of the feed found. `to_page` gives the form in which it is sent."""

    cursor: Cursor | None
    """Where the next read starts. None is the start of the feed."""
    tip: int
    """The newest ledger known to be on the chain, or 0."""
    rows: list[Row] = field(default_factory=list)
    has_more: bool = False
    hole: MissingLedgers | None = None
    """The ledgers that the reader must wait for."""
    skipped: Sequence[MissingLedgers] = ()
    """The missing ledgers that this page passed."""
    rewind: RewindNotice | None = None
    columns: Columns | None = None
    """The rows by field, in place of `rows`, if the query accepts that and the page suits it."""

    def to_page(self, types: Types | None = None) -> Page:
        """Returns this result in the form in which it is sent."""
        return Page(
            rows=self.rows,
            next_cursor=str(self.cursor) if self.cursor else None,
            has_more=self.has_more,
            scanned_ledger=self.cursor.ledger - 1 if self.cursor else None,
            tip_ledger=self.tip or None,
            hole=LedgerRange(*self.hole.ledgers) if self.hole else None,
            hole_reason=self.hole.reason if self.hole else None,
            skipped=[LedgerRange(*passed.ledgers) for passed in self.skipped],
            rewind=Rewind(self.rewind.first, self.rewind.depth, self.rewind.is_reset) if self.rewind else None,
            types=types or {},
        )


def frontier_of(reader: Reader, query: FeedQuery) -> Frontier:
    """Returns the snapshot of coverage and rewinds for the query's tables. It is cached until the next write."""
    specs = [filters[0].spec for filters in query.by_table.values()]
    key = "frontier", *((spec.name, spec.code_version) for spec in specs)
    return reader.cached(key, lambda: Frontier.read(reader.connection, specs))


def readable(frontier: Frontier, query: FeedQuery, policy: GapPolicy = GapPolicy.STRICT) -> ReadableLedgers:
    """Returns the ledgers that this query can read without waiting, given its tables and contracts."""
    return frontier.readable(
        ((table_filter.spec.name, table_filter.contracts) for table_filter in query.filters), policy
    )


def cursor_at_tip(reader: Reader, query: FeedQuery) -> Cursor | None:
    """Returns the cursor after the newest ledger, or None if no ledger is wanted or stored yet."""
    frontier = frontier_of(reader, query)
    return frontier.issue(Cursor.before(frontier.newest + 1)) if frontier.newest else None


def as_rest_event(row: Row) -> Row:
    """Returns an event of the feed without the two fields that the REST routes do not have."""
    return {name: value for name, value in row.items() if name not in ("cursor", "row_id")}


def read(
    reader: Reader,
    query: FeedQuery,
    cursor: Cursor | None,
    last: int = LAST_LEDGER,
    limit: int | None = None,
    policy: GapPolicy = GapPolicy.STRICT,
) -> FeedResult:
    """Returns up to `limit` rows after `cursor`, from ledgers up to `last`. A cursor of None is the feed's start.

    Without a `limit`, a page has as many rows as its form allows. It starts again if a rewind or retention changes the
    rows while it is reading them.
    """
    while True:
        try:
            frontier = frontier_of(reader, query)
            return _read_from_snapshot(reader, frontier, readable(frontier, query, policy), query, cursor, last, limit)
        except StaleSnapshotError:
            reader.clear_cache()


def _read_from_snapshot(
    reader: Reader,
    frontier: Frontier,
    ledgers: ReadableLedgers,
    query: FeedQuery,
    cursor: Cursor | None,
    last: int,
    limit: int | None,
) -> FeedResult:
    """Reads one page as of `frontier`. Raises `StaleSnapshotError` if the rows have changed since that snapshot."""
    if cursor is None:
        if ledgers.start is None:
            return FeedResult(None, frontier.tip, hole=_hole_before_start(frontier, ledgers))
        cursor = Cursor.before(ledgers.start)
    elif cursor.database != ANY_DATABASE:
        if cursor.database != frontier.database or cursor.generation > frontier.generation:
            raise BadRequestError("cursor: it is from another network or database")
        if cursor.generation < frontier.generation and (
            page := _rewind_result(reader, frontier, query, ledgers, cursor)
        ):
            return page
    cursor = frontier.issue(cursor)
    if cursor.ledger > last:
        return FeedResult(cursor, frontier.tip)
    if (readable_span := ledgers.readable.span_of(cursor.ledger)) is None:
        return _at_missing_ledger(frontier, ledgers, cursor, last)

    end = min(readable_span.last, last)
    rows, by_field = list[Row](), None
    if query.accepts_columns and columns.can_be_columns(query) and not is_shared(frontier, Span(cursor.ledger, end)):
        by_field, next_cursor = _read_columns(reader, frontier, query, cursor, end, limit or MAX_COLUMN_ROWS)
    else:
        rows, next_cursor = _read_rows(reader, frontier, query, cursor, end, limit or MAX_ROWS)
    has_run_out = next_cursor.ledger > end and end < last  # The readable ledgers ended before the reader's did.
    hole = ledgers.missing_at(end + 1) if has_run_out else None
    can_pass = bool(hole and ledgers.passable_at(end + 1))
    skipped = ledgers.states.skipped and ledgers.states.skipped & Ranges([(cursor.ledger, next_cursor.last_entered)])
    return FeedResult(
        next_cursor,
        frontier.tip,
        rows,
        has_more=next_cursor.ledger <= end or can_pass,
        hole=None if can_pass else hole,
        skipped=[MissingLedgers(span, "skipped") for span in skipped],
        columns=by_field,
    )


def _read_rows(
    reader: Reader, frontier: Frontier, query: FeedQuery, cursor: Cursor, last: int, limit: int
) -> tuple[list[Row], Cursor]:
    """Returns a page's rows, and the cursor that follows the page."""
    found, through = _merge_tables(reader, frontier, query, cursor, last, cursor.served + limit)
    entries, cursors, next_cursor = _cut_page(found, through, cursor, limit)
    rows = list(map(itemgetter(2), entries))
    for row, row_cursor in zip(rows, cursors, strict=True):
        row["cursor"] = row_cursor
    if query.fields:
        rows = [{name: value for name, value in row.items() if name in query.fields} for row in rows]
    return rows, next_cursor


def _read_columns(
    reader: Reader, frontier: Frontier, query: FeedQuery, cursor: Cursor, last: int, limit: int
) -> tuple[Columns | None, Cursor]:
    """Returns a page's columns, or None if it has no rows, and the cursor that follows the page."""
    (table_filter,), count = query.filters, cursor.served + limit
    found, through = stored_rows(reader, frontier, table_filter, cursor, last, count)
    if len(found) < count:
        found = [row for row in found if row[0] <= through]
    found, cursors, next_cursor = _cut_page(found, through, cursor, limit)
    return columns.encode(reader, query, found, cursors) or None, next_cursor


def _hole_before_start(frontier: Frontier, ledgers: ReadableLedgers) -> MissingLedgers | None:
    """Returns the database's ledgers as a hole, for a feed that has no start because none is wanted of its table.

    A detail table has none under `getEvents`, and an empty page would pass for a table without rows.
    """
    kept = frontier.statuses[EVENTS.name].extent & Ranges([(frontier.retention_floor, frontier.newest)])
    is_waiting = ledgers.policy is GapPolicy.STRICT
    return next((ledgers.missing_at(span.first) for span in kept if is_waiting), None)


def _at_missing_ledger(frontier: Frontier, ledgers: ReadableLedgers, cursor: Cursor, last: int) -> FeedResult:
    """Returns the page for a cursor whose ledger is missing: it either passes the missing ledgers or waits there.

    Passing them takes a page with no rows, so that no row's cursor gets beyond them without the reader being told.
    """
    if passed := ledgers.passable_at(cursor.ledger):
        span = Span(cursor.ledger, min(passed.ledgers.last, last))
        skipped = [MissingLedgers(span, passed.reason)]
        return FeedResult(cursor.moved_to(span.last + 1), frontier.tip, has_more=span.last < last, skipped=skipped)
    if cursor.ledger < (floor := frontier.retention_floor):
        raise CursorExpiredError(f"retention has dropped the ledgers below {floor}", oldest_ledger=floor)
    return FeedResult(cursor, frontier.tip, hole=ledgers.missing_at(cursor.ledger))


def _merge_tables(
    reader: Reader, frontier: Frontier, query: FeedQuery, cursor: Cursor, last: int, count: int
) -> tuple[list[PositionedRow], int]:
    """Returns the matching rows of all the query's tables in chain order, and the last ledger that they reach.

    The first `count` rows have none missing between them. If there are fewer, they are all the rows up to that ledger.
    """
    found: list[PositionedRow] = []
    for filters in query.by_table.values():
        rows, through = matching_rows(reader, frontier, filters, cursor, last, count)
        # The page must end where this table's rows stop being complete, so later tables are read no further.
        last = rows[count - 1][0] if len(rows) >= count else through
        found += rows
    if len(query.by_table) > 1:
        found.sort(key=itemgetter(0, 1))
    return [entry for entry in found if entry[0] <= last], last


def _cut_page(found: list[Any], through: int, cursor: Cursor, limit: int) -> tuple[list[Any], list[str], Cursor]:
    """Returns the first `limit` entries that `cursor` has not passed, the cursor after each, and the next page's.

    An entry starts with its row's ledger and position. If there are too few, they are all that the ledgers up to
    `through` have. One event can give several rows, so a cursor counts those that it has passed.
    """
    ledger, position, served = cursor[:3]
    already_served = sum(entry[:2] == (ledger, position) for entry in found[:served])
    page, template = found[already_served : already_served + limit], cursor.template
    cursors = []
    for entry in page:
        served = served + 1 if entry[1] == position and entry[0] == ledger else 1
        ledger, position = entry[0], entry[1]
        cursors.append(template % (ledger, position, served))
    next_cursor = cursor.moved_to(ledger, position, served) if len(page) == limit else cursor.moved_to(through + 1)
    return page, cursors, next_cursor


def _rewind_result(
    reader: Reader, frontier: Frontier, query: FeedQuery, ledgers: ReadableLedgers, cursor: Cursor
) -> FeedResult | None:
    """Returns a page that reports the rewinds which the cursor has not seen, or None if none changed its rows."""

    def affects_reader(rewind: rewinds.Rewind) -> bool:
        filters = query.by_rewind_target[rewind.target]
        is_for_our_contracts = any(rewind.concerns(one.search.contracts) for one in filters)
        return rewind.is_reset or (
            is_for_our_contracts and max(rewind.first, cursor.origin) <= min(rewind.last, cursor.last_entered)
        )

    search = cursor.generation, frontier.generation, tuple(query.by_rewind_target)
    newer = reader.cached(("rewinds", search), lambda: rewinds.between(reader.connection, *search))
    if not (pending := list(filter(affects_reader, newer))):
        return None
    if is_reset := any(rewind.is_reset for rewind in pending):
        changed = Ranges([(FIRST_LEDGER, max(cursor.last_entered, FIRST_LEDGER))])
    else:
        changed = Ranges((one.first, one.last) for one in pending) & Ranges([(cursor.origin, cursor.last_entered)])
    first = next(iter(changed)).first
    if ledgers.policy is GapPolicy.STRICT and not is_reset and first < (floor := frontier.retention_floor):
        # Rolling back would delete rows that cannot be read again.
        problem = f"rows of ledger {first} have changed, and retention has dropped the ledgers below {floor}"
        raise CursorExpiredError(problem, oldest_ledger=floor)
    depth = cursor.last_entered - max(first, cursor.origin) + 1
    starts_over = is_reset or first == ledgers.start == cursor.origin
    resumed = None if starts_over else frontier.issue(cursor.moved_to(first))
    return FeedResult(
        resumed, frontier.tip, has_more=True, rewind=RewindNotice(changed, is_reset, depth, frontier.issue(cursor))
    )
