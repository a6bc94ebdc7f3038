"""Serves an address's activity: its transfers, swaps, trades, calls and fees, as one list."""

from dataclasses import replace
from functools import partial
from typing import Literal, get_args

from lumen_etl.plugin.api import (
    Address,
    ApiExtension,
    BadRequestError,
    ContractId,
    GraphQLField,
    ListCoverage,
    Listing,
    Paging,
    Party,
    Row,
    TableReader,
    merge_pages,
    route,
    tool,
)
from lumen_plugins.serving import shapes

ActivityType = Literal["transfer", "swap", "trade", "signed_call", "call", "fee"]
TYPES = get_args(ActivityType)

# For each type, this gives its table and the columns that can hold the address.
_SOURCES = {
    "transfer": ("transfers", ["from_addr", "to_addr"]),
    "swap": ("swaps", ["sender"]),
    "trade": ("trades", ["taker", "maker"]),
    "signed_call": ("call_signers", ["signer"]),
    "call": ("calls", ["caller"]),
    "fee": ("transactions", ["fee_account"]),
}
_DETAIL_TABLES = ("trades", "calls", "transactions")
_SHARED_FIELDS = ("contract_id", "ledger", "ledger_closed_at", "tx_hash")
_MAX_IDS_PER_FILTER = 100


class ActivityPaging(Paging):
    type: str | None = None
    """Only these types, with commas between them: `transfer`, `swap`, `trade`, `call`, `signed_call` or `fee`."""
    contract_id: ContractId | None = None
    """Only what concerns this token, pool or called contract."""


def list_activity(reader: TableReader, paging: ActivityPaging, address: str) -> Listing:
    """Returns a page of the address's activity. Each row has its table's row under `details`."""
    if paging.column_filters:
        known = ", ".join(name for name in ActivityPaging.model_fields if name not in ("offset", "sort", "order"))
        raise BadRequestError(f"there is no parameter {next(iter(paging.column_filters))[:40]}; there are {known}")
    asked = paging.type.split(",") if paging.type else TYPES
    if not _SOURCES.keys() >= set(asked):
        raise BadRequestError(f"type: expected some of {', '.join(_SOURCES)}, with commas between them")
    # Only a transfer records a muxed id.
    types = [name for name in _SOURCES if name in asked and (name == "transfer" or not address.startswith("M"))]
    lists = {name: partial(_page_of_type, reader, name, address, paging.contract_id) for name in types}
    tables = "events", *(_SOURCES[name][0] for name in types)  # Under `--table`, any of these can be the only one.
    newest = max(reader.newest_ledger(table) or 0 for table in tables)
    listing = merge_pages(lists, paging, newest)
    rows = [{name: row["details"][name] for name in _SHARED_FIELDS} | row for row in listing.rows]
    return replace(listing, rows=rows)


def _page_of_type(reader: TableReader, name: str, address: str, contract: str | None, paging: Paging) -> Listing:
    table, columns = _SOURCES[name]
    party = Party(columns, address)
    if table in _DETAIL_TABLES and not reader.has_detail_table(table):
        return Listing([], None, ListCoverage(None, is_complete=False))
    if name == "signed_call":
        return _signed_calls(reader, party, contract, paging)
    if name == "call" and address.startswith("G"):
        # An account makes only outermost calls, so this list is complete without diagnostics.
        paging = paging.model_copy(update={"max_depth": 0})
    return reader.page(table, paging, contract=contract, party=party)


def _signed_calls(reader: TableReader, signer: Party, contract: str | None, paging: Paging) -> Listing:
    """Returns a page of the calls that an address authorized and another sent."""
    few = paging.model_copy(update={"limit": min(paging.limit, _MAX_IDS_PER_FILTER)})
    signed = reader.page("call_signers", few, contract=contract, party=signer)
    if not signed.rows:
        return signed
    by_id = Paging.model_validate({"call_id": [row["call_id"] for row in signed.rows], "limit": len(signed.rows)})
    calls = reader.page("calls", by_id)
    return replace(calls, next_cursor=calls.next_cursor or signed.next_cursor, coverage=signed.coverage)


@route("/accounts/<address>/activity", parameters=ActivityPaging, response=shapes.Activities, tag="Tables")
def _activity_route(reader: TableReader, paging: ActivityPaging, address: str) -> Listing:
    """A page of an address's transfers, swaps, trades, calls and fees, newest first."""
    return list_activity(reader, paging, address)


class _Arguments(ActivityPaging):
    address: Address


@tool(_Arguments)
def get_account_activity(reader: TableReader, arguments: _Arguments) -> Row:
    """An address's transfers, swaps, trades, calls and fees, newest first."""
    listing = list_activity(reader, arguments, arguments.address)
    return listing.page("activity") | listing.completeness()


def _resolve(reader: TableReader, arguments: Row, filters: Row) -> Listing:
    renamed = {"contractId": "contract_id", "fromLedger": "from_ledger", "toLedger": "to_ledger", "first": "limit"}
    asked = _Arguments.model_validate({renamed.get(name, name): value for name, value in arguments.items()})
    return list_activity(reader, asked, asked.address)


EXTENSIONS: list[ApiExtension] = [
    _activity_route,
    get_account_activity,
    GraphQLField(
        "accountActivity",
        "Activity",
        "type: String! contractId: String! ledger: Int! ledgerClosedAt: DateTime! txHash: String details: JSON!",
        _resolve,
        arguments={"address": "String!", "type": "String", "contractId": "String"}
        | {"fromLedger": "Int", "toLedger": "Int", "since": "DateTime", "until": "DateTime"},
        is_paged=True,
    ),
]
