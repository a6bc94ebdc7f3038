"""Lists the names by which a table can be filtered, such as `amount`, `min_amount`, `since` and `topic0`."""

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple

from lumen_api.extensions import filter_rules_of
from lumen_api.filters.values import MAX_VALUES
from lumen_etl.store.locators import locator_index
from lumen_etl.store.schema.columns import Column
from lumen_etl.store.schema.kinds import ColumnKind
from lumen_etl.store.schema.tables import EVENTS, TableSpec

# These are parameters of pages and of the feed. A column with such a name is filtered as `name_`.
RESERVED = {"limit", "offset", "after", "first", "order", "sort", "from_ledger", "to_ledger", "since", "until"}
RESERVED |= {"ledger", "cursor", "table", "where", "filters", "fields", "wait", "signed", "from_start"}
RESERVED |= {"row_id", "labels", "event_type"}


class Operator(Enum):
    """How a filter compares its column with the values that it is given."""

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


class FilterField(NamedTuple):
    """What one filter name means: an operator and the column that it applies to."""

    operator: Operator
    column: Column


@lru_cache(maxsize=256)
def fields_of(spec: TableSpec) -> Mapping[str, FilterField]:
    """Returns the table's filters by name. A column's name takes precedence over a derived filter of the same name."""
    hidden = {"position"} if spec.name == EVENTS.name else {"position", "created_at"}
    columns = [column for column in spec.view_columns if column.name not in hidden]
    fields = {column.name: FilterField(Operator.EQUALS, column) for column in columns}
    for name, field in _derived_fields(spec, {column.name: column for column in columns}):
        is_range = field.operator in (Operator.AT_LEAST, Operator.AT_MOST) and name.startswith(("min_", "max_"))
        fields.setdefault(f"{name}_" if is_range and name in fields else name, field)
    return fields


def _derived_fields(spec: TableSpec, columns: Mapping[str, Column]) -> Iterator[tuple[str, FilterField]]:
    """Yields the filters other than the columns' names: aliases, bounds, and the topics and parameters of events."""
    for name, column in columns.items():
        if short := _short_name(spec, name):
            yield short, FilterField(Operator.EQUALS, column)
        if name in RESERVED and (column in spec.declared_columns) and spec.name != EVENTS.name:
            yield f"{name}_", FilterField(Operator.EQUALS, column)
        if column.traits.has_range_filters:
            yield f"min_{name}", FilterField(Operator.AT_LEAST, column)
            yield f"max_{name}", FilterField(Operator.AT_MOST, column)
    yield "from_ledger", FilterField(Operator.AT_LEAST, columns["ledger"])
    yield "to_ledger", FilterField(Operator.AT_MOST, columns["ledger"])
    yield "since", FilterField(Operator.AT_LEAST, columns["ledger_closed_at"])
    yield "until", FilterField(Operator.AT_MOST, columns["ledger_closed_at"])
    if spec.name == EVENTS.name:
        for index in range(locator_index.LOCATED_TOPICS):
            topic = Column(f"topic{index}", ColumnKind.JSON, "That decoded topic, as plain text or as JSON.")
            yield topic.name, FilterField(Operator.TOPIC, topic)
        param = Column("param", ColumnKind.JSON, "A JSON object of parameter values, or one that `enriched` contains.")
        yield param.name, FilterField(Operator.PARAM, param)
        successful = Column(
            "successful_only", ColumnKind.BOOLEAN, "Only events known to be of a successful transaction."
        )
        yield successful.name, FilterField(Operator.SUCCESSFUL_ONLY, successful)


def _short_name(spec: TableSpec, column: str) -> str | None:
    """Returns the alias of a column, or None. Most aliases are Lumenqraph's names for the same filters."""
    lumenqraph_names = {"from_addr": "from", "to_addr": "to", "event_kind": "kind"}
    return filter_rules_of(spec).aliases.get(column) or lumenqraph_names.get(column)


def muxed_id_column(spec: TableSpec, address_column: str) -> str | None:
    """Returns the column that holds the id of a muxed address, as `to_muxed_id` does for `to_addr`, or None."""
    name = f"{address_column.removesuffix('_addr')}_muxed_id"
    return name if (name, ColumnKind.TEXT) in spec.shape else None


def json_schemas(spec: TableSpec, *, for_query: bool) -> dict[str, dict[str, Any]]:
    """Returns each filter's JSON Schema. With `for_query`, values always form an array and JSON is given as text."""
    schemas = {}
    for name, (operator, column) in fields_of(spec).items():
        schema = dict(column.traits.filter_schema) or ({"type": "string"} if for_query else {})
        if operator.takes_several:
            several = {"type": "array", "items": schema, "minItems": 1, "maxItems": MAX_VALUES}
            schema = several if for_query else {"anyOf": [schema, several]}
        described = {
            Operator.AT_LEAST: f"The least `{column.name}`, included.",
            Operator.AT_MOST: f"The greatest `{column.name}`, included.",
        }.get(operator, column.description if name == column.name else f"The same as `{column.name}`.")
        schemas[name] = schema | {"description": described}
    return schemas
