"""GraphQL: Lumenqraph's schema, and a connection for each other table."""

import logging
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from apiflask import APIBlueprint
from ariadne import QueryType, graphql_sync, make_executable_schema
from ariadne.explorer import ExplorerGraphiQL
from flask import Response
from graphql import DocumentNode, GraphQLError, GraphQLSchema, parse
from pydantic import Field

from lumen_api.backend import backend
from lumen_api.graphql.arguments import FilterArguments, camel
from lumen_api.graphql.cost import MAX_FIRST, cost_rule, page_size
from lumen_api.graphql.size import ReplyMeter, with_plain_scalars
from lumen_api.http import shapes
from lumen_api.http.errors import NotFoundError, explained
from lumen_api.http.parameters import ContractPaging, Paging, Parameters, checked_contract
from lumen_api.http.replies import Listing, Row, reply
from lumen_api.queries import events, storage, tables
from lumen_api.reader import Reader
from lumen_etl.store.interfaces.instance_rows import takes_instances
from lumen_etl.store.schema.columns import LEDGER_CLOSED_AT, REQUIRED, SHOWN_ORIGIN
from lumen_etl.store.schema.tables import EVENTS, TableSpec

routes = APIBlueprint("graphql", __name__, tag="GraphQL")

_MAX_TOKENS = 5000
_FIXED = """
scalar JSON
scalar DateTime
"A 64-bit integer."
scalar Long
type Query {
  "All of them, busiest first. With an argument, a page by id: `after` is the last `contractId` of the page before."
  contracts(limit: Int, after: String, sort: String): [ContractStat!]!
  contractState(contractId: String!, limit: Int): [StateVersion!]!
}
enum Order { asc desc }
type ContractStat { contractId: String! eventCount: Long! firstSeenLedger: Int lastSeenLedger: Int }
type Event {
  eventId: String! contractId: String! ledger: Int! ledgerClosedAt: DateTime! eventType: String! eventName: String
  decodedTopics: JSON! decodedValue: JSON enriched: JSON txHash: String! inSuccessfulCall: Boolean
}
type Transfer {
  eventId: String! contractId: String! fromAddr: String toAddr: String amount: String! ledger: Int!
  ledgerClosedAt: DateTime! kind: String! asset: String toMuxedId: String txHash: String
}
type StateVersion { ledger: Int! storage: JSON! capturedAt: DateTime! }
type DataKey {
  keyHash: String! key: JSON durability: String! ledger: Int! value: JSON label: String capturedAt: DateTime!
}
type PageInfo { hasNextPage: Boolean! endCursor: String }
"""
_CONNECTION = """
type {0}Connection {{
  edges: [{0}Edge!]! pageInfo: PageInfo!
  "Every ledger that this page spans is indexed." complete: Boolean!
}}
type {0}Edge {{ cursor: String! node: {0}! }}
"""
# Lumenqraph's own fields. A table with one of these names is served as `nameRows`.
_TAKEN = ("contracts", "contractState", "contractData")
_NODES = {"events": "Event", "transfers": "Transfer"}
_fixed = QueryType()
_SILENT = logging.Logger(__name__, logging.CRITICAL)  # A caller's mistake is not logged, and `explained` logs ours.


class Request(Parameters):
    query: str
    variables: dict[str, Any] | None = None
    operation_name: str | None = Field(None, alias="operationName")


def _nodes(rows: list[Row]) -> list[Row]:
    return [{camel(name): value for name, value in row.items()} for row in with_plain_scalars(rows)]


def _connection(listing: Listing) -> Row:
    edges = [
        {"cursor": cursor, "node": node} for cursor, node in zip(listing.cursors(), _nodes(listing.rows), strict=True)
    ]
    end = listing.next_cursor or (edges[-1]["cursor"] if edges else None)
    page = {"hasNextPage": listing.next_cursor is not None, "endCursor": end}
    return {"edges": edges, "pageInfo": page, "complete": listing.extent.is_complete}


def _given(arguments: Row, *names: str) -> Row:
    return {name: arguments[name] for name in names if arguments.get(name) is not None}


@_fixed.field("contracts")
def _contracts(*_: Any, **arguments: Any) -> list[Row]:
    given = _given(arguments, "limit", "after", "sort")
    paging = ContractPaging.model_validate({"sort": "contract_id"} | given) if given else None
    return _nodes(backend().db.read(events.contracts, paging).rows)


def _stored(query: Callable[..., Listing], contract: str, parameters: Parameters) -> list[Row]:
    try:
        listing = backend().db.read(query, checked_contract(contract), parameters)
    except NotFoundError:
        return []
    return _nodes([row for row in listing.rows if row.get("storage", True) is not None])


