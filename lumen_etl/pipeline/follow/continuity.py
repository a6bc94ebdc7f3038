"""Notices that an RPC server has moved to another chain under the same passphrase, as at a testnet reset.

Whole ledgers that touch stored ones prove themselves by their hashes. This covers the rest: `getEvents`, which has
no hashes, ranges that touch nothing, a new chain that has not yet reached the stored ledgers, and one whose retention
window has passed them all.
"""

import time
from contextlib import suppress

from lumen_etl.chain.headers import Header
from lumen_etl.errors import SourceError
from lumen_etl.sources.choice import Sources
from lumen_etl.sources.public_lakes import is_on_same_chain
from lumen_etl.sources.rpc import TooOldError
from lumen_etl.store.coverage import headers
from lumen_etl.store.postgres.database import Connection, Database

_TRUST_SECS = 300  # A hash costs a whole ledger, so `getEvents` fetches one only this often, or on suspicion.
# The public test networks close a ledger about every five seconds. These leave room for slow spells and for a halt.
_STEADY_NETWORKS = ("testnet", "futurenet")
_SLOWEST_INTERVAL_SECS, _LONGEST_HALT_SECS = 7, 2 * 86_400


class ChainGuard:
    def __init__(self, database: Database, sources: Sources) -> None:
        self._database, self._sources = database, sources
        self._anchor: Header | None = None
        self._trusted_until = 0.0

    def distrust(self) -> None:
        self._trusted_until = 0.0

    def verify(self) -> None:
        """Compares the newest stored hash with the server's. If that ledger is too old, other evidence decides."""
        with self._database.connect() as connection:
            if (stored := headers.newest_hashed(connection)) is None:
                return
            latest = self._sources.poll().latest_ledger
            try:
                headers.check(connection, [self._sources.rpc_ledgers.header(min(stored.sequence, latest))])
            except TooOldError:
                if self._sources.network.can_be_reset and not self._lake_links(connection, stored):
                    self._check_pace(stored, latest)

    def _lake_links(self, connection: Connection, stored: Header) -> bool:
        """Whether a lake proves that the server's chain is ours. Raises if it proves the opposite."""
        with suppress(SourceError):
            if (lake := self._sources.lake) and is_on_same_chain(lake, self._sources.rpc_to_follow()):
                headers.check(connection, [lake.header(stored.sequence)])
                return True
        return False

    def _check_pace(self, stored: Header, latest: int) -> None:
        """A reset loses ledgers but no time, so the new chain has too few ledgers for the time that has passed."""
        if self._sources.network.name in _STEADY_NETWORKS and latest > stored.sequence:
            seconds = (self._sources.rpc_ledgers.header(latest).close_time or 0) - (stored.close_time or 0)
            if seconds > (latest - stored.sequence) * _SLOWEST_INTERVAL_SECS + _LONGEST_HALT_SECS:
                days = seconds // 86_400
                raise headers.other_chain(f"its ledger {latest} closed {days} days after ledger {stored.sequence} here")

    def vouch(self, ledger: int, *, has_hashes: bool) -> None:
        """Raises unless what was just read, up to `ledger`, is of the database's chain."""
        if time.monotonic() < self._trusted_until and (has_hashes or not self._has_new_past()):
            return
        self.verify()
        if not has_hashes:
            with self._database.connect() as connection, suppress(TooOldError):
                self._anchor = self._sources.rpc_ledgers.header(ledger)
                headers.check(connection, [self._anchor])
                headers.record(connection, [self._anchor])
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
