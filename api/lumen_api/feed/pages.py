"""A page of the feed: the rows after a cursor, up to the first ledger that is not indexed, or else a rewind."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter

from lumen_api.feed.filters import FeedQuery
from lumen_api.feed.rows import OvertakenError, Placed, matching
from lumen_api.http.errors import BadRequestError, CursorExpiredError
from lumen_api.http.replies import Row
from lumen_api.reader import Reader
from lumen_etl.chain.ranges import FIRST_LEDGER, LAST_LEDGER, Ranges, Span
from lumen_etl.formats.cursors import ANY_DATABASE, Cursor
from lumen_etl.formats.feed import LedgerRange, Page, Rewind, Types
from lumen_etl.store.coverage import rewinds
from lumen_etl.store.coverage.frontier import Frontier, GapPolicy, MissingLedgers, ReadableLedgers

MAX_ROWS = 1000


@dataclass(frozen=True)
class RewindNotice:
    """What rewinds have done to the rows behind a cursor."""

    ledgers: Ranges
    """Those that changed."""
    is_reset: bool
    depth: int
    kept: Cursor
    """The same place, for a reader that takes the news and goes on."""

    @property
    def first(self) -> int:
        return next(iter(self.ledgers)).first


@dataclass(frozen=True)
class FeedResult:
    cursor: Cursor | None
    """None is the feed's start."""
    tip: int
    rows: list[Row] = field(default_factory=list)
    has_more: bool = False
    hole: MissingLedgers | None = None
    """The ledgers that the reader must wait for."""
    skipped: Sequence[MissingLedgers] = ()
    """The missing ledgers that this page passed."""
    rewind: RewindNotice | None = None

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
    specs = [filters[0].spec for filters in query.by_table.values()]
    key = "frontier", *((spec.name, spec.code_version) for spec in specs)
    return reader.cached(key, lambda: Frontier.read(reader.connection, specs))


def readable(frontier: Frontier, query: FeedQuery, policy: GapPolicy = GapPolicy.STRICT) -> ReadableLedgers:
    return frontier.readable(((own.spec.name, own.search.contracts) for own in query.filters), policy)


def cursor_at_tip(reader: Reader, query: FeedQuery) -> Cursor | None:
    frontier = frontier_of(reader, query)
    return frontier.issue(Cursor.before(frontier.newest + 1)) if frontier.newest else None


def as_rest_event(row: Row) -> Row:
    """An event as REST has it."""
    return {name: value for name, value in row.items() if name not in ("cursor", "row_id")}


def read(
    reader: Reader,
    query: FeedQuery,
    cursor: Cursor | None,
    last: int = LAST_LEDGER,
    limit: int = MAX_ROWS,
    policy: GapPolicy = GapPolicy.STRICT,
) -> FeedResult:
    while True:
        try:
            frontier = frontier_of(reader, query)
            return _read(reader, frontier, readable(frontier, query, policy), query, cursor, last, limit)
        except OvertakenError:
            reader.clear_cache()


def _read(
    reader: Reader,
    frontier: Frontier,
    ledgers: ReadableLedgers,
    query: FeedQuery,
    cursor: Cursor | None,
    last: int,
    limit: int,
) -> FeedResult:
    if cursor is None:
        if ledgers.start is None:
            return FeedResult(None, frontier.tip)
        cursor = Cursor.before(ledgers.start)
    elif cursor.database != ANY_DATABASE:
        if cursor.database != frontier.database or cursor.generation > frontier.generation:
            raise BadRequestError("cursor: it is from another network or database")
        if cursor.generation < frontier.generation and (page := _rewound(reader, frontier, query, ledgers, cursor)):
            return page
    cursor = frontier.issue(cursor)
    if cursor.ledger > last:
        return FeedResult(cursor, frontier.tip)
    if (island := ledgers.readable.span_of(cursor.ledger)) is None:
        return _at_missing_ledger(frontier, ledgers, cursor, last)

    end = min(island.last, last)
    found, through = _merged(reader, frontier, query, cursor, end, cursor.served + limit)
    rows, after = _numbered(found, cursor, limit)
    following = after if len(rows) == limit else cursor.moved_to(through + 1)
    if query.fields:
        rows = [{name: value for name, value in row.items() if name in query.fields} for row in rows]
    hole = ledgers.missing_at(end + 1) if following.ledger > end < last else None
    can_pass = bool(hole and ledgers.passable_at(end + 1))
    skipped = ledgers.states.skipped and ledgers.states.skipped & Ranges([(cursor.ledger, following.last_entered)])
    return FeedResult(
        following,
        frontier.tip,
        rows,
        has_more=following.ledger <= end or can_pass,
        hole=None if can_pass else hole,
        skipped=[MissingLedgers(span, "skipped") for span in skipped],
    )


