"""Converts Polars columns to and from PostgreSQL's binary format, without a Python object for each value.

A row's *digest* is a hash of its encoded fields, and is stored as its last field. `Slices` is a column of byte strings,
each given by an address and a size. In the kernels, `out` is the address at which to write next.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

import numpy as np
import polars as pl
from psycopg import Copy, sql

from lumen_etl.native.jit import Buffer, Ints, kernel
from lumen_etl.native.memory import move, put16, put32
from lumen_etl.native.slices import Slices, address_of, grouped, new_buffer
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.postgres.hash_columns import hash_slices
from lumen_etl.store.postgres.row_encoding import (
    ARRAY_HEADER,
    DIGEST_FIELD,
    EPOCH_MICROSECONDS,
    encode_arrow,
    put_array_header,
)
from lumen_etl.store.schema.columns import Column
from lumen_etl.store.schema.ddl import names
from lumen_etl.store.schema.kinds import ColumnKind, PolarsType

TIMESTAMP = pl.Datetime("us", "UTC")
INT4_OID = 23

_SIGNATURE = b"PGCOPY\n\xff\r\n\0" + bytes(8)
_TRAILER = b"\xff\xff"
_ROWS_PER_CHECK = 10_000
_POLARS_TYPES: dict[PolarsType, pl.DataType] = {
    "String": pl.String(),
    "Int32": pl.Int32(),
    "Int64": pl.Int64(),
    "Int128": pl.Int128(),
    "Float64": pl.Float64(),
    "Boolean": pl.Boolean(),
    "Datetime": TIMESTAMP,
    "Binary": pl.Binary(),
    "List(Binary)": pl.List(pl.Binary),
}


def polars_type(kind: ColumnKind) -> pl.DataType:
    return _POLARS_TYPES[kind.traits.polars_type]


def encode_rows(frame: pl.DataFrame, columns: Sequence[Column]) -> tuple[Buffer, Ints]:
    """Returns the frame's columns as binary COPY rows that each end with their digest, and an array of the digests."""
    typed = []
    for column in columns:
        series, dtype = frame[column.name], pl.String() if column.traits.is_read_as_text else polars_type(column.kind)
        typed.append(series if series.dtype == dtype else series.cast(dtype))
    table = pl.DataFrame(typed).rechunk().to_arrow(compat_level=pl.CompatLevel.newest())
    return encode_arrow([column.chunk(0) for column in table.columns], columns)


def altered_rows(connection: Connection, query: sql.Composed) -> Iterator[bytes]:
    """Yields, in binary COPY form, the query's rows that no longer hash to the digest in their last column.

    It is reliable only for columns that are not optional, and whose kind has the trait `keeps_bytes`.
    """
    with connection.cursor().copy(sql.SQL("copy ({}) to stdout (format binary)").format(query)) as copy:
        messages = (bytes(message).removeprefix(_SIGNATURE) for message in copy)
        rows = (message for message in messages if len(message) > len(_TRAILER))
        while chunk := list(islice(rows, _ROWS_PER_CHECK)):
            series = pl.Series(chunk)
            stored_digests = series.bin.tail(8).bin.reinterpret(dtype=pl.Int64, endianness="big")
            hashed = hash_slices(Slices.of(series.bin.head(-DIGEST_FIELD)))
            yield from series.filter(stored_digests != pl.Series(hashed))


def join_fields(fields: Sequence[Slices]) -> tuple[Slices, Buffer]:
    """Joins columns of encoded fields into binary COPY rows. Returns each row, and the buffer that holds them all."""
    addresses, sizes = np.stack([f.addresses for f in fields]), np.stack([f.sizes for f in fields])
    row_sizes = np.maximum(sizes, 0).sum(axis=0) + 2 + 4 * len(fields)
    data = new_buffer(int(row_sizes.sum()))
    _join(addresses, sizes, address_of(data))
    return Slices(address_of(data) + np.cumsum(row_sizes) - row_sizes, row_sizes, data), data


def encode_arrays(items: Slices, counts: Ints, item_oid: int) -> Slices:
    """Returns a PostgreSQL array for each count. Array `i` holds the next `counts[i]` of the items."""
    out, target = Slices.allocate(len(counts), ARRAY_HEADER * len(counts) + 4 * len(items) + items.total_size)
    _put_arrays(items.addresses, items.sizes, counts, item_oid, target, out.addresses, out.sizes)
    return out


