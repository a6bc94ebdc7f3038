"""Checks that every column kind works in each layer, and that each list of the shared columns agrees with the others.

PostgreSQL is the independent source: a value that a layer gets wrong does not equal its SQL literal.
"""

import base64
import json
import random
from datetime import UTC, datetime
from typing import Any, NamedTuple

import polars as pl
import pytest
from graphql import specified_scalar_types
from psycopg import sql
from pydantic import TypeAdapter

from lumen_api.filters import values as filter_values
from lumen_api.http.shapes import Placed
from lumen_etl import plugin
from lumen_etl.client.pages import PARSERS
from lumen_etl.plugin.columns import ColumnType
from lumen_etl.store.postgres import wire
from lumen_etl.store.postgres.database import connect
from lumen_etl.store.schema.columns import SHOWN_ORIGIN, Column
from lumen_etl.store.schema.ddl import column_definition
from lumen_etl.store.schema.kinds import ColumnKind
from lumen_etl.store.schema.tables import RAW_TABLES, SHARED_COLUMN_NAMES
from lumen_etl.testing.economy import TOKEN


class Example(NamedTuple):
    value: Any
    literal: str
    in_json: Any


BLOB = b"\x00\xfe\xff"
BLOB_BASE64 = base64.b64encode(BLOB).decode()
EXAMPLES = {
    ColumnKind.TEXT: Example("é", "é", "é"),
    ColumnKind.ADDRESS: Example(TOKEN, TOKEN, TOKEN),
    ColumnKind.AMOUNT: Example(-(10**30) - 10**4, str(-(10**30) - 10**4), str(-(10**30) - 10**4)),
    ColumnKind.INTEGER: Example(-(2**62), str(-(2**62)), -(2**62)),
    ColumnKind.FLOAT: Example(0.1 + 0.2, "0.30000000000000004", 0.1 + 0.2),
    ColumnKind.BOOLEAN: Example(True, "true", True),
    ColumnKind.TIMESTAMP: Example(datetime(2024, 2, 29, 1, tzinfo=UTC), "2024-02-29 01:00Z", "2024-02-29T01:00:00Z"),
    ColumnKind.JSON: Example('{"a":1}', '{"a": 1}', {"a": 1}),
    ColumnKind.BYTES: Example(BLOB, r"\x00feff", BLOB_BASE64),
    ColumnKind.LEDGER: Example(2**31 - 1, "2147483647", 2**31 - 1),
    ColumnKind.HASH: Example(b"\xab" * 32, r"\x" + "ab" * 32, "ab" * 32),
    ColumnKind.BYTES_LIST: Example([BLOB, b""], r'{"\\x00feff",""}', [BLOB_BASE64, ""]),
    ColumnKind.DECODED: Example('{"a":1}', '{"a":1}', {"a": 1}),
}
each_kind = pytest.mark.parametrize("kind", ColumnKind)


@pytest.fixture(scope="module")
def connection(cluster):
    with connect(cluster.url("postgres")) as opened:
        yield opened


@each_kind
def test_a_kind_is_stored_and_read_back(connection, kind):
    column, example, traits = Column("value", kind), EXAMPLES[kind], kind.traits
    frame = pl.DataFrame({"value": [example.value]}, {"value": wire.polars_type(kind)})
    stored = sql.SQL("select value, digest from sample")
    with connection.transaction(force_rollback=True):
        connection.execute(sql.SQL("create temp table sample ({}, digest int8)").format(column_definition(column)))
        with wire.copying(connection, sql.Identifier("sample"), ["value", "digest"]) as copy:
            copy.write(wire.encode_rows(frame, [column])[0].data)

        view_type = f"pg_typeof({traits.view_sql.format('value')}) = %s::regtype"
        checks = f"select value = %s::{traits.sql_type}, {view_type} from sample"
        assert connection.execute(checks, [example.literal, traits.view_type]).fetchall() == [(True, True)]
        assert (not list(wire.altered_rows(connection, stored))) == traits.keeps_bytes
        found = wire.read_frame(connection, [column], stored)["value"]

    if traits.is_read_as_text:
        assert found.to_list() == [example.literal]
    else:
        assert (found.dtype, found.to_list()) == (frame["value"].dtype, [example.value])


@pytest.mark.parametrize("seed", range(3))
def test_rows_with_nulls_from_the_middle_of_joined_frames(connection, seed):
    """Such a frame's arrays have offsets, bitmaps and several buffers."""
    rng = random.Random(seed)
    columns = [Column(kind.value, kind) for kind in ColumnKind]
    longer = {ColumnKind.TEXT: ["", "twelve bytes", "thirteen byte", "x" * 5000], ColumnKind.BOOLEAN: [False]}
    longer |= {ColumnKind.BYTES_LIST: [[], [b"y" * 40, b"z"]], ColumnKind.AMOUNT: [0, 9999, 10_000, -(2**127)]}
    rows = [[rng.choice([None, EXAMPLES[c.kind].value, *longer.get(c.kind, [])]) for c in columns] for _ in range(60)]
    schema = {column.name: wire.polars_type(column.kind) for column in columns}
    frame = pl.concat([pl.DataFrame(part, schema, orient="row") for part in (rows[:25], rows[25:])], rechunk=True)
    start = rng.randint(1, 20)
    with connection.transaction(force_rollback=True):
        definitions = sql.SQL(", ").join(map(column_definition, columns))
        connection.execute(sql.SQL("create temp table sample ({}, digest int8, n serial)").format(definitions))
        with wire.copying(connection, sql.Identifier("sample"), [*schema, "digest"]) as copy:
            copy.write(wire.encode_rows(frame[start:55], columns)[0].data)
        found = connection.execute("select * from sample order by n").fetchall()

    def parsed(value, column):
        return json.loads(value) if value and column.kind == ColumnKind.JSON else value

    assert [list(row[:-2]) for row in found] == [list(map(parsed, row, columns)) for row in rows[start:55]]


@each_kind
def test_the_api_and_the_client_read_a_kind(kind):
    example, traits = EXAMPLES[kind], kind.traits
    TypeAdapter(traits.python_type).validate_json(json.dumps(example.in_json), strict=True)
    assert traits.graphql_type in {*specified_scalar_types, "Long", "DateTime", "JSON"}
    if not traits.is_json:
        assert filter_values.parse(Column("value", kind), example.in_json) == example.value
    assert (kind in PARSERS) == traits.is_parsed_by_client
    if traits.is_parsed_by_client:
        assert PARSERS[kind](example.in_json) == example.value


def test_each_kind_is_offered_to_plugins_or_used_by_a_raw_table():
    offered = {value.kind for value in vars(plugin).values() if isinstance(value, ColumnType)}
    raw = {column.kind for spec in RAW_TABLES for column in spec.stored_columns}
    assert offered | raw == set(ColumnKind)


def test_the_shared_columns_are_reserved_and_described():
    for spec in RAW_TABLES:
        assert {column.name for column in spec.view_columns if column not in spec.columns} <= SHARED_COLUMN_NAMES | {
            spec.id_column
        }
    assert list(Placed.model_fields) == [column.name for column in SHOWN_ORIGIN]
