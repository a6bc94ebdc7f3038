"""Fetches rows up to a size in bytes. A limit on their number is not enough, since one row can be hundreds of kB."""

from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any, cast

import msgspec

from lumen_etl.errors import LumenError
from lumen_etl.store.postgres.database import Connection

Row = tuple[Any, ...]

MAX_PAGE_BYTES = 4_000_000
MAX_LIST_BYTES = 8_000_000  # This is the limit for a list that has no cursor, and so must be whole.
_ROWS_PER_CHUNK = 32
_encode = msgspec.msgpack.Encoder().encode


class TooLargeError(LumenError):
    """A list could neither fit in a reply nor stop with a cursor."""

    def __init__(self) -> None:
        super().__init__(
            f"the rows asked for are over {MAX_LIST_BYTES // 10**6} MB; ask for fewer, or page with `after`"
        )


class RowBuffer:
    """Collects the rows of a page until their size reaches a limit, and then sets `is_full`.

    Two sets of rows are read but are not on the page: the `skipped` ones of an offset, and the `served` ones that an
    earlier page gave. Of the first `skipped` rows it keeps only the ledger and position. It always has room for two
    rows after both sets: one for the page, and one to show that there are more. `can_stop` says whether the page may
    end early with a cursor; if not, the limit is higher and reaching it is an error.
    """

    def __init__(self, *, skipped: int = 0, served: int = 0, can_stop: bool = True) -> None:
        self.rows: list[Row] = []
        self.size = 0
        self.is_full = False
        self._skipped, self._before_page, self._can_stop = skipped, skipped + served, can_stop
        self._max_size = MAX_PAGE_BYTES if can_stop else MAX_LIST_BYTES

    def add(self, rows: list[Row]) -> None:
        """Appends rows until the buffer is full, and drops the rest."""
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
            if self.size > self._max_size and len(self.rows) >= self._before_page + 2:
                self.is_full = True
                return

    def fetch(self, connection: Connection, query: str, parameters: Any) -> None:
        """Adds a query's rows as they arrive, and cancels the query once the buffer is full."""
        stream = connection.cursor().stream(query, parameters, binary=True, size=_ROWS_PER_CHUNK)
        with closing(cast(Generator[Row, None, None], stream)):
            while not self.is_full and (chunk := list(islice(stream, _ROWS_PER_CHUNK))):
                self.add(chunk)

    def page_length(self, limit: int) -> int:
        """Returns how many rows the page can have, which is fewer than `limit` if the buffer filled up first.

        Raises TooLargeError if it did, and the page may not end early.
        """
        if not self.is_full or (room := len(self.rows) - self._before_page - 1) >= limit:
            return limit
        if not self._can_stop:
            raise TooLargeError
        return room


def fetch_whole(connection: Connection, query: str, parameters: Sequence[Any] | dict[str, Any]) -> list[Row]:
    """Returns every row of a query. Raises TooLargeError if they are too large for one reply."""
    found = RowBuffer(can_stop=False)
    found.fetch(connection, query, parameters)
    if found.is_full:
        raise TooLargeError
    return found.rows
