"""Reads an append table in chain order, in steps of bounded cost, touching only the ledgers that can hold a match.

A *segment* is a PostgreSQL partition of the table. A *locator* maps a value to the ledgers that hold it, and a *term*
is a list of locator keys of which a matching row has one.
"""

import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

from lumen_etl.chain.positions import LAST_POSITION
from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.store.locators import locator_index
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.read.fetching import RowBuffer
from lumen_etl.store.read.paging import RowPage, RowPosition, checked_served, cut_page, should_stop
from lumen_etl.store.read.selection import Row, Selection, all_of, any_of
from lumen_etl.store.schema.tables import TableSpec

_LEDGERS_PER_STEP = 200
_ROWS_PER_STEP = 100_000
_ROWS_PER_FILTER_STEP = 250
_LEDGERS_WORTH_LOCATING = 20
_MAX_KEYS, _MAX_KEYS_TO_SKIP = 5_000, 100


class ScanResult(NamedTuple):
    """The rows that one step of a scan found, and how far the scan has come."""

    rows: list[Row]
    through: int
    """No row of this ledger or an earlier one is still to come."""
    size: int = 0
    """The size of the rows, in bytes."""


@dataclass(frozen=True)
class Scan:
    """A read, oldest first, of the rows that any of the selections matches.

    Each row is its ledger, its position and the SQL expressions in `columns`. The selections' `row_filter` is not
    applied. With several selections the scan also finds some rows that match none, so the caller must test each row.
    """

    connection: Connection
    segment_ledgers: int
    spec: TableSpec
    columns: str
    selections: Sequence[Selection]

    @property
    def _contracts(self) -> list[str]:
        """The contracts that any selection names. The list is empty if one of them takes every contract."""
        each = [selection.contracts for selection in self.selections]
        return sorted(frozenset().union(*each)) if all(each) else []

    def steps(self, span: Span, position: int, count: int) -> Iterator[ScanResult]:
        """Yields the rows of `span`, at most `count` at a time, starting at `position` in its first ledger.

        A step may have no rows, which lets the caller check the time and note the progress.
        """
        for part in Ranges(part for selection in self.selections for part in selection.parts_of(span)):
            yield from self._steps_within(part, (span.first, position), count)
        yield ScanResult([], span.last)

    def _steps_within(self, span: Span, place: tuple[int, int], count: int) -> Iterator[ScanResult]:
        """Yields the steps for one span, a segment at a time. Rows before `place` are left out."""
        first = span.first
        upcoming: dict[locator_index.LocatorKey, int] = {}
        unlocated = self._ledgers_without_locators(span)
        while first <= span.last and (found := self._next_segment(first, span.last)):
            occupied, density = found
            segment = occupied.first - occupied.first % self.segment_ledgers
            part = Span(max(occupied.first, first), min(occupied.last, span.last))
            ledgers = (
                range(part.first, part.last + 1)
                if unlocated.span_of(segment)
                else self._candidate_ledgers(part, segment)
            )
            # The first step is sized to hold about `count` rows. Later ones grow, since rows may match seldom.
            size = int(count / density) + 1 if density else _LEDGERS_PER_STEP
            while ledgers:
                yield from self._read(ledgers[:size], place, count)
                ledgers = ledgers[size:]
                size = min(4 * size, int(_ROWS_PER_STEP / density) + 1) if density else size
            first = segment + self.segment_ledgers
            if first + self.segment_ledgers <= span.last:
                rest = Span(first, span.last)
                first = min(
                    [self._next_possible_segment(rest, upcoming), *(part.first for part in unlocated & Ranges([rest]))]
                )
            yield ScanResult([], min(first - 1, span.last))

    def _ledgers_without_locators(self, span: Span) -> Ranges:
        """Returns the ledgers that must all be read, since they lack locators for the terms.

        It is empty if the span is too short for locators to be used.
        """
        terms = [term for selection in self.selections for term in selection.terms]
        uses_locators = terms and span.size >= min(_LEDGERS_WORTH_LOCATING, self.segment_ledgers)
        return (
            locator_index.ledgers_without_locators(self.connection, self.spec, terms, self.segment_ledgers)
            if uses_locators
            else Ranges()
        )

    def _next_possible_segment(self, rest: Span, upcoming: dict[locator_index.LocatorKey, int]) -> int:
        """Returns the start of the first segment of `rest` that, by the locators, can hold a match.

        The result is beyond `rest` if none can. `upcoming` caches each key's next segment between calls.
        """

        def next_of(key: locator_index.LocatorKey) -> int:
            if upcoming.get(key, -1) < rest.first:
                found = locator_index.oldest_segment(self.connection, key, rest, self.segment_ledgers)
                upcoming[key] = found or rest.last + 1
            return upcoming[key]

        def earliest(selection: Selection) -> int:
            terms = [term for term in selection.terms if len(term) <= _MAX_KEYS_TO_SKIP]
            return max((min(map(next_of, term)) for term in terms), default=rest.first)

        return min(map(earliest, self.selections))

    def _next_segment(self, first: int, last: int) -> tuple[Span, float] | None:
        """Finds the first segment from `first` to `last` in which the contracts have rows, or returns None.

        It returns the span of those rows, and their mean number in a ledger. The mean is 0 if every contract is
        selected.
        """
        bounds = [self.spec.name, first - first % self.segment_ledgers, last]
        within = "from lumen.summaries where table_name = %s and segment between %s and %s"
        if not (contracts := self._contracts):
            row = self.connection.execute(f"select segment {within} order by 1 limit 1", bounds).fetchone()
            return (Span(row[0], row[0] + self.segment_ledgers - 1), 0) if row else None
        row = self.connection.execute(
            f"""select min(first_ledger), max(last_ledger), sum(row_count)::int8 from unnest(%s::text[]) as contract,
                lateral (select * {within} and contract_id = contract order by segment limit 1) as next
                group by segment order by segment limit 1""",
            [contracts, *bounds],
        ).fetchone()
        return (Span(*row[:2]), row[2] / Span(*row[:2]).size) if row else None

    def _candidate_ledgers(self, span: Span, segment: int) -> Sequence[int]:
        """Returns the ledgers of `span`, which lies in `segment`, that the locators do not rule out."""
        terms = [[term for term in selection.terms if len(term) <= _MAX_KEYS] for selection in self.selections]
        if span.size < _LEDGERS_WORTH_LOCATING or not all(terms):
            return range(span.first, span.last + 1)

        def located(term: locator_index.Term) -> set[int]:
            by_lookup = ([key for key in term if key.lookup == lookup] for lookup in {key.lookup for key in term})
            by_key = (locator_index.ledgers_in_segment(self.connection, keys, segment) for keys in by_lookup)
            return set().union(*(ledgers for of_lookup in by_key for ledgers in of_lookup.values()))

        found = set().union(*(set.intersection(*map(located, required)) for required in terms))
        return sorted(ledger for ledger in found if span.first <= ledger <= span.last)

    def _read(self, ledgers: Sequence[int], place: tuple[int, int], count: int) -> Iterator[ScanResult]:
        """Yields the rows of these sorted ledgers, `count` at a time, starting at the ledger and position `place`."""
        name, contracts = self.spec.name, self._contracts
        conditions, parameters = ["ledger between %s and %s"], list[Any]((ledgers[0], ledgers[-1]))
        if len(ledgers) <= ledgers[-1] - ledgers[0]:
            conditions.append("ledger = any(%s::int4[])")
            parameters.append(ledgers)
        if contracts:
            conditions.append("contract_id = any(%s::text[])")
            parameters.append(contracts)
        if all(selection.conditions for selection in self.selections):
            either = any_of(all_of(selection.conditions) for selection in self.selections)
            conditions.append(f"({either.sql})")
            parameters += either.parameters
        # Adding 0 keeps the planner from walking every contract's rows for the sake of their order.
        order = "ledger + 0" if contracts else "ledger"
        query = f"""select ledger, position, {self.columns} from lumen_rows."{name}" as "{name}"
                    where {" and ".join(conditions)} and ledger >= %s and (ledger > %s or position >= %s)
                    order by {order}, position{"".join(f', "{name}"."{column}"' for column in self.spec.key)}
                    offset %s limit %s"""
        passed = 0  # This counts the rows at `place` that have been yielded already.
        while True:
            found = RowBuffer()
            found.fetch(self.connection, query, [*parameters, place[0], *place, passed, count])
            if len(rows := found.rows) < count and not found.is_full:
                yield ScanResult(rows, ledgers[-1], found.size)
                return
            yield ScanResult(rows, rows[-1][0] - 1, found.size)
            last = rows[-1][0], rows[-1][1]
            of_last = len(rows) - bisect_left(rows, last, key=itemgetter(0, 1))
            place, passed = last, of_last + passed * (last == place)


