"""Computes `hashing.hash_bytes` for a whole column at once, in compiled code."""

import numpy as np

from lumen_etl.native.jit import Ints, helper, kernel
from lumen_etl.native.memory import get_i64, get_u8
from lumen_etl.native.slices import Slices
from lumen_etl.store.postgres import hashing

_mix = helper(hashing.mix)


def hash_slices(values: Slices, seeds: Ints | int = 0) -> Ints:
    """Returns the hash of each value. `seeds` is one seed for all the values, or a seed for each."""
    states = np.full(len(values), seeds, np.int64)
    _hash_rows(values.addresses, values.sizes, states)
    return states


@kernel
def _hash_rows(addresses: Ints, sizes: Ints, states: Ints) -> None:
    """Replaces each row's seed in `states` with the hash of the row's bytes."""
    for row in range(len(sizes)):
        states[row] = hash_memory(addresses[row], sizes[row], states[row])


@helper
def hash_memory(at: int, size: int, state: int) -> int:
    """Returns the hash of the bytes at an address, with `state` as the seed."""
    end, tail = at + size, 0
    while at + 8 <= end:
        state = _mix(state, get_i64(at))
        at += 8
    while at < end:
        tail = tail << 8 | get_u8(at)
        at += 1
    return _mix(_mix(state, tail), size)
