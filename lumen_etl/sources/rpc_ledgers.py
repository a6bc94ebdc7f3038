"""Reads whole ledgers with RPC's `getLedgers`."""

import binascii
import struct
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue

import msgspec
import pybase64

from lumen_etl.chain.headers import Header
from lumen_etl.chain.networks import Network
from lumen_etl.chain.ranges import Span
from lumen_etl.errors import ProtocolError, SourceError, XdrError
from lumen_etl.runtime.concurrency import ordered_flat_map
from lumen_etl.sources.paging import PageSize
from lumen_etl.sources.rpc import RpcClient, TooSlowError
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.xdr.details.scanner import EVERY_DETAIL
from lumen_etl.xdr.scan import ScannedLedger, Scanner, UnknownTagError

_MAX_PAGE_LEDGERS = 200
_MAX_KEPT_LEDGERS = 20
_PAGE_BYTES = 16 << 20
_REQUESTS = 3  # This many at once hide the latency, and do not overload a public server.
_HEADER_START = struct.Struct(">32si")  # In every protocol, a header entry begins with its hash and protocol.


class _Ledger(msgspec.Struct, rename="camel"):
    sequence: int
    hash: str
    ledger_close_time: int
    metadata_xdr: msgspec.Raw
    """The JSON of the base64 text, left where it lies in the reply because it can be tens of megabytes long."""
    header_xdr: bytes = b""


class _Page(msgspec.Struct):
    ledgers: list[_Ledger]


class RpcLedgers:
    """A source that reads whole ledgers from an RPC server."""

    kind = "rpc-ledgers"
    has_state = True
    is_live = True

    def __init__(self, client: RpcClient, network: Network | None = None) -> None:
        """Without a `network`, the ledgers' details are not read."""
        self._client, self._network = client, network
        self._page = PageSize(5, _MAX_PAGE_LEDGERS)
        self._kept: dict[int, _Ledger] = {}
        """The ledgers that the last read kept for the next one, by sequence."""
        self._scanners: tuple[tuple[frozenset[str], frozenset[str]], SimpleQueue[Scanner]] | None = None
        """The last read's contracts and details, and its idle scanners. A new one is slow on its first ledger."""

    def header(self, sequence: int) -> Header:
        """Returns a ledger's header from the reply's own fields, without scanning, so it works in any protocol."""
        ledger = self._fetch(Span(sequence, sequence))[0]
        ledger_hash, protocol = bytes.fromhex(ledger.hash), None
        if len(ledger.header_xdr) >= _HEADER_START.size and ledger.header_xdr.startswith(ledger_hash):
            _, protocol = _HEADER_START.unpack_from(ledger.header_xdr)
        return Header(sequence, ledger.ledger_close_time, ledger_hash, protocol=protocol)

    def read(
        self, scope: Scope, details: frozenset[str] = EVERY_DETAIL, *, keep: bool = False
    ) -> Generator[ScannedLedger]:
        """Yields the scope's ledgers in order, while threads fetch and scan the pages ahead.

        With `keep`, a few ledgers stay in memory, so that reading them again next costs no request.
        """
        is_keeping = keep and scope.span.size <= _MAX_KEPT_LEDGERS
        kept_before, kept = {} if keep else self._kept, dict[int, _Ledger]()
        self._kept = kept

        if not self._scanners or self._scanners[0] != (scope.contracts, details):
            self._scanners = (scope.contracts, details), SimpleQueue()
        idle = self._scanners[1]

        def read_span(span: Span) -> Iterator[ScannedLedger]:
            try:
                scanner = idle.get_nowait()
            except Empty:
                scanner = Scanner(scope.contracts, self._network, details)
            first = span.first
            while first <= span.last:  # A page can be short: a node may be behind, or the size may have shrunk.
                for ledger in [kept_before[first]] if first in kept_before else self._fetch(Span(first, span.last)):
                    yield _scan(scanner, ledger)
                    if is_keeping:
                        kept[first] = ledger
                    first += 1
            idle.put(scanner)

        return ordered_flat_map(read_span, self._spans(scope.span), threads=_REQUESTS, ahead=_REQUESTS + 1)

    def _spans(self, whole: Span) -> Iterator[Span]:
        """Cuts a span into pages, each of the page size at the time when it is asked for."""
        first = whole.first
        while first <= whole.last:
            span = Span(first, min(first + self._page.value - 1, whole.last))
            yield span
            first = span.last + 1

    def _fetch(self, span: Span) -> list[_Ledger]:
        """Returns one page from the start of the span. It asks for fewer ledgers if the server is slow."""
        while True:
            limit, started = min(self._page.value, span.size), time.monotonic()
            params = {"startLedger": span.first, "pagination": {"limit": limit}}
            try:
                ledgers = self._client.call(
                    "getLedgers", params, _Page, ledger=span.first, can_shrink=limit > 1
                ).ledgers[:limit]
            except TooSlowError:
                if limit == 1:
                    raise
                self._page.refused(limit)
                continue
            if not ledgers or [ledger.sequence for ledger in ledgers] != list(
                range(span.first, span.first + len(ledgers))
            ):
                raise SourceError(f"getLedgers did not answer with the ledgers from {span.first} on")
            size = sum(len(ledger.metadata_xdr) for ledger in ledgers) + 1
            self._page.served(len(ledgers), time.monotonic() - started, room=_PAGE_BYTES * len(ledgers) // size + 1)
            return ledgers


def _decode(text: msgspec.Raw) -> bytes:
    """Returns the bytes in a JSON string of base64. The string is parsed only if it has escapes, or is damaged."""
    quoted = memoryview(text)
    if quoted[0] == ord('"'):
        with suppress(binascii.Error):
            return pybase64.b64decode(quoted[1:-1], validate=True)
    return pybase64.b64decode(msgspec.json.decode(text, type=str), validate=True)


def _scan(scanner: Scanner, ledger: _Ledger) -> ScannedLedger:
    """Scans one ledger of a reply, and checks that it is the one that the reply says."""
    try:
        scanned = scanner.scan_one(_decode(ledger.metadata_xdr))
    except UnknownTagError as error:
        raise ProtocolError(f"cannot read ledger {ledger.sequence}: {error}") from None
    except (XdrError, binascii.Error, ValueError) as error:
        raise SourceError(f"getLedgers gave a damaged ledger {ledger.sequence}: {error}") from None
    if scanned.header.sequence != ledger.sequence:
        raise SourceError(f"getLedgers gave ledger {scanned.header.sequence} in the place of {ledger.sequence}")
    return scanned
