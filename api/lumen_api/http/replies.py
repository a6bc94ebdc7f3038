"""Builds the API's JSON responses."""

from typing import Any

import msgspec
from flask import Response

from lumen_etl.plugin.api.listings import ListCoverage as ListCoverage
from lumen_etl.plugin.api.listings import Listing as Listing
from lumen_etl.plugin.api.listings import Row as Row
from lumen_etl.plugin.api.listings import plain as plain

COMPLETE_HEADER, LEDGERS_HEADER = "X-Lumen-Complete", "X-Lumen-Ledgers"
HINT_HEADER = "X-Lumen-Hint"


def reply(body: Any, status: int = 200, *, coverage: ListCoverage | None = None) -> Response:
    """Returns `body` as JSON. With `coverage`, headers say which ledgers a list spans and if all are indexed."""
    # With `direct_passthrough` the body reaches Granian as a list, which it sends in one piece and not as a stream.
    response = Response(msgspec.json.encode(body), status, content_type="application/json", direct_passthrough=True)
    if coverage:
        response.headers.add(COMPLETE_HEADER, "true" if coverage.is_complete else "false")
        if coverage.hint:
            response.headers.add(HINT_HEADER, coverage.hint)
        if coverage.ledgers:
            response.headers.add(LEDGERS_HEADER, f"{coverage.ledgers.first}-{coverage.ledgers.last}")
    return response


def page_reply(listing: Listing, *, offset: int = 0, bare: bool = False) -> Response:
    """Returns a page of rows, or with `bare` only the array of them.

    A request that used `offset` is marked deprecated.
    """
    response = reply(listing.rows if bare else listing.page(), coverage=listing.coverage)
    if offset:
        response.headers["Deprecation"] = "true"
    return response
