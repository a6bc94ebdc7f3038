"""Shows a token's holders and supply and an address's balances, and finds tokens by their symbol."""

from lumen_etl.plugin.api import (
    AccountSection,
    AccountTab,
    ApiExtension,
    AsOfPaging,
    ContractSection,
    ContractTab,
    Figure,
    FormField,
    Paging,
    PanelRequest,
    Row,
    SearchSection,
    TableReader,
)
from lumen_plugins.serving import read_template
from lumen_plugins.serving.pages import first_sentence, is_token, preview_of, rounded_amount
from lumen_plugins.serving.supply import holdings
from lumen_plugins.serving.tokens import balances

_HOLDERS, _BALANCES = read_template("holders.html"), read_template("balances.html")


def _load_holders(reader: TableReader, request: PanelRequest, limit: int = 25) -> Row:
    paging = request.parameters(AsOfPaging, limit=limit).model_copy(update={"sort": "amount", "min_amount": 1})
    listing = balances(reader, paging, request.address, None)
    largest = max((int(row["amount"]) for row in listing.rows), default=1)
    return {"listing": listing, "shares": [int(row["amount"]) / largest for row in listing.rows]}


def _load_supply(reader: TableReader, request: PanelRequest) -> Row:
    """Returns the token's number of holders and its supply as figures."""
    known, reasons = holdings(reader, request.address)
    if known["holders"] is None:
        return {"figures": [Figure(label, None, first_sentence(reasons["holders"])) for label in ("Holders", "Supply")]}
    total = rounded_amount(known["total_balance"], reader.tokens([request.address]).get(request.address))
    # Some of a Stellar asset is in classic pools and claimable balances, so its balances do not give its supply.
    supply = Figure("Supply", total) if known["supply"] else Figure("Held", total, "By accounts and contracts")
    return {"figures": [Figure("Holders", f"{known['holders']:,}"), supply]}


def _load_balances(reader: TableReader, request: PanelRequest, limit: int = 25) -> Row:
    paging = request.parameters(AsOfPaging, "ledger", limit=limit)
    paging.sort = None if paging.ledger or paging.after else "ledger"
    listing = balances(reader, paging, None, request.account)
    return {"listing": listing, "tokens": reader.tokens(row["contract_id"] for row in listing.rows)}


def _search(reader: TableReader, request: PanelRequest) -> Row:
    text = request.address
    symbols = [text, text.upper(), *(["native"] if text.upper() == "XLM" else [])]
    listing = reader.page("tokens", Paging.model_validate({"symbol": symbols, "sort": "ledger", "limit": 25}))
    return {"listing": listing, "tokens": reader.tokens(row["contract_id"] for row in listing.rows)}


def _has_holders(reader: TableReader, contract: str) -> bool:
    """Returns whether the contract is a token, or keeps balances as one does without saying what it is."""
    return is_token(reader, contract) or reader.first_ledger("balance_changes", contract) is not None


PANELS: list[ApiExtension] = [
    ContractSection("supply", _load_supply, "", order=35, applies=is_token),
    ContractSection("holders", preview_of(_load_holders), _HOLDERS, order=40, applies=_has_holders),
    ContractTab("holders", _load_holders, _HOLDERS, order=20, applies=_has_holders),
    AccountSection("balances", preview_of(_load_balances), _BALANCES, order=10),
    AccountTab("balances", _load_balances, _BALANCES, order=20, fields=[FormField("ledger", "As of ledger")]),
    SearchSection("tokens", _search, read_template("found_tokens.html")),
]
