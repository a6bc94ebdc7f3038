"""Reads a page of a table, newest first, touching only the segments that can hold it."""

import time
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from psycopg.errors import UndefinedTable

from lumen_etl.errors import LumenError
from lumen_etl.ranges import Ranges, Span
from lumen_etl.store import locators, segments
from lumen_etl.store.coverage import ALL_LEDGERS
from lumen_etl.store.database import Connection, scalar
from lumen_etl.store.tables import TableSpec

Row = tuple[Any, ...]  # It starts with its ledger and position.

SCAN_SECS = 0.8  # With the step that is under way by then, about a second.
_LONGEST_SECS = 10  # For a page that has no way to say where it stopped.
_LEDGERS_PER_SCAN = 200
_SERVED_ON_TRUST = 1_000
_ROWS_PER_SIFT = 250


class TooSlowError(LumenError):
    """A search could neither finish nor stop with a cursor."""


class Place(NamedTuple):
    ledger: int
    position: int
    served: int = 0
    """How many of this event's rows have been given, if a page ended among them."""


@dataclass
class Selection:
    """`conditions` and `sift` decide which rows match. `terms` only narrow the search, and must follow from them."""

    spec: TableSpec
    contract: str | None = None
    span: Span = ALL_LEDGERS
    conditions: list[str] = field(default_factory=list)
    parameters: list[Any] = field(default_factory=list)
    terms: list[locators.Term] = field(default_factory=list)
    alternatives: Sequence[Sequence[locators.Term]] = ((),)
    sift: Callable[[list[Row]], list[Row]] | None = None
    """For what SQL cannot test, in a table with one row for each event."""

    def require(self, condition: str, *parameters: Any, term: locators.Term = ()) -> None:
        self.conditions.append(condition)
        self.parameters += parameters
        if term:
            self.terms.append(term)

    def require_equal(self, columns: Sequence[str], value: Any) -> None:
        """Any one of the columns holds the value."""
        if isinstance(value, str) and not is_storable(value):
            return self.match_nothing()
        is_located = not self.spec.latest_of and set(columns) <= set(self.spec.located_columns)
        term = [locators.column_key(self.spec.name, name, value, self.contract) for name in columns if is_located]
        # The contract's rows in the located ledgers are few. The value's own index holds its rows of every ledger.
        unindexed = " || ''" if is_located and self.contract else ""
        either = " or ".join(f'"{name}"{unindexed} = %s' for name in columns)
        return self.require(f"({either})", *[value] * len(columns), term=term)

    def require_any(self, alternatives: Sequence[Sequence[locators.Term]]) -> None:
        """Narrows the search to where all the terms of one alternative hold."""
        if all(alternatives):
            self.alternatives = alternatives

    def match_nothing(self) -> None:
        self.span = Span(1, 0)

    def narrow(self, first: int | None, last: int | None) -> None:
        self.span = Span(
            max(self.span.first, first or 0), self.span.last if last is None else min(self.span.last, last)
        )


def is_storable(text: str) -> bool:
    return "\0" not in text and (text.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in text))


@dataclass(frozen=True)
class Page:
    rows: list[Row]
    resume_at: Place | None


