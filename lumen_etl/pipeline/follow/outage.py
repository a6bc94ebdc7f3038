"""Lets `status`, `/health` and the explorer see that the follower's source is failing."""

from contextlib import ExitStack, suppress

import psycopg

from lumen_etl.errors import StoreError
from lumen_etl.store.postgres.database import Database, Lock


class OutageSignal:
    """Holds an advisory lock for as long as an outage lasts.

    The lock has a connection of its own, because the follower gives up its connection between attempts so that a
    standby can take over.
    """

    def __init__(self, database: Database) -> None:
        self._database, self._held = database, ExitStack()

    def begin(self) -> None:
        """Takes the lock on a new connection, since a restart of PostgreSQL may have ended the last one."""
        with self._held, suppress(StoreError, psycopg.OperationalError), ExitStack() as opened:
            connection = opened.enter_context(self._database.connect())
            connection.execute("select pg_advisory_lock_shared(%s, 0)", [Lock.OUTAGE.value])
            self._held = opened.pop_all()

    def end(self) -> None:
        self._held.close()
