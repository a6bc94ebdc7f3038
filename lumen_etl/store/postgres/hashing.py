"""The 63-bit hash behind row digests and locators. Stored values depend on it, so it never changes.

`mix` gives the same result in plain Python and compiled, where its product wraps around.
"""

import struct

_MASK = (1 << 63) - 1
_MULTIPLIER = 0x5851F42D4C957F2D


def mix(state: int, word: int) -> int:
    state = (state ^ word + (word >> 33)) * _MULTIPLIER & _MASK
    return state ^ state >> 29


def hash_bytes(data: bytes, seed: int = 0) -> int:
    """Big-endian 8-byte words, then the remaining bytes as one number, then the size."""
    words = len(data) // 8
    for word in (*struct.unpack_from(f">{words}q", data), int.from_bytes(data[8 * words :]), len(data)):
        seed = mix(seed, word)
    return seed
