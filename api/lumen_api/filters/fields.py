"""The names by which a table can be filtered."""

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple

from lumen_api.filters.values import MAX_VALUES
from lumen_etl.store import locators
from lumen_etl.store.schema import shown_columns
from lumen_etl.store.tables import EVENTS, Column, Kind, TableSpec

# The parameters of pages and of the feed. A column with such a name is filtered as `name_`.
RESERVED = {"limit", "offset", "after", "first", "order", "sort", "from_ledger", "to_ledger", "since", "until"}
RESERVED |= {"ledger", "cursor", "table", "where", "filters", "fields", "wait", "signed", "from_start"}
RESERVED |= {"row_id", "labels", "event_type"}
_RANGED_KINDS = (Kind.AMOUNT, Kind.INTEGER, Kind.FLOAT, Kind.TIMESTAMP, Kind.LEDGER)
_JSON_TYPES: dict[Kind, dict[str, Any]] = {
    Kind.AMOUNT: {"type": ["string", "integer"], "pattern": "^-?[0-9]+$"},
    Kind.INTEGER: {"type": "integer"},
    Kind.LEDGER: {"type": "integer"},
    Kind.FLOAT: {"type": "number"},
    Kind.BOOLEAN: {"type": "boolean"},
    Kind.TIMESTAMP: {"type": "string", "format": "date-time"},
}


class Operator(Enum):
    EQUALS = auto()
    AT_LEAST = auto()
    AT_MOST = auto()
    # These are for events only.
    TOPIC = auto()
    PARAM = auto()
    SUCCESSFUL_ONLY = auto()

    @property
    def takes_several(self) -> bool:
        return self in (Operator.EQUALS, Operator.TOPIC, Operator.PARAM)


class Field(NamedTuple):
    operator: Operator
    column: Column


@lru_cache(maxsize=256)
def fields_of(spec: TableSpec) -> Mapping[str, Field]:
    """By name. A column's own name wins over any other meaning."""
    hidden = {"position"} if spec.name == EVENTS.name else {"position", "created_at"}
    columns = [column for column in shown_columns(spec) if column.name not in hidden]
    fields = {column.name: Field(Operator.EQUALS, column) for column in columns}
    for name, field in _derived(spec, {column.name: column for column in columns}):
        is_range = field.operator in (Operator.AT_LEAST, Operator.AT_MOST) and name.startswith(("min_", "max_"))
        fields.setdefault(f"{name}_" if is_range and name in fields else name, field)
    return fields


def _derived(spec: TableSpec, columns: Mapping[str, Column]) -> Iterator[tuple[str, Field]]:
    for name, column in columns.items():
        if short := _short_name(spec, name):
            yield short, Field(Operator.EQUALS, column)
        if name in RESERVED and (column in spec.own_columns) and spec.name != EVENTS.name:
            yield f"{name}_", Field(Operator.EQUALS, column)
        if column.kind in _RANGED_KINDS:
            yield f"min_{name}", Field(Operator.AT_LEAST, column)
            yield f"max_{name}", Field(Operator.AT_MOST, column)
    yield "from_ledger", Field(Operator.AT_LEAST, columns["ledger"])
    yield "to_ledger", Field(Operator.AT_MOST, columns["ledger"])
    yield "since", Field(Operator.AT_LEAST, columns["ledger_closed_at"])
    yield "until", Field(Operator.AT_MOST, columns["ledger_closed_at"])
    if spec.name == EVENTS.name:
        for index in range(locators.LOCATED_TOPICS):
            topic = Column(f"topic{index}", Kind.JSON, "That decoded topic, as plain text or as JSON.")
            yield topic.name, Field(Operator.TOPIC, topic)
        param = Column("param", Kind.JSON, "A JSON object of parameter values, or one that `enriched` contains.")
        yield param.name, Field(Operator.PARAM, param)
        successful = Column("successful_only", Kind.BOOLEAN, "Only events known to be of a successful transaction.")
        yield successful.name, Field(Operator.SUCCESSFUL_ONLY, successful)


def _short_name(spec: TableSpec, column: str) -> str | None:
    """Lumenqraph's spelling of a column, and `token` for the contract of a balance."""
    if column == "contract_id":
        return "token" if spec.name in ("balances", "balance_changes") else None
    return {"from_addr": "from", "to_addr": "to", "event_kind": "kind"}.get(column)


def muxed_id_column(spec: TableSpec, address_column: str) -> str | None:
    """The column that holds the id when the address in the other was muxed, as `to_muxed_id` does for `to_addr`."""
    name = f"{address_column.removesuffix('_addr')}_muxed_id"
    return name if (name, Kind.TEXT) in spec.shape else None


def json_schemas(spec: TableSpec, *, for_query: bool) -> dict[str, dict[str, Any]]:
    """Each filter's JSON Schema. In a query, several values are an array, and JSON is given as text."""
    schemas = {}
    for name, (operator, column) in fields_of(spec).items():
        is_json = column.kind in (Kind.JSON, Kind.DECODED, Kind.BYTES_LIST) and not for_query
        schema = {} if is_json else _JSON_TYPES.get(column.kind, {"type": "string"})
        if operator.takes_several:
            several = {"type": "array", "items": schema, "minItems": 1, "maxItems": MAX_VALUES}
            schema = several if for_query else {"anyOf": [schema, several]}
        described = {
            Operator.AT_LEAST: f"The least `{column.name}`, included.",
            Operator.AT_MOST: f"The greatest `{column.name}`, included.",
        }.get(operator, column.description if name == column.name else f"The same as `{column.name}`.")
        schemas[name] = schema | {"description": described}
    return schemas
