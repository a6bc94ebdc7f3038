"""Work that can take hours, done beside the follower and never on its thread."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

import psycopg

from lumen_etl.errors import LumenError
from lumen_etl.store.postgres.database import Connection, Database

_log = logging.getLogger(__name__)

_CHECK_SECS = 1
_RETRY_SECS = 60


class BackgroundTask:
    """It has a thread and a connection only while there is work to do."""

    def __init__(
        self,
        database: Database,
        has_work: Callable[[Connection], bool],
        work: Callable[[Connection], Mapping[str, LumenError]],
    ) -> None:
        """`work` returns the failures that did not stop the rest of it."""
        self._database, self._has_work, self._work = database, has_work, work
        self._running: tuple[threading.Thread, Connection] | None = None
        self._due = 0.0
        self._is_stopping = False

    def start_if_needed(self, connection: Connection) -> None:
        if (self._running and self._running[0].is_alive()) or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _CHECK_SECS
        if self._has_work(connection):
            own = self._database.connect()
            self._running = threading.Thread(target=self._run, args=[own], daemon=True), own
            self._running[0].start()

    def stop(self) -> None:
        """Interrupts the work, which the next follower takes up again."""
        self._is_stopping = True
        if self._running:
            thread, connection = self._running
            deadline = time.monotonic() + 5
            while thread.is_alive() and time.monotonic() < deadline:
                with suppress(psycopg.Error):  # A cancellation between two statements has no effect.
                    connection.cancel_safe(timeout=1)
                thread.join(0.02)

    def _run(self, connection: Connection) -> None:
        try:
            with connection:
                failures: list[Exception] = list(self._work(connection).values())
        except (LumenError, psycopg.Error) as error:
            # A lost connection is for the follower to report, and the work resumes as soon as it has a new one.
            failures = [] if self._is_stopping or _is_disconnection(error) else [error]
        for failure in failures:
            _log.error("%s; trying again in %d s", " ".join(str(failure).split()), _RETRY_SECS)
            self._due = time.monotonic() + _RETRY_SECS


def _is_disconnection(error: Exception) -> bool:
    """The client's own errors have no SQLSTATE, and those of class 57P announce a shutdown."""
    return isinstance(error, psycopg.OperationalError) and (error.sqlstate or "57P").startswith("57P")
