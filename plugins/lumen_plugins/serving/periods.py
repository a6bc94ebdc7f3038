"""Parses the resolution of a chart, and finds the recent days that lists such as the busiest tokens are about."""

from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

from lumen_etl.plugin.api import TableReader

MINUTE, HOUR, DAY = timedelta(minutes=1), timedelta(hours=1), timedelta(days=1)
EARLIEST, LATEST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC)
RESOLUTION_PATTERN = "^([1-9][0-9]{0,3}[mhd]|1w|1M)$"


class Resolution(NamedTuple):
    """The periods that a chart has a point for."""

    every: timedelta | Literal["week", "month"]
    """The argument of `reader.totals`."""
    length: timedelta
    """The length of a period. For a month, it is the average."""

    @classmethod
    def parse(cls, text: str) -> "Resolution":
        """Returns the resolution for text that matches `RESOLUTION_PATTERN`."""
        if text == "1w":
            return cls("week", 7 * DAY)
        if text == "1M":
            return cls("month", 365.25 * DAY / 12)
        length = int(text[:-1]) * {"m": MINUTE, "h": HOUR, "d": DAY}[text[-1]]
        return cls(length, length)

    def start_of(self, moment: datetime) -> datetime:
        """Returns the start of the period that a moment in UTC lies in. A week starts on Monday."""
        if isinstance(self.every, timedelta):
            return moment - (moment - EARLIEST) % self.every
        midnight = moment.replace(hour=0, minute=0, second=0, microsecond=0)
        return midnight - midnight.weekday() * DAY if self.every == "week" else midnight.replace(day=1)

    def end_of(self, moment: datetime) -> datetime:
        """Returns the last second of the period that a moment in UTC lies in."""
        return self.start_of(self.start_of(moment) + 1.5 * self.length) - timedelta(seconds=1)

    @property
    def bucket(self) -> timedelta:
        """The length of the longest stored buckets that the periods can be merged from."""
        is_calendar = isinstance(self.every, str)
        return next(unit for unit in (DAY, HOUR, MINUTE) if is_calendar or not self.length % unit)


def earlier_by(moment: datetime, periods: int, length: timedelta) -> datetime:
    """Returns the moment that many periods earlier, but none before 1970."""
    return moment - min(periods * length, moment - EARLIEST)


def recent_days(reader: TableReader, days: int, *tables: str) -> tuple[datetime, datetime] | None:
    """Returns the start of the first and of the last of the rollups' newest `days` days, or None if they are empty."""
    stored = [table for table in tables if reader.has_table(table)]
    newest = [reader.query(f"select max(bucket) as bucket from {table}")[0]["bucket"] for table in stored]
    if not any(newest):
        return None
    last = max(map(datetime.fromisoformat, filter(None, newest))).replace(hour=0, minute=0)
    return earlier_by(last, days - 1, DAY), last
