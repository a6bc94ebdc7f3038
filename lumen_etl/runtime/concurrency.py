"""Maps a function over items on several threads, in order and with bounded memory.

Threads are enough to use every core, because the Numba kernels, zstd, Polars and libpq all release the GIL.
"""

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
    """Yields `function(item)` for each item in order, computing at most `ahead` results before they are needed.

    An error from the function or from `items` is raised after the results that precede it. With `wait`, closing the
    generator waits for the calls that have started.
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
    """Yields all that `function(item)` yields, for each item in order, with the options of `ordered_map`.

    If the function fails, the results that it had already yielded are passed on before its error is raised.
    """

    def collect(item: T) -> tuple[list[R], Exception | None]:
        results: list[R] = []
        try:
            results.extend(function(item))
        except Exception as error:
            return results, error
        return results, None

    with closing(ordered_map(collect, items, threads=threads, ahead=ahead)) as outcomes:
        for results, error in outcomes:
            yield from results
            if error:
                raise error
