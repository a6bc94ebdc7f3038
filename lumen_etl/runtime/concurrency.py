"""Ordered, bounded fan-out over threads. The kernels, zstd, Polars and libpq all release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ordered_map(
    function: Callable[[T], R], items: Iterable[T], *, threads: int, ahead: int, wait: bool = False
) -> Generator[R]:
    """`map`, with at most `ahead` results waiting. An error, from `items` too, surfaces in its place in the order.

    With `wait`, closing it waits for the calls that have started.
    """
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
        pool.shutdown(wait=wait, cancel_futures=True)


def ordered_flat_map(
    function: Callable[[T], Iterable[R]], items: Iterable[T], *, threads: int, ahead: int
) -> Generator[R]:
    """`ordered_map` for a function that yields. What it yielded before an error is passed on first."""

    def settle(item: T) -> tuple[list[R], Exception | None]:
        results: list[R] = []
        try:
            results.extend(function(item))
        except Exception as error:
            return results, error
        return results, None

    with closing(ordered_map(settle, items, threads=threads, ahead=ahead)) as outcomes:
        for results, error in outcomes:
            yield from results
            if error:
                raise error
