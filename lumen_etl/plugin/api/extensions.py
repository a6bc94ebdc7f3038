"""Defines what a plugin can return from the hook `extend_api`. Each class describes one addition to the API."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from pydantic import BaseModel

from lumen_etl.plugin.api.listings import ListCoverage, Listing, Row
from lumen_etl.plugin.api.panels import (
    AccountSection,
    AccountTab,
    ContractSection,
    ContractTab,
    HomeSection,
    SearchSection,
    TransactionSection,
)
from lumen_etl.plugin.api.parameters import Parameters
from lumen_etl.plugin.api.reading import RowFinder, TableReader
from lumen_etl.xdr.details.codes import enum_names


@dataclass(frozen=True)
class TableRoute:
    """A GET route that lists a table, with the paging, filters and coverage headers that every table has.

    `<contract_id>` in the path selects that contract's rows. `<address>` selects the rows that have the address in
    any one of `address_columns`.
    """

    path: str
    table: str
    summary: str
    address_columns: Sequence[str] = ()
    is_array: bool = False
    """The reply is a bare array unless `after` is given, as some of Lumenqraph's routes are."""
    tag: str = "Tables"
    """The heading that the OpenAPI document puts the route under."""

    def __post_init__(self) -> None:
        variables = set(re.findall("<([^>]*)>", self.path))
        if not variables <= {"contract_id", "address"}:
            raise ValueError(f"{self.path}: a TableRoute's path can hold only <contract_id> and <address>")
        if ("address" in variables) != bool(self.address_columns):
            raise ValueError(f"{self.path}: <address> in the path and address_columns go together")


class Reply(NamedTuple):
    """A JSON body, with the coverage to report in the reply's headers."""

    body: Any
    coverage: ListCoverage


RouteHandler = Callable[..., Row | Listing | Reply]


@dataclass(frozen=True)
class Route:
    """A GET route with a handler of its own. `@route` makes one."""

    paths: Sequence[str]
    handler: RouteHandler
    parameters: type[Parameters]
    response: type[BaseModel] | None
    filtered_table: str | None
    tag: str


def route(
    *paths: str,
    parameters: type[Parameters] = Parameters,
    response: type[BaseModel] | None = None,
    filtered_table: str | None = None,
    tag: str = "Plugins",
) -> Callable[[RouteHandler], Route]:
    """Declares a GET route, whose summary is the docstring of the function below it.

    The function takes a `TableReader`, the query as a `parameters` model, and the path's variables by name. The other
    arguments only fill in the OpenAPI document: `response` is the model of the body, `filtered_table` is the table
    whose filters the route takes, and `tag` is the route's heading.
    """
    return lambda handler: Route(paths, handler, parameters, response, filtered_table, tag)


@dataclass(frozen=True)
class TableTool:
    """The MCP tool `query_TABLE`, which gives a page of one contract's rows and takes the table's filters."""

    table: str
    description: str


@dataclass(frozen=True)
class Tool:
    """An MCP tool with a handler of its own. `@tool` makes one."""

    name: str
    description: str
    handler: Callable[[TableReader, Any], Row]
    arguments: type[Parameters]
    filtered_table: str | None


def tool(
    arguments: type[Parameters] = Parameters, *, filtered_table: str | None = None
) -> Callable[[Callable[[TableReader, Any], Row]], Tool]:
    """Declares a read-only MCP tool, which gets its name and description from the function below it.

    The function takes a `TableReader` and an `arguments` model. The tool's schema also lists the filters of
    `filtered_table`, which reach the function if the model is a `Paging`.
    """
    return lambda handler: Tool(handler.__name__, inspect.getdoc(handler) or "", handler, arguments, filtered_table)


@dataclass(frozen=True)
class GraphQLField:
    """A field of GraphQL's `Query` that returns a list of rows. Their keys are turned into camel case."""

    name: str
    row_type: str
    """The name of the rows' type."""
    row_fields: str
    """That type's fields in GraphQL's schema language, such as `ledger: Int! amount: String`."""
    resolve: Callable[[TableReader, Row, Row], list[Row] | Listing]
    """Takes a reader, the field's own arguments that are not null, and the filters by their names in REST."""
    arguments: Mapping[str, str] = field(default_factory=dict)
    """The type of each of the field's own arguments, by name."""
    filtered_table: str | None = None
    """The table whose filters become further arguments."""
    excluded_filters: Collection[str] = ()
    default_rows: int = 20
    """How many rows the field returns without an argument `limit` or `first`. A query's cost is counted from it."""
    max_rows: int = 200
    is_paged: bool = False
    """Whether `resolve` returns a `Listing`. The field is then a connection, with the arguments `first` and `after`."""


