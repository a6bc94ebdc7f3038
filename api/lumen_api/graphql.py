"""GraphQL: Lumenqraph's schema, and a connection for each other table."""

import logging
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from apiflask import APIBlueprint
from ariadne import QueryType, graphql_sync, make_executable_schema
from ariadne.explorer import ExplorerGraphiQL
from flask import Response
from graphql import DocumentNode, GraphQLError, GraphQLSchema, parse
from pydantic import Field

from lumen_api import shapes
from lumen_api.backend import backend
from lumen_api.errors import NotFoundError, explained
from lumen_api.graphql_cost import MAX_FIRST, cost_rule, page_size
from lumen_api.graphql_size import ReplyMeter, with_plain_scalars
from lumen_api.parameters import ContractPaging, EventFilters, Paging, Parameters, checked_contract
from lumen_api.queries import events, storage, tables
from lumen_api.replies import Listing, Row, reply
from lumen_etl.store.tables import Kind, TableSpec

routes = APIBlueprint("graphql", __name__, tag="GraphQL")

_MAX_TOKENS = 5000
_FIXED = """
scalar JSON
scalar DateTime
"A 64-bit integer."
scalar Long
type Query {
  "Busiest first. All of them, unless `limit` is given. `after` is the last `contractId` of the page before."
  contracts(limit: Int, after: String): [ContractStat!]!
  events(contractId: String!, eventName: String, first: Int, after: String): EventConnection!
  transfers(contractId: String, first: Int, after: String): TransferConnection!
  contractState(contractId: String!, limit: Int): [StateVersion!]!
  contractData(contractId: String!, label: String, limit: Int): [DataKey!]!
}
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
  keyHash: String! key: JSON! durability: String! ledger: Int! value: JSON label: String capturedAt: DateTime!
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
_TYPES = {Kind.INTEGER: "Long", Kind.FLOAT: "Float", Kind.BOOLEAN: "Boolean", Kind.TIMESTAMP: "DateTime"}
_TYPES |= dict.fromkeys((Kind.JSON, Kind.DECODED, Kind.BYTES_LIST), "JSON")
_fixed = QueryType()
_SILENT = logging.Logger(__name__, logging.CRITICAL)  # A caller's mistake is not logged, and `explained` logs ours.


class Request(Parameters):
    query: str
    variables: dict[str, Any] | None = None
    operation_name: str | None = Field(None, alias="operationName")


def _camel(name: str) -> str:
    """Only an underscore before a letter goes, so that two names never become one."""
    return re.sub("_([a-z])", lambda match: match[1].upper(), name)


def _nodes(rows: list[Row]) -> list[Row]:
    return [{_camel(name): value for name, value in row.items()} for row in with_plain_scalars(rows)]


def _connection(listing: Listing, paging: Paging, id_column: str = "event_id") -> Row:
    cursors = [f"{row['ledger']}:{row[id_column]}" for row in listing.rows]
    # A cursor among the rows of one event also says how many of them have been given.
    following = [*cursors[1:], (listing.next_cursor or "").rpartition(":")[0]]
    edges, served = [], paging.after.served if paging.after else 0
    for node, cursor, after in zip(_nodes(listing.rows), cursors, following, strict=False):
        served = served + 1 if after == cursor else 0
        edges.append({"cursor": f"{cursor}:{served}" if served else cursor, "node": node})
    end = listing.next_cursor or (edges[-1]["cursor"] if edges else None)
    page = {"hasNextPage": listing.next_cursor is not None, "endCursor": end}
    return {"edges": edges, "pageInfo": page, "complete": listing.extent.is_complete}


def _given(arguments: Row, **renamed: str) -> Row:
    return {renamed.get(name, name): value for name, value in arguments.items() if value is not None}


def _paging(arguments: Row) -> Row:
    return {"limit": page_size(arguments.get("first"), 20, MAX_FIRST), "after": arguments.get("after")}


@_fixed.field("contracts")
def _contracts(*_: Any, **arguments: Any) -> list[Row]:
    paging = ContractPaging.model_validate(given) if (given := _given(arguments)) else None
    return _nodes(backend().read(events.contracts, paging).rows)


@_fixed.field("events")
def _events(*_: Any, **arguments: Any) -> Row:
    filters = EventFilters.model_validate(_paging(arguments) | {"event_name": arguments.get("eventName")})
    return _connection(
        backend().read(events.contract_events, checked_contract(arguments["contractId"]), filters), filters
    )


def _stored(query: Callable[..., Listing], model: type[Parameters], arguments: Row) -> list[Row]:
    try:
        listing = backend().read(
            query, checked_contract(arguments["contractId"]), model.model_validate(_given(arguments))
        )
    except NotFoundError:
        return []
    return _nodes([row for row in listing.rows if row.get("storage", True) is not None])


@_fixed.field("contractState")
def _state(*_: Any, **arguments: Any) -> list[Row]:
    return _stored(storage.state, storage.StateFilters, arguments)


@_fixed.field("contractData")
def _data(*_: Any, **arguments: Any) -> list[Row]:
    return _stored(storage.data, storage.DataFilters, arguments)


def _rows_of(table: str, model: type[Paging], id_column: str) -> Callable[..., Row]:
    columns = {_camel(field.alias): field.alias for field in model.model_fields.values() if field.alias}

    def resolve(*_: Any, **arguments: Any) -> Row:
        contract = arguments.get("contractId")
        filters = model.model_validate(_given(arguments | {"first": None}, **columns) | _paging(arguments))
        listing = backend().read(tables.rows, table, None if contract is None else checked_contract(contract), filters)
        return _connection(listing, filters, id_column)

    return resolve


_fixed.set_field("transfers", _rows_of("transfers", Paging, "event_id"))


@lru_cache(maxsize=4)
def _schema(declared: tuple[TableSpec, ...]) -> GraphQLSchema:
    definitions, resolvers = [_FIXED, *map(_CONNECTION.format, ("Event", "Transfer"))], QueryType()
    for spec in declared:
        name, model = _camel(spec.name), tables.filters_of(spec)
        if name in ("contracts", "events", "transfers", "contractState", "contractData"):
            continue
        row = f"{name[0].upper()}{name[1:]}Row"
        fields = {_camel(column.name): _TYPES.get(column.kind, "String") for column in spec.own_columns}
        filters = [
            f"{field}: {fields[field]}"
            for field in (_camel(info.alias) for info in model.model_fields.values() if info.alias)
            if field != "first"
        ]
        own = " ".join(f"{field}: {kind}" for field, kind in fields.items())
        definitions += [
            _CONNECTION.format(row),
            f"""type {row} {{ {_camel(spec.id_column)}: String! contractId: String! ledger: Int!
                ledgerClosedAt: DateTime! txHash: String {own} }}
                extend type Query {{
                  {name}(contractId: String, first: Int, after: String {" ".join(filters)}): {row}Connection!
                }}""",
        ]
        resolvers.set_field(name, _rows_of(spec.name, model, spec.id_column))
    return make_executable_schema(definitions, _fixed, resolvers)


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
        _schema(tuple(backend().read(lambda reader: reader.tables).values())),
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
