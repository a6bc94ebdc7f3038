"""Serves the API's reads as MCP tools, on standard input and output. Plugins add tools of their own."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated, Any

import anyio
import msgspec
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from pydantic import create_model

from lumen_api.access.shares import TURNS
from lumen_api.backend import Backend
from lumen_api.extensions import Extensions, by_name
from lumen_api.filters import json_schemas
from lumen_api.http import parameters
from lumen_api.http.errors import BadRequestError, NotFoundError, to_api_error
from lumen_api.http.parameters import Filtered, Paging, Parameters, clamped, unknown_name
from lumen_api.http.replies import Listing, Row
from lumen_api.queries import calls, events, interfaces, stats, tables, transactions
from lumen_api.queries.plugin_reader import run_handler
from lumen_api.reader import Reader
from lumen_etl import __version__
from lumen_etl.plugin.api import ContractId, TableTool, Tool
from lumen_etl.store.schema.tables import TableSpec

_CONTRACT: Row = {"contract_id": ContractId}
_LIMIT: Row = {"limit": (Annotated[int, clamped(200)], 20)}
_RAW: Row = {"include_raw": (bool, False)}
Run = Callable[[Backend, Any], Row]


@dataclass(frozen=True)
class _Tool:
    """A tool as the server runs it."""

    name: str
    description: str
    arguments: type[Parameters]
    run: Run
    table: str | None
    """The table whose filters it takes."""

    def schema(self, declared: Mapping[str, TableSpec]) -> Row:
        """Returns the JSON Schema of the tool's arguments, with the filters of its table."""
        schema = self.arguments.model_json_schema()
        if self.table and self.table in declared:
            schema["properties"] = json_schemas(declared[self.table], for_query=False) | schema["properties"]
        return schema

    def parse(self, arguments: Row) -> Parameters:
        known = [field.alias or name for name, field in self.arguments.model_fields.items()]
        if unknown := [name for name in arguments if name not in known and not issubclass(self.arguments, Filtered)]:
            raise BadRequestError(unknown_name("there is no argument", unknown[0], known))
        # Assistants send null for a filter that they do not use.
        return self.arguments.model_validate({n: v for n, v in arguments.items() if v is not None or n in known})


_CORE_TOOLS: dict[str, _Tool] = {}


def _model(tool: str, base: type[Parameters], /, **fields: Any) -> type[Parameters]:
    """Returns `base` with more fields. The model is named after the tool, since that titles its JSON Schema."""
    return create_model(tool, __base__=base, **fields)


def _tool(base: type[Parameters] = Parameters, table: str | None = None, /, **fields: Any) -> Callable[[Run], Run]:
    """Registers the function below it as a tool. Its arguments are those of `base`, `fields` and `table`'s filters."""

    def register(run: Run) -> Run:
        arguments = _model(run.__name__, base, **fields)
        _CORE_TOOLS[run.__name__] = _Tool(run.__name__, run.__doc__ or "", arguments, run, table)
        return run

    return register


def _brief_event(row: Row, given: Any) -> Row:
    """Returns an event without its XDR and topics, which cost an assistant much to read, unless it asks for them."""
    if given.include_raw:
        return row
    renamed = {"closed_at": "ledger_closed_at", "name": "event_name"}
    names = "event_id", "contract_id", "ledger", "closed_at", "event_type", "name", "tx_hash", "in_successful_call"
    return {name: row[renamed.get(name, name)] for name in names} | {"params": row["enriched"] or row["decoded_value"]}


def _contract_page(contract: str, name: str, listing: Listing, rows: list[Row]) -> Row:
    """Returns the result of a tool that lists one contract's rows, which go under `name`."""
    completeness = {"next_cursor": listing.next_cursor, **listing.completeness()}
    return {"contract_id": contract, "count": len(rows), name: rows, **completeness}


@_tool()
def list_contracts(backend: Backend, given: Any) -> Row:
    """Every indexed contract with its event count, busiest first."""
    return {"contracts": backend.db.read(events.contracts, None).rows}


