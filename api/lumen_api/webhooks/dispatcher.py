"""Runs the dispatcher, the process that queues and sends webhook deliveries. Several can share one database.

One thread turns the feed into stored deliveries, while an event loop claims those that are due and sends them.
"""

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
from lumen_api.webhooks.expiries import ExpiryQueuer
from lumen_api.webhooks.queueing import Queuer
from lumen_api.webhooks.sending import Sender
from lumen_api.webhooks.subscriptions import SUBSCRIPTIONS_CHANNEL
from lumen_etl.config.settings import Settings
from lumen_etl.errors import StoreError
from lumen_etl.store.access import server_keys
from lumen_etl.store.coverage.progress import CHANGES_CHANNEL
from lumen_etl.store.postgres.notifications import NotificationListener

_log = logging.getLogger(__name__)

_FAST_SECS = 0.25  # An attempt that takes longer releases its slots in the limits that subscriptions share.
_WAIT_SECS = 1  # A claimed delivery that has not got its slots by then is released.
_LEASE_MARGIN_SECS = 3
_BATCH_SECS, _IDLE_SECS = 0.02, 0.5
_FAILURES_BEFORE_PAUSE, _MAX_PAUSE_SECS = 10, 5
_MAX_LOOKUPS = 256
_PRUNE_SECS = 60
_DATABASE_ERRORS = StoreError, psycopg.OperationalError


class _SubscriptionLimiter:
    """Limits one subscription's deliveries: how many are being sent, and how many are claimed (its *window*).

    The window grows while the endpoint answers quickly. Claims pause while it keeps failing.
    """

    def __init__(self, concurrency: int, max_window: int) -> None:
        self.slots = asyncio.Semaphore(concurrency)
        self._min_window, self._max_window = min(concurrency, max_window), max_window
        self.claimed, self._window, self._failures, self._paused_until = 0, self._min_window, 0, 0.0
        self.used_at, self.is_fast = time.monotonic(), True

    @property
    def quota(self) -> int:
        """How many more deliveries may be claimed now."""
        return max(self._window - self.claimed, 0) if time.monotonic() >= self._paused_until else 0

    def record(self, seconds: float, *, failed: bool) -> None:
        """Adjusts the window and the pause after an attempt that took `seconds`."""
        self.used_at, self._failures = time.monotonic(), self._failures + 1 if failed else 0
        self.is_fast = seconds < _FAST_SECS
        # The window may hold only what this endpoint can take well before the claims are released.
        sendable_in_time = int(_WAIT_SECS / 2 / max(seconds, 0.001) * self._min_window)
        self._window = (
            self._min_window
            if failed
            else max(min(self._window + 1, sendable_in_time, self._max_window), self._min_window)
        )
        if (excess := self._failures - _FAILURES_BEFORE_PAUSE) > 0:
            self._paused_until = self.used_at + min(excess / 20, _MAX_PAUSE_SECS)


