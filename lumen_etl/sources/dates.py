"""Turns `--from` and `--to` into ledgers."""

import math
import re
from bisect import bisect_left
from datetime import UTC, date, datetime, time
from functools import cache

from lumen_etl.chain.ranges import FIRST_LEDGER, LAST_LEDGER, Span
from lumen_etl.errors import ConfigError
from lumen_etl.sources.choice import Sources

_LEDGER = re.compile(r"[0-9]{1,12}|[0-9]{1,3}([,_][0-9]{3})+")
_YEAR_FIRST = re.compile(r"([0-9]{4})[-/.]([0-9]{1,2})[-/.]([0-9]{1,2})(?:[T ]+(.+))?")


def parse_bound(text: str, *, is_end: bool) -> int | datetime:
    """Parses a ledger number or a time, which is in UTC unless it says otherwise.

    A date alone means the start of that day, or its end if `is_end`.
    """
    text = text.strip()
    if _LEDGER.fullmatch(text):
        if not 0 <= (ledger := int(re.sub("[,_]", "", text))) <= LAST_LEDGER:
            raise ConfigError(f"ledger {text} is past the limit of {LAST_LEDGER}")
        return ledger
    if not (match := _YEAR_FIRST.fullmatch(text.upper())):
        raise ConfigError(f"{text!r} is not a ledger number, or a date with the year first, such as 2026-06-19")
    try:
        clock = time.max if is_end else time.min
        if match[4]:
            clock = time.fromisoformat(match[4].replace("UTC", "Z").replace(" ", ""))
        return datetime.combine(date(*map(int, match.group(1, 2, 3))), clock, clock.tzinfo or UTC)
    except ValueError as error:
        raise ConfigError(f"{text!r} is not a valid time: {error}") from None


def resolve_span(sources: Sources, start: int | datetime, end: int | datetime) -> Span:
    """Returns the ledgers between two bounds. A time is found by binary search, since close intervals vary."""
    extent = cache(sources.extent)

    def first_after(timestamp: float) -> int:
        if (available := extent()) is None:
            raise ConfigError("this source cannot be listed, so it cannot be searched by date; give ledger numbers")
        ledgers = range(available.first, available.last + 1)
        return available.first + bisect_left(
            ledgers, True, key=lambda ledger: (sources.header(ledger).close_time or 0) > timestamp
        )

    first = start if isinstance(start, int) else first_after(math.ceil(start.timestamp()) - 1)
    last = end if isinstance(end, int) else first_after(end.timestamp()) - 1
    first = max(first, FIRST_LEDGER)
    if first > last:
        raise ConfigError(f"there is no ledger from {start} to {end}; check the order of --from and --to")
    return Span(first, last)
