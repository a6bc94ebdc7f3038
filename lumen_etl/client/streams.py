"""Follows the feed over Server-Sent Events."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from lumen_etl.client.errors import ApiError, ClientError, TransportError
from lumen_etl.client.feed import Feed
from lumen_etl.client.pages import restore_types
from lumen_etl.client.transport import MAX_RETRY_AFTER_SECS, decoded, network_errors, query_values
from lumen_etl.formats.feed import LedgerRange, PageProgress, Rewind, Row, Types, decode_frame, frame_context
from lumen_etl.formats.signatures import canonical_query

_HEARTBEAT_SECS = 5
_MAX_DOUBLINGS = 5


class _HandlerError(Exception):
    """Wraps an exception from the user's `on_row`, to tell it from the stream's own failures."""


@dataclass
class Subscriber:
    feed: Feed
    on_row: Callable[[Row], object]
    cursor: str | None
    stop: threading.Event
    on_error: Callable[[BaseException], object] | None
    on_rewind: Callable[[Rewind], object] | None
    on_skipped: Callable[[LedgerRange], object] | None
    _failures: int = 0
    _has_begun: bool = False
    """Whether a frame has arrived. After that, having no cursor means the feed's start and not its tip."""

    def run(self) -> None:
        """Listens until `stop` is set, and reconnects with backoff after a failure that may pass."""
        while not self.stop.is_set():
            try:
                return self._listen()
            except _HandlerError as failure:
                if not self.on_error:
                    raise failure.args[0] from None
                error, asked = failure.args[0], None
            except ClientError as failure:
                if not failure.retryable or (isinstance(failure, ApiError) and failure.status < 500):
                    raise
                error, asked = failure, failure.retry_after
            if self.on_error:
                self.on_error(error)
            backoff = self.feed.transport.retry_delay * 2 ** min(self._failures, _MAX_DOUBLINGS)
            self._failures += 1
            self.stop.wait(min(asked, MAX_RETRY_AFTER_SECS) if asked else backoff)
        return None

    def _listen(self) -> None:
        """Opens the stream at the cursor and handles its frames, checking the signature of each."""
        parameters = self.feed.parameters | {"cursor": self.cursor, "from_start": self._has_begun, "signed": True}
        asked, types = canonical_query(query_values(parameters).items()), Types()
        with self.feed.transport.open("GET", "/v1/stream", parameters, wait=_HEARTBEAT_SECS) as response:
            for fields in _frames(response.iter_bytes()):
                event, place, data = fields.get("event", ""), fields.get("id", ""), fields.get("data", "").encode()
                if event == "error":
                    body = decoded(data, dict[str, Any])
                    raise ApiError(body.pop("status", 500), body)
                if not data:
                    continue
                self.feed.trust.check(fields.get("signature"), "frame", frame_context(event, place, asked), data)
                if event == "types":
                    types = decoded(data, Types)
                else:
                    self._handle(event, data, types)
                    self._failures = 0
                self.cursor, self._has_begun = place or None, True
                if self.stop.is_set():
                    return
        raise TransportError("the server ended the stream")

    def _handle(self, event: str, data: bytes, types: Types) -> None:
        """Passes one frame to the user's callback for rows, rewinds or skipped ledgers."""
        if event == "row":
            restore_types([row := decoded(data, dict[str, Any])], types)
            try:
                self.on_row(row)
            except Exception as error:
                raise _HandlerError(error) from None
        elif event == "rewind" and self.on_rewind:
            self.on_rewind(decoded(data, Rewind))
        elif event == "progress" and self.on_skipped:
            for ledgers in decoded(data, PageProgress).skipped:
                self.on_skipped(ledgers)


def _frames(chunks: Iterator[bytes]) -> Iterator[dict[str, str]]:
    """Yields the fields of each Server-Sent Event.

    The stream is split as bytes, because the chain's text can hold what Unicode counts as a line break.
    """
    rest = b""
    while True:
        with network_errors():
            if (chunk := next(chunks, None)) is None:
                return
        *whole, rest = (rest + chunk).split(b"\n\n")
        yield from map(decode_frame, whole)
