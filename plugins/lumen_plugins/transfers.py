"""Token movements: Stellar Asset Contracts and SEP-41 tokens, in every event style they have used."""

import polars as pl

from lumen_etl.plugin import Address, Amount, AppendTable, Network, Text, hookimpl, table, topic, topic_count, value


@table(
    version=1,
    events=["transfer", "mint", "burn", "clawback"],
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
    kind, parties, first, second = pl.col("kind"), pl.col("parties"), pl.col("first"), pl.col("second")
    moves = events.select(
        "event_id",
        "contract_id",
        kind=topic(0).symbol(),
        first=topic(1).address(),
        second=topic(2).address(),
        parties=topic_count() - 1 - topic(-1).is_string(),
        claimed_asset=topic(-1).string(),
        amount=pl.coalesce(value().i128(), value().field("amount").i128()),
        to_muxed_id=value().field("to_muxed_id").text(),
        is_nft=value().field("token_id").exists(),
    ).filter(
        pl.col("amount").is_not_null() & ~pl.col("is_nft") & kind.is_not_null() & first.is_not_null(),
        ((parties == 1) & (kind != "transfer")) | ((parties == 2) & (kind != "burn") & second.is_not_null()),
    )
    # Older mints and clawbacks name the admin first, so the holder is the last address.
    holder = pl.coalesce(second, first)
    return moves.with_columns(
        from_addr=pl.when(kind == "transfer").then(first).when(kind != "mint").then(holder),
        to_addr=pl.when(kind.is_in(["transfer", "mint"])).then(holder),
        asset=_verified_asset(moves["claimed_asset"], network),
    )


def _verified_asset(claims: pl.Series, network: Network) -> pl.Expr:
    """Any contract can name an asset. Only the contract whose address derives from it is believed."""
    assets = claims.drop_nulls().unique()
    contracts = pl.Series([network.asset_contract(asset) for asset in assets.to_list()], dtype=pl.String)
    genuine = pl.col("claimed_asset").replace_strict(assets, contracts, default=None)
    return pl.when(genuine == pl.col("contract_id")).then("claimed_asset")


@hookimpl
def register_tables() -> list[AppendTable]:
    return [transfers]
