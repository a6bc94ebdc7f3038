"""The interface of a sink, and the part of its implementation that is the same for any SQL database.

A sink commits rows together with a *checkpoint*, the feed cursor to resume from. A *fold* is a table of running
totals, such as balances, whose rows belong to no single ledger.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from lumen_etl.client.columns import ColumnRows
from lumen_etl.client.errors import SinkError
from lumen_etl.formats.feed import Row

Undo = Callable[[Any, int], object]
"""Undoes folds. It gets the sink's connection and the first rewound ledger, before that ledger's rows are deleted."""

CHECKPOINTS = "lumen_checkpoints"
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,62}")


class Sink(Protocol):
    append_only: bool

    def open(self) -> str | None:
        """Locks the checkpoint for this writer alone and returns its cursor. Raises SinkError if another has it."""

    def commit(self, cursor: str | None) -> AbstractContextManager[Any]:
        """Yields a transaction, which commits together with the cursor unless the block raises."""

    def insert(self, table: str, rows: Sequence[Row]) -> None:
        """Inserts rows inside `commit`. A row that breaks a unique key is left out."""

    def roll_back(self, ledger: int, cursor: str | None) -> None:
        """Undoes folds, deletes the rows of this ledger and later ones, and sets the cursor, in one transaction."""

    def close(self) -> None: ...


def quoted(name: str, parts: int = 1) -> str:
    """Quotes an SQL name of up to `parts` dotted parts, and refuses any name that is not a plain identifier."""
    pieces = name.split(".", parts - 1)
    if not all(map(_NAME.fullmatch, pieces)):
        raise SinkError(f"{name!r} is not a plain SQL name")
    return ".".join(f'"{piece}"' for piece in pieces)


class SqlSink(ABC):
    """A sink in an SQL database. A subclass supplies the connection, transactions and inserts."""

    _placeholder: str
    _errors: type[Exception]
    _connection: Any = None

    def __init__(
        self,
        database: str,
        checkpoint: str,
        tables: Sequence[str],
        *,
        ledger_column: str = "ledger",
        on_rollback: Undo | None = None,
        append_only: bool = False,
    ) -> None:
        """Makes a sink for these `tables`, which must exist and whose rows each belong to one ledger.

        Leave out tables of running totals, and correct those in `on_rollback`.
        """
        if not tables or isinstance(tables, str):
            raise SinkError("`tables` must be a list of one or more tables")
        self._database, self._checkpoint, self._on_rollback = str(database), checkpoint, on_rollback
        self._tables, self._ledger_column = {name: quoted(name, 2) for name in tables}, ledger_column
        self._ledger = quoted(ledger_column)
        self._columns: dict[str, dict[str, str]] = {}
        self.append_only = append_only

    @abstractmethod
    def _connect(self) -> bool:
        """Connects, creates the table of checkpoints, and tells whether this writer got the checkpoint's lock."""

    @abstractmethod
    def _transaction(self) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def _columns_of(self, table: str) -> dict[str, str]:
        """Returns the type of each of a table's columns by name, or nothing if there is no such table."""

    @abstractmethod
    def _insert(self, table: str, types: dict[str, str], values: list[list[Any]]) -> None:
        """Inserts rows, given the type of each column by name, and each of those columns' values."""

    def _run(self, statement: str, *parameters: object) -> Any:
        """Runs a statement with `?` for each parameter, and turns the database's errors into SinkError."""
        try:
            return self._connection.execute(statement.replace("?", self._placeholder), parameters)
        except self._errors as error:
            raise SinkError(f"the sink's database failed: {error}") from error

    def open(self) -> str | None:
        """Connects, locks the checkpoint, checks that each table has the ledger column, and returns the cursor."""
        try:
            is_alone = self._connect()
        except (self._errors, OSError) as error:
            raise SinkError(f"cannot open the sink's database: {error}") from error
        if not is_alone:
            self.close()
            raise SinkError(f"another consumer is writing with the checkpoint {self._checkpoint!r}")
        self._columns = {name: self._columns_of(name) for name in self._tables}
        for name, columns in self._columns.items():
            if self._ledger_column not in columns:
                self.close()
                raise SinkError(f"there is no table {name} with a column {self._ledger_column}")
        row = self._run(f"select cursor from {CHECKPOINTS} where id = ?", self._checkpoint).fetchone()
        return row[0] if row else None

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    @contextmanager
    def commit(self, cursor: str | None) -> Iterator[Any]:
        with self._transaction():
            yield self._connection
            upsert = f"insert into {CHECKPOINTS} values (?, ?) on conflict (id) do update set cursor = excluded.cursor"
            self._run(upsert, self._checkpoint, cursor)

    def insert(self, table: str, rows: Sequence[Row]) -> None:
        if table not in self._tables:
            raise SinkError(f"{table} is not one of the sink's tables, so a rewind would leave its rows behind")
        if rows:
            types = self._columns[table]
            if isinstance(rows, ColumnRows):
                columns = {name: rows.column(name) for name in types if rows.has_column(name)}
            else:
                columns = {name: [row.get(name) for row in rows] for name in types if any(name in row for row in rows)}
            if self._ledger_column not in columns:
                raise SinkError(f"the rows for {table} have no {self._ledger_column}")
            self._insert(self._tables[table], {name: types[name] for name in columns}, list(columns.values()))

    def roll_back(self, ledger: int, cursor: str | None) -> None:
        with self.commit(cursor) as connection:
            if self._on_rollback:
                self._on_rollback(connection, ledger)
            for table in reversed(self._tables.values()):  # A later table may refer to an earlier one.
                self._run(f"delete from {table} where {self._ledger} >= ?", ledger)
