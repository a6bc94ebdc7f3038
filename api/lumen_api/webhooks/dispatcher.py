"""Queues and sends deliveries. Any number of dispatchers can share a database."""

import asyncio
import logging
import resource
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any
from urllib.parse import urlsplit
from uuid import UUID

import psycopg

from lumen_api.database_access import DatabaseAccess
from lumen_api.webhooks import deliveries
from lumen_api.webhooks.deliveries import Attempt, Delivery
from lumen_api.webhooks.queueing import Queuer
from lumen_api.webhooks.sending import Sender
from lumen_api.webhooks.subscriptions import SUBSCRIPTIONS_CHANNEL
from lumen_etl.config.settings import Settings
from lumen_etl.errors import StoreError
from lumen_etl.store.access import server_keys
from lumen_etl.store.coverage.progress import CHANGES_CHANNEL
from lumen_etl.store.postgres.notifications import NotificationListener

_log = logging.getLogger(__name__)

_PROMPT_SECS = 0.25  # An attempt that takes longer gives up its place in the limits that others share.
_WAIT_SECS = 1  # A claimed delivery that has not had its turn by then is given back.
_LEASE_MARGIN_SECS = 3
_GATHER_SECS, _IDLE_SECS = 0.02, 0.5
_FAILURES_BEFORE_A_REST, _MAX_REST_SECS = 10, 5
_MAX_LOOKUPS = 256
_PRUNE_SECS = 60
_DATABASE_ERRORS = StoreError, psycopg.OperationalError


class _Lane:
    """One subscription's share. It grows while the endpoint is prompt, and rests while it keeps failing."""

    def __init__(self, width: int, most: int) -> None:
        self.turns = asyncio.Semaphore(width)
        self._least, self._most = min(width, most), most
        self.held, self._window, self._failures, self._rests_until = 0, self._least, 0, 0.0
        self.used_at, self.is_prompt = time.monotonic(), True

    @property
    def quota(self) -> int:
        return max(self._window - self.held, 0) if time.monotonic() >= self._rests_until else 0

    def note(self, seconds: float, *, failed: bool) -> None:
        self.used_at, self._failures = time.monotonic(), self._failures + 1 if failed else 0
        self.is_prompt = seconds < _PROMPT_SECS
        fits = int(_WAIT_SECS / 2 / max(seconds, 0.001) * self._least)
        self._window = self._least if failed else max(min(self._window + 1, fits, self._most), self._least)
        if (excess := self._failures - _FAILURES_BEFORE_A_REST) > 0:
            self._rests_until = self.used_at + min(excess / 20, _MAX_REST_SECS)


