"""A sink in PostgreSQL. Its transaction is a psycopg connection."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import msgspec
import psycopg

from lumen_etl.client.sinks.base import CHECKPOINTS, SqlSink, quoted
from lumen_etl.formats.feed import Row


class PostgresSink(SqlSink):
    _placeholder, _errors = "%s", psycopg.Error

    def _connect(self) -> bool:
        self._connection = psycopg.connect(self._database, autocommit=True)
        with self._transaction():
            self._run("select pg_advisory_xact_lock(hashtextextended(?, 0))", CHECKPOINTS)
            if not self._columns_of(CHECKPOINTS):
                self._run(f"create table {CHECKPOINTS} (id text primary key, cursor text)")
        lock = f"select pg_try_advisory_lock(hashtextextended(?, '{CHECKPOINTS}'::regclass::oid::int8))"
        return bool(self._run(lock, self._checkpoint).fetchone()[0])

    def _transaction(self) -> AbstractContextManager[Any]:
        return self._connection.transaction()  # type: ignore[no-any-return]

    def _columns_of(self, table: str) -> dict[str, str]:
        query = """select attname::text, atttypid::regtype::text from pg_attribute
                   where attrelid = to_regclass(?) and attnum > 0 and not attisdropped and attgenerated = ''"""
        return dict(self._run(query, quoted(table, 2)).fetchall())

    def _insert(self, table: str, columns: dict[str, str], rows: Sequence[Row]) -> None:
        """Inserts the rows by COPY, or one by one if some of them are duplicates."""
        values = [[row.get(name) for row in rows] for name in columns]
        for column, kind in zip(values, columns.values(), strict=True):
            if kind in ("json", "jsonb"):
                column[:] = [None if value is None else msgspec.json.encode(value).decode() for value in column]
            elif kind == "timestamp with time zone":  # Formatting a time is slow, and a ledger's rows share theirs.
                texts = {value: value and str(value) for value in set(column)}
                column[:] = map(texts.__getitem__, column)
        target, cursor = f"{table} ({', '.join(map(quoted, columns))})", self._connection.cursor()
        try:
            with self._transaction(), cursor.copy(f"copy {target} from stdin") as copy:
                for row in zip(*values, strict=True):
                    copy.write_row(row)
        except psycopg.errors.UniqueViolation:  # COPY is many times quicker, but cannot leave a row out.
            statement = f"insert into {target} values ({', '.join(['%s'] * len(columns))}) on conflict do nothing"
            cursor.executemany(statement, zip(*values, strict=True))
