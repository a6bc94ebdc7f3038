"""Picks the events and storage changes out of a walked ledger, and numbers them.

The walker leaves a list of *marks*, each a kind and an address. From those, this module makes a *record* for each
event or change: a row of integers, and a payload of bytes.

Events get the numbers that Stellar RPC gives them. Each node lists an operation's changes in an order of its own, so
those are numbered by contract, durability and key.
"""

from lumen_etl.chain.positions import INDEX_BITS, LAST_OPERATION, LAST_TRANSACTION, OPERATION_BITS
from lumen_etl.native.jit import Ints, helper, kernel
from lumen_etl.native.memory import get_i32, get_i64, get_u32, move, put32
from lumen_etl.xdr import marks as m
from lumen_etl.xdr.tags import LEDGER_KEY_NONCE
from lumen_etl.xdr.walker import MARK_BITS, UNKNOWN_TAG, walk

# A record is WIDTH integers. Its payload is the transaction hash, the contract hash, then its parts, each after a
# 32-bit size: an event's topics and value, or a change's key and value.
IS_EVENT, POSITION, TYPE, FLAG, WANTED, HAS_CONTRACT, TX_HASH, PARTS, PAYLOAD, GROUP = range(10)
WIDTH = 10
PARTS_OFFSET = 64
# TYPE is an index into the first or second of these. A change's FLAG is an index into the third, and an event's FLAG
# tells whether its transaction succeeded.
EVENT_TYPES = ("system", "contract", "diagnostic")
CHANGE_TYPES = ("created", "updated", "removed", "restored", "evicted")
DURABILITIES = ("temporary", "persistent")

_BEFORE_ALL_TRANSACTIONS, _AFTER_TRANSACTION, _AFTER_ALL_TRANSACTIONS = range(3)
_CONTRACT_ADDRESS = 1
_MARK_MASK = (1 << MARK_BITS) - 1
_LEDGER_LEVEL = LAST_TRANSACTION << OPERATION_BITS


@kernel
def walk_ledger(program: Ints, entry: int, at: int, end: int, stack: Ints, marks: Ints) -> int:
    """Runs the walker from Python over the bytes from `at` to `end`.

    Returns the address after the value, or a fault.
    """
    return walk(program, entry, at, end, stack, marks)


@helper
def is_wanted(contract: int, wanted: Ints) -> bool:
    """Tells whether the contract hash at this address is in `wanted`, by binary search.

    `wanted` holds each hash as four 64-bit words, sorted by the first. If it is empty, every contract is wanted.
    """
    low, high = 0, len(wanted) // 4
    while contract and low < high:
        middle = (low + high) // 2
        if wanted[4 * middle] < get_i64(contract):
            low = middle + 1
        else:
            high = middle
    while contract and 4 * low < len(wanted) and wanted[4 * low] == get_i64(contract):
        difference = 0
        for word in range(1, 4):
            difference |= wanted[4 * low + word] ^ get_i64(contract + 8 * word)
        if difference == 0:
            return True
        low += 1
    return len(wanted) == 0


@helper
def _compare_fields(marks: Ints, one: int, other: int) -> int:
    """Orders the XDR values that start at two marks, by their bytes. No XDR value is the beginning of another."""
    at, other_at = marks[one] >> MARK_BITS, marks[other] >> MARK_BITS
    for offset in range(0, (marks[one + 1] >> MARK_BITS) - at, 4):
        difference = get_u32(at + offset) - get_u32(other_at + offset)
        if difference != 0:
            return difference
    return 0


@helper
def _precedes(marks: Ints, records: Ints, one: int, other: int) -> bool:
    """Tells whether one storage change sorts before another, by contract, then durability, then key.

    Changes of one entry keep their order, since a restoration comes before the update that needed it.
    """
    owner, other_owner = records[one + PAYLOAD], records[other + PAYLOAD]
    difference = _compare_fields(marks, owner, other_owner)
    if difference == 0:
        difference = records[one + FLAG] - records[other + FLAG]
    if difference == 0:
        difference = _compare_fields(marks, owner + 1, other_owner + 1)
    return bool(difference < 0 if difference else owner < other_owner)


@helper
def _swap(records: Ints, one: int, other: int) -> None:
    """Exchanges two records, except for their POSITION, which stays with the row."""
    for column in range(WIDTH):
        if column != POSITION:
            records[one + column], records[other + column] = records[other + column], records[one + column]


@helper
def _sift_down(marks: Ints, records: Ints, start: int, parent: int, size: int) -> None:
    """Moves one record down the max-heap of `size` records at `start` until it is in order. This is heapsort's step."""
    while 2 * parent + 1 < size:
        child = 2 * parent + 1
        if child + 1 < size and _precedes(marks, records, start + child * WIDTH, start + (child + 1) * WIDTH):
            child += 1
        if not _precedes(marks, records, start + parent * WIDTH, start + child * WIDTH):
            return
        _swap(records, start + parent * WIDTH, start + child * WIDTH)
        parent = child


