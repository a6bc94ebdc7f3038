"""Serves the table `transfers`, and with it each address's activity."""

from lumen_etl.plugin.api import (
    ApiExtension,
    FilterRules,
    GraphQLRowType,
    TableRoute,
    TableTool,
    TextFormat,
)
from lumen_plugins.serving import activity, formats, statistics

_PARTIES = ("from_addr", "to_addr")
_ARRAY_NOTE = "A page if `after` is given, even empty."
_GRAPHQL_FIELDS = """
    eventId: String! contractId: String! fromAddr: String toAddr: String amount: String! ledger: Int!
    ledgerClosedAt: DateTime! kind: String! asset: String toMuxedId: String txHash: String
    operationType: String toMuxedIdType: String"""


EXTENSIONS: list[ApiExtension] = [
    *statistics.EXTENSIONS,
    *activity.EXTENSIONS,
    TableRoute("/contracts/<contract_id>/transfers", "transfers", f"A token's movements. {_ARRAY_NOTE}", is_array=True),
    TableRoute("/transfers", "transfers", f"Every token's movements. {_ARRAY_NOTE}", is_array=True),
    TableRoute("/accounts/<address>/transfers", "transfers", "A page of movements from or to an address.", _PARTIES),
    TableTool("transfers", "A token's transfers, mints, burns and clawbacks, newest first."),
    GraphQLRowType("transfers", "Transfer", _GRAPHQL_FIELDS),
    FilterRules(
        "transfers",
        {
            "kind": TextFormat.one_of("transfer", "mint", "burn", "clawback"),
            "asset": formats.ASSET,
            "operation_type": TextFormat.of_enum("OperationType"),
            "to_muxed_id_type": TextFormat.one_of("id", "text", "hash"),
        },
    ),
]
