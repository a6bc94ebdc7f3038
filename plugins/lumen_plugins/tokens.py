"""Builds the tables of tokens' names and decimals, and of their holders' balances."""

from typing import TYPE_CHECKING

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
from lumen_plugins.state import holder
from lumen_plugins.token_events import verified_asset

if TYPE_CHECKING:
    from lumen_etl.plugin.api import ApiExtension

_ASSET_DECIMALS = 7


@table(
    version=2,
    fingerprint="abdf9d5b",
    columns=[
        Address("holder", "Whose balance it is."),
        Amount("amount", "In the token's smallest unit. Null once removed."),
        Boolean("authorized", "A Stellar Asset Contract's flag. Null for other tokens, and for a G account."),
        Text("change_type", "`created`, `updated`, `restored` or `removed`. An eviction changes no balance."),
    ],
    indexes=["holder"],
)
def balance_changes(
    changes: pl.DataFrame, settings: Settings, account_changes: pl.DataFrame | None = None
) -> pl.DataFrame:
    """One row for each change to a balance. A G account's XLM or trustline has one for its net change in a ledger."""
    held = changes.filter(durability="persistent").with_columns(holder=holder(settings)).drop_nulls("holder")
    # Evictions are left out, since the holder of an evicted balance still owns it. An eviction also shows only the
    # key, and an NFT collection keeps a count under the same key.
    in_storage = held.with_columns(
        amount=pl.coalesce(value().i128(), value().field("amount").i128()),
        authorized=value().field("authorized").boolean(),
    ).filter(pl.col("amount").is_not_null() | (pl.col("change_type") == "removed"))
    if account_changes is None:
        return in_storage
    was_absent, is_absent = pl.col("previous_amount").is_null(), pl.col("amount").is_null()
    change_type = pl.when(is_absent).then(pl.lit("removed")).when(was_absent).then(pl.lit("created"))
    in_accounts = account_changes.select(
        "change_id", "holder", pl.col("amount").cast(pl.Int128), change_type=change_type.otherwise(pl.lit("updated"))
    )
    return pl.concat([in_storage.select(*in_accounts.columns, "authorized"), in_accounts], how="diagonal")


@table(
    version=2,
    fingerprint="b19ef764",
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
    assets = transfers[["event_id", "contract_id", "asset"]].drop_nulls("asset").unique("contract_id", keep="last")
    from_events = assets.select(
        "event_id", "asset", name="asset", symbol=pl.col("asset").str.extract("^([^:]+)"), decimals=_ASSET_DECIMALS
    )
    # Every layout has a key `name` or `Name`. Most instances have neither, and are not worth taking apart.
    if (instances := changes.filter(key().is_instance_key(), value().raw.bin.contains(b"ame"))).is_empty():
        return from_events
    storage = Value(pl.col("storage"))
    layouts = storage.field("METADATA"), storage.entry(["Meta"]), storage.entry(["Metadata"])
    from_instances = (
        instances.with_columns(storage=value().storage().raw)
        .with_columns(metadata=pl.coalesce(layout.raw for layout in layouts))
        .select(
            "change_id",
            "contract_id",
            name=_described("name").string(),
            symbol=_described("symbol").string(),
            decimals=pl.coalesce(_described("decimal").u32(), _described("decimals").u32()),
        )
        .drop_nulls(["name", "symbol"])
    )
    from_instances = from_instances.with_columns(asset=verified_asset(from_instances, "name", network))
    return pl.concat([from_events, from_instances], how="diagonal_relaxed")


def _described(field: str) -> Value:
    """Returns a field of a token's metadata, or else the instance's entry of that name, such as `[Name]`."""
    together, apart = Value(pl.col("metadata")).field(field), Value(pl.col("storage")).entry([field.title()])
    return Value(pl.coalesce(together.raw, apart.raw))


@hookimpl
def register_tables() -> list[AppendTable | LatestTable]:
    return [
        balance_changes,
        latest(
            "balances",
            of=balance_changes,
            key=["contract_id", "holder"],
            indexes=[("contract_id", "ledger"), ("holder", "ledger"), ("contract_id", "amount", "holder")],
            description="Each holder's newest balance of each token.",
            created_when={"change_type": "created"},
            deleted_when={"change_type": "removed"},
            snapshot=True,
            total_of="amount",
        ),
        token_sightings,
        latest(
            "tokens",
            of=token_sightings,
            key="contract_id",
            description="Each token's name, symbol and decimals, from its instance or from a verified asset's events. "
            "An instance fetched over RPC counts too.",
            snapshot=True,
        ),
    ]


@hookimpl
def extend_api() -> "list[ApiExtension]":
    from lumen_plugins.serving.pages.tokens import PANELS
    from lumen_plugins.serving.tokens import EXTENSIONS

    return [*EXTENSIONS, *PANELS]
