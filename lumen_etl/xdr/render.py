"""Renders columns of ScVal XDR as JSON or plain text, by the rules in docs/tables.md.

The helpers write at the address `out`, read at the address `at`, and return the address after their output.
"""

import base64
from functools import partial

import numpy as np
import polars as pl

from lumen_etl.native.jit import Ints, helper, kernel
from lumen_etl.native.memory import get_i32, get_u8, get_u32, move, put8
from lumen_etl.native.slices import NULL, Slices, scratch
from lumen_etl.xdr import tags
from lumen_etl.xdr.program import value_program
from lumen_etl.xdr.text import (
    COLON,
    COMMA,
    QUOTE,
    is_text,
    put_address,
    put_bytes,
    put_digits,
    put_escaped,
    put_integer,
)
from lumen_etl.xdr.walker import STACK_SLOTS, walk

MAX_DEPTH = 256
_MAX_GROWTH = 8  # A byte of XDR becomes at most 6 bytes of JSON in an escape, and 7 in an error in a list of pairs.
_SLACK = 256  # The writers use the bytes beyond their output as scratch.

_ERROR_TYPES = ["WasmVm", "Context", "Storage", "Object", "Crypto", "Events", "Budget", "Value", "Auth"]
_ERROR_CODES = [
    *("ArithDomain", "IndexBounds", "InvalidInput", "MissingValue", "ExistingValue"),
    *("ExceededLimit", "InvalidAction", "InternalError", "UnexpectedType", "UnexpectedSize"),
]
_PHRASE_LIST = [
    *("false", "true", "null", '{"_xdr_tag":', '{"key":', ',"val":', "}}"),
    '{"error":{"type":"Contract","code":',
    *(f'{{"error":{{"type":"{name}","code":' for name in _ERROR_TYPES),
    *(f'"{name}"' for name in _ERROR_CODES),
]
_FALSE, _TRUE, _NULL, _XDR_TAG, _KEY, _VAL, _ERROR_END, _FIRST_ERROR_TYPE = range(8)
_FIRST_ERROR_CODE = _FIRST_ERROR_TYPE + 1 + len(_ERROR_TYPES)
_LAST_ERROR_TYPE, _LAST_ERROR_CODE = len(_ERROR_TYPES), len(_ERROR_CODES) - 1
_PHRASES = np.array([list(phrase.encode().ljust(40, b"\0")) for phrase in _PHRASE_LIST], np.uint8)
_OPEN_ARRAY, _CLOSE_ARRAY, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"
_PAIR_GROWTH = len('{"key":,"val":}') - len(":")

# These give an integer type's size in 32-bit words, and whether it is signed, by its tag.
_WORDS = np.array([0, 0, 0, 1, 1, 2, 2, 2, 2, 4, 4, 8, 8])
_SIGNED = 1 << tags.I32 | 1 << tags.I64 | 1 << tags.I128 | 1 << tags.I256


def to_json(values: Slices) -> pl.Series:
    """Returns the JSON text of each ScVal. A value that is malformed or nested too deeply is given as its XDR."""
    texts = values.mapped(partial(_render, plain_tags=NULL))
    rendered = texts.text()
    if len(failed := np.flatnonzero((texts.sizes == NULL) & (values.sizes != NULL))):
        raw = values.take(failed).binary()
        rendered.scatter(failed, [f'{{"_type":"unknown","xdr":"{base64.b64encode(xdr).decode()}"}}' for xdr in raw])
    return rendered


def to_text(values: Slices, *accepted_tags: int) -> pl.Series:
    """Returns each scalar with one of these tags as plain text, and null for any other value.

    The text is what its JSON string would hold, without quotes or escapes.
    """
    return values.mapped(partial(_render, plain_tags=sum(1 << tag for tag in accepted_tags))).text()


def json_of(values: pl.Series) -> pl.Series:
    return to_json(Slices.of(values))


def text_of(values: pl.Series, *accepted_tags: int) -> pl.Series:
    return to_text(Slices.of(values), *accepted_tags)


