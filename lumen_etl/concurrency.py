"""Ordered, bounded fan-out over threads. The kernels, zstd, Polars and libpq all release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ordered_map(function: Callable[[T], R], items: Iterable[T], *, threads: int, ahead: int) -> Generator[R]:
    """`map`, with at most `ahead` results waiting. An error, from `items` too, surfaces in its place in the order."""
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[R]] = deque()
    remaining = iter(items)
    exhausted = False
    try:
        while True:
            while not exhausted and len(pending) < ahead:
                try:
                    pending.append(pool.submit(function, next(remaining)))
                except StopIteration:
                    exhausted = True
                except Exception as error:
                    exhausted = True
                    pending.append(Future())
                    pending[-1].set_exception(error)
            if not pending:
                return
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
