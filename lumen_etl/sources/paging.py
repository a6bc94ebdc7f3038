"""Adapts the size of RPC pages to what a server can deliver."""

import time

_QUICK_SECS = 1.0
_CEILING_LASTS_SECS = 600


class PageSize:
    """The number of items to ask for next, in `value`.

    It doubles after a quick, full page. After a refusal it halves, and does not grow past that for ten minutes.
    """

    def __init__(self, start: int, maximum: int) -> None:
        self.value = start
        self._maximum = self._ceiling = maximum
        self._refused_at = 0.0

    def served(self, size: int, seconds: float, *, room: int | None = None) -> None:
        """Records that a page of `size` items arrived in `seconds`. `room` caps the next page, for large items."""
        if time.monotonic() - self._refused_at > _CEILING_LASTS_SECS:
            self._ceiling = self._maximum
        grown = 2 * size if size >= self.value and seconds < _QUICK_SECS else self.value
        self.value = max(min(grown, self._ceiling, room or self._maximum), 1)

    def refused(self, size: int) -> None:
        """Records that a page of `size` items was too much for the server."""
        self.value = self._ceiling = max(min(size // 2, self.value), 1)
        self._refused_at = time.monotonic()
