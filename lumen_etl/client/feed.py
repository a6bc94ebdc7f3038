"""Fetches and verifies the feed's pages, a few ahead of the code that reads them."""

import queue
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from lumen_etl.client.columns import ColumnRows, ParsedColumns
from lumen_etl.client.errors import UsageError
from lumen_etl.client.pages import restore_types
from lumen_etl.client.transport import Observer, Transport, decoded, query_values
from lumen_etl.client.trust import Trust
from lumen_etl.formats.cursors import Cursor
from lumen_etl.formats.feed import COLUMNS_MEDIA_TYPE, MAX_ROWS, Page, PageOutline, PageProgress, Row
from lumen_etl.formats.signatures import FEED_HEADER, canonical_query

_STOP_CHECK_SECS = 0.1
_PAGES_AHEAD = 4
_EITHER_FORM = f"{COLUMNS_MEDIA_TYPE}, application/json"

PageRows = tuple[PageProgress, Sequence[Row]]
"""How far a page takes its reader, and its rows."""


def first_cursor(cursor: str | None, from_ledger: int | None) -> str | None:
    """Returns the cursor to start from: the one given, or the one at the start of `from_ledger`."""
    if cursor is not None and from_ledger is not None:
        raise UsageError("give `cursor` or `from_ledger`, not both")
    return cursor if from_ledger is None else Cursor.at_ledger(from_ledger)


def _parsed(content: bytes) -> Page:
    page = decoded(content, Page)
    restore_types(page.rows, page.types)
    return page


def _parts(content: bytes, page: PageOutline) -> list[PageRows]:
    """Returns a page's rows. A long page of columns is cut into the pages that the server would have sent as rows."""
    if page.columns is None:
        return [(page, _parsed(content).rows)]
    columns = ParsedColumns(page.columns, page.types)
    parts: list[PageRows] = []
    for start in range(0, columns.row_count, MAX_ROWS):
        stop = min(start + MAX_ROWS, columns.row_count)
        # The first part names all the skipped ledgers, so that no cursor passes one before the reader is told.
        part = msgspec.structs.replace(page, skipped=[] if start else page.skipped)
        if stop < columns.row_count:
            part.next_cursor, part.scanned_ledger = columns["cursor"][stop - 1], columns["ledger"][stop - 1] - 1
            part.has_more, part.hole, part.hole_reason = True, None, None
        parts.append((part, ColumnRows(columns, start, stop)))
    return parts or [(page, [])]


@dataclass(frozen=True)
class Feed:
    """The feed as one reader asks for it. `parameters` holds its tables, filters and bounds."""

    transport: Transport
    trust: Trust
    parameters: dict[str, Any]

    def page(self, cursor: str | None, wait: float = 0) -> Page:
        return _parsed(self._fetch(cursor, wait))

    def _fetch(self, cursor: str | None, wait: float, accept: str = "application/json") -> bytes:
        """Returns the bytes of the page at a cursor, after checking their signature."""
        parameters = self.parameters | {"cursor": cursor, "wait": wait or None}
        content, headers = self.transport.send("GET", "/v1/rows", parameters, wait=wait, accept=accept)
        self.trust.check(headers.get(FEED_HEADER), "page", canonical_query(query_values(parameters).items()), content)
        return content

    def pages(
        self, cursor: str | None, start: str | None, wait: float, stop: threading.Event, on_error: Observer | None
    ) -> Generator[PageRows]:
        """Yields pages from `cursor` on until `stop` is set or, if `wait` is 0, until there are no more for now.

        One thread fetches and another parses. `start` is used whenever the cursor is None, as it is after a rewind to
        the feed's start.
        """
        fetched: queue.SimpleQueue[Future[list[PageRows]] | Exception | None] = queue.SimpleQueue()
        room, closed, parser = threading.Semaphore(_PAGES_AHEAD), threading.Event(), ThreadPoolExecutor(1)

        def fetch() -> None:
            place, is_first = cursor, True
            try:
                while room.acquire() and not closed.is_set():
                    content = self.transport.retried(
                        partial(self._fetch, place or start, 0 if is_first else wait, _EITHER_FORM), on_error
                    )
                    # This is enough to ask for the next page, while another thread parses the rows.
                    page = decoded(content, PageOutline)
                    fetched.put(parser.submit(_parts, content, page))
                    if not page.has_more and (not wait or self._is_finished(page)):
                        break
                    place, is_first = page.next_cursor, False
                fetched.put(None)
            except Exception as error:
                fetched.put(error)

        threading.Thread(target=fetch, daemon=True).start()
        try:
            while not stop.is_set():
                try:
                    item = fetched.get(timeout=_STOP_CHECK_SECS)
                except queue.Empty:
                    continue
                if item is None:
                    return
                if isinstance(item, Exception):
                    raise item
                for part in item.result():
                    yield part
                    if stop.is_set():
                        return
                room.release()
        finally:
            closed.set()
            parser.shutdown(wait=False)
            room.release()

    def _is_finished(self, page: PageProgress) -> bool:
        last = self.parameters.get("to_ledger")
        return last is not None and (page.scanned_ledger or 0) >= last
