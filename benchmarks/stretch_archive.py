"""Makes a history archive of any size from the entries of a small real one, with true hashes.

python -m benchmarks.stretch_archive REAL_ARCHIVE FOLDER --entries 20000000

Each entry is a copy of a real one under a new key. The mix is an assumption about mainnet, given in SHARES. A lifetime
counts as an entry. Shadowed records, DEAD records and a hot archive come on top. Each bucket is about twice as large
as the next newer one. Unlike a node's, the buckets are not sorted, which the reader does not rely on.
"""

import argparse
import gzip
import json
from collections import defaultdict
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import msgspec
import numpy as np
from isal import igzip
from stellar_sdk import xdr

from benchmarks.common import show
from lumen_etl.native.jit import Buffer
from lumen_etl.sources.archive import HistoryArchive, checkpoints
from lumen_etl.testing.bucket_list import framed, key_of, unframed

CHECKPOINT = 58_720_255
# Each storage entry and instance also has a lifetime, so these add up to 1 with those counted twice.
SHARES = {"account": 0.20, "trustline": 0.36, "offer": 0.04, "storage": 0.195, "instance": 0.005}
SHADOWED, DEAD, ARCHIVED = 0.15, 0.03, 0.10  # These are shares of the entries. Only storage is archived.
BUCKETS = 2 * checkpoints.LEVELS - 1  # The last level never spills, so it has no `snap`.
_TEMPLATES_PER_KIND, _ROWS_AT_ONCE = 40, 100_000
_LIVE, _DEAD, _ARCHIVED = 0, 1, 0
_LEDGER_AT, _KEY_HASH_AT, _LIVE_UNTIL_AT = 0, 8, 40

random = np.random.default_rng(0)


@dataclass(frozen=True)
class Template:
    """A real entry and its key, as XDR. `unique` is the 32 bytes in both that each copy replaces.

    `family` is the issuer or contract whose last bytes vary among copies, so that there are many of those too.
    """

    entry: bytes
    key: bytes
    unique: bytes
    family: bytes | None = None

    def copies(self, count: int, families: int) -> tuple[Buffer, Buffer]:
        """Returns new entries and their keys, one in each row. A few families get most of them."""
        uniques = random.integers(0, 256, (count, 32), np.uint8)
        variants = _words(families ** random.random(count) ** 2 - 1)
        copies = _repeated(self.entry, count), _repeated(self.key, count)
        for original, rows in zip((self.entry, self.key), copies, strict=True):
            rows[:, original.index(self.unique) :][:, :32] = uniques
            if self.family:
                rows[:, original.index(self.family) + 28 :][:, :4] ^= variants
        return copies


class BucketWriter:
    def __init__(self, folder: Path, name: str, kind: xdr.BucketListType) -> None:
        self._folder, self._draft, self._hash = folder, folder / f"{name}.part", sha256()
        self._file = igzip.open(self._draft, "wb", compresslevel=2)
        meta = xdr.BucketMetadata(xdr.Uint32(23), xdr.BucketMetadataExt(1, kind))
        self.write(framed([xdr.BucketEntry(xdr.BucketEntryType.METAENTRY, meta_entry=meta).to_xdr_bytes()]))

    def write(self, data: bytes) -> None:
        self._hash.update(data)
        self._file.write(data)

    def add(self, record_type: int, rows: Buffer) -> None:
        start = (4 + rows.shape[1] | 1 << 31).to_bytes(4) + record_type.to_bytes(4)
        self.write(np.hstack([_repeated(start, len(rows)), rows]).tobytes())

    def finish(self) -> str:
        """Moves the file to its place in the archive, and returns its hash."""
        self._file.close()
        self._draft.rename(_prepared(self._folder / checkpoints.bucket_key(self._hash.hexdigest())))
        return self._hash.hexdigest()


