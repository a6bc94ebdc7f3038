"""Does the follower's periodic maintenance on a separate thread, so that it never delays a ledger.

A segment is a PostgreSQL partition of a table, and a partition is Dagster's range of ledgers. Locators are the index
entries that map a hashed value to the ledgers that contain it. The retention floor is the oldest ledger that is kept.
"""

import logging
import threading
from collections.abc import Callable

from psycopg import errors

from lumen_etl.pipeline import disk
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plugins.installation import Installation
from lumen_etl.store.coverage.progress import read_progress
from lumen_etl.store.locators import locator_index
from lumen_etl.store.locators.directory_upkeep import update_directory
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.postgres.table_locks import LockHolder, lasting_lock_holders, lock_holders_of
from lumen_etl.store.retention.policy import Retention
from lumen_etl.store.retention.reclaiming import shrink_segment
from lumen_etl.store.schema.declarations import declared_tables

_log = logging.getLogger(__name__)

# A round also runs this often without a new ledger, because a follower that is paused by a full disk needs retention.
_ROUND_SECS = 5


class Housekeeper(threading.Thread):
    """A thread that enforces retention, reports finished partitions and compacts the locators of finished segments."""

    def __init__(self, pipeline: Pipeline, installation: Installation, mirror: Callable[[], None]) -> None:
        """`mirror` tells Dagster which partitions the database holds."""
        super().__init__(daemon=True)
        self._database, self._settings = pipeline.database, pipeline.settings
        self._installation, self._mirror = installation, mirror
        self._wake = threading.Event()
        self._ledger: int | None = None
        self._partition = -1
        self._is_mirror_confirmed = False
        self._segment: int | None = None
        self._is_directory_due = True
        self._shrunk_at_floor = 0
        self._blockers: frozenset[LockHolder] = frozenset()
        """The transactions that blocked the last attempt to enforce retention."""

    def advanced_to(self, ledger: int) -> None:
        """Notes the follower's last ledger and starts a round.

        The thread does nothing before the first call, because its follower may only be standing by for another.
        """
        self._ledger = ledger
        self._wake.set()

    def run(self) -> None:
        while True:
            self._wake.wait(_ROUND_SECS)
            self._wake.clear()
            try:
                if self._ledger is not None:
                    self._run_round(self._ledger)
            except Exception as error:  # The next round tries again.
                _log.warning("Housekeeping failed: %s", " ".join(str(error).split()))

    def _retention_policy(self, connection: Connection) -> Retention:
        """Returns the retention policy that the settings and the installed plugins give."""
        installation, settings = self._installation, self._settings
        # Nothing says which tables belong to a plugin that did not load, so every table's gaps then stay wanted.
        tables = declared_tables(connection).keys() if installation.problems else installation.catalog.everything
        return Retention(
            settings.retention_ledgers,
            self._database.segment_ledgers,
            settings.retention_grace_secs,
            tables,
            settings.contract_ids | settings.factory_ids,
            installation.lifetimes,
            list(installation.catalog.rollups.values()),
        )

    def _reclaim_disk_space(self, connection: Connection) -> None:
        """Shrinks the segment that the retention floor lies in, if the private server's disk is nearly full.

        Retention only deletes rows from that segment, and deleting rows gives no space back to the file system.
        """
        if not (cluster := self._database.cluster):
            return
        free, floor = disk.free_bytes(cluster.folder), read_progress(connection).retention_floor
        if free < self._settings.min_free_disk_mb << 20 and floor != self._shrunk_at_floor:
            if (segment := self._database.segment_of(floor).first) < floor:
                shrink_segment(connection, segment, free)
            self._shrunk_at_floor = floor

    def _enforce_retention(self, connection: Connection, ledger: int) -> None:
        """Drops the ledgers that are too old to keep, given that `ledger` is the newest.

        Readers and writers queue behind each attempt to drop a segment, so no attempt is made while a transaction
        that blocked the last one is still open.
        """
        append_tables = [name for name, spec in declared_tables(connection).items() if not spec.latest_of]
        if self._blockers and self._blockers & lock_holders_of(connection, append_tables):
            return
        try:
            self._retention_policy(connection).enforce(connection, ledger)
            self._reclaim_disk_space(connection)
        except errors.LockNotAvailable:
            self._blockers = lasting_lock_holders(connection, append_tables)
            _log.info("Retention is waiting for %s", ", ".join(sorted(map(str, self._blockers))) or "a long query")

    def _run_round(self, ledger: int) -> None:
        """Enforces retention, and does the work that is due when the follower enters a new partition or segment."""
        database = self._database
        if self._settings.retention_ledgers:
            with database.connect() as connection:
                self._enforce_retention(connection, ledger)
        if (partition := (ledger + 1) // database.partition_ledgers) != self._partition:
            self._mirror()
            self._partition, self._is_mirror_confirmed = partition, False
        elif not self._is_mirror_confirmed:
            # Whoever reads Dagster's states while new events arrive can save them over the mirror's corrections.
            self._mirror()
            self._is_mirror_confirmed = True
        segment = database.segment_of(ledger + 1).first
        if self._segment is not None and self._segment != segment:
            with database.connect() as connection:
                _compact_locators(connection, self._segment)
            self._is_directory_due = True
        self._segment = segment
        if self._is_directory_due:
            with database.connect() as connection:  # A round takes one step, so that retention does not wait long.
                self._is_directory_due = bool(next(update_directory(connection, database.segment_ledgers), None))


def _compact_locators(connection: Connection, segment: int) -> None:
    """Packs the locators of every append table in the segment that starts at ledger `segment`."""
    for spec in declared_tables(connection).values():
        if not spec.latest_of:
            for lookup in locator_index.lookups_of(spec):
                locator_index.compact(connection, lookup, segment)
