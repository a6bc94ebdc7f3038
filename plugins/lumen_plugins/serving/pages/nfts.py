"""Shows a collection's NFTs and their history, and the NFTs that an address owns."""

from lumen_etl.plugin.api import (
    AccountSection,
    AccountTab,
    ApiExtension,
    ContractSection,
    ContractTab,
    FormField,
    Paging,
    PanelRequest,
    Party,
    Row,
    TableReader,
)
from lumen_plugins.serving import read_template
from lumen_plugins.serving.pages import preview_of

_TEMPLATE = read_template("nfts.html")
_TILES = 24
_FIELDS = FormField("token_id", "Token id"), FormField("to", "Owner")


def _is_collection(reader: TableReader, contract: str) -> bool:
    """Returns whether the contract has an NFT's events, or a name and no decimals as a collection does."""
    token = reader.tokens([contract]).get(contract)
    return reader.first_ledger("nft_events", contract) is not None or bool(token and token["decimals"] is None)


def _load_collection(reader: TableReader, request: PanelRequest, limit: int = _TILES) -> Row:
    """Returns the NFTs that moved last with their owners, or in the view `history` each mint, transfer and burn."""
    view = "history" if request.query.get("view") == "history" else "owners"
    paging = request.parameters(Paging, "token_id", "to", limit=limit).model_copy(update={"sort": "ledger"})
    table = "nft_events" if view == "history" else "nft_owners"
    return {"listing": reader.page(table, paging, contract=request.address), "view": view}


def _load_owned(reader: TableReader, request: PanelRequest, limit: int = _TILES) -> Row:
    paging = request.parameters(Paging, limit=limit).model_copy(update={"sort": "ledger"})
    listing = reader.page("nft_owners", paging, party=Party(["to_addr"], request.account))
    return {"listing": listing, "tokens": reader.tokens(row["contract_id"] for row in listing.rows)}


def _owns_any(reader: TableReader, address: str) -> bool:
    return bool(_load_owned(reader, PanelRequest(address, {}), 1)["listing"].rows)


PANELS: list[ApiExtension] = [
    ContractSection("nfts", preview_of(_load_collection), _TEMPLATE, order=45, applies=_is_collection),
    ContractTab("nfts", _load_collection, _TEMPLATE, order=40, label="NFTs", fields=_FIELDS, applies=_is_collection),
    AccountSection("nfts", preview_of(_load_owned), _TEMPLATE, order=20, applies=_owns_any),
    AccountTab("nfts", _load_owned, _TEMPLATE, order=50, label="NFTs"),
]
