"""Resolves the records of a checkpoint's buckets into its entries, in the frames that plugins take as inputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from lumen_etl.chain.headers import Header
from lumen_etl.sources.archive.shards import SHARDS, ShardedRows
from lumen_etl.store.postgres.wire import TIMESTAMP
from lumen_etl.xdr.buckets.scanner import BucketRecords
from lumen_etl.xdr.records import DURABILITIES

MAX_BATCH_ROWS = 80_000
_GROUP_BYTES = 24 << 20

_HAS_ENTRY = pl.col("ledger").is_not_null()
_IS_WASM = pl.col("contract_id") == ""
_DURABILITY = pl.when("is_persistent").then(pl.lit(DURABILITIES[1])).otherwise(pl.lit(DURABILITIES[0]))
_CHANGE_TYPE = pl.when("is_archived").then(pl.lit("evicted")).otherwise(pl.lit("updated"))


@dataclass(frozen=True)
class EntryBatch:
    """Some of a checkpoint's entries, each as the change that would leave it as it is. No entry is in two batches.

    The frames have the columns of a ledger's frames of the same names, and are in no particular order. In each:
    - `ledger` is the last ledger that changed the entry, and `tx_hash` is null.
    - `ledger_closed_at` is the checkpoint's close time, since a bucket does not tell when that ledger closed.
    - `position` is the record's place among all the checkpoint's records, whatever the filter. It is lower than that of
      any real change, so the real change of the same ledger sorts after it.
    - `change_type` is `evicted` for an entry in the hot archive, and otherwise `updated`, since a bucket does not tell
      which ledger created an entry. An entry that has expired but is not evicted yet is `updated` too.
    """

    changes: pl.DataFrame
    """Contracts' storage entries, with their instances. An evicted one has a null `value`, as in a ledger."""
    account_changes: pl.DataFrame
    """The balances of accounts and trustlines. `previous_amount` is null."""
    lifetime_changes: pl.DataFrame
    """The lifetimes of storage entries and WASM. An evicted entry has none left, so `ledger` is the entry's own."""
    archived: pl.DataFrame
    """The evicted rows of `changes` again, as they were before the eviction: `updated`, and with their values."""
    wasms: tuple[bytes, ...]
    """WASM modules, live or evicted. They are read under any filter, since any contract may run them."""
    fraction_done: float
    """About how much of the checkpoint this batch and the earlier ones make up, from 0 to 1."""


class EntryCollector:
    """Takes all the records of a checkpoint, newest first and the live list before the hot archive, and resolves them.

    Records beyond a fixed amount of memory wait in temporary files in `folder`.
    """

    def __init__(self, header: Header, folder: Path) -> None:
        self._closed_at = pl.lit((header.close_time or 0) * 1_000_000, pl.Int64).cast(TIMESTAMP)
        self._stores = self._balances, self._entries, self._lifetimes = [ShardedRows(folder) for _ in range(3)]

    def add(self, records: BucketRecords) -> None:
        self._balances.add(records.balances)
        self._entries.add(records.entries)
        self._lifetimes.add(records.lifetimes)

    def close(self) -> None:
        for store in self._stores:
            store.close()

    def batches(self) -> Iterator[EntryBatch]:
        """Yields the entries. No frame has more than MAX_BATCH_ROWS rows, and no batch is empty."""
        for shards in self._shard_groups():
            balances = self._balances.read(shards).unique(["holder", "contract_id"], keep="first", maintain_order=True)
            balances = balances.filter(_HAS_ENTRY)
            entries = self._resolve_entries(shards)
            count = math.ceil(max(len(balances), len(entries)) / MAX_BATCH_ROWS)
            for index in range(count):
                fraction_done = (shards.start + len(shards) * (index + 1) / count) / SHARDS
                yield self._batch(_part(balances, index, count), _part(entries, index, count), fraction_done)

    def _shard_groups(self) -> Iterator[range]:
        """Yields runs of shards that are small enough to resolve together. It yields none if there is no record."""
        first, size = 0, 0.0
        for shard in range(SHARDS):
            size += sum(store.sizes[shard] for store in self._stores)
            if size >= _GROUP_BYTES or (size and shard == SHARDS - 1):
                yield range(first, shard + 1)
                first, size = shard + 1, 0.0

    def _resolve_entries(self, shards: range) -> pl.DataFrame:
        """Returns the storage entries and WASM of these shards, each joined to its lifetime if it has one."""
        # An eviction removes a key from the live list and adds it to the hot archive, so each list is resolved apart.
        in_each_list = self._entries.read(shards).unique(["key_hash", "is_archived"], keep="first", maintain_order=True)
        entries = in_each_list.filter(_HAS_ENTRY)
        if entries["is_archived"].any():
            entries = entries.unique("key_hash", keep="first", maintain_order=True)
        lifetimes = self._lifetimes.read(shards).drop("shard")
        joined = entries.join(lifetimes, on="key_hash", how="left", suffix="_of_lifetime", maintain_order="left_right")
        # An entry is repeated for each record of its lifetime, and the newest comes first.
        return joined.filter(pl.col("position").is_first_distinct())

    def _batch(self, balances: pl.DataFrame, entries: pl.DataFrame, fraction_done: float) -> EntryBatch:
        storage = entries.filter(~_IS_WASM)
        archived = storage.filter("is_archived").with_columns(is_archived=False)
        return EntryBatch(
            changes=self._changes(storage),
            account_changes=self._account_changes(balances),
            lifetime_changes=self._lifetime_changes(entries),
            archived=self._changes(archived),
            wasms=tuple(entries.filter(_IS_WASM)["value"].to_list()),
            fraction_done=fraction_done,
        )

    def _with_shared_columns(self, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.with_columns(ledger_closed_at=self._closed_at, tx_hash=pl.lit(None, pl.Binary))

    def _changes(self, storage: pl.DataFrame) -> pl.DataFrame:
        return self._with_shared_columns(storage).select(
            *("position", "ledger_closed_at", "ledger", "contract_id", "tx_hash"),
            value=pl.when(~pl.col("is_archived")).then("value"),
            wanted=True,
            change_type=_CHANGE_TYPE,
            durability=_DURABILITY,
            key="key",
        )

    def _account_changes(self, balances: pl.DataFrame) -> pl.DataFrame:
        return self._with_shared_columns(balances).select(
            *("ledger", "position", "ledger_closed_at", "contract_id", "tx_hash", "holder", "asset", "amount"),
            previous_amount=pl.lit(None, pl.Int64),
        )

    def _lifetime_changes(self, entries: pl.DataFrame) -> pl.DataFrame:
        rows = entries.filter(pl.col("is_archived") | pl.col("ledger_of_lifetime").is_not_null())
        return self._with_shared_columns(rows).select(
            pl.when("is_archived").then("ledger").otherwise("ledger_of_lifetime"),
            pl.when("is_archived").then("position").otherwise("position_of_lifetime"),
            *("ledger_closed_at", "contract_id", "tx_hash"),
            change_type=_CHANGE_TYPE,
            ledger_key_hash=pl.col("key_hash").bin.encode("hex"),
            live_until_ledger=pl.when(~pl.col("is_archived")).then("live_until_ledger"),
            durability=_DURABILITY,
            key=pl.when(~_IS_WASM).then("key"),
            wasm_hash=pl.when(_IS_WASM).then("key").bin.encode("hex"),
        )


def _part(rows: pl.DataFrame, index: int, count: int) -> pl.DataFrame:
    """Returns one of `count` nearly equal parts of a frame."""
    return rows[len(rows) * index // count : len(rows) * (index + 1) // count]
