"""The follower's slow chores, on a thread of their own so that they never hold up a ledger."""

import logging
import threading
from collections.abc import Callable

from psycopg import errors

from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.store import locators
from lumen_etl.store.database import Connection
from lumen_etl.store.retention import Retention
from lumen_etl.store.schema import declared_tables

_log = logging.getLogger(__name__)


class Housekeeper(threading.Thread):
    def __init__(self, pipeline: Pipeline, mirror: Callable[[], None]) -> None:
        super().__init__(daemon=True)
        self._database, self._mirror, settings = pipeline.database, mirror, pipeline.settings
        self._retention = Retention(
            settings.retention_ledgers,
            pipeline.database.segment_ledgers,
            settings.retention_grace_secs,
            pipeline.catalog.everything,
        )
        self._wake = threading.Event()
        self._ledger = 0
        self._partition = -1
        self._segment: int | None = None

    def advanced_to(self, ledger: int) -> None:
        self._ledger = ledger
        self._wake.set()

    def run(self) -> None:
        while self._wake.wait():
            self._wake.clear()
            try:
                self._tidy(self._ledger)
            except errors.LockNotAvailable:
                _log.info("Retention is waiting for a long query to end")
            except Exception as error:  # Each chore is tried again after the next ledger.
                _log.warning("Housekeeping failed: %s", " ".join(str(error).split()))

    def _tidy(self, ledger: int) -> None:
        database = self._database
        if self._retention.ledgers:
            with database.connect() as connection:
                self._retention.enforce(connection, ledger)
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
