"""Runs a small query that is repeated often, as a prepared statement and through libpq directly.

For a page of 50 rows, psycopg's cursor costs as much as the rows do: it looks up each column's loader anew, and gives
up the GIL several times. Here a statement keeps its loaders, and the whole round trip is one call.
"""

import re
from itertools import count
from typing import Any, NamedTuple

from psycopg import errors, pq
from psycopg.abc import Transformer as Loaders
from psycopg.adapt import PyFormat, Transformer

from lumen_etl.store.postgres.database import Connection

MAX_STATEMENTS = 100  # For each connection. The oldest makes way for a new one.
_ATTRIBUTE = "lumen_statements"
_PLACEHOLDER = re.compile("%[s%]")
_SUCCESSES = (pq.ExecStatus.TUPLES_OK, pq.ExecStatus.COMMAND_OK)


class _Statement(NamedTuple):
    name: bytes
    loaders: Loaders


def fetch_prepared(connection: Connection, query: str, parameters: list[Any]) -> list[tuple[Any, ...]]:
    """Returns all the rows of a query with `%s` placeholders. The connection must be in autocommit mode."""
    with connection.lock:
        # The statements are kept on the connection, so that they go when it does.
        if (statements := getattr(connection, _ATTRIBUTE, None)) is None:
            setattr(connection, _ATTRIBUTE, statements := _Statements(connection))
        try:
            return statements.fetch(query, parameters)
        except errors.InvalidSqlStatementName:  # After a rollback, psycopg deallocates every statement of the session.
            statements.forget()
            return statements.fetch(query, parameters)


class _Statements:
    """The statements that are prepared on one connection."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._dumpers = connection, Transformer(connection)
        self._prepared: dict[tuple[str, Any], _Statement] = {}
        self._numbers = count()

    def forget(self) -> None:
        self._prepared.clear()

    def fetch(self, query: str, parameters: list[Any]) -> list[tuple[Any, ...]]:
        dumpers = self._dumpers
        values: Any = dumpers.dump_sequence(parameters, [PyFormat.AUTO] * len(parameters))
        name, loaders = self._prepared.get((query, dumpers.types)) or self._prepare(query, dumpers.types)
        result = self._connection.pgconn.exec_prepared(name, values, dumpers.formats, pq.Format.BINARY)
        loaders.set_pgresult(self._checked(result), set_loaders=False)
        rows = loaders.load_rows(0, result.ntuples, tuple)
        loaders.set_pgresult(None, set_loaders=False)  # This frees the result.
        return rows

    def _prepare(self, query: str, types: tuple[int, ...] | None) -> _Statement:
        pgconn, numbers = self._connection.pgconn, count(1)
        if len(self._prepared) >= MAX_STATEMENTS:
            oldest = self._prepared.pop(next(iter(self._prepared)))
            self._checked(pgconn.exec_(b"deallocate " + oldest.name))
        name, loaders = b"lumen_%d" % next(self._numbers), Transformer(self._connection)
        numbered = _PLACEHOLDER.sub(lambda match: "%" if match[0] == "%%" else f"${next(numbers)}", query)
        self._checked(pgconn.prepare(name, numbered.encode(self._connection.info.encoding), types))
        loaders.set_pgresult(self._checked(pgconn.describe_prepared(name)), format=pq.Format.BINARY)
        self._prepared[query, types] = statement = _Statement(name, loaders)
        return statement

    def _checked(self, result: pq.abc.PGresult) -> pq.abc.PGresult:
        """Returns a successful result, and raises for any other what psycopg would raise."""
        if result.status in _SUCCESSES:
            return result
        if self._connection.closed:
            raise errors.OperationalError(result.get_error_message())
        raise errors.error_from_result(result, self._connection.info.encoding)
