"""Decides when the follower next asks the RPC server for a new ledger.

It polls once a second on average. It polls less just after a ledger has closed, and spends the polls that it saved
around the time when the next ledger is due, so that it sees that ledger sooner.
"""

import statistics
from collections import deque

_USUAL_WAIT_SECS = 1.0
_SHORTEST_WAIT_SECS = 0.35  # Public servers are reported to refuse three calls a second or more.
_LONGEST_WAIT_SECS = 2.5  # This bounds the delay of a ledger that closes early.
_MAX_SAVED_POLLS = 10
# The next ledger is due between these multiples of the median interval, counted from the last ledger.
_DUE_FROM, _DUE_UNTIL = 0.86, 1.5


class Pacer:
    """Schedules polls from the intervals between recent ledgers. All times are seconds of a monotonic clock."""

    def __init__(self, now: float) -> None:
        self._intervals: deque[float] = deque(maxlen=9)
        self._arrived_at = self._polled_at = now
        self._has_seen_ledger = False
        self._saved_polls = 1.0

    def ledger_arrived(self, now: float, count: int) -> None:
        """Records that the poll at `now` found `count` new ledgers."""
        if self._has_seen_ledger:
            self._intervals.append((now - self._arrived_at) / count)
        self._arrived_at, self._has_seen_ledger = now, True

    def next_poll(self, now: float) -> float:
        """Returns the time of the next poll. Call it once after each poll, with the time of that poll."""
        earned = (now - self._polled_at) / _USUAL_WAIT_SECS
        self._saved_polls = min(self._saved_polls + earned - 1, _MAX_SAVED_POLLS)
        self._polled_at = now
        shortest_affordable_wait = (1 - self._saved_polls) * _USUAL_WAIT_SECS
        return now + max(self._ideal_wait(now - self._arrived_at), shortest_affordable_wait)

    def _ideal_wait(self, since_arrival: float) -> float:
        """Returns the wait that would see the next ledger soonest, whether or not enough polls are saved for it."""
        interval = statistics.median(self._intervals or [0])
        if since_arrival >= _DUE_UNTIL * interval:
            return _USUAL_WAIT_SECS
        return min(max(_DUE_FROM * interval - since_arrival, _SHORTEST_WAIT_SECS), _LONGEST_WAIT_SECS)
