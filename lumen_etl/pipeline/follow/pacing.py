"""When the follower polls: once a second on average, saved up for the time when a ledger is due."""

import statistics
from collections import deque

_USUAL_WAIT_SECS = 1.0
_SHORTEST_WAIT_SECS = 0.35  # Public servers are reported to refuse three calls a second or more.
_LONGEST_WAIT_SECS = 2.5  # This bounds the delay of a ledger that closes early.
_MAX_SAVED_POLLS = 10
# A ledger is due between these shares of the usual interval.
_DUE_FROM, _DUE_UNTIL = 0.86, 1.5


class Pacer:
    def __init__(self, now: float) -> None:
        self._intervals: deque[float] = deque(maxlen=9)
        self._arrived = self._polled = now
        self._seen_one = False
        self._saved_polls = 1.0

    def ledger_arrived(self, now: float, count: int) -> None:
        if self._seen_one:
            self._intervals.append((now - self._arrived) / count)
        self._arrived, self._seen_one = now, True

    def next_poll(self, now: float) -> float:
        """Call it after each poll, with the time of that poll."""
        earned = (now - self._polled) / _USUAL_WAIT_SECS
        self._saved_polls = min(self._saved_polls + earned - 1, _MAX_SAVED_POLLS)
        self._polled = now
        affordable = (1 - self._saved_polls) * _USUAL_WAIT_SECS
        return now + max(self._ideal_wait(now - self._arrived), affordable)

    def _ideal_wait(self, since_arrival: float) -> float:
        interval = statistics.median(self._intervals or [0])
        if since_arrival >= _DUE_UNTIL * interval:
            return _USUAL_WAIT_SECS
        return min(max(_DUE_FROM * interval - since_arrival, _SHORTEST_WAIT_SECS), _LONGEST_WAIT_SECS)
