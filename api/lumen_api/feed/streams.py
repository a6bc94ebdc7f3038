"""Keeps a request open while it waits for new rows of the feed, as a long poll or as Server-Sent Events."""

import time
from collections.abc import Callable, Iterable, Iterator

import msgspec
from flask import Response, stream_with_context

from lumen_api.access import shares
from lumen_api.access.guard import gate
from lumen_api.backend import backend
from lumen_api.feed import pages
from lumen_api.feed.filters import FeedQuery
from lumen_api.feed.pages import FeedResult
from lumen_api.http.errors import to_api_error
from lumen_etl.formats.cursors import Cursor
from lumen_etl.formats.feed import encode_frame
from lumen_etl.store.coverage.frontier import GapPolicy

HEARTBEAT_SECS = 5
KEEP_ALIVE = b": keep-alive\n\n"


def long_poll(query: FeedQuery, cursor: Cursor | None, last: int, limit: int | None, seconds: float) -> FeedResult:
    """Returns the page after `cursor`. If the cursor cannot move yet, it waits up to `seconds` for a commit."""
    services, deadline = backend(), time.monotonic() + seconds
    while True:
        commits_seen = services.commits.listen().count if seconds else 0
        page = services.db.read(pages.read, query, cursor, last, limit)
        # A cursor's first three parts are its place: the ledger, the position and the rows served there.
        is_stuck = (page.cursor or ())[:3] == (cursor or ())[:3] and not page.rewind
        if not is_stuck or (cursor and cursor.ledger > last) or time.monotonic() >= deadline:
            return page
        gate().become_stream()
        services.commits.listen().wait(commits_seen, deadline - time.monotonic())
        gate().recheck_key()


def stream(
    query: FeedQuery,
    start: Cursor | None,
    frames: Callable[[FeedResult], Iterable[bytes]],
    heartbeat: Callable[[FeedResult], bytes] = lambda page: KEEP_ALIVE,
    heartbeat_secs: float = HEARTBEAT_SECS,
    opening: bytes = KEEP_ALIVE,
) -> Response:
    """Returns a response that sends `opening`, and then `frames(page)` for each page of the feed after `start`.

    It sends `heartbeat(page)` after `heartbeat_secs` with nothing else to send. A stream never goes back: after a
    rewind it continues from where it is, unless the rewind voids every row. It passes over ledgers that nobody asked to
    index.
    """
    services, request_gate = backend(), gate()
    services.db.read(
        pages.read, query, start, limit=1, policy=GapPolicy.PASS_HOLES
    )  # This makes a bad cursor an HTTP error.

    def chunks() -> Iterator[bytes]:
        cursor, heartbeat_at = start, time.monotonic() + heartbeat_secs
        yield opening
        try:
            while not services.commits.is_closed:
                commits_seen = services.commits.listen().count
                request_gate.recheck_key()
                page = services.db.read(pages.read, query, cursor, policy=GapPolicy.PASS_HOLES)
                cursor = page.rewind.cursor_in_place if page.rewind and not page.rewind.is_reset else page.cursor
                # A heartbeat also reveals that a client has gone, because writing it fails.
                chunk = b"".join(frames(page)) or (heartbeat(page) if time.monotonic() >= heartbeat_at else b"")
                has_more = page.has_more
                del page  # A client that stops reading must not keep the rows in memory as well.
                if chunk:
                    heartbeat_at = time.monotonic() + heartbeat_secs
                    yield chunk
                del chunk
                shares.end_turn()
                if not has_more:
                    services.commits.listen().wait(commits_seen, heartbeat_at - time.monotonic())
        except Exception as cause:
            error = to_api_error(cause)
            body = {"code": error.code, "error": str(error), "status": error.status}
            yield encode_frame(msgspec.json.encode(body), event="error")

    request_gate.become_stream()
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return Response(
        stream_with_context(chunks()), mimetype="text/event-stream", headers=headers, direct_passthrough=True
    )
