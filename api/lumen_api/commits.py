"""Lets streams and long polls sleep until the indexer commits something."""

import threading

from lumen_etl.store.coverage.progress import CHANGES_CHANNEL
from lumen_etl.store.postgres.database import Database
from lumen_etl.store.postgres.notifications import NotificationListener


class CommitWatcher:
    """Shares one listener among a worker's requests. A worker in which nobody waits opens no connection for it."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._listener: NotificationListener | None = None
        self._lock = threading.Lock()
        self.is_closed = False

    def listen(self) -> NotificationListener:
        """Returns the listener for the indexer's commits, and starts it if this is the first call."""
        with self._lock:
            if self._listener is None:
                self._listener = NotificationListener(self._database, CHANGES_CHANNEL)
            return self._listener

    def close(self) -> None:
        """Stops listening, and wakes every waiting request so that it can see `is_closed`."""
        with self._lock:
            self.is_closed = True
            if self._listener:
                self._listener.close()
