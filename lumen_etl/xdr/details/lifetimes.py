"""Finds how a ledger changed the lifetimes of contracts' storage entries and of WASM modules.

A lifetime is a TTL entry, which names what it belongs to only by the hash of its key. The key itself is in the
footprint of the transaction that changed it.
"""

import hashlib
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lumen_etl.chain.positions import INDEX_BITS, LAST_TRANSACTION, OPERATION_BITS
from lumen_etl.native.jit import Ints, helper, kernel
from lumen_etl.native.memory import get_i32, get_u32
from lumen_etl.native.slices import scratch
from lumen_etl.xdr import marks as m
from lumen_etl.xdr.details.rows import address_at, contract_in, hash_of, is_equal, kind_of
from lumen_etl.xdr.records import CHANGE_TYPES, is_wanted
from lumen_etl.xdr.tags import LEDGER_KEY_NONCE

LIFETIME_MARKS = (m.TRANSACTION, m.EVICTIONS, m.OWNER, m.CODE_KEY, m.FOOTPRINT_OWNER, m.FOOTPRINT_CODE, m.TTL, m.NO_TTL)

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


def lifetime_changes(data: memoryview, base: int, marks: Ints, chosen: Ints, wanted: Ints) -> list[LifetimeChange]:
    """Returns the changes for the wanted contracts' entries and for all WASM, which any contract may run.

    `data` is the ledger's XDR, whose address is `base`, and `chosen` has the numbers of its LIFETIME_MARKS. Changes are
    numbered before any is left out, and in the order of their keys, so that ids depend on neither the filter nor the
    node. Nonces are left out, as in `storage_changes`.
    """
    found_keys, found_writes = scratch(len(chosen) * _KEY_WIDTH), scratch(len(chosen) * _WRITE_WIDTH)
    slots = np.zeros(2 << len(chosen).bit_length(), np.int64)
    key_count, write_count = _find_lifetimes(marks, chosen, wanted, base, slots, found_keys, found_writes)
    places = found_keys[: key_count * _KEY_WIDTH].reshape(-1, _KEY_WIDTH).tolist()
    writes = found_writes[: write_count * _WRITE_WIDTH].reshape(-1, _WRITE_WIDTH).tolist()
    changes: dict[bytes, LifetimeChange] = {}

    footprints = [data[start:end].tobytes() for start, end, role in places if role == _IN_FOOTPRINT] if writes else ()
    keys = {_key_hash(key): key for key in footprints}
    hashes = [data[write[0] : write[0] + 32].tobytes() for write in writes] if keys else ()
    if not keys.keys().isdisjoint(hashes):
        indexes = {key_hash: index for index, key_hash in enumerate(sorted(set(hashes)))}
        for key_hash, (_, kind, live_until, position, tx_hash) in zip(hashes, writes, strict=True):
            if key := keys.get(key_hash):
                lasts = None if CHANGE_TYPES[kind] == "removed" else live_until
                made_by = bytes(data[tx_hash : tx_hash + 32])
                change = LifetimeChange(position + indexes[key_hash], made_by, key, key_hash, CHANGE_TYPES[kind], lasts)
                changes[key_hash] = _combined(changes.get(key_hash), change)

    evicted = sorted((data[start:end].tobytes(), role) for start, end, role in places if role != _IN_FOOTPRINT)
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
def _is_new(slots: Ints, start: int, size: int) -> bool:
    """Adds the LedgerKey at an address to a hash table of such addresses, and tells whether it was not there yet."""
    slot = hash_of(start, size) & len(slots) - 1
    while slots[slot] and not is_equal(start, slots[slot], size):
        slot = slot + 1 & len(slots) - 1
    is_new = slots[slot] == 0
    slots[slot] = start
    return bool(is_new)


@kernel
def _find_lifetimes(
    marks: Ints, chosen: Ints, wanted: Ints, base: int, slots: Ints, keys: Ints, writes: Ints
) -> tuple[int, int]:
    """Fills two tables, with places as offsets from `base`, and returns their numbers of rows.

    `keys` gets the start, end and role of each distinct wanted LedgerKey in the footprints, and of each evicted one.
    `writes` gets, for each change to a TTL entry, its key hash, its type, its new value, its operation's position and
    its transaction. `slots` is an empty hash table.
    """
    key_count = write_count = transaction = tx_hash = 0
    is_evicting = False
    for number in chosen:
        mark, at = kind_of(marks, number), address_at(marks, number)
        start, end, role = at - _TYPE_BYTES, 0, _EVICTED if is_evicting else _IN_FOOTPRINT
        if mark == m.FOOTPRINT_OWNER or (mark == m.OWNER and is_evicting):
            contract = contract_in(at)
            if contract and get_i32(address_at(marks, number + 1)) != LEDGER_KEY_NONCE:
                if is_wanted(contract, wanted):
                    end = address_at(marks, number + (3 if is_evicting else 2))
                elif is_evicting:
                    end, role = address_at(marks, number + 3), _EVICTED_UNWANTED
        elif mark == m.FOOTPRINT_CODE or (mark == m.CODE_KEY and is_evicting):
            end = address_at(marks, number + 1)
        elif mark == m.TRANSACTION:
            transaction, tx_hash = transaction + 1, at
        elif mark == m.EVICTIONS:
            is_evicting = True
        elif mark in (m.TTL, m.NO_TTL) and tx_hash and not is_evicting:
            row, change_type = write_count * _WRITE_WIDTH, kind_of(marks, number - 1) - m.CREATED
            writes[row], writes[row + 1], writes[row + 4] = at - base, change_type, tx_hash - base
            writes[row + 2] = get_u32(address_at(marks, number + 1)) if mark == m.TTL else 0
            writes[row + 3] = transaction << OPERATION_BITS + INDEX_BITS  # A Soroban transaction has one operation.
            write_count += 1
        if end and (is_evicting or _is_new(slots, start, end - start)):
            row = key_count * _KEY_WIDTH
            keys[row], keys[row + 1], keys[row + 2] = start - base, end - base, role
            key_count += 1
    return key_count, write_count
