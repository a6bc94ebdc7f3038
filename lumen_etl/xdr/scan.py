"""Scans LedgerCloseMeta XDR into a header and compact records."""

import hashlib
import io
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import pairwise

import numpy as np

from lumen_etl.chain.addresses import key_bytes
from lumen_etl.chain.headers import Header
from lumen_etl.chain.networks import Network
from lumen_etl.errors import XdrError
from lumen_etl.native.jit import Buffer, Ints
from lumen_etl.native.slices import address_of, scratch
from lumen_etl.xdr import marks, records, walker
from lumen_etl.xdr.details.scanner import EVERY_DETAIL, Details, DetailScanner
from lumen_etl.xdr.program import Program, compile_type
from lumen_etl.xdr.versions import KNOWN_TAGS

MAX_LEDGER_BYTES = 256 << 20
_USUAL_BYTES = 4 << 20
_LAST_CLOSE_TIME = 253_402_300_799  # The end of the year 9999.

_FAULTS = {
    walker.CUT_SHORT: "the data is cut short",
    walker.UNKNOWN_TAG: "unknown XDR tag: the data is corrupt, or of a new protocol; upgrade lumen-etl and stellar-sdk",
    walker.TOO_LONG: "a length exceeds its limit",
    walker.TOO_DEEP: "a value is nested too deeply",
}


class UnknownTagError(XdrError):
    """The XDR has a union tag that the scanner does not know, because of a protocol upgrade or corruption."""


def fault_error(fault: int, place: str = "") -> XdrError:
    """Returns the exception for one of the walker's faults. `place` is appended to its message."""
    return (UnknownTagError if fault == walker.UNKNOWN_TAG else XdrError)(_FAULTS[fault] + place)


@dataclass(frozen=True, slots=True)
class ScannedLedger:
    """What the scanner keeps of one ledger. `records` has a row for each event and storage change.

    The module `records` describes those rows, and the layout of their bytes in `payload`.
    """

    header: Header
    records: Ints
    payload: Buffer
    wasms: tuple[bytes, ...] = ()
    """The WASM modules that the ledger uploaded or restored."""
    details: Details | None = None
    """Its transactions, calls, trades, account balances and lifetimes. None if they were not read."""


@cache
def ledger_program() -> Program:
    """Returns the walker's program for one LedgerCloseMeta."""
    return compile_type("LedgerCloseMeta", marks.MARKS, marks.INSIDE, KNOWN_TAGS)


@cache
def _values_program() -> Program:
    return compile_type("SCVec", {})


def check_values(values: Sequence[bytes]) -> None:
    """Raises unless these ScVals could have come from a ledger that the scanner accepts."""
    vec = np.frombuffer(len(values).to_bytes(4) + b"".join(values), np.uint8)
    program, base, stack = _values_program(), address_of(vec), scratch(walker.STACK_SLOTS)
    if (end := records.walk_ledger(program.code, program.entry, base, base + len(vec), stack, scratch(1))) < 0:
        raise fault_error(end)


