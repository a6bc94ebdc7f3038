"""Builds the tables of contract storage.

A contract's *instance* is the one entry that holds its code and its instance storage. `contract_state` has the changes
of instances, and `contract_data` those of every other entry.
"""

import base64
import hashlib
from functools import lru_cache
from typing import TYPE_CHECKING

import polars as pl

from lumen_etl.plugin import AppendTable, Json, LatestTable, Settings, Text, hookimpl, key, latest, table, value
from lumen_plugins.lifetimes import DELETED_WHEN, lifetime_history, lifetimes

if TYPE_CHECKING:
    from lumen_etl.plugin.api import ApiExtension

CHANGE_TYPE = Text("change_type", "`created`, `updated`, `restored`, `removed`, or `evicted` once it has expired.")


@table(
    fingerprint="6b8e866e",
    columns=[
        CHANGE_TYPE,
        Text("wasm_hash", "The contract's code. Null unless it is a WASM of its own."),
        Json("storage", "The instance storage, decoded as any Map. Null once evicted."),
    ],
)
def contract_state(changes: pl.DataFrame) -> pl.DataFrame:
    """A contract's instance entry at the end of each ledger that changed it."""
    ledger = ["contract_id", "ledger"]
    is_new = (pl.col("change_type") == "created").any().over(ledger)
    return (
        changes.filter(key().is_instance_key())
        .with_columns(change_type=pl.when(is_new).then(pl.lit("created")).otherwise("change_type"))
        .unique(ledger, keep="last")
        .with_columns(wasm_hash=value().wasm_hash(), storage=value().storage().json())
    )


@table(
    fingerprint="c297e19c",
    columns=[
        CHANGE_TYPE,
        Text("durability", "`persistent` or `temporary`."),
        Text("key_hash", "SHA-256 of the base64 text of the key's XDR, as Lumenqraph has it."),
        Text("ledger_key_hash", "SHA-256 of the entry's LedgerKey, which also tells contract and durability."),
        Text("label", "The Symbol that the key is or starts with, in lower case."),
        Json("key", "The key, decoded."),
        Json("value", "The new value, decoded. Null once removed or evicted."),
    ],
    indexes=["ledger_key_hash"],
)
def contract_data(changes: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """One row for each change to a storage entry other than the instance."""
    entries = changes.filter(~key().is_instance_key())
    hashes = [_hashes(*place) for place in entries[["contract_id", "key", "durability"]].rows()]
    symbol = pl.coalesce(key().symbol(), key().item(0).symbol()).str.to_lowercase()
    return entries.with_columns(
        key_hash=pl.Series([of_key for of_key, _ in hashes], dtype=pl.String),
        ledger_key_hash=pl.Series([of_ledger_key for _, of_ledger_key in hashes], dtype=pl.String),
        label=pl.when(holder(settings).is_not_null()).then(pl.lit("balance")).otherwise(symbol),
        key=key().json(),
        value=value().json(),
    )


def holder(settings: Settings) -> pl.Expr:
    """Returns the address in a key of the form `[Balance, holder]`, and null for any other key."""
    is_balance = (key().item(0).symbol() == settings.balance_key_symbol) & ~key().item(2).exists()
    return pl.when(is_balance).then(key().item(1).address())


@lru_cache(maxsize=4096)
def _hashes(contract: str, key_xdr: bytes, durability: str) -> tuple[str, str]:
    """Returns an entry's `key_hash` and `ledger_key_hash`."""
    ledger_key = _ledger_key_start(contract) + key_xdr + (durability == "persistent").to_bytes(4)
    return hashlib.sha256(base64.b64encode(key_xdr)).hexdigest(), hashlib.sha256(ledger_key).hexdigest()


@lru_cache(maxsize=10_000)
def _ledger_key_start(contract: str) -> bytes:
    """Returns the XDR that starts each LedgerKey of the contract: the type CONTRACT_DATA, then its address."""
    return (6).to_bytes(4) + (1).to_bytes(4) + base64.b32decode(contract)[1:33]


@hookimpl
def register_tables() -> list[AppendTable | LatestTable]:
    return [
        contract_state,
        latest(
            "contract_state_latest",
            of=contract_state,
            key="contract_id",
            description="Each contract's newest instance entry, from the ledgers or fetched over RPC.",
            snapshot=True,
        ),
        contract_data,
        latest(
            "contract_data_latest",
            of=contract_data,
            key=["contract_id", "key_hash", "durability"],
            indexes=[("contract_id", "ledger"), ("contract_id", "label", "key_hash"), "ledger_key_hash"],
            created_when={"change_type": "created"},
            deleted_when=DELETED_WHEN,
            snapshot=True,
        ),
        lifetime_history,
        lifetimes,
    ]


@hookimpl
def extend_api() -> "list[ApiExtension]":
    from lumen_plugins.serving.pages.state import PANELS
    from lumen_plugins.serving.state import EXTENSIONS

    return [*EXTENSIONS, *PANELS]
