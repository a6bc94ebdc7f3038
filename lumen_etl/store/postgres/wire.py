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
from lumen_etl.native.memory import get_u8, move, put16, put32, put64
from lumen_etl.native.slices import NULL, Slices, address_of, flattened, grouped, new_buffer, scratch
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.postgres.hash_columns import hash_slices
from lumen_etl.store.schema.columns import Column
from lumen_etl.store.schema.ddl import names
from lumen_etl.store.schema.kinds import ColumnKind, PolarsType

TIMESTAMP = pl.Datetime("us", "UTC")
INT4_OID, BYTEA_OID = 23, 17

_SIGNATURE = b"PGCOPY\n\xff\r\n\0" + bytes(8)
_TRAILER = b"\xff\xff"
_EPOCH_MICROSECONDS = 946_684_800_000_000  # PostgreSQL counts from 2000.
_ARRAY_HEADER = 20  # The bytes before the first item of a one-dimensional array.
_DIGEST_FIELD = 12  # The bytes of a row's last field: a 4-byte size and the 8-byte digest.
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
_MINUS, _ZERO = b"-0"


def polars_type(kind: ColumnKind) -> pl.DataType:
    return _POLARS_TYPES[kind.traits.polars_type]


def encode_rows(frame: pl.DataFrame, columns: Sequence[Column]) -> tuple[Buffer, Ints]:
    """Returns the frame's columns as binary COPY rows that each end with their digest, and an array of the digests."""
    fields = [_encode(frame[column.name], column.kind) for column in columns]
    rows, data = join_fields([*fields, Slices.of_fixed(scratch(len(frame)))])
    digests = _digests(rows, data, [field for field, column in zip(fields, columns, strict=True) if column.is_optional])
    _put_last_words(rows.addresses + rows.sizes, digests)
    return data, digests


def _digests(rows: Slices, data: Buffer, optional: Sequence[Slices]) -> Ints:
    """Returns the hash of each encoded row in `data`, leaving out the field that holds the digest.

    A row whose last fields, the `optional` ones, are all null is hashed as it was before its table had those columns.
    """
    sizes = rows.sizes - _DIGEST_FIELD
    if not optional:
        return hash_slices(Slices(rows.addresses, sizes, rows.owner))
    starts, null_bytes = rows.addresses - address_of(data), 4 * len(optional)
    is_short = np.logical_and.reduce([field.sizes == NULL for field in optional])
    field_counts = starts[is_short] + 1  # This is the low byte of the count with which a row starts.
    data[field_counts] -= len(optional)
    digests = hash_slices(Slices(rows.addresses, sizes - null_bytes * is_short, rows.owner))
    data[field_counts] += len(optional)
    return digests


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
            hashed = hash_slices(Slices.of(series.bin.head(-_DIGEST_FIELD)))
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
    out, target = Slices.allocate(len(counts), _ARRAY_HEADER * len(counts) + 4 * len(items) + items.total_size)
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
            items = f"string_agg(substr(array_send({{0}}), {_ARRAY_HEADER + 1}), '')"
            template = f"array_send(array_agg(cardinality({{0}}))), {items}"
        packed.append(sql.SQL(template).format(sql.Identifier(column.name)))
    query = sql.SQL("select count(*), {} from ({}) as selected").format(sql.SQL(", ").join(packed), rows)
    count, *values = connection.execute(query, binary=True).fetchall()[0]
    remaining = iter(values)
    series = {}
    for column in columns:
        fields = _split(next(remaining), _ARRAY_HEADER, count)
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
        return (values.bin.reinterpret(dtype=pl.Int64, endianness="big") + _EPOCH_MICROSECONDS).cast(TIMESTAMP)
    if dtype == pl.Boolean:
        return values.bin.reinterpret(dtype=pl.UInt8).cast(pl.Boolean)
    return values.bin.reinterpret(dtype=dtype, endianness="big")


def _encode(series: pl.Series, kind: ColumnKind) -> Slices:
    """Returns each value of the series in the binary form of the kind's SQL type."""
    sql_type, fixed_format = kind.traits.sql_type, kind.traits.fixed_format
    if fixed_format:
        typed = series if series.dtype == polars_type(kind) else series.cast(polars_type(kind))
        return Slices.of_numbers(typed, fixed_format, -_EPOCH_MICROSECONDS if sql_type == "timestamptz" else 0)
    if sql_type == "bytea[]":
        items, counts = flattened(series)
        return encode_arrays(Slices.of(items), counts, BYTEA_OID)
    if sql_type == "numeric":
        digits = Slices.of(series.cast(pl.String))
        out, target = Slices.allocate(len(digits), 10 * len(digits) + digits.total_size)
        _put_numerics(digits.addresses, digits.sizes, target, out.addresses, out.sizes)
        return out
    return Slices.of("\x01" + series if sql_type == "jsonb" else series)  # jsonb is text after a version byte.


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
def _put_last_words(ends: Ints, words: Ints) -> None:
    """Overwrites the 8 bytes before each address in `ends` with that row's word."""
    for row in range(len(ends)):
        put64(ends[row] - 8, words[row])


@kernel
def _put_arrays(items: Ints, item_sizes: Ints, counts: Ints, oid: int, out: int, addresses: Ints, sizes: Ints) -> None:
    """Writes one array for each count, and records where each is in `addresses` and `sizes`."""
    item = 0
    for row in range(len(counts)):
        addresses[row] = out
        # The header is the number of dimensions, a flag for nulls, and the items' type.
        out = put32(put32(put32(out, 1 if counts[row] else 0), 0), oid)
        if counts[row]:
            out = put32(put32(out, counts[row]), 1)  # The dimension's length, and its lower bound.
        for _ in range(counts[row]):
            out = move(put32(out, item_sizes[item]), items[item], item_sizes[item])
            item += 1
        sizes[row] = out - addresses[row]


@kernel
def _put_numerics(texts: Ints, text_sizes: Ints, out: int, addresses: Ints, sizes: Ints) -> None:
    """Writes each decimal integer in `texts` as a `numeric`, and records where it is in `addresses` and `sizes`.

    A `numeric` is a digit count, a weight, a sign and a scale, followed by digits in base 10,000.
    """
    for row in range(len(sizes)):
        addresses[row], sizes[row] = out, NULL
        if text_sizes[row] <= 0:
            continue
        start, end = texts[row], texts[row] + text_sizes[row]
        negative = 1 if get_u8(start) == _MINUS else 0
        groups = (end - start - negative + 3) // 4
        out = put16(put16(put16(put16(out, groups), groups - 1), negative * 0x4000), 0)
        digit = 0
        for at in range(start + negative, end):
            digit = digit * 10 + get_u8(at) - _ZERO
            if (end - at) % 4 == 1:
                out, digit = put16(out, digit), 0
        sizes[row] = out - addresses[row]