def _render(values: Slices, plain_tags: int) -> Slices:
    """Renders each value. `plain_tags` is NULL for JSON, or else a bit mask of the tags to render as plain text."""
    out, target = Slices.allocate(len(values), _MAX_GROWTH * values.total_size + _SLACK)
    program = value_program()
    # A map's entry takes two slots for its place and under four in the table of keys, and is at least 8 bytes.
    work = scratch(STACK_SLOTS), scratch(8), scratch(3 * MAX_DEPTH + 3), scratch(int(values.sizes.max(initial=0)) + 8)
    _render_rows(
        values.addresses, values.sizes, plain_tags, program.code, program.entry, work, target, out.addresses, out.sizes
    )
    return out


@helper
def _put_phrase(out: int, phrase: int) -> int:
    """Writes the constant text at this index of `_PHRASES`."""
    size = 0
    while _PHRASES[phrase, size]:
        put8(out + size, _PHRASES[phrase, size])
        size += 1
    return out + size


@helper
def _put_scalar(out: int, at: int, as_json: bool, limbs: Ints) -> int:
    """Writes any well-formed ScVal but a vec or map, as JSON or as plain text. Returns 0 if it has no rendering.

    `limbs` is scratch space for long integers.
    """
    tag, body = get_i32(at), at + 4
    quoted = as_json and (tags.U64 <= tag <= tags.ADDRESS or tag == tags.EXECUTABLE_TAG)
    if quoted:
        out = put8(out, QUOTE)
    if tag == tags.ADDRESS:
        out = put_address(out, body)
    elif tags.U32 <= tag <= tags.I256:
        out = put_integer(out, body, _WORDS[tag], _SIGNED >> tag & 1 == 1, limbs)
    elif tags.BYTES <= tag <= tags.SYMBOL or tag == tags.EXECUTABLE_TAG:
        size = get_u32(body)
        if tag == tags.BYTES or not is_text(body + 4, size):
            out = put_bytes(out, body + 4, size)
        else:
            out = put_escaped(out, body + 4, size) if as_json else move(out, body + 4, size)
    elif tag == tags.VOID:
        out = _put_phrase(out, _NULL)
    elif tag == tags.BOOL:
        out = _put_phrase(out, _FALSE + get_u32(body)) if get_u32(body) <= 1 else 0
    elif tag == tags.ERROR:
        kind, code = get_u32(body), get_u32(body + 4)
        if kind > _LAST_ERROR_TYPE or (kind and code > _LAST_ERROR_CODE):
            return 0
        out = _put_phrase(out, _FIRST_ERROR_TYPE + kind)
        out = _put_phrase(out, _FIRST_ERROR_CODE + code) if kind else put_integer(out, body + 4, 1, False, limbs)
        out = _put_phrase(out, _ERROR_END)
    elif tag <= tags.LEDGER_KEY_NONCE:
        out = put8(put_digits(_put_phrase(out, _XDR_TAG), tag, 2), _CLOSE_OBJECT)
    else:
        return 0
    return put8(out, QUOTE) if quoted and out else out


@helper
def _keys_are_distinct_strings(places: Ints, first: int, last: int) -> bool:
    """Tells whether the rendered keys of a map can be the names of a JSON object.

    `places[first:last]` holds the address at which each key and each value starts. The slots beyond serve as a hash
    table.
    """
    mask = 1
    while mask < last - first:
        mask *= 2
    for slot in range(last, last + mask):
        places[slot] = -1
    mask -= 1
    for key in range(first, last, 2):
        start, size = places[key], places[key + 1] - places[key]
        if get_u8(start) != QUOTE:
            return False
        digest = 0
        for offset in range(size):
            digest = (digest ^ get_u8(start + offset)) * 0x100000001B3
        slot = (digest >> 24 ^ digest) & mask
        while places[last + slot] >= 0:
            other, offset = places[last + slot], 0
            while offset < size and get_u8(start + offset) == get_u8(places[other] + offset):
                offset += 1
            if offset == size and size == places[other + 1] - places[other]:
                return False
            slot = (slot + 1) & mask
        places[last + slot] = key
    return True


