"""Reads a table in chain order, in steps of bounded cost, touching only the ledgers that can hold a match."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lumen_etl.chain.positions import LAST_POSITION
from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.store.locators import search as locators
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.read.fetching import RowBuffer
from lumen_etl.store.read.paging import RowPage, RowPosition, cut_page, served_at, should_stop
from lumen_etl.store.read.selection import Row, Selection, all_of, any_of
from lumen_etl.store.schema.tables import TableSpec

_LEDGERS_PER_STEP = 200
_ROWS_PER_STEP = 100_000
_ROWS_PER_FILTER_STEP = 250
_LEDGERS_WORTH_LOCATING = 20
_MAX_KEYS, _MAX_KEYS_TO_SKIP = 5_000, 100


class ScanResult(NamedTuple):
    rows: list[Row]
    through: int
    """No row of this ledger or an earlier one is still to come."""
    size: int = 0
    """The bytes in the rows."""


@dataclass(frozen=True)
class Scan:
    """Of the rows that any of the searches finds, before their `row_filter`. With several, it finds some others too."""

    connection: Connection
    segment_ledgers: int
    spec: TableSpec
    columns: str
    searches: Sequence[Selection]

    @property
    def _contracts(self) -> list[str]:
        each = [search.contracts for search in self.searches]
        return sorted(frozenset().union(*each)) if all(each) else []

    def steps(self, span: Span, position: int, count: int) -> Iterator[ScanResult]:
        """From that position in the span's first ledger, with at most `count` rows each."""
        for part in Ranges(part for search in self.searches for part in search.parts_of(span)):
            yield from self._steps_within(part, (span.first, position), count)
        yield ScanResult([], span.last)

    def _steps_within(self, span: Span, place: tuple[int, int], count: int) -> Iterator[ScanResult]:
        first = span.first
        upcoming: dict[locators.LocatorKey, int] = {}
        unlocated = self._unlocated(span)
        while first <= span.last and (found := self._next_segment(first, span.last)):
            held, density = found
            segment = held.first - held.first % self.segment_ledgers
            part = Span(max(held.first, first), min(held.last, span.last))
            ledgers = (
                range(part.first, part.last + 1) if unlocated.span_of(segment) else self._candidates(part, segment)
            )
            size = int(count / density) + 1 if density else _LEDGERS_PER_STEP
            while ledgers:
                yield from self._read(ledgers[:size], place, count)
                ledgers = ledgers[size:]
                size = min(4 * size, int(_ROWS_PER_STEP / density) + 1) if density else size
            first = segment + self.segment_ledgers
            if first + self.segment_ledgers <= span.last:
                rest = Span(first, span.last)
                first = min([self._skip_to(rest, upcoming), *(part.first for part in unlocated & Ranges([rest]))])
            yield ScanResult([], min(first - 1, span.last))

    def _unlocated(self, span: Span) -> Ranges:
        terms = [term for search in self.searches for term in search.terms]
        uses_locators = terms and span.size >= min(_LEDGERS_WORTH_LOCATING, self.segment_ledgers)
        return (
            locators.unlocated(self.connection, self.spec, terms, self.segment_ledgers) if uses_locators else Ranges()
        )

    def _skip_to(self, rest: Span, upcoming: dict[locators.LocatorKey, int]) -> int:
        """The start of the next segment that can hold a match. `upcoming` remembers each key's next one."""

        def next_of(key: locators.LocatorKey) -> int:
            if upcoming.get(key, -1) < rest.first:
                upcoming[key] = locators.oldest_segment(self.connection, key, *rest) or rest.last + 1
            return upcoming[key]

        def earliest(search: Selection) -> int:
            terms = [term for term in search.terms if len(term) <= _MAX_KEYS_TO_SKIP]
            return max((min(map(next_of, term)) for term in terms), default=rest.first)

        return min(map(earliest, self.searches))

    def _next_segment(self, first: int, last: int) -> tuple[Span, float] | None:
        """Where it has rows, and how many the contracts have in a ledger, if any are named."""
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

    def _candidates(self, span: Span, segment: int) -> Sequence[int]:
        terms = [[term for term in search.terms if len(term) <= _MAX_KEYS] for search in self.searches]
        if span.size < _LEDGERS_WORTH_LOCATING or not all(terms):
            return range(span.first, span.last + 1)

        def located(term: locators.Term) -> set[int]:
            by_lookup = ([key for key in term if key.lookup == lookup] for lookup in {key.lookup for key in term})
            by_key = (locators.ledgers_in_segment(self.connection, keys, segment) for keys in by_lookup)
            return set().union(*(ledgers for own in by_key for ledgers in own.values()))

        found = set().union(*(set.intersection(*map(located, own)) for own in terms))
        return sorted(ledger for ledger in found if span.first <= ledger <= span.last)

    def _read(self, ledgers: Sequence[int], place: tuple[int, int], count: int) -> Iterator[ScanResult]:
        name, contracts = self.spec.name, self._contracts
        conditions, parameters = ["ledger between %s and %s"], list[Any]((ledgers[0], ledgers[-1]))
        if len(ledgers) <= ledgers[-1] - ledgers[0]:
            conditions.append("ledger = any(%s::int4[])")
            parameters.append(ledgers)
        if contracts:
            conditions.append("contract_id = any(%s::text[])")
            parameters.append(contracts)
        if all(search.conditions for search in self.searches):
            either = any_of(all_of(search.conditions) for search in self.searches)
            conditions.append(f"({either.sql})")
            parameters += either.parameters
        # The sum keeps the planner from walking every contract's rows for the sake of their order.
        order = "ledger + 0" if contracts else "ledger"
        query = f"""select ledger, position, {self.columns} from lumen_rows."{name}" as "{name}"
                    where {" and ".join(conditions)} and ledger >= %s and (ledger > %s or position >= %s)
                    order by {order}, position{"".join(f', "{name}"."{column}"' for column in self.spec.key)}
                    offset %s limit %s"""
        passed = 0
        while True:
            found = RowBuffer()
            found.fetch(self.connection, query, [*parameters, place[0], *place, passed, count])
            if len(rows := found.rows) < count and not found.is_full:
                yield ScanResult(rows, ledgers[-1], found.size)
                return
            yield ScanResult(rows, rows[-1][0] - 1, found.size)
            last = rows[-1][0], rows[-1][1]
            place, passed = last, sum(row[:2] == last for row in rows) + passed * (last == place)


def oldest_first(
    scan: Scan, *, limit: int, offset: int = 0, after: RowPosition | None = None, may_stop_early: bool = True
) -> RowPage:
    """A page of a scan's one search. It is `Pager.page` in the other direction."""
    (selection,) = scan.searches
    served, (first, position) = served_at(scan.connection, scan.spec, after), (selection.span.first, 0)
    if after:
        following = (after.ledger, after.position + 1) if after.position < LAST_POSITION else (after.ledger + 1, 0)
        first, position = max((first, position), after[:2] if served else following)
    span, wanted, started = Span(first, selection.span.last), served + offset + limit + 1, time.monotonic()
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
    return cut_page(rows, after, served, offset, page.fitting(limit), None)
