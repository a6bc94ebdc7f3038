"""Ledger headers: what the chain is checked by."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Header:
    sequence: int
    hash: bytes
    previous_hash: bytes
    close_time: int
    protocol: int
