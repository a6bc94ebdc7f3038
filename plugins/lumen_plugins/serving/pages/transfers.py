"""Shows the transfers of a token, an address or a transaction, and an address's activity."""

from lumen_etl.plugin.api import (
    AccountSection,
    AccountTab,
    ApiExtension,
    ContractTab,
    FormField,
    Listing,
    Paging,
    PanelRequest,
    Party,
    Row,
    TableReader,
    TransactionSection,
)
from lumen_plugins.serving import activity, read_template
from lumen_plugins.serving.pages import is_token, preview_of, statistics

_PARTIES = ("from_addr", "to_addr")
_FIELDS = (
    FormField("kind", "Kind", ["transfer", "mint", "burn", "clawback"]),
    FormField("from", "From"),
    FormField("to", "To"),
)
_TOKEN_FIELD = FormField("contract_id", "Token")
_ACTIVITY_FIELDS = (FormField("type", "Type", list(activity.TYPES)), FormField("contract_id", "Token or contract"))
_TEMPLATE, _ACTIVITY_TEMPLATE = read_template("transfers.html"), read_template("activity.html")


def _with_tokens(reader: TableReader, listing: Listing) -> Row:
    return {"listing": listing, "tokens": reader.tokens(row["contract_id"] for row in listing.rows)}


def _load_of_contract(reader: TableReader, request: PanelRequest) -> Row:
    """Returns a token's own transfers, or those that a contract such as a pool sent and received.

    A pool can also be a token, so a token's tab offers both views.
    """
    contract, paging = request.address, request.parameters(Paging, *(field.name for field in _FIELDS))
    has_views = is_token(reader, contract)
    has_only_swaps = reader.first_ledger("swaps", contract) and not reader.first_ledger("transfers", contract)
    view = request.query.get("view") or ("own" if has_views and not has_only_swaps else "party")
    if view == "own":
        listing = reader.page("transfers", paging, contract=contract)
    else:
        listing = reader.page("transfers", paging, party=Party(_PARTIES, contract))
    return _with_tokens(reader, listing) | {"view": has_views and view, "party": view != "own" and contract}


def _load_of_account(reader: TableReader, request: PanelRequest) -> Row:
    paging = request.parameters(Paging, *(field.name for field in (*_FIELDS, _TOKEN_FIELD)))
    listing = reader.page("transfers", paging, party=Party(_PARTIES, request.address))
    return _with_tokens(reader, listing) | {"party": request.account}


def _load_of_transaction(reader: TableReader, request: PanelRequest) -> Row:
    paging = Paging.model_validate({"tx_hash": request.address, "ledger": request.ledger, "order": "asc", "limit": 100})
    return _with_tokens(reader, reader.page("transfers", paging)) | {"of_transaction": True}


def _load_activity(reader: TableReader, request: PanelRequest, limit: int = 25) -> Row:
    paging = request.parameters(activity.ActivityPaging, "type", "contract_id", limit=limit)
    listing = activity.list_activity(reader, paging, request.address)
    columns = "contract_id", "sell_token", "buy_token"
    tokens = reader.tokens(row["details"].get(column) for row in listing.rows for column in columns)
    return {"listing": listing, "account": request.account, "tokens": tokens}


PANELS: list[ApiExtension] = [
    *statistics.PANELS,
    ContractTab("transfers", _load_of_contract, _TEMPLATE, order=10, fields=_FIELDS),
    AccountSection("activity", preview_of(_load_activity), _ACTIVITY_TEMPLATE, order=30),
    AccountTab("activity", _load_activity, _ACTIVITY_TEMPLATE, order=10, fields=_ACTIVITY_FIELDS),
    AccountTab("transfers", _load_of_account, _TEMPLATE, order=30, fields=[*_FIELDS, _TOKEN_FIELD]),
    TransactionSection("transfers", _load_of_transaction, _TEMPLATE, order=20),
]
