"""The geometry of the charts, in a box 100 wide and 100 high that the page stretches."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from fractions import Fraction
from typing import NamedTuple

from lumen_api.explorer.spelling import decimals_of, symbol, when
from lumen_api.http.replies import Row
from lumen_etl.chain.ranges import Ranges, Span

STEPS = {"1m": timedelta(minutes=1), "1h": timedelta(hours=1), "1d": timedelta(days=1), "1w": timedelta(weeks=1)}
MAX_BARS = 120
_LEAST_WIDTH = 0.4


class Bar(NamedTuple):
    x: float
    width: float
    height: float
    label: str


@dataclass(frozen=True)
class Chart:
    title: str
    top: str
    bottom: str
    left: str
    right: str
    bars: Sequence[Bar] = ()
    points: str = ""


def pieces(ranges: Ranges, whole: Span) -> list[Bar]:
    """For a coverage bar. One ledger among millions still shows."""
    widths = ((span, max(100 * span.size / whole.size, _LEAST_WIDTH)) for span in ranges)
    return [
        Bar(min(100 * (s.first - whole.first) / whole.size, 100 - width), width, 100, str(s)) for s, width in widths
    ]


def activity(buckets: Sequence[Row], resolution: str) -> Chart | None:
    """From `stats`, newest first. A `resolution` that is not in STEPS means by ledger."""
    if not buckets:
        return None
    step = STEPS.get(resolution)
    starts = [
        datetime.fromisoformat(b["bucket"]).timestamp() / step.total_seconds() if step else int(b["bucket"])
        for b in buckets
    ]
    shown = [(start, bucket) for start, bucket in zip(starts, buckets, strict=True) if starts[0] - start < MAX_BARS]
    slots, highest = shown[0][0] - shown[-1][0] + 1, max(bucket["count"] for _, bucket in shown)
    width = 100 / max(slots, 12)

    def label(bucket: Row) -> str:
        return bucket["bucket"][: 16 if resolution in ("1m", "1h") else 10] if step else f"Ledger {bucket['bucket']}"

    bars = [
        Bar(
            100 - (starts[0] - start + 0.9) * width,
            0.8 * width,
            max(100 * b["count"] / highest, 1),
            f"{label(b)}: {b['count']:,}",
        )
        for start, b in shown
    ]
    unit = {"1m": "minute", "1h": "hour", "1d": "day", "1w": "week"}.get(resolution, "ledger")
    return Chart(
        f"Events a {unit}".replace("a hour", "an hour"),
        f"{highest:,}",
        "0",
        label(shown[-1][1]) * (slots >= 12),
        label(shown[0][1]),
        bars,
    )


def prices(swaps: Sequence[Row], tokens: Mapping[str, Row]) -> Chart | None:
    """Of the pair that these swaps, newest first, trade most."""
    priced = [
        s
        for s in swaps[::-1]
        if s["sell_token"] and s["buy_token"] and min(int(s["sell_amount"]), int(s["buy_amount"])) > 0
    ]
    pairs = Counter(tuple(sorted((swap["sell_token"], swap["buy_token"]))) for swap in priced)
    if not pairs:
        return None
    base, quote = sorted(pairs.most_common(1)[0][0], key=lambda token: tokens.get(token, {}).get("asset") != "native")
    scale = Fraction(10 ** (decimals_of(tokens.get(base)) or 0), 10 ** (decimals_of(tokens.get(quote)) or 0))
    series = []
    for swap in priced:
        amounts = {swap["sell_token"]: int(swap["sell_amount"]), swap["buy_token"]: int(swap["buy_amount"])}
        if amounts.keys() == {base, quote}:
            series.append((float(Fraction(amounts[quote], amounts[base]) * scale), swap))
    if len(series) < 2:
        return None
    low, high = min(price for price, _ in series), max(price for price, _ in series)
    heights = [95 - 90 * (price - low) / (high - low) if high > low else 50 for price, _ in series]
    return Chart(
        f"Price of {symbol(tokens.get(base))} in {symbol(tokens.get(quote))}, by swap",
        f"{high:.5g}",
        f"{low:.5g}",
        when(series[0][1]["ledger_closed_at"]),
        when(series[-1][1]["ledger_closed_at"]),
        points=" ".join(f"{100 * n / (len(series) - 1):.2f},{y:.2f}" for n, y in enumerate(heights)),
    )
