"""Describes a checkpoint: where its files lie in a history archive, and the hash that its lists of buckets have."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Annotated, Literal

import msgspec

from lumen_etl.chain.headers import Header
from lumen_etl.chain.networks import Network

CHECKPOINT_INTERVAL = 64
LEVELS = 11
NEWEST_STATE_KEY = ".well-known/stellar-history.json"
EMPTY_BUCKET = "0" * 64

_Hash = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]


def checkpoint_at_or_before(ledger: int) -> int:
    """Returns the newest checkpoint that is not after this ledger. It is -1 for a ledger before the first one, 63."""
    return (ledger + 1) // CHECKPOINT_INTERVAL * CHECKPOINT_INTERVAL - 1


def state_key(checkpoint: int) -> str:
    return _key("history", f"{checkpoint:08x}", "json")


def headers_key(checkpoint: int) -> str:
    return _key("ledger", f"{checkpoint:08x}", "xdr.gz")


def bucket_key(bucket: str) -> str:
    return _key("bucket", bucket, "xdr.gz")


def _key(kind: str, name: str, suffix: str) -> str:
    return f"{kind}/{name[:2]}/{name[2:4]}/{name[4:6]}/{kind}-{name}.{suffix}"


class Level(msgspec.Struct, frozen=True):
    """The hashes of one level's two buckets, of which `curr` is the newer."""

    curr: _Hash
    snap: _Hash


class StateFile(msgspec.Struct, frozen=True, rename="camel"):
    """A checkpoint's JSON file. Version 2 came with protocol 23, and adds the hot archive."""

    version: Literal[1, 2]
    current_ledger: Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
    current_buckets: Annotated[list[Level], msgspec.Meta(min_length=LEVELS, max_length=LEVELS)]
    hot_archive_buckets: Annotated[list[Level], msgspec.Meta(max_length=LEVELS)] = []
    network_passphrase: str | None = None
    """Files from before stellar-core 14.1 name no network."""

    @property
    def bucket_list_hash(self) -> bytes:
        """The hash that the checkpoint's ledger header must have as its `bucketListHash`."""
        live = _list_hash(self.current_buckets)
        return live if self.version == 1 else sha256(live + _list_hash(self.hot_archive_buckets)).digest()

    @property
    def live_buckets(self) -> tuple[str, ...]:
        return _buckets(self.current_buckets)

    @property
    def hot_buckets(self) -> tuple[str, ...]:
        """The hot archive's buckets. Version 1 has none, since its hash would not cover them."""
        return () if self.version == 1 else _buckets(self.hot_archive_buckets)


def _list_hash(levels: Sequence[Level]) -> bytes:
    return sha256(b"".join(sha256(bytes.fromhex(level.curr + level.snap)).digest() for level in levels)).digest()


def _buckets(levels: Sequence[Level]) -> tuple[str, ...]:
    """Returns the hashes of the buckets that are not empty, newest first."""
    return tuple(bucket for level in levels for bucket in (level.curr, level.snap) if bucket != EMPTY_BUCKET)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose header matches its own hash, and whose lists of buckets match that header.

    So if `header.hash` equals a hash from a source that you trust, every entry that is read can be trusted as well.
    """

    network: Network
    header: Header
    live_buckets: tuple[str, ...]
    """The hashes of the live list's buckets, newest first."""
    hot_buckets: tuple[str, ...]
    """The hashes of the hot archive's buckets, newest first."""

    @property
    def ledger(self) -> int:
        return self.header.sequence
