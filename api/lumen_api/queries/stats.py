"""Counts a contract's events by period or by ledger. A *segment* is one PostgreSQL partition of the events table."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from lumen_api.http.parameters import LedgerBounds, Time
from lumen_api.http.replies import Listing
from lumen_api.queries import hourly_counts
from lumen_api.reader import Reader
from lumen_etl.chain.ranges import Span
from lumen_etl.store.coverage import headers
from lumen_etl.store.read.fetching import fetch_whole
from lumen_etl.store.read.selection import Selection
from lumen_etl.store.schema.tables import EVENTS

MAX_SECS, MAX_BUCKETS = 3, 10_000
_MAX_COUNTS = 100_000  # A contract can give each event a name of its own.
_UNITS = {"1m": "minute", "1h": "hour", "1d": "day", "1w": "week", "1M": "month"}
_WINDOWS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_LONGEST_WINDOW = timedelta(days=36_500)

_CountPiece = Callable[[], list[tuple[Any, ...]]]


class StatsFilters(LedgerBounds):
    resolution: Literal["1m", "1h", "1d", "1w", "1M", "hour", "day"] | None = None
    """`1d` unless this or `bucket` is given."""
    bucket: Literal["hour", "day", "ledger"] | None = None
    window: Annotated[str, Field(pattern=r"^[1-9][0-9]{0,6}[mhdw]$")] | None = None
    """How far to look back from now, such as `12h`."""
    since: Time | None = Field(None, alias="from")
    until: Time | None = Field(None, alias="to")
    group_by: Literal["event_name"] | None = None

    @model_validator(mode="after")
    def _apply_window(self) -> Self:
        if self.since and self.until and self.since > self.until:
            raise ValueError("from is after to")
        if self.window:
            start = datetime.now(UTC) - min(
                timedelta(**{_WINDOWS[self.window[-1]]: int(self.window[:-1])}), _LONGEST_WINDOW
            )
            self.since = max(start, self.since or start)
        return self

    @property
    def unit(self) -> str:
        """The size of a bucket: `ledger`, or a unit of PostgreSQL's `date_trunc`."""
        chosen = self.resolution or self.bucket or "day"
        return _UNITS.get(chosen, chosen)


def stats(reader: Reader, contract: str, filters: StatsFilters) -> Listing:
    """Returns the number of events in each bucket, newest first.

    Past MAX_SECS or MAX_BUCKETS it stops between two pieces, and `next_to_ledger` says where to continue.
    """
    selection = Selection(EVENTS, contract)
    selection.narrow(filters.from_ledger, filters.to_ledger)
    selection.narrow(*headers.ledgers_between(reader.connection, filters.since, filters.until))
    buckets: dict[Any, Counter[str]] = defaultdict(Counter)
    deadline, span, next_to_ledger = time.monotonic() + MAX_SECS, selection.span, None
    counts = 0
    for piece, count_piece in _pieces(reader, contract, span, filters) if span.size > 0 else ():
        if buckets and (time.monotonic() > deadline or len(buckets) >= MAX_BUCKETS or counts >= _MAX_COUNTS):
            span, next_to_ledger = Span(piece.last + 1, span.last), piece.last
            break
        for bucket, name, count in count_piece():
            counts += name not in buckets[bucket]
            buckets[bucket][name] += count
    rows = [
        {"bucket": str(bucket), "count": names.total(), **({"breakdown": dict(names)} if filters.group_by else {})}
        for bucket, names in sorted(buckets.items(), reverse=True)
    ]
    totals = {"total": sum(names.total() for names in buckets.values())}
    bounded = bool(filters.since) or filters.from_ledger is not None
    coverage = reader.list_coverage(EVENTS.name, contract, span, bounded_below=bounded)
    return Listing(
        rows, None, coverage, totals | {"has_more": next_to_ledger is not None, "next_to_ledger": next_to_ledger}
    )


def _pieces(reader: Reader, contract: str, span: Span, filters: StatsFilters) -> Iterator[tuple[Span, _CountPiece]]:
    """Yields the pieces of a span, newest first, each with a function that returns its counts as `_count` does.

    Whole hours are read from the rollup. The rest is counted from the events, a segment at a time.
    """

    def from_events(ledgers: Span) -> Iterator[tuple[Span, _CountPiece]]:
        for segment in reader.pager.spans_with_rows(EVENTS.name, contract, ledgers) if ledgers.size > 0 else ():
            yield segment, partial(_count, reader, contract, segment, filters)

    hours = None
    if filters.unit not in ("ledger", "minute"):
        hours = hourly_counts.read(
            reader,
            contract,
            span,
            filters.unit,
            by_name=bool(filters.group_by),
            max_buckets=MAX_BUCKETS,
            max_counts=_MAX_COUNTS,
        )
    if hours is None:
        yield from from_events(span)
        return
    yield from from_events(Span(hours.ledgers.last + 1, span.last))
    yield hours.ledgers, lambda: hours.counts
    yield from from_events(Span(span.first, hours.ledgers.first - 1))


def _count(reader: Reader, contract: str, span: Span, filters: StatsFilters) -> list[tuple[Any, ...]]:
    """Returns (bucket, event name, count) for the contract's events in `span`.

    Without `group_by` the name is empty, which lets PostgreSQL answer from the index alone.
    """
    bucket = "ledger" if filters.unit == "ledger" else f"date_trunc('{filters.unit}', closed_at)::text"
    query = f"""select {bucket}, name, sum(events)::int8 from
                (select ledger, {"coalesce(event_name, '')" if filters.group_by else "''"} as name, count(*) as events
                 from lumen_rows.events where contract_id = %s and ledger between %s and %s group by 1, 2) as counted
                join lumen.ledgers on sequence = ledger and sequence between %s and %s group by 1, 2"""
    return reader.cached(
        (query, contract, span), lambda: fetch_whole(reader.connection, query, [contract, *span, *span])
    )
