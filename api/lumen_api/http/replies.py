"""Response bodies."""

from typing import Any

import msgspec
from flask import Response

from lumen_etl.plugin.api.listings import ListCoverage as ListCoverage
from lumen_etl.plugin.api.listings import Listing as Listing
from lumen_etl.plugin.api.listings import Row as Row
from lumen_etl.plugin.api.listings import plain as plain

COMPLETE_HEADER, LEDGERS_HEADER = "X-Lumen-Complete", "X-Lumen-Ledgers"


def reply(body: Any, status: int = 200, *, extent: ListCoverage | None = None) -> Response:
    # Passed through, the body reaches Granian as a list, which it sends in one piece and not as a stream.
    response = Response(msgspec.json.encode(body), status, content_type="application/json", direct_passthrough=True)
    if extent:
        response.headers.add(COMPLETE_HEADER, "true" if extent.is_complete else "false")
        if extent.ledgers:
            response.headers.add(LEDGERS_HEADER, f"{extent.ledgers.first}-{extent.ledgers.last}")
    return response


def page_reply(listing: Listing, *, offset: int = 0, bare: bool = False) -> Response:
    response = reply(listing.rows if bare else listing.page(), extent=listing.coverage)
    if offset:
        response.headers["Deprecation"] = "true"
    return response
