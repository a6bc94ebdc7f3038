"""Defines a page of rows, which REST, GraphQL, MCP and the explorer each present in their own way."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from pydantic import BaseModel

from lumen_etl.chain.ranges import Span

Row = dict[str, Any]


@dataclass(frozen=True)
class ListCoverage:
    """The ledgers that a list spans, and whether all of them are indexed for its table and contract."""

    ledgers: Span | None
    """None if nothing is indexed, or if the request's bounds leave no ledger."""
    is_complete: bool
    hint: str | None = None
    """Says how to complete the list, if that takes more than a backfill of ledgers that were never read."""


@dataclass(frozen=True)
class Listing:
    """One page of a list."""

    rows: list[Row]
    next_cursor: str | None
    """The `after` of the next page, or None on the last page."""
    coverage: ListCoverage
    extra: Row = field(default_factory=dict)
    """Further fields of the reply."""
    cursors: Callable[[], list[str]] = list
    """Returns the cursor after each row. It is a function because most callers do not need them."""

    def page(self, name: str = "data") -> Row:
        """Returns the body of a reply, with the rows under `name`."""
        return {
            name: self.rows,
            "has_more": self.next_cursor is not None,
            "next_cursor": self.next_cursor,
            **self.extra,
        }

    def completeness(self) -> Row:
        """Returns the fields that an MCP tool gives in place of the headers: `complete`, and `hint` if there is one."""
        return {"complete": self.coverage.is_complete} | ({"hint": self.coverage.hint} if self.coverage.hint else {})


class Paged(BaseModel):
    """The base of a page's model in the OpenAPI document."""

    has_more: bool
    next_cursor: str | None


def plain(body: Any) -> Any:
    """Returns a body as a client would parse it. Rows hold their JSON columns as unparsed text, which is faster."""
    return msgspec.json.decode(msgspec.json.encode(body))
