"""Notices that an RPC server has moved to another chain under the same passphrase, as at a testnet reset.

Whole ledgers that touch stored ones prove themselves by their hashes. This covers the rest: `getEvents`, which has
no hashes, ranges that touch nothing, and a new chain that has not yet reached the stored ledgers.
"""

import time
from contextlib import suppress

from lumen_etl.headers import Header
from lumen_etl.sources.choice import Sources
from lumen_etl.sources.rpc import TooOldError
from lumen_etl.store import chain
from lumen_etl.store.database import Database

_TRUST_SECS = 300  # A hash costs a whole ledger, so `getEvents` fetches one only this often, or on suspicion.


class ChainGuard:
    def __init__(self, database: Database, sources: Sources) -> None:
        self._database, self._sources = database, sources
        self._anchor: Header | None = None
        self._trusted_until = 0.0

    def distrust(self) -> None:
        self._trusted_until = 0.0

    def verify(self) -> None:
        """Compares the newest stored hash with the server's, if it still has that ledger."""
        with self._database.connect() as connection, suppress(TooOldError):
            if stored := chain.newest_hashed(connection):
                header = self._sources.rpc_ledgers.header(min(stored.sequence, self._sources.poll().latest_ledger))
                chain.check(connection, [header])

    def vouch(self, ledger: int, *, has_hashes: bool) -> None:
        """Raises unless what was just read, up to `ledger`, is of the database's chain."""
        if time.monotonic() < self._trusted_until and (has_hashes or not self._has_new_past()):
            return
        self.verify()
        if not has_hashes:
            with self._database.connect() as connection, suppress(TooOldError):
                self._anchor = self._sources.rpc_ledgers.header(ledger)
                chain.check(connection, [self._anchor])
                chain.record(connection, [self._anchor])
        self._trusted_until = time.monotonic() + _TRUST_SECS

    def _has_new_past(self) -> bool:
        """The server's oldest ledger is past the anchor, in number or in time."""
        oldest, anchor = self._sources.rpc_events.oldest, self._anchor
        return (
            not oldest
            or not anchor
            or oldest.sequence > anchor.sequence
            or (oldest.close_time or 0) > (anchor.close_time or 0)
        )
