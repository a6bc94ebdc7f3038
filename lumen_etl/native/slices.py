"""Holds a column of byte strings as raw addresses and sizes, which kernels can read, and converts it for Polars."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import polars as pl
import pyarrow as pa

from lumen_etl.native import views
from lumen_etl.native.jit import Buffer, Ints, kernel
from lumen_etl.native.memory import get_bit, get_i32, get_native32, get_u32

NULL = -1
_MEMO_SLOTS = 1 << 13
_ROWS_WORTH_A_MEMO = 8


def address_of(array: npt.NDArray[np.generic]) -> int:
    return int(array.__array_interface__["data"][0])


def scratch(count: int) -> Ints:
    """Returns an uninitialized int64 array for a kernel to fill."""
    return np.empty(count, np.int64)


def new_buffer(size: int) -> Buffer:
    """Returns uninitialized bytes from Arrow's memory pool.

    The pool reuses memory, whereas NumPy would make the operating system clear fresh pages for each batch.
    """
    return np.frombuffer(pa.allocate_buffer(size), np.uint8)


def integers(series: pl.Series) -> Ints:
    """Returns a writable int64 copy of a series, so that kernels are compiled for only one array type."""
    return np.array(series.to_numpy(), np.int64)


@dataclass(frozen=True)
class Slices:
    """A column of byte strings. Row i is the `sizes[i]` bytes at `addresses[i]`, or null if its size is NULL.

    `owner` is the object that keeps that memory alive.
    """

    addresses: Ints
    sizes: Ints
    owner: object

    @classmethod
    def of(cls, series: pl.Series) -> "Slices":
        """Returns the values of a String or Binary series, without copying them."""
        array = series.rechunk().to_arrow(compat_level=pl.CompatLevel.newest())
        slices = cls(scratch(len(array)), scratch(len(array)), array)
        validity = array.buffers()[0].address if array.null_count else 0
        buffers = np.array([*views.buffer_addresses(array), 0])
        _resolve_views(views.views_address(array), buffers, validity, array.offset, slices.addresses, slices.sizes)
        return slices

    @classmethod
    def of_fixed(cls, array: npt.NDArray[np.generic]) -> "Slices":
        """Returns one row for each element of a NumPy array, holding that element's bytes."""
        start, width = address_of(array), array.itemsize
        return cls(np.arange(start, start + len(array) * width, width), np.full(len(array), width), array)

    @classmethod
    def allocate(cls, rows: int, capacity: int) -> tuple["Slices", int]:
        """Returns empty rows for a kernel to fill, and the address of `capacity` bytes for their values."""
        buffer = new_buffer(capacity)
        return cls(scratch(rows), scratch(rows), buffer), address_of(buffer)

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def total_size(self) -> int:
        return _total_size(self.sizes)

    def take(self, rows: Ints | npt.NDArray[np.bool_]) -> "Slices":
        return Slices(self.addresses[rows], self.sizes[rows], self.owner)

    def mapped(self, convert: Callable[["Slices"], "Slices"]) -> "Slices":
        """Returns `convert(self)` for a column of XDR values, converting most repeated values only once."""
        if len(self) < _ROWS_WORTH_A_MEMO:
            return convert(self)
        fresh, sources = scratch(len(self)), scratch(len(self))
        count = _find_repeats(self.addresses, self.sizes, np.full(_MEMO_SLOTS, NULL), fresh, sources)
        return convert(self.take(fresh[:count])).take(sources)

    def fields(self, counts: Ints) -> "Slices":
        """Splits row i into its `counts[i]` fields, each a 32-bit size (-1 for null) and that many bytes."""
        total = int(counts.sum())
        fields = Slices(scratch(total), scratch(total), self.owner)
        _split_fields(self.addresses, counts, fields.addresses, fields.sizes)
        return fields

    def binary(self) -> pl.Series:
        """Copies the rows into a Binary series."""
        return self._series(pa.binary_view())

    def text(self) -> pl.Series:
        """Copies the rows, which must be valid UTF-8, into a String series."""
        return self._series(pa.string_view())

    def _series(self, arrow_type: pa.DataType) -> pl.Series:
        return pl.Series(views.copied_array(self.addresses, self.sizes, self.total_size, arrow_type))


def grouped(items: pl.Series, counts: Ints) -> pl.Series:
    """Returns a List series whose row i holds the next `counts[i]` items."""
    offsets = np.concatenate([[0], np.cumsum(counts)])
    values = items.rechunk().to_arrow(compat_level=pl.CompatLevel.newest())
    return pl.Series(pa.LargeListArray.from_arrays(pa.array(offsets), values))


def flattened(lists: pl.Series) -> tuple[pl.Series, Ints]:
    """Returns the items of a List series, one after another, and the number of items in each row."""
    return lists.explode(empty_as_null=False, keep_nulls=False), integers(lists.list.len().fill_null(0))


@kernel
def _resolve_views(first_view: int, buffers: Ints, validity: int, offset: int, addresses: Ints, sizes: Ints) -> None:
    """Fills `addresses` and `sizes` from Arrow's views. The rows' bits start at bit `offset` of `validity`, if any."""
    for row in range(len(sizes)):
        view = first_view + views.VIEW_BYTES * row
        if validity and not get_bit(validity, offset + row):
            addresses[row], sizes[row] = view, NULL
        else:
            addresses[row], sizes[row] = views.value_address(view, buffers, 0), get_native32(view)


@kernel
def _total_size(sizes: Ints) -> int:
    total = 0
    for size in sizes:
        total += max(size, 0)
    return total


@kernel
def _find_repeats(addresses: Ints, sizes: Ints, memo: Ints, fresh: Ints, sources: Ints) -> int:
    """Finds the rows that repeat an earlier row, and returns the number of rows that do not.

    The numbers of those distinct rows go in `fresh`. `sources[row]` gets the index in `fresh` of a row equal to `row`.
    `memo` is a hash table that forgets on a collision, so a repeat can be missed, but is never wrongly matched.
    """
    count = 0
    for row in range(len(sizes)):
        at, size = addresses[row], sizes[row]
        ending = get_u32(at + size - 8) << 32 | get_u32(at + size - 4) if size >= 8 else 0
        slot = (ending + size) * 0x5851F42D4C957F2D >> 40 & _MEMO_SLOTS - 1
        offset, known = 0, memo[slot]
        if known >= 0 and sizes[fresh[known]] == size:
            other = addresses[fresh[known]]
            while offset + 4 <= size and get_u32(at + offset) == get_u32(other + offset):
                offset += 4
        if offset != size or size == 0:
            fresh[count], memo[slot] = row, count
            count += 1
        sources[row] = memo[slot]
    return count


@kernel
def _split_fields(starts: Ints, counts: Ints, addresses: Ints, sizes: Ints) -> None:
    """Fills `addresses` and `sizes` with the `counts[i]` size-prefixed fields that begin at `starts[i]`."""
    field = 0
    for row in range(len(counts)):
        at = starts[row]
        for _ in range(counts[row]):
            size = get_i32(at)
            addresses[field], sizes[field] = at + 4, size
            at += 4 + size if size > 0 else 4
            field += 1