@helper
def _close_map(out: int, places: Ints, first: int, last: int) -> int:
    """Ends a map that was written as a JSON object. If its keys cannot be names, it becomes a list of pairs, in place.

    `places[first:last]` holds the address at which each key and each value starts.
    """
    if _keys_are_distinct_strings(places, first, last):
        return put8(out, _CLOSE_OBJECT)
    value_end = out
    out += (last - first) // 2 * _PAIR_GROWTH
    for key in range(last - 2, first - 1, -2):
        key_size, value_size = places[key + 1] - 1 - places[key], value_end - places[key + 1]
        pair = places[key] + (key - first) // 2 * _PAIR_GROWTH
        put8(move(pair + 14 + key_size, places[key + 1], value_size), _CLOSE_OBJECT)
        _put_phrase(move(pair + 7, places[key], key_size), _VAL)
        _put_phrase(pair, _KEY)
        put8(pair - 1, COMMA if key > first else _OPEN_ARRAY)
        value_end = places[key] - 1
    return put8(out, _CLOSE_ARRAY)


@helper
def _put_json(out: int, at: int, end: int, program: Ints, entry: int, work: tuple[Ints, Ints, Ints, Ints]) -> int:
    """Writes one well-formed ScVal as JSON, without recursion. Returns 0 if it cannot be rendered.

    For each unfinished container, `open_` holds three slots: its item count, the number of items written and, for a
    map, its first slot in `places` (-1 for a vec). `places` holds where each key and value of an unfinished map
    starts.
    """
    stack, limbs, open_, places = work
    top = used = 0
    while True:
        if top:
            if open_[top + 1]:
                out = put8(out, COLON if open_[top + 2] >= 0 and open_[top + 1] % 2 else COMMA)
            if open_[top + 2] >= 0:
                places[used] = out
                used += 1
            open_[top + 1] += 1
        tag = get_i32(at)
        if tag in (tags.VEC, tags.MAP):
            if top == 3 * MAX_DEPTH:
                return 0
            count = get_u32(at + 8) if get_u32(at + 4) else 0
            at += 12 if get_u32(at + 4) else 8
            top += 3
            open_[top], open_[top + 1], open_[top + 2] = (count, 0, -1) if tag == tags.VEC else (2 * count, 0, used)
            out = put8(out, _OPEN_ARRAY if tag == tags.VEC else _OPEN_OBJECT)
        else:
            out = _put_scalar(out, at, True, limbs)
            if out == 0 or top == 0:
                return out
            at = walk(program, entry, at, end, stack, limbs)
        while open_[top] == open_[top + 1]:
            if open_[top + 2] < 0:
                out = put8(out, _CLOSE_ARRAY)
            else:
                out = _close_map(out, places, open_[top + 2], used)
                used = open_[top + 2]
            top -= 3
            if top == 0:
                return out


@kernel
def _render_rows(
    addresses: Ints,
    sizes: Ints,
    plain_tags: int,
    program: Ints,
    entry: int,
    work: tuple[Ints, Ints, Ints, Ints],
    out: int,
    out_addresses: Ints,
    out_sizes: Ints,
) -> None:
    """Renders each row from `out` on, and fills `out_addresses` and `out_sizes`. A row that fails is NULL.

    `plain_tags` is NULL for JSON, or else a bit mask of the tags to render as plain text.
    """
    for row in range(len(sizes)):
        at, end, written = addresses[row], addresses[row] + sizes[row], 0
        accepted = sizes[row] >= 4 and get_u32(at) < 63 and plain_tags >> get_u32(at) & 1
        if accepted and walk(program, entry, at, end, work[0], work[1]) == end:
            if plain_tags == NULL:
                written = _put_json(out, at, end, program, entry, work)
            else:
                written = _put_scalar(out, at, False, work[1])
        out_addresses[row], out_sizes[row] = out, written - out if written else NULL
        if written:
            out = written
