"""Query parameters. An out-of-range limit is clamped, a value of the wrong type is refused, the unknown ignored."""

import base64
import binascii
import re
from contextlib import suppress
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

from lumen_api.errors import BadRequestError
from lumen_etl.addresses import is_address, is_contract
from lumen_etl.positions import format_id, parse_id
from lumen_etl.ranges import FIRST_LEDGER, LAST_LEDGER
from lumen_etl.store.paging import Place

MAX_LIMIT = 1000
MAX_OFFSET = 10_000
_CURSOR = re.compile(r"([0-9]+)[:|]([0-9-]+)(?::([0-9]{1,6}))?")
_TEXT = WithJsonSchema({"type": "string"})


def _cursor(given: object) -> Place | None:
    if given is None or given == "":
        return None
    text = str(given)
    if ":" not in text:
        with suppress(binascii.Error, ValueError):
            text = base64.b64decode(text.replace(" ", "+"), validate=True).decode()
    match = _CURSOR.fullmatch(text)
    if not match or (place := parse_id(match[2])) is None or str(place[0]) != match[1]:
        raise ValueError("not a cursor; pass the next_cursor of the page before")
    return Place(*place, int(match[3] or 0))


def format_cursor(place: Place | None) -> str | None:
    if place is None:
        return None
    return f"{place.ledger}:{format_id(place.ledger, place.position)}" + (f":{place.served}" if place.served else "")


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
Cursor = Annotated[Place | None, PlainValidator(_cursor), _TEXT, Field(description="The page before's `next_cursor`.")]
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


class Paging(LedgerBounds):
    """A field named `by_COLUMN` keeps the rows that have its value in that column."""

    limit: Limit = 50
    offset: Annotated[int, AfterValidator(lambda offset: max(offset, 0))] = 0
    after: Cursor = None
    since: Time | None = None
    until: Time | None = None

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.after:
            self.offset = 0
        if self.offset > MAX_OFFSET:
            raise ValueError(f"offset is over {MAX_OFFSET}; page with `after` instead")
        if self.since and self.until and self.since > self.until:
            raise ValueError("since is after until")
        return self


class EventFilters(Paging):
    event_name: str | None = None
    param: JsonObject = None
    """A JSON object of parameter values, or one that `enriched` contains."""
    topic0: str | None = None
    topic1: str | None = None
    topic2: str | None = None
    topic3: str | None = None
    successful_only: bool = False


class TransferFilters(Paging):
    by_from_addr: str | None = Field(None, alias="from")
    by_to_addr: str | None = Field(None, alias="to")


class SwapFilters(Paging):
    by_sender: str | None = Field(None, alias="sender")
    by_sell_token: str | None = Field(None, alias="sell_token")
    by_buy_token: str | None = Field(None, alias="buy_token")
    by_protocol: str | None = Field(None, alias="protocol")
    by_verified: bool | None = Field(None, alias="verified")


class NftFilters(TransferFilters):
    by_event_kind: Literal["mint", "transfer", "burn"] | None = Field(None, alias="kind")
    by_token_id: str | None = Field(None, alias="token_id")


class LiquidityFilters(Paging):
    by_event_kind: Literal["add", "remove"] | None = Field(None, alias="kind")
    by_provider: str | None = Field(None, alias="provider")


class TransactionFilters(Parameters):
    limit: Limit = 100
    successful_only: bool = False


class ContractPaging(Parameters):
    limit: Limit = 100
    after: str | None = None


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
