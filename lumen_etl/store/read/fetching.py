"""Fetches rows up to a size in bytes. A limit on their number is not enough, since one can be hundreds of kB."""

from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any, cast

import msgspec

from lumen_etl.errors import LumenError
from lumen_etl.store.postgres.database import Connection

Row = tuple[Any, ...]

MAX_PAGE_BYTES = 4_000_000
MAX_LIST_BYTES = 8_000_000  # For a list that has no cursor, and so must be whole.
_ROWS_PER_CHUNK = 32
_encode = msgspec.msgpack.Encoder().encode


class TooLargeError(LumenError):
    """A list could neither fit in a reply nor stop with a cursor."""

    def __init__(self) -> None:
        super().__init__(
            f"the rows asked for are over {MAX_LIST_BYTES // 10**6} MB; ask for fewer, or page with `after`"
        )


class RowBuffer:
    """Takes rows until it is full. Of the first `skipped`, it keeps only the ledger and position.

    It always has room for two rows after those and the `served` ones: a page's one row, and the proof of more.
    """

    def __init__(self, *, skipped: int = 0, served: int = 0, can_stop: bool = True) -> None:
        self.rows: list[Row] = []
        self.size = 0
        self.is_full = False
        self._skipped, self._passed, self._can_stop = skipped, skipped + served, can_stop
        self._max_size = MAX_PAGE_BYTES if can_stop else MAX_LIST_BYTES

    def add(self, rows: list[Row]) -> None:
        if (to_skip := self._skipped - len(self.rows)) > 0:
            self.rows += (row[:2] for row in rows[:to_skip])
            rows = rows[to_skip:]
        if (size := self.size + len(_encode(rows))) <= self._max_size:
            self.rows += rows
            self.size = size
            return
        for row in rows:
            self.rows.append(row)
            self.size += len(_encode(row))
            if self.size > self._max_size and len(self.rows) >= self._passed + 2:
                self.is_full = True
                return

    def fetch(self, connection: Connection, query: str, parameters: Any) -> None:
        """Adds a query's rows as they arrive, and cancels it once full."""
        stream = connection.cursor().stream(query, parameters, binary=True, size=_ROWS_PER_CHUNK)
        with closing(cast(Generator[Row, None, None], stream)):
            while not self.is_full and (chunk := list(islice(stream, _ROWS_PER_CHUNK))):
                self.add(chunk)

    def fitting(self, limit: int) -> int:
        """Returns how many rows the page can have, which is fewer than `limit` if the buffer filled up first."""
        if not self.is_full or (fitting := len(self.rows) - self._passed - 1) >= limit:
            return limit
        if not self._can_stop:
            raise TooLargeError
        return fitting


def fetch_whole(connection: Connection, query: str, parameters: Sequence[Any] | dict[str, Any]) -> list[Row]:
    """Returns every row of a query, unless they are too large for one reply."""
    found = RowBuffer(can_stop=False)
    found.fetch(connection, query, parameters)
    if found.is_full:
        raise TooLargeError
    return found.rows
