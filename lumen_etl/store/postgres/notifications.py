"""Wakes threads when PostgreSQL notifies a channel, over one connection for the whole process."""

import threading
from contextlib import suppress

import psycopg

from lumen_etl.errors import StoreError
from lumen_etl.store.postgres.database import Database

_PAUSE_SECS = 0.5


class NotificationListener:
    """Listens to some channels on a background thread, and reconnects whenever the connection is lost."""

    def __init__(self, database: Database, *channels: str) -> None:
        self._database, self._channels = database, channels
        self._changed, self._closed = threading.Condition(), threading.Event()
        self.count = 0
        """Rises with each notification. Read it before querying the database, and pass it to `wait` afterwards."""
        threading.Thread(target=self._listen, daemon=True).start()

    def wait(self, count: int, seconds: float) -> bool:
        """Waits up to `seconds` for `self.count` to differ from `count`, and returns whether it does."""
        with self._changed:
            return self._changed.wait_for(lambda: self.count != count, seconds)

    def close(self) -> None:
        self._closed.set()
        self._wake_waiters()

    def _wake_waiters(self) -> None:
        with self._changed:
            self.count += 1
            self._changed.notify_all()

    def _listen(self) -> None:
        while not self._closed.is_set():
            with suppress(StoreError, psycopg.OperationalError), self._database.connect() as connection:
                connection.execute("; ".join(f"listen {channel}" for channel in self._channels))
                self._wake_waiters()  # Notifications may have been missed while there was no connection.
                while not self._closed.is_set():
                    if list(connection.notifies(timeout=_PAUSE_SECS, stop_after=1)):
                        self._wake_waiters()
            self._closed.wait(_PAUSE_SECS)
