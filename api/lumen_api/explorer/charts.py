"""Lays out the bars of the explorer's charts, in a box 100 wide and 100 high that the page stretches."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.plugin.api.display import Bar, Chart
from lumen_etl.plugin.api.listings import Row

MAX_BARS = 120
_STEPS = {"1m": timedelta(minutes=1), "1h": timedelta(hours=1), "1d": timedelta(days=1), "1w": timedelta(weeks=1)}
_PERIODS = {"1m": "a minute", "1h": "an hour", "1d": "a day", "1w": "a week"}
_MIN_WIDTH = 0.4
_MIN_SLOTS = 12  # With fewer buckets than this, the bars keep their width and leave the left side empty.


def coverage_bars(ranges: Ranges, whole: Span) -> list[Bar]:
    """Returns a bar for each range, placed within `whole`. One ledger among millions is still wide enough to see."""
    bars = []
    for span in ranges:
        width = max(100 * span.size / whole.size, _MIN_WIDTH)
        bars.append(Bar(min(100 * (span.first - whole.first) / whole.size, 100 - width), width, 100, str(span)))
    return bars


def activity_chart(buckets: Sequence[Row], resolution: str) -> Chart | None:
    """Returns a chart of the newest event counts, or None if there are none.

    `buckets` are the rows of the stats query, newest first. `resolution` is `1m`, `1h`, `1d`, `1w` or `ledger`.
    """
    if not buckets:
        return None
    step = _STEPS.get(resolution)

    def slot(bucket: Row) -> float:
        """Returns a number that grows by one from each bucket to the next possible one."""
        if step is None:
            return int(bucket["bucket"])
        return datetime.fromisoformat(bucket["bucket"]).timestamp() / step.total_seconds()

    def label(bucket: Row) -> str:
        start: str = bucket["bucket"]
        return start[: 16 if resolution in ("1m", "1h") else 10] if step else f"Ledger {start}"

    newest = slot(buckets[0])
    shown = [bucket for bucket in buckets if newest - slot(bucket) < MAX_BARS]
    slots, highest = newest - slot(shown[-1]) + 1, max(bucket["count"] for bucket in shown)
    width = 100 / max(slots, _MIN_SLOTS)
    bars = [
        Bar(
            x=100 - (newest - slot(bucket) + 0.9) * width,
            width=0.8 * width,
            height=max(100 * bucket["count"] / highest, 1),
            label=f"{label(bucket)}: {bucket['count']:,}",
        )
        for bucket in shown
    ]
    return Chart(
        f"Events {_PERIODS.get(resolution, 'a ledger')}",
        top=f"{highest:,}",
        bottom="0",
        left=label(shown[-1]) if slots >= _MIN_SLOTS else "",
        right=label(shown[0]),
        bars=bars,
    )