def _prepared(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _repeated(data: bytes, count: int) -> Buffer:
    return np.tile(np.frombuffer(data, np.uint8), (count, 1))


def _words(numbers: np.ndarray) -> Buffer:
    return numbers.astype(">u4").view(np.uint8).reshape(-1, 4)


def _stamped(entries: Buffer, bucket: int) -> Buffer:
    """Gives each entry a last change in a ledger that suits the age of this bucket."""
    entries[:, _LEDGER_AT:][:, :4] = _words(CHECKPOINT - random.integers(2 << bucket, 4 << bucket, len(entries)))
    return entries


def _lifetimes(keys: list[bytes]) -> tuple[Buffer, Buffer]:
    """Returns a TTL entry for each of these keys, and those entries' own keys. Some have expired."""
    data = xdr.LedgerEntryData(xdr.LedgerEntryType.TTL, ttl=xdr.TTLEntry(xdr.Hash(bytes(32)), xdr.Uint32(0)))
    entries = _repeated(xdr.LedgerEntry(xdr.Uint32(0), data, xdr.LedgerEntryExt(0)).to_xdr_bytes(), len(keys))
    hashes = np.frombuffer(b"".join([sha256(key).digest() for key in keys]), np.uint8)
    entries[:, _KEY_HASH_AT:_LIVE_UNTIL_AT] = hashes.reshape(-1, 32)
    entries[:, _LIVE_UNTIL_AT:][:, :4] = _words(CHECKPOINT + random.integers(-100_000, 2_000_000, len(keys)))
    return entries, entries[:, _KEY_HASH_AT - 4 : _LIVE_UNTIL_AT]


def _template(entry: xdr.LedgerEntry) -> tuple[str, Template] | None:
    """Returns the entry's kind and template, or None if its key has no 32 bytes that can be replaced."""
    data, both = entry.data, (entry.to_xdr_bytes(), key_of(entry).to_xdr_bytes())
    if data.account:
        return "account", Template(*both, data.account.account_id.to_xdr_bytes()[-32:])
    if data.offer:
        return "offer", Template(*both, data.offer.seller_id.to_xdr_bytes()[-32:])
    if (line := data.trust_line) and not line.asset.liquidity_pool_id:
        return "trustline", Template(*both, line.account_id.to_xdr_bytes()[-32:], line.asset.to_xdr_bytes()[-32:])
    if stored := data.contract_data:
        contract = stored.contract.to_xdr_bytes()[-32:]
        if stored.val.instance:
            return "instance", Template(*both, contract)
        addresses = [item.address for item in (stored.key.vec.sc_vec if stored.key.vec else []) if item.address]
        if addresses and (holder := addresses[0].to_xdr_bytes()[-32:]) != contract:
            return "storage", Template(*both, holder, contract)
    return None


def _read_real(real: Path) -> tuple[dict[str, list[Template]], dict[bytes, bytes]]:
    """Returns some templates of each kind, and the WASM entries by their keys."""
    templates, wasms = defaultdict(list), {}
    for bucket in HistoryArchive(str(real)).checkpoint().live_buckets:
        for record in unframed(gzip.decompress((real / checkpoints.bucket_key(bucket)).read_bytes())):
            if (entry := xdr.BucketEntry.from_xdr_bytes(record).live_entry) is None:
                continue
            if entry.data.contract_code:
                wasms[key_of(entry).to_xdr_bytes()] = entry.to_xdr_bytes()
            elif found := _template(entry):
                templates[found[0]].append(found[1])
    return {kind: found[:: len(found) // _TEMPLATES_PER_KIND + 1] for kind, found in templates.items()}, wasms


def _add_entries(buckets: list[BucketWriter], bucket: int, entries: Buffer, keys: Buffer, dead: int) -> None:
    """Adds entries to a bucket, and older values of some to the next. The first `dead` of them are removed ones."""
    buckets[bucket].add(_LIVE, _stamped(entries[dead:], bucket))
    if bucket + 1 < len(buckets):
        buckets[bucket].add(_DEAD, keys[:dead])
        # The oldest bucket holds half the entries and can shadow none, so the others shadow twice their share.
        buckets[bucket + 1].add(_LIVE, _stamped(entries[: dead + int(2 * SHADOWED * len(entries))], bucket + 1))


def _write_checkpoint(real: Path, folder: Path, live: list[str], hot: list[str]) -> None:
    """Writes the state file, and a header that is the real one with a new sequence, protocol and hash."""

    def levels(hashes: list[str]) -> list[checkpoints.Level]:
        padded = hashes + [checkpoints.EMPTY_BUCKET] * (2 * checkpoints.LEVELS - len(hashes))
        return list(map(checkpoints.Level, padded[::2], padded[1::2]))

    original = json.loads((real / checkpoints.NEWEST_STATE_KEY).read_text())
    state = checkpoints.StateFile(2, CHECKPOINT, levels(live), levels(hot), original["networkPassphrase"])
    headers = gzip.decompress((real / checkpoints.headers_key(original["currentLedger"])).read_bytes())
    entry = xdr.LedgerHeaderHistoryEntry.from_xdr_bytes(list(unframed(headers))[-1])
    entry.header.ledger_seq, entry.header.ledger_version = xdr.Uint32(CHECKPOINT), xdr.Uint32(23)
    entry.header.bucket_list_hash = xdr.Hash(state.bucket_list_hash)
    entry.hash = xdr.Hash(sha256(entry.header.to_xdr_bytes()).digest())
    _prepared(folder / checkpoints.headers_key(CHECKPOINT)).write_bytes(gzip.compress(framed([entry.to_xdr_bytes()])))
    for key in (checkpoints.state_key(CHECKPOINT), checkpoints.NEWEST_STATE_KEY):
        _prepared(folder / key).write_bytes(msgspec.json.encode(state))


def stretch(real: Path, folder: Path, total: int) -> dict[str, int]:
    """Writes an archive of about `total` live entries, and returns how many it has of each kind."""
    folder.mkdir(parents=True)
    templates, wasms = _read_real(real)
    buckets = [BucketWriter(folder, str(number), xdr.BucketListType.LIVE) for number in range(BUCKETS)]
    hot = BucketWriter(folder, "hot", xdr.BucketListType.HOT_ARCHIVE)
    counts: dict[str, int] = defaultdict(int, wasm=len(wasms), lifetime=len(wasms))
    families = total // 5000 + 1
    for kind, template in ((name, one) for name in SHARES for one in templates[name]):
        of_template = total * SHARES[kind] / len(templates[kind])
        for bucket in range(BUCKETS):
            in_bucket = round(of_template / 2 ** (BUCKETS - bucket))
            for start in range(0, in_bucket, _ROWS_AT_ONCE):
                count = min(in_bucket - start, _ROWS_AT_ONCE)
                dead = int(2 * DEAD * count)
                entries, keys = template.copies(count + dead, families)
                _add_entries(buckets, bucket, entries, keys, dead)
                counts[kind] += count
                if kind in ("storage", "instance"):
                    nearby = min(max(bucket + random.integers(-2, 2), 0), BUCKETS - 1)
                    _add_entries(buckets, nearby, *_lifetimes([key.tobytes() for key in keys]), dead)
                    counts["lifetime"] += count
        if kind == "storage" and template.key.endswith(xdr.ContractDataDurability.PERSISTENT.to_xdr_bytes()):
            archived, _ = template.copies(round(ARCHIVED * of_template), families)
            hot.add(_ARCHIVED, _stamped(archived, BUCKETS))
            counts["archived"] += len(archived)
    buckets[-1].write(framed(_LIVE.to_bytes(4) + entry for entry in wasms.values()))
    buckets[-1].add(_LIVE, _stamped(_lifetimes(list(wasms))[0], BUCKETS))
    _write_checkpoint(real, folder, [bucket.finish() for bucket in buckets], [hot.finish()])
    (folder / "counts.json").write_text(json.dumps(counts))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("real", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--entries", type=int, default=20_000_000)
    arguments = parser.parse_args()
    for kind, count in stretch(arguments.real, arguments.folder, arguments.entries).items():
        show(kind, f"{count:,}")


if __name__ == "__main__":
    main()
