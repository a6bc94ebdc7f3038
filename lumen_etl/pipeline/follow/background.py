"""Runs database work that can take hours on a separate thread, so that it never delays the follower.

The follower is the process that stores each new ledger as the network closes it.
"""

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
    """A recurring piece of database work, which has a thread and a connection only while there is work to do."""

    def __init__(
        self,
        database: Database,
        has_work: Callable[[Connection], bool],
        work: Callable[[Connection], Mapping[str, LumenError] | None],
        check_secs: float = _CHECK_SECS,
    ) -> None:
        """`has_work` must be a quick query. `work` returns, by table name, the errors that it carried on after."""
        self._database, self._has_work, self._work, self._check_secs = database, has_work, work, check_secs
        self._running: tuple[threading.Thread, Connection] | None = None
        self._next_check_at = 0.0
        self._is_stopping = False

    def start_if_needed(self, connection: Connection) -> None:
        """Starts the work if there is some, unless it is running, was checked just now, or failed recently.

        The caller's connection is used only for the check.
        """
        is_running = self._running and self._running[0].is_alive()
        if is_running or time.monotonic() < self._next_check_at:
            return
        self._next_check_at = time.monotonic() + self._check_secs
        if self._has_work(connection):
            task_connection = self._database.connect()
            thread = threading.Thread(target=self._run, args=[task_connection], daemon=True)
            self._running = thread, task_connection
            thread.start()

    def stop(self) -> None:
        """Cancels the work, and waits up to five seconds for it to end. The next follower resumes it."""
        self._is_stopping = True
        if self._running:
            thread, connection = self._running
            deadline = time.monotonic() + 5
            while thread.is_alive() and time.monotonic() < deadline:
                # The cancellation is repeated, because one that arrives between two statements has no effect.
                with suppress(psycopg.Error):
                    connection.cancel_safe(timeout=1)
                thread.join(0.02)

    def _run(self, connection: Connection) -> None:
        """Does the work and closes the connection. Each failure is logged, and postpones the next attempt."""
        try:
            with connection:
                failures: list[Exception] = list((self._work(connection) or {}).values())
        except (LumenError, psycopg.Error) as error:
            # The follower reports a lost connection itself, and restarts this work as soon as it has reconnected.
            failures = [] if self._is_stopping or _is_disconnection(error) else [error]
        for failure in failures:
            _log.error("%s; trying again in %d s", " ".join(str(failure).split()), _RETRY_SECS)
            self._next_check_at = time.monotonic() + _RETRY_SECS


def _is_disconnection(error: Exception) -> bool:
    """Returns whether the error means that the connection to PostgreSQL was lost.

    An error that the client library raises has no SQLSTATE, and one of class 57P means that the server shuts down.
    """
    return isinstance(error, psycopg.OperationalError) and (error.sqlstate or "57P").startswith("57P")
