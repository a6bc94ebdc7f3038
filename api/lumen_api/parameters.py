"""Query parameters. An out-of-range limit is clamped, a value of the wrong type is refused, the unknown ignored."""

import base64
import binascii
import re
from contextlib import suppress
from typing import Annotated, Any, Self, TypeVar

import msgspec
from flask import request
from pydantic import AfterValidator, AwareDatetime, BaseModel, BeforeValidator, Field, ValidationError, model_validator

from lumen_api.errors import BadRequestError
from lumen_etl.addresses import is_contract
from lumen_etl.positions import format_id, parse_id
from lumen_etl.store.paging import Place

M = TypeVar("M", bound=BaseModel)

MAX_LIMIT = 1000
MAX_OFFSET = 10_000


def _cursor(text: str) -> Place | None:
    if not text:
        return None
    ledger, _, row_id = text.partition(":")
    if not row_id:
        with suppress(binascii.Error, ValueError):
            ledger, _, row_id = base64.b64decode(text.replace(" ", "+"), validate=True).decode().partition("|")
    if (place := parse_id(row_id)) is None or str(place[0]) != ledger:
        raise ValueError("not a cursor; pass the next_cursor of the page before")
    return place


def format_cursor(place: Place | None) -> str | None:
    return f"{place[0]}:{format_id(*place)}" if place else None


def _rfc3339(text: str) -> str:
    if not re.match(r"\d{4}-\d\d-\d\d[Tt ]", text):
        raise ValueError("not an RFC 3339 time, such as 2026-06-19T00:22:11Z")
    return re.sub(r"(?<=:\d\d)(\.\d+)? (?=\d\d:\d\d$)", r"\1+", text)  # An unescaped + arrives as a space.


def _json_object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.MsgspecError, RecursionError):
        raise ValueError("not a JSON object") from None


Limit = Annotated[int, AfterValidator(lambda limit: min(max(limit, 1), MAX_LIMIT))]
Time = Annotated[AwareDatetime, BeforeValidator(_rfc3339)]


class Paging(BaseModel):
    limit: Limit = 50
    offset: Annotated[int, AfterValidator(lambda offset: max(offset, 0))] = 0
    after: Annotated[Place | None, BeforeValidator(_cursor)] = None

    @model_validator(mode="after")
    def _settle_offset(self) -> Self:
        if self.after:
            self.offset = 0
        if self.offset > MAX_OFFSET:
            raise ValueError(f"offset is over {MAX_OFFSET}; page with `after` instead")
        return self


class EventFilters(Paging):
    event_name: str | None = None
    param: Annotated[dict[str, Any] | None, BeforeValidator(_json_object)] = None
    from_ledger: int | None = None
    to_ledger: int | None = None
    since: Time | None = None
    until: Time | None = None
    topic0: str | None = None
    topic1: str | None = None
    topic2: str | None = None
    topic3: str | None = None
    successful_only: bool = False

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        if self.from_ledger is not None and self.to_ledger is not None and self.from_ledger > self.to_ledger:
            raise ValueError("from_ledger is after to_ledger")
        if self.since and self.until and self.since > self.until:
            raise ValueError("since is after until")
        return self


class TransferFilters(Paging):
    from_addr: str | None = Field(None, alias="from")
    to_addr: str | None = Field(None, alias="to")


class TransactionFilters(BaseModel):
    limit: Limit = 100
    successful_only: bool = False


class ContractPaging(BaseModel):
    limit: Limit = 100
    after: str | None = None


def parsed(model: type[M]) -> M:
    try:
        return model.model_validate(request.args.to_dict())
    except ValidationError as error:
        problem = error.errors()[0]
        name = f"{problem['loc'][0]}: " if problem["loc"] else ""
        raise BadRequestError(name + problem["msg"].removeprefix("Value error, ")) from None


def checked_contract(contract: str) -> str:
    if not is_contract(contract):
        raise BadRequestError("invalid contract id: expected a C… strkey with a valid checksum")
    return contract
