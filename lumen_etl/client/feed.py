"""Fetches and verifies pages, one ahead of their reader."""

import queue
import threading
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from lumen_etl.client.errors import UsageError
from lumen_etl.client.pages import Page, restore_types
from lumen_etl.client.transport import Observer, Transport, decoded
from lumen_etl.client.trust import Trust
from lumen_etl.cursors import Cursor
from lumen_etl.signatures import FEED_HEADER

_GLANCE_SECS = 0.1


def first_cursor(cursor: str | None, from_ledger: int | None) -> str | None:
    if cursor is not None and from_ledger is not None:
        raise UsageError("give `cursor` or `from_ledger`, not both")
    return cursor if from_ledger is None else Cursor.at_ledger(from_ledger)


@dataclass(frozen=True)
class Feed:
    transport: Transport
    trust: Trust
    parameters: dict[str, Any]

    def page(self, cursor: str | None, wait: float = 0) -> Page:
        parameters = self.parameters | {"cursor": cursor, "wait": wait or None}
        content, headers = self.transport.send("GET", "/v1/rows", parameters, wait=wait)
        self.trust.check(headers.get(FEED_HEADER), "page", cursor or "", content)
        page = decoded(content, Page)
        restore_types(page.rows, page.types)
        return page

    def pages(
        self, cursor: str | None, start: str | None, wait: float, stop: threading.Event, on_error: Observer | None
    ) -> Generator[Page]:
        """Until `stop`; or with no `wait`, until there is no more for now. `start` stands in for a null cursor."""
        fetched: queue.SimpleQueue[Page | Exception | None] = queue.SimpleQueue()
        room, closed = threading.Semaphore(2), threading.Event()

        def fetch() -> None:
            place, is_first = cursor, True
            try:
                while room.acquire() and not closed.is_set():
                    page = self.transport.retried(lambda: self.page(place or start, 0 if is_first else wait), on_error)  # noqa: B023
                    fetched.put(page)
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
                    item = fetched.get(timeout=_GLANCE_SECS)
                except queue.Empty:
                    continue
                if item is None:
                    return
                if isinstance(item, Exception):
                    raise item
                yield item
                room.release()
        finally:
            closed.set()
            room.release()

    def _is_finished(self, page: Page) -> bool:
        last = self.parameters.get("to_ledger")
        return last is not None and (page.scanned_ledger or 0) >= last
