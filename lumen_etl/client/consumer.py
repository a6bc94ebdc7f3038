"""Hands the feed's rows to a handler, and keeps the user's database correct through crashes and rewinds.

A *sink* is that database. It commits each batch together with a *checkpoint*, the cursor to resume from.
"""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, cast

from lumen_etl.client.errors import HoleError, RewindError, UsageError
from lumen_etl.client.feed import Feed, first_cursor
from lumen_etl.client.pages import Reading
from lumen_etl.client.sinks.base import Sink, SqlSink
from lumen_etl.client.transport import Observer
from lumen_etl.formats.cursors import ANY_DATABASE, Cursor
from lumen_etl.formats.feed import LedgerRange, PageProgress, Rewind, Row

HEALTHY_SECS = 120
_POLL_SECS = 25


class _RowList:
    """The field `Batch.rows`. It takes any sequence, and makes it a list when a handler first reads it."""

    def __get__(self, batch: "Batch | None", owner: type) -> list[Row]:
        if batch is None:
            raise AttributeError  # This tells `dataclass` that the field has no default.
        if not isinstance(rows := vars(batch)["rows"], list):
            rows = vars(batch)["rows"] = list(rows)
        return rows

    def __set__(self, batch: "Batch", rows: Sequence[Row]) -> None:
        vars(batch)["rows"] = rows


@dataclass(frozen=True)
class Batch:
    """The rows that a handler gets at one time, with the transaction to store them in."""

    rows: list[Row]
    if not TYPE_CHECKING:
        rows = _RowList()
    cursor: str | None
    """The checkpoint that commits with these rows."""
    transaction: Any
    """The sink's connection, or None without a sink."""
    sink: Sink | None = field(repr=False)

    def insert(self, table: str, rows: list[Row] | None = None) -> None:
        """Stores the batch's rows, or the given ones, in a table of the sink.

        Only the fields that the table has columns for are stored, and duplicates are ignored.
        """
        if self.sink is None:
            raise UsageError("`insert` needs a sink")
        if rows is None:
            # The built-in sinks read columns, so rows that no handler has looked at need never become dicts.
            rows = vars(self)["rows"] if isinstance(self.sink, SqlSink) else self.rows
        self.sink.insert(table, rows)


@dataclass(frozen=True)
class Progress:
    """How far a consumer has read."""

    cursor: str | None = None
    rows: int = 0
    """The number of rows handled since the consumer started."""
    scanned_ledger: int | None = None
    tip_ledger: int | None = None
    hole: LedgerRange | None = None
    skipped: tuple[LedgerRange, ...] = ()
    """The ledgers that the newest page passed over, because the operator skipped them."""

    @property
    def lag(self) -> int:
        return max((self.tip_ledger or 0) - (self.scanned_ledger or 0), 0)


Handler = Callable[[Batch], object]


class Consuming(Reading, total=False):
    """The options of `consume`, beside those that choose the rows."""

    on: Mapping[str, Handler]
    """A handler for each label, called in this order."""
    sink: Sink
    cursor: str | None
    """Overrides the sink's checkpoint."""
    from_ledger: int
    """Where to start if there is no checkpoint."""
    to_ledger: int
    tail: bool
    """Whether to wait for new rows, which is the default. If not, it returns once caught up, and raises at a hole."""
    limit: int
    max_rollback_depth: int
    on_rewind: Callable[[int, str | None], object]
    on_progress: Callable[[Progress], object]
    on_error: Observer
    stop: threading.Event


