"""Wakes threads when PostgreSQL notifies a channel, over one connection for the whole process."""

import threading
from contextlib import suppress

import psycopg

from lumen_etl.errors import StoreError
from lumen_etl.store.postgres.database import Database

_PAUSE_SECS = 0.5


class NotificationListener:
    def __init__(self, database: Database, *channels: str) -> None:
        self._database, self._channels = database, channels
        self._changed, self._closed = threading.Condition(), threading.Event()
        self.count = 0
        """Read it before looking at the database, and pass it to `wait` afterwards."""
        threading.Thread(target=self._listen, daemon=True).start()

    def wait(self, count: int, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self.count != count, seconds)

    def close(self) -> None:
        self._closed.set()
        self._announce()

    def _announce(self) -> None:
        with self._changed:
            self.count += 1
            self._changed.notify_all()

    def _listen(self) -> None:
        while not self._closed.is_set():
            with suppress(StoreError, psycopg.OperationalError), self._database.connect() as connection:
                connection.execute("; ".join(f"listen {channel}" for channel in self._channels))
                self._announce()  # Anything may have happened while nobody listened.
                while not self._closed.is_set():
                    if list(connection.notifies(timeout=_PAUSE_SECS, stop_after=1)):
                        self._announce()
            self._closed.wait(_PAUSE_SECS)
