"""Controls the requests that make this server call another one: Stellar RPC, a mounted instance or a webhook."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from lumen_api.access.shares import current_ticket
from lumen_api.database_access import DatabaseAccess
from lumen_api.http.errors import BadGatewayError, RateLimitedError
from lumen_etl.config.settings import Settings
from lumen_etl.sources.rpc import RpcClient

MAX_OUTBOUND_REQUESTS = 16  # This many requests in each worker may wait for another server at once.


class OutboundLimit:
    """Bounds the requests that wait for another server, so that a server that hangs cannot take every thread."""

    def __init__(self) -> None:
        self._slots = threading.Semaphore(MAX_OUTBOUND_REQUESTS)

    @contextmanager
    def slot(self) -> Iterator[None]:
        """Holds a slot while the block runs. Raises `RateLimitedError` if none comes free within a second."""
        with ticket.calling_out() if (ticket := current_ticket()) else nullcontext():
            if not self._slots.acquire(timeout=1):
                raise RateLimitedError("too many requests are waiting for another server", {"Retry-After": "1"})
            try:
                yield
            finally:
                self._slots.release()


class RpcGateway:
    """Lends the worker's RPC client to requests. `admit` raises if the current caller may not use RPC."""

    def __init__(self, settings: Settings, db: DatabaseAccess, limit: OutboundLimit, admit: Callable[[], None]) -> None:
        self._settings, self._db, self._limit, self._admit = settings, db, limit, admit
        self._client: RpcClient | None = None

    @contextmanager
    def client(self) -> Iterator[RpcClient]:
        """Yields the client and holds an outbound slot. Raises `BadGatewayError` if there is no RPC server to call."""
        self._admit()
        if (network := self._db.identify().network) is None:
            raise BadGatewayError("the database has no network yet; index something, or set NETWORK")
        # The client is made here because it needs the network, which a new database does not have at startup.
        self._client = self._client or RpcClient.of(self._settings, self._settings.rpc_url, network, patient=False)
        if self._client is None:
            raise BadGatewayError("this needs an RPC server, and RPC_URL is not set")
        with self._limit.slot():
            yield self._client
