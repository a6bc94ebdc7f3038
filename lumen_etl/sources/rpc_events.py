"""Reads events with RPC's `getEvents`. For a few contracts that is far fewer bytes, but it gives no storage changes."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec

from lumen_etl.chain.headers import Header
from lumen_etl.chain.positions import is_in_operation, parse_id
from lumen_etl.chain.ranges import Span
from lumen_etl.errors import ProtocolError, SourceError, XdrError
from lumen_etl.sources.base import check_protocol
from lumen_etl.sources.paging import PageSize
from lumen_etl.sources.rpc import RpcClient, TooOldError, TooSlowError
from lumen_etl.sources.rpc_ledgers import RpcLedgers
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.xdr.compose import compose, loose_event
from lumen_etl.xdr.details.scanner import EVERY_DETAIL
from lumen_etl.xdr.scan import ScannedLedger, UnknownTagError, check_values

_FILTERS, _CONTRACTS_PER_FILTER = 5, 5
_END_OF_LEDGER = "-4294967295"  # A cursor ends like this when the server has given all of its ledger.


class _Event(msgspec.Struct, rename="camel"):
    id: str
    type: Literal["system", "contract", "diagnostic"]
    ledger_closed_at: datetime
    tx_hash: Annotated[str, msgspec.Meta(pattern="^[0-9a-fA-F]{64}$")]
    value: bytes
    contract_id: Annotated[str, msgspec.Meta(pattern="^(C[A-Z2-7]{55})?$")] = ""
    topic: list[bytes] | None = None
    in_successful_contract_call: bool | None = None  # Stellar RPC 30 no longer sends it.


class _Page(msgspec.Struct, rename="camel"):
    cursor: Annotated[str, msgspec.Meta(pattern="^[0-9]{19}-[0-9]{10}$")]
    oldest_ledger: int  # Requiring this refuses servers before version 23, whose ids differ.
    oldest_ledger_close_time: int
    events: list[_Event] | None = None


_PositionedEvents = list[tuple[int, _Event]]


class RpcEvents:
    """A source that builds ledgers from `getEvents` alone."""

    kind = "rpc-events"
    has_state = False
    is_live = True

    def __init__(self, client: RpcClient, page_size: int, max_protocol: int | None = None) -> None:
        self._client, self._max_protocol = client, max_protocol
        self._page = PageSize(page_size, page_size)
        self.oldest: Header | None = None
        """The oldest ledger of the server that answered last."""

    def read(self, scope: Scope, details: frozenset[str] = EVERY_DETAIL) -> Generator[ScannedLedger]:
        """Yields the scope's ledgers.

        One request takes 25 contracts, so more are read as several streams and joined.
        """
        filters = [{"contractIds": group} for group in _groups(sorted(scope.contracts), _CONTRACTS_PER_FILTER)]
        too_new = self._first_above_max_protocol(scope.span)
        span = Span(scope.span.first, too_new.sequence - 1) if too_new else scope.span
        streams = [self._stream(group, span) for group in _groups(filters, _FILTERS) or [[]]]
        for sequence, parts in enumerate(zip(*streams, strict=True), span.first):
            yield _as_ledger(sequence, [placed for part in parts for placed in part])
        if too_new:
            check_protocol(too_new, self._max_protocol)

    def _first_above_max_protocol(self, span: Span) -> Header | None:
        """Returns the header of the span's first ledger above MAX_PROTOCOL, if there is one.

        Events do not tell their protocol, so headers are searched once the network has passed the limit.
        """
        limit = self._max_protocol
        if limit is None or self._client.protocol() <= limit:
            return None
        header, sequences = RpcLedgers(self._client).header, range(span.first, span.last + 1)
        allowed = bisect_left(sequences, True, key=lambda sequence: (header(sequence).protocol or 0) > limit)
        return header(sequences[allowed]) if allowed < span.size else None

    def _stream(self, filters: Sequence[Any], span: Span) -> Iterator[_PositionedEvents]:
        """Yields each ledger's events with their positions, once the server's cursor is past that ledger."""
        pending: dict[int, _PositionedEvents] = defaultdict(list)
        first, cursor = span.first, None
        while first <= span.last:
            page = self._fetch(filters, Span(first, span.last), cursor)
            for event in page.events or ():
                if (place := parse_id(event.id)) is None or place[0] < first or event.id <= (cursor or ""):
                    raise SourceError(f"getEvents gave the event {event.id[:40]!r}, which was not asked for")
                pending[place[0]].append((place[1], event))
            # A server can cut a page below its limit, so only the cursor says whether a ledger is finished.
            is_inside_ledger = not page.cursor.endswith(_END_OF_LEDGER)
            complete = (int(page.cursor[:19]) >> 32) - is_inside_ledger
            if complete < first and not (is_inside_ledger and page.cursor > (cursor or "")):
                raise SourceError(f"getEvents made no progress at ledger {first}")
            for sequence in range(first, min(complete, span.last) + 1):
                yield pending.pop(sequence, [])
            first, cursor = max(first, complete + 1), page.cursor if is_inside_ledger else None

    def _fetch(self, filters: Sequence[Any], span: Span, cursor: str | None) -> _Page:
        """Returns one page, from the cursor or else from the start of the span.

        It asks for less if the server is slow.
        """
        while True:
            limit, started = self._page.value, time.monotonic()
            params: dict[str, Any] = {"filters": filters, "pagination": {"limit": limit}}
            if cursor:
                params["pagination"]["cursor"] = cursor
            else:
                params |= {"startLedger": span.first, "endLedger": span.last + 1}
            can_shrink = limit > 10 or (span.size > 10 and not cursor)
            try:
                page = self._client.call("getEvents", params, _Page, ledger=span.first, can_shrink=can_shrink)
            except TooSlowError:
                if not can_shrink:
                    raise
                # Time goes on scanning as well as on events, so the window shrinks with the page.
                self._page.refused(limit)
                span = Span(span.first, span.first + (min(span.size, 10_000) - 1) // 2)
                continue
            self.oldest = Header(page.oldest_ledger, page.oldest_ledger_close_time)
            if page.oldest_ledger > span.first:
                raise TooOldError(f"ledger {span.first} left the RPC server's retention while it was being read")
            self._page.served(len(page.events or ()), time.monotonic() - started)
            return page


def _groups(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _succeeded(position: int, event: _Event) -> bool | None:
    """Tells whether an event's transaction succeeded, or returns None if that is not known.

    A failed transaction leaves no event in its operations, but it does pay fees.
    """
    if event.in_successful_contract_call is None and is_in_operation(position):
        return True
    return event.in_successful_contract_call


def _as_ledger(sequence: int, events: _PositionedEvents) -> ScannedLedger:
    """Checks one ledger's events, and gives them the form of a scanned ledger."""
    try:
        if events:
            check_values([part for _, event in events for part in (*(event.topic or ()), event.value)])
    except UnknownTagError as error:
        raise ProtocolError(f"cannot read ledger {sequence}: {error}") from None
    except XdrError as error:
        raise SourceError(f"getEvents gave a damaged event in ledger {sequence}: {error}") from None
    close_time = int(events[0][1].ledger_closed_at.timestamp()) if events else None
    loose = (
        loose_event(
            position,
            event.contract_id,
            event.type,
            [*(event.topic or ()), event.value],
            bytes.fromhex(event.tx_hash),
            _succeeded(position, event),
        )
        for position, event in events
    )
    return compose(Header(sequence, close_time), loose)
