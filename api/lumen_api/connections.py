"""Holds a worker's pools of PostgreSQL connections. Each kind of work has its own, so that none can starve another."""

import sys
import time
from collections.abc import Callable
from typing import TypeVar

import psycopg
from psycopg_pool import ConnectionPool

from lumen_api.access import shares
from lumen_etl.store.postgres.database import Connection, Database

T = TypeVar("T")

MAX_LOCK_WAIT_SECS = 15
_FIRST_PAUSE_SECS, _LONGEST_PAUSE_SECS = 0.01, 0.5

_SESSION = f"set jit = off; set statement_timeout = '{shares.MAX_WORK_SECS}s'; set timezone = 'UTC'"
# Every query of the API is written to follow an index in order, so the planner is kept from other plans.
_READING = f"""{_SESSION}; set enable_seqscan = off; set enable_bitmapscan = off;
               set max_parallel_workers_per_gather = 0; set default_transaction_read_only = on"""
# A read that meets a lock gives its connection back and tries again later, so other routes keep the pool.
_READING_UNLESS_LOCKED = f"{_READING}; set lock_timeout = '5ms'"


class Pool:
    """Up to `size` connections, each of which has run the SQL in `session`."""

    def __init__(self, database: Database, session: str, size: int, *, kept_open: int = 0) -> None:
        def configure(connection: Connection) -> None:
            connection.execute(session)
            # Only a statement that asks for it is prepared, since a kept plan locks every segment.
            connection.prepare_threshold = sys.maxsize

        self._database = database
        self.connections: ConnectionPool[Connection] = ConnectionPool(
            database.url,
            min_size=kept_open,
            max_size=size,
            kwargs={"autocommit": True, "application_name": "lumen-etl api", "connect_timeout": 5},
            configure=configure,
            timeout=5,
            reconnect_timeout=2,
            num_workers=min(size, 2),
            open=False,
        )

    def read(self, work: Callable[[Connection], T]) -> T:
        """Returns `work(connection)`, trying again for a while if a table is locked.

        The work must be safe to repeat.
        """
        deadline, pause = time.monotonic() + MAX_LOCK_WAIT_SECS, _FIRST_PAUSE_SECS
        while True:
            try:
                return self._run(work, lambda: True)
            except psycopg.errors.LockNotAvailable:
                if time.monotonic() > deadline:
                    raise
            shares.end_turn()
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECS)

    def write(self, change: Callable[[Connection], T]) -> T:
        """Returns `change(connection)`.

        It never runs the change twice, because a connection can be lost after a commit.
        """
        has_begun = False

        def work(connection: Connection) -> T:
            nonlocal has_begun
            ConnectionPool.check_connection(connection)
            has_begun = True
            return change(connection)

        return self._run(work, lambda: not has_begun)

    def _run(self, work: Callable[[Connection], T], may_repeat: Callable[[], bool]) -> T:
        """Takes a turn of the caller's share of the worker, and returns `work(connection)`.

        If the connection turns out to be dead, as after a restart of PostgreSQL, and `may_repeat()` is true, the work
        runs once more on a new one.
        """
        if ticket := shares.current_ticket():
            ticket.take_turn()
        try:
            return self._run_once(work)
        except (psycopg.errors.QueryCanceled, psycopg.errors.ProgramLimitExceeded, psycopg.errors.LockNotAvailable):
            raise
        except psycopg.OperationalError:
            if not may_repeat():
                raise
            self._database.connect().close()
            self.connections.check()
            return self._run_once(work)

    def _run_once(self, work: Callable[[Connection], T]) -> T:
        connection = self.connections.getconn()
        try:
            return work(connection)
        finally:
            self.connections.putconn(connection)


class Pools:
    """One pool for each kind of work. A connection is opened when it is needed, and closed after ten idle minutes."""

    def __init__(self, database: Database) -> None:
        self.readers = Pool(database, _READING_UNLESS_LOCKED, 2 * shares.TURNS, kept_open=1)
        self.blocking_readers = Pool(database, _READING, 2)
        """These wait for a lock, where `readers` fail at once and try again."""
        self.writers = Pool(database, _SESSION, 4)
        self.admission = Pool(database, _SESSION, 2)
        """This one is for API keys and rate limits, which are checked before any other query."""
        self.health = Pool(database, _READING_UNLESS_LOCKED, 1)

    def open(self) -> None:
        for pool in vars(self).values():
            pool.connections.open()

    def close(self) -> None:
        for pool in vars(self).values():
            pool.connections.close()
