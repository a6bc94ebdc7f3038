"""Reads a contract's event counts from the hidden rollup that has them by hour and by day, for the `stats` route."""

from datetime import UTC, datetime, timedelta
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from lumen_api.reader import Reader
from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.store.coverage import headers
from lumen_etl.store.coverage.records import ALL_LEDGERS, read_pruned, unmerged_ledgers
from lumen_etl.store.postgres.database import scalar
from lumen_etl.store.read.fetching import fetch_whole
from lumen_etl.store.rollups.statements import coarse_name
from lumen_etl.store.schema.tables import EVENT_COUNTS, MAX_COUNTED_NAME_CHARS

_HOUR, _DAY, _INSTANT = timedelta(hours=1), timedelta(days=1), timedelta(microseconds=1)
_EARLIEST, _LATEST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)

# Whole days come from the coarse totals, and the hours on either side of them from the hourly ones.
_COUNTS = """
select date_trunc('{unit}', bucket)::text, {name}, sum(events)::int8, date_trunc('{unit}', bucket) from (
    select bucket, event_name, events from lumen_rows."{hourly}"
    where contract_id = %s and bucket >= %s and bucket < %s
    union all
    select bucket, event_name, events from lumen_rows."{daily}"
    where "$grain" = 'day' and contract_id = %s and bucket >= %s and bucket < %s
    union all
    select bucket, event_name, events from lumen_rows."{hourly}"
    where contract_id = %s and bucket >= %s and bucket < %s
) as counted group by 4, 1, 2 order by 4 desc limit %s"""


class HourlyCounts(NamedTuple):
    """The counts of all the events in some whole hours."""

    ledgers: Span
    """The ledgers that closed in those hours."""
    counts: list[tuple[Any, ...]]
    """Each is a bucket's start as text, an event's name or an empty string, and a number of events."""


def read(
    reader: Reader, contract: str, span: Span, unit: str, *, by_name: bool, max_buckets: int, max_counts: int
) -> HourlyCounts | None:
    """Returns the counts by `unit` of the whole hours within a span, or of the newest of them if they are too many.

    Returns None if the rollup cannot answer. It may be waiting for a recount, or have cut an event's name short.
    """
    if (usable := _usable_ledgers(reader, span)) is None:
        return None
    start, end = _whole_hours(reader, usable)
    if start >= end:
        return None
    first_day, end_of_days = _start_of(start + _DAY - _HOUR, _DAY), _start_of(end, _DAY)
    if unit == "hour" or first_day >= end_of_days:
        first_day = end_of_days = end
    periods = [contract, start, first_day, contract, first_day, end_of_days, contract, end_of_days, end]
    limit = max_counts if by_name else max_buckets
    tables = {"hourly": EVENT_COUNTS.name, "daily": coarse_name(EVENT_COUNTS)}
    query = _COUNTS.format(**tables, unit=unit, name="event_name" if by_name else "''::text")
    found = fetch_whole(reader.connection, query, [*periods, limit + 1])
    buckets = [list(rows) for _, rows in groupby(found, itemgetter(0))]
    # The last bucket may lack some names if the query reached its limit.
    kept = buckets[: min(max_buckets, len(buckets) - (len(found) > limit))]
    if len(kept) < len(buckets):
        if not kept:
            return None
        start = kept[-1][0][3]
    counts = [row[:3] for rows in kept for row in rows]
    if any(len(name) >= MAX_COUNTED_NAME_CHARS for _, name, _ in counts):
        return None
    first, last = headers.ledgers_between(reader.connection, start, end - _INSTANT)
    return HourlyCounts(Span(max(first or span.first, usable.first), min(last or span.last, span.last)), counts)


def _usable_ledgers(reader: Reader, span: Span) -> Span | None:
    """Returns the end of the span for which the rollup counts just the stored events, or None if there is none.

    The rollup also counts what retention has dropped, which `stats` does not.
    """

    def read_unusable() -> tuple[Ranges, Ranges]:
        connection = reader.connection
        if not scalar(connection, "select true from lumen.tables where name = %s", [EVENT_COUNTS.name]):
            return Ranges([ALL_LEDGERS]), Ranges()
        return unmerged_ledgers(connection, EVENT_COUNTS), read_pruned(connection, EVENT_COUNTS.name).stored_for_any

    queued, pruned = reader.cached("uncounted ledgers", read_unusable)
    first = max([span.first, *(piece.last + 1 for piece in (queued | pruned) & Ranges([span]))])
    return Span(first, span.last) if first <= span.last else None


def _whole_hours(reader: Reader, span: Span) -> tuple[datetime, datetime]:
    """Returns the start and the end of the hours in which only ledgers of the span can have closed."""
    start, end = _EARLIEST, _LATEST
    if span.first > ALL_LEDGERS.first:
        query = "select closed_at from lumen.ledgers where sequence >= %s order by sequence limit 1"
        start = _start_of(scalar(reader.connection, query, [span.first]) or _LATEST, _HOUR) + _HOUR
    if span.last < ALL_LEDGERS.last:
        query = "select closed_at from lumen.ledgers where sequence <= %s order by sequence desc limit 1"
        end = _start_of(scalar(reader.connection, query, [span.last]) or _EARLIEST, _HOUR)
    return start, end


def _start_of(moment: datetime, length: timedelta) -> datetime:
    """Returns the start of the UTC hour or day that a moment lies in."""
    return moment - (moment - _EARLIEST) % length
