"""Streams a contract's new events to its list in the browser, and says whether more can be expected.

Each Server-Sent Event has a JSON object, which static/live.js reads. `rows` is HTML for the top of the list, `cursor`
is where to resume, `reload` says that rows on the page have changed, and `pause` is why the list is not live, or null.
"""

from collections.abc import Iterator

import msgspec
from flask import Response, get_template_attribute, request

from lumen_api.backend import backend
from lumen_api.explorer.blueprint import routes
from lumen_api.explorer.event_names import name_filters
from lumen_api.feed import pages, streams
from lumen_api.feed.events import events_of
from lumen_api.feed.filters import FeedQuery
from lumen_api.filters import Filter
from lumen_api.http.errors import BadRequestError
from lumen_api.http.replies import Row, plain
from lumen_api.queries.lookups import describe_tokens
from lumen_api.reader import Reader
from lumen_etl.formats.cursors import Cursor
from lumen_etl.formats.feed import encode_frame
from lumen_etl.store.coverage.follower_state import FollowerState, read_follower_state
from lumen_etl.store.coverage.progress import read_progress
from lumen_etl.store.schema.tables import EVENTS

MAX_ROWS = 100
"""The most rows that a live list keeps. Its link to the next page leads to the older ones."""
_MAX_IDLE_SECS = 30  # On a replica, only this tells that the follower has stopped.
_PAUSES = {
    FollowerState.RETRYING: "the RPC server is failing",
    FollowerState.STALLED: "the follower is stalled",
    FollowerState.STOPPED: "the follower has stopped",
    FollowerState.NONE: "no follower is running",
}


def cursor_after_stored(reader: Reader, contract: str) -> Cursor | None:
    """Returns where a list's stream starts: after the newest stored ledger, or with None at the feed's start.

    Later ledgers may be wanted already, and their events must still reach the list.
    """
    frontier = pages.frontier_of(reader, events_of(contract, {}))
    newest = max((span.last for span in frontier.statuses[EVENTS.name].coverage.stored_for_any), default=0)
    return frontier.issue(Cursor.before(newest + 1)) if newest else None


def _pause(reader: Reader, contract: str) -> str | None:
    """Returns why the contract's new events will not arrive, or None if they will."""
    progress = read_progress(reader.connection)
    follower = read_follower_state(reader.connection, progress)
    if follower in _PAUSES:
        return _PAUSES[follower]
    if progress.last_ledger is None or (progress.seconds_since_advance or 0) > _MAX_IDLE_SECS:
        return "no ledger has arrived lately"
    reader.refresh()  # The coverage must be at least as new as the progress.
    is_followed = reader.covered(EVENTS, contract).span_of(progress.last_ledger) is not None
    return None if is_followed else "this contract is not followed"


@routes.get("/explorer/live/<contract_id>")
def live_events(contract_id: str) -> Response:
    db, render_rows = backend().db, get_template_attribute("parts.html", "event_rows")
    try:
        cursor = Cursor.parse(text) if (text := request.args.get("cursor")) else None
    except ValueError as error:
        raise BadRequestError(f"cursor: {error}") from None
    meanings = db.read(name_filters, contract_id, request.args.get("event_name", ""))
    # A row needs to match only one of several filters if they have labels.
    query = FeedQuery([Filter(EVENTS, one, contract=contract_id, label=str(n)) for n, one in enumerate(meanings)])

    def frame(**fields: object) -> bytes:
        return encode_frame(msgspec.json.encode(fields))

    def status(page: pages.FeedResult) -> Row:
        pause = db.read(_pause, contract_id) or (page.hole and f"ledgers {page.hole.ledgers} are missing")
        return {"pause": pause, "cursor": page.cursor and str(page.cursor)}

    def frames(page: pages.FeedResult) -> Iterator[bytes]:
        if page.rewind:
            yield frame(reload=True)
        elif page.rows:
            newest_first = plain(page.rows[-MAX_ROWS:])[::-1]
            html = render_rows(newest_first, db.read(describe_tokens, [contract_id]))
            yield frame(rows=str(html), is_cut=len(page.rows) > MAX_ROWS, **status(page))

    opening = frame(pause=db.read(_pause, contract_id))
    return streams.stream(query, cursor, frames, lambda page: frame(**status(page)), streams.HEARTBEAT_SECS, opening)
