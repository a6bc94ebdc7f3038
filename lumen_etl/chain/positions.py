"""A row's place in its ledger, packed into one sortable int8: transaction (20 bits), operation (12), index (31).

With the ledger it is Stellar RPC's event id, which is `ledger << 32 | transaction << 12 | operation`, a dash
and the index.
"""

import re

INDEX_BITS = 31
OPERATION_BITS = 12
LAST_INDEX = (1 << INDEX_BITS) - 1
LAST_OPERATION = (1 << OPERATION_BITS) - 1
LAST_TRANSACTION = (1 << 20) - 1
LAST_POSITION = (1 << 63) - 1

_ID = re.compile(r"([0-9]{19})-([0-9]{10})")


def is_in_operation(position: int) -> bool:
    """False for fees, refunds, upgrades and evictions."""
    transaction, operation = divmod(position >> INDEX_BITS, 1 << OPERATION_BITS)
    return 0 < transaction < LAST_TRANSACTION and operation != LAST_OPERATION


def format_id(ledger: int, position: int) -> str:
    return "%019d-%010d" % (ledger << 32 | position >> INDEX_BITS, position & LAST_INDEX)  # noqa: UP031 (twice as quick)


def parse_id(text: str) -> tuple[int, int] | None:
    """The ledger and position of an id, or None if no row can have it."""
    match = _ID.fullmatch(text)
    if not match or int(match[1]) > LAST_POSITION or int(match[2]) > LAST_INDEX:
        return None
    return int(match[1]) >> 32, (int(match[1]) & 0xFFFFFFFF) << INDEX_BITS | int(match[2])
