"""Parameters. An out-of-range limit is clamped, and a value of the wrong type is refused."""

import difflib
import re
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    WithJsonSchema,
    model_validator,
)

from lumen_api.http.errors import BadRequestError
from lumen_api.http.page_cursors import KeyCursor, parse_cursor
from lumen_etl.chain.addresses import is_address, is_contract
from lumen_etl.chain.ranges import FIRST_LEDGER, LAST_LEDGER
from lumen_etl.store.read.paging import RowPosition

MAX_LIMIT = 1000
MAX_OFFSET = 10_000
_TEXT = WithJsonSchema({"type": "string"})


def unknown_name(complaint: str, name: str, known: Collection[str]) -> str:
    """The complaint, with the nearest of the known names, or else all of them."""
    if nearest := difflib.get_close_matches(name[:100].lower(), known, 1):
        return f"{complaint} {name[:40]}; did you mean {nearest[0]}?"
    return f"{complaint} {name[:40]}; " + (
        f"expected one of {', '.join(sorted(set(known)))}" if known else "expected none"
    )


def _rfc3339(text: object) -> str:
    if not isinstance(text, str) or not re.match(r"\d{4}-\d\d-\d\d[Tt ]", text):
        raise ValueError("not an RFC 3339 time, such as 2026-06-19T00:22:11Z")
    return re.sub(r"(?<=:\d\d)(\.\d+)? (?=\d\d:\d\d$)", r"\1+", text)  # An unescaped + arrives as a space.


def _in_utc(time: datetime) -> datetime:
    try:
        return time.astimezone(UTC)
    except OverflowError:
        raise ValueError("the time is out of range") from None


def json_object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.MsgspecError, RecursionError):
        raise ValueError("not a JSON object") from None


def _given_object(given: object) -> dict[str, Any] | None:
    """A query has it as text, and an MCP call may have it as it is."""
    return given if given is None or isinstance(given, dict) else json_object(str(given))


def clamped(highest: int) -> AfterValidator:
    return AfterValidator(lambda limit: min(max(limit, 1), highest))


Limit = Annotated[int, clamped(MAX_LIMIT), Field(description=f"Clamped to 1-{MAX_LIMIT}.")]
Time = Annotated[AwareDatetime, BeforeValidator(_rfc3339), AfterValidator(_in_utc)]
Cursor = Annotated[
    RowPosition | KeyCursor | None,
    PlainValidator(parse_cursor),
    _TEXT,
    Field(description="The page before's `next_cursor`."),
]
JsonObject = Annotated[dict[str, Any] | None, PlainValidator(_given_object), _TEXT]
AsOf = Annotated[int | None, Field(ge=FIRST_LEDGER - 1, le=LAST_LEDGER, description="As of the end of this ledger.")]


class Parameters(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class LedgerBounds(Parameters):
    from_ledger: int | None = None
    to_ledger: int | None = None

    @model_validator(mode="after")
    def _check_ledgers(self) -> Self:
        if self.from_ledger is not None and self.to_ledger is not None and self.from_ledger > self.to_ledger:
            raise ValueError("from_ledger is after to_ledger")
        return self


class Filtered(Parameters):
    """Every name that is not one of its fields is a filter, which `Filter` checks."""

    model_config = ConfigDict(extra="allow")

    @property
    def wanted(self) -> dict[str, Any]:
        assert self.model_extra is not None
        return self.model_extra


class Paging(Filtered, LedgerBounds):
    limit: Limit = 50
    offset: Annotated[int, AfterValidator(lambda offset: max(offset, 0))] = 0
    after: Cursor = None
    since: Time | None = None
    until: Time | None = None
    order: Literal["asc", "desc"] | None = None
    """Descending unless given, except by key."""
    sort: str | None = None
    """For a latest table: `key`, which is the default, `ledger`, or an indexed number such as a balance's `amount`."""

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.after:
            self.offset = 0
        if self.offset > MAX_OFFSET:
            raise ValueError(f"offset is over {MAX_OFFSET}; page with `after` instead")
        if self.since and self.until and self.since > self.until:
            raise ValueError("since is after until")
        return self


class TransactionFilters(Filtered):
    limit: Limit = 100


class ContractPaging(Parameters):
    limit: Limit = 100
    after: str | None = None
    sort: Literal["contract_id", "event_count"] = "contract_id"
    """`event_count` lists the busiest first. A count can change between two pages, and an id cannot."""


class Call(Parameters):
    function: str
    args: Annotated[Any, WithJsonSchema({"type": ["object", "array", "null"]})] = None
    """By name or by position."""
    source_account: str | None = None
    """`G…` or `M…`. Unset, the all-zero account."""


def checked_contract(contract: str) -> str:
    if not is_contract(contract):
        raise BadRequestError("invalid contract id: expected a C… strkey with a valid checksum")
    return contract


def checked_address(address: str) -> str:
    if not is_address(address):
        raise BadRequestError("invalid address: expected a strkey, such as G… or C…, with a valid checksum")
    return address
