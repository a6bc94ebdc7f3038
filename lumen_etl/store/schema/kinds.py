"""Defines the kinds of column, and states how each one is stored, typed, shown and filtered.

The traits are plain data, so this module imports neither Polars nor the API's libraries.

To add a kind, add a member to `ColumnKind` and its entry to `_TRAITS`. Then run tests/store/test_column_kinds.py, which
fails until the kind has the code that cannot be data: a parser for filter values, and, if the kind is unlike every
other, its binary COPY format and a parser in the client. To offer it to plugins, add it to `lumen_etl.plugin`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, StrEnum, auto
from typing import Any, Literal


class ColumnKind(StrEnum):
    """What a column holds. The values are stored in table specs and dumps, and sent to clients, so they are fixed."""

    TEXT = "text"
    ADDRESS = "address"
    AMOUNT = "amount"
    INTEGER = "integer"
    FLOAT = "float"
    BOOLEAN = "boolean"
    TIMESTAMP = "timestamp"
    JSON = "json"
    BYTES = "bytes"
    # Plugins cannot declare the kinds below. Only the shared columns and the raw tables use them.
    LEDGER = "ledger"
    HASH = "hash"
    BYTES_LIST = "bytes_list"
    DECODED = "decoded"

    @property
    def traits(self) -> "KindTraits":
        return _TRAITS[self]


class JsonForm(Enum):
    """How a value is written in the API's JSON."""

    PLAIN = auto()
    """As the JSON string, number or boolean that it is."""
    DOCUMENT = auto()
    """The value is itself JSON, and is embedded as it is."""
    DECIMAL = auto()
    """As a string of digits, because most JSON parsers round a large number."""
    ISO_TIME = auto()
    HEX = auto()
    BASE64 = auto()
    BASE64_LIST = auto()


PolarsType = Literal["String", "Int32", "Int64", "Int128", "Float64", "Boolean", "Datetime", "Binary", "List(Binary)"]
PolarsFamily = Literal["integers", "numbers", "datetimes", "categories"]


@dataclass(frozen=True, kw_only=True)
class KindTraits:
    """What the store, the pipeline and the API need to know about one kind of column."""

    # PostgreSQL.
    sql_type: str
    """The column's type in the stored table."""
    view_conversion: tuple[str, str] | None = None
    """The type in the table's view, and the SQL that converts `{}` to it. None if the view shows the stored value."""
    keeps_bytes: bool = True
    """Whether PostgreSQL returns exactly the bytes that it was sent, so that a row's digest can be checked."""

    # Polars.
    polars_type: PolarsType
    """The type in a frame. A dump's Parquet files have it too, except that they hold hashes and amounts as text."""
    cast_from: PolarsFamily | None = None
    """Other types that a plugin may return for the column, because they convert to it."""

    # The API.
    json_form: JsonForm
    python_type: Any
    """The annotation from which OpenAPI describes the value in a response."""
    graphql_type: str
    filter_schema: Mapping[str, Any]
    """The JSON Schema of a filter's value. An empty schema allows any JSON."""
    has_range_filters: bool = False
    """Whether the column gets `min_` and `max_` filters."""
    is_sortable: bool = False
    """Whether a latest table can be paged in this column's order, given an index."""
    is_locatable: bool = False
    """Whether an append table keeps locators of the column's values when the column leads an index."""

    @property
    def view_type(self) -> str:
        return self.view_conversion[0] if self.view_conversion else self.sql_type

    @property
    def view_sql(self) -> str:
        """The SQL that gives the view's value, with `{}` in place of the stored one."""
        return self.view_conversion[1] if self.view_conversion else "{}"

    @property
    def is_json(self) -> bool:
        return self.json_form is JsonForm.DOCUMENT

    @property
    def is_read_as_text(self) -> bool:
        """Whether queries select the value as text. That spares a parse, and no Parquet number holds every amount."""
        return self.json_form in (JsonForm.DECIMAL, JsonForm.DOCUMENT)

    @property
    def is_parsed_by_client(self) -> bool:
        """Whether the feed names the kind to its readers, so that they can turn the JSON back into a typed value."""
        return self.json_form in (JsonForm.DECIMAL, JsonForm.ISO_TIME, JsonForm.BASE64, JsonForm.BASE64_LIST)