class _Courier:
    def __init__(self, settings: Settings, db: DatabaseAccess, sender: Sender) -> None:
        self._settings, self._db, self._sender = settings, db, sender
        self._width = width = self._settings.webhook_max_concurrent_per_host
        self._lanes: dict[UUID, _Lane] = defaultdict(lambda: _Lane(width, self._settings.webhook_batch_size))
        self._hosts: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(width))
        self._places = asyncio.Semaphore(self._settings.webhook_max_concurrent_deliveries)
        self._tasks: set[asyncio.Task[None]] = set()
        self._made: list[Attempt] = []
        self._database_thread = ThreadPoolExecutor(1)  # Its own, since slow name lookups can fill the usual ones.
        self.wake = asyncio.Event()

    async def run(self, stop: threading.Event) -> None:
        lease = _WAIT_SECS + self._settings.webhook_total_timeout_secs + _LEASE_MARGIN_SECS
        usual = min(self._width, self._settings.webhook_batch_size)
        while not stop.is_set():
            self.wake.clear()
            try:
                await self._settle()
                quotas = {subscription: lane.quota for subscription, lane in self._lanes.items()}
                claimed = await self._write(deliveries.claim, quotas, usual, lease)
            except _DATABASE_ERRORS as error:
                _log.warning("Deliveries wait for the database: %s", " ".join(str(error).split()))
                claimed = []
            for delivery in claimed:
                self._lanes[delivery.endpoint.subscription].held += 1
                self._tasks.add(task := asyncio.create_task(self._deliver(delivery)))
                task.add_done_callback(self._tasks.discard)
            self._tidy()
            await asyncio.sleep(_GATHER_SECS if self._tasks else 0)
            with suppress(TimeoutError):
                await asyncio.wait_for(self.wake.wait(), _IDLE_SECS)
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_WAIT_SECS)
        with suppress(*_DATABASE_ERRORS):
            await self._settle()

    async def _write(self, change: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.wrap_future(self._database_thread.submit(self._db.write, change, *arguments))

    async def _settle(self) -> None:
        if count := len(self._made):
            await self._write(deliveries.settle, self._made[:count], self._settings)
            del self._made[:count]

    def _tidy(self) -> None:
        since = time.monotonic() - 2 * _MAX_REST_SECS
        for subscription in [key for key, lane in self._lanes.items() if not lane.held and lane.used_at < since]:
            del self._lanes[subscription]
        if not self._tasks:
            self._hosts.clear()

    async def _deliver(self, delivery: Delivery) -> None:
        lane, host = self._lanes[delivery.endpoint.subscription], self._hosts[urlsplit(delivery.endpoint.url).netloc]
        loop, taken = asyncio.get_running_loop(), list[asyncio.Semaphore]()

        def keep_only(count: int) -> None:
            while len(taken) > count:
                taken.pop().release()

        try:
            async with asyncio.timeout(_WAIT_SECS):
                # An endpoint that is slow has no claim on the shared limits, nor a wait for them.
                for limit in (lane.turns, host, self._places) if lane.is_prompt else (lane.turns,):
                    await limit.acquire()
                    taken.append(limit)
        except TimeoutError:
            self._made.append(Attempt(delivery, was_sent=False))
        else:
            started, timer = time.monotonic(), loop.call_later(_PROMPT_SECS, keep_only, 1)
            result = await self._sender.send(delivery)
            timer.cancel()
            lane.note(time.monotonic() - started, failed=bool(result.error))
            self._made.append(Attempt(delivery, True, result.error))
        finally:
            keep_only(0)
            lane.held -= 1
            self.wake.set()


def _queue(settings: Settings, db: DatabaseAccess, notices: NotificationListener, stop: threading.Event) -> None:
    queuer, prune_at = Queuer(db), 0.0
    while not stop.is_set():
        seen, has_more = notices.count, False
        try:
            has_more = queuer.advance()
            if time.monotonic() > prune_at and not db.write(deliveries.prune, settings.webhook_delivery_retention_days):
                prune_at = time.monotonic() + _PRUNE_SECS
        except psycopg.errors.ForeignKeyViolation:  # A subscription was deleted meanwhile.
            has_more = True
        except (StoreError, psycopg.Error) as error:
            _log.warning("Queueing waits for the database: %s", " ".join(str(error).split()))
        if not has_more:
            notices.wait(seen, settings.webhook_tick_secs)


async def dispatch(settings: Settings, db: DatabaseAccess, stop: threading.Event) -> None:
    """Until `stop` is set."""
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(_MAX_LOOKUPS))
    async with Sender(settings, server_keys.webhook_box(settings)) as sender:
        courier = _Courier(settings, db, sender)

        def relay(notices: NotificationListener) -> None:
            while not stop.is_set():
                seen = notices.count
                loop.call_soon_threadsafe(courier.wake.set)
                notices.wait(seen, _IDLE_SECS)

        with (
            closing(NotificationListener(db.database, CHANGES_CHANNEL, SUBSCRIPTIONS_CHANNEL)) as rows,
            closing(NotificationListener(db.database, deliveries.DELIVERIES_CHANNEL)) as queued,
        ):
            threads = asyncio.gather(
                asyncio.to_thread(_queue, settings, db, rows, stop), asyncio.to_thread(relay, queued)
            )
            threads.add_done_callback(lambda _: stop.set())
            try:
                await courier.run(stop)
            finally:
                stop.set()
        await threads


def run(settings: Settings, db: DatabaseAccess) -> None:
    """Until SIGINT or SIGTERM."""
    with suppress(ValueError, OSError):  # Each endpoint that hangs holds a few sockets.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    asyncio.run(dispatch(settings, db, stop))
