"""A sink in PostgreSQL. Its transaction is a psycopg connection."""

from contextlib import AbstractContextManager
from datetime import datetime
from types import NoneType
from typing import Any

import msgspec
import psycopg

from lumen_etl.client.sinks.base import CHECKPOINTS, SqlSink, quoted

_NULL, _BOOLEANS = r"\N", {True: "t", False: "f"}
_SPECIAL = {"\\": r"\\", "\t": r"\t", "\n": r"\n", "\r": r"\r"}
_ESCAPES = str.maketrans(_SPECIAL)
_TEXT_TYPES, _NESTED = ("text", "character varying"), {dict, list}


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
        query = """select attname::text, coalesce(nullif(typbasetype, 0), atttypid)::regtype::text
                   from pg_attribute join pg_type on pg_type.oid = atttypid
                   where attrelid = to_regclass(?) and attnum > 0 and not attisdropped and attgenerated = ''"""
        return dict(self._run(query, quoted(table, 2)).fetchall())

    def _insert(self, table: str, types: dict[str, str], values: list[list[Any]]) -> None:
        """Inserts the rows by COPY, or one by one if some of them are duplicates."""
        for column, kind in zip(values, types.values(), strict=True):
            if kind in ("json", "jsonb"):
                column[:] = [None if value is None else msgspec.json.encode(value).decode() for value in column]
            elif kind in _TEXT_TYPES and not _NESTED.isdisjoint(map(type, column)):
                # psycopg would refuse a dict, and write a list as the literal of an array.
                column[:] = [msgspec.json.encode(v).decode() if type(v) in _NESTED else v for v in column]
        target, cursor = f"{table} ({', '.join(map(quoted, types))})", self._connection.cursor()
        lines = _copy_lines(types, values)
        try:
            with self._transaction(), cursor.copy(f"copy {target} from stdin") as copy:
                if lines is not None:
                    copy.write(lines)
                else:
                    for row in zip(*values, strict=True):
                        copy.write_row(row)
        except psycopg.errors.UniqueViolation:  # COPY is many times quicker, but cannot leave a row out.
            statement = f"insert into {target} values ({', '.join(['%s'] * len(types))}) on conflict do nothing"
            cursor.executemany(statement, zip(*values, strict=True))


def _copy_lines(types: dict[str, str], values: list[list[Any]]) -> str | None:
    """Returns these columns' rows in COPY's text format, or None if a value is of a type that psycopg must adapt.

    Working a column at a time takes a third as long as psycopg's `write_row`.
    """
    columns = []
    for column, sql_type in zip(values, types.values(), strict=True):
        kinds = set(map(type, column))
        has_nulls = NoneType in kinds
        kinds.discard(NoneType)
        if kinds <= {str}:
            text = "".join(filter(None, column))
            if any(special in text for special in _SPECIAL):
                column = [value and value.translate(_ESCAPES) for value in column]
        elif kinds <= {int}:
            column = [None if value is None else str(value) for value in column]
        elif kinds == {datetime} and sql_type == "timestamp with time zone":
            # Formatting a time is slow, and a ledger's rows share theirs.
            texts = {value: value and str(value) for value in set(column)}
            column = list(map(texts.__getitem__, column))
        elif kinds == {bool}:
            column = list(map(_BOOLEANS.get, column))
        else:
            return None
        columns.append([_NULL if text is None else text for text in column] if has_nulls else column)
    return "\n".join(map("\t".join, zip(*columns, strict=True))) + "\n"
