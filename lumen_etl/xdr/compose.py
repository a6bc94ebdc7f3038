"""Builds a scanned ledger from separate events and storage changes, such as those that RPC returns.

The rest of the pipeline can then treat them like the records that the scanner finds in a whole ledger.
"""

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lumen_etl.chain.addresses import key_bytes
from lumen_etl.chain.headers import Header
from lumen_etl.xdr import records
from lumen_etl.xdr.scan import ScannedLedger

SUCCESS_FLAGS = (False, True, None)
"""Whether an event's transaction succeeded, indexed by its FLAG. None means that the source did not say."""

_SIZE = struct.Struct(">i")
_FIELDS = [records.IS_EVENT, records.POSITION, records.TYPE, records.FLAG]
_DERIVED = [records.HAS_CONTRACT, records.PARTS, records.PAYLOAD]


class LooseRecord(NamedTuple):
    """One event or storage change that did not come from a scan. `fields` holds the record columns in `_FIELDS`."""

    fields: tuple[bool, int, int, int]
    contract: str
    parts: Sequence[bytes | None]
    tx_hash: bytes


def loose_event(
    position: int,
    contract: str,
    kind: str,
    parts: Sequence[bytes],
    tx_hash: bytes = bytes(32),
    succeeded: bool | None = True,
) -> LooseRecord:
    """Describes one event. `parts` is the XDR of its topics and then its value.

    `succeeded` tells whether its transaction succeeded, and is None if that is not known.
    """
    return LooseRecord(
        (True, position, records.EVENT_TYPES.index(kind), SUCCESS_FLAGS.index(succeeded)), contract, parts, tx_hash
    )


def loose_change(
    position: int, contract: str, kind: str, durability: str, key: bytes, value: bytes | None
) -> LooseRecord:
    """Describes one storage change. `key` and `value` are ScVal XDR, and a removal has no value."""
    fields = False, position, records.CHANGE_TYPES.index(kind), records.DURABILITIES.index(durability)
    return LooseRecord(fields, contract, [key, value], bytes(32))


def compose(header: Header, items: Iterable[LooseRecord]) -> ScannedLedger:
    """Returns a scanned ledger with this header that holds the items, in the order given."""
    payload, rows = bytearray(), []
    for item in items:
        rows.append((*item.fields, bool(item.contract), len(item.parts), len(payload)))
        payload += item.tx_hash + key_bytes(item.contract).ljust(32)
        for part in item.parts:
            payload += _SIZE.pack(-1) if part is None else _SIZE.pack(len(part)) + part
    table = np.zeros((len(rows), records.WIDTH), np.int64)
    if rows:
        table[:, [records.WANTED, records.TX_HASH]] = 1
        table[:, _FIELDS + _DERIVED] = rows
    return ScannedLedger(header, table, np.frombuffer(payload, np.uint8))
