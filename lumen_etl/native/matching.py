"""Finds equal values in columns of byte strings. It does the work of a join or a grouping, without their fixed cost."""

import numpy as np

from lumen_etl.native.jit import Ints, helper, kernel
from lumen_etl.native.memory import get_i64, get_u8
from lumen_etl.native.slices import NULL, Slices, scratch

_MULTIPLIER = 0x5851F42D4C957F2D


def first_equal(values: Slices, among: Slices) -> Ints:
    """Returns the index of the first row of `among` that equals each value, or NULL. A null equals nothing."""
    slots, firsts = np.zeros(2 << len(among).bit_length(), np.int64), scratch(len(among))
    _look_up(among.addresses, among.sizes, among.addresses, among.sizes, True, slots, firsts)
    if values is among:
        return firsts
    found = scratch(len(values))
    _look_up(values.addresses, values.sizes, among.addresses, among.sizes, False, slots, found)
    return found


@helper
def _hash(at: int, size: int) -> int:
    mixed = size
    for offset in range(0, size - 7, 8):
        mixed = (mixed ^ mixed >> 29 ^ get_i64(at + offset)) * _MULTIPLIER
    for offset in range(size & -8, size):
        mixed = mixed * 257 + get_u8(at + offset)
    mixed = (mixed ^ mixed >> 29) * _MULTIPLIER
    return (mixed ^ mixed >> 29) * _MULTIPLIER >> 32


@helper
def _are_equal(one: int, other: int, size: int) -> bool:
    offset = 0
    while offset + 8 <= size and get_i64(one + offset) == get_i64(other + offset):
        offset += 8
    while offset < size and get_u8(one + offset) == get_u8(other + offset):
        offset += 1
    return offset == size


@kernel
def _look_up(
    addresses: Ints, sizes: Ints, known: Ints, known_sizes: Ints, is_adding: bool, slots: Ints, found: Ints
) -> None:
    """Fills `found` with each value's row in `known`, by way of the hash table `slots`, which has each row plus one.

    If `is_adding`, the values are the known ones, and each that is not found is added to the table.
    """
    for row in range(len(sizes)):
        at, size, found[row] = addresses[row], sizes[row], NULL
        if size == NULL:
            continue
        slot = _hash(at, size) & len(slots) - 1
        while slots[slot] and not (
            known_sizes[slots[slot] - 1] == size and _are_equal(at, known[slots[slot] - 1], size)
        ):
            slot = slot + 1 & len(slots) - 1
        if is_adding and not slots[slot]:
            slots[slot] = row + 1
        found[row] = slots[slot] - 1
