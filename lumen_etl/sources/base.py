"""What the pipeline asks of a source."""

from collections.abc import Generator, Iterable
from typing import Protocol

from lumen_etl.errors import ChainError
from lumen_etl.networks import Network
from lumen_etl.ranges import Span
from lumen_etl.store.scope import Scope
from lumen_etl.xdr.scan import ScannedLedger


class Source(Protocol):
    kind: str
    """Recorded in coverage, since sources differ before protocol 23."""
    network: Network

    def read(self, scope: Scope) -> Generator[ScannedLedger]:
        """Every ledger of the scope, in order, or an error at the first that cannot be had."""

    def extent(self) -> Span | None:
        """The oldest and newest ledger held, if the source can tell."""


def chained(ledgers: Iterable[ScannedLedger]) -> Generator[ScannedLedger]:
    """Passes ledgers on for as long as each follows from the one before."""
    previous = None
    for ledger in ledgers:
        if previous and ledger.header.previous_hash != previous.hash:
            raise ChainError(
                f"the source's chain is broken: ledger {ledger.header.sequence} does not follow from "
                f"ledger {previous.sequence}"
            )
        previous = ledger.header
        yield ledger
