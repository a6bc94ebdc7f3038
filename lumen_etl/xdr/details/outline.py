"""Outlines a walked ledger: where each envelope and each applied transaction lies, and which ones are wanted.

The walker has stepped over the XDR and left `marks`, a numbered list of the fields that it met, with their addresses.

A ledger lists its envelopes (what was submitted) in one order, and their results and meta in another. Both outlines
are tables of WIDTH integers a row, with the columns named here.
"""

from lumen_etl.native.jit import Ints, helper, kernel
from lumen_etl.native.memory import get_i32, get_u32, move
from lumen_etl.xdr import marks as m
from lumen_etl.xdr.details.assets import CONTRACT
from lumen_etl.xdr.details.calls import DIAGNOSTIC_EVENT, callee_in
from lumen_etl.xdr.details.rows import KEY_BYTES, address_at, contract_in, is_equal, kind_of
from lumen_etl.xdr.records import is_wanted

WIDTH = 4
# A row's marks run from its FIRST_MARK to the next row's, so each table ends with a row that has only that column.
# An envelope's hash is taken over the bytes from START to END. A transaction's hash is at START.
FIRST_MARK, WANTED, START, END = range(4)
# These are the slots of the array `totals`.
ENVELOPES, TRANSACTIONS, HAS_WANTED_ROW, HAS_WANTED_BALANCE, LACKS_DIAGNOSTICS, TOUCHES = range(6)
TOTALS = 6
# A touch says that a filter for one contract keeps one transaction. It is TOUCH_WIDTH integers: the transaction's
# index, or the complement (~) of its envelope's index, and then the bytes of the contract's hash.
TOUCH_WIDTH = 5

OUTLINE_MARKS = (
    *(m.FEE_BUMP, m.BODY_V0, m.BODY, m.BODY_END, m.CALLEE, m.FOOTPRINT_OWNER),
    *(m.TRANSACTION, m.INVOCATION_RESULT, m.EMITTER, m.OWNER, m.DIAGNOSTIC, m.UPGRADES, m.EVICTIONS),
    *(m.TRUSTLINE_ASSET, m.TRADE_ASSET),
)
NATIVE_MARKS = (m.NEW_ACCOUNT, m.NO_ACCOUNT)

_INVOCATION_SUCCESS, _INVOCATION_TRAPPED = 0, -2


@helper
def _start(table: Ints, count: int, number: int, start: int, keeps_all: bool) -> int:
    """Begins the row after the first `count`, at the mark `number`, and returns its index in the table."""
    row = count * WIDTH
    table[row + FIRST_MARK], table[row + WANTED], table[row + START], table[row + END] = number, keeps_all, start, 0
    return row


@helper
def _add_touch(out: tuple[Ints, int], count: int, index: int, contract: int) -> int:
    """Adds a touch to the `count` that there are, and returns their new number. `out` is their table and its address.

    Nothing is added if `contract` is 0, or if one of the last few touches says the same.
    """
    touches, address = out
    is_new = contract != 0
    for row in range(max(count - 4, 0) * TOUCH_WIDTH, count * TOUCH_WIDTH, TOUCH_WIDTH):
        is_new &= not (touches[row] == index and is_equal(address + 8 * row + 8, contract, KEY_BYTES))
    if is_new:
        touches[count * TOUCH_WIDTH] = index
        move(address + 8 * count * TOUCH_WIDTH + 8, contract, KEY_BYTES)
    return count + is_new


@kernel
def outline_ledger(
    marks: Ints,
    chosen: Ints,
    wanted: Ints,
    assets: Ints,
    native: int,
    outlines: tuple[Ints, Ints],
    touches: tuple[Ints, int],
    totals: Ints,
) -> None:
    """Fills the `outlines` of envelopes and of transactions, and `totals`. Without a filter, it fills `touches` too.

    `chosen` has the numbers of the ledger's OUTLINE_MARKS, and of its NATIVE_MARKS if the native asset is wanted.

    An envelope is wanted if it calls a wanted contract or has that contract's storage in its footprint. A transaction
    is wanted if such a contract is called, emits an event, or has its storage, or its asset's balances, changed.
    `assets` has the asset table's entry for each mark of an asset, and `native` is the native asset's entry.
    """
    envelopes, transactions = outlines
    keeps_all = has_wanted_row = len(wanted) == 0
    envelope_count = transaction_count = envelope = transaction = touch_count = 0
    envelopes_end, transactions_end = 1, marks[0] + 1
    has_wanted_balance = lacks_diagnostics = awaits_diagnostics = False
    for number in chosen:
        mark, at, involved = kind_of(marks, number), address_at(marks, number), 0
        if mark >= m.FEE_BUMP:
            if mark == m.FEE_BUMP or (m.BODY_V0 <= mark <= m.BODY and kind_of(marks, number - 1) != m.FEE_SOURCE):
                envelope = _start(envelopes, envelope_count, number, at, keeps_all)
                envelope_count += 1
            elif mark == m.BODY_END:
                envelopes[envelope + END], envelopes_end = at, number + 1
            elif mark in (m.CALLEE, m.FOOTPRINT_OWNER) and is_wanted(contract_in(at), wanted):
                envelopes[envelope + WANTED], has_wanted_row = 1, True
                if keeps_all:
                    touch_count = _add_touch(touches, touch_count, -envelope_count, contract_in(at))
        elif mark == m.TRANSACTION:
            transaction = _start(transactions, transaction_count, number, at, keeps_all)
            transaction_count += 1
        elif mark in (m.EMITTER, m.OWNER):
            involved = contract_in(at)
        elif mark in (m.TRUSTLINE_ASSET, m.TRADE_ASSET):
            involved = assets[number] + CONTRACT if assets[number] else 0
            has_wanted_balance |= involved != 0 and is_wanted(involved, wanted)
        elif mark in NATIVE_MARKS:
            involved, has_wanted_balance = native + CONTRACT, True
        elif mark == m.INVOCATION_RESULT:
            # A node with diagnostics on gives some for every host function that succeeds or traps.
            lacks_diagnostics |= awaits_diagnostics
            awaits_diagnostics = get_i32(at) in (_INVOCATION_SUCCESS, _INVOCATION_TRAPPED)
        elif mark == m.DIAGNOSTIC:
            awaits_diagnostics &= get_u32(address_at(marks, number + 1)) != DIAGNOSTIC_EVENT
            involved = callee_in(marks, number)
        elif mark in (m.UPGRADES, m.EVICTIONS):
            transactions_end = min(transactions_end, number)
        if involved and number < transactions_end and is_wanted(involved, wanted):
            transactions[transaction + WANTED], has_wanted_row = 1, True
            if keeps_all and transaction_count:
                touch_count = _add_touch(touches, touch_count, transaction_count - 1, involved)
    envelopes[envelope_count * WIDTH + FIRST_MARK] = envelopes_end
    transactions[transaction_count * WIDTH + FIRST_MARK] = transactions_end
    totals[ENVELOPES], totals[TRANSACTIONS], totals[TOUCHES] = envelope_count, transaction_count, touch_count
    totals[HAS_WANTED_ROW], totals[HAS_WANTED_BALANCE] = has_wanted_row, has_wanted_balance
    totals[LACKS_DIAGNOSTICS] = lacks_diagnostics or awaits_diagnostics
