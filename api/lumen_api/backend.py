"""What requests share: the settings, connections, caches and the RPC client."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Concatenate, ParamSpec, TypeVar, cast

import psycopg
from flask import current_app
from nacl.secret import SecretBox
from psycopg_pool import ConnectionPool

from lumen_api.errors import BadGatewayError, RateLimitedError
from lumen_api.reader import Memory, Reader
from lumen_etl.networks import Network
from lumen_etl.pipeline.catalog import Catalog, load_catalog
from lumen_etl.settings import Settings
from lumen_etl.signatures import Signer
from lumen_etl.sources.rpc import RpcClient
from lumen_etl.store import local_keys
from lumen_etl.store.database import Connection, Database, identity
from lumen_etl.store.notices import Notices
from lumen_etl.store.progress import CHANGES_CHANNEL

T = TypeVar("T")
P = ParamSpec("P")

CONNECTIONS = 4
SLOW_REQUESTS = 16  # Those waiting on another server, at once, in each worker.
WAITING_REQUESTS = 256  # Streams and long polls, likewise.

_SESSION = "set jit = off; set statement_timeout = '15s'; set timezone = 'UTC'"
# Each query here is meant for an index, in its order.
_READING = """
set enable_seqscan = off; set enable_bitmapscan = off;
set max_parallel_workers_per_gather = 0; set default_transaction_read_only = on
"""


class Backend:
    def __init__(self, settings: Settings, database: Database) -> None:
        self.settings = settings
        self.memory = Memory()
        self.admit_to_rpc: Callable[[], None] = lambda: None
        """Raises if the caller may not make this server use RPC."""
        self.is_closed = False
        self._database = database
        self._readers = _pool(database, f"{_SESSION}; {_READING}", 1)
        self._writers = _pool(database, _SESSION, 0)
        self._slow_requests = threading.Semaphore(SLOW_REQUESTS)

    def close(self) -> None:
        self.is_closed = True
        if "commits" in vars(self):
            self.commits.close()
        self._readers.close()
        self._writers.close()

    def read(self, query: Callable[Concatenate[Reader, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        database = self.database
        return self._run(self._readers, lambda held: query(Reader(held, database, self.memory), *args, **kwargs))

    @contextmanager
    def reading(self) -> Iterator[Reader]:
        """`read`, for work that must not be run twice."""
        database = self.database
        with self._readers.connection() as held:
            yield Reader(held, database, self.memory)

    def read_page(self, query: Callable[Concatenate[Reader, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """`read`, for a quick query of one page. Unless something has been written, it takes one statement, not two."""
        database = self.database

        def work(held: Connection) -> T:
            reader = Reader(held, database, self.memory, hopeful=True)
            pager, assumed = reader.pager, reader.revision
            result = query(reader, *args, **kwargs)
            if not pager.is_assumption_proved:
                reader.catch_up()
            return (
                result if pager.is_assumption_proved or reader.revision == assumed else query(reader, *args, **kwargs)
            )

        return self._run(self._readers, work)

    def write(self, change: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Never run twice: a connection can be lost after its commit."""
        has_begun = False

        def work(held: Connection) -> T:
            nonlocal has_begun
            ConnectionPool.check_connection(held)
            has_begun = True
            return change(held, *args, **kwargs)

        return self._run(self._writers, work, lambda: not has_begun)

    def _run(
        self,
        pool: ConnectionPool[Connection],
        work: Callable[[Connection], T],
        may_repeat: Callable[[], bool] = lambda: True,
    ) -> T:
        """Runs it again if its connection turns out to be from before a restart of PostgreSQL."""
        try:
            return _borrowing(pool, work)
        except (psycopg.errors.QueryCanceled, psycopg.errors.ProgramLimitExceeded):
            raise
        except psycopg.OperationalError:
            if not may_repeat():
                raise
            self._database.connect().close()
            pool.check()
            return _borrowing(pool, work)

    @property
    def database(self) -> Database:
        """A new database learns its network and partition size from the first writer, perhaps after we started."""
        if self._database.network is None and (bound := self._run(self._readers, identity)):
            self._database = Database(self._database.url, *bound, self._database.cluster)
        return self._database

    @property
    def network(self) -> Network | None:
        return self.database.network

    @cached_property
    def catalog(self) -> Catalog:
        return load_catalog(self.settings.plugins_dir)

    @cached_property
    def commits(self) -> Notices:
        return Notices(self._database, CHANGES_CHANNEL)

    @cached_property
    def signer(self) -> Signer:
        return self.write(local_keys.signer, self.settings)

    @cached_property
    def webhook_box(self) -> SecretBox:
        return local_keys.webhook_box(self.settings)

    @cached_property
    def _rpc(self) -> RpcClient | None:
        return RpcClient.of(self.settings, self.settings.rpc_url, self.network, patient=False)

    @contextmanager
    def rpc(self) -> Iterator[RpcClient]:
        self.admit_to_rpc()
        if self.network is None:
            raise BadGatewayError("the database has no network yet; index something, or set NETWORK")
        if self._rpc is None:
            raise BadGatewayError("this needs an RPC server, and RPC_URL is not set")
        with self.slow_request():
            yield self._rpc

    @contextmanager
    def slow_request(self) -> Iterator[None]:
        """Keeps a server that hangs from taking every thread."""
        if not self._slow_requests.acquire(timeout=1):
            raise RateLimitedError("too many requests are waiting for another server", {"Retry-After": "1"})
        try:
            yield
        finally:
            self._slow_requests.release()


def _pool(database: Database, session: str, least: int) -> ConnectionPool[Connection]:
    def configure(connection: Connection) -> None:
        connection.execute(session)
        connection.prepare_threshold = sys.maxsize  # Only what asks for it, since a kept plan locks every segment.

    return ConnectionPool(
        database.url,
        min_size=least,
        max_size=CONNECTIONS,
        kwargs={"autocommit": True, "application_name": "lumen-etl api", "connect_timeout": 5},
        configure=configure,
        timeout=5,
        reconnect_timeout=2,
        open=True,
    )


def _borrowing(pool: ConnectionPool[Connection], work: Callable[[Connection], T]) -> T:
    connection = pool.getconn()
    try:
        return work(connection)
    finally:
        pool.putconn(connection)


def backend() -> Backend:
    return cast(Backend, current_app.extensions["lumen"])
