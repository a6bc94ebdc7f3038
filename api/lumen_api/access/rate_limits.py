"""Token buckets, kept in PostgreSQL so that they hold across workers and machines."""

import math
import threading
import time

from lumen_api.connections import Pool
from lumen_api.http.errors import RateLimitedError
from lumen_etl.store.postgres.database import Connection, scalar

_REFILLED = "least(%(size)s, held.tokens + extract(epoch from clock_timestamp() - held.counted_at) * %(size)s / 60)"
_TAKE = f"""insert into lumen.buckets as held values (%(name)s, %(size)s - %(count)s, clock_timestamp())
            on conflict (name) do update set tokens = {_REFILLED} - %(count)s, counted_at = clock_timestamp()
            where {_REFILLED} >= %(count)s returning true"""
# A worker takes a hundredth of a second's refill at a time, so a generous limit costs few queries.
_LOTS_PER_MINUTE = 6000
_SWEEP_SECS = 60


class Limiter:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._lock = threading.Lock()
        self._spare: dict[str, int] = {}
        self._swept_at = time.monotonic()

    def spend(self, name: str, per_minute: int) -> None:
        if per_minute <= 0:
            return
        with self._lock:
            if self._spare.get(name):
                self._spare[name] -= 1
                return
        if (taken := self._pool.write(lambda held: self._take(held, name, per_minute))) > 1:
            with self._lock:
                self._spare[name] = self._spare.get(name, 0) + taken - 1

    def _take(self, connection: Connection, name: str, size: int) -> int:
        if time.monotonic() - self._swept_at > _SWEEP_SECS:  # A bucket left for a minute is full, like a new one.
            with self._lock:
                self._swept_at, self._spare = time.monotonic(), {}
            connection.execute(
                """delete from lumen.buckets where name in (select name from lumen.buckets
                   where counted_at < now() - interval '1 minute' for update skip locked)"""
            )
        bucket = {"name": name, "size": float(size)}
        for count in dict.fromkeys((max(size // _LOTS_PER_MINUTE, 1), 1)):
            if scalar(connection, _TAKE, bucket | {"count": count}):
                return count
        left = scalar(connection, f"select {_REFILLED} from lumen.buckets as held where name = %(name)s", bucket) or 0
        wait = max(math.ceil((1 - left) * 60 / size), 1)
        headers = {"Retry-After": str(wait), "X-RateLimit-Limit": str(size), "X-RateLimit-Remaining": "0"}
        raise RateLimitedError(f"over the limit of {size} requests a minute; try again in {wait} s", headers)
