"""Ledger headers: what the chain is checked by."""

from dataclasses import dataclass

NEWEST_PROTOCOL = 30
"""The newest that was tested. Later ones are read for as long as their structures are known."""


@dataclass(frozen=True, slots=True)
class Header:
    """`getEvents` tells only the close times of ledgers with events. What is not known is None."""

    sequence: int
    close_time: int | None = None
    hash: bytes | None = None
    previous_hash: bytes | None = None
    protocol: int | None = None
