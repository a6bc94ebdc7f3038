"""The follower's slow chores, on a thread of their own so that they never hold up a ledger."""

import logging
import threading
from collections.abc import Callable

from psycopg import errors

from lumen_etl.pipeline import disk
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plugins.installation import Installation
from lumen_etl.store.coverage.progress import read_progress
from lumen_etl.store.locators import search as locators
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.postgres.table_locks import LockHolder, lasting_lock_holders, lock_holders_of
from lumen_etl.store.retention.policy import Retention
from lumen_etl.store.retention.reclaiming import shrink_segment
from lumen_etl.store.schema.declarations import declared_tables

_log = logging.getLogger(__name__)

# Retention also runs between writes, since a follower that has no room makes none.
_ROUND_SECS = 5


class Housekeeper(threading.Thread):
    def __init__(self, pipeline: Pipeline, installation: Installation, mirror: Callable[[], None]) -> None:
        super().__init__(daemon=True)
        self._database, self._settings = pipeline.database, pipeline.settings
        self._installation, self._mirror = installation, mirror
        self._wake = threading.Event()
        self._ledger: int | None = None
        self._partition = -1
        self._segment: int | None = None
        self._shrunk_at_floor = 0
        self._blockers: frozenset[LockHolder] = frozenset()

    def advanced_to(self, ledger: int) -> None:
        """Until the first call it does nothing, because its follower may only be standing by."""
        self._ledger = ledger
        self._wake.set()

    def run(self) -> None:
        while True:
            self._wake.wait(_ROUND_SECS)
            self._wake.clear()
            try:
                if self._ledger is not None:
                    self._tidy(self._ledger)
            except Exception as error:  # Each chore is tried again in the next round.
                _log.warning("Housekeeping failed: %s", " ".join(str(error).split()))

    def _retention(self, connection: Connection) -> Retention:
        installation, settings = self._installation, self._settings
        # Nothing says which tables belong to a plugin that did not load, so every table's gaps then stay wanted.
        tables = declared_tables(connection).keys() if installation.problems else installation.catalog.everything
        return Retention(
            settings.retention_ledgers,
            self._database.segment_ledgers,
            settings.retention_grace_secs,
            tables,
            settings.contract_ids,
            installation.lifetimes,
        )

    def _make_room(self, connection: Connection) -> None:
        """Where retention has deleted rows and not dropped a segment, a full disk has gained nothing yet."""
        if not (cluster := self._database.cluster):
            return
        free, floor = disk.free_bytes(cluster.folder), read_progress(connection).retention_floor
        if free < self._settings.min_free_disk_mb << 20 and floor != self._shrunk_at_floor:
            if (segment := self._database.segment_of(floor).first) < floor:
                shrink_segment(connection, segment, free)
            self._shrunk_at_floor = floor

    def _prune(self, connection: Connection, ledger: int) -> None:
        """Readers and writers queue behind each attempt to drop a segment, so none is made while the transactions
        that were in the way of the last one are still open."""
        appends = [name for name, spec in declared_tables(connection).items() if not spec.latest_of]
        if self._blockers and self._blockers & lock_holders_of(connection, appends):
            return
        try:
            self._retention(connection).enforce(connection, ledger)
            self._make_room(connection)
        except errors.LockNotAvailable:
            self._blockers = lasting_lock_holders(connection, appends)
            _log.info("Retention is waiting for %s", ", ".join(sorted(map(str, self._blockers))) or "a long query")

    def _tidy(self, ledger: int) -> None:
        database = self._database
        if self._settings.retention_ledgers:
            with database.connect() as connection:
                self._prune(connection, ledger)
        if (partition := (ledger + 1) // database.partition_ledgers) != self._partition:
            self._mirror()
            self._partition = partition
        segment = database.segment_of(ledger + 1).first
        if self._segment is not None and self._segment != segment:
            with database.connect() as connection:
                _compact(connection, self._segment)
        self._segment = segment


def _compact(connection: Connection, segment: int) -> None:
    for spec in declared_tables(connection).values():
        for lookup in () if spec.latest_of else locators.lookups_of(spec):
            locators.compact(connection, lookup, segment)
