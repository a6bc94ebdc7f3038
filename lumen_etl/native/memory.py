"""Loads and stores at a raw memory address, for use in kernels. The caller checks the bounds.

Numbers are big-endian, as in XDR and PostgreSQL, except for the *native* ones, which Arrow's arrays hold.
"""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lumen_etl.native.jit import helper

_I64 = ir.IntType(64)


def _pointer(builder: Any, address: Any, bits: int) -> Any:
    return builder.inttoptr(address, ir.IntType(bits).as_pointer())


def _loader(bits: int, *, signed: bool = False, is_native: bool = False) -> Callable[[int], int]:
    """Returns a compiled function that reads an integer of this many bits from an address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = builder.load(_pointer(builder, arguments[0], bits), align=1)
        value = builder.bswap(value) if bits > 8 and not is_native else value
        return value if bits == 64 else (builder.sext if signed else builder.zext)(value, _I64)

    return cast(Callable[[int], int], intrinsic(lambda context, address: (types.int64(types.int64), generate)))


def _storer(bits: int, *, is_native: bool = False) -> Callable[[int, int], int]:
    """Returns a compiled function that writes an integer at an address and returns the next address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, value = arguments
        value = builder.trunc(value, ir.IntType(bits)) if bits < 64 else value
        value = builder.bswap(value) if bits > 8 and not is_native else value
        builder.store(value, _pointer(builder, address, bits), align=1)
        return builder.add(address, _I64(bits // 8))

    signature = types.int64(types.int64, types.int64)
    return cast(Callable[[int, int], int], intrinsic(lambda context, address, value: (signature, generate)))


def _mover() -> Callable[[int, int, int], int]:
    """Returns a compiled `memmove(target, origin, size)` that returns the address after the copy."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target, origin, size = arguments
        cgutils.raw_memmove(builder, _pointer(builder, target, 8), _pointer(builder, origin, 8), size, 1)
        return builder.add(target, size)

    signature = types.int64(types.int64, types.int64, types.int64)
    return cast(Callable[[int, int, int], int], intrinsic(lambda context, target, origin, size: (signature, generate)))


get_u8 = _loader(8)
get_u32 = _loader(32)
get_i32 = _loader(32, signed=True)
get_i64 = _loader(64)
get_native32 = _loader(32, signed=True, is_native=True)
get_native64 = _loader(64, is_native=True)

# Each writer returns the address just past what it wrote.
put8 = _storer(8)
put16 = _storer(16)
put32 = _storer(32)
put64 = _storer(64)
put_native32 = _storer(32, is_native=True)
move = _mover()


@helper
def get_bit(bitmap: int, index: int) -> int:
    """Returns a bit of an Arrow bitmap, in which each byte's lowest bit comes first."""
    return get_u8(bitmap + (index >> 3)) >> (index & 7) & 1
