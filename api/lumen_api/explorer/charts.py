"""Prepares the explorer's charts: the data that charts.js draws, the chart of events, and the bars of coverage."""

from datetime import datetime, timedelta
from itertools import islice
from typing import NamedTuple

from lumen_api.queries import stats
from lumen_api.reader import Reader
from lumen_etl.chain.ranges import Span
from lumen_etl.plugin.api import Chart, Row, Series, format_number, format_time
from lumen_etl.store.coverage.records import ALL_LEDGERS
from lumen_etl.store.schema.tables import EVENTS, TableSpec

_MAX_BARS = 120
_CHART_SEGMENTS = 12  # This is about a week, for a contract that is always busy.
_MAX_STRIPES, _MIN_STRIPE_PERCENT = 300, 0.4


class _Resolution(NamedTuple):
    name: str
    step: timedelta
    title: str
    max_ledgers: int
    """The longest history that is drawn at this resolution."""


_RESOLUTIONS = (
    _Resolution("1m", timedelta(minutes=1), "Events a minute", 1_400),
    _Resolution("1h", timedelta(hours=1), "Events an hour", 80_000),
    _Resolution("1d", timedelta(days=1), "Events a day", 1_800_000),
    _Resolution("1w", timedelta(weeks=1), "Events a week", ALL_LEDGERS.size),
)


def for_browser(chart: Chart) -> Row:
    """Returns a chart as charts.js takes it. `readouts` has the names and values to show for each of its times."""
    times = [format_time(time) for time in chart.times]
    shown_chars = 10 if chart.step >= timedelta(days=1) else 16 if chart.step >= timedelta(minutes=1) else 19
    return {
        "times": times,
        "stepMs": chart.step.total_seconds() * 1000,
        "series": [{"style": series.style, "values": list(series.values)} for series in chart.series],
        "readouts": [
            [("", time[:shown_chars]), *(pair for series in chart.series for pair in _readout(series, index))]
            for index, time in enumerate(times)
        ],
    }


def _readout(series: Series, index: int) -> list[tuple[str, str]]:
    value = series.values[index]
    if series.style == "candles":
        return list(zip(("Open", "High", "Low", "Close"), map(format_number, value), strict=True))
    if series.labels:
        return [(series.name, series.labels[index])]
    return [(series.name, f"{value:,}" if isinstance(value, int) else format_number(value))]


def events_chart(reader: Reader, contract: str) -> Chart | None:
    """Returns a chart of the contract's events in its newest segments, or None if it has no events."""
    newest = list(islice(reader.pager.spans_with_rows(EVENTS.name, contract, ALL_LEDGERS), _CHART_SEGMENTS + 1))
    if not (shown := newest[:_CHART_SEGMENTS]):
        return None
    span = Span(shown[-1].first, shown[0].last)
    resolution = next(one for one in _RESOLUTIONS if span.size <= one.max_ledgers)
    filters = stats.StatsFilters.model_validate({"resolution": resolution.name, "from_ledger": span.first})
    listing = stats.stats(reader, contract, filters)
    # Counting that stopped short of the contract's start has only part of its oldest bucket.
    is_cut = listing.extra["has_more"] or newest != shown
    buckets = (listing.rows[:-1] if is_cut else listing.rows)[:_MAX_BARS][::-1]
    times = [datetime.fromisoformat(bucket["bucket"]) for bucket in buckets]
    counts = Series("Events", [bucket["count"] for bucket in buckets])
    return Chart(resolution.title, times, [counts], resolution.step) if buckets else None


class Stripe(NamedTuple):
    """One range of ledgers in a bar of coverage. `left` and `width` are percentages of the bar."""

    state: str
    left: float
    width: float
    ledgers: Span


class CoverageBar(NamedTuple):
    """A table's ranges of ledgers, placed among all the ledgers that the database knows, and their totals."""

    stripes: tuple[Stripe, ...]
    held: int
    missing: int


def coverage_bar(reader: Reader, spec: TableSpec) -> CoverageBar:
    whole, status = reader.list_coverage(EVENTS.name, None).ledgers, reader.status(spec)
    by_state = {"held": status.states.held, "skipped": status.states.skipped, "gap": status.gaps}
    stripes = []
    for state, ranges in by_state.items():
        for span in islice(ranges, _MAX_STRIPES):
            if whole:
                width = max(100 * span.size / whole.size, _MIN_STRIPE_PERCENT)  # One ledger must be wide enough to see.
                left = min(100 * (span.first - whole.first) / whole.size, 100 - width)
                stripes.append(Stripe(state, round(left, 3), round(width, 3), span))
    return CoverageBar(tuple(stripes), status.states.held.size, status.gaps.size)
