"""The `Client` class, through which programs read the REST routes and the feed.

The *feed* is every row of some tables in chain order. A *cursor* is a place in it. A *rewind* tells a reader that rows
which it has already received were rewritten.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, Self, Unpack, cast

from lumen_etl.client.consumer import Consumer, Consuming, Handler, Progress
from lumen_etl.client.dumps import DumpFile, Replayer
from lumen_etl.client.errors import CancelledError, HoleError, RewindError
from lumen_etl.client.feed import Feed, first_cursor
from lumen_etl.client.pages import Reading, parameters_of
from lumen_etl.client.rest import Rest
from lumen_etl.client.streams import Subscriber
from lumen_etl.client.transport import Observer, Transport
from lumen_etl.client.trust import Trust
from lumen_etl.formats.feed import LedgerRange, Page, Rewind, Row


class Client(Rest):
    """A connection to one Lumen ETL server. Close it, or use it in a `with` block."""

    def __init__(
        self,
        url: str = "http://127.0.0.1:8080",
        token: str | None = None,
        *,
        timeout: float = 30,
        retry_delay: float = 1,
        strict: bool = False,
        public_key: str | None = None,
    ) -> None:
        """`token` defaults to LUMEN_TOKEN. `strict` requires signatures, and `public_key` pins their key."""
        self._transport = Transport(url, token, timeout, retry_delay)
        self._trust = Trust(self._transport, public_key, strict=strict)

    def close(self) -> None:
        self._transport.http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _feed(self, reading: Reading, **bounds: Any) -> Feed:
        """Returns the feed with these reading options. `bounds` adds `to_ledger` and `limit`."""
        return Feed(self._transport, self._trust, parameters_of(reading) | bounds)

    def _feed_to_consume(self, options: Consuming) -> Feed:
        """Returns the feed that a consumer's options describe, leaving out those that concern only the consumer."""
        consumer_options = Consuming.__optional_keys__ - Reading.__optional_keys__
        reading = cast(Reading, {name: value for name, value in options.items() if name not in consumer_options})
        return self._feed(reading, to_ledger=options.get("to_ledger"), limit=options.get("limit"))

    def page(
        self,
        cursor: str | None = None,
        *,
        from_ledger: int | None = None,
        to_ledger: int | None = None,
        limit: int | None = None,
        wait: float = 0,
        **reading: Unpack[Reading],
    ) -> Page:
        """Returns one page of the feed, without retrying. `wait` is how many seconds to wait for a row."""
        return self._feed(reading, to_ledger=to_ledger, limit=limit).page(first_cursor(cursor, from_ledger), wait)

    def walk(
        self,
        cursor: str | None = None,
        *,
        from_ledger: int | None = None,
        to_ledger: int | None = None,
        limit: int | None = None,
        stop: threading.Event | None = None,
        on_error: Observer | None = None,
        on_skipped: Callable[[LedgerRange], object] | None = None,
        **reading: Unpack[Reading],
    ) -> Iterator[Row]:
        """Yields the rows of a range of ledgers in chain order, and by default all that exist now.

        If it ends without an error, it has yielded every row. Ledgers that the operator skipped raise HoleError,
        unless `on_skipped` is given.
        """
        feed, stop = self._feed(reading, to_ledger=to_ledger, limit=limit), stop or threading.Event()
        with closing(feed.pages(first_cursor(cursor, from_ledger), None, 0, stop, on_error)) as pages:
            for page, rows in pages:
                if page.rewind:
                    raise RewindError(page.rewind.ledger, page.rewind.depth, "walk that range again")
                for ledgers in page.skipped:
                    if not on_skipped:
                        raise HoleError(
                            ledgers.from_ledger, ledgers.to_ledger, "were skipped; `on_skipped` passes them"
                        )
                    on_skipped(ledgers)
                yield from rows
                scanned = page.scanned_ledger or 0
                if page.hole:
                    raise HoleError.stopped_at(page.hole, page.hole_reason)
                if not page.has_more and to_ledger and scanned < to_ledger:
                    raise HoleError(scanned + 1, to_ledger)
                if not page.has_more:
                    return
        raise CancelledError("the walk was stopped before its end")

    def consumer(self, on_batch: Handler | None = None, **options: Unpack[Consuming]) -> Consumer:
        """Returns a consumer that does what `consume` does when it is run. Another thread can watch or stop it."""
        return Consumer(self._feed_to_consume(options), on_batch, options)

    def consume(self, on_batch: Handler | None = None, **options: Unpack[Consuming]) -> Progress:
        """Hands each batch of rows to the handler, inside the sink's transaction."""
        return self.consumer(on_batch, **options).run()

    def replay(
        self,
        dumps: str,
        on_batch: Handler | None = None,
        *,
        on_file: Callable[[DumpFile], object] | None = None,
        credentials: bool = False,
        verify: bool = True,
        **options: Unpack[Consuming],
    ) -> Progress:
        """Does what `consume` does, but reads history from the dumps at this path or URL first.

        `credentials` signs requests to a cloud store. `verify` checks the signature of the dump's manifest.
        """
        feed = self._feed_to_consume(options)
        return Replayer(feed, str(dumps), on_file, on_batch, options, signed=credentials, verify=verify).run()

    def subscribe(
        self,
        on_row: Callable[[Row], object],
        cursor: str | None = None,
        *,
        stop: threading.Event | None = None,
        on_error: Callable[[BaseException], object] | None = None,
        on_rewind: Callable[[Rewind], object] | None = None,
        on_skipped: Callable[[LedgerRange], object] | None = None,
        **reading: Unpack[Reading],
    ) -> str | None:
        """Calls `on_row` for each new row until `stop` is set, and returns the cursor reached.

        An exception from `on_row` is raised here. If `on_error` is given, it gets the exception and the row is
        delivered again.
        """
        subscriber = Subscriber(
            self._feed(reading), on_row, cursor, stop or threading.Event(), on_error, on_rewind, on_skipped
        )
        subscriber.run()
        return subscriber.cursor