@_tool(interfaces.VersionChoice, **_CONTRACT)
def get_contract_interface(backend: Backend, given: Any) -> Row:
    """A contract's functions, events and types."""
    return interfaces.interface(backend, given.contract_id, given)


@_tool(**_CONTRACT)
def list_contract_functions(backend: Backend, given: Any) -> Row:
    """The functions that can be called, with their argument types."""
    return interfaces.functions(backend, given.contract_id)


@_tool(interfaces.DiffChoice, **_CONTRACT)
def diff_contract_interface(backend: Backend, given: Any) -> Row:
    """What changed between two versions of a contract: by default, in the newest."""
    return interfaces.difference(backend, given.contract_id, given)


@_tool(**_CONTRACT, **_LIMIT)
def get_contract_upgrades(backend: Backend, given: Any) -> Row:
    """Each WASM that a contract has had, newest first, with what changed."""
    upgrades = len(interfaces.versions(backend, given.contract_id)) - 1
    listing = interfaces.history(backend, given.contract_id, interfaces.HistoryPaging(limit=given.limit))
    return {"contract_id": given.contract_id, "upgrades_observed": upgrades, "versions": listing.rows}


@_tool(parameters.Call, **_CONTRACT)
def call_contract(backend: Backend, given: Any) -> Row:
    """A function's result, by simulation. Nothing is signed or submitted."""
    return calls.call(backend, given.contract_id, given)


@_tool(parameters.Call, **_CONTRACT)
def simulate_call(backend: Backend, given: Any) -> Row:
    """A function's result, with the events, storage changes and table rows it would make. Nothing is submitted."""
    return calls.simulate(backend, given.contract_id, given)


@_tool(Paging, "events", **_CONTRACT, **_LIMIT, **_RAW)
def query_events(backend: Backend, given: Any) -> Row:
    """A contract's events, newest first."""
    listing = backend.db.read(tables.rows, "events", given.contract_id, given)
    return _contract_page(given.contract_id, "events", listing, [_brief_event(row, given) for row in listing.rows])


@_tool(event_id=str, **_RAW)
def get_event(backend: Backend, given: Any) -> Row:
    """One event."""
    return {"event": _brief_event(backend.db.read(events.event, given.event_id), given)}


@_tool(parameters.TransactionFilters, "events", tx_hash=str, **_RAW)
def get_transaction_events(backend: Backend, given: Any) -> Row:
    """A transaction's events, in chain order."""
    listing = backend.db.read(events.transaction_events, given.tx_hash, given)
    rows = [_brief_event(row, given) for row in listing.rows]
    summary = {name: listing.extra[name] for name in ("tx_hash", "count", "has_more")}
    return summary | {"complete": listing.coverage.is_complete, "events": rows}


@_tool(tx_hash=str)
def get_transaction(backend: Backend, given: Any) -> Row:
    """A transaction, failed or not, with its fee and the tree of its contract calls, their arguments and errors."""
    body: Row = backend.db.read(transactions.transaction, given.tx_hash).body
    return body


@_tool(Paging, "calls", **_CONTRACT, **_LIMIT)
def query_calls(backend: Backend, given: Any) -> Row:
    """The calls of a contract, newest first. Set `successful` to false to see why they fail."""
    listing = backend.db.read(tables.rows, "calls", given.contract_id, given)
    return _contract_page(given.contract_id, "calls", listing, listing.rows)


@_tool()
def list_tables(backend: Backend, given: Any) -> Row:
    """Every table that `query_table` can read, with its columns and the ledgers that it holds."""
    return {"tables": backend.db.read(tables.describe_tables)}


@_tool(Paging, table=str, **_LIMIT)
def query_table(backend: Backend, given: Any) -> Row:
    """A page of any table. Each column is an argument, which takes a value or a list of them. A number or a time
    also has `min_COLUMN` and `max_COLUMN`.
    A latest table can be sorted by an indexed number, largest first: set `sort` to `amount` for top holders."""
    backend.db.read(Reader.table, given.table)
    listing = backend.db.read(tables.rows, given.table, None, given)
    completeness = {"next_cursor": listing.next_cursor, **listing.completeness()}
    return {"table": given.table, "count": len(listing.rows), "rows": listing.rows, **completeness}


