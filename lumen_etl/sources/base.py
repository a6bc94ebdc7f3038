"""What the pipeline asks of a source."""

from collections.abc import Generator, Iterable
from typing import Protocol

from lumen_etl.chain.headers import Header
from lumen_etl.errors import ChainError, ProtocolError
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.xdr.scan import ScannedLedger


class Source(Protocol):
    kind: str
    """Recorded in coverage, since sources differ before protocol 23."""
    has_state: bool
    """It gives whole ledgers, with their storage changes."""
    is_live: bool
    """It can move to another chain under the same passphrase."""

    def read(self, scope: Scope) -> Generator[ScannedLedger]:
        """Every ledger of the scope, in order, or an error at the first that cannot be had."""


def checked(ledgers: Iterable[ScannedLedger], max_protocol: int | None) -> Generator[ScannedLedger]:
    """Passes ledgers on for as long as each follows from the one before, up to `max_protocol`."""
    previous = None
    for ledger in ledgers:
        header = ledger.header
        if previous and previous.hash and header.previous_hash not in (None, previous.hash):
            raise ChainError(
                f"the source's chain is broken: ledger {header.sequence} does not follow from {previous.sequence}"
            )
        check_protocol(header, max_protocol)
        previous = header
        yield ledger


def check_protocol(header: Header, max_protocol: int | None) -> None:
    if max_protocol and (header.protocol or 0) > max_protocol:
        raise ProtocolError(
            f"ledger {header.sequence} is of protocol {header.protocol}, and MAX_PROTOCOL is {max_protocol}. "
            "Raise or unset it; reading then goes on from this ledger"
        )
