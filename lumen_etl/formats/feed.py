"""Defines the feed as it is sent: its pages, the frames of its streams, and the notices that webhooks get.

The *feed* is the rows of one or more tables in chain order. A *rewind* tells a reader that rows which it has already
read have changed. The server encodes these types, the OpenAPI document is derived from them, and the client decodes
into them.
"""

from typing import TYPE_CHECKING, Annotated, Any

import msgspec

Row = dict[str, Any]
Columns = dict[str, msgspec.Raw]
"""For each field, the JSON array of its values in all of a page's rows."""
Types = dict[str, dict[str, str]]
"""For each `event_type`, the column kind of each field that is sent as text because JSON has no type for it."""

MAX_ROWS = 1000
COLUMNS_MEDIA_TYPE = "application/vnd.lumen.columns+json"
"""A reader that accepts this type may get a longer page, with `columns` in place of `rows`."""


class LedgerRange(msgspec.Struct, frozen=True):
    """Consecutive ledgers, with both ends included."""

    from_ledger: int
    to_ledger: int


class Rewind(msgspec.Struct, frozen=True):
    """Tells a reader to discard rows that it has read, and to read them again."""

    ledger: Annotated[int, msgspec.Meta(description="Rows from this ledger on are void.")]
    depth: int
    """How many of the ledgers that the reader has entered are void."""
    reset: bool
    """Whether every row is void, because the table was dropped or the chain began again."""


class Page(msgspec.Struct):
    """The rows after a cursor, and how far the reader has come with them."""

    rows: list[Row]
    next_cursor: str | None
    """Where to go on from. None is the start of the feed."""
    has_more: bool
    """Whether asking again at once would move the cursor."""
    scanned_ledger: int | None
    """The newest ledger whose rows have all been sent."""
    tip_ledger: int | None
    """The newest ledger that the server has seen on the chain."""
    hole: LedgerRange | None
    """The missing ledgers that the reader has to wait for."""
    skipped: list[LedgerRange]
    """The missing ledgers that this page passed over."""
    rewind: Rewind | None
    types: Types
    hole_reason: str | None = None
    """Why `hole` is missing: `unrequested`, `filling` or `stale`."""


# This is the order in which the fields are sent. `Page` has another, since programs can build one by position.
_PROGRESS_FIELDS = "next_cursor", "has_more", "scanned_ledger", "tip_ledger", "hole", "hole_reason", "skipped", "rewind"
PAGE_FIELDS = "rows", *_PROGRESS_FIELDS, "types"

# `PageProgress` is a page without `rows` and `types`. A stream's `progress` frame holds one. Decoding a whole page as
# one is quick, because the rows are passed over. A type checker cannot see the fields of a class that is derived.
if TYPE_CHECKING:
    PageProgress = Page
else:
    PageProgress = msgspec.defstruct(
        "PageProgress",
        [(f.name, f.type, f.default) for f in msgspec.structs.fields(Page) if f.name in _PROGRESS_FIELDS],
    )


class PageOutline(PageProgress, kw_only=True):
    """A page of either form, without `rows`. Its `columns` are left unparsed, and are None if it came as rows."""

    types: Types
    columns: Columns | None = None


def encode_page(page: Page) -> bytes:
    return msgspec.json.encode({name: getattr(page, name) for name in PAGE_FIELDS})


def encode_column_page(page: Page, columns: Columns) -> bytes:
    """Returns the JSON of the page with `columns` in place of its `rows`."""
    return msgspec.json.encode({"columns": columns} | {name: getattr(page, name) for name in PAGE_FIELDS[1:]})


def encode_progress(page: Page) -> bytes:
    """Returns the JSON of the page without its `rows` and `types`."""
    return msgspec.json.encode({name: getattr(page, name) for name in _PROGRESS_FIELDS})


def encode_frame(data: bytes, **fields: object) -> bytes:
    """Returns one Server-Sent Event, leaving out the fields that are None. `data` must have no line break."""
    head = "".join(f"{name}: {value}\n" for name, value in fields.items() if value is not None)
    return head.encode() + b"data: " + data + b"\n\n"


def decode_frame(frame: bytes) -> dict[str, str]:
    """Returns the fields of one Server-Sent Event by name, `data` among them."""
    lines = (line.partition(": ") for line in frame.decode(errors="replace").split("\n"))
    return {name: value for name, _, value in lines}


def frame_context(event: str, cursor: str, query: str) -> str:
    """Returns what a frame's signature covers besides its data: its kind, its id and the canonical query string."""
    return f"{event} {cursor} {query}"


class Notice(msgspec.Struct, frozen=True, omit_defaults=True):
    """The body of a webhook delivery that reports a page's `skipped` or `rewind`, for one range of ledgers."""

    type: str
    """`feed.skipped`, `feed.rewind` or `feed.reset`."""
    table: str
    from_ledger: int
    to_ledger: int
    reason: str | None = None
    """The state of the ledgers that were skipped."""
