"""Builds the table of token movements, from every event style that Stellar assets and SEP-41 tokens have used."""

from typing import TYPE_CHECKING

import polars as pl

from lumen_etl.plugin import Address, Amount, AppendTable, Network, Text, hookimpl, table, topic, value
from lumen_plugins.token_events import NAMES, fungible_moves, verified_asset

if TYPE_CHECKING:
    from lumen_etl.plugin.api import ApiExtension


@table(
    version=1,
    fingerprint="f040c632",
    events=NAMES,
    columns=[
        Text("kind", "`transfer`, `mint`, `burn` or `clawback`."),
        Address("from_addr", "Who paid. Null for a mint."),
        Address("to_addr", "Who was paid. Null for a burn or clawback."),
        Amount("amount", "In the token's smallest unit."),
        Text("to_muxed_id", "The recipient's muxed id or the payment's memo, if there is one."),
        Text("asset", "`native` or `CODE:ISSUER`, only if the contract provably is that asset's."),
    ],
    indexes=["from_addr", "to_addr"],
)
def transfers(events: pl.DataFrame, network: Network) -> pl.DataFrame:
    """One row for each transfer, mint, burn or clawback of a fungible token."""
    moves = fungible_moves(events).with_columns(
        claimed=topic(-1).string(), to_muxed_id=value().field("to_muxed_id").text()
    )
    return moves.with_columns(asset=verified_asset(moves, "claimed", network))


@hookimpl
def register_tables() -> list[AppendTable]:
    return [transfers]


@hookimpl
def extend_api() -> "list[ApiExtension]":
    from lumen_plugins.serving.transfers import EXTENSIONS

    return EXTENSIONS