@_fixed.field("contractState")
def _state(*_: Any, **arguments: Any) -> list[Row]:
    return _stored(storage.state, arguments["contractId"], storage.StateFilters(**_given(arguments, "limit")))


def _data(filters: FilterArguments) -> Callable[..., list[Row]]:
    def resolve(*_: Any, **arguments: Any) -> list[Row]:
        given = filters.wanted(arguments) | _given(arguments, "limit") | {"sort": "ledger"}
        return _stored(storage.data, arguments["contractId"], storage.ValuePaging.model_validate(given))

    return resolve


def _rows_of(table: str, filters: FilterArguments) -> Callable[..., Row]:
    def resolve(*_: Any, **arguments: Any) -> Row:
        given = filters.wanted(arguments) | _given(arguments, "after", "order", "sort")
        paging = Paging.model_validate(given | {"limit": page_size(arguments.get("first"), 20, MAX_FIRST)})
        return _connection(backend().db.read(tables.rows, table, None, paging))

    return resolve


def _row_type(name: str, spec: TableSpec) -> str:
    # An instance that was fetched over RPC can be from a ledger whose time is not known.
    required = REQUIRED - {LEDGER_CLOSED_AT} if takes_instances(spec) else REQUIRED
    fields = " ".join(
        f"{camel(column.name)}: {column.traits.graphql_type}{'!' if column in required else ''}"
        for column in (*SHOWN_ORIGIN, *spec.declared_columns)
    )
    return f"type {name} {{ {camel(spec.id_column)}: String! {fields} }}"


@lru_cache(maxsize=4)
def _schema(declared: tuple[TableSpec, ...]) -> GraphQLSchema:
    # Lumenqraph's fields are there before any table is.
    specs: dict[str, TableSpec | None] = {"events": EVENTS, "transfers": None} | {own.name: own for own in declared}
    of_data = FilterArguments(specs.get("contract_data_latest"), taken=("contract_id", "ledger"))
    fields = [f"contractData(contractId: String!, limit: Int {str(of_data) or 'label: String'}): [DataKey!]!"]
    definitions, resolvers = [_FIXED], QueryType()
    resolvers.set_field("contractData", _data(of_data))
    for table, spec in specs.items():
        name, filters = camel(table), FilterArguments(spec)
        node = _NODES.get(table, f"{name[0].upper()}{name[1:]}Row")
        if name in _TAKEN:
            if f"{table}_rows" in specs:
                continue
            name += "Rows"
        paging = "first: Int, after: String, order: Order" + ", sort: String" * bool(spec and spec.latest_of)
        fields.append(f"{name}({paging} {str(filters) or 'contractId: String'}): {node}Connection!")
        definitions += [_CONNECTION.format(node), _row_type(node, spec) if spec and table not in _NODES else ""]
        resolvers.set_field(name, _rows_of(table, filters))
    return make_executable_schema([*definitions, f"extend type Query {{ {' '.join(fields)} }}"], _fixed, resolvers)


def _parse(_: Any, data: dict[str, Any]) -> DocumentNode:
    try:
        return parse(data["query"], max_tokens=_MAX_TOKENS)
    except RecursionError:
        raise GraphQLError("the query is nested too deeply") from None


def _format(error: GraphQLError, debug: bool = False) -> dict[str, Any]:
    if error.path and error.original_error and not isinstance(error.original_error, GraphQLError):
        cause = explained(error.original_error)
        return {**error.formatted, "message": str(cause), "extensions": {"code": cause.code}}
    return {**error.formatted, "message": error.message.encode(errors="replace").decode()}


@routes.post("/graphql")
@routes.input(Request, "json", "body")
@routes.output(shapes.AnyObject)
def graphql(body: Request) -> Response:
    """A GraphQL query. Its errors come with status 200."""
    settings, meter = backend().settings, ReplyMeter()
    _, result = graphql_sync(
        _schema(tuple(backend().db.read(Reader.tables).values())),
        body.model_dump(by_alias=True),
        query_parser=_parse,
        validation_rules=[cost_rule(settings.graphql_max_depth, settings.graphql_max_complexity, body.variables or {})],
        introspection=settings.graphql_introspection_enabled,
        error_formatter=_format,
        logger=_SILENT,
        middleware=[meter],  # type: ignore[list-item]  # graphql-core also takes an object with `resolve`.
    )
    return reply(meter.checked(result))


@routes.get("/graphql")
@routes.output(shapes.Text, content_type="text/html")
def graphiql() -> Response:
    """GraphiQL, whose scripts come from a CDN."""
    if not backend().settings.graphql_introspection_enabled:
        raise NotFoundError("GraphiQL is turned off")
    return Response(ExplorerGraphiQL("Lumen ETL").html(None), mimetype="text/html")