def split_ledgers(metas: bytes) -> list[bytes]:
    """Cuts consecutive LedgerCloseMeta values apart."""
    program, base = ledger_program(), address_of(np.frombuffer(metas, np.uint8))
    stack, found, ends = scratch(walker.STACK_SLOTS), scratch(len(metas) // 2), [0]
    while ends[-1] < len(metas):
        if (
            end := records.walk_ledger(program.code, program.entry, base + ends[-1], base + len(metas), stack, found)
        ) < 0:
            raise fault_error(end)
        ends.append(end - base)
    return [metas[start:end] for start, end in pairwise(ends)]


def wanted_words(contracts: Collection[str]) -> Ints:
    """Returns these contracts' hashes in the form that `records.is_wanted` searches. Do not change it."""
    return _wanted_words(contracts if isinstance(contracts, frozenset) else frozenset(contracts))


@lru_cache(maxsize=8)  # A follower asks for the same contracts, which may be thousands, at every ledger.
def _wanted_words(contracts: frozenset[str]) -> Ints:
    words = (np.frombuffer(key_bytes(contract), ">i8").tolist() for contract in contracts)
    return np.array(sorted(words), np.int64).reshape(-1)


class Scanner:
    """Scans ledgers for the records of some contracts, or of all if `contracts` is empty.

    It also keeps what other contracts did in the same operations. It reuses its buffers, so each thread needs its own.
    """

    def __init__(
        self, contracts: Collection[str] = (), network: Network | None = None, details: frozenset[str] = EVERY_DETAIL
    ) -> None:
        """With a `network`, which transaction hashes and assets' addresses depend on, it reads these `details` too."""
        self._wanted = wanted_words(contracts)
        self._stack = scratch(walker.STACK_SLOTS)
        self._header = scratch(marks.HEADER_END + 1)
        self._details = DetailScanner(network, self._wanted, details) if network and details else None
        self._allocate(_USUAL_BYTES)

    def _allocate(self, size: int) -> None:
        """Makes the buffers for ledgers of up to `size` bytes."""
        # The sizes allow for two marks a word, and a record for each 24-byte event. Untouched pages cost nothing.
        self._input: Buffer = np.empty(size, np.uint8)
        self._payload: Buffer = np.empty(4 * size, np.uint8)
        self._marks = scratch(size // 2)
        self._groups = scratch(size // 4)
        self._codes = scratch(size // 32)
        self._records = scratch(size // 20 * records.WIDTH)

    def scan(self, read_into: Callable[[memoryview], int], count: int) -> Iterator[ScannedLedger]:
        """Yields the `count` consecutive ledgers of a stream, which `read_into` reads like a file's `readinto`.

        Only one ledger needs to fit in memory. When the walk runs out of input, more is read and the ledger is walked
        again.
        """
        program = ledger_program()
        start = filled = 0
        while count:
            base = address_of(self._input)
            end = records.walk_ledger(
                program.code, program.entry, base + start, base + filled, self._stack, self._marks
            )
            if end > 0:
                yield self._collect()
                start, count = end - base, count - 1
                continue
            if end != walker.CUT_SHORT:
                raise fault_error(end, f" (byte {self._stack[0] - base - start} of a ledger)")
            unread = self._input[start:filled]
            if len(unread) == len(self._input):
                if len(unread) >= MAX_LEDGER_BYTES:
                    raise XdrError(f"a ledger is larger than the limit of {MAX_LEDGER_BYTES >> 20} MiB")
                self._allocate(4 * len(unread))
            self._input[: len(unread)] = unread
            start, filled = 0, len(unread)
            while filled < len(self._input) and (size := read_into(self._input[filled:].data)):
                filled += size
            if filled == len(unread):
                raise fault_error(end)
        if start < filled or read_into(self._input.data):
            raise XdrError("there are extra bytes after the last ledger")

    def scan_one(self, xdr: bytes) -> ScannedLedger:
        if len(self._input) < len(xdr) <= MAX_LEDGER_BYTES:  # This spares `scan` the walks that would run out of input.
            self._allocate(min(2 * len(xdr), MAX_LEDGER_BYTES))
        (ledger,) = self.scan(io.BytesIO(xdr).readinto, 1)
        return ledger

    def _collect(self) -> ScannedLedger:
        """Turns the marks of the ledger that was just walked into a ScannedLedger that owns its memory."""
        count = records.number_records(
            self._marks, self._wanted, self._header, self._records, self._groups, self._codes
        )
        if count < 0:
            raise fault_error(count)
        kept, size = records.copy_payloads(self._marks, self._records, count, self._groups, address_of(self._payload))
        header = read_header(self._input.data, (self._header - address_of(self._input)).tolist())
        return ScannedLedger(
            header,
            self._records[: kept * records.WIDTH].reshape(-1, records.WIDTH).copy(),
            self._payload[:size].copy(),
            tuple(map(self._read_opaque, self._codes[1 : 1 + self._codes[0]].tolist())),
            self._details.scan(self._input, self._marks, header) if self._details else None,
        )

    def _read_opaque(self, address: int) -> bytes:
        """Returns the length-prefixed bytes at an address inside the input buffer."""
        data = self._input.data[address - address_of(self._input) :]
        return bytes(data[4 : 4 + int.from_bytes(data[:4])])


def read_header(data: memoryview, offsets: Sequence[int]) -> Header:
    """Returns a walked header, after checking it against its hash. `offsets` has the place of each mark in `data`."""

    def field(mark: int, size: int) -> bytes:
        return bytes(data[offsets[mark] : offsets[mark] + size])

    close_time = int.from_bytes(field(marks.CLOSE_TIME, 8))
    header = Header(
        sequence=int.from_bytes(field(marks.SEQUENCE, 4)),
        hash=field(marks.HASH, 32),
        previous_hash=field(marks.PARENT, 32),
        close_time=close_time,
        protocol=int.from_bytes(field(marks.PROTOCOL, 4), signed=True),
    )
    if hashlib.sha256(data[offsets[marks.PROTOCOL] : offsets[marks.HEADER_END]]).digest() != header.hash:
        raise XdrError(f"the header of ledger {header.sequence} does not match its hash")
    if close_time > _LAST_CLOSE_TIME:
        raise XdrError(f"ledger {header.sequence} has an impossible close time")
    return header
