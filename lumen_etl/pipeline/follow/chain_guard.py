"""Detects that an RPC server has moved to another chain under the same passphrase, as after a testnet reset.

When whole ledgers are written next to stored ones, the writer checks that their hashes link up. This module covers
the cases where it cannot: `getEvents` gives no hashes, the new ledgers adjoin no stored one, the new chain has not yet
reached the stored ledgers, or the server no longer keeps any of them.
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

# Getting a hash means downloading a whole ledger, so the chain is checked only this often, unless a reset is suspected.
_TRUST_SECS = 300
# The public test networks close a ledger about every five seconds. These limits allow for slow periods and a halt.
_STEADY_NETWORKS = ("testnet", "futurenet")
_SLOWEST_INTERVAL_SECS, _LONGEST_HALT_SECS = 7, 2 * 86_400


class ChainGuard:
    """Raises ChainError when the RPC server is on another chain than the ledgers in the database."""

    def __init__(self, database: Database, sources: Sources) -> None:
        self._database, self._sources = database, sources
        self._checked_header: Header | None = None
        """The last header that was fetched and stored to check ledgers from `getEvents`."""
        self._trusted_until = 0.0

    def expire(self) -> None:
        """Makes the next call of `check_if_due` check the chain, however recent the last check was."""
        self._trusted_until = 0.0

    @property
    def is_trusted(self) -> bool:
        """Whether ledgers with hashes can be committed for the next few seconds without a check."""
        return time.monotonic() + 10 < self._trusted_until

    def check(self) -> None:
        """Compares the newest stored ledger hash with the server's, and raises if they differ.

        If the server no longer keeps that ledger, a lake decides, or failing that the rate at which ledgers closed.
        """
        with self._database.connect() as connection:
            if (stored := headers.newest_hashed(connection)) is None:
                return
            latest = self._sources.poll().latest_ledger
            try:
                headers.check(connection, [self._sources.rpc_ledgers.header(min(stored.sequence, latest))])
            except TooOldError:
                if self._sources.network.can_be_reset and not self._is_confirmed_by_lake(connection, stored):
                    self._check_ledger_rate(stored, latest)

    def _is_confirmed_by_lake(self, connection: Connection, stored: Header) -> bool:
        """Returns True if a lake is on the server's chain and has the stored header, and False if no lake can tell.

        Raises if the lake is on the server's chain and has another hash for the stored ledger.
        """
        with suppress(SourceError):
            if (lake := self._sources.lake) and is_on_same_chain(lake, self._sources.rpc_to_follow()):
                headers.check(connection, [lake.header(stored.sequence)])
                return True
        return False

    def _check_ledger_rate(self, stored: Header, latest: int) -> None:
        """Raises if too few ledgers lie between the stored one and the server's latest for the time between them.

        A reset restarts the ledger numbers while the clock goes on, so it leaves exactly that sign.
        """
        if self._sources.network.name in _STEADY_NETWORKS and latest > stored.sequence:
            seconds = (self._sources.rpc_ledgers.header(latest).close_time or 0) - (stored.close_time or 0)
            if seconds > (latest - stored.sequence) * _SLOWEST_INTERVAL_SECS + _LONGEST_HALT_SECS:
                days = seconds // 86_400
                raise headers.other_chain_error(
                    f"its ledger {latest} closed {days} days after ledger {stored.sequence} here"
                )

    def check_if_due(self, ledger: int, *, has_hashes: bool) -> None:
        """Checks the chain before ledgers up to `ledger` are committed, unless a recent check still counts.

        If the source gave no hashes, the hash of `ledger` is fetched and stored, for later checks to compare with.
        """
        if time.monotonic() < self._trusted_until and (has_hashes or not self._may_have_been_reset()):
            return
        self.check()
        if not has_hashes:
            with self._database.connect() as connection, suppress(TooOldError):
                self._checked_header = self._sources.rpc_ledgers.header(ledger)
                headers.check(connection, [self._checked_header])
                headers.record(connection, [self._checked_header])
        self._trusted_until = time.monotonic() + _TRUST_SECS

    def _may_have_been_reset(self) -> bool:
        """Returns whether the server's oldest ledger is newer, in number or close time, than the last one checked.

        The server's whole history may then have been replaced. Also returns True if either ledger is unknown.
        """
        oldest, checked = self._sources.rpc_events.oldest, self._checked_header
        return (
            not oldest
            or not checked
            or oldest.sequence > checked.sequence
            or (oldest.close_time or 0) > (checked.close_time or 0)
        )
