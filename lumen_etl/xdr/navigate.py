"""Extracts parts of ScVal vecs, maps and contract instances, for a whole column of XDR at once.

A part is a narrower slice of the same memory, so several steps into a value copy nothing.
"""

from functools import cache

import numpy as np
import polars as pl

from lumen_etl.native.jit import Ints, kernel
from lumen_etl.native.memory import get_i32, get_u32, move, put32
from lumen_etl.native.slices import NULL, Slices, address_of, grouped, scratch
from lumen_etl.xdr import tags
from lumen_etl.xdr.program import Program, compile_type, value_program
from lumen_etl.xdr.walker import STACK_SLOTS, walk


def vec_item(values: Slices, index: int) -> Slices:
    """Returns the item at `index` of each Vec, or null. A negative index counts from the end."""
    return _child(values, tags.VEC, index, b"")


def map_value(values: Slices, key_xdr: bytes) -> Slices:
    """Returns the value under a key in each Map, or null."""
    return _child(values, tags.MAP, 0, key_xdr)


def body(values: Slices, tag: int, size: int) -> Slices:
    """Returns the `size` bytes after the tag of each value that has this tag, and null for any other value."""
    sizes = values.sizes.copy()
    _measure_bodies(values.addresses, sizes, tag, size)
    return Slices(values.addresses + 4, sizes, values.owner)


def items(values: Slices, tag: int) -> pl.Series:
    """Returns the list of items of each Vec or Map, as `tag` says, and an empty list for any other value.

    A Map's keys and values alternate in its list.
    """
    program, room = value_program(), values.total_size // 4
    found, counts = Slices(scratch(room), scratch(room), values.owner), scratch(len(values))
    work = scratch(STACK_SLOTS), scratch(1)
    _split(values.addresses, values.sizes, tag, program.code, program.entry, work, found.addresses, found.sizes, counts)
    return grouped(found.take(np.arange(counts.sum())).binary(), counts)


def instance_executable(values: pl.Series) -> pl.Series:
    """Returns the ContractExecutable of each contract instance, and null for any other value."""
    slices = Slices.of(values)
    return Slices(slices.addresses + 4, _executable_sizes(slices), slices.owner).binary()


def instance_storage(values: Slices) -> Slices:
    """Returns the storage of each contract instance as an ScVal Map, which is a copy with the Map's tag before it."""
    out, target = Slices.allocate(len(values), values.total_size)
    _put_storages(values.addresses, values.sizes, _executable_sizes(values), target, out.addresses, out.sizes)
    return out


@cache
def _executable_program() -> Program:
    return compile_type("ContractExecutable", {})


def _executable_sizes(instances: Slices) -> Ints:
    program, sizes = _executable_program(), instances.sizes.copy()
    _measure_executables(instances.addresses, sizes, program.code, program.entry, scratch(STACK_SLOTS), scratch(1))
    return sizes


@kernel
def _measure_executables(addresses: Ints, sizes: Ints, program: Ints, entry: int, stack: Ints, marks: Ints) -> None:
    """Replaces each row's size with that of its instance's executable, or with NULL if it is not an instance."""
    for row in range(len(sizes)):
        at, end = addresses[row] + 4, addresses[row] + sizes[row]
        is_instance = at <= end and get_i32(at - 4) == tags.CONTRACT_INSTANCE
        sizes[row] = max(walk(program, entry, at, end, stack, marks) - at, NULL) if is_instance else NULL


@kernel
def _measure_bodies(addresses: Ints, sizes: Ints, tag: int, size: int) -> None:
    """Replaces each row's size with `size` if the row has the tag and that many bytes after it, and else with NULL."""
    for row in range(len(sizes)):
        sizes[row] = size if sizes[row] >= 4 + size and get_i32(addresses[row]) == tag else NULL


@kernel
def _put_storages(starts: Ints, lengths: Ints, executables: Ints, out: int, addresses: Ints, sizes: Ints) -> None:
    """Writes the Map's tag and then what follows each instance's executable, whose size is in `executables`."""
    for row in range(len(sizes)):
        addresses[row], sizes[row], skipped = out, NULL, 4 + executables[row]
        if executables[row] >= 0:
            out = move(put32(out, tags.MAP), starts[row] + skipped, lengths[row] - skipped)
            sizes[row] = out - addresses[row]


@kernel
def _split(
    addresses: Ints,
    sizes: Ints,
    tag: int,
    program: Ints,
    entry: int,
    work: tuple[Ints, Ints],
    item_addresses: Ints,
    item_sizes: Ints,
    counts: Ints,
) -> None:
    """Fills `item_addresses` and `item_sizes` with the items of every Vec or Map, and `counts` with each row's count.

    Either starts with 12 bytes: its tag, the flag of an optional value, and its count. `program` and `entry` are the
    walker's program for an ScVal, and `work` is its scratch space.
    """
    item = 0
    for row in range(len(sizes)):
        at, end, first = addresses[row] + 12, addresses[row] + sizes[row], item
        if at <= end and get_i32(at - 12) == tag and get_i32(at - 8) == 1:
            for _ in range(get_u32(at - 4) * (2 if tag == tags.MAP else 1)):
                after = walk(program, entry, at, end, work[0], work[1])
                if after < 0:
                    break
                item_addresses[item], item_sizes[item] = at, after - at
                item, at = item + 1, after
        counts[row] = item - first


def _child(values: Slices, tag: int, index: int, key_xdr: bytes) -> Slices:
    """Returns one child of each container with this tag: a Vec's item at `index`, or a Map's value under `key_xdr`."""
    slices = Slices(values.addresses.copy(), values.sizes.copy(), values.owner)
    program, key = value_program(), np.frombuffer(key_xdr, np.uint8)
    stack, marks = scratch(STACK_SLOTS), scratch(1)
    _select_children(
        slices.addresses, slices.sizes, tag, index, address_of(key), len(key), program.code, program.entry, stack, marks
    )
    return slices


@kernel
def _select_children(
    addresses: Ints,
    sizes: Ints,
    tag: int,
    index: int,
    key: int,
    key_size: int,
    program: Ints,
    entry: int,
    stack: Ints,
    marks: Ints,
) -> None:
    """Narrows each row, in place, to one child of its Vec or Map, or to NULL if it has no such child.

    A Vec's child is chosen by `index`, and a Map's by the `key_size` bytes at the address `key`. The last four
    arguments are the walker's program for an ScVal and its scratch space.
    """
    for row in range(len(sizes)):
        at, end = addresses[row], addresses[row] + sizes[row]
        sizes[row] = NULL
        if end - at < 12 or get_i32(at) != tag or get_i32(at + 4) != 1:
            continue
        count = get_u32(at + 8)
        wanted = NULL if tag == tags.MAP else index if index >= 0 else index + count
        at += 12
        for item in range(2 * count if tag == tags.MAP else count):
            after = walk(program, entry, at, end, stack, marks)
            if after < 0:
                break
            if item == wanted:
                addresses[row], sizes[row] = at, after - at
                break
            if tag == tags.MAP and item % 2 == 0 and after - at == key_size:
                offset = 0
                while offset < key_size and get_u32(at + offset) == get_u32(key + offset):
                    offset += 4
                wanted = item + 1 if offset == key_size else NULL
            at = after