@dataclass
class Pager:
    connection: Connection
    segment_ledgers: int
    memory: MutableMapping[Any, Any] = field(default_factory=dict)
    """Where each table has rows. It holds until the next write."""
    assumed_revision: int | None = None
    """If set, a read finds nothing unless the database is at this revision, which saves asking it first."""
    is_assumption_proved: bool = False

    def page(
        self,
        selection: Selection,
        columns: str,
        *,
        limit: int,
        offset: int = 0,
        before: Place | None = None,
        may_stop_early: bool = True,
    ) -> Page:
        """A filter that matches seldom can end the page early, after SCAN_SECS, with a place to resume at."""
        span, served = selection.span, before.served if before else 0
        if before:
            span = Span(span.first, min(span.last, before.ledger - (not before.position and not served)))
            served = served if served <= _SERVED_ON_TRUST else min(served, self._rows_at(selection.spec, before))
        wanted, started = served + offset + limit + 1, time.monotonic()
        rows: list[Row] = []
        stopped = None
        for window in self._windows(selection, span):
            reached: Place | None = before
            while True:
                count = _ROWS_PER_SIFT if selection.sift else wanted - len(rows)
                found = self._read(selection, columns, window, reached, count)
                self.is_assumption_proved = bool(found)
                rows += selection.sift(found) if selection.sift else found
                reached = Place(*found[-1][:2]) if len(found) == count else None
                if len(rows) < wanted and (taken := time.monotonic() - started) > SCAN_SECS:
                    if may_stop_early and len(rows) >= offset:
                        stopped = reached or (Place(window.lowest, 0) if window.lowest > span.first else None)
                    elif taken > _LONGEST_SECS:
                        raise TooSlowError(
                            f"the search took over {_LONGEST_SECS} s; narrow its ledgers, or page with `after`"
                        )
                if stopped or not reached or len(rows) >= wanted:
                    break
            if stopped or len(rows) >= wanted:
                break
        start = offset + sum(row[:2] == before[:2] for row in rows[:served]) if before else offset
        end = start + limit
        if len(rows) <= end:
            return Page(rows[start:], stopped)
        last = rows[end - 1][:2]
        among = sum(row[:2] == last for row in rows[:end]) if rows[end][:2] == last else 0
        return Page(rows[start:end], Place(last[0], last[1], among))

    def _rows_at(self, spec: TableSpec, place: Place) -> int:
        query = f'select count(*) from lumen_rows."{spec.name}" where ledger = %s and position = %s'
        return int(scalar(self.connection, query, place[:2]))

    def _read(
        self, selection: Selection, columns: str, window: "_Window", before: Place | None, count: int
    ) -> list[Row]:
        if not window.condition:
            return []
        conditions, parameters = [window.condition, *selection.conditions], [*window.parameters, *selection.parameters]
        if window.order and not window.table:  # Partitions are pruned only by plain bounds.
            conditions.append("ledger between %s and %s")
            parameters += window.parameters[1::2]
        if before:
            conditions.append(f"ledger <= %s and (ledger < %s or position {'<=' if before.served else '<'} %s)")
            parameters += before.ledger, before.ledger, before.position
        if self.assumed_revision is not None:
            conditions.append("(select revision from lumen.progress) = %s::int8")
            parameters.append(self.assumed_revision)
        name = selection.spec.name
        order = f"{window.order}ledger desc, position desc" + "".join(
            f', "{name}"."{c}" desc' for c in selection.spec.key
        )
        query = f"""select ledger, position, {columns} from lumen_rows."{window.table or name}" as "{name}"
                    where {" and ".join(conditions)} order by {order} limit {count:d}"""
        try:
            # A prepared statement keeps its plan. One for the whole table would lock every segment each time.
            return self.connection.execute(query, parameters, binary=True, prepare=bool(window.table)).fetchall()
        except UndefinedTable:
            if window.table is None:
                raise
            return self._read(selection, columns, window._replace(table=None), before, count)  # It has been replaced.

    def _windows(self, selection: Selection, span: Span) -> Iterator["_Window"]:
        if span.size < 1:
            return
        if selection.spec.latest_of:
            own, values = _of_contract(selection.contract)
            yield _Window(own + "ledger between %s and %s", [*values, *span], span.first)
        elif selection.terms or all(selection.alternatives):
            searches = [[*terms, *selection.terms] for terms in selection.alternatives]
            unlocated = self._unlocated(selection.spec, [term for terms in searches for term in terms]) & Ranges([span])
            for part in sorted([*unlocated, *Ranges([span]) - unlocated], reverse=True):
                if unlocated.span_of(part.first):
                    yield from self._scanned_windows(selection, part)
                else:
                    yield from self._located_windows(selection.contract, searches, part)
        else:
            yield from self._scanned_windows(selection, span)

    def _unlocated(self, spec: TableSpec, terms: Sequence[locators.Term]) -> Ranges:
        lookups = frozenset(key.lookup for term in terms for key in term)
        if (key := (spec.name, lookups)) not in self.memory:
            self.memory[key] = locators.unlocated(self.connection, spec, terms, self.segment_ledgers)
        return self.memory[key]  # type: ignore[no-any-return]

    def _located_windows(
        self, contract: str | None, searches: Sequence[Sequence[locators.Term]], span: Span
    ) -> Iterator["_Window"]:
        own, values = _of_contract(contract)
        for segment, located in locators.locate_any(self.connection, searches, span, self.segment_ledgers):
            if not located:
                yield _Window("", [], segment)
            for start in range(0, len(located), 64):
                ledgers = located[start : start + 64]
                yield _Window(own + "ledger = any(%s::int4[])", [*values, ledgers], ledgers[-1])

    def _scanned_windows(self, selection: Selection, span: Span) -> Iterator["_Window"]:
        contract = selection.contract
        for held in self.occupied(selection.spec.name, contract, span):
            for first, last in reversed(list(held.split(_LEDGERS_PER_SCAN))) if selection.conditions else [held]:
                if contract is None:
                    yield _Window("ledger between %s and %s", [first, last], first)
                else:
                    # Written so that only the contract's index gives the order, whatever the statistics suggest.
                    condition = "(contract_id, ledger) between (%s, %s) and (%s, %s)"
                    table = None if selection.conditions else self._segment_table(selection.spec.name, first)
                    yield _Window(condition, [contract, first, contract, last], first, "contract_id desc, ", table)

    def _segment_table(self, table: str, ledger: int) -> str | None:
        segment = ledger - ledger % self.segment_ledgers
        if (key := (table, segment)) not in self.memory:
            self.memory[key] = next(iter(segments.attached(self.connection, table, segment)), None)
        return self.memory[key]  # type: ignore[no-any-return]

    def occupied(self, table: str, contract: str | None, span: Span) -> Iterator[Span]:
        """The part of each segment where there can be rows, newest first."""
        size = self.segment_ledgers
        highest = span.last - span.last % size
        while highest + size > span.first and (found := self._segments_from(table, contract, highest)):
            for _, first, last in found:
                if (held := Span(max(first, span.first), min(last, span.last))).size > 0:
                    yield held
            highest = found[-1][0] - size

    def _segments_from(self, table: str, contract: str | None, highest: int) -> list[Row]:
        if (found := self.memory.get(key := (table, contract, highest))) is None:
            if contract is None:
                query = """select segment, segment, segment + (%s - 1)::int8 from lumen.summaries
                           where table_name = %s and segment <= %s order by segment desc limit 1"""
                parameters: list[Any] = [self.segment_ledgers, table, highest]
            else:
                query = """select segment, first_ledger, last_ledger from lumen.summaries
                           where table_name = %s and contract_id = %s and segment <= %s order by segment desc limit 8"""
                parameters = [table, contract, highest]
            found = self.memory[key] = self.connection.execute(query, parameters).fetchall()
        return found


def _of_contract(contract: str | None) -> tuple[str, list[str]]:
    """The start of a condition, and its parameters."""
    return ("contract_id = %s and ", [contract]) if contract else ("", [])


class _Window(NamedTuple):
    """Part of one segment."""

    condition: str
    """Empty where there is nothing to read, which still lets a long search stop."""
    parameters: Sequence[Any]
    lowest: int
    order: str = ""
    table: str | None = None
    """The segment's own, if one plan suits every contract and ledger."""