class _DeliveryLoop:
    """Claims due deliveries and sends them, within limits for each subscription, for each host and overall."""

    def __init__(self, settings: Settings, db: DatabaseAccess, sender: Sender) -> None:
        self._settings, self._db, self._sender = settings, db, sender
        self._concurrency = concurrency = self._settings.webhook_max_concurrent_per_host
        self._limiters: dict[UUID, _SubscriptionLimiter] = defaultdict(
            lambda: _SubscriptionLimiter(concurrency, self._settings.webhook_batch_size)
        )
        self._hosts: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(concurrency))
        self._all_slots = asyncio.Semaphore(self._settings.webhook_max_concurrent_deliveries)
        self._tasks: set[asyncio.Task[None]] = set()
        self._attempts: list[Attempt] = []
        self._database_thread = ThreadPoolExecutor(1)  # Slow DNS lookups can fill the default executor.
        self.wake = asyncio.Event()

    async def run(self, stop: threading.Event) -> None:
        """Sends deliveries until `stop` is set.

        It then waits briefly for those under way, and records their outcomes.
        """
        lease = _WAIT_SECS + self._settings.webhook_total_timeout_secs + _LEASE_MARGIN_SECS
        default_quota = min(self._concurrency, self._settings.webhook_batch_size)
        while not stop.is_set():
            self.wake.clear()
            try:
                await self._record_attempts()
                quotas = {subscription: limiter.quota for subscription, limiter in self._limiters.items()}
                claimed = await self._write(deliveries.claim, quotas, default_quota, lease)
            except _DATABASE_ERRORS as error:
                _log.warning("Deliveries wait for the database: %s", " ".join(str(error).split()))
                claimed = []
            for delivery in claimed:
                self._limiters[delivery.endpoint.subscription].claimed += 1
                self._tasks.add(task := asyncio.create_task(self._deliver(delivery)))
                task.add_done_callback(self._tasks.discard)
            self._drop_idle_limiters()
            await asyncio.sleep(_BATCH_SECS if self._tasks else 0)
            with suppress(TimeoutError):
                await asyncio.wait_for(self.wake.wait(), _IDLE_SECS)
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_WAIT_SECS)
        with suppress(*_DATABASE_ERRORS):
            await self._record_attempts()

    async def _write(self, change: Callable[..., Any], *arguments: Any) -> Any:
        """Returns `change(connection, *arguments)`, which runs on another thread so that the event loop goes on."""
        return await asyncio.wrap_future(self._database_thread.submit(self._db.write, change, *arguments))

    async def _record_attempts(self) -> None:
        """Stores the outcomes collected so far. If that fails, they are kept for the next call."""
        if count := len(self._attempts):
            await self._write(deliveries.record_attempts, self._attempts[:count], self._settings)
            del self._attempts[:count]

    def _drop_idle_limiters(self) -> None:
        since = time.monotonic() - 2 * _MAX_PAUSE_SECS
        for subscription in [
            key for key, limiter in self._limiters.items() if not limiter.claimed and limiter.used_at < since
        ]:
            del self._limiters[subscription]
        if not self._tasks:
            self._hosts.clear()

    async def _deliver(self, delivery: Delivery) -> None:
        """Sends one delivery once it has its slots, and adds the outcome to those that are waiting to be stored."""
        limiter, host = (
            self._limiters[delivery.endpoint.subscription],
            self._hosts[urlsplit(delivery.endpoint.url).netloc],
        )
        loop, taken = asyncio.get_running_loop(), list[asyncio.Semaphore]()

        def release_all_but(count: int) -> None:
            while len(taken) > count:
                taken.pop().release()

        try:
            async with asyncio.timeout(_WAIT_SECS):
                # A slow endpoint takes no shared slots, so it neither waits for them nor keeps them from others.
                for limit in (limiter.slots, host, self._all_slots) if limiter.is_fast else (limiter.slots,):
                    await limit.acquire()
                    taken.append(limit)
        except TimeoutError:
            self._attempts.append(Attempt(delivery, was_sent=False))
        else:
            started, timer = time.monotonic(), loop.call_later(_FAST_SECS, release_all_but, 1)
            result = await self._sender.send(delivery)
            timer.cancel()
            limiter.record(time.monotonic() - started, failed=bool(result.error))
            self._attempts.append(Attempt(delivery, True, result.error))
        finally:
            release_all_but(0)
            limiter.claimed -= 1
            self.wake.set()


def _run_queuer(settings: Settings, db: DatabaseAccess, listener: NotificationListener, stop: threading.Event) -> None:
    """Queues deliveries after each notification until `stop` is set, and deletes old ones now and then."""
    queuer, expiry_queuer, prune_at = Queuer(db), ExpiryQueuer(db), 0.0
    while not stop.is_set():
        seen, has_more = listener.count, False
        try:
            has_more = queuer.advance() | expiry_queuer.advance()
            if time.monotonic() > prune_at and not db.write(deliveries.prune, settings.webhook_delivery_retention_days):
                prune_at = time.monotonic() + _PRUNE_SECS
        except psycopg.errors.ForeignKeyViolation:  # A subscription was deleted meanwhile.
            has_more = True
        except (StoreError, psycopg.Error) as error:
            _log.warning("Queueing waits for the database: %s", " ".join(str(error).split()))
        if not has_more:
            listener.wait(seen, settings.webhook_tick_secs)


async def dispatch(settings: Settings, db: DatabaseAccess, stop: threading.Event) -> None:
    """Queues and sends deliveries until `stop` is set."""
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(_MAX_LOOKUPS))
    async with Sender(settings, server_keys.webhook_box(settings)) as sender:
        delivery_loop = _DeliveryLoop(settings, db, sender)

        def wake_on_new_deliveries(listener: NotificationListener) -> None:
            while not stop.is_set():
                seen = listener.count
                loop.call_soon_threadsafe(delivery_loop.wake.set)
                listener.wait(seen, _IDLE_SECS)

        with (
            closing(NotificationListener(db.database, CHANGES_CHANNEL, SUBSCRIPTIONS_CHANNEL)) as rows,
            closing(NotificationListener(db.database, deliveries.DELIVERIES_CHANNEL)) as queued,
        ):
            threads = asyncio.gather(
                asyncio.to_thread(_run_queuer, settings, db, rows, stop),
                asyncio.to_thread(wake_on_new_deliveries, queued),
            )
            threads.add_done_callback(lambda _: stop.set())
            try:
                await delivery_loop.run(stop)
            finally:
                stop.set()
        await threads


def run(settings: Settings, db: DatabaseAccess) -> None:
    """Runs the dispatcher until SIGINT or SIGTERM."""
    with suppress(ValueError, OSError):  # Each endpoint that hangs holds a few sockets.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    asyncio.run(dispatch(settings, db, stop))
