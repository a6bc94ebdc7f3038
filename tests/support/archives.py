"""Reads a history archive with stellar-sdk alone, as the oracle for the reader, and edits archives for tests."""

import gzip
import json
import random
from hashlib import sha256

import polars as pl
from stellar_sdk import Address, Asset, StrKey, xdr

from lumen_etl.sources.archive import HistoryArchive
from lumen_etl.testing import (
    Chain,
    account,
    balance,
    contract,
    evict,
    evict_wasm,
    lifetime,
    remove,
    transaction,
    upload,
    wasm_lifetime,
    write,
)
from lumen_etl.testing.bucket_list import framed, key_of, unframed

CONTRACTS = [contract(name) for name in "abc"]
ASSETS = ["native", f"USD:{account('bank')}", f"LONGERCODE:{account('bank')}"]
COLUMNS = {
    "changes": ["contract_id", "durability", "key", "value", "change_type", "ledger"],
    "account_changes": ["contract_id", "holder", "asset", "amount", "ledger"],
    "lifetime_changes": [
        *("ledger_key_hash", "contract_id", "durability", "key", "wasm_hash"),
        *("live_until_ledger", "change_type", "ledger"),
    ],
}


def churning_chain(seed, last=200, **options):
    """Returns a chain whose few keys are created, changed, extended, removed, evicted and restored at random."""
    rng, chain, states = random.Random(seed), Chain(archive=True, **options), {}
    modules = [b"\0asm" + bytes([number]) * number for number in range(3)]
    chain.close(*(transaction(upload(one), wasm_lifetime(sha256(one).digest(), 90, created=True)) for one in modules))
    while (ledger := chain.latest + 1) <= last:
        owner, key, temporary = place = rng.choice(CONTRACTS), ["Key", rng.randrange(8)], rng.random() < 0.3
        state, roll = states.get(name := repr(place)), rng.random()
        flags = {"temporary": temporary}
        if state != "live":
            flags |= {"restored" if state else "created": True}
            action = transaction(write(owner, key, ledger, **flags), lifetime(owner, key, ledger + 20, **flags))
            states[name] = "live"
        elif roll < 0.25:
            action = write(owner, key, [ledger], **flags)
        elif roll < 0.5:
            action = lifetime(owner, key, 1000 + ledger, **flags)
        elif roll < 0.7 or (chain.protocol < 23 and not temporary):
            action, states[name] = transaction(remove(owner, key, **flags), lifetime(owner, key, None, **flags)), None
        else:
            action, states[name] = evict(owner, key, **flags), None if temporary else "archived"
        holding = balance(account(str(rng.randrange(6))), ledger if rng.random() < 0.7 else None, rng.choice(ASSETS))
        evicted = [evict_wasm(sha256(modules[1]).digest())] if ledger == 100 and chain.protocol >= 23 else []
        chain.close(action, holding, *evicted)
    return chain


def read_frames(url, contracts=(), ledger=None, **options):
    """Returns the reader's frames by name, each joined over all batches, and its WASM modules under `wasms`."""
    archive = HistoryArchive(str(url), **options)
    batches = list(archive.entries(archive.checkpoint(ledger), contracts))
    frames = {name: pl.concat(getattr(batch, name) for batch in batches) for name in [*COLUMNS, "archived"]}
    return frames | {"wasms": sorted(module for batch in batches for module in batch.wasms)}


def as_rows(frames):
    """Returns the reader's frames in the form that `expected_rows` has."""
    rows = {name: sorted(frames[name].select(columns).rows(), key=repr) for name, columns in COLUMNS.items()}
    return rows | {"wasms": frames["wasms"]}


def state_path(folder, ledger=None):
    return folder / ".well-known/stellar-history.json" if ledger is None else path_of(folder, "history", ledger)


def path_of(folder, kind, name):
    name = f"{name:08x}" if isinstance(name, int) else name
    suffix = "json" if kind == "history" else "xdr.gz"
    return folder / kind / name[:2] / name[2:4] / name[4:6] / f"{kind}-{name}.{suffix}"


def bucket_paths(folder, ledger=None, lists=("currentBuckets", "hotArchiveBuckets")):
    state = json.loads(state_path(folder, ledger).read_text())
    names = [level[side] for name in lists for level in state.get(name, []) for side in ("curr", "snap")]
    return [path_of(folder, "bucket", name) for name in names if int(name, 16)]


