"""Keeps a simulated chain's state in bucket lists, as stellar-core does, with stellar-sdk's own classes.

A *bucket* is an immutable set of records, each an entry or the key of a removed one. A *bucket list* has 11 levels of
two buckets. New records enter level 0, and each level spills into the next a quarter as often as the one before.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from stellar_sdk import xdr

_LEVELS = 11
_FIRST_PROTOCOL_WITH_HOT_ARCHIVE = 23
_LIVE, _DEAD, _INIT = (xdr.BucketEntryType[name].value for name in ("LIVEENTRY", "DEADENTRY", "INITENTRY"))
_ARCHIVED, _RESTORED = (xdr.HotArchiveBucketEntryType[f"HOT_ARCHIVE_{name}"].value for name in ("ARCHIVED", "LIVE"))
# For each type of entry, this gives its arm in both an entry and a key, the key's class, and the key's fields.
_KEYS: dict[str, tuple[str, Any, tuple[str, ...]]] = {
    "ACCOUNT": ("account", xdr.LedgerKeyAccount, ("account_id",)),
    "TRUSTLINE": ("trust_line", xdr.LedgerKeyTrustLine, ("account_id", "asset")),
    "OFFER": ("offer", xdr.LedgerKeyOffer, ("seller_id", "offer_id")),
    "DATA": ("data", xdr.LedgerKeyData, ("account_id", "data_name")),
    "CLAIMABLE_BALANCE": ("claimable_balance", xdr.LedgerKeyClaimableBalance, ("balance_id",)),
    "LIQUIDITY_POOL": ("liquidity_pool", xdr.LedgerKeyLiquidityPool, ("liquidity_pool_id",)),
    "CONTRACT_DATA": ("contract_data", xdr.LedgerKeyContractData, ("contract", "key", "durability")),
    "CONTRACT_CODE": ("contract_code", xdr.LedgerKeyContractCode, ("hash",)),
    "CONFIG_SETTING": ("config_setting", xdr.LedgerKeyConfigSetting, ("config_setting_id",)),
    "TTL": ("ttl", xdr.LedgerKeyTtl, ("key_hash",)),
}

Record = tuple[int, bytes]
"""A record's type, and the XDR of its entry or key."""


def key_of(entry: xdr.LedgerEntry) -> xdr.LedgerKey:
    arm, key_class, fields = _KEYS[entry.data.type.name]
    body = getattr(entry.data, arm)
    return xdr.LedgerKey(entry.data.type, **{arm: key_class(*(getattr(body, name) for name in fields))})


def framed(records: Iterable[bytes]) -> bytes:
    """Joins XDR values as an archive's files hold them: each after its size, whose top bit is set."""
    return b"".join((len(record) | 1 << 31).to_bytes(4) + record for record in records)


def unframed(content: bytes) -> Iterator[bytes]:
    """Yields the XDR values in an archive's unpacked file."""
    start = 0
    while start < len(content):
        end = start + 4 + (int.from_bytes(content[start : start + 4]) ^ 1 << 31)
        yield content[start + 4 : end]
        start = end


@dataclass(frozen=True)
class Bucket:
    """Records by the XDR of their keys. `meta` is the record that starts the file."""

    records: Mapping[bytes, Record] = field(default_factory=dict)
    meta: bytes = b""

    def content(self) -> bytes:
        """Returns the unpacked file. It is sorted by the keys' bytes, which differs a little from a node's order."""
        records = (kind.to_bytes(4) + body for _, (kind, body) in sorted(self.records.items()))
        return framed([self.meta, *records])

    @cached_property
    def hash(self) -> bytes:
        return hashlib.sha256(self.content()).digest() if self.records else bytes(32)


Levels = Sequence[tuple[Bucket, Bucket]]
"""The newer and the older bucket of each level, which a state file calls `curr` and `snap`."""


class BucketList:
    """One bucket list, either the live one or the hot archive."""

    def __init__(self, kind: xdr.BucketListType) -> None:
        self._kind = kind
        self._curr, self._snap = [Bucket()] * _LEVELS, [Bucket()] * _LEVELS
        self._next: dict[int, Bucket] = {}  # A level's merge becomes its `curr` only when the next spill arrives.

    def levels(self) -> Levels:
        return list(zip(self._curr, self._snap, strict=True))

    def hash(self) -> bytes:
        hashes = (hashlib.sha256(curr.hash + snap.hash).digest() for curr, snap in self.levels())
        return hashlib.sha256(b"".join(hashes)).digest()

    def add(self, ledger: int, protocol: int, records: Mapping[bytes, Record]) -> None:
        """Spills the levels that are due at this ledger, and then adds its records to level 0."""
        for level in range(_LEVELS - 1, 0, -1):
            if ledger % _spill_interval(level - 1) == 0:
                spilled = self._snap[level - 1] = self._curr[level - 1]
                self._curr[level - 1] = Bucket()
                self._curr[level] = self._next.pop(level, self._curr[level])
                # If this level spills before the merge lands, its present records will have moved to its `snap`.
                spills_first = (ledger + _spill_interval(level - 1)) % _spill_interval(level) == 0
                older = Bucket() if spills_first and level < _LEVELS - 1 else self._curr[level]
                self._next[level] = self._merge(older, spilled.records, protocol)
        self._curr[0] = self._merge(self._curr[0], records, protocol)

    def _merge(self, older: Bucket, newer: Mapping[bytes, Record], protocol: int) -> Bucket:
        """Returns a bucket with the records of both. INIT marks an entry that no older bucket has as live."""
        if not newer:
            return older
        merged = dict(older.records)
        for key, (kind, body) in newer.items():
            old_kind = merged[key][0] if key in merged and self._kind == xdr.BucketListType.LIVE else None
            if old_kind == _INIT and kind == _DEAD:
                del merged[key]
            else:
                merged[key] = _INIT if old_kind == _INIT else _LIVE if old_kind == _DEAD else kind, body
        has_type = protocol >= _FIRST_PROTOCOL_WITH_HOT_ARCHIVE
        extension = xdr.BucketMetadataExt(1, self._kind) if has_type else xdr.BucketMetadataExt(0)
        meta = xdr.BucketMetadata(xdr.Uint32(protocol), extension)
        return Bucket(merged, xdr.BucketEntry(xdr.BucketEntryType.METAENTRY, meta_entry=meta).to_xdr_bytes())


