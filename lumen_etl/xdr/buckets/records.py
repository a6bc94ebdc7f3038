"""Walks a bucket's records, and makes a row of integers for each one that concerns a table."""

from lumen_etl.native.jit import Ints, helper, kernel
from lumen_etl.native.memory import get_i32, get_i64, get_u8, get_u32
from lumen_etl.xdr.buckets import marks as m
from lumen_etl.xdr.details.assets import CONTRACT, NAME
from lumen_etl.xdr.details.rows import KEY_BYTES, address_at, contract_in, kind_of
from lumen_etl.xdr.marks import TRUSTLINE_ASSET
from lumen_etl.xdr.records import is_wanted
from lumen_etl.xdr.tags import LEDGER_KEY_NONCE
from lumen_etl.xdr.walker import CUT_SHORT, MARK_BITS, TOO_LONG, UNKNOWN_TAG, walk

MAX_RECORD_BYTES = 4 << 20  # The networks limit an entry to a few hundred kilobytes.
_SIZE_FLAG = 1 << 31

# These are the columns of a row. INDEX counts the walked records, and LEDGER is NO_ENTRY for a record with only a key.
# The others depend on the row's KIND:
#
#   KIND       ID                              OWNER         NUMBER      KEY          VALUE
#   BALANCE    the holder's key                the asset's   the amount               the asset's name
#   LIFETIME   the hash of a LedgerKey                       live until
#   STORAGE    a LedgerKey, without its type   the contract  durability  storage key  the stored value
#   WASM       the module's hash                             durability               the module
#
# OWNER is the address of a contract's hash. ID, KEY and VALUE are addresses, and the column after each is its size.
KIND, INDEX, LEDGER, NUMBER, OWNER, FIRST_BYTE, ID, ID_SIZE, KEY, KEY_SIZE, VALUE, VALUE_SIZE = range(12)
WIDTH = 12
BALANCE, LIFETIME, STORAGE, WASM = range(4)
NO_ENTRY = -1
_PERSISTENT = 1


@kernel
def walk_records(program: Ints, entry: int, at: int, end: int, work: tuple[Ints, Ints], marks: Ints) -> int:
    """Walks the whole records between the addresses `at` and `end`, and puts all their marks in `marks`.

    Each record's marks end with RECORD_END. `work` is the walker's stack and room for one record's marks. Returns the
    address after the last whole record, or one of the walker's faults.
    """
    stack, found = work
    count = 0
    while at + 4 <= end:
        size = get_u32(at) ^ _SIZE_FLAG
        if size > MAX_RECORD_BYTES:
            return TOO_LONG
        record_end = at + 4 + size
        if record_end > end:
            break
        at = walk(program, entry, at + 4, record_end, stack, found)
        if at != record_end:
            return at if at < 0 else CUT_SHORT
        for number in range(1, found[0] + 1):
            marks[count + number] = found[number]
        count += found[0] + 1
        marks[count] = at << MARK_BITS | m.RECORD_END
    marks[0] = count
    return at


@helper
def _place(places: Ints, mark: int) -> int:
    """Returns the address of a mark in the current record, or 0 if the record lacks it."""
    return int(places[mark - m.FIRST])


@helper
def _put_slice(rows: Ints, column: int, at: int, size: int) -> None:
    """Stores an address and a size in two adjacent columns. The size is -1, for null, if the address is 0."""
    rows[column], rows[column + 1] = at, size if at else -1


@helper
def _start_row(rows: Ints, row: int, kind: int, identity: int, identity_size: int, number: int) -> None:
    rows[row + KIND], rows[row + NUMBER], rows[row + OWNER] = kind, number, 0
    rows[row + FIRST_BYTE] = get_u8(identity)
    _put_slice(rows, row + ID, identity, identity_size)
    _put_slice(rows, row + KEY, 0, 0)
    _put_slice(rows, row + VALUE, 0, 0)


@helper
def _fill_row(rows: Ints, row: int, places: Ints, asset: int, wanted: Ints) -> bool:
    """Fills a row from the marks of one record, and tells whether the record is to be kept.

    `asset` is the asset table's entry for an account or trustline, or 0 for a pool share.
    """
    holder_end, key_hash = _place(places, m.HOLDER_END), _place(places, m.TTL_HASH)
    owner, value_end = _place(places, m.OWNER), _place(places, m.VALUE_END)
    code_hash, code = _place(places, m.CODE_HASH), _place(places, m.CODE)
    if holder_end:
        if asset == 0 or not is_wanted(asset + CONTRACT, wanted):
            return False
        balance = _place(places, m.BALANCE)
        _start_row(rows, row, BALANCE, holder_end - KEY_BYTES, KEY_BYTES, get_i64(balance) if balance else 0)
        rows[row + OWNER] = asset + CONTRACT
        _put_slice(rows, row + VALUE, asset + NAME + 4, get_u32(asset + NAME))
    elif key_hash:
        live_until = _place(places, m.LIVE_UNTIL)
        _start_row(rows, row, LIFETIME, key_hash, KEY_BYTES, get_u32(live_until) if live_until else 0)
    elif owner:
        key, durability, key_end = _place(places, m.KEY), _place(places, m.DURABILITY), _place(places, m.KEY_END)
        if not contract_in(owner) or not is_wanted(contract_in(owner), wanted) or get_i32(key) == LEDGER_KEY_NONCE:
            return False
        _start_row(rows, row, STORAGE, owner, key_end - owner, get_u32(durability))
        rows[row + OWNER] = contract_in(owner)
        _put_slice(rows, row + KEY, key, durability - key)
        if value_end:
            _put_slice(rows, row + VALUE, key_end, value_end - key_end)
    elif code_hash:
        _start_row(rows, row, WASM, code_hash, KEY_BYTES, _PERSISTENT)
        if code:
            _put_slice(rows, row + VALUE, code + 4, get_u32(code))
    else:
        return False
    return True


@kernel
def select_records(marks: Ints, assets: Ints, native: int, wanted: Ints, places: Ints, rows: Ints) -> tuple[int, int]:
    """Fills a row for each wanted record, and returns the number of rows, or a fault, and the number of records.

    `assets` has the asset table's entry for each mark of an asset, and `native` is the native asset's entry. `places`
    is zeroed room for the address of each kind of mark. Every lifetime is kept, since it does not name its contract.
    """
    count = index = 0
    asset = native
    for number in range(1, marks[0] + 1):
        mark = kind_of(marks, number)
        if mark == TRUSTLINE_ASSET:
            asset = assets[number]
        elif mark != m.RECORD_END:
            places[mark - m.FIRST] = address_at(marks, number)
        else:
            row = count * WIDTH
            if _fill_row(rows, row, places, asset, wanted):
                if rows[row + KIND] == STORAGE and rows[row + NUMBER] > _PERSISTENT:
                    return UNKNOWN_TAG, index
                modified = _place(places, m.MODIFIED)
                rows[row + INDEX], rows[row + LEDGER] = index, get_u32(modified) if modified else NO_ENTRY
                count += 1
            for slot in range(m.COUNT):
                places[slot] = 0
            index, asset = index + 1, native
    return count, index
