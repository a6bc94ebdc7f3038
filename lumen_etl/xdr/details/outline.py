"""Outlines a walked ledger: where each envelope and each applied transaction lies, and which ones are wanted.

A ledger lists its envelopes (what was submitted) in one order, and their results and meta in another. Both outlines
are tables of WIDTH integers a row, with the columns named here.
"""

from lumen_etl.native.jit import Ints, helper, kernel
from lumen_etl.native.memory import get_i32, get_u32
from lumen_etl.xdr import marks as m
from lumen_etl.xdr.details.assets import CONTRACT
from lumen_etl.xdr.details.calls import DIAGNOSTIC_EVENT, callee_in
from lumen_etl.xdr.details.rows import address_at, contract_in, kind_of
from lumen_etl.xdr.records import is_wanted

WIDTH = 4
# A row's marks run from its FIRST_MARK to the next row's, so each table ends with a row that has only that column.
# An envelope's hash is taken over the bytes from START to END. A transaction's hash is at START.
FIRST_MARK, WANTED, START, END = range(4)
# These are the slots of the array `totals`.
ENVELOPES, TRANSACTIONS, HAS_WANTED_ROW, HAS_WANTED_BALANCE, LACKS_DIAGNOSTICS = range(5)
TOTALS = 5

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


@kernel
def outline_ledger(
    marks: Ints, chosen: Ints, wanted: Ints, assets: Ints, envelopes: Ints, transactions: Ints, totals: Ints
) -> None:
    """Fills `envelopes`, `transactions` and `totals`.

    `chosen` has the numbers of the ledger's OUTLINE_MARKS, and of its NATIVE_MARKS if the native asset is wanted.

    An envelope is wanted if it calls a wanted contract or has that contract's storage in its footprint. A transaction
    is wanted if such a contract is called, emits an event, or has its storage, or its asset's balances, changed.
    `assets` has the asset table's entry for each mark of an asset.
    """
    keeps_all = has_wanted_row = len(wanted) == 0
    envelope_count = transaction_count = envelope = transaction = 0
    envelopes_end, transactions_end = 1, marks[0] + 1
    has_wanted_balance = lacks_diagnostics = awaits_diagnostics = False
    for number in chosen:
        mark, at, is_involved = kind_of(marks, number), address_at(marks, number), False
        if mark >= m.FEE_BUMP:
            if mark == m.FEE_BUMP or (m.BODY_V0 <= mark <= m.BODY and kind_of(marks, number - 1) != m.FEE_SOURCE):
                envelope = _start(envelopes, envelope_count, number, at, keeps_all)
                envelope_count += 1
            elif mark == m.BODY_END:
                envelopes[envelope + END], envelopes_end = at, number + 1
            elif mark in (m.CALLEE, m.FOOTPRINT_OWNER) and is_wanted(contract_in(at), wanted):
                envelopes[envelope + WANTED], has_wanted_row = 1, True
        elif mark == m.TRANSACTION:
            transaction = _start(transactions, transaction_count, number, at, keeps_all)
            transaction_count += 1
        elif mark in (m.EMITTER, m.OWNER):
            is_involved = is_wanted(contract_in(at), wanted)
        elif mark in (m.TRUSTLINE_ASSET, m.TRADE_ASSET):
            is_involved = assets[number] != 0 and is_wanted(assets[number] + CONTRACT, wanted)
            has_wanted_balance |= is_involved
        elif mark in NATIVE_MARKS:
            is_involved = has_wanted_balance = True
        elif mark == m.INVOCATION_RESULT:
            # A node with diagnostics on gives some for every host function that succeeds or traps.
            lacks_diagnostics |= awaits_diagnostics
            awaits_diagnostics = get_i32(at) in (_INVOCATION_SUCCESS, _INVOCATION_TRAPPED)
        elif mark == m.DIAGNOSTIC:
            awaits_diagnostics &= get_u32(address_at(marks, number + 1)) != DIAGNOSTIC_EVENT
            is_involved = not keeps_all and is_wanted(callee_in(marks, number), wanted)
        elif mark in (m.UPGRADES, m.EVICTIONS):
            transactions_end = min(transactions_end, number)
        if is_involved and number < transactions_end:
            transactions[transaction + WANTED], has_wanted_row = 1, True
    envelopes[envelope_count * WIDTH + FIRST_MARK] = envelopes_end
    transactions[transaction_count * WIDTH + FIRST_MARK] = transactions_end
    totals[ENVELOPES], totals[TRANSACTIONS] = envelope_count, transaction_count
    totals[HAS_WANTED_ROW], totals[HAS_WANTED_BALANCE] = has_wanted_row, has_wanted_balance
    totals[LACKS_DIAGNOSTICS] = lacks_diagnostics or awaits_diagnostics