def _at_missing_ledger(frontier: Frontier, ledgers: ReadableLedgers, cursor: Cursor, last: int) -> FeedResult:
    """Passing missing ledgers is a page of its own, so that no row's cursor gets beyond them unannounced."""
    if passed := ledgers.passable_at(cursor.ledger):
        span = Span(cursor.ledger, min(passed.ledgers.last, last))
        skipped = [MissingLedgers(span, passed.reason)]
        return FeedResult(cursor.moved_to(span.last + 1), frontier.tip, has_more=span.last < last, skipped=skipped)
    if cursor.ledger < (floor := frontier.retention_floor):
        raise CursorExpiredError(f"retention has dropped the ledgers below {floor}", oldest_ledger=floor)
    return FeedResult(cursor, frontier.tip, hole=ledgers.missing_at(cursor.ledger))


def _merged(
    reader: Reader, frontier: Frontier, query: FeedQuery, cursor: Cursor, last: int, count: int
) -> tuple[list[Placed], int]:
    """No row is missing before the `count`th. If there are fewer, they are all that the ledgers finished hold."""
    found: list[Placed] = []
    for filters in query.by_table.values():
        rows, through = matching(reader, frontier, filters, cursor, last, count)
        # Past where one table ran out of rows or of time, the others' rows are of no use.
        last = rows[count - 1][0] if len(rows) >= count else through
        found += rows
    if len(query.by_table) > 1:
        found.sort(key=itemgetter(0, 1))
    return [placed for placed in found if placed[0] <= last], last


def _numbered(found: list[Placed], cursor: Cursor, limit: int) -> tuple[list[Row], Cursor]:
    """The first rows that the cursor has not passed, each with its own cursor, and the last of those."""
    ledger, position, served = cursor[:3]
    behind = sum(placed[:2] == (ledger, position) for placed in found[:served])
    given, template = found[behind : behind + limit], cursor.template
    for own_ledger, own_position, row in given:
        served = served + 1 if own_position == position and own_ledger == ledger else 1
        ledger, position = own_ledger, own_position
        row["cursor"] = template % (ledger, position, served)
    return list(map(itemgetter(2), given)), cursor.moved_to(ledger, position, served)


def _rewound(
    reader: Reader, frontier: Frontier, query: FeedQuery, ledgers: ReadableLedgers, cursor: Cursor
) -> FeedResult | None:
    def concerns(rewind: rewinds.Rewind) -> bool:
        is_ours = any(rewind.concerns(own.search.contracts) for own in query.by_rewound_name[rewind.table])
        return rewind.is_reset or (
            is_ours and max(rewind.first, cursor.origin) <= min(rewind.last, cursor.last_entered)
        )

    asked = cursor.generation, frontier.generation, tuple(query.by_rewound_name)
    since = reader.cached(("rewinds", asked), lambda: rewinds.between(reader.connection, *asked))
    if not (pending := list(filter(concerns, since))):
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
    resumed = None if is_reset or first == ledgers.start == cursor.origin else frontier.issue(cursor.moved_to(first))
    return FeedResult(
        resumed, frontier.tip, has_more=True, rewind=RewindNotice(changed, is_reset, depth, frontier.issue(cursor))
    )