def oldest_first(
    scan: Scan, *, limit: int, offset: int = 0, after: RowPosition | None = None, may_stop_early: bool = True
) -> RowPage:
    """Returns a page of the rows of a scan's only selection, oldest first, that follow the cursor `after`.

    It skips `offset` rows and gives up to `limit`. If `may_stop_early`, a page that is too large or takes too long ends
    early, with a place to resume at. `Pager.page` does the same in the other direction.
    """
    (selection,) = scan.selections
    served = checked_served(scan.connection, scan.spec, after)
    first, position = selection.span.first, 0
    if after:
        following = (after.ledger, after.position + 1) if after.position < LAST_POSITION else (after.ledger + 1, 0)
        first, position = max((first, position), after[:2] if served else following)
    span, started = Span(first, selection.span.last), time.monotonic()
    wanted = served + offset + limit + 1  # The extra row shows whether another page follows.
    page = RowBuffer(skipped=offset, served=served, can_stop=may_stop_early)
    rows = page.rows
    for step in scan.steps(span, position, _ROWS_PER_FILTER_STEP if selection.row_filter else wanted):
        page.add(selection.row_filter(step.rows) if selection.row_filter else step.rows)
        if len(rows) >= wanted or page.is_full:
            break
        finished = [row for row in rows if row[0] <= step.through]
        can_stop = may_stop_early and len(finished) >= offset and span.first <= step.through
        if step.through < span.last and should_stop(started, can_stop=can_stop):
            return cut_page(finished, after, served, offset, limit, RowPosition(step.through, LAST_POSITION))
    return cut_page(rows, after, served, offset, page.page_length(limit), None)
