"""Finds the contract of each classic asset that a ledger's trustlines and trades name.

An asset's contract is a SHA-256 hash of it, which kernels do not compute. So a kernel gives each distinct asset an
entry in a table, and Python fills in the new entries. The table is kept from one ledger to the next.
"""

from functools import lru_cache

import numpy as np

from lumen_etl.chain.addresses import account_address
from lumen_etl.chain.networks import Network
from lumen_etl.native.jit import Ints, kernel
from lumen_etl.native.memory import get_i32, move
from lumen_etl.native.slices import address_of, scratch
from lumen_etl.xdr import marks as m
from lumen_etl.xdr import tags
from lumen_etl.xdr.details.rows import address_at, hash_of, is_equal, size_at

ASSET_MARKS = (m.TRUSTLINE_ASSET, m.TRADE_ASSET)

# An entry holds the asset's XDR, padded with zeros, then its contract's hash, then a field with its name as an ScVal.
_XDR_BYTES = 52
CONTRACT, NAME = _XDR_BYTES, _XDR_BYTES + 32
_ENTRY_BYTES = 168
_XDR_SIZES = (4, 44, 52)  # These are the sizes of the native asset, and of those with short and long codes.
_POOL_SHARE = 3
_FIRST_CAPACITY, _KEPT_CAPACITY = 1024, 16_384


class AssetTable:
    """The assets that one scanner has met. The native asset is the first entry."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._entry_of_mark = scratch(0)
        self._start_over(_FIRST_CAPACITY)

    def _start_over(self, capacity: int) -> None:
        self._entries = np.zeros((capacity, _ENTRY_BYTES), np.uint8)
        self._slots = np.zeros(2 * capacity, np.int64)
        self._count = 0
        self._describe_up_to(1)
        self.native = address_of(self._entries)
        """The address of the native asset's entry."""

    def look_up(self, marks: Ints, chosen: Ints) -> Ints:
        """Returns an array that gives, for each mark of an asset, the address of its entry, or 0 for a pool share.

        `chosen` has the numbers of the ledger's ASSET_MARKS.
        """
        if len(self._entry_of_mark) < len(marks):
            self._entry_of_mark = scratch(len(marks))
        while (count := _find_entries(marks, chosen, self.native, self._count, self._slots, self._entry_of_mark)) < 0:
            # A large table grows only if one ledger fills it, so that a long scan does not keep every asset.
            must_grow = len(self._entries) < _KEPT_CAPACITY or self._count == 1
            self._start_over(len(self._entries) * (4 if must_grow else 1))
        if count > self._count:
            self._describe_up_to(count)
        return self._entry_of_mark

    def _describe_up_to(self, count: int) -> None:
        """Fills in the contract and name of the entries that the kernel has added."""
        for entry in self._entries[self._count : count]:
            description = _describe(self._network, entry[: _XDR_SIZES[entry[3]]].tobytes())
            entry.data[CONTRACT : CONTRACT + len(description)] = description
        self._count = count


@lru_cache(maxsize=16_384)
def _describe(network: Network, asset_xdr: bytes) -> bytes:
    """Returns an asset's contract hash, and then a field with `native` or `CODE:ISSUER` as an ScVal String."""
    name = b"native"
    if len(asset_xdr) > 4:
        name = asset_xdr[4:-36].rstrip(b"\0") + b":" + account_address(asset_xdr[-32:]).encode()
    value = tags.STRING.to_bytes(4) + len(name).to_bytes(4) + name + bytes(-len(name) % 4)
    return network.asset_contract_hash(asset_xdr) + len(value).to_bytes(4) + value


@kernel
def _find_entries(marks: Ints, chosen: Ints, entries: int, count: int, slots: Ints, entry_of_mark: Ints) -> int:
    """Gives each mark of an asset the address of its entry, and adds entries after the `count` at `entries`.

    `slots` is a hash table of entries' addresses. Returns the new count, or -1 if the table is full.
    """
    for number in chosen:
        at, size = address_at(marks, number), size_at(marks, number)
        if get_i32(at) == 0 or get_i32(at) == _POOL_SHARE:
            entry_of_mark[number] = 0 if get_i32(at) else entries
            continue
        # The first sixteen bytes hold the code, and the last eight are part of the issuer.
        slot = hash_of(at, 16) ^ hash_of(at + size - 8, 8)
        while slots[slot & len(slots) - 1] and not is_equal(at, slots[slot & len(slots) - 1], size):
            slot += 1
        if not slots[slot & len(slots) - 1]:
            if 2 * count == len(slots):
                return -1
            slots[slot & len(slots) - 1] = entries + count * _ENTRY_BYTES
            move(entries + count * _ENTRY_BYTES, at, size)
            count += 1
        entry_of_mark[number] = slots[slot & len(slots) - 1]
    return count
