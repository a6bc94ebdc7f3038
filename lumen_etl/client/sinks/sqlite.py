"""A sink in a SQLite file. Its transaction is a sqlite3 connection."""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from lumen_etl.client.errors import SinkError
from lumen_etl.client.sinks.base import CHECKPOINTS, SqlSink, quoted


class SqliteSink(SqlSink):
    _placeholder, _errors = "?", sqlite3.Error
    _lock: sqlite3.Connection | None = None

    def _connect(self) -> bool:
        # An empty database serves as a lock that works on every system, and that a crash frees.
        name = f"{Path(self._database).resolve()}-{hashlib.sha256(self._checkpoint.encode()).hexdigest()[:12]}.lock"
        self._lock = sqlite3.connect(name, timeout=0, isolation_level=None)
        try:
            self._lock.execute("begin exclusive")
        except sqlite3.OperationalError:
            return False
        self._connection = sqlite3.connect(self._database, timeout=60, isolation_level=None)
        self._run(f"create table if not exists {CHECKPOINTS} (id text primary key, cursor text)")
        return True

    def close(self) -> None:
        super().close()
        if self._lock:
            self._lock.close()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        self._run("begin immediate")
        with self._connection:
            self._connection.set_authorizer(_keep_transaction)
            try:
                yield
            finally:
                self._connection.set_authorizer(None)

    def _columns_of(self, table: str) -> dict[str, str]:
        return dict(self._run("select name, upper(type) from pragma_table_info(?)", table).fetchall())

    def _insert(self, table: str, types: dict[str, str], values: list[list[Any]]) -> None:
        names, placeholders = ", ".join(map(quoted, types)), ", ".join("?" * len(types))
        stored = [
            [_stored(value, name, kind) for value in column]
            for (name, kind), column in zip(types.items(), values, strict=True)
        ]
        self._connection.executemany(
            f"insert into {table} ({names}) values ({placeholders}) on conflict do nothing",
            zip(*stored, strict=True),
        )


def _keep_transaction(action: int, *_: Any) -> int:
    """Makes SQLite refuse COMMIT and ROLLBACK, since a handler's commit would store rows without their checkpoint."""
    return sqlite3.SQLITE_DENY if action == sqlite3.SQLITE_TRANSACTION else sqlite3.SQLITE_OK


def _stored(value: Any, name: str, kind: str) -> Any:
    """Converts a value for the SQLite column of this name and declared type, and refuses one that would be rounded."""
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        if "TEXT" not in kind and "CHAR" not in kind:
            raise SinkError(f"SQLite would round {value} in the column {name}; declare that column as TEXT")
        return str(value)
    if isinstance(value, datetime):
        return value.isoformat()
    return msgspec.json.encode(value).decode() if isinstance(value, list | dict) else value
