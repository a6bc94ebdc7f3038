"""Reads a history archive's file of ledger headers."""

from functools import cache

import numpy as np

from lumen_etl.chain.headers import Header
from lumen_etl.errors import XdrError
from lumen_etl.native.slices import address_of, scratch
from lumen_etl.xdr import marks, walker
from lumen_etl.xdr.buckets.marks import RECORD_END
from lumen_etl.xdr.buckets.records import walk_records
from lumen_etl.xdr.program import Program, compile_type
from lumen_etl.xdr.scan import fault_error, read_header

_BUCKET_LIST_HASH = marks.HEADER_END + 1
_HASH_BYTES = 32


@cache
def _program() -> Program:
    header_marks = {place: mark for place, mark in marks.MARKS.items() if mark <= marks.HEADER_END}
    return compile_type("LedgerHeaderHistoryEntry", header_marks | {"LedgerHeader.bucketListHash": _BUCKET_LIST_HASH})


def find_header(data: bytes, ledger: int) -> tuple[Header, bytes]:
    """Returns one ledger's header and its `bucketListHash`, from an unpacked file of headers.

    Raises XdrError if the file lacks that ledger, or if a header does not match its own hash.
    """
    program, base = _program(), address_of(np.frombuffer(data, np.uint8))
    work, found = (scratch(walker.STACK_SLOTS), scratch(_BUCKET_LIST_HASH + 2)), scratch(len(data) + 1)
    end = walk_records(program.code, program.entry, base, base + len(data), work, found)
    if end != base + len(data):
        raise fault_error(end if end < 0 else walker.CUT_SHORT)
    offsets = [0] * (_BUCKET_LIST_HASH + 1)
    for noted in found[1 : found[0] + 1].tolist():
        address, mark = divmod(noted, 1 << walker.MARK_BITS)
        if mark != RECORD_END:
            offsets[mark] = address - base
        elif (header := read_header(memoryview(data), offsets)).sequence == ledger:
            return header, data[offsets[_BUCKET_LIST_HASH] :][:_HASH_BYTES]
    raise XdrError(f"it has no header of ledger {ledger}")
