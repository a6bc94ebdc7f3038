"""Builds the tables of lifetimes, which the `state` plugin registers.

The *lifetime* of a storage entry or of a WASM module is the last ledger in which it is live. After that it has
*expired*, and later the network *evicts* it. A persistent entry is then archived, and a temporary one is gone.
"""

import polars as pl

from lumen_etl.plugin import Integer, Json, Text, key, latest, table

# An evicted persistent entry is archived, and can be restored.
DELETED_WHEN = [{"change_type": "removed"}, {"change_type": "evicted", "durability": "temporary"}]


@table(
    fingerprint="48c127e4",
    columns=[
        Text("change_type", "`created`, `updated`, `restored`, `removed`, or `evicted` once it has expired."),
        Text("entry_type", "`instance`, `data` for any other storage entry, or `code` for WASM."),
        Text("durability", "`persistent` or `temporary`."),
        Text("ledger_key_hash", "SHA-256 of the entry's LedgerKey, as in `contract_data`."),
        Json("key", "The key of a `data` entry, decoded."),
        Text("wasm_hash", "The hash of a `code` entry's WASM."),
        Integer("live_until_ledger", "The last ledger in which it is live. Null once removed or evicted."),
        Integer("expiry_ledger", "The ledger after that, or the one that archived it. Null once it is gone for good."),
    ],
    indexes=["ledger_key_hash"],
)
def lifetime_history(lifetime_changes: pl.DataFrame) -> pl.DataFrame:
    """One row for each storage entry or WASM whose lifetime a ledger changed. For WASM, `contract_id` is empty."""
    is_code, is_instance = pl.col("wasm_hash").is_not_null(), key().is_instance_key()
    is_archived = (pl.col("change_type") == "evicted") & (pl.col("durability") == "persistent")
    return lifetime_changes.with_columns(
        entry_type=pl.when(is_code)
        .then(pl.lit("code"))
        .when(is_instance)
        .then(pl.lit("instance"))
        .otherwise(pl.lit("data")),
        key=pl.when(~is_instance).then(key().json()),
        expiry_ledger=pl.when(is_archived).then("ledger").otherwise(pl.col("live_until_ledger") + 1),
    )


lifetimes = latest(
    "lifetimes",
    of=lifetime_history,
    key=["contract_id", "ledger_key_hash"],
    indexes=[
        ("contract_id", "expiry_ledger", "ledger_key_hash"),
        ("contract_id", "entry_type"),
        ("contract_id", "ledger"),
        "expiry_ledger",
        "ledger_key_hash",
    ],
    description="The newest lifetime of each storage entry and of each WASM. For WASM, `contract_id` is empty.",
    created_when={"change_type": "created"},
    deleted_when=DELETED_WHEN,
    snapshot=True,
)
