"""A *position* is a row's place in its ledger, packed into one sortable 64-bit integer.

It holds the transaction (20 bits), the operation (12 bits) and the row's index (31 bits). With the ledger, it gives
Stellar RPC's event id: `ledger << 32 | transaction << 12 | operation`, then a dash and the index.
"""

import re

INDEX_BITS = 31
OPERATION_BITS = 12
LAST_INDEX = (1 << INDEX_BITS) - 1
LAST_OPERATION = (1 << OPERATION_BITS) - 1
LAST_TRANSACTION = (1 << 20) - 1
LAST_POSITION = (1 << 63) - 1

_ID = re.compile(r"([0-9]{19})-([0-9]{10})")
_COMMON_INDEXES = 1024
_SUFFIXES = [f"-{index:010d}" for index in range(_COMMON_INDEXES)]


def is_in_operation(position: int) -> bool:
    """Tells whether a position lies inside an operation. Fees, refunds, upgrades and evictions do not."""
    transaction, operation = divmod(position >> INDEX_BITS, 1 << OPERATION_BITS)
    return 0 < transaction < LAST_TRANSACTION and operation != LAST_OPERATION


def format_id(ledger: int, position: int) -> str:
    index = position & LAST_INDEX
    suffix = _SUFFIXES[index] if index < _COMMON_INDEXES else f"-{index:010d}"  # Formatting is slow.
    return str(ledger << 32 | position >> INDEX_BITS).zfill(19) + suffix


def parse_id(text: str) -> tuple[int, int] | None:
    """Returns the ledger and position in an id, or None if no row can have that id."""
    match = _ID.fullmatch(text)
    if not match or int(match[1]) > LAST_POSITION or int(match[2]) > LAST_INDEX:
        return None
    return int(match[1]) >> 32, (int(match[1]) & 0xFFFFFFFF) << INDEX_BITS | int(match[2])
