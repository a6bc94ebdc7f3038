"""Prepared statements that run through libpq."""

from datetime import UTC, datetime

import psycopg
import pytest

from lumen_etl.store.postgres.database import connect, scalar
from lumen_etl.store.read import prepared
from lumen_etl.store.read.prepared import fetch_prepared


@pytest.fixture
def connection(cluster):
    with connect(cluster.url("postgres")) as opened:
        yield opened


def test_values_go_and_come_back(connection):
    query = (
        "select %s::text || '%%', %s::int8, array[%s::bytea], to_timestamp(n), null from generate_series(1, %s) as n"
    )
    for number in (1, 2**40, 1):
        assert fetch_prepared(connection, query, ["é'%s", number, b"\0", 2]) == [
            ("é'%s%", number, [b"\0"], datetime.fromtimestamp(second, UTC), None) for second in (1, 2)
        ]
    assert fetch_prepared(connection, query, [None, 1, b"", 0]) == []


def test_statements_are_bounded_and_prepared_again_when_they_are_gone(connection, monkeypatch):
    monkeypatch.setattr(prepared, "MAX_STATEMENTS", 3)
    for _ in range(2):
        assert [fetch_prepared(connection, f"select {n}", []) for n in range(5)] == [[(n,)] for n in range(5)]
        assert scalar(connection, "select count(*) from pg_prepared_statements") == 3
        connection.execute("deallocate all")


def test_errors_are_psycopgs(connection):
    with pytest.raises(psycopg.errors.UndefinedTable):
        fetch_prepared(connection, "select from absent", [])
    with pytest.raises(psycopg.errors.DivisionByZero):
        fetch_prepared(connection, "select 1 / %s", [0])
    assert fetch_prepared(connection, "select 1 / %s", [1]) == [(1,)]
    for _ in range(2):
        with pytest.raises(psycopg.OperationalError):
            fetch_prepared(connection, "select pg_terminate_backend(pg_backend_pid())", [])