_TRAITS = {
    ColumnKind.TEXT: KindTraits(
        sql_type="text",
        polars_type="String",
        cast_from="categories",
        json_form=JsonForm.PLAIN,
        python_type=str,
        graphql_type="String",
        filter_schema={"type": "string"},
        is_locatable=True,
    ),
    ColumnKind.ADDRESS: KindTraits(
        sql_type="text",
        polars_type="String",
        json_form=JsonForm.PLAIN,
        python_type=str,
        graphql_type="String",
        filter_schema={"type": "string"},
        is_locatable=True,
    ),
    # An amount too large for Int128, such as a u256, travels through frames as a String of digits.
    ColumnKind.AMOUNT: KindTraits(
        sql_type="numeric",
        keeps_bytes=False,
        polars_type="Int128",
        json_form=JsonForm.DECIMAL,
        python_type=str,
        graphql_type="String",
        filter_schema={"type": ["string", "integer"], "pattern": "^-?[0-9]+$"},
        has_range_filters=True,
        is_sortable=True,
    ),
    ColumnKind.INTEGER: KindTraits(
        sql_type="int8",
        polars_type="Int64",
        cast_from="integers",
        json_form=JsonForm.PLAIN,
        python_type=int,
        graphql_type="Long",
        filter_schema={"type": "integer"},
        has_range_filters=True,
        is_sortable=True,
    ),
    ColumnKind.FLOAT: KindTraits(
        sql_type="float8",
        polars_type="Float64",
        cast_from="numbers",
        json_form=JsonForm.PLAIN,
        python_type=float,
        graphql_type="Float",
        filter_schema={"type": "number"},
        has_range_filters=True,
        is_sortable=True,
    ),
    ColumnKind.BOOLEAN: KindTraits(
        sql_type="bool",
        polars_type="Boolean",
        json_form=JsonForm.PLAIN,
        python_type=bool,
        graphql_type="Boolean",
        filter_schema={"type": "boolean"},
    ),
    ColumnKind.TIMESTAMP: KindTraits(
        sql_type="timestamptz",
        polars_type="Datetime",
        cast_from="datetimes",
        json_form=JsonForm.ISO_TIME,
        python_type=datetime,
        graphql_type="DateTime",
        filter_schema={"type": "string", "format": "date-time"},
        has_range_filters=True,
        is_sortable=True,
    ),
    ColumnKind.JSON: KindTraits(
        sql_type="jsonb",
        keeps_bytes=False,
        polars_type="String",
        json_form=JsonForm.DOCUMENT,
        python_type=Any,
        graphql_type="JSON",
        filter_schema={},
    ),
    ColumnKind.BYTES: KindTraits(
        sql_type="bytea",
        polars_type="Binary",
        json_form=JsonForm.BASE64,
        python_type=str,
        graphql_type="String",
        filter_schema={"type": "string"},
    ),
    ColumnKind.LEDGER: KindTraits(
        sql_type="int4",
        polars_type="Int32",
        json_form=JsonForm.PLAIN,
        python_type=int,
        graphql_type="Int",
        filter_schema={"type": "integer"},
        has_range_filters=True,
    ),
    ColumnKind.HASH: KindTraits(
        sql_type="bytea",
        view_conversion=("text", "encode({}, 'hex')"),
        polars_type="Binary",
        json_form=JsonForm.HEX,
        python_type=str,
        graphql_type="String",
        filter_schema={"type": "string"},
    ),
    ColumnKind.BYTES_LIST: KindTraits(
        sql_type="bytea[]",
        polars_type="List(Binary)",
        json_form=JsonForm.BASE64_LIST,
        python_type=list[str],
        graphql_type="JSON",
        filter_schema={},
    ),
    # This is JSON from our own decoder. It is stored as text, which PostgreSQL loads without parsing it.
    ColumnKind.DECODED: KindTraits(
        sql_type="text",
        view_conversion=("jsonb", "{}::jsonb"),
        polars_type="String",
        json_form=JsonForm.DOCUMENT,
        python_type=Any,
        graphql_type="JSON",
        filter_schema={},
    ),
}
