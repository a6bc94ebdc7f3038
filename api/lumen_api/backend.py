"""What requests share: the settings, connections, caches and the RPC client."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Concatenate, ParamSpec, TypeVar, cast

from flask import current_app
from nacl.secret import SecretBox

from lumen_api.access.shares import current_ticket
from lumen_api.caches import WorkerCache
from lumen_api.connections import Pool, Pools
from lumen_api.http.errors import BadGatewayError, RateLimitedError
from lumen_api.reader import Reader
from lumen_etl.chain.networks import Network
from lumen_etl.config.settings import Settings
from lumen_etl.formats.signatures import Signer
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.pipeline.plugins.installation import load_installation
from lumen_etl.sources.rpc import RpcClient
from lumen_etl.store.access import server_keys
from lumen_etl.store.coverage.progress import CHANGES_CHANNEL
from lumen_etl.store.postgres.database import Connection, Database, identity
from lumen_etl.store.postgres.notifications import NotificationListener

T = TypeVar("T")
P = ParamSpec("P")

SLOW_REQUESTS = 16  # Those waiting on another server, at once, in each worker.


class Backend:
    def __init__(self, settings: Settings, database: Database) -> None:
        self.settings = settings
        self.memory = WorkerCache()
        self.admit_to_rpc: Callable[[], None] = lambda: None
        """Raises if the caller may not make this server use RPC."""
        self.is_closed = False
        self._database = database
        self.pools = Pools(database)
        self._slow_requests = threading.Semaphore(SLOW_REQUESTS)

    def close(self) -> None:
        self.is_closed = True
        if "commits" in vars(self):
            self.commits.close()
        self.pools.close()

    def read(self, query: Callable[Concatenate[Reader, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        database = self.database
        return self.pools.readers.read(lambda held: query(Reader(held, database, self.memory), *args, **kwargs))

    @contextmanager
    def reading(self) -> Iterator[Reader]:
        """`read`, for work that must not be run twice."""
        database = self.database
        with self.pools.patient_readers.connections.connection() as held:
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

        return self.pools.readers.read(work)

    def read_health(self, query: Callable[[Reader], T]) -> T:
        """`read`, on a connection that is kept for health checks."""
        database = self._bound_database(self.pools.health)
        return self.pools.health.read(lambda held: query(Reader(held, database, self.memory)))

    def write(self, change: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return self.pools.writers.write(lambda held: change(held, *args, **kwargs))

    @property
    def database(self) -> Database:
        return self._bound_database(self.pools.readers)

    def _bound_database(self, pool: Pool) -> Database:
        """A new database learns its network and partition size from the first writer, perhaps after we started."""
        if self._database.network is None and (bound := pool.read(identity)):
            self._database = Database(self._database.url, *bound, self._database.cluster)
        return self._database

    @property
    def network(self) -> Network | None:
        return self.database.network

    @cached_property
    def catalog(self) -> Catalog:
        return load_installation(self.settings.plugins_dir).catalog

    @cached_property
    def commits(self) -> NotificationListener:
        return NotificationListener(self._database, CHANGES_CHANNEL)

    @cached_property
    def signer(self) -> Signer:
        return self.write(server_keys.signer, self.settings)

    @cached_property
    def webhook_box(self) -> SecretBox:
        return server_keys.webhook_box(self.settings)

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
        with ticket.calling_out() if (ticket := current_ticket()) else nullcontext():
            if not self._slow_requests.acquire(timeout=1):
                raise RateLimitedError("too many requests are waiting for another server", {"Retry-After": "1"})
            try:
                yield
            finally:
                self._slow_requests.release()


def backend() -> Backend:
    return cast(Backend, current_app.extensions["lumen"])
