"""Builds the GraphQL schema: `contracts`, a connection for each table, and the fields that plugins add.

A *connection* is GraphQL's usual form of a page, with `edges` and `pageInfo`.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from ariadne import QueryType, make_executable_schema
from graphql import GraphQLError, GraphQLSchema

from lumen_api.backend import backend
from lumen_api.extensions import Extensions, by_name
from lumen_api.graphql.arguments import FilterArguments, camel
from lumen_api.graphql.cost import MAX_FIRST, page_size
from lumen_api.graphql.size import with_plain_scalars
from lumen_api.http.parameters import ContractPaging, Paging
from lumen_api.http.replies import Listing, Row
from lumen_api.queries import events, tables, transactions
from lumen_api.queries.plugin_reader import run_handler
from lumen_etl.errors import PluginError
from lumen_etl.plugin.api import GraphQLField, GraphQLRowType, NotFoundError
from lumen_etl.store.interfaces.instance_rows import takes_instances
from lumen_etl.store.schema.tables import CALLS, EVENTS, TableSpec
from lumen_etl.store.schema.view_specs import ViewSpec

_CORE_FIELDS = ("contracts", "events", "transaction")
_CORE_TYPES = """
scalar JSON
scalar DateTime
"A 64-bit integer."
scalar Long
type Query {
  "All of them, busiest first. With an argument, a page by id: `after` is the last `contractId` of the page before."
  contracts(limit: Int, after: String, sort: String): [ContractStat!]!
  "Null if the indexed ledgers do not have it, and an error if they may."
  transaction(txHash: String!): TransactionWithCalls
}
type TransactionWithCalls {
  transactionId: String! contractId: String! ledger: Int! ledgerClosedAt: DateTime! txHash: String!
  feeCharged: String sourceAccount: String feeAccount: String successful: Boolean resultCode: String
  memoType: String memo: String operationTypes: JSON
  "The tree of calls, as REST gives it." calls: JSON!
  "`complete`, `partial` or `unknown`." innerCalls: String!
  callsNextCursor: String
}
enum Order { asc desc }
type ContractStat { contractId: String! eventCount: Long! firstSeenLedger: Int lastSeenLedger: Int }
type PageInfo { hasNextPage: Boolean! endCursor: String }
"""
_CONNECTION = """
type {0}Connection {{
  edges: [{0}Edge!]! pageInfo: PageInfo!
  "Every ledger that this page spans is indexed." complete: Boolean!
  "Says how to complete the list, if that takes more than a backfill of ledgers that were never read." hint: String
}}
type {0}Edge {{ cursor: String! node: {0}! }}
"""
_EVENT_TYPE = GraphQLRowType(
    EVENTS.name,
    "Event",
    """eventId: String! contractId: String! ledger: Int! ledgerClosedAt: DateTime! eventType: String! eventName: String
    decodedTopics: JSON! decodedValue: JSON enriched: JSON txHash: String! inSuccessfulCall: Boolean""",
)


class _QueryField(NamedTuple):
    """A field of `Query`."""

    name: str
    arguments: Mapping[str, str]
    """The type of each argument, by name."""
    result_type: str
    type_definitions: str
    """The types that only this field uses, in the schema language."""
    resolve: Callable[..., Any]

    def definition(self) -> str:
        arguments = " ".join(f"{name}: {kind}" for name, kind in self.arguments.items())
        signature = f"{self.name}({arguments})" if arguments else self.name
        return f"{self.type_definitions} extend type Query {{ {signature}: {self.result_type} }}"


def _nodes(rows: list[Row]) -> list[Row]:
    """Returns the rows with their names in camel case."""
    return [{camel(name): value for name, value in row.items()} for row in with_plain_scalars(rows)]


def _connection(listing: Listing) -> Row:
    edges = [
        {"cursor": cursor, "node": node} for cursor, node in zip(listing.cursors(), _nodes(listing.rows), strict=True)
    ]
    end = listing.next_cursor or (edges[-1]["cursor"] if edges else None)
    page = {"hasNextPage": listing.next_cursor is not None, "endCursor": end}
    return {"edges": edges, "pageInfo": page, "complete": listing.coverage.is_complete, "hint": listing.coverage.hint}


def _given(arguments: Row, *names: str) -> Row:
    """Returns those of the named arguments that are not null."""
    return {name: arguments[name] for name in names if arguments.get(name) is not None}


def _resolve_contracts(*_: Any, **arguments: Any) -> list[Row]:
    given = _given(arguments, "limit", "after", "sort")
    paging = ContractPaging.model_validate({"sort": "contract_id"} | given) if given else None
    return _nodes(backend().db.read(events.contracts, paging).rows)


def _resolve_transaction(*_: Any, **arguments: Any) -> Row | None:
    try:
        return _nodes([backend().db.read(transactions.transaction, arguments["txHash"]).body])[0]
    except NotFoundError:
        return None


def _plugin_field(field: GraphQLField, specs: Mapping[str, TableSpec]) -> _QueryField:
    filters = FilterArguments(specs.get(field.filtered_table or ""), field.excluded_filters)

    def resolve(*_: Any, **arguments: Any) -> list[Row] | Row:
        given = _given(arguments, *field.arguments, "after")
        if field.is_paged:
            given["first"] = page_size(arguments.get("first"), field.default_rows, field.max_rows)
        found = run_handler(backend().db, field.resolve, given, filters.wanted(arguments))
        return _connection(found) if isinstance(found, Listing) else _nodes(found)

    node, arguments = field.row_type, {**field.arguments, **filters.types}
    row_type = f"type {node} {{ {field.row_fields} }}"
    if not field.is_paged:
        return _QueryField(field.name, arguments, f"[{node}!]!", row_type, resolve)
    arguments |= {"first": "Int", "after": "String"}
    return _QueryField(field.name, arguments, f"{node}Connection!", f"{_CONNECTION.format(node)} {row_type}", resolve)


def _table_field(name: str, row_type: GraphQLRowType, spec: TableSpec | None) -> _QueryField:
    """Returns the connection of a table. `spec` is None if the table is not created yet."""
    filters = FilterArguments(spec)

    def resolve(*_: Any, **arguments: Any) -> Row:
        given = filters.wanted(arguments) | _given(arguments, "after", "order", "sort")
        paging = Paging.model_validate(given | {"limit": page_size(arguments.get("first"), 20, MAX_FIRST)})
        return _connection(backend().db.read(tables.rows, row_type.table, None, paging))

    arguments = {"first": "Int", "after": "String", "order": "Order"}
    if spec and spec.latest_of:
        arguments["sort"] = "String"
    arguments |= filters.types or {"contractId": "String"}
    node = row_type.row_type
    definitions = f"{_CONNECTION.format(node)} type {node} {{ {row_type.row_fields} }}"
    return _QueryField(name, arguments, f"{node}Connection!", definitions, resolve)


def _derived_row_type(spec: TableSpec) -> GraphQLRowType:
    """Returns a type with a field for each of the table's columns."""
    name = camel(spec.name)
    columns = " ".join(f"{camel(column.name)}: {column.traits.graphql_type}" for column in spec.declared_columns)
    columns += " enriched: JSON" if spec == CALLS else ""
    # An instance that was fetched over RPC can be from a ledger whose time is not known. A view need not give it.
    closed_at = "DateTime" if takes_instances(spec) or isinstance(spec, ViewSpec) else "DateTime!"
    shared = f"contractId: String! ledger: Int! ledgerClosedAt: {closed_at} txHash: String"
    fields = f"{camel(spec.id_column)}: String! {shared} {columns}"
    return GraphQLRowType(spec.name, f"{name[0].upper()}{name[1:]}Row", fields)


