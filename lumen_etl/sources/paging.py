"""Sizes pages to what a server can bear."""

import time

_QUICK_SECS = 1.0
_CEILING_LASTS_SECS = 600


class PageSize:
    """Doubles after a quick, full page. After a refusal it halves, and stays below that for a while."""

    def __init__(self, start: int, most: int) -> None:
        self.value = start
        self._most = self._ceiling = most
        self._refused_at = 0.0

    def served(self, size: int, seconds: float, *, room: int | None = None) -> None:
        """`room` is the most items like these that a page should hold."""
        if time.monotonic() - self._refused_at > _CEILING_LASTS_SECS:
            self._ceiling = self._most
        grown = 2 * size if size >= self.value and seconds < _QUICK_SECS else self.value
        self.value = max(min(grown, self._ceiling, room or self._most), 1)

    def refused(self, size: int) -> None:
        self.value = self._ceiling = max(min(size // 2, self.value), 1)
        self._refused_at = time.monotonic()
