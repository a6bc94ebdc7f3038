"""The interface that every source of ledgers implements. `choice.Sources` decides which source serves a range."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import polars as pl

from lumen_etl.chain.headers import Header
from lumen_etl.errors import ChainError, ProtocolError
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.xdr.details.scanner import EVERY_DETAIL
from lumen_etl.xdr.scan import ScannedLedger


@dataclass(frozen=True)
class DecodedLedgers:
    """Consecutive ledgers whose records are frames already, as an extract gives them. They make one batch."""

    headers: Sequence[Header]
    frames: Mapping[str, pl.DataFrame]
    """The rows of each raw table in chain order, by name. Events and storage changes have the column `wanted`."""
    wasms: Sequence[bytes]
    """The WASM modules that the ledgers uploaded or restored."""


SourceItem = ScannedLedger | DecodedLedgers
_Item = TypeVar("_Item", bound=SourceItem)


class Source(Protocol):
    """Anything that can read a range of ledgers."""

    kind: str
    """The source's name. Coverage records it, since sources give different events before protocol 23."""
    has_state: bool
    """Whether the source gives whole ledgers, with their storage changes and details, and not only events."""
    is_live: bool
    """Whether the source can move to another chain under the same passphrase, as at a testnet reset."""

    def read(self, scope: Scope, details: frozenset[str] = EVERY_DETAIL) -> Generator[SourceItem]:
        """Yields every ledger of the scope in order, and raises at the first one that cannot be read.

        `details` names the detail tables that the caller needs. The source may leave out the others.
        """


def check_ledgers(ledgers: Iterable[_Item], max_protocol: int | None) -> Generator[_Item]:
    """Yields the ledgers, and raises if one does not follow from the one before or is above `max_protocol`."""
    previous = None
    for item in ledgers:
        for header in headers_of(item):
            if previous and previous.hash and header.previous_hash not in (None, previous.hash):
                raise ChainError(
                    f"the source's chain is broken: ledger {header.sequence} does not follow from {previous.sequence}"
                )
            check_protocol(header, max_protocol)
            previous = header
        yield item


def headers_of(item: SourceItem) -> Sequence[Header]:
    return item.headers if isinstance(item, DecodedLedgers) else (item.header,)


def check_protocol(header: Header, max_protocol: int | None) -> None:
    """Raises if the ledger's protocol is newer than the operator allows."""
    if max_protocol and (header.protocol or 0) > max_protocol:
        raise ProtocolError(
            f"ledger {header.sequence} is of protocol {header.protocol}, and MAX_PROTOCOL is {max_protocol}. "
            "Raise or unset it; reading then goes on from this ledger"
        )
