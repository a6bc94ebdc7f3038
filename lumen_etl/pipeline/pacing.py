"""When the follower polls: often around the time a ledger is due, seldom otherwise."""

from collections import deque

_AVERAGE_PER_SEC = 3.5
_SAVED_POLLS = 40
_EAGER_SECS, _IDLE_SECS = 0.07, 0.5
_OVERDUE_SECS = 30


class Pacer:
    def __init__(self, now: float) -> None:
        self._intervals: deque[float] = deque(maxlen=8)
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
        until_due = self._arrived + min(self._intervals, default=0) - 2 * _EAGER_SECS - now
        wait = min(max(until_due, _EAGER_SECS), _IDLE_SECS) if until_due > -_OVERDUE_SECS else _IDLE_SECS
        return now + max(wait, (1 - self._credit) / _AVERAGE_PER_SEC)
