"""Writes text inside kernels: digits, hex, strkeys (Stellar's base32 addresses) and JSON strings.

Each `put_` function writes at the address `out`, reads at the address `at`, and returns the address after its output.
"""

import binascii

import numpy as np

from lumen_etl.native.jit import Ints, helper
from lumen_etl.native.memory import get_i32, get_u8, get_u32, move, put8, put16

QUOTE, BACKSLASH, COMMA, COLON, MINUS, ZERO = b'"\\,:-0'
CONTRACT_VERSION = 2 << 3

_HEX = np.array(list(b"0123456789abcdef"), np.int64)
_DIGIT_PAIRS = np.array([int.from_bytes(b"%02d" % number) for number in range(100)], np.int64)
_BASE32 = b"ABCDEFGHIJKLMNOPQRSTUVWXYZ234567"
_BASE32_PAIRS = np.array([first << 8 | second for first in _BASE32 for second in _BASE32], np.uint16)
_MAX_KEY_BYTES = 41  # A muxed address has a version byte, a key and an id.
# A CRC is the XOR of what each byte adds to it. This has that, by the number of bytes that follow and by the byte.
_CRC16 = np.array(
    [[binascii.crc_hqx(bytes([byte]) + bytes(rest), 0) for byte in range(256)] for rest in range(_MAX_KEY_BYTES)],
    np.uint16,
)
_SHORT_ESCAPES = np.array([dict(zip(b"\b\t\n\f\r", b"btnfr", strict=True)).get(byte, 0) for byte in range(32)])
# Strkey versions of ScAddress kinds: G account, C contract, M muxed, B claimable balance, L pool, W muxed contract.
_VERSIONS = np.array([6 << 3, CONTRACT_VERSION, 12 << 3, 1 << 3, 11 << 3, 22 << 3])
_ACCOUNT, _CONTRACT, _MUXED_ACCOUNT, _CLAIMABLE_BALANCE, _POOL, _MUXED_CONTRACT = range(6)
_HEX_PREFIX = int.from_bytes(b"0x")
_UNICODE_ESCAPE = int.from_bytes(b"u0")


@helper
def put_digits(out: int, value: int, width: int) -> int:
    """Writes a non-negative value in decimal, padded with zeros to exactly `width` digits."""
    rest, hundred = np.uint64(value), np.uint64(100)  # Unsigned division needs no correction for a negative number.
    for at in range(out + width - 2, out - 1, -2):
        put16(at, _DIGIT_PAIRS[rest % hundred])
        rest //= hundred
    if width & 1:
        put8(out, _DIGIT_PAIRS[rest % hundred])
    return out + width


@helper
def put_integer(out: int, at: int, words: int, signed: bool, limbs: Ints) -> int:
    """Writes in decimal the big-endian integer of up to eight 32-bit words at `at`. `limbs` is 8 scratch slots."""
    negative = signed and get_i32(at) < 0
    carry = 1
    for word in range(words - 1, -1, -1):
        limbs[word] = get_u32(at + 4 * word)
        if negative:
            carry += limbs[word] ^ 0xFFFFFFFF
            limbs[word], carry = carry & 0xFFFFFFFF, carry >> 32
    if negative:
        out = put8(out, MINUS)
    # Digits are written nine at a time from the right, in room for the longest number, and then moved into place.
    end = start = out + 81
    top = 0
    while top < words:
        remainder = 0
        for word in range(top, words):
            remainder = remainder << 32 | limbs[word]
            limbs[word], remainder = remainder // 1_000_000_000, remainder % 1_000_000_000
        start -= 9
        put_digits(start, remainder, 9)
        while top < words and limbs[top] == 0:
            top += 1
    while start < end - 1 and get_u8(start) == ZERO:
        start += 1
    return move(out, start, end - start)


@helper
def put_hex(out: int, at: int, size: int) -> int:
    for source in range(at, at + size):
        out = put16(out, _HEX[get_u8(source) >> 4] << 8 | _HEX[get_u8(source) & 15])
    return out


@helper
def put_bytes(out: int, at: int, size: int) -> int:
    """Writes `size` bytes as `0x` and hex digits."""
    return put_hex(put16(out, _HEX_PREFIX), at, size)


@helper
def put_strkey(out: int, version: int, at: int, size: int) -> int:
    """Writes the base32 of a version byte, the `size` bytes at `at`, and their checksum.

    The bytes from `out + 80` on are used as scratch space, and `at` may point into them.
    """
    raw = out + 80
    end = move(raw + 1, at, size)
    put8(raw, version)
    checksum = 0
    for source in range(raw, end):
        checksum ^= _CRC16[np.uint64(end - 1 - source), np.uint64(get_u8(source))]
    end = put8(put8(end, checksum), checksum >> 8)
    put16(put16(end, 0), 0)
    cursor = out
    for source in range(raw, end, 5):
        bits = get_u32(source) << 8 | get_u8(source + 4)
        for shift in range(30, -1, -10):
            cursor = put16(cursor, _BASE32_PAIRS[bits >> shift & 1023])
    return out + ((end - raw) * 8 + 4) // 5


@helper
def put_address(out: int, at: int) -> int:
    """Writes the ScAddress at `at` as a strkey. Returns 0 for a kind of address without a known strkey."""
    kind, key, size = get_i32(at), at + 4, 32
    if kind == _ACCOUNT:
        key += 4
    elif kind == _CLAIMABLE_BALANCE:
        key, size = key + 3, 33  # Its strkey keeps the id's type, in one byte.
    elif kind in (_MUXED_ACCOUNT, _MUXED_CONTRACT):
        move(move(out + 81, key + 8, 32), key, 8)  # XDR has the id first, a strkey last.
        key, size = out + 81, 40
    elif kind not in (_CONTRACT, _POOL):
        return 0
    return put_strkey(out, _VERSIONS[kind], key, size)


@helper
def is_text(at: int, size: int) -> bool:
    """Tells whether the bytes are valid UTF-8 without a NUL, which is what PostgreSQL can store as text."""
    end = at + size
    while at < end:
        lead = get_u8(at)
        at += 1
        if 0 < lead < 0x80:
            continue
        extra = 1 if lead < 0xE0 else 2 if lead < 0xF0 else 3
        if not 0xC2 <= lead <= 0xF4 or at + extra > end:
            return False
        code = lead & (0x3F >> extra)
        for _ in range(extra):
            if get_u8(at) >> 6 != 2:
                return False
            code = code << 6 | get_u8(at) & 0x3F
            at += 1
        if code < (0x80 if extra == 1 else 0x800 if extra == 2 else 0x10000):
            return False
        if code > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
            return False
    return True


@helper
def put_escaped(out: int, at: int, size: int) -> int:
    """Writes the inside of a JSON string, with the escapes that `json.dumps(ensure_ascii=False)` uses."""
    for source in range(at, at + size):
        byte = get_u8(source)
        if byte in (QUOTE, BACKSLASH):
            out = put8(put8(out, BACKSLASH), byte)
        elif byte >= 32:
            out = put8(out, byte)
        elif _SHORT_ESCAPES[byte]:
            out = put8(put8(out, BACKSLASH), _SHORT_ESCAPES[byte])
        else:
            out = put_hex(put8(put16(put8(out, BACKSLASH), _UNICODE_ESCAPE), ZERO), source, 1)
    return out
