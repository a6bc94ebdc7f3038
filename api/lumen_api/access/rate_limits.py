"""Limits request rates with token buckets, which are kept in PostgreSQL so that all workers and machines share them."""

import math
import threading
import time

from lumen_api.connections import Pool
from lumen_api.http.errors import RateLimitedError
from lumen_etl.store.postgres.database import Connection, scalar

_REFILLED = "least(%(size)s, bucket.tokens + extract(epoch from clock_timestamp() - bucket.counted_at) * %(size)s / 60)"
_TAKE = f"""insert into lumen.buckets as bucket values (%(name)s, %(size)s - %(count)s, clock_timestamp())
            on conflict (name) do update set tokens = {_REFILLED} - %(count)s, counted_at = clock_timestamp()
            where {_REFILLED} >= %(count)s returning true"""
# A worker takes a hundredth of a second's refill at a time, so a generous limit costs few queries.
_BATCHES_PER_MINUTE = 6000
_SWEEP_SECS = 60


class RateLimiter:
    """Takes tokens from the buckets in batches, and keeps those that are left over for this worker's next requests."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._lock = threading.Lock()
        self._spare: dict[str, int] = {}
        self._swept_at = time.monotonic()

    def spend(self, name: str, per_minute: int) -> None:
        """Uses one token of the bucket `name`, or raises `RateLimitedError`. A `per_minute` of 0 means no limit."""
        if per_minute <= 0:
            return
        with self._lock:
            if self._spare.get(name):
                self._spare[name] -= 1
                return
        if (taken := self._pool.write(lambda connection: self._take(connection, name, per_minute))) > 1:
            with self._lock:
                self._spare[name] = self._spare.get(name, 0) + taken - 1

    def _take(self, connection: Connection, name: str, size: int) -> int:
        """Takes a batch of tokens, or failing that one, and returns how many. Raises if the bucket is empty.

        `size` is both the bucket's capacity and what it regains in a minute.
        """
        if time.monotonic() - self._swept_at > _SWEEP_SECS:
            # A bucket that has been idle for a minute is full, just like a new one, so it can be deleted.
            with self._lock:
                self._swept_at, self._spare = time.monotonic(), {}
            connection.execute(
                """delete from lumen.buckets where name in (select name from lumen.buckets
                   where counted_at < now() - interval '1 minute' for update skip locked)"""
            )
        bucket = {"name": name, "size": float(size)}
        for count in dict.fromkeys((max(size // _BATCHES_PER_MINUTE, 1), 1)):
            if scalar(connection, _TAKE, bucket | {"count": count}):
                return count
        left = scalar(connection, f"select {_REFILLED} from lumen.buckets as bucket where name = %(name)s", bucket) or 0
        wait = max(math.ceil((1 - left) * 60 / size), 1)
        headers = {"Retry-After": str(wait), "X-RateLimit-Limit": str(size), "X-RateLimit-Remaining": "0"}
        raise RateLimitedError(f"over the limit of {size} requests a minute; try again in {wait} s", headers)
