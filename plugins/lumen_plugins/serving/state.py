"""Serves contract storage: the tables `contract_state` and `contract_data`, and their latest tables."""

from lumen_etl.plugin.api import (
    ApiExtension,
    AsOfPaging,
    ContractId,
    CreationSource,
    FilterRules,
    GraphQLField,
    NotFoundError,
    Reply,
    Row,
    TableReader,
    route,
    tool,
)
from lumen_plugins.serving import formats, lifetimes, shapes, storage
from lumen_plugins.serving.storage import EntryFilters, StateFilters

_ENTRIES = "contract_data_latest"


@route("/contracts/<contract_id>/state", parameters=StateFilters, response=shapes.State, tag="Storage")
def _state_route(reader: TableReader, filters: StateFilters, contract_id: str) -> Reply:
    """A contract's instance storage, at each ledger that changed it."""
    listing = storage.instance_versions(reader, contract_id, filters)
    return Reply(listing.extra | {"versions": listing.rows}, listing.coverage)


@route(
    "/contracts/<contract_id>/data", parameters=AsOfPaging, response=shapes.Data, filtered_table=_ENTRIES, tag="Storage"
)
def _data_route(reader: TableReader, paging: AsOfPaging, contract_id: str) -> Reply:
    """The value of each of a contract's storage keys."""
    listing = storage.entries(reader, contract_id, paging)
    return Reply(listing.page("keys"), listing.coverage)


@route("/contracts/<contract_id>/data/<key_hash>", parameters=EntryFilters, response=shapes.Entry, tag="Storage")
def _entry_route(reader: TableReader, filters: EntryFilters, contract_id: str, key_hash: str) -> Reply:
    """One key's values. Its `ledger_key_hash` works too."""
    listing = storage.entry_versions(reader, contract_id, key_hash, filters)
    return Reply(listing.extra | {"versions": listing.rows}, listing.coverage)


class _StateArguments(StateFilters):
    contract_id: ContractId


class _DataArguments(AsOfPaging):
    contract_id: ContractId


@tool(_StateArguments)
def get_contract_state(reader: TableReader, arguments: _StateArguments) -> Row:
    """A contract's instance storage, newest first."""
    listing = storage.instance_versions(reader, arguments.contract_id, arguments)
    return listing.extra | {"versions": listing.rows}


@tool(_DataArguments, filtered_table=_ENTRIES)
def get_contract_data(reader: TableReader, arguments: _DataArguments) -> Row:
    """The value of each of a contract's storage keys."""
    return storage.entries(reader, arguments.contract_id, arguments).page("keys")


def _resolve_state(reader: TableReader, arguments: Row, filters: Row) -> list[Row]:
    asked = _StateArguments(contract_id=arguments["contractId"], limit=arguments.get("limit", 1))
    try:
        versions = storage.instance_versions(reader, asked.contract_id, asked).rows
    except NotFoundError:
        return []
    # An archived instance has no storage, and Lumenqraph's schema does not allow a null there.
    return [version for version in versions if version["storage"] is not None]


def _resolve_data(reader: TableReader, arguments: Row, filters: Row) -> list[Row]:
    given = {"contract_id": arguments["contractId"], "limit": arguments.get("limit", 100), "sort": "ledger"}
    asked = _DataArguments.model_validate(filters | given)
    try:
        return storage.entries(reader, asked.contract_id, asked).rows
    except NotFoundError:
        return []


EXTENSIONS: list[ApiExtension] = [
    *lifetimes.EXTENSIONS,
    _state_route,
    _data_route,
    _entry_route,
    get_contract_state,
    get_contract_data,
    GraphQLField(
        "contractState",
        "StateVersion",
        "ledger: Int! storage: JSON! capturedAt: DateTime!",
        _resolve_state,
        arguments={"contractId": "String!", "limit": "Int"},
        default_rows=1,
        max_rows=200,
    ),
    GraphQLField(
        "contractData",
        "DataKey",
        "keyHash: String! key: JSON durability: String! ledger: Int! value: JSON label: String capturedAt: DateTime!",
        _resolve_data,
        # `label` is also one of the table's filters. Lumenqraph's queries use it, even before the table exists.
        arguments={"contractId": "String!", "limit": "Int", "label": "String"},
        filtered_table=_ENTRIES,
        excluded_filters=["contract_id", "ledger"],
        default_rows=100,
        max_rows=1000,
    ),
    CreationSource(storage.find_creation),
    FilterRules("contract_state", {"change_type": formats.CHANGE_TYPE, "wasm_hash": formats.HASH}),
    FilterRules(
        "contract_data",
        {
            "change_type": formats.CHANGE_TYPE,
            "durability": formats.DURABILITY,
            "key_hash": formats.HASH,
            "ledger_key_hash": formats.HASH,
        },
    ),
]
