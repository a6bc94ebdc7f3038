"""Serves the table `transfers`, and with it each address's activity."""

from lumen_etl.plugin.api import (
    AccountSection,
    ApiExtension,
    ContractTab,
    FilterRules,
    GraphQLRowType,
    Paging,
    PanelRequest,
    Party,
    Row,
    TableReader,
    TableRoute,
    TableTool,
    TextFormat,
)
from lumen_plugins.serving import activity, formats, read_template

_PARTIES = ("from_addr", "to_addr")
_ARRAY_NOTE = "A page if `after` is given, even empty."
_TEMPLATE = read_template("transfers.html")
_GRAPHQL_FIELDS = """
    eventId: String! contractId: String! fromAddr: String toAddr: String amount: String! ledger: Int!
    ledgerClosedAt: DateTime! kind: String! asset: String toMuxedId: String txHash: String
    operationType: String toMuxedIdType: String"""


def _load_token_transfers(reader: TableReader, request: PanelRequest) -> Row:
    return {"listing": reader.page("transfers", request.parameters(Paging), contract=request.address)}


def _load_account_transfers(reader: TableReader, request: PanelRequest) -> Row:
    listing = reader.page("transfers", request.parameters(Paging), party=Party(_PARTIES, request.address))
    return {"listing": listing, "of_account": True, "tokens": reader.tokens(row["contract_id"] for row in listing.rows)}


EXTENSIONS: list[ApiExtension] = [
    *activity.EXTENSIONS,
    TableRoute("/contracts/<contract_id>/transfers", "transfers", f"A token's movements. {_ARRAY_NOTE}", is_array=True),
    TableRoute("/transfers", "transfers", f"Every token's movements. {_ARRAY_NOTE}", is_array=True),
    TableRoute("/accounts/<address>/transfers", "transfers", "A page of movements from or to an address.", _PARTIES),
    TableTool("transfers", "A token's transfers, mints, burns and clawbacks, newest first."),
    GraphQLRowType("transfers", "Transfer", _GRAPHQL_FIELDS),
    ContractTab("transfers", _load_token_transfers, _TEMPLATE, order=10),
    AccountSection("transfers", _load_account_transfers, _TEMPLATE, order=30),
    FilterRules(
        "transfers",
        {
            "kind": TextFormat.one_of("transfer", "mint", "burn", "clawback"),
            "asset": formats.ASSET,
            "to_muxed_id_type": TextFormat.one_of("id", "text", "hash"),
        },
    ),
]
