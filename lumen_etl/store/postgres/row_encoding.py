"""Writes a frame's rows in the binary format of COPY, in one compiled pass over its Arrow buffers.

A row's *digest* is a hash of its encoded fields, and is stored as its last field. In the kernels, `out` is the address
at which to write next.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from lumen_etl.native.jit import Buffer, Ints, helper, kernel
from lumen_etl.native.memory import get_bit, get_native32, get_native64, get_u8, move, put8, put16, put32, put64
from lumen_etl.native.slices import NULL, address_of, new_buffer, scratch
from lumen_etl.native.views import VIEW_BYTES, buffer_addresses, value_address, views_address
from lumen_etl.store.postgres.hash_columns import hash_memory
from lumen_etl.store.schema.columns import Column

BYTEA_OID = 17
EPOCH_MICROSECONDS = 946_684_800_000_000  # PostgreSQL counts from 2000.
ARRAY_HEADER = 20  # The bytes before the first item of a one-dimensional array.
DIGEST_FIELD = 12  # The bytes of a row's last field: a 4-byte size and the 8-byte digest.

# These are the ways to write a value. The formats from _BYTES on read views.
_BOOL, _INT4, _WORD, _TIME, _ARRAY, _BYTES, _JSONB, _NUMERIC = range(8)
_FORMATS = {
    "bool": _BOOL,
    "int4": _INT4,
    "int8": _WORD,
    "float8": _WORD,
    "timestamptz": _TIME,
    "bytea[]": _ARRAY,
    "text": _BYTES,
    "bytea": _BYTES,
    "jsonb": _JSONB,
    "numeric": _NUMERIC,
}
# A *layout* is a row of numbers that tells the kernels where a column's Arrow array is, and how to write it.
_FORMAT, _VALIDITY, _OFFSET, _VALUES, _ITEM_VIEWS, _FIRST_BUFFER = range(6)
_MAX_OVERHEAD = 4 + ARRAY_HEADER  # No field takes more than this beyond its value's bytes.
_MINUS, _ZERO = b"-0"


def encode_arrow(arrays: Sequence[pa.Array], columns: Sequence[Column]) -> tuple[Buffer, Ints]:
    """Returns COPY rows that each end with their digest, and an array of the digests.

    Each column's array has the type of its kind, except that amounts are strings of digits.
    """
    rows, buffers = len(arrays[0]), [0]
    layouts = np.array([_layout(array, column, buffers) for array, column in zip(arrays, columns, strict=True)])
    data, digests = new_buffer(_capacity(layouts, rows)), scratch(rows)
    optional = sum(column.is_optional for column in columns)
    end = _write_rows(layouts, np.array(buffers), optional, digests, address_of(data))
    return data[: end - address_of(data)], digests


def _layout(array: pa.Array, column: Column, buffers: list[int]) -> tuple[int, ...]:
    """Returns an array's layout, and adds the addresses of the buffers that its views point to to `buffers`."""
    form, first_buffer, item_views = _FORMATS[column.traits.sql_type], len(buffers), 0
    validity, values, *_ = (buffer.address if buffer else 0 for buffer in array.buffers())
    if form == _ARRAY:
        item_views = views_address(array.values)
        buffers += buffer_addresses(array.values)
    elif form >= _BYTES:
        buffers += buffer_addresses(array)
    return form, validity, array.offset, values, item_views, first_buffer


@kernel
def _capacity(layouts: Ints, rows: int) -> int:
    """Returns a number of bytes in which the encoded rows are sure to fit."""
    size = rows * (2 + DIGEST_FIELD + _MAX_OVERHEAD * len(layouts))
    for column in range(len(layouts)):
        form, first, views = layouts[column, _FORMAT], layouts[column, _OFFSET], layouts[column, _VALUES]
        end = first + rows
        if form == _ARRAY and rows:
            first, end = get_native64(views + 8 * first), get_native64(views + 8 * end)
            views, size = layouts[column, _ITEM_VIEWS], size + 4 * (end - first)
        if form >= _ARRAY:
            for index in range(first, end):
                size += max(get_native32(views + VIEW_BYTES * index), 0)
    return size


@kernel
def _write_rows(layouts: Ints, buffers: Ints, optional: int, digests: Ints, out: int) -> int:
    """Writes each row and records its digest. Returns the address after the last row.

    A row is the number of fields, then each field's size and bytes. A null has the size -1. If the last `optional`
    fields are all null, the row is hashed as it was before its table had those columns.
    """
    fields = len(layouts)
    for row in range(len(digests)):
        start, last_nulls = out, 0
        out += 2
        for column in range(fields):
            index, validity = row + layouts[column, _OFFSET], layouts[column, _VALIDITY]
            end = (
                _put_value(out + 4, layouts, column, index, buffers) if not validity or get_bit(validity, index) else 0
            )
            put32(out, end - out - 4 if end else NULL)
            out, last_nulls = (end, 0) if end else (out + 4, last_nulls + 1)
        unhashed = optional if last_nulls >= optional else 0
        put16(start, fields + 1 - unhashed)
        digests[row] = hash_memory(start, out - start - 4 * unhashed, 0)
        put16(start, fields + 1)
        out = put64(put32(out, 8), digests[row])
    return out


@helper
def _put_value(out: int, layouts: Ints, column: int, index: int, buffers: Ints) -> int:
    """Writes a column's value at `index` in its array. Returns the address after it, or 0 to make it null."""
    form, values = layouts[column, _FORMAT], layouts[column, _VALUES]
    if form >= _BYTES:
        view = values + VIEW_BYTES * index
        address, size = value_address(view, buffers, layouts[column, _FIRST_BUFFER]), get_native32(view)
        if form == _NUMERIC:
            return _put_numeric(out, address, address + size) if size else 0
        return move(put8(out, 1) if form == _JSONB else out, address, size)  # jsonb is text after a version byte.
    if form == _ARRAY:
        first, end = get_native64(values + 8 * index), get_native64(values + 8 * index + 8)
        out = put_array_header(out, end - first, BYTEA_OID)
        for item in range(first, end):
            view = layouts[column, _ITEM_VIEWS] + VIEW_BYTES * item
            address, size = value_address(view, buffers, layouts[column, _FIRST_BUFFER]), get_native32(view)
            out = move(put32(out, size), address, size)
        return out
    if form == _BOOL:
        return put8(out, get_bit(values, index))
    if form == _INT4:
        return put32(out, get_native32(values + 4 * index))
    return put64(out, get_native64(values + 8 * index) - (EPOCH_MICROSECONDS if form == _TIME else 0))


@helper
def put_array_header(out: int, count: int, item_oid: int) -> int:
    """Writes the start of an array: the number of dimensions, a flag for nulls and the items' type."""
    out = put32(put32(put32(out, 1 if count else 0), 0), item_oid)
    return put32(put32(out, count), 1) if count else out  # These are the dimension's length and lower bound.


@helper
def _put_numeric(out: int, start: int, end: int) -> int:
    """Writes the decimal integer between two addresses as a `numeric`.

    That is a digit count, a weight, a sign and a scale, followed by digits in base 10,000.
    """
    negative = 1 if get_u8(start) == _MINUS else 0
    groups = (end - start - negative + 3) // 4
    out = put16(put16(put16(put16(out, groups), groups - 1), negative * 0x4000), 0)
    digit = 0
    for at in range(start + negative, end):
        digit = digit * 10 + get_u8(at) - _ZERO
        if (end - at) % 4 == 1:
            out, digit = put16(out, digit), 0
    return out
