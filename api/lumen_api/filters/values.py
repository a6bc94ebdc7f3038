"""Parses the values of a filter, and refuses those that no row can have."""

import base64
import binascii
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from pydantic import BeforeValidator, Field, TypeAdapter

from lumen_api.extensions import filter_rules_of
from lumen_api.http.errors import BadRequestError
from lumen_api.http.parameters import Time
from lumen_etl.chain.addresses import is_address, is_contract
from lumen_etl.chain.positions import parse_id
from lumen_etl.chain.ranges import LAST_LEDGER
from lumen_etl.plugin.api import TextFormat
from lumen_etl.store.read.paging import is_storable
from lumen_etl.store.schema.columns import Column
from lumen_etl.store.schema.kinds import ColumnKind
from lumen_etl.store.schema.tables import RAW_TABLES, TableSpec
from lumen_etl.xdr.details.codes import call_codes

MAX_VALUES = 100

# What the raw tables' text columns can hold. Plugins declare the same for their own tables.
_RAW_FORMATS = {
    "events": {"event_type": TextFormat.one_of("contract", "system", "diagnostic")},
    "storage_changes": {
        "change_type": TextFormat.one_of("created", "updated", "restored", "removed", "evicted"),
        "durability": TextFormat.one_of("persistent", "temporary"),
    },
    "trades": {"venue": TextFormat.one_of("order_book", "pool")},
    "transactions": {
        "memo_type": TextFormat.one_of("none", "text", "id", "hash", "return"),
        "result_code": TextFormat.of_enum("TransactionResultCode"),
    },
    "calls": {"result_code": TextFormat.one_of(*call_codes().values())},
}


def listed(name: str, given: Any) -> list[Any]:
    """Returns the value or values of the filter `name` as a list.

    Raises for too few, too many, null or invalid text.
    """
    values = given if isinstance(given, list) else [given]
    if not 0 < len(values) <= MAX_VALUES or None in values:
        raise BadRequestError(f"{name[:40]}: expected a value, or a list of 1 to {MAX_VALUES}")
    if not all(is_storable(value) for value in values if isinstance(value, str)):
        raise BadRequestError(f"{name[:40]}: holds a NUL or is not valid text")
    return values


def parse(column: Column, given: Any) -> Any:
    """Returns `given` as a value of the column's type, or raises ValueError."""
    return _PARSERS[column.kind](given)


def check_possible(spec: TableSpec, column: Column, value: Any) -> None:
    """Raises ValueError if no row can have this value in the column, as with an address whose checksum is wrong."""
    if column.name == "contract_id":
        if not is_contract(value):
            raise ValueError("invalid contract id: expected a C… strkey with a valid checksum")
    elif column.kind == ColumnKind.ADDRESS:
        if not is_address(value):
            raise ValueError("invalid address: expected a strkey, such as G… or C…, with a valid checksum")
    elif column.kind == ColumnKind.LEDGER:
        if not 0 <= value <= LAST_LEDGER:
            raise ValueError("no ledger has that number")
    elif column.kind == ColumnKind.TEXT:
        formats = _RAW_FORMATS.get(spec.name, {}) if spec in RAW_TABLES else filter_rules_of(spec).formats
        if (expected := formats.get(column.name)) and not re.fullmatch(expected.pattern, value):
            raise ValueError(f"expected {expected.description}")


def parse_row_id(given: Any) -> tuple[int, int]:
    """Returns the ledger and position in the id of an event or a storage change, or raises ValueError."""
    if not isinstance(given, str) or (place := parse_id(given)) is None or place[0] > LAST_LEDGER:
        raise ValueError("not an id, which has 19 digits, a dash and 10 digits")
    return place


def _refuse_inexact_float(given: Any) -> Any:
    """Returns `given`, unless it is a float so large that it has already lost digits."""
    if isinstance(given, float) and abs(given) >= 2**53:
        raise ValueError("give so large a number as a decimal string")
    return given


def _text(given: Any) -> str:
    if type(given) not in (str, int):
        raise ValueError("expected text")
    return str(given)


def _hash(given: Any) -> bytes:
    if not isinstance(given, str) or not re.fullmatch("[0-9a-fA-F]{64}", given):
        raise ValueError("expected 64 hex digits")
    return bytes.fromhex(given)


def _bytes(given: Any) -> bytes:
    with suppress(binascii.Error, ValueError):
        return base64.b64decode(_text(given).replace(" ", "+"), validate=True)  # An unescaped + arrives as a space.
    raise ValueError("expected base64")


def _bytes_list(given: Any) -> list[bytes]:
    with suppress(msgspec.MsgspecError):
        items = given if isinstance(given, list) else msgspec.json.decode(_text(given), type=list[str])
        return list(map(_bytes, items))
    raise ValueError("expected a JSON array of base64")


def _validator(annotation: Any) -> Callable[[Any], Any]:
    return TypeAdapter(annotation).validate_python


_PARSERS: dict[ColumnKind, Callable[[Any], Any]] = {
    ColumnKind.TEXT: _text,
    ColumnKind.ADDRESS: _text,
    ColumnKind.AMOUNT: _validator(
        Annotated[int, Field(gt=-(10**200), lt=10**200), BeforeValidator(_refuse_inexact_float)]
    ),
    ColumnKind.INTEGER: _validator(
        Annotated[int, Field(ge=-(2**63), lt=2**63), BeforeValidator(_refuse_inexact_float)]
    ),
    ColumnKind.LEDGER: _validator(int),
    ColumnKind.FLOAT: _validator(Annotated[float, Field(allow_inf_nan=False)]),
    ColumnKind.BOOLEAN: _validator(bool),
    ColumnKind.TIMESTAMP: _validator(Time),
    ColumnKind.HASH: _hash,
    ColumnKind.BYTES: _bytes,
    ColumnKind.BYTES_LIST: _bytes_list,
}