@helper
def _sort_changes(marks: Ints, records: Ints, count: int) -> None:
    """Sorts the changes of each operation, those around a transaction's operations, and the ledger's own.

    It is a heapsort, because a kernel cannot allocate memory.
    """
    start = 0
    while start < count * WIDTH:
        end, slot = start + WIDTH, records[start + POSITION] >> INDEX_BITS
        if not records[start + IS_EVENT]:
            while end < count * WIDTH and not records[end + IS_EVENT] and records[end + POSITION] >> INDEX_BITS == slot:
                end += WIDTH
            size = (end - start) // WIDTH
            for parent in range(size // 2 - 1, -1, -1):
                _sift_down(marks, records, start, parent, size)
            for last in range(size - 1, 0, -1):
                _swap(records, start, start + last * WIDTH)
                _sift_down(marks, records, start, 0, last)
        start = end


@kernel
def number_records(marks: Ints, wanted: Ints, header: Ints, records: Ints, wanted_groups: Ints, codes: Ints) -> int:
    """Fills a record for every event and change, before any filter, and returns their count or a negative fault.

    Until `copy_payloads` runs, PAYLOAD is the record's first mark, and TX_HASH and HAS_CONTRACT are addresses. GROUP
    numbers the ledger's operations from 1, and is 0 outside one. `wanted_groups` flags the operations that involve a
    wanted contract. `header` gets the address of each header field. `codes` gets a count, then the address of each
    WASM module.
    """
    count = transaction = tx_hash = succeeded = operation = groups = first_group = group = 0
    slot = change_type = event_index = change_index = charges = refunds = late_refunds = 0
    wanted_groups[0] = codes[0] = 0
    for number in range(1, marks[0] + 1):
        mark, at, record = marks[number] & _MARK_MASK, marks[number] >> MARK_BITS, count * WIDTH
        if mark >= m.FIRST_DETAIL:
            continue
        if mark >= m.CREATED:
            change_type = mark
        elif mark == m.PART:
            records[record + PARTS] += 1
        elif mark in (m.EMITTER, m.OWNER):
            is_event = mark == m.EMITTER
            contract = at + 4 if get_i32(at) == _CONTRACT_ADDRESS else 0  # A present optional has the same tag.
            records[record + IS_EVENT] = is_event
            records[record + POSITION] = slot << INDEX_BITS | (event_index if is_event else change_index)
            records[record + TYPE] = change_type - m.CREATED
            records[record + FLAG] = succeeded
            records[record + WANTED] = is_wanted(contract, wanted)
            records[record + HAS_CONTRACT] = contract
            records[record + TX_HASH] = tx_hash
            records[record + PARTS] = 0
            records[record + PAYLOAD] = number
            records[record + GROUP] = group
        elif mark in (m.EVENT_TYPE, m.DURABILITY):
            if not 0 <= get_i32(at) <= (2 if mark == m.EVENT_TYPE else 1):
                return UNKNOWN_TAG
            records[record + (TYPE if mark == m.EVENT_TYPE else FLAG)] = get_i32(at)
        elif mark == m.END:
            # A nonce is the host's replay guard under the signer's address, not storage that a contract wrote.
            if records[record + IS_EVENT]:
                event_index += 1
            elif get_i32(marks[records[record + PAYLOAD] + 1] >> MARK_BITS) == LEDGER_KEY_NONCE:
                continue
            else:
                change_index += 1
            if group and records[record + WANTED]:
                wanted_groups[group] = 1
            count += 1
        elif mark == m.CODE:
            codes[0] += 1
            codes[codes[0]] = at
        elif mark <= m.HEADER_END:
            header[mark] = at
        elif mark == m.TRANSACTION:
            transaction += 1
            tx_hash, slot, operation, first_group = at, transaction << OPERATION_BITS, 0, groups + 1
            group = change_index = late_refunds = 0
        elif mark == m.RESULT:
            succeeded = 1 if 0 <= get_i32(at) <= 1 else 0  # txSUCCESS or txFEE_BUMP_INNER_SUCCESS
        elif mark == m.OPERATION:
            groups += 1
            wanted_groups[groups] = 0
            slot, group, event_index = transaction << OPERATION_BITS | operation, groups, 0
            operation += 1
        elif mark == m.AFTER_OPERATIONS:
            slot, group = transaction << OPERATION_BITS | LAST_OPERATION, 0
        elif mark == m.CALL_EVENTS:
            slot, group, event_index = transaction << OPERATION_BITS, first_group if operation else 0, 0
        elif mark == m.STAGE:
            if get_i32(at) == _BEFORE_ALL_TRANSACTIONS:
                slot, event_index = 0, charges
                charges += 1
            elif get_i32(at) == _AFTER_TRANSACTION:
                slot, event_index = transaction << OPERATION_BITS | LAST_OPERATION, late_refunds
                late_refunds += 1
            elif get_i32(at) == _AFTER_ALL_TRANSACTIONS:
                slot, event_index = _LEDGER_LEVEL, refunds
                refunds += 1
            else:
                return UNKNOWN_TAG
        else:
            if tx_hash:
                change_index = 0
            slot, tx_hash, group, change_type = _LEDGER_LEVEL, 0, 0, m.EVICTED
    _sort_changes(marks, records, count)
    return count


@kernel
def copy_payloads(marks: Ints, records: Ints, count: int, wanted_groups: Ints, target: int) -> tuple[int, int]:
    """Keeps the wanted records and the other records of their operations, and copies their payloads to `target`.

    The kept records move to the front of `records`. Returns their count and the size of their payloads.
    """
    kept, at = 0, target
    for record in range(0, count * WIDTH, WIDTH):
        if not records[record + WANTED] and not wanted_groups[records[record + GROUP]]:
            continue
        number, records[record + PAYLOAD] = records[record + PAYLOAD], at - target
        for column in (TX_HASH, HAS_CONTRACT):
            if records[record + column]:
                move(at, records[record + column], 32)
            at += 32
        while marks[number] & _MARK_MASK != m.END:
            if marks[number] & _MARK_MASK == m.PART:
                start = marks[number] >> MARK_BITS
                size = (marks[number + 1] >> MARK_BITS) - start
                at = move(put32(at, size), start, size)
            number += 1
        if not records[record + IS_EVENT] and records[record + PARTS] == 1:
            at = put32(at, -1)
            records[record + PARTS] = 2
        for column in range(WIDTH):
            records[kept * WIDTH + column] = records[record + column]
        kept += 1
    return kept, at - target
