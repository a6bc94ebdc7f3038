"""Writes the rows of each wanted transaction: its own, and those of its trades and calls.

In these helpers `meta` and `envelope` are ranges of marks, given as the first and the one after the last.
"""

from lumen_etl.chain.positions import INDEX_BITS, OPERATION_BITS
from lumen_etl.native.jit import Ints, helper, kernel
from lumen_etl.native.memory import get_i32, get_i64
from lumen_etl.xdr import marks as m
from lumen_etl.xdr import tags
from lumen_etl.xdr.details import rows
from lumen_etl.xdr.details.assets import CONTRACT
from lumen_etl.xdr.details.calls import write_calls
from lumen_etl.xdr.details.codes import INVOCATION_CODES, OPERATION_CODES, TRANSACTION_CODES
from lumen_etl.xdr.details.envelopes import NO_ENVELOPE, UNWANTED
from lumen_etl.xdr.details.outline import FIRST_MARK, WIDTH
from lumen_etl.xdr.details.rows import KEY_BYTES, Output, address_at, contract_in, kind_of, size_at
from lumen_etl.xdr.records import is_wanted

NO_MEMO_TYPE = NO_OFFER = -1

_MEMO_NONE, _MEMO_TEXT, _MEMO_ID = range(3)
_PROTOCOL_WITH_WRONG_FEES = 20


@helper
def _find(marks: Ints, within: tuple[int, int], kind: int) -> int:
    """Returns the first mark of this kind in a range, or 0."""
    for number in range(within[0], within[1]):
        if kind_of(marks, number) == kind:
            return number
    return 0


@helper
def _account_at(marks: Ints, number: int) -> int:
    """Returns the address of the key of the account that ends at a mark, or 0 if the mark is 0."""
    return address_at(marks, number) - KEY_BYTES if number else 0


@helper
def _operation_source(marks: Ints, operation: int, source: int) -> int:
    """Returns the address of the key of an operation's source account, which by default is the transaction's `source`.

    `operation` is the operation's first mark, or 0 if it is not known.
    """
    return _account_at(marks, operation + 1) if operation and get_i32(address_at(marks, operation)) else source


@helper
def _refund(marks: Ints, meta: tuple[int, int]) -> int:
    """Returns what accounts gained after a transaction's operations, which is the refund of its fee."""
    gained, is_after = 0, False
    for number in range(meta[0], meta[1]):
        mark = kind_of(marks, number)
        is_after |= mark == m.AFTER_OPERATIONS
        if is_after and mark in (m.OLD_ACCOUNT, m.NEW_ACCOUNT):
            gained += get_i64(address_at(marks, number)) * (1 if mark == m.NEW_ACCOUNT else -1)
    return gained


@helper
def _put_memo(out: Output, marks: Ints, memo: int) -> None:
    """Appends the memo at this mark as an ScVal String, U64 or Bytes, or a null field if there is none."""
    at = address_at(marks, memo)
    kind = get_i32(at) if memo else _MEMO_NONE
    if kind == _MEMO_NONE:
        rows.put_word(out, -1)
    elif kind in (_MEMO_TEXT, _MEMO_ID):
        rows.put_value(out, tags.STRING if kind == _MEMO_TEXT else tags.U64, at + 4, size_at(marks, memo) - 4)
    else:
        for word in (8 + KEY_BYTES, tags.BYTES, KEY_BYTES):
            rows.put_word(out, word)
        rows.put_raw(out, at + 4, KEY_BYTES)


@helper
def _write_transaction(
    out: Output, marks: Ints, meta: tuple[int, int], envelope: tuple[int, int], position: int, protocol: int
) -> None:
    """Writes a transaction's own row.

    Its numbers are the result code, the fee and the memo's type. Its fields are the hash, the invoked contract, the
    source account, the account that paid the fee, the memo, and the type of each operation as a 32-bit integer.
    """
    memo, call = _find(marks, envelope, m.MEMO), _find(marks, envelope, m.CALLEE)
    source, fee_source = _find(marks, envelope, m.SOURCE), _find(marks, envelope, m.FEE_SOURCE)
    fee, code = get_i64(address_at(marks, meta[0] + 1)), get_i32(address_at(marks, meta[0] + 2))
    if protocol == _PROTOCOL_WITH_WRONG_FEES and fee_source:
        # In this protocol, the result of a Soroban fee bump leaves its refund out (stellar-core issue 4188).
        fee -= _refund(marks, meta)
    memo_type = get_i32(address_at(marks, memo)) if memo else NO_MEMO_TYPE
    rows.start_row(out, rows.TRANSACTION, position, code, fee, memo_type)
    rows.put_field(out, address_at(marks, meta[0]), KEY_BYTES)
    rows.put_field(out, contract_in(address_at(marks, call)) if call else 0, KEY_BYTES)
    rows.put_address(out, rows.ACCOUNT_ADDRESS, _account_at(marks, source))
    rows.put_address(out, rows.ACCOUNT_ADDRESS, _account_at(marks, fee_source or source))
    _put_memo(out, marks, memo)
    operations = 0
    for number in range(envelope[0], envelope[1]):
        operations += kind_of(marks, number) == m.OPERATION_BODY
    rows.put_word(out, 4 * operations if source else -1)
    for number in range(envelope[0], envelope[1]):
        if kind_of(marks, number) == m.OPERATION_BODY:
            rows.put_raw(out, address_at(marks, number), 4)


