"""What routes share: the settings and a pool of connections."""

from collections.abc import Callable
from typing import TypeVar, cast

import psycopg
from flask import current_app
from psycopg_pool import ConnectionPool

from lumen_etl.networks import Network
from lumen_etl.settings import Settings
from lumen_etl.store import status
from lumen_etl.store.database import Connection, Database, identity

T = TypeVar("T")

CONNECTIONS = 4
# A cached generic plan would lock every segment. Each query here is meant for an index, in its order.
_SESSION = """
set plan_cache_mode = force_custom_plan; set enable_seqscan = off; set enable_bitmapscan = off; set jit = off;
set max_parallel_workers_per_gather = 0; set statement_timeout = '15s'; set timezone = 'UTC';
set default_transaction_read_only = on
"""


class Backend:
    def __init__(self, settings: Settings, database: Database) -> None:
        self.settings = settings
        self._database = database
        self._pool: ConnectionPool[Connection] = ConnectionPool(
            database.url,
            min_size=1,
            max_size=CONNECTIONS,
            kwargs={"autocommit": True, "application_name": "lumen-etl api", "connect_timeout": 5},
            configure=_configure,
            timeout=5,
            reconnect_timeout=2,
            open=True,
        )
        self._completeness: tuple[int, status.Completeness] | None = None

    def close(self) -> None:
        self._pool.close()

    def read(self, query: Callable[[Connection], T]) -> T:
        """Runs it again if its connection turns out to be from before a restart of PostgreSQL."""
        try:
            with self._pool.connection() as connection:
                return query(connection)
        except psycopg.errors.QueryCanceled:
            raise
        except psycopg.OperationalError:
            self._database.connect().close()
            self._pool.check()
            with self._pool.connection() as connection:
                return query(connection)

    @property
    def database(self) -> Database:
        """A new database learns its network and partition size from the first writer, perhaps after we started."""
        if self._database.network is None and (bound := self.read(identity)):
            self._database = Database(self._database.url, *bound, self._database.cluster)
        return self._database

    @property
    def network(self) -> Network | None:
        return self.database.network

    def completeness(self, revision: int) -> status.Completeness:
        """Worked out once for each revision of the coverage."""
        if self._completeness is None or self._completeness[0] != revision:
            self._completeness = revision, self.read(status.completeness)
        return self._completeness[1]


def _configure(connection: Connection) -> None:
    connection.execute(_SESSION)


def backend() -> Backend:
    return cast(Backend, current_app.extensions["lumen"])
