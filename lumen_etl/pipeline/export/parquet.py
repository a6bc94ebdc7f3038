"""Writes a table's stored rows as Parquet files."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import polars as pl
import pyarrow.parquet as pq
from psycopg import sql

from lumen_etl.chain.ranges import Span
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres import wire
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.columns import POSITION, SHOWN_ORIGIN, Column, row_id_column
from lumen_etl.store.schema.ddl import names, physical
from lumen_etl.store.schema.kinds import ColumnKind, JsonForm
from lumen_etl.store.schema.tables import TableSpec, feed_name
from lumen_etl.xdr.identifiers import row_ids

_ROWS_PER_GROUP, _GROUPS_PER_FILE = 50_000, 10


class WrittenFile(NamedTuple):
    """The ledgers that one Parquet file covers, and its number of rows."""

    ledgers: Span
    rows: int


def columns_of(spec: TableSpec) -> dict[str, str]:
    """Returns the name and kind of each column in the table's files, in order.

    Lookup columns, which are joined in when a row is read, are left out. They can change without a rewind (the record
    that rows have changed), so a dump could not tell when they were out of date.
    """
    shown = row_id_column(spec.id_column), *SHOWN_ORIGIN, *spec.columns, POSITION
    return {feed_name(spec, column.name): column.kind.value for column in shown}


def write_files(connection: Connection, spec: TableSpec, span: Span, path: Path) -> Iterator[WrittenFile]:
    """Writes the rows of a span within one segment as Parquet files, in chain order, and yields after each file.

    Every file is written to `path`, so the caller must copy it away before asking for the next.
    """
    groups = _row_groups(connection, spec, span)
    for start in range(0, len(groups), _GROUPS_PER_FILE):
        file_groups = groups[start : start + _GROUPS_PER_FILE]
        tables = (
            _read(connection, spec, group).to_arrow(compat_level=pl.CompatLevel.oldest()) for group in file_groups
        )
        first = next(tables)
        with pq.ParquetWriter(path, first.schema, compression="zstd") as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)
        yield WrittenFile(Span(file_groups[0].first, file_groups[-1].last), pq.read_metadata(path).num_rows)


def _row_groups(connection: Connection, spec: TableSpec, span: Span) -> list[Span]:
    """Splits the span into runs of whole ledgers, one for each Parquet row group. A span with no rows gives none."""
    query = sql.SQL("select ledger, count(*) from {} where {} group by 1 order by 1")
    starts, size = list[int](), _ROWS_PER_GROUP
    for ledger, count in connection.execute(query.format(physical(spec.name), Scope(span).condition)):
        if size >= _ROWS_PER_GROUP:
            starts.append(ledger if starts else span.first)
            size = 0
        size += count
    return [Span(first, end - 1) for first, end in pairwise([*starts, span.last + 1])]


def _read(connection: Connection, spec: TableSpec, span: Span) -> pl.DataFrame:
    """Returns the span's rows in chain order, with the columns that `columns_of` lists."""
    stored = spec.stored_columns
    rows = sql.SQL("select {}, row_number() over (order by {}) as _order from {} where {}").format(
        names(column.name for column in stored),
        names(["ledger", "position", *spec.key]),
        physical(spec.name),
        Scope(span).condition,
    )
    frame = wire.read_frame(connection, [*stored, Column("_order", ColumnKind.INTEGER)], rows).sort("_order")
    frame = frame.with_columns(
        row_ids(frame["ledger"], frame["position"]).alias(spec.id_column),
        *(pl.col(column.name).bin.encode("hex") for column in stored if column.traits.json_form is JsonForm.HEX),
    )
    return frame.rename(lambda name: feed_name(spec, name)).select(list(columns_of(spec)))
