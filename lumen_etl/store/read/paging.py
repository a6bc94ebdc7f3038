"""Reads a page of an append table, newest first, touching only the segments that can hold it."""

import time
from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from psycopg.errors import UndefinedTable

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.errors import LumenError
from lumen_etl.store.locators import search
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.read.fetching import RowBuffer
from lumen_etl.store.read.selection import Row, Selection, all_of
from lumen_etl.store.schema import segments
from lumen_etl.store.schema.tables import EVENTS, TableSpec

SCAN_SECS = 0.8  # With the step that is under way by then, about a second.
_LONGEST_SECS = 10  # For a page that has no way to say where it stopped.
_LEDGERS_PER_SCAN = 200
_SERVED_ON_TRUST = 1_000
_ROWS_PER_FILTER_STEP = 250
# So few rows cannot fill memory, and are quicker to fetch whole. An event is far smaller than a storage entry can be.
_ROWS_AT_ONCE, _EVENTS_AT_ONCE = 64, 256
_MAX_KEYS = 500  # Each is a query of its own.


class SearchTimeoutError(LumenError):
    """A search could neither finish nor stop with a cursor."""


class RowPosition(NamedTuple):
    ledger: int
    position: int
    served: int = 0
    """How many of this event's rows have been given, if a page ended among them."""


def should_stop(started: float, *, can_stop: bool) -> bool:
    """Whether a search has had its time. One that cannot stop with a cursor gets longer, and then fails."""
    taken = time.monotonic() - started
    if not can_stop and taken > _LONGEST_SECS:
        raise SearchTimeoutError(f"the search took over {_LONGEST_SECS} s; narrow its ledgers, or page with `after`")
    return can_stop and taken > SCAN_SECS


def is_storable(text: str) -> bool:
    return "\0" not in text and (text.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in text))


@dataclass(frozen=True)
class RowPage:
    rows: list[Row]
    resume_at: RowPosition | None


def cut_page(
    rows: list[Row], place: RowPosition | None, served: int, offset: int, limit: int, stopped: RowPosition | None
) -> RowPage:
    """`rows` were read from `place` on, and so begin with those of its event that have been served."""
    start = offset + sum(row[:2] == place[:2] for row in rows[:served]) if place else offset
    end = start + limit
    if len(rows) <= end:
        return RowPage(rows[start:], stopped)
    last = rows[end - 1][:2]
    among = sum(row[:2] == last for row in rows[:end]) if rows[end][:2] == last else 0
    return RowPage(rows[start:end], RowPosition(last[0], last[1], among))


def served_at(connection: Connection, spec: TableSpec, place: RowPosition | None) -> int:
    """A cursor's count of rows served, which must not make a page read more rows than its event has."""
    if place is None or place.served <= _SERVED_ON_TRUST:
        return place.served if place else 0
    query = f'select count(*) from lumen_rows."{spec.name}" where ledger = %s and position = %s'
    return min(place.served, int(scalar(connection, query, place[:2])))