def _spill_interval(level: int) -> int:
    return 2 << 2 * level


class LedgerState:
    """The live bucket list and the hot archive of a chain, which starts with no entry.

    A simulated ledger may update an entry that it never created, or write an evicted one without restoring it. So the
    type of each record is worked out from the state, and not from the type of the change.
    """

    def __init__(self) -> None:
        self._live_list = BucketList(xdr.BucketListType.LIVE)
        self._hot_list = BucketList(xdr.BucketListType.HOT_ARCHIVE)
        self._live: dict[bytes, bytes] = {}
        self._archived: set[bytes] = set()
        self.checkpoints: dict[int, tuple[Levels, Levels | None]] = {}
        """Each checkpoint's live list and hot archive. The hot archive is None before protocol 23."""

    def apply(
        self, ledger: int, protocol: int, applied: Sequence[xdr.TransactionResultMetaV1], evicted: list[xdr.LedgerKey]
    ) -> bytes:
        """Applies a ledger's transactions and evictions, and returns the `bucketListHash` for its header."""
        written = dict(_writes(ledger, applied))
        hot_records = {key: (_RESTORED, key) for key in written if key in self._archived}
        self._archived -= hot_records.keys()
        for evicted_key in evicted:
            key = evicted_key.to_xdr_bytes()
            if (entry := written.get(key, self._live.get(key))) and _is_persistent(evicted_key):
                hot_records[key] = _ARCHIVED, entry
                self._archived.add(key)
            written[key] = written[_lifetime_key(key)] = None

        live_records = {}
        for key, entry in written.items():
            if entry:
                live_records[key] = _LIVE if key in self._live else _INIT, entry
                self._live[key] = entry
            elif self._live.pop(key, None):
                live_records[key] = _DEAD, key
        self._live_list.add(ledger, protocol, live_records)
        self._hot_list.add(ledger, protocol, hot_records)

        has_hot_archive = protocol >= _FIRST_PROTOCOL_WITH_HOT_ARCHIVE
        if (ledger + 1) % 64 == 0:
            self.checkpoints[ledger] = self._live_list.levels(), self._hot_list.levels() if has_hot_archive else None
        live_hash = self._live_list.hash()
        return hashlib.sha256(live_hash + self._hot_list.hash()).digest() if has_hot_archive else live_hash


def _writes(ledger: int, applied: Sequence[xdr.TransactionResultMetaV1]) -> Iterator[tuple[bytes, bytes | None]]:
    """Yields the XDR of each written key and of its entry, or None if it was removed, in the network's order."""
    phases = [
        *(transaction.fee_processing for transaction in applied),
        *(changes for transaction in applied for changes in _changes_of(transaction.tx_apply_processing)),
        *(transaction.post_tx_apply_fee_processing for transaction in applied),
    ]
    for change in (change for changes in phases for change in changes.ledger_entry_changes):
        if change.removed:
            yield change.removed.to_xdr_bytes(), None
        elif entry := change.created or change.updated or change.restored:
            yield (
                key_of(entry).to_xdr_bytes(),
                xdr.LedgerEntry(xdr.Uint32(ledger), entry.data, entry.ext).to_xdr_bytes(),
            )


def _changes_of(meta: xdr.TransactionMeta) -> list[xdr.LedgerEntryChanges]:
    """Returns a transaction's groups of changes in order, from any version of its meta."""
    operations: Sequence[xdr.OperationMeta | xdr.OperationMetaV2] = meta.operations or []
    if meta.v1:
        return [meta.v1.tx_changes, *(operation.changes for operation in meta.v1.operations)]
    if body := meta.v2 or meta.v3 or meta.v4:
        operations = body.operations
        return [body.tx_changes_before, *(operation.changes for operation in operations), body.tx_changes_after]
    return [operation.changes for operation in operations]


def _is_persistent(key: xdr.LedgerKey) -> bool:
    data = key.contract_data
    return data.durability == xdr.ContractDataDurability.PERSISTENT if data else key.contract_code is not None


def _lifetime_key(key: bytes) -> bytes:
    """Returns the key of the TTL entry that belongs to the entry with this key."""
    ttl = xdr.LedgerKeyTtl(xdr.Hash(hashlib.sha256(key).digest()))
    return xdr.LedgerKey(xdr.LedgerEntryType.TTL, ttl=ttl).to_xdr_bytes()
