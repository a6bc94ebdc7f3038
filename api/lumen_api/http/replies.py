"""Builds the API's JSON responses."""

from typing import Any, NamedTuple

import msgspec
from flask import Response

from lumen_etl.plugin.api.listings import ListCoverage as ListCoverage
from lumen_etl.plugin.api.listings import Listing as Listing
from lumen_etl.plugin.api.listings import Row as Row
from lumen_etl.plugin.api.listings import plain as plain

COMPLETE_HEADER, LEDGERS_HEADER = "X-Lumen-Complete", "X-Lumen-Ledgers"
HINT_HEADER = "X-Lumen-Hint"


class PageBody(NamedTuple):
    """What the reply to a request for a list is made from."""

    body: Any
    coverage: ListCoverage

    @classmethod
    def of(cls, listing: Listing, *, bare: bool = False) -> "PageBody":
        """Returns a page of rows, or with `bare` only the array of them."""
        return cls(listing.rows if bare else listing.page(), listing.coverage)

    def reply(self, *, offset: int = 0) -> Response:
        """Returns the page as a response. A request that used `offset` is marked deprecated."""
        response = reply(self.body, coverage=self.coverage)
        if offset:
            response.headers["Deprecation"] = "true"
        return response


def json_headers(content: bytes, coverage: ListCoverage | None) -> list[tuple[str, str]]:
    """Returns a JSON reply's headers. With `coverage`, they say which ledgers a list spans and if all are indexed."""
    headers = [("Content-Type", "application/json"), ("Content-Length", str(len(content)))]
    if coverage:
        headers.append((COMPLETE_HEADER, "true" if coverage.is_complete else "false"))
        if coverage.hint:
            headers.append((HINT_HEADER, coverage.hint))
        if coverage.ledgers:
            headers.append((LEDGERS_HEADER, f"{coverage.ledgers.first}-{coverage.ledgers.last}"))
    return headers


def reply(body: Any, status: int = 200, *, coverage: ListCoverage | None = None) -> Response:
    """Returns `body` as JSON, with the headers of `coverage` if it is given."""
    content = msgspec.json.encode(body)
    # With `direct_passthrough` the body reaches Granian as a list, which it sends in one piece and not as a stream.
    return Response([content], status, json_headers(content, coverage), direct_passthrough=True)


def page_reply(listing: Listing, *, bare: bool = False) -> Response:
    """Returns a page of rows, or with `bare` only the array of them."""
    return PageBody.of(listing, bare=bare).reply()
