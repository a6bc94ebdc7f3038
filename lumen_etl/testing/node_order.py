"""Shuffles each operation's storage changes, since every stellar-core node lists them in an order of its own."""

import hashlib
from dataclasses import dataclass
from functools import cache

import numpy as np

from lumen_etl.native.slices import address_of, scratch
from lumen_etl.xdr.program import Program, compile_type
from lumen_etl.xdr.records import walk_ledger
from lumen_etl.xdr.walker import MARK_BITS, STACK_SLOTS

_OPERATION, _OPERATION_END, _CHANGE, _KEY, _KEY_END = range(5)
_MARKS = {
    **{f"{meta}.changes": _OPERATION for meta in ("OperationMeta", "OperationMetaV2")},
    **{f"{meta}.changes$": _OPERATION_END for meta in ("OperationMeta", "OperationMetaV2")},
    "LedgerEntryChanges[]": _CHANGE,
    **{f"{entry}.contract": _KEY for entry in ("ContractDataEntry", "LedgerKey.contractData")},
    **{f"{entry}.durability$": _KEY_END for entry in ("ContractDataEntry", "LedgerKey.contractData")},
}


@dataclass
class _Change:
    """One change in a ledger's XDR: the offset at which it starts, and the bytes of its storage key."""

    start: int
    key: bytes = b""
    """It is empty for what is not contract storage, so those changes keep their order among themselves."""


@cache
def _program() -> Program:
    return compile_type("LedgerCloseMeta", _MARKS)


def in_node_order(meta: bytes, node_seed: int | None) -> bytes:
    """Returns a LedgerCloseMeta as the node with this seed would give it. A seed of None changes nothing.

    Changes of one key keep their order.
    """
    if node_seed is None:
        return meta
    reordered = bytearray(meta)
    changes: list[_Change] = []
    key_start = 0
    for mark, offset in _places(meta):
        if mark == _OPERATION:
            changes = []
        elif mark == _CHANGE:
            changes.append(_Change(offset))
        elif mark == _KEY:
            key_start = offset
        elif mark == _KEY_END and changes and not changes[-1].key:
            changes[-1].key = meta[key_start:offset]
        elif mark == _OPERATION_END and any(change.key for change in changes):
            ends = [*(change.start for change in changes[1:]), offset]
            pieces = [(change.key, meta[change.start : end]) for change, end in zip(changes, ends, strict=True)]
            pieces.sort(key=lambda piece: hashlib.sha256(b"%d %b" % (node_seed, piece[0])).digest())
            reordered[changes[0].start : offset] = b"".join(piece for _, piece in pieces)
    return bytes(reordered)


def _places(meta: bytes) -> list[tuple[int, int]]:
    """Returns each of the walker's marks with its offset. An unreadable ledger has none, so it is served unchanged."""
    program, base = _program(), address_of(np.frombuffer(meta, np.uint8))
    marks = scratch(len(meta) // 2 + 1)
    if walk_ledger(program.code, program.entry, base, base + len(meta), scratch(STACK_SLOTS), marks) < 0:
        return []
    return [(mark % (1 << MARK_BITS), (mark >> MARK_BITS) - base) for mark in marks[1 : marks[0] + 1].tolist()]