@dataclass
class Pager:
    connection: Connection
    segment_ledgers: int
    memory: MutableMapping[Any, Any] = field(default_factory=dict)
    """Where each table has rows. It holds until the next write."""
    assumed_revision: int | None = None
    """If set, a read finds nothing unless the database is at this revision, which saves asking it first."""
    is_revision_confirmed: bool = False

    def page(
        self,
        selection: Selection,
        columns: str,
        *,
        limit: int,
        offset: int = 0,
        before: RowPosition | None = None,
        may_stop_early: bool = True,
    ) -> RowPage:
        """A filter that matches seldom can end the page early, after SCAN_SECS, with a place to resume at."""
        span, served = selection.span, served_at(self.connection, selection.spec, before)
        if before:
            span = Span(span.first, min(span.last, before.ledger - (not before.position and not served)))
        wanted, started = served + offset + limit + 1, time.monotonic()
        page, stopped = RowBuffer(skipped=offset, served=served, can_stop=may_stop_early), None
        rows = page.rows
        for window in self._windows(selection, span):
            reached: RowPosition | None = before
            while True:
                count, found = (
                    (_ROWS_PER_FILTER_STEP, RowBuffer()) if selection.row_filter else (wanted - len(rows), page)
                )
                earlier = len(found.rows)
                self._read(found, selection, columns, window, reached, count)
                self.is_revision_confirmed = len(found.rows) > earlier
                if selection.row_filter:
                    page.add(selection.row_filter(found.rows))
                reached = (
                    RowPosition(*found.rows[-1][:2]) if len(found.rows) - earlier == count or found.is_full else None
                )
                is_done = len(rows) >= wanted or page.is_full
                if not is_done and should_stop(started, can_stop=may_stop_early and len(rows) >= offset):
                    stopped = reached or (RowPosition(window.lowest, 0) if window.lowest > span.first else None)
                if stopped or not reached or is_done:
                    break
            if stopped or is_done:
                break
        return cut_page(rows, before, served, offset, page.fitting(limit), stopped)

    def _read(
        self,
        into: RowBuffer,
        selection: Selection,
        columns: str,
        window: "_Window",
        before: RowPosition | None,
        count: int,
    ) -> None:
        if not window.condition:
            return
        conditions, parameters = [window.condition], [*window.parameters]
        if window.order and not window.table:  # Partitions are pruned only by plain bounds.
            conditions.append("ledger between %s and %s")
            parameters += window.parameters[1::2]
        if selection.conditions:
            own = all_of(selection.conditions)
            conditions.append(own.sql)
            parameters += own.parameters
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
            if window.table and count <= (_EVENTS_AT_ONCE if name == EVENTS.name else _ROWS_AT_ONCE):
                into.add(self.connection.execute(query, parameters, binary=True, prepare=True).fetchall())
            else:
                into.fetch(self.connection, query, parameters)
        except UndefinedTable:
            if window.table is None:
                raise
            self._read(into, selection, columns, window._replace(table=None), before, count)  # It has been replaced.

    def _windows(self, selection: Selection, span: Span) -> Iterator["_Window"]:
        required = [term for term in selection.terms if len(term) <= _MAX_KEYS]
        searches = [[*terms, *required] for terms in selection.alternatives]
        for whole in reversed(selection.parts_of(span)):
            if not all(searches):
                yield from self._scanned_windows(selection, whole)
                continue
            unlocated = self._unlocated(selection.spec, [term for terms in searches for term in terms])
            for part in sorted([*unlocated & Ranges([whole]), *Ranges([whole]) - unlocated], reverse=True):
                if unlocated.span_of(part.first):
                    yield from self._scanned_windows(selection, part)
                else:
                    yield from self._located_windows(selection, searches, part)

    def _unlocated(self, spec: TableSpec, terms: Sequence[search.Term]) -> Ranges:
        lookups = frozenset(key.lookup for term in terms for key in term)
        if (key := (spec.name, lookups)) not in self.memory:
            self.memory[key] = search.unlocated(self.connection, spec, terms, self.segment_ledgers)
        return self.memory[key]  # type: ignore[no-any-return]

    def _located_windows(
        self, selection: Selection, searches: Sequence[Sequence[search.Term]], span: Span
    ) -> Iterator["_Window"]:
        own, values = _of_contracts(selection)
        for segment, located in search.locate_any(self.connection, searches, span, self.segment_ledgers):
            if not located:
                yield _Window("", [], segment)
            for start in range(0, len(located), 64):
                ledgers = located[start : start + 64]
                yield _Window(own + "ledger = any(%s::int4[])", [*values, ledgers], ledgers[-1])

    def _scanned_windows(self, selection: Selection, span: Span) -> Iterator["_Window"]:
        contract, several = selection.contract, selection.several_contracts
        is_filtered = bool(selection.conditions or several)
        for held in self.spans_with_rows(selection.spec.name, contract or several or None, span):
            for first, last in reversed(list(held.split(_LEDGERS_PER_SCAN))) if is_filtered else [held]:
                if contract is None:
                    own, values = _of_contracts(selection)
                    yield _Window(own + "ledger between %s and %s", [*values, first, last], first)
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

    def spans_with_rows(self, table: str, contract: str | frozenset[str] | None, span: Span) -> Iterator[Span]:
        """The part of each segment where a contract, any of several or any at all can have rows, newest first."""
        size = self.segment_ledgers
        highest = span.last - span.last % size
        while highest + size > span.first and (found := self._segments_from(table, contract, highest)):
            for _, first, last in found:
                if (held := Span(max(first, span.first), min(last, span.last))).size > 0:
                    yield held
            highest = found[-1][0] - size

    def _segments_from(self, table: str, contract: str | frozenset[str] | None, highest: int) -> list[Row]:
        if (found := self.memory.get(key := (table, contract, highest))) is None:
            if contract is None:
                query = """select segment, segment, segment + (%s - 1)::int8 from lumen.summaries
                           where table_name = %s and segment <= %s order by segment desc limit 1"""
                parameters: list[Any] = [self.segment_ledgers, table, highest]
            elif isinstance(contract, frozenset):
                query = """select segment, min(first_ledger), max(last_ledger) from unnest(%s::text[]) as contract,
                           lateral (select * from lumen.summaries where table_name = %s and contract_id = contract
                                    and segment <= %s order by segment desc limit 1) as newest
                           group by segment order by segment desc limit 1"""
                parameters = [list(contract), table, highest]
            else:
                query = """select segment, first_ledger, last_ledger from lumen.summaries
                           where table_name = %s and contract_id = %s and segment <= %s order by segment desc limit 8"""
                parameters = [table, contract, highest]
            found = self.memory[key] = self.connection.execute(query, parameters).fetchall()
        return found


def _of_contracts(selection: Selection) -> tuple[str, list[Any]]:
    """The start of a condition, and its parameters."""
    if selection.several_contracts:
        return "contract_id = any(%s::text[]) and ", [list(selection.several_contracts)]
    return ("contract_id = %s and ", [selection.contract]) if selection.contract else ("", [])


class _Window(NamedTuple):
    """Part of one segment."""

    condition: str
    """Empty where there is nothing to read, which still lets a long search stop."""
    parameters: Sequence[Any]
    lowest: int
    order: str = ""
    table: str | None = None
    """The segment's own, if one plan suits every contract and ledger."""
