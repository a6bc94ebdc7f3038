"""Reads a page of an append table, newest first, touching only the segments that can hold it.

A *segment* is a PostgreSQL partition of the table. The pager finds the segments worth reading from *summaries*, which
record where each contract has rows, and from *locators*, which map a value to the ledgers that hold it.
"""

import time
from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from psycopg.errors import UndefinedTable

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.errors import LumenError
from lumen_etl.store.locators import locator_index
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.read.fetching import RowBuffer
from lumen_etl.store.read.prepared import fetch_prepared
from lumen_etl.store.read.selection import Row, Selection, all_of
from lumen_etl.store.schema import segments
from lumen_etl.store.schema.tables import EVENTS, TableSpec

SCAN_SECS = 0.8  # The step that is under way by then still finishes, so a page takes about a second.
_LONGEST_SECS = 10  # This is the limit for a page that has no cursor to say where it stopped.
_LEDGERS_PER_SCAN = 200
_MAX_UNCHECKED_SERVED = 1_000
_ROWS_PER_FILTER_STEP = 250
# So few rows cannot fill memory, and are quicker to fetch whole. An event is far smaller than a storage entry can be.
_ROWS_AT_ONCE, _EVENTS_AT_ONCE = 64, 256
_LOCATED_LEDGERS_PER_READ = 64
_REVISION = "select revision from lumen.progress"
_MAX_KEYS = 500  # A term with more locator keys is not used, because each key takes a query.


class SearchTimeoutError(LumenError):
    """A search could neither finish nor stop with a cursor."""


class RowPosition(NamedTuple):
    """A cursor's place in an append table: the event or storage change at which the last page ended."""

    ledger: int
    position: int
    served: int = 0
    """How many of the event's rows earlier pages gave, if one ended among them. 0 means that they gave all."""


def should_stop(started: float, *, can_stop: bool) -> bool:
    """Returns whether a search that began at `started` has used up its time, and should end with a cursor.

    A search that cannot stop with a cursor is given longer, and then this raises SearchTimeoutError.
    """
    taken = time.monotonic() - started
    if not can_stop and taken > _LONGEST_SECS:
        raise SearchTimeoutError(f"the search took over {_LONGEST_SECS} s; narrow its ledgers, or page with `after`")
    return can_stop and taken > SCAN_SECS


def is_storable(text: str) -> bool:
    """Returns whether PostgreSQL accepts the text, which it does unless the text has a NUL or a lone surrogate."""
    return "\0" not in text and (text.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in text))


@dataclass(frozen=True)
class RowPage:
    rows: list[Row]
    resume_at: RowPosition | None
    """Where the next page starts, or None if there are no more rows."""


def cut_page(
    rows: list[Row], place: RowPosition | None, served: int, offset: int, limit: int, stopped: RowPosition | None
) -> RowPage:
    """Returns the page within `rows`, and the place where the next page starts.

    `rows` were read from the cursor `place` on, so they begin with up to `served` rows of its event that earlier pages
    gave. Those and `offset` more are left out. `stopped` is where the search ran out of time, if it did.
    """
    start = offset + sum(row[:2] == place[:2] for row in rows[:served]) if place else offset
    end = start + limit
    if len(rows) <= end:
        return RowPage(rows[start:], stopped)
    last = rows[end - 1][:2]
    served_of_last = sum(row[:2] == last for row in rows[:end]) if rows[end][:2] == last else 0
    return RowPage(rows[start:end], RowPosition(last[0], last[1], served_of_last))


def checked_served(connection: Connection, spec: TableSpec, place: RowPosition | None) -> int:
    """Returns a cursor's count of served rows, or 0 without a cursor.

    A large count is capped at the number of rows that the event has, so that a made-up cursor cannot force a huge read.
    """
    if place is None or place.served <= _MAX_UNCHECKED_SERVED:
        return place.served if place else 0
    query = f'select count(*) from lumen_rows."{spec.name}" where ledger = %s and position = %s'
    return min(place.served, int(scalar(connection, query, place[:2])))


