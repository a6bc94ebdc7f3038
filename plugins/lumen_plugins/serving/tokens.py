"""Serves the tables `tokens` and `balances`, and gives the rest of the API its tokens' names and decimals."""

from collections.abc import Collection
from dataclasses import replace

from lumen_etl.plugin.api import (
    ApiExtension,
    AsOfPaging,
    ContractId,
    FilterRules,
    KeyRules,
    ListCoverage,
    Listing,
    NotFoundError,
    OptionalRows,
    Parameters,
    Party,
    Row,
    RowFinder,
    TableReader,
    TokenSource,
    route,
    tool,
)
from lumen_plugins.serving import formats, shapes
from lumen_plugins.serving.archival import are_archived
from lumen_plugins.serving.prices import last_price
from lumen_plugins.serving.supply import holdings

_LEFT_OUT = (
    "G accounts' XLM and trustlines are not indexed for {}, so some are not listed. "
    "A backfill of whole ledgers adds them; with CONTRACT_IDS over RPC, set STATE_INDEXING."
)
_BALANCE_FIELDS = ("contract_id", "holder", "amount", "authorized", "ledger", "as_of_ledger", "archived")
_UNIT_FIELDS = ("symbol", "decimals", "asset")
_BALANCE_RULES = KeyRules(identity=["holder"], deleted_when=[{"change_type": "removed"}])


def _find_tokens(reader: RowFinder, contracts: Collection[str]) -> dict[str, Row]:
    """Returns each token's row from `tokens` or from an instance that was fetched over RPC, whichever is newer."""
    stored = reader.find("tokens", ["contract_id", "ledger", "name", *_UNIT_FIELDS], contract_id=list(contracts))
    found = {row["contract_id"]: row for row in stored}
    for contract, fetched in reader.fetched_instances(contracts).items():
        if fetched.modified_ledger > found.get(contract, {}).get("ledger", 0):
            for row in fetched.plugin_rows.get("tokens", ()):
                found[contract] = row | {"ledger": fetched.modified_ledger}
    return found


def describe_token(reader: TableReader, contract: str, quote: str | None = None) -> Row:
    """Returns what is known of a token. `unknown` has the reason for each figure that is null."""
    if (token := _find_tokens(reader, [contract]).get(contract)) is None:
        raise NotFoundError("no token is known at this address")
    figures, unknown = holdings(reader, contract)
    price = last_price(reader, contract, quote)
    if reason := price.pop("reason"):
        unknown["price"] = reason
    return token | {"verified": token["asset"] is not None} | figures | price | {"unknown": unknown}


class _TokenQuery(Parameters):
    quote: ContractId | None = None
    """The token to give the price in. By default, the one that it has traded against most of late."""


class _TokenArguments(_TokenQuery):
    contract_id: ContractId


@route("/tokens/<contract_id>", parameters=_TokenQuery, response=shapes.Token, tag="Storage")
def _token_route(reader: TableReader, query: _TokenQuery, contract_id: str) -> Row:
    """A token's name, symbol, decimals, verified asset, holders, supply and price."""
    return describe_token(reader, contract_id, query.quote)


@tool(_TokenArguments)
def get_token(reader: TableReader, arguments: _TokenArguments) -> Row:
    """A token's name, decimals, holders, supply and price. `unknown` says why a figure is null."""
    return describe_token(reader, arguments.contract_id, arguments.quote)


@route(
    "/tokens/<contract_id>/balances",
    "/contracts/<contract_id>/balances",
    "/accounts/<address>/balances",
    parameters=AsOfPaging,
    response=shapes.Balances,
    filtered_table="balances",
    tag="Storage",
)
def _balances_route(
    reader: TableReader, paging: AsOfPaging, contract_id: str | None = None, address: str | None = None
) -> Listing:
    """A page of the balances of one token or of one holder."""
    return balances(reader, paging, contract_id, address)


def balances(reader: TableReader, paging: AsOfPaging, contract: str | None, holder: str | None) -> Listing:
    """Returns a page of balances, each with its token's symbol, decimals and asset."""
    if not reader.has_table("balances"):
        extra: Row = {"not_indexed": [], "left_out": _LEFT_OUT.format("any ledger")}
        return Listing([], None, ListCoverage(None, is_complete=False), extra)

    def archived_then(balance: Row) -> Row:
        return {"archived": are_archived(reader, [balance], paging.ledger)[0]}

    # As of a ledger, each balance may need a search of its entry's history, which must count towards the page's time
    # limit. Otherwise one lookup serves the whole page.
    listing = reader.history("balances", _BALANCE_RULES).page(
        paging,
        contract=contract,
        party=Party(["holder"], holder) if holder else None,
        annotate=None if paging.ledger is None else archived_then,
    )
    if paging.ledger is None:
        for row, is_archived in zip(listing.rows, are_archived(reader, listing.rows, None), strict=True):
            row["archived"] = is_archived
    tokens = reader.tokens(row["contract_id"] for row in listing.rows)
    rows = [
        {name: row[name] for name in _BALANCE_FIELDS}
        | {name: tokens.get(row["contract_id"], {}).get(name) for name in _UNIT_FIELDS}
        for row in listing.rows
    ]
    left_out = None if listing.coverage.is_complete else _left_out(reader, contract, holder)
    return replace(listing, rows=rows, extra=listing.extra | {"left_out": left_out})


def _left_out(reader: TableReader, contract: str | None, holder: str | None) -> str | None:
    """Returns a note if the list could have G accounts' balances that the indexed ledgers were read without."""
    unseen = reader.without_optional_inputs("balances", contract)
    return _LEFT_OUT.format(f"ledgers {unseen}") if unseen and _can_be_in_account(reader, contract, holder) else None


def _is_in_account(balance: Row) -> bool:
    """Returns whether a balance is a G account's XLM or trustline. Its row is a ledger's net change, so has no hash."""
    return balance["tx_hash"] is None and balance["holder"].startswith("G")


def _can_be_in_account(reader: RowFinder, contract: str | None, holder: str | None) -> bool:
    """Returns whether a list can have a G account's XLM or trustline. A WASM token keeps all balances in storage."""
    return (holder is None or holder.startswith("G")) and (contract is None or reader.wasm_hash(contract) is None)


EXTENSIONS: list[ApiExtension] = [
    _token_route,
    get_token,
    _balances_route,
    TokenSource(_find_tokens),
    OptionalRows("balance_changes", _is_in_account, _can_be_in_account),
    FilterRules("balance_changes", {"change_type": formats.CHANGE_TYPE}, aliases={"contract_id": "token"}),
    FilterRules("token_sightings", {"asset": formats.ASSET}),
]