class Consumer:
    """Reads the feed and calls the handlers, from `run` until it is stopped or has caught up."""

    def __init__(self, feed: Feed, on_batch: Handler | None, options: Consuming) -> None:
        self._feed, self._on_batch, self._options = feed, on_batch, options
        self._sink, self._on = options.get("sink"), options.get("on", {})
        self._stop = options.get("stop") or threading.Event()
        self._start = first_cursor(options.get("cursor"), options.get("from_ledger"))
        self._last_page_at = -float("inf")
        self.progress = Progress()
        if not on_batch and not self._on:
            raise UsageError("give a handler: `on_batch`, or `on`")
        if self._on and (unmatched := self._on.keys() ^ options.get("filters", {}).keys()):
            raise UsageError(f"the label {min(unmatched)} must be in both `filters` and `on`")

    @property
    def is_healthy(self) -> bool:
        """Whether a page has arrived lately, even an empty one."""
        return time.monotonic() - self._last_page_at < HEALTHY_SECS

    def stop(self) -> None:
        """Asks the consumer to stop after it has committed the current batch."""
        self._stop.set()

    def run(self) -> Progress:
        with self._running():
            self._follow()
        return self.progress

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Opens the sink, sets the cursor to start from, and makes SIGTERM stop the consumer, for the block's
        duration.
        """
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                previous = signal.signal(signal.SIGTERM, lambda *_: self.stop())
                stack.callback(signal.signal, signal.SIGTERM, previous)
            checkpoint = stack.enter_context(closing(self._sink)).open() if self._sink else None
            self.progress = Progress(self._options.get("cursor") or checkpoint or self._start)
            yield

    @property
    def _cursor_after_full_rewind(self) -> str | None:
        """The cursor to read from after a rewind to the feed's start.

        It is the user's `from_ledger`, if they gave one. A cursor that the server issued is no longer valid by then.
        """
        try:
            return self._start if self._start and Cursor.parse(self._start).database == ANY_DATABASE else None
        except ValueError as error:
            raise UsageError(str(error)) from error

    def _follow(self) -> None:
        """Reads pages from the current cursor on, committing each batch and applying each rewind."""
        wait = _POLL_SECS if self._options.get("tail", True) else 0
        pages = self._feed.pages(
            self.progress.cursor, self._cursor_after_full_rewind, wait, self._stop, self._options.get("on_error")
        )
        with closing(pages):
            for page, rows in pages:
                if page.rewind:
                    self._roll_back(page.rewind, page.next_cursor)
                elif rows or page.next_cursor != self.progress.cursor:
                    with self._committing(page.next_cursor) as transaction:
                        self._hand_over(rows, page.next_cursor, transaction)
                self._report_page(page, len(rows))
                if page.hole and not wait:
                    raise HoleError.stopped_at(page.hole, page.hole_reason)

    def _committing(self, cursor: str | None) -> Any:
        """Returns a context that yields the sink's transaction, and commits it with this checkpoint."""
        return self._sink.commit(cursor) if self._sink else nullcontext()

    def _hand_over(self, rows: Sequence[Row], cursor: str | None, transaction: Any) -> None:
        """Calls the main handler with a batch of the rows, and each label's handler with those that have its label."""
        batch = Batch(cast(list[Row], rows), cursor, transaction, self._sink)
        if self._on_batch and rows:
            self._on_batch(batch)
        for label, handler in self._on.items():
            if labelled := [row for row in batch.rows if label in row["labels"]]:
                handler(replace(batch, rows=labelled))

    def _report_page(self, page: PageProgress, row_count: int) -> None:
        rows, skipped = self.progress.rows + row_count, tuple(page.skipped)
        self._report(Progress(page.next_cursor, rows, page.scanned_ledger, page.tip_ledger, page.hole, skipped))

    def _report(self, progress: Progress) -> None:
        self.progress, self._last_page_at = progress, time.monotonic()
        if on_progress := self._options.get("on_progress"):
            on_progress(progress)

    def _roll_back(self, rewind: Rewind, cursor: str | None) -> None:
        """Removes the rewound rows from the sink, or raises RewindError if the options do not allow that."""
        ledger, depth, on_rewind = rewind.ledger, rewind.depth, self._options.get("on_rewind")
        if self._sink.append_only if self._sink else not on_rewind:
            raise RewindError(ledger, depth, "the sink is append-only" if self._sink else "give `sink` or `on_rewind`")
        if depth > self._options.get("max_rollback_depth", 1000):
            raise RewindError(ledger, depth, f"to roll them back, run again with max_rollback_depth={depth}")
        if self._sink:
            self._sink.roll_back(ledger, cursor)
        if on_rewind:
            on_rewind(ledger, cursor)
