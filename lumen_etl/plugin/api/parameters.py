"""Defines the models of a request's parameters. A limit out of range is clamped, and a wrong type is refused."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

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

from lumen_etl.chain.addresses import is_address, is_contract
from lumen_etl.chain.ranges import FIRST_LEDGER, LAST_LEDGER
from lumen_etl.plugin.api.errors import BadRequestError
from lumen_etl.plugin.api.page_cursors import KeyCursor, parse_cursor
from lumen_etl.store.read.paging import RowPosition

MAX_LIMIT = 1000
MAX_OFFSET = 10_000
_TEXT = WithJsonSchema({"type": "string"})


def _checked_time_text(text: object) -> str:
    if not isinstance(text, str) or not re.match(r"\d{4}-\d\d-\d\d[Tt ]", text):
        raise ValueError("not an RFC 3339 time, such as 2026-06-19T00:22:11Z")
    return re.sub(r"(?<=:\d\d)(\.\d+)? (?=\d\d:\d\d$)", r"\1+", text)  # An unescaped + arrives as a space.


def _in_utc(time: datetime) -> datetime:
    try:
        return time.astimezone(UTC)
    except OverflowError:
        raise ValueError("the time is out of range") from None


def checked_contract(contract: str) -> str:
    """Returns the contract id, or raises BadRequestError if it is not one."""
    if not is_contract(contract):
        raise BadRequestError("invalid contract id: expected a C… strkey with a valid checksum")
    return contract


def checked_address(address: str) -> str:
    """Returns the address, or raises BadRequestError if it is not one."""
    if not is_address(address):
        raise BadRequestError("invalid address: expected a strkey, such as G… or C…, with a valid checksum")
    return address


def clamped(highest: int) -> AfterValidator:
    """Returns a validator that moves a number into the range from 1 to `highest`."""
    return AfterValidator(lambda limit: min(max(limit, 1), highest))


Limit = Annotated[int, clamped(MAX_LIMIT), Field(description=f"Clamped to 1-{MAX_LIMIT}.")]
Time = Annotated[AwareDatetime, BeforeValidator(_checked_time_text), AfterValidator(_in_utc)]
Cursor = Annotated[
    RowPosition | KeyCursor | None,
    PlainValidator(parse_cursor),
    _TEXT,
    Field(description="The page before's `next_cursor`."),
]
ContractId = Annotated[str, AfterValidator(checked_contract)]
Address = Annotated[str, AfterValidator(checked_address)]
AsOf = Annotated[int | None, Field(ge=FIRST_LEDGER - 1, le=LAST_LEDGER, description="As of the end of this ledger.")]


class Parameters(BaseModel):
    """The base of every model of parameters. The docstring under a field describes it to callers."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class LedgerBounds(Parameters):
    from_ledger: int | None = None
    to_ledger: int | None = None

    @model_validator(mode="after")
    def _check_ledgers(self) -> Self:
        if self.from_ledger is not None and self.to_ledger is not None and self.from_ledger > self.to_ledger:
            raise ValueError("from_ledger is after to_ledger")
        return self


class TimeBounds(Parameters):
    since: Time | None = None
    until: Time | None = None

    @model_validator(mode="after")
    def _check_times(self) -> Self:
        if self.since and self.until and self.since > self.until:
            raise ValueError("since is after until")
        return self


class Filtered(Parameters):
    """Every name that is not one of its fields is a filter, which is checked when the table is read."""

    model_config = ConfigDict(extra="allow")

    @property
    def column_filters(self) -> dict[str, Any]:
        """The values of the filters, by name."""
        assert self.model_extra is not None
        return self.model_extra


class Paging(Filtered, TimeBounds, LedgerBounds):
    """The parameters of a page of any table: its size, start, order and filters."""

    limit: Limit = 50
    offset: Annotated[int, AfterValidator(lambda offset: max(offset, 0))] = 0
    after: Cursor = None
    order: Literal["asc", "desc"] | None = None
    """Descending unless given, except by key."""
    sort: str | None = None
    """For a latest table: `key`, which is the default, `ledger`, or an indexed number such as a balance's `amount`."""

    @model_validator(mode="after")
    def _check_paging(self) -> Self:
        if self.after:
            self.offset = 0
        if self.offset > MAX_OFFSET:
            raise ValueError(f"offset is over {MAX_OFFSET}; page with `after` instead")
        return self


class AsOfPaging(Paging):
    """The parameters of a page of keys, with their values as of a ledger or as last known."""

    limit: Limit = 100
    ledger: AsOf = None
