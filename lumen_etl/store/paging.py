"""Reads a page of a table with one row for each event, newest first, touching only the segments that can hold it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from lumen_etl.ranges import Span
from lumen_etl.store import locators
from lumen_etl.store.coverage import ALL_LEDGERS
from lumen_etl.store.database import Connection, scalar

Place = tuple[int, int]  # A ledger and a position.

SCAN_SECS = 1.0
_LEDGERS_PER_SCAN = 200
_ROW_ORDER = "ledger desc, position desc"


@dataclass
class Selection:
    """`conditions` decide which rows match. `terms` only narrow the search, so each must follow from them."""

    table: str
    contract: str | None = None
    span: Span = ALL_LEDGERS
    conditions: list[str] = field(default_factory=list)
    parameters: list[Any] = field(default_factory=list)
    terms: list[locators.Term] = field(default_factory=list)

    def require(self, condition: str, *parameters: Any, term: locators.Term = ()) -> None:
        self.conditions.append(condition)
        self.parameters += parameters
        if term:
            self.terms.append(term)

    def narrow(self, first: int | None, last: int | None) -> None:
        self.span = Span(
            max(self.span.first, first or 0), self.span.last if last is None else min(self.span.last, last)
        )


@dataclass(frozen=True)
class Page:
    rows: list[tuple[Any, ...]]
    """Each starts with its ledger and position."""
    resume_at: Place | None


def read_page(
    connection: Connection,
    segment_ledgers: int,
    selection: Selection,
    columns: str,
    *,
    limit: int,
    offset: int = 0,
    before: Place | None = None,
    may_stop_early: bool = True,
) -> Page:
    """A filter that matches seldom can end the page early, after SCAN_SECS, with a place to resume at."""
    conditions, parameters = list(selection.conditions), list(selection.parameters)
    span = selection.span
    if before:
        span = Span(span.first, min(span.last, before[0] if before[1] else before[0] - 1))
        conditions.append("(ledger < %s or position < %s)")
        parameters += before
    wanted, deadline = offset + limit + 1, time.monotonic() + SCAN_SECS
    rows: list[tuple[Any, ...]] = []
    for window, window_parameters, order, lowest in _windows(connection, segment_ledgers, selection, span):
        rows += connection.execute(
            f"""select ledger, position, {columns} from lumen_rows."{selection.table}"
                where {" and ".join([window, *conditions])} order by {order} limit %s""",
            [*window_parameters, *parameters, wanted - len(rows)],
            binary=True,
        )
        if len(rows) == wanted:
            return Page(rows[offset:-1], rows[-2][:2])
        if may_stop_early and len(rows) >= offset and time.monotonic() > deadline and lowest > span.first:
            return Page(rows[offset:], (lowest, 0))
    return Page(rows[offset:], None)


def _windows(
    connection: Connection, segment_ledgers: int, selection: Selection, span: Span
) -> Iterator[tuple[str, Sequence[Any], str, int]]:
    """Conditions that each cover part of one segment, with their parameters, ordering and lowest ledger."""
    contract = selection.contract
    if span.size < 1:
        return
    if selection.terms:
        for located in locators.locate(connection, selection.terms, span, segment_ledgers):
            for start in range(0, len(located), 64):
                ledgers = located[start : start + 64]
                if contract is None:
                    yield "ledger = any(%s::int4[])", [ledgers], _ROW_ORDER, ledgers[-1]
                else:
                    yield "contract_id = %s and ledger = any(%s::int4[])", [contract, ledgers], _ROW_ORDER, ledgers[-1]
        return
    for held in _occupied(connection, segment_ledgers, selection, span):
        for first, last in reversed(list(held.split(_LEDGERS_PER_SCAN))) if selection.conditions else [held]:
            if contract is None:
                yield "ledger between %s and %s", [first, last], _ROW_ORDER, first
            else:
                # Written so that only the contract's index gives the order, whatever the statistics suggest.
                window = "ledger between %s and %s and (contract_id, ledger) between (%s, %s) and (%s, %s)"
                yield window, [first, last, contract, first, contract, last], f"contract_id desc, {_ROW_ORDER}", first


def _occupied(connection: Connection, segment_ledgers: int, selection: Selection, span: Span) -> Iterator[Span]:
    """The part of each segment where there can be rows, newest first."""
    lowest, highest = span.first - span.first % segment_ledgers, span.last
    while highest >= lowest:
        if selection.contract is None:
            query = "select max(segment) from lumen.summaries where table_name = %s and segment between %s and %s"
            segment = scalar(connection, query, [selection.table, lowest, highest])
            found = [] if segment is None else [(segment, segment, segment + segment_ledgers - 1)]
        else:
            found = connection.execute(
                """select segment, first_ledger, last_ledger from lumen.summaries
                   where table_name = %s and contract_id = %s and segment between %s and %s
                   order by segment desc limit 8""",
                [selection.table, selection.contract, lowest, highest],
            ).fetchall()
        if not found:
            return
        for _, first, last in found:
            if (held := Span(max(first, span.first), min(last, span.last))).size > 0:
                yield held
        highest = found[-1][0] - 1
