"""Waits for commits on a caller's behalf: long polls, and Server-Sent Events."""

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
from lumen_api.http.errors import explained
from lumen_etl.formats.cursors import Cursor
from lumen_etl.formats.feed import encode_frame
from lumen_etl.store.coverage.frontier import GapPolicy

HEARTBEAT_SECS = 5
KEEP_ALIVE = b": keep-alive\n\n"


def polled(query: FeedQuery, cursor: Cursor | None, last: int, limit: int, seconds: float) -> FeedResult:
    """If the cursor cannot move yet, waits until it can."""
    server, deadline = backend(), time.monotonic() + seconds
    while True:
        seen = server.commits.listen().count if seconds else 0
        page = server.db.read(pages.read, query, cursor, last, limit)
        is_stuck = (page.cursor or ())[:3] == (cursor or ())[:3] and not page.rewind
        if not is_stuck or (cursor and cursor.ledger > last) or time.monotonic() >= deadline:
            return page
        gate().become_stream()
        server.commits.listen().wait(seen, deadline - time.monotonic())
        gate().confirm()


def stream(
    query: FeedQuery,
    start: Cursor | None,
    frames: Callable[[FeedResult], Iterable[bytes]],
    heartbeat: Callable[[FeedResult], bytes] = lambda page: KEEP_ALIVE,
    heartbeat_secs: float = HEARTBEAT_SECS,
    opening: bytes = KEEP_ALIVE,
) -> Response:
    """It takes no row back: after a rewind it goes on from where it is. It passes ledgers that nobody asked for."""
    server, keeper = backend(), gate()
    server.db.read(
        pages.read, query, start, limit=1, policy=GapPolicy.PASS_HOLES
    )  # A bad cursor gets an ordinary error.

    def chunks() -> Iterator[bytes]:
        cursor, due = start, time.monotonic() + heartbeat_secs
        yield opening
        try:
            while not server.commits.is_closed:
                seen = server.commits.listen().count
                keeper.confirm()
                page = server.db.read(pages.read, query, cursor, policy=GapPolicy.PASS_HOLES)
                cursor = page.rewind.kept if page.rewind and not page.rewind.is_reset else page.cursor
                # Writing a heartbeat is also how a caller is found to have gone.
                chunk = b"".join(frames(page)) or (heartbeat(page) if time.monotonic() >= due else b"")
                has_more = page.has_more
                del page  # A client that stops reading must not keep the rows in memory as well.
                if chunk:
                    due = time.monotonic() + heartbeat_secs
                    yield chunk
                del chunk
                shares.end_turn()
                if not has_more:
                    server.commits.listen().wait(seen, due - time.monotonic())
        except Exception as cause:
            error = explained(cause)
            body = {"code": error.code, "error": str(error), "status": error.status}
            yield encode_frame(msgspec.json.encode(body), event="error")

    keeper.become_stream()
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return Response(
        stream_with_context(chunks()), mimetype="text/event-stream", headers=headers, direct_passthrough=True
    )