def records_in(path):
    return list(unframed(gzip.decompress(path.read_bytes())))


def parsed_entries(folder, ledger=None):
    """Returns the live entries and the archived ones, each by the XDR of its key."""
    live, archived = {}, {}
    for path in reversed(bucket_paths(folder, ledger, ["currentBuckets"])):
        for record in map(xdr.BucketEntry.from_xdr_bytes, records_in(path)):
            _apply(live, record.live_entry, record.dead_entry)
    for path in reversed(bucket_paths(folder, ledger, ["hotArchiveBuckets"])):
        for record in map(xdr.HotArchiveBucketEntry.from_xdr_bytes, records_in(path)):
            _apply(archived, record.archived_entry, record.key)
    return live, archived


def _apply(entries, entry, removed_key):
    if entry:
        entries[key_of(entry).to_xdr_bytes()] = entry
    elif removed_key:
        entries.pop(removed_key.to_xdr_bytes(), None)


def expected_rows(live, archived, passphrase):
    """Returns the rows that these entries must give, with the columns in COLUMNS."""
    rows = {name: [] for name in [*COLUMNS, "wasms"]}
    lifetimes = {entry.data.ttl.key_hash.hash: entry for entry in live.values() if entry.data.ttl}
    for key, entry in (archived | live).items():
        data, ledger = entry.data, entry.last_modified_ledger_seq.uint32
        change_type, place = "updated" if key in live else "evicted", None
        if data.account or (data.trust_line and not data.trust_line.asset.liquidity_pool_id):
            holding = data.account or data.trust_line
            asset = Asset.native() if data.account else Asset.from_xdr_object(holding.asset)
            name = "native" if data.account else f"{asset.code}:{asset.issuer}"
            holder = StrKey.encode_ed25519_public_key(holding.account_id.account_id.ed25519.uint256)
            rows["account_changes"].append((asset.contract_id(passphrase), holder, name, holding.balance.int64, ledger))
        elif code := data.contract_code:
            rows["wasms"].append(code.code)
            place = "", "persistent", None, code.hash.hash.hex()
        elif (stored := data.contract_data) and not stored.key.nonce_key:
            owner = Address.from_xdr_sc_address(stored.contract).address
            place = owner, stored.durability.name.lower(), stored.key.to_xdr_bytes(), None
            value = stored.val.to_xdr_bytes() if key in live else None
            rows["changes"].append((*place[:3], value, change_type, ledger))
        key_hash = sha256(key).digest()
        if place and key not in live:
            rows["lifetime_changes"].append((key_hash.hex(), *place, None, "evicted", ledger))
        elif place and (ttl := lifetimes.get(key_hash)):
            live_until, extended = ttl.data.ttl.live_until_ledger_seq.uint32, ttl.last_modified_ledger_seq.uint32
            rows["lifetime_changes"].append((key_hash.hex(), *place, live_until, "updated", extended))
    return {name: sorted(found, key=None if name == "wasms" else repr) for name, found in rows.items()}


def header_of(folder, ledger):
    return xdr.LedgerHeaderHistoryEntry.from_xdr_bytes(records_in(path_of(folder, "ledger", ledger))[-1])


def list_hash(state):
    """Returns the `bucketListHash` of a parsed state file."""
    hashes = [
        sha256(b"".join(sha256(bytes.fromhex(level["curr"] + level["snap"])).digest() for level in levels)).digest()
        for levels in (state["currentBuckets"], state.get("hotArchiveBuckets"))
        if levels
    ]
    return hashes[0] if len(hashes) == 1 else sha256(b"".join(hashes)).digest()


def replace_bucket(folder, old_path, content):
    """Gives a bucket of the newest checkpoint new content, and makes every hash true again. Returns its new path."""
    path = path_of(folder, "bucket", name := sha256(content).hexdigest())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content, 1))
    text = state_path(folder).read_text().replace(old_path.name[7:71], name)
    state_path(folder).write_text(text)
    entry = header_of(folder, ledger := json.loads(text)["currentLedger"])
    entry.header.bucket_list_hash = xdr.Hash(list_hash(json.loads(text)))
    entry.hash = xdr.Hash(sha256(entry.header.to_xdr_bytes()).digest())
    path_of(folder, "ledger", ledger).write_bytes(gzip.compress(framed([entry.to_xdr_bytes()])))
    return path
