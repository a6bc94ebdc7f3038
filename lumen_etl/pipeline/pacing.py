"""When the follower polls: often around the time a ledger is due, seldom otherwise, and within a budget."""

import statistics
from collections import deque

_AVERAGE_PER_SEC = 3.8
_SAVED_POLLS, _SHORT_OF_POLLS = 40, 10
# Waits around the expected close and away from it, and the same two when saved polls run short.
_WAITS_SECS, _THRIFTY_WAITS_SECS = (0.06, 0.5), (0.12, 0.75)
_OVERDUE_SECS = 30


class Pacer:
    def __init__(self, now: float) -> None:
        self._intervals: deque[float] = deque(maxlen=9)
        self._arrived = self._polled = now
        self._seen_one = False
        self._credit = 0.0

    def ledger_arrived(self, now: float, count: int) -> None:
        if self._seen_one:
            self._intervals.append((now - self._arrived) / count)
        self._arrived, self._seen_one = now, True

    def next_poll(self, now: float) -> float:
        """Call it after each poll, with the time of that poll."""
        self._credit = min(self._credit + (now - self._polled) * _AVERAGE_PER_SEC - 1, _SAVED_POLLS)
        self._polled = now
        eager, idle = _WAITS_SECS if self._credit > _SHORT_OF_POLLS else _THRIFTY_WAITS_SECS
        until_due = self._arrived + 0.85 * statistics.median(self._intervals or [0]) - now
        wait = min(max(until_due, eager), idle) if until_due > -_OVERDUE_SECS else idle
        return now + max(wait, (1 - self._credit) / _AVERAGE_PER_SEC)