@helper
def _write_trades(
    out: Output,
    marks: Ints,
    wanted: Ints,
    assets: Ints,
    meta: tuple[int, int],
    envelope: tuple[int, int],
    position: int,
) -> None:
    """Writes a row for each fill, of a wanted asset, in the results of a successful transaction.

    The results give the maker's side, and a row gives the taker's. Its numbers are the amount sold, the amount bought
    and the offer's id. Its fields are the transaction's hash, the taker, the maker, and the contracts of the two
    assets.
    """
    operation, index, taker = -1, 0, 0
    source, searched = _account_at(marks, _find(marks, envelope, m.SOURCE)), envelope[0]
    for number in range(meta[0], meta[1]):
        mark = kind_of(marks, number)
        if mark == m.FEE_CHANGES:
            break
        if mark == m.OPERATION_RESULT:
            operation, index = operation + 1, 0
            first_mark = _find(marks, (searched, envelope[1]), m.OPERATION_SOURCE)
            taker, searched = (
                _operation_source(marks, first_mark, source),
                first_mark + 1 if first_mark else envelope[1],
            )
        elif mark in (m.OFFER, m.POOL):
            buy_token, buy_amount = assets[number + 1] + CONTRACT, get_i64(address_at(marks, number + 2))
            sell_token, sell_amount = assets[number + 3] + CONTRACT, get_i64(address_at(marks, number + 4))
            # An offer that is removed for lack of funds is listed too, with nothing exchanged.
            if (sell_amount or buy_amount) and (is_wanted(sell_token, wanted) or is_wanted(buy_token, wanted)):
                offer = get_i64(address_at(marks, number)) if mark == m.OFFER else NO_OFFER
                place = position | operation << INDEX_BITS | index
                rows.start_row(out, rows.TRADE, place, sell_amount, buy_amount, offer)
                rows.put_field(out, address_at(marks, meta[0]), KEY_BYTES)
                rows.put_address(out, rows.ACCOUNT_ADDRESS, taker)
                maker_kind = rows.ACCOUNT_ADDRESS if mark == m.OFFER else rows.POOL_ADDRESS
                rows.put_address(out, maker_kind, _account_at(marks, number))
                rows.put_field(out, sell_token, KEY_BYTES)
                rows.put_field(out, buy_token, KEY_BYTES)
            index += 1


@helper
def _most_specific_code(marks: Ints, meta: tuple[int, int]) -> int:
    """Returns the result code of an invocation or, if it never ran, that of its operation or its transaction."""
    code = 0
    for number in range(meta[0], meta[1]):
        mark, at = kind_of(marks, number), address_at(marks, number)
        if mark in (m.RESULT, m.INNER_RESULT):
            code = TRANSACTION_CODES + get_i32(at)
        elif mark == m.OPERATION_RESULT:
            code = OPERATION_CODES + get_i32(at)
        elif mark == m.INVOCATION_RESULT:
            code = INVOCATION_CODES + get_i32(at)
        elif mark == m.FEE_CHANGES:
            break
    return code


@kernel
def write_transactions(
    out: Output,
    marks: Ints,
    wanted: Ints,
    assets: Ints,
    outlines: tuple[Ints, Ints],
    envelope_rows: Ints,
    frames: Ints,
    protocol: int,
) -> None:
    """Writes the rows of every transaction that `envelope_rows` does not call UNWANTED.

    `outlines` is the tables of envelopes and of transactions, and `envelope_rows` has each transaction's row in the
    first. `assets` has the asset table's entry for each mark of an asset. `frames` is scratch space for calls.
    """
    envelopes, transactions = outlines
    for index in range(len(envelope_rows)):
        row = envelope_rows[index]
        if row == UNWANTED:
            continue
        meta = transactions[index * WIDTH + FIRST_MARK], transactions[(index + 1) * WIDTH + FIRST_MARK]
        envelope = meta[0], meta[0]
        if row != NO_ENVELOPE:
            envelope = envelopes[row * WIDTH + FIRST_MARK], envelopes[(row + 1) * WIDTH + FIRST_MARK]
        position = index + 1 << OPERATION_BITS + INDEX_BITS
        succeeded = 1 if 0 <= get_i32(address_at(marks, meta[0] + 2)) <= 1 else 0  # A fee bump's success is 1.
        _write_transaction(out, marks, meta, envelope, position, protocol)
        if succeeded:
            _write_trades(out, marks, wanted, assets, meta, envelope, position)
        source = _account_at(marks, _find(marks, envelope, m.SOURCE))
        caller = _operation_source(marks, _find(marks, envelope, m.OPERATION_SOURCE), source)
        invocation = _find(marks, envelope, m.CALLEE), envelope[1], caller
        write_calls(
            out, marks, wanted, frames, meta, invocation, position, (succeeded, _most_specific_code(marks, meta))
        )
