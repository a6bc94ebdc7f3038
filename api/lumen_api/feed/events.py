"""Builds the query and the cursor for one contract's event stream, which resumes by event id as Lumenqraph's does."""

from collections.abc import Collection, Mapping
from typing import Any

from lumen_api.feed.filters import FeedQuery
from lumen_api.filters import Filter
from lumen_api.http.errors import BadRequestError
from lumen_etl.chain.positions import parse_id
from lumen_etl.chain.ranges import LAST_LEDGER
from lumen_etl.formats.cursors import Cursor
from lumen_etl.store.schema.tables import EVENTS


def after_event(event_id: str) -> Cursor:
    """Returns the cursor just after an event, given as `EVENT_ID` or as `LEDGER:EVENT_ID`."""
    place = parse_id(event_id.rpartition(":")[2])
    if place is None or place[0] > LAST_LEDGER:
        raise BadRequestError("not an event id to resume after")
    return Cursor.before(place[0])._replace(position=place[1], served=1)


def events_of(contract: str, wanted: Mapping[str, Any], other_names: Collection[str] = ()) -> FeedQuery:
    """Returns the query for a contract's events that match the filters in `wanted`.

    `other_names` are the route's other parameters, which an error suggests if a filter's name is unknown.
    """
    return FeedQuery([Filter(EVENTS, [("contract_id", contract), *wanted.items()], other_names=other_names)])
