"""Builds the table of token movements, from every event style that Stellar assets and SEP-41 tokens have used."""

from typing import TYPE_CHECKING

import polars as pl

from lumen_etl.plugin import Address, Amount, AppendTable, Network, Rollup, Text, Value, hookimpl, table, topic, value
from lumen_plugins.signers import call_signers
from lumen_plugins.stats import call_stats, token_stats
from lumen_plugins.token_events import NAMES, fungible_moves, verified_asset

if TYPE_CHECKING:
    from lumen_etl.plugin.api import ApiExtension


@table(
    version=1,
    fingerprint="73112f9f",
    events=NAMES,
    columns=[
        Text("kind", "`transfer`, `mint`, `burn` or `clawback`."),
        Address("from_addr", "Who paid. Null for a mint."),
        Address("to_addr", "Who was paid. Null for a burn or clawback."),
        Amount("amount", "In the token's smallest unit."),
        Text("to_muxed_id", "The recipient's muxed id or the payment's memo, if there is one."),
        Text("asset", "`native` or `CODE:ISSUER`, only if the contract provably is that asset's."),
        Text("operation_type", "Such as `payment`. Null where `transactions` is not indexed.", optional=True),
        Text(
            "to_muxed_id_type", "`id`, `text` or `hash`. Null too where `transactions` is not indexed.", optional=True
        ),
    ],
    indexes=["from_addr", "to_addr"],
)
def transfers(events: pl.DataFrame, network: Network, transactions: pl.DataFrame | None = None) -> pl.DataFrame:
    """One row for each transfer, mint, burn or clawback of a fungible token."""
    moves = fungible_moves(events).with_columns(claimed=topic(-1).string(), muxed=value().field("to_muxed_id").raw)
    muxed = Value(pl.col("muxed"))
    moves = moves.with_columns(asset=verified_asset(moves, "claimed", network), to_muxed_id=muxed.text())
    if transactions is None:
        return moves
    muxed_types = {"id": muxed.u64(), "text": muxed.string(), "hash": muxed.bytes()}
    muxed_type = pl.coalesce(pl.when(found.is_not_null()).then(pl.lit(name)) for name, found in muxed_types.items())
    typed = moves.with_columns(to_muxed_id_type=muxed_type)
    return typed.join(_operation_types(transactions), on="operation_id", how="left", maintain_order="left")


def _operation_types(transactions: pl.DataFrame) -> pl.DataFrame:
    """Returns the `operation_id` and `operation_type` of each operation of these transactions."""
    types = pl.col("operation_types").str.json_decode(pl.List(pl.String))
    listed = transactions.drop_nulls("operation_types").select("operation_id", operation_type=types)
    # A transaction has the id of its first operation.
    first, count = pl.col("operation_id"), pl.col("operation_type").list.len()
    return listed.with_columns(operation_id=pl.int_ranges(first, first + count)).explode(listed.columns)


@hookimpl
def register_tables() -> list[AppendTable | Rollup]:
    return [transfers, call_signers, token_stats, call_stats]


@hookimpl
def extend_api() -> "list[ApiExtension]":
    from lumen_plugins.serving.pages.transfers import PANELS
    from lumen_plugins.serving.transfers import EXTENSIONS

    return [*EXTENSIONS, *PANELS]