@dataclass
class Pager:
    """Reads pages of append tables, newest first, over one connection."""

    connection: Connection
    segment_ledgers: int
    cache: MutableMapping[Any, Any] = field(default_factory=dict)
    """Query results about each table's segments. The caller must discard it after any write to the database."""
    assumed_revision: int | None = None
    """The database revision for which `cache` is valid, if the caller has not checked that it is still current.

    A read then finds nothing unless the database is at this revision, which saves a query to ask for it first. This
    becomes None once the revision is confirmed. If it is still set after a page, that page may be wrong.
    """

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
        """Returns up to `limit` matching rows that come before the cursor `before`, after skipping `offset` of them.

        Each row is its ledger, its position and the SQL expressions in `columns`. If `may_stop_early`, a page that is
        too large, or still short after SCAN_SECS because rows match seldom, ends early with a place to resume at.
        """
        span, served = selection.span, checked_served(self.connection, selection.spec, before)
        if before:
            is_ledger_finished = not before.position and not served
            span = Span(span.first, min(span.last, before.ledger - 1 if is_ledger_finished else before.ledger))
        wanted = served + offset + limit + 1  # The extra row shows whether another page follows.
        started = time.monotonic()
        page = RowBuffer(skipped=offset, served=served, can_stop=may_stop_early)
        rows, stopped_at = page.rows, None
        for window in self._windows(selection, span):
            # A window can take several reads. `reached` is where the next one starts, and None once none is left.
            reached: RowPosition | None = before
            while True:
                if selection.row_filter:
                    count, buffer = _ROWS_PER_FILTER_STEP, RowBuffer()
                else:
                    count, buffer = wanted - len(rows), page
                length_before = len(buffer.rows)
                self._read(buffer, selection, columns, window, reached, count)
                fetched = len(buffer.rows) - length_before
                if self.assumed_revision is not None:
                    if not fetched and scalar(self.connection, _REVISION) != self.assumed_revision:
                        return RowPage([], None)
                    self.assumed_revision = None
                if selection.row_filter:
                    page.add(selection.row_filter(buffer.rows))
                reached = RowPosition(*buffer.rows[-1][:2]) if fetched == count or buffer.is_full else None
                is_done = len(rows) >= wanted or page.is_full
                if not is_done and should_stop(started, can_stop=may_stop_early and len(rows) >= offset):
                    stopped_at = reached or (RowPosition(window.lowest, 0) if window.lowest > span.first else None)
                if stopped_at or not reached or is_done:
                    break
            if stopped_at or is_done:
                break
        return cut_page(rows, before, served, offset, page.page_length(limit), stopped_at)

    def _read(
        self,
        into: RowBuffer,
        selection: Selection,
        columns: str,
        window: "_Window",
        before: RowPosition | None,
        count: int,
    ) -> None:
        """Adds to `into` the newest `count` rows of the window that meet the selection's SQL and precede `before`."""
        if not window.condition:
            return
        conditions, parameters = [window.condition], [*window.parameters]
        if window.order and not window.table:
            # PostgreSQL skips segments only for plain bounds on the ledger, which this window's condition lacks.
            conditions.append("ledger between %s and %s")
            parameters += window.parameters[1::2]
        if selection.conditions:
            selected = all_of(selection.conditions)
            conditions.append(selected.sql)
            parameters += selected.parameters
        if before:
            conditions.append(f"ledger <= %s and (ledger < %s or position {'<=' if before.served else '<'} %s)")
            parameters += before.ledger, before.ledger, before.position
        if self.assumed_revision is not None:
            conditions.append(f"({_REVISION}) = %s::int8")
            parameters.append(self.assumed_revision)
        name = selection.spec.name
        order = f"{window.order}ledger desc, position desc" + "".join(
            f', "{name}"."{c}" desc' for c in selection.spec.key
        )
        query = f"""select ledger, position, {columns} from lumen_rows."{window.table or name}" as "{name}"
                    where {" and ".join(conditions)} order by {order} limit {count:d}"""
        try:
            # Only a query of one segment is prepared, since a kept plan for the whole table locks every segment.
            if window.table and count <= (_EVENTS_AT_ONCE if name == EVENTS.name else _ROWS_AT_ONCE):
                into.add(fetch_prepared(self.connection, query, parameters))
            else:
                into.fetch(self.connection, query, parameters)
        except UndefinedTable:
            if window.table is None:
                raise
            # A writer has replaced the segment, so read it through the whole table.
            self._read(into, selection, columns, window._replace(table=None), before, count)

    def _windows(self, selection: Selection, span: Span) -> Iterator["_Window"]:
        """Yields the windows of `span` that can hold a match, newest first, using locators where they apply."""
        required = [term for term in selection.terms if len(term) <= _MAX_KEYS]
        alternatives = [[*terms, *required] for terms in selection.alternatives]
        for whole in reversed(selection.parts_of(span)):
            if not all(alternatives):
                yield from self._scanned_windows(selection, whole)
                continue
            unlocated = self._ledgers_without_locators(
                selection.spec, [term for terms in alternatives for term in terms]
            )
            for part in sorted([*unlocated & Ranges([whole]), *Ranges([whole]) - unlocated], reverse=True):
                if unlocated.span_of(part.first):
                    yield from self._scanned_windows(selection, part)
                else:
                    yield from self._located_windows(selection, alternatives, part)

    def _ledgers_without_locators(self, spec: TableSpec, terms: Sequence[locator_index.Term]) -> Ranges:
        """Returns the ledgers that must be scanned, because they have no locators for the terms."""
        lookups = frozenset(key.lookup for term in terms for key in term)
        if (key := (spec.name, lookups)) not in self.cache:
            self.cache[key] = locator_index.ledgers_without_locators(self.connection, spec, terms, self.segment_ledgers)
        return self.cache[key]  # type: ignore[no-any-return]

    def _located_windows(
        self, selection: Selection, alternatives: Sequence[Sequence[locator_index.Term]], span: Span
    ) -> Iterator["_Window"]:
        """Yields windows of the ledgers in which, by the locators, all the terms of an alternative may hold."""
        prefix, values = _contract_condition(selection)
        for segment, located in locator_index.locate_any(self.connection, alternatives, span, self.segment_ledgers):
            if not located:
                yield _Window("", [], segment)
            for start in range(0, len(located), _LOCATED_LEDGERS_PER_READ):
                ledgers = located[start : start + _LOCATED_LEDGERS_PER_READ]
                yield _Window(prefix + "ledger = any(%s::int4[])", [*values, ledgers], ledgers[-1])

    def _scanned_windows(self, selection: Selection, span: Span) -> Iterator["_Window"]:
        """Yields windows of all the ledgers in which the selection's contracts have rows, newest first.

        With a filter the windows are short, so that the time limit is checked often although few rows match.
        """
        contract, several = selection.contract, selection.several_contracts
        is_filtered = bool(selection.conditions or several)
        for occupied in self.spans_with_rows(selection.spec.name, contract or several or None, span):
            for first, last in reversed(list(occupied.split(_LEDGERS_PER_SCAN))) if is_filtered else [occupied]:
                if contract is None:
                    prefix, values = _contract_condition(selection)
                    yield _Window(prefix + "ledger between %s and %s", [*values, first, last], first)
                else:
                    # This is written so that only the contract's index gives the order, whatever the statistics.
                    condition = "(contract_id, ledger) between (%s, %s) and (%s, %s)"
                    table = None if selection.conditions else self._segment_table(selection.spec.name, first)
                    yield _Window(condition, [contract, first, contract, last], first, "contract_id desc, ", table)

    def _segment_table(self, table: str, ledger: int) -> str | None:
        """Returns the name of the table's segment that contains the ledger, or None if there is none."""
        segment = ledger - ledger % self.segment_ledgers
        if (key := (table, segment)) not in self.cache:
            self.cache[key] = next(iter(segments.attached(self.connection, table, segment)), None)
        return self.cache[key]  # type: ignore[no-any-return]

    def spans_with_rows(self, table: str, contract: str | frozenset[str] | None, span: Span) -> Iterator[Span]:
        """Yields, newest first, the part of each segment within `span` where there can be rows.

        `contract` is one contract, a set of which any will do, or None for any contract at all.
        """
        size = self.segment_ledgers
        highest = span.last - span.last % size
        while highest + size > span.first and (found := self._segments_from(table, contract, highest)):
            for _, first, last in found:
                if (occupied := Span(max(first, span.first), min(last, span.last))).size > 0:
                    yield occupied
            highest = found[-1][0] - size

    def _segments_from(self, table: str, contract: str | frozenset[str] | None, highest: int) -> list[Row]:
        """Returns the next few segments with rows of `contract`, from the segment `highest` downwards.

        Each is the segment's start, and the first and last ledger in which there can be such rows.
        """
        if (found := self.cache.get(key := (table, contract, highest))) is None:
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
            found = self.cache[key] = self.connection.execute(query, parameters).fetchall()
        return found


def _contract_condition(selection: Selection) -> tuple[str, list[Any]]:
    """Returns SQL that keeps the selection's contracts and ends with `and`, and its parameters.

    The SQL is empty if every contract is selected.
    """
    if selection.several_contracts:
        return "contract_id = any(%s::text[]) and ", [list(selection.several_contracts)]
    return ("contract_id = %s and ", [selection.contract]) if selection.contract else ("", [])


class _Window(NamedTuple):
    """Some ledgers of one segment, which one query can read."""

    condition: str
    """The SQL condition for these rows. It is empty if there are none, which still lets a long search stop here."""
    parameters: Sequence[Any]
    lowest: int
    """The window's first ledger. Once the window is read, the search has covered everything from there up."""
    order: str = ""
    """What to put at the start of ORDER BY, so that it matches an index."""
    table: str | None = None
    """The segment's name, if it is to be queried directly because one plan suits every contract and ledger."""
