"""The rows that the detail kernels write, and the helpers that they share.

A row is WIDTH integers, and a payload of byte fields, each after its 32-bit size (-1 for null). An address, a memo or
a name is written as an ScVal, so that the renderer of events can turn it into text.

The helpers take `out`, a pair of arrays: the rows, and a cursor with the slots named below.
"""

from lumen_etl.native.jit import Ints, helper
from lumen_etl.native.memory import get_i32, get_i64, move, put32
from lumen_etl.xdr import tags
from lumen_etl.xdr.walker import MARK_BITS

Output = tuple[Ints, Ints]

KIND, POSITION, FIRST_NUMBER, SECOND_NUMBER, THIRD_NUMBER, PAYLOAD = range(6)
WIDTH = 6
TRANSACTION, CALL, TRADE, BALANCE = range(4)
# The cursor holds the number of rows, three addresses of the payload, and a flag that something did not fit.
COUNT, START, NEXT, LIMIT, OVERFLOWED = range(5)

ACCOUNT_ADDRESS, CONTRACT_ADDRESS, POOL_ADDRESS = 0, 1, 4
KEY_BYTES = 32
_MULTIPLIER = 0x5851F42D4C957F2D


@helper
def kind_of(marks: Ints, number: int) -> int:
    return int(marks[number] & (1 << MARK_BITS) - 1)


@helper
def address_at(marks: Ints, number: int) -> int:
    return int(marks[number] >> MARK_BITS)


@helper
def size_at(marks: Ints, number: int) -> int:
    """Returns the number of bytes from a mark to the next one."""
    return address_at(marks, number + 1) - address_at(marks, number)


@helper
def is_equal(one: int, other: int, size: int) -> bool:
    """Compares `size` bytes, which is at least eight, at two addresses. An address of 0 equals nothing.

    It reads no further than the first eight bytes that differ.
    """
    if one == 0 or other == 0:
        return False
    offset = 0
    while offset < size - 8 and get_i64(one + offset) == get_i64(other + offset):
        offset += 8
    return offset >= size - 8 and get_i64(one + size - 8) == get_i64(other + size - 8)


@helper
def hash_of(at: int, size: int) -> int:
    """Returns a hash of at least eight bytes at an address, whose low bits can choose a slot of a hash table."""
    mixed = get_i64(at + size - 8)
    for offset in range(0, size - 8, 8):
        mixed = (mixed ^ mixed >> 29) * _MULTIPLIER + get_i64(at + offset)
    return (mixed ^ mixed >> 29) * _MULTIPLIER >> 32


@helper
def contract_in(at: int) -> int:
    """Returns the address of the hash in an ScAddress or an optional contract id, or 0 if it names no contract."""
    return at + 4 if get_i32(at) == CONTRACT_ADDRESS else 0


@helper
def start_row(out: Output, kind: int, position: int, first: int, second: int, third: int) -> None:
    """Adds a row with three numbers. The fields that are written next are its payload."""
    rows, cursor = out
    row = cursor[COUNT] * WIDTH
    if row + WIDTH > len(rows):
        cursor[OVERFLOWED] = 1
        return
    rows[row + KIND], rows[row + POSITION], rows[row + PAYLOAD] = kind, position, cursor[NEXT] - cursor[START]
    rows[row + FIRST_NUMBER], rows[row + SECOND_NUMBER], rows[row + THIRD_NUMBER] = first, second, third
    cursor[COUNT] += 1


@helper
def put_word(out: Output, word: int) -> None:
    """Appends a 32-bit integer to the payload."""
    cursor = out[1]
    if cursor[NEXT] + 4 > cursor[LIMIT]:
        cursor[OVERFLOWED] = 1
    else:
        cursor[NEXT] = put32(cursor[NEXT], word)


@helper
def put_raw(out: Output, at: int, size: int) -> None:
    """Appends bytes to the payload."""
    cursor = out[1]
    if cursor[NEXT] + size > cursor[LIMIT]:
        cursor[OVERFLOWED] = 1
    else:
        cursor[NEXT] = move(cursor[NEXT], at, size)


@helper
def put_field(out: Output, at: int, size: int) -> None:
    """Appends a field that holds these bytes, or a null field if `at` is 0."""
    put_word(out, size if at else -1)
    if at:
        put_raw(out, at, size)


@helper
def put_value(out: Output, tag: int, at: int, size: int) -> None:
    """Appends a field that holds an ScVal with this tag and these bytes after it, or a null field if `at` is 0."""
    put_word(out, size + 4 if at else -1)
    if at:
        put_word(out, tag)
        put_raw(out, at, size)


@helper
def put_address_value(out: Output, kind: int, key: int) -> None:
    """Appends the ScVal of the account, contract or pool whose 32 bytes are at `key`, without a field's size."""
    put_word(out, tags.ADDRESS)
    put_word(out, kind)
    if kind == ACCOUNT_ADDRESS:
        put_word(out, 0)  # An account's key is a union, whose only arm is Ed25519.
    put_raw(out, key, KEY_BYTES)


@helper
def put_address(out: Output, kind: int, key: int) -> None:
    """Appends a field that holds an address as an ScVal, or a null field if `key` is 0."""
    put_word(out, (44 if kind == ACCOUNT_ADDRESS else 40) if key else -1)
    if key:
        put_address_value(out, kind, key)
