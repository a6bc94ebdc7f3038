"""Reads and writes Arrow's *views*, in which Polars keeps strings and bytes.

A view is 16 bytes. It starts with the value's size. A short value follows in the view itself. For a longer one, the
view has its first four bytes, the number of the buffer that holds it, and its offset there.
"""

import numpy as np
import pyarrow as pa

from lumen_etl.native.jit import Buffer, Ints, helper, kernel
from lumen_etl.native.memory import get_native32, move, put64, put_native32

VIEW_BYTES = 16
_INLINE_BYTES = 12
_WINDOW_BITS = 30  # An offset has only 31 bits, so long values are addressed through a window for each gigabyte.
_MEMO_SLOTS = 1 << 10


def buffer_addresses(array: pa.Array) -> list[int]:
    """Returns the address of each buffer to which an array's views point."""
    return [buffer.address if buffer else 0 for buffer in array.buffers()[2:]]


def views_address(array: pa.Array) -> int:
    """Returns the address of the view of an array's first row."""
    views = array.buffers()[1]
    return int(views.address + VIEW_BYTES * array.offset) if views else 0


@helper
def value_address(view: int, buffers: Ints, first_buffer: int) -> int:
    """Returns the address of a view's value. Its array's buffers are listed in `buffers` from `first_buffer` on."""
    if get_native32(view) <= _INLINE_BYTES:
        return view + 4
    return int(buffers[first_buffer + get_native32(view + 8)] + get_native32(view + 12))


def copied_array(addresses: Ints, sizes: Ints, capacity: int, arrow_type: pa.DataType) -> pa.Array:
    """Returns an array with a copy of each value, or a null where its size is negative. All fit in `capacity` bytes."""
    views, data = pa.allocate_buffer(VIEW_BYTES * len(sizes)), pa.allocate_buffer(capacity)
    valid = pa.allocate_buffer((len(sizes) + 7) // 8)
    memo, bits = np.full(_MEMO_SLOTS, -1), np.frombuffer(valid, np.uint8)
    used, nulls = _write_views(addresses, sizes, memo, bits, views.address, data.address)
    windows = [data.slice(start, used - start) for start in range(0, used, 1 << _WINDOW_BITS)]
    return pa.Array.from_buffers(arrow_type, len(sizes), [valid if nulls else None, views, *windows], nulls)


@kernel
def _write_views(addresses: Ints, sizes: Ints, memo: Ints, valid: Buffer, views: int, data: int) -> tuple[int, int]:
    """Writes each value's view and bit of validity. Returns the bytes of `data` that are used, and the number of nulls.

    Rows that point to the same bytes mostly share one copy. `memo` has a recent row for each hash of an address.
    """
    used = nulls = 0
    valid[:] = 0
    for row in range(len(sizes)):
        view, address, size = views + VIEW_BYTES * row, addresses[row], sizes[row]
        put64(put64(view, 0), 0)
        if size < 0:
            nulls += 1
            continue
        valid[row >> 3] |= 1 << (row & 7)
        if size <= _INLINE_BYTES:
            move(put_native32(view, size), address, size)
            continue
        slot = address * 0x5851F42D4C957F2D >> 40 & _MEMO_SLOTS - 1
        known = memo[slot]
        if known >= 0 and addresses[known] == address and sizes[known] == size:
            move(view, views + VIEW_BYTES * known, VIEW_BYTES)
            continue
        memo[slot] = row
        after_prefix = move(put_native32(view, size), address, 4)
        put_native32(put_native32(after_prefix, used >> _WINDOW_BITS), used & (1 << _WINDOW_BITS) - 1)
        used = move(data + used, address, size) - data
    return used, nulls
