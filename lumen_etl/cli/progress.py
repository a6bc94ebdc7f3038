"""Shows the progress of a backfill, a rebuild or an extract on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
_LINE_EVERY_SECS = 10


class _ReportsProgress(Protocol):
    on_progress: Callable[[int, int], None]


@contextmanager
def showing_progress(pipeline: _ReportsProgress, total: int) -> Iterator[None]:
    """Shows the pipeline's progress through `total` ledgers: as a bar on a terminal, or else a line every 10 s."""
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("ledgers, {task.description},"),
        TimeRemainingColumn(),
        "left",
    )
    with Progress(
        *columns, console=console, refresh_per_second=4, speed_estimate_period=180, disable=not console.is_terminal
    ) as bar:
        task, started = bar.add_task("starting", total=total), time.monotonic()
        events_so_far, last_line = 0, started

        def advance(ledgers: int, events: int) -> None:
            nonlocal events_so_far, last_line
            events_so_far, now = events_so_far + events, time.monotonic()
            done = min(int(bar.tasks[0].completed) + ledgers, total)
            rate = f"{done / (now - started):,.0f} ledgers/s, {events_so_far / (now - started):,.0f} events/s"
            bar.update(task, completed=done, description=rate if done < total else "indexing")
            if bar.disable and now - last_line > _LINE_EVERY_SECS:
                console.print(
                    f"{done:,}/{total:,} ledgers, {rate}, {(total - done) * (now - started) / done:,.0f} s left"
                )
                last_line = now

        pipeline.on_progress = advance
        yield