@_tool(**_CONTRACT, limit=(Annotated[int, clamped(50)], 10))
def get_contract_stats(backend: Backend, given: Any) -> Row:
    """A contract's commonest event names. With a long history, `counted_events` is of its newest part."""
    filters = stats.StatsFilters.model_validate({"resolution": "1M", "group_by": "event_name"})
    counts: Counter[str] = sum(
        (Counter(row["breakdown"]) for row in backend.db.read(stats.stats, given.contract_id, filters).rows), Counter()
    )
    return {
        "contract_id": given.contract_id,
        "total_events": (backend.db.read(events.contract_totals, given.contract_id) or {}).get("event_count", 0),
        "counted_events": counts.total(),
        "counts": [{"event_name": name or None, "count": count} for name, count in counts.most_common(given.limit)],
    }


def _table_tool(declared: TableTool) -> _Tool:
    def run(backend: Backend, given: Any) -> Row:
        listing = backend.db.read(tables.rows, declared.table, given.contract_id, given)
        return _contract_page(given.contract_id, declared.table, listing, listing.rows)

    name = f"query_{declared.table}"
    arguments = _model(name, Paging, **_CONTRACT, **_LIMIT)
    return _Tool(name, declared.description, arguments, run, declared.table)


def _plugin_tool(declared: Tool) -> _Tool:
    def run(backend: Backend, given: Any) -> Row:
        return run_handler(backend.db, declared.handler, given)

    return _Tool(
        declared.name, declared.description, _model(declared.name, declared.arguments), run, declared.filtered_table
    )


def _all_tools(extensions: Extensions) -> dict[str, _Tool]:
    """Returns the server's own tools and the plugins', by name. Raises PluginError if two have the same name."""
    added = [(plugin, _table_tool(declared)) for plugin, declared in extensions.with_plugins(TableTool)]
    added += [(plugin, _plugin_tool(declared)) for plugin, declared in extensions.with_plugins(Tool)]
    return _CORE_TOOLS | by_name("MCP tool", added, attrgetter("name"), _CORE_TOOLS)


def _run_tool(backend: Backend, tools: Mapping[str, _Tool], name: str, arguments: Row) -> types.CallToolResult:
    """Runs a tool. A failure becomes a result that is marked as an error, which the assistant can read."""
    try:
        if name not in tools:
            raise NotFoundError(f"there is no tool {name}")
        body, failed = tools[name].run(backend, tools[name].parse(arguments)), False
    except Exception as error:
        body, failed = {"error": str(to_api_error(error))}, True
    return types.CallToolResult(content=[types.TextContent(text=msgspec.json.encode(body).decode())], is_error=failed)


def serve_mcp(backend: Backend) -> None:
    """Serves until standard input ends."""
    tools = _all_tools(backend.db.extensions)
    turns = anyio.CapacityLimiter(TURNS)  # However many calls arrive at once, only so many replies are being built.

    async def list_tools(*_: Any) -> types.ListToolsResult:
        read_only = types.ToolAnnotations(read_only_hint=True)
        declared = await anyio.to_thread.run_sync(backend.db.read, Reader.tables)
        return types.ListToolsResult(
            tools=[
                types.Tool(
                    name=name,
                    description=tool.description,
                    input_schema=tool.schema(declared),
                    annotations=read_only,
                )
                for name, tool in tools.items()
            ]
        )

    async def call_tool(_: Any, request: types.CallToolRequestParams) -> types.CallToolResult:
        return await anyio.to_thread.run_sync(
            _run_tool, backend, tools, request.name, request.arguments or {}, limiter=turns
        )

    async def run() -> None:
        server: Server[Any] = Server("lumen-etl", version=__version__, on_list_tools=list_tools, on_call_tool=call_tool)
        async with stdio_server() as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())

    anyio.run(run)
