"""The fields of a ledger's header that are needed to check that ledgers form one chain."""

from typing import NamedTuple

NEWEST_PROTOCOL = 30
"""The newest protocol that was tested. Later ones are read for as long as they use only known structures."""


class Header(NamedTuple):
    """One ledger's header. A field that the source did not give is None.

    `getEvents` gives no hashes or protocol, and gives a close time only for a ledger with events.
    """

    sequence: int
    close_time: int | None = None
    hash: bytes | None = None
    previous_hash: bytes | None = None
    protocol: int | None = None
