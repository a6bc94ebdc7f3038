"""Defines the 63-bit hash that row digests and locators use. Stored values depend on it, so it must never change."""

import struct

_MASK = (1 << 63) - 1
_MULTIPLIER = 0x5851F42D4C957F2D


def mix(state: int, word: int) -> int:
    """Returns the hash's state after one more 64-bit word.

    The result is the same in plain Python and in compiled code, where the product wraps around.
    """
    state = (state ^ word + (word >> 33)) * _MULTIPLIER & _MASK
    return state ^ state >> 29


def hash_bytes(data: bytes, seed: int = 0) -> int:
    """Returns the hash of `data`.

    It mixes in the big-endian 8-byte words, then the remaining bytes as one number, then the size.
    """
    words = len(data) // 8
    for word in (*struct.unpack_from(f">{words}q", data), int.from_bytes(data[8 * words :]), len(data)):
        seed = mix(seed, word)
    return seed
