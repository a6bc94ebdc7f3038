"""Nets all of a ledger's writes to accounts and trustlines, into one row for each balance that ended changed.

The meta lists changes by transaction, but the network applies them in phases: every fee, then every transaction, then
every refund, then upgrades. So a balance begins at the first value of its earliest phase, and ends at the last value of
its latest phase.
"""

import numpy as np

from lumen_etl.chain.positions import INDEX_BITS, LAST_TRANSACTION, OPERATION_BITS
from lumen_etl.native.jit import Ints, helper, kernel
from lumen_etl.native.memory import get_i64, get_u32, move
from lumen_etl.native.slices import address_of, scratch
from lumen_etl.xdr import marks as m
from lumen_etl.xdr.details import rows
from lumen_etl.xdr.details.assets import CONTRACT, NAME
from lumen_etl.xdr.details.rows import KEY_BYTES, Output, address_at, kind_of
from lumen_etl.xdr.records import is_wanted

BALANCE_MARKS = (
    *(m.FEE_CHANGES, m.APPLY_CHANGES, m.REFUND_CHANGES, m.UPGRADES),
    *(m.OLD_ACCOUNT, m.NEW_ACCOUNT, m.NO_ACCOUNT, m.OLD_TRUSTLINE, m.NEW_TRUSTLINE, m.NO_TRUSTLINE),
)
ABSENT = -1
"""The amount of an account or trustline that does not exist."""

# A net change belongs to no one transaction. Its index starts high, so that its id is never that of a storage change.
_FIRST_POSITION = LAST_TRANSACTION << OPERATION_BITS + INDEX_BITS | 1 << INDEX_BITS - 1
_HOLDER, _ASSET, _BEFORE, _BEFORE_PHASE, _AFTER, _AFTER_PHASE = range(6)
_WIDTH = 6
_FEES, _TRANSACTIONS, _REFUNDS, _UPGRADES = range(4)


def write_balances(out: Output, marks: Ints, chosen: Ints, wanted: Ints, assets: Ints, native: int) -> None:
    """Writes the changed balances of the wanted assets.

    All changed balances are numbered in the order of holder and contract, so that ids depend on neither the node nor
    the filter. `chosen` has the numbers of the ledger's BALANCE_MARKS. `assets` has the asset table's entry for each
    mark of an asset, and `native` is the native asset's entry.
    """
    balances, sort_keys = scratch(len(chosen) * _WIDTH), np.empty(len(chosen), f"S{2 * KEY_BYTES}")
    slots = np.zeros(1 << len(chosen).bit_length(), np.int64)
    count = _net_balances(marks, chosen, assets, native, slots, balances, address_of(sort_keys))
    _write_in_order(out, wanted, balances, np.argsort(sort_keys[:count]))


@helper
def _is_balance_of(balances: Ints, row: int, holder: int, asset: int) -> bool:
    return bool(balances[row + _ASSET] == asset and rows.is_equal(balances[row + _HOLDER], holder, KEY_BYTES))


@kernel
def _net_balances(
    marks: Ints, chosen: Ints, assets: Ints, native: int, slots: Ints, balances: Ints, sort_keys: int
) -> int:
    """Fills `balances` with those that changed, writes the holder and contract of each at `sort_keys`, and counts them.

    `slots` is an empty hash table with more slots than there are balances. It holds a balance's number plus one.
    """
    count, phase, mask = 0, _FEES, len(slots) - 1
    for number in chosen:
        mark, at = kind_of(marks, number), address_at(marks, number)
        if m.FEE_CHANGES <= mark <= m.REFUND_CHANGES:
            phase = mark - m.FEE_CHANGES
        elif mark == m.UPGRADES:
            phase = _UPGRADES
        if not m.OLD_ACCOUNT <= mark <= m.NO_TRUSTLINE:
            continue
        holder, asset = at - KEY_BYTES, native
        if mark > m.TRUSTLINE_ASSET:
            holder, asset = address_at(marks, number - 1) - KEY_BYTES, assets[number - 1]
        if asset == 0:
            continue
        slot = (rows.hash_of(holder, KEY_BYTES) ^ get_u32(asset + CONTRACT)) & mask
        while slots[slot] and not _is_balance_of(balances, (slots[slot] - 1) * _WIDTH, holder, asset):
            slot = slot + 1 & mask
        is_new = slots[slot] == 0
        if is_new:
            count += 1
            slots[slot] = count
        row = (slots[slot] - 1) * _WIDTH
        amount = ABSENT if mark in (m.NO_ACCOUNT, m.NO_TRUSTLINE) else get_i64(at)
        if is_new or phase < balances[row + _BEFORE_PHASE]:
            # A write that no old value precedes is a creation.
            before = amount if mark in (m.OLD_ACCOUNT, m.OLD_TRUSTLINE) else ABSENT
            balances[row + _HOLDER], balances[row + _ASSET] = holder, asset
            balances[row + _BEFORE], balances[row + _BEFORE_PHASE] = before, phase
        if is_new or phase >= balances[row + _AFTER_PHASE]:
            balances[row + _AFTER], balances[row + _AFTER_PHASE] = amount, phase
    changed = 0
    for row in range(0, count * _WIDTH, _WIDTH):
        if balances[row + _BEFORE] != balances[row + _AFTER]:
            sort_keys = move(sort_keys, balances[row + _HOLDER], KEY_BYTES)
            sort_keys = move(sort_keys, balances[row + _ASSET] + CONTRACT, KEY_BYTES)
            for column in range(_WIDTH):
                balances[changed * _WIDTH + column] = balances[row + column]
            changed += 1
    return changed


@kernel
def _write_in_order(out: Output, wanted: Ints, balances: Ints, order: Ints) -> None:
    """Writes a row for each wanted balance, numbered by its place in `order`.

    A row's numbers are the new and the old amount. Its fields are the asset's contract, the holder and the asset's
    name.
    """
    for index in range(len(order)):
        row = order[index] * _WIDTH
        asset = balances[row + _ASSET]
        if is_wanted(asset + CONTRACT, wanted):
            after, before = balances[row + _AFTER], balances[row + _BEFORE]
            rows.start_row(out, rows.BALANCE, _FIRST_POSITION + index, after, before, 0)
            rows.put_field(out, asset + CONTRACT, KEY_BYTES)
            rows.put_address(out, rows.ACCOUNT_ADDRESS, balances[row + _HOLDER])
            rows.put_field(out, asset + NAME + 4, get_u32(asset + NAME))
