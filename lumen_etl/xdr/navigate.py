"""Steps into columns of ScVal vecs and maps."""

import numpy as np
import polars as pl

from lumen_etl.native.jit import Ints, kernel
from lumen_etl.native.memory import get_i32, get_u32
from lumen_etl.native.slices import NULL, Slices, address_of, scratch
from lumen_etl.xdr import tags
from lumen_etl.xdr.program import value_program
from lumen_etl.xdr.walker import STACK_SLOTS, walk


def vec_item(values: pl.Series, index: int) -> pl.Series:
    """Negative indexes count from the end."""
    return _child(values, tags.VEC, index, b"")


def map_value(values: pl.Series, key_xdr: bytes) -> pl.Series:
    return _child(values, tags.MAP, 0, key_xdr)


def _child(values: pl.Series, tag: int, index: int, key_xdr: bytes) -> pl.Series:
    slices, program, key = Slices.of(values), value_program(), np.frombuffer(key_xdr, np.uint8)
    stack, marks = scratch(STACK_SLOTS), scratch(1)
    _narrow(
        slices.addresses, slices.sizes, tag, index, address_of(key), len(key), program.code, program.entry, stack, marks
    )
    return slices.binary()


@kernel
def _narrow(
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