@lru_cache(maxsize=4)
def build_schema(declared: tuple[TableSpec, ...], extensions: Extensions) -> GraphQLSchema:
    """Returns the schema for the tables that the database has now."""
    specs = {EVENTS.name: EVENTS} | {spec.name: spec for spec in declared}
    plugin_fields = by_name("GraphQL field", extensions.with_plugins(GraphQLField), attrgetter("name"), _CORE_FIELDS)
    fields = [_plugin_field(field, specs) for field in plugin_fields.values()]
    # A table whose row type is written out has its field even before the table exists, as Lumenqraph's clients expect.
    written = {row_type.table: row_type for row_type in (_EVENT_TYPE, *extensions.of_kind(GraphQLRowType))}
    derived = {name: _derived_row_type(spec) for name, spec in specs.items() if name not in written}
    for table, row_type in (written | derived).items():
        name = camel(table)
        if name in ("contracts", "transaction", *plugin_fields):  # The table gives way, and is served as `nameRows`.
            if f"{table}_rows" in specs:
                continue
            name += "Rows"
        fields.append(_table_field(name, row_type, specs.get(table)))
    query = QueryType()
    query.set_field("contracts", _resolve_contracts)
    query.set_field("transaction", _resolve_transaction)
    for field in fields:
        query.set_field(field.name, field.resolve)
    return make_executable_schema([_CORE_TYPES, *(field.definition() for field in fields)], query)


def check_extensions(extensions: Extensions) -> None:
    """Raises PluginError if what the plugins add makes no valid schema, which would fail every query."""
    try:
        build_schema((), extensions)
    except (GraphQLError, TypeError) as error:
        raise PluginError(f"a plugin's GraphQL field or row type is not valid: {error}") from error
