"""Finds how a ledger changed the lifetimes of contracts' storage entries and of WASM modules.

A lifetime is a TTL entry, which names what it belongs to only by the hash of its key. The key itself is in the
footprint of the transaction that changed it.
"""

import hashlib
from functools import lru_cache
from typing import NamedTuple

from lumen_etl.chain.positions import INDEX_BITS, LAST_TRANSACTION, OPERATION_BITS
from lumen_etl.native.jit import Ints, helper, kernel
from lumen_etl.native.memory import get_i32, get_u32
from lumen_etl.native.slices import scratch
from lumen_etl.xdr import marks as m
from lumen_etl.xdr.details.rows import address_at, contract_in, kind_of
from lumen_etl.xdr.records import CHANGE_TYPES, is_wanted
from lumen_etl.xdr.tags import LEDGER_KEY_NONCE

_EVICTIONS = LAST_TRANSACTION << OPERATION_BITS + INDEX_BITS
_KEY_WIDTH, _WRITE_WIDTH = 3, 5
_IN_FOOTPRINT, _EVICTED, _EVICTED_UNWANTED = range(3)
_TYPE_BYTES = 4  # A LedgerKey begins with its type, just before the arm that is marked.


class LifetimeChange(NamedTuple):
    """What one ledger did, in all, to the lifetime of the entry with this LedgerKey."""

    position: int
    tx_hash: bytes | None
    ledger_key: bytes
    ledger_key_hash: bytes
    change_type: str
    live_until: int | None
    """The last ledger in which the entry is live. None once it is removed or evicted."""


def lifetime_changes(data: memoryview, base: int, marks: Ints, wanted: Ints) -> list[LifetimeChange]:
    """Returns the changes for the wanted contracts' entries and for all WASM, which any contract may run.

    `data` is the ledger's XDR, whose address is `base`. Changes are numbered before any is left out, and in the order
    of their keys, so that ids depend on neither the filter nor the node. Nonces are left out, as in `storage_changes`.
    """
    found_keys, found_writes = scratch(marks[0] * _KEY_WIDTH), scratch(marks[0] * _WRITE_WIDTH)
    key_count, write_count = _find_lifetimes(marks, wanted, base, found_keys, found_writes)
    places = found_keys[: key_count * _KEY_WIDTH].reshape(-1, _KEY_WIDTH)
    roles = places[:, 2]
    writes = found_writes[: write_count * _WRITE_WIDTH].reshape(-1, _WRITE_WIDTH).tolist()
    changes: dict[bytes, LifetimeChange] = {}

    in_footprints = places[roles == _IN_FOOTPRINT].tolist() if writes else ()
    footprints = {data[start:end].tobytes() for start, end, _ in in_footprints}
    keys = {_key_hash(key): key for key in footprints}
    hashes = [bytes(data[write[0] : write[0] + 32]) for write in writes]
    if not keys.keys().isdisjoint(hashes):
        indexes = {key_hash: index for index, key_hash in enumerate(sorted(set(hashes)))}
        for key_hash, (_, kind, live_until, position, tx_hash) in zip(hashes, writes, strict=True):
            if key := keys.get(key_hash):
                lasts = None if CHANGE_TYPES[kind] == "removed" else live_until
                made_by = bytes(data[tx_hash : tx_hash + 32])
                change = LifetimeChange(position + indexes[key_hash], made_by, key, key_hash, CHANGE_TYPES[kind], lasts)
                changes[key_hash] = _combined(changes.get(key_hash), change)

    if (roles == _EVICTED).any():
        evicted = sorted((bytes(data[start:end]), role) for start, end, role in places[roles != _IN_FOOTPRINT].tolist())
        for index, (key, role) in enumerate(evicted):
            if role == _EVICTED:
                changes[_key_hash(key)] = LifetimeChange(_EVICTIONS + index, None, key, _key_hash(key), "evicted", None)
    return sorted(changes.values())


@lru_cache(maxsize=1024)
def _key_hash(ledger_key: bytes) -> bytes:
    return hashlib.sha256(ledger_key).digest()


def _combined(earlier: LifetimeChange | None, later: LifetimeChange) -> LifetimeChange:
    """Returns the net effect of two changes. Parallel transactions can each extend one entry, and the longest wins."""
    if earlier is None or later.change_type != "updated" or earlier.live_until is None:
        return later
    if (later.live_until or 0) <= earlier.live_until:
        return earlier
    return later._replace(change_type=earlier.change_type)


@helper
def _add_key(keys: Ints, count: int, start: int, end: int, role: int) -> int:
    keys[count * _KEY_WIDTH], keys[count * _KEY_WIDTH + 1], keys[count * _KEY_WIDTH + 2] = start, end, role
    return count + 1


@kernel
def _find_lifetimes(marks: Ints, wanted: Ints, base: int, keys: Ints, writes: Ints) -> tuple[int, int]:
    """Fills two tables, with places as offsets from `base`, and returns their numbers of rows.

    `keys` gets the start, end and role of each wanted LedgerKey in a footprint, and of each evicted one. `writes` gets,
    for each change to a TTL entry, its key hash, its type, its new value, its operation's position and its transaction.
    """
    key_count = write_count = transaction = tx_hash = change_type = 0
    is_evicting = False
    for number in range(1, marks[0] + 1):
        mark, at = kind_of(marks, number), address_at(marks, number)
        if mark == m.FOOTPRINT_OWNER or (mark == m.OWNER and is_evicting):
            contract = contract_in(at)
            if contract and get_i32(address_at(marks, number + 1)) != LEDGER_KEY_NONCE:
                end = address_at(marks, number + (3 if is_evicting else 2))
                if is_wanted(contract, wanted):
                    role = _EVICTED if is_evicting else _IN_FOOTPRINT
                    key_count = _add_key(keys, key_count, at - _TYPE_BYTES - base, end - base, role)
                elif is_evicting:
                    key_count = _add_key(keys, key_count, at - _TYPE_BYTES - base, end - base, _EVICTED_UNWANTED)
        elif mark == m.FOOTPRINT_CODE or (mark == m.CODE_KEY and is_evicting):
            role = _EVICTED if is_evicting else _IN_FOOTPRINT
            key_count = _add_key(keys, key_count, at - _TYPE_BYTES - base, address_at(marks, number + 1) - base, role)
        elif m.CREATED <= mark <= m.RESTORED:
            change_type = mark - m.CREATED
        elif mark == m.TRANSACTION:
            transaction, tx_hash = transaction + 1, at
        elif mark == m.EVICTIONS:
            is_evicting = True
        elif mark in (m.TTL, m.NO_TTL) and tx_hash and not is_evicting:
            row = write_count * _WRITE_WIDTH
            writes[row], writes[row + 1], writes[row + 4] = at - base, change_type, tx_hash - base
            writes[row + 2] = get_u32(address_at(marks, number + 1)) if mark == m.TTL else 0
            writes[row + 3] = transaction << OPERATION_BITS + INDEX_BITS  # A Soroban transaction has one operation.
            write_count += 1
    return key_count, write_count