@contextmanager
def copying(
    connection: Connection, table: sql.Identifier, columns: Iterable[str], *, freeze: bool = False
) -> Iterator[Copy]:
    """Runs a binary COPY into the table, to which the `with` block writes encoded rows.

    `freeze` saves a later vacuum, and needs a table that was created in this transaction.
    """
    statement = sql.SQL("copy {} ({}) from stdin (format binary, freeze {})").format(table, names(columns), freeze)
    with connection.cursor().copy(statement) as copy:
        copy.write(_SIGNATURE)
        yield copy
        copy.write(_TRAILER)


def read_frame(connection: Connection, columns: Sequence[Column], rows: sql.Composable) -> pl.DataFrame:
    """Returns these columns of the query `rows` as a frame, with amounts and JSON as text.

    The server packs each column into one array, so that no row passes through Python.
    """
    packed = []
    for column in columns:
        template = "array_send(array_agg({0}))"
        if column.traits.is_read_as_text:
            template = "array_send(array_agg({0}::text))"
        elif column.kind == ColumnKind.BYTES_LIST:
            items = f"string_agg(substr(array_send({{0}}), {ARRAY_HEADER + 1}), '')"
            template = f"array_send(array_agg(cardinality({{0}}))), {items}"
        packed.append(sql.SQL(template).format(sql.Identifier(column.name)))
    query = sql.SQL("select count(*), {} from ({}) as selected").format(sql.SQL(", ").join(packed), rows)
    count, *values = connection.execute(query, binary=True).fetchall()[0]
    remaining = iter(values)
    series = {}
    for column in columns:
        fields = _split(next(remaining), ARRAY_HEADER, count)
        if column.kind == ColumnKind.BYTES_LIST:
            counts = _decode(fields, ColumnKind.LEDGER).to_numpy().astype(np.int64)
            series[column.name] = grouped(_split(next(remaining), 0, int(counts.sum())).binary(), counts)
        else:
            series[column.name] = _decode(fields, column.kind)
    return pl.DataFrame(series)


def _split(packed: bytes | None, offset: int, count: int) -> Slices:
    """Returns the `count` values that start at `offset` in `packed`, where each follows its 4-byte size."""
    data = np.frombuffer(packed or b"", np.uint8)
    return Slices(np.array([address_of(data) + offset]), np.array([len(data)]), data).fields(np.array([count]))


def _decode(fields: Slices, kind: ColumnKind) -> pl.Series:
    """Returns the values that `read_frame` selected, other than lists, as a series. Amounts and JSON stay text."""
    dtype = polars_type(kind)
    if dtype == pl.String or kind.traits.is_read_as_text:
        return fields.text()
    values = fields.binary()
    if dtype == pl.Binary:
        return values
    if dtype == TIMESTAMP:
        return (values.bin.reinterpret(dtype=pl.Int64, endianness="big") + EPOCH_MICROSECONDS).cast(TIMESTAMP)
    if dtype == pl.Boolean:
        return values.bin.reinterpret(dtype=pl.UInt8).cast(pl.Boolean)
    return values.bin.reinterpret(dtype=dtype, endianness="big")


@kernel
def _join(addresses: Ints, sizes: Ints, out: int) -> None:
    """Writes each COPY row: the number of fields, then each field's size and bytes. A null has the size -1."""
    fields, rows = sizes.shape
    for row in range(rows):
        out = put16(out, fields)
        for field in range(fields):
            out = put32(out, sizes[field, row])
            if sizes[field, row] > 0:
                out = move(out, addresses[field, row], sizes[field, row])


@kernel
def _put_arrays(items: Ints, item_sizes: Ints, counts: Ints, oid: int, out: int, addresses: Ints, sizes: Ints) -> None:
    """Writes one array for each count, and records where each is in `addresses` and `sizes`."""
    item = 0
    for row in range(len(counts)):
        addresses[row] = out
        out = put_array_header(out, counts[row], oid)
        for _ in range(counts[row]):
            out = move(put32(out, item_sizes[item]), items[item], item_sizes[item])
            item += 1
        sizes[row] = out - addresses[row]
