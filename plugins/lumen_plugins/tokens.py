"""What tokens call themselves, and the balances that they keep in contract storage."""

import polars as pl

from lumen_etl.plugin import (
    Address,
    Amount,
    AppendTable,
    Boolean,
    Integer,
    LatestTable,
    Network,
    Settings,
    Text,
    Value,
    hookimpl,
    key,
    latest,
    table,
    value,
)
from lumen_plugins.state import CHANGE_TYPE, holder
from lumen_plugins.token_events import verified_asset

_ASSET_DECIMALS = 7


@table(
    columns=[
        Address("holder", "Whose balance it is."),
        Amount("amount", "In the token's smallest unit. Null once removed, or evicted: archived, and not zero."),
        Boolean("authorized", "A Stellar Asset Contract's flag. Null for other tokens."),
        CHANGE_TYPE,
    ],
    indexes=["holder"],
)
def balance_changes(changes: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """One row for each change to a balance in contract storage. A G account's XLM and classic assets are not there."""
    held = changes.filter(durability="persistent").with_columns(holder=holder(settings)).drop_nulls("holder")
    return held.with_columns(
        amount=pl.coalesce(value().i128(), value().field("amount").i128()),
        authorized=value().field("authorized").boolean(),
    ).filter(pl.col("amount").is_not_null() | ~value().exists())


@table(
    columns=[
        Text("name", "As the contract gives it, so anyone can copy one."),
        Text("symbol", "Likewise."),
        Integer("decimals", "Null for an NFT collection."),
        Text("asset", "`native` or `CODE:ISSUER`, only if the contract provably is that asset's."),
    ],
    key="contract_id",
    newest_per="contract_id",
)
def token_sightings(transfers: pl.DataFrame, changes: pl.DataFrame, network: Network) -> pl.DataFrame:
    """An asset's contract may never be deployed, so its transfers count as well as instances."""
    assets = transfers.drop_nulls("asset").unique("contract_id", keep="last")
    from_events = assets.select(
        "event_id", "asset", name="asset", symbol=pl.col("asset").str.extract("^([^:]+)"), decimals=_ASSET_DECIMALS
    )
    storage, metadata = Value(pl.col("storage")), Value(pl.col("metadata"))
    layouts = storage.field("METADATA"), storage.entry(["Meta"]), storage.entry(["Metadata"])
    from_instances = (
        changes.filter(key().is_instance_key())
        .with_columns(storage=value().storage().raw)
        .with_columns(metadata=pl.coalesce(layout.raw for layout in layouts))
        .select(
            "change_id",
            "contract_id",
            name=metadata.field("name").string(),
            symbol=metadata.field("symbol").string(),
            decimals=pl.coalesce(metadata.field("decimal").u32(), metadata.field("decimals").u32()),
        )
        .drop_nulls(["name", "symbol"])
    )
    from_instances = from_instances.with_columns(asset=verified_asset(from_instances, "name", network))
    return pl.concat([from_events, from_instances], how="diagonal_relaxed")


@hookimpl
def register_tables() -> list[AppendTable | LatestTable]:
    return [
        balance_changes,
        latest(
            "balances",
            of=balance_changes,
            key=["contract_id", "holder"],
            indexes=[("contract_id", "ledger"), ("holder", "ledger")],
            description="Each holder's newest balance of each token, where contract storage holds it.",
        ),
        token_sightings,
        latest(
            "tokens",
            of=token_sightings,
            key="contract_id",
            description="Each token's name, symbol and decimals, from its instance or from a verified asset's events.",
        ),
    ]