@dataclass(frozen=True)
class GraphQLRowType:
    """Replaces the type that GraphQL derives for a table's rows. The table's field then exists before the table."""

    table: str
    row_type: str
    row_fields: str


@dataclass(frozen=True)
class TokenSource:
    """Tells the API what tokens call themselves, so that pages can show amounts in whole tokens."""

    find: Callable[[RowFinder, Collection[str]], Mapping[str, Row]]
    """Returns `name`, `symbol`, `decimals` and `asset` for each of the contracts that it knows. `asset` must be None
    unless the contract provably is that Stellar asset's."""


class Creation(NamedTuple):
    ledger: int
    has_wasm: bool
    """False for a Stellar Asset Contract, whose asset can have events from before the contract was created."""


@dataclass(frozen=True)
class CreationSource:
    """Tells the API when a contract was created, so that a list can be complete without the ledgers before that."""

    find: Callable[[RowFinder, str], Creation | None]
    """Returns None if the creation is not indexed."""


@dataclass(frozen=True)
class OptionalRows:
    """Says that some rows of an append table come from its optional inputs.

    Where those are not indexed, a list that could have such rows is incomplete, and so is the history of their keys.
    """

    table: str
    is_optional: Callable[[Row], bool]
    """Returns whether a row came from an optional input."""
    can_occur: Callable[[RowFinder, str | None, str | None], bool]
    """Takes a reader, and the contract and the address that a list is of, or None for all."""


@dataclass(frozen=True)
class ExpiryWindow:
    """The lifetimes that one subscription is to be warned of now: those whose last ledger is from `first` to `last`."""

    first: int
    last: int
    ledger: int
    """The newest indexed ledger."""
    previous: "ExpiryWindow | None" = None
    """A window that has been searched already. What was in it, and has not changed since its ledger, can be skipped."""

    @property
    def is_late(self) -> bool:
        """Whether some ledgers went by unchecked, so that an entry can have expired without a warning."""
        return self.ledger - self.first > 1


@dataclass(frozen=True)
class ExpirySource:
    """Gives webhooks of the kind `expiry` their lifetimes, from a latest table."""

    table: str
    searches: Callable[[TableReader, str | None, ExpiryWindow], list[Row]]
    """Returns the parameters of some lists of the table, which together have a contract's rows in the window. They may
    have others too. A contract of None means all."""
    warning: Callable[[TableReader, Row, ExpiryWindow], Row | None]
    """Returns the fields of a row's warning, with `ledger_key_hash` and `live_until_ledger`, or None if none is due."""


class TextFormat(NamedTuple):
    """What a text column can hold: a regular expression for a whole value, and its description for an error."""

    pattern: str
    description: str

    @classmethod
    def one_of(cls, *choices: str) -> Self:
        return cls("|".join(map(re.escape, choices)), f"one of {', '.join(choices)}")

    @classmethod
    def of_enum(cls, name: str) -> Self:
        """Returns the format of the members of one of Stellar's XDR enums, such as `OperationType`, in snake case."""
        return cls.one_of(*enum_names(name).values())


@dataclass(frozen=True, eq=False)
class FilterRules:
    """Refines the filters of an append table and its latest tables, wherever the API takes filters."""

    table: str
    formats: Mapping[str, TextFormat] = field(default_factory=dict)
    """A filter on one of these columns is refused if no row could have its value."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """A second name for the filter on each of these columns."""


ApiExtension = (
    TableRoute
    | Route
    | TableTool
    | Tool
    | GraphQLField
    | GraphQLRowType
    | ContractTab
    | ContractSection
    | AccountTab
    | AccountSection
    | TransactionSection
    | HomeSection
    | SearchSection
    | TokenSource
    | CreationSource
    | OptionalRows
    | ExpirySource
    | FilterRules
)
