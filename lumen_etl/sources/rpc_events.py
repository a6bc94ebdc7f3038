"""Events alone from `getEvents`: a tiny fraction of the bytes for a few contracts, but no storage changes."""

import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec

from lumen_etl.errors import SourceError
from lumen_etl.headers import Header
from lumen_etl.positions import parse_id
from lumen_etl.ranges import Span
from lumen_etl.sources.paging import PageSize
from lumen_etl.sources.rpc import RpcClient, TooOldError, TooSlowError
from lumen_etl.store.scope import Scope
from lumen_etl.xdr.compose import compose, loose_event
from lumen_etl.xdr.scan import ScannedLedger

_FILTERS, _CONTRACTS_PER_FILTER = 5, 5


class _Event(msgspec.Struct, rename="camel"):
    id: str
    type: Literal["system", "contract", "diagnostic"]
    ledger_closed_at: datetime
    tx_hash: Annotated[str, msgspec.Meta(pattern="^[0-9a-fA-F]{64}$")]
    value: bytes
    contract_id: Annotated[str, msgspec.Meta(pattern="^(C[A-Z2-7]{55})?$")] = ""
    topic: list[bytes] | None = None
    in_successful_contract_call: bool = True


class _Page(msgspec.Struct, rename="camel"):
    cursor: Annotated[str, msgspec.Meta(pattern="^[0-9]{19}-[0-9]{10}$")]
    oldest_ledger: int  # Required, which refuses servers before version 23 and their different ids.
    oldest_ledger_close_time: int
    events: list[_Event] | None = None


_Placed = list[tuple[int, _Event]]


class RpcEvents:
    kind = "rpc-events"
    has_state = False
    is_live = True

    def __init__(self, client: RpcClient, page_size: int) -> None:
        self._client = client
        self._page = PageSize(page_size, page_size)
        self.oldest: Header | None = None
        """The oldest ledger of the server that answered last."""

    def read(self, scope: Scope) -> Generator[ScannedLedger]:
        filters = [{"contractIds": group} for group in _groups(sorted(scope.contracts), _CONTRACTS_PER_FILTER)]
        streams = [self._stream(group, scope.span) for group in _groups(filters, _FILTERS) or [[]]]
        for sequence, parts in enumerate(zip(*streams, strict=True), scope.span.first):
            yield _as_ledger(sequence, [placed for part in parts for placed in part])

    def _stream(self, filters: Sequence[Any], span: Span) -> Iterator[_Placed]:
        """A list for each ledger, given only once the server's cursor is past that ledger."""
        pending: dict[int, _Placed] = defaultdict(list)
        first, cursor = span.first, None
        while first <= span.last:
            page, is_full = self._fetch(filters, Span(first, span.last), cursor)
            for event in page.events or ():
                if (place := parse_id(event.id)) is None or place[0] < first or event.id <= (cursor or ""):
                    raise SourceError(f"getEvents gave the event {event.id[:40]!r}, which was not asked for")
                pending[place[0]].append((place[1], event))
            # A full page may end inside a ledger. A short one says only how far this server has looked.
            complete = (int(page.cursor[:19]) >> 32) - is_full
            if complete < first and not (is_full and page.cursor != cursor):
                raise SourceError(f"getEvents made no progress at ledger {first}")
            for sequence in range(first, min(complete, span.last) + 1):
                yield pending.pop(sequence, [])
            first, cursor = max(first, complete + 1), page.cursor if is_full else None

    def _fetch(self, filters: Sequence[Any], span: Span, cursor: str | None) -> tuple[_Page, bool]:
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
            return page, len(page.events or ()) >= limit


def _groups(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _as_ledger(sequence: int, events: _Placed) -> ScannedLedger:
    close_time = int(events[0][1].ledger_closed_at.timestamp()) if events else None
    loose = (
        loose_event(
            position,
            event.contract_id,
            event.type,
            [*(event.topic or ()), event.value],
            bytes.fromhex(event.tx_hash),
            event.in_successful_contract_call,
        )
        for position, event in events
    )
    return compose(Header(sequence, close_time), loose)
