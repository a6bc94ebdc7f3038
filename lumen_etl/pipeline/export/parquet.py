"""Writes the Parquet files of dumps and extracts, and gives a table's rows the columns that they have in those files.

No Parquet number holds every amount, since a decimal has 38 digits and an i128 can have 39. So an amount is two
columns: a decimal, which is null if the amount does not fit, and exact text.
"""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from psycopg import sql

from lumen_etl.chain.networks import Network
from lumen_etl.chain.ranges import Span
from lumen_etl.formats.manifests import FORMAT, ByteRange, DumpedFile, DumpedRange, Manifest
from lumen_etl.net.object_store import ObjectStore
from lumen_etl.pipeline.transform.runner import without_placeholders
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres import wire
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.columns import POSITION, SHOWN_ORIGIN, Column, row_id_column
from lumen_etl.store.schema.ddl import names, physical
from lumen_etl.store.schema.kinds import ColumnKind, JsonForm
from lumen_etl.store.schema.tables import TableSpec, feed_name
from lumen_etl.xdr.identifiers import row_ids

_ROWS_PER_GROUP, _GROUPS_PER_FILE = 50_000, 10
_DECIMAL = pl.Decimal(38, 0)


def to_arrow(frame: pl.DataFrame) -> pa.Table:
    return frame.to_arrow(compat_level=pl.CompatLevel.oldest())


def write_file(
    objects: ObjectStore, path: str, span: Span, groups: Iterable[pa.Table], *, in_pieces: bool = False, **options: Any
) -> DumpedFile:
    """Stores one Parquet file of the span's ledgers, and returns its entry for a manifest, with empty cursors.

    Each of `groups`, of which there must be at least one, is a row group. With `in_pieces`, the entry has a hash for
    each of them. `options` are those of PyArrow's writer.
    """
    with tempfile.TemporaryDirectory(prefix="lumen-parquet-") as folder:
        draft, remaining = Path(folder) / "draft", iter(groups)
        first = next(remaining)
        with pq.ParquetWriter(draft, first.schema, compression="zstd", **options) as writer:
            for group in chain([first], remaining):
                if len(group):
                    writer.write_table(group, row_group_size=len(group))
        metadata, size = pq.read_metadata(draft), draft.stat().st_size
        with draft.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
            content.seek(0)
            pieces = [
                ByteRange(start, end - start, hashlib.sha256(content.read(end - start)).hexdigest())
                for start, end in pairwise(_piece_bounds(metadata, size) if in_pieces else [])
            ]
        objects.put(path, draft)
    return DumpedFile(path, *span, "", "", metadata.num_rows, size, digest, pieces)


def _piece_bounds(metadata: pq.FileMetaData, size: int) -> list[int]:
    """Returns the offsets at which a file's row groups and its footer begin, and then its size."""
    first_columns = (metadata.row_group(number).column(0) for number in range(metadata.num_row_groups))
    starts = [column.dictionary_page_offset or column.data_page_offset for column in first_columns]
    footer = size - 8 - metadata.serialized_size  # The footer's length and four magic bytes end the file.
    return [0, *[*starts, footer][1:], size]


def columns_of(spec: TableSpec) -> dict[str, str]:
    """Returns the name and kind of each column in the table's files, in order.

    Lookup columns, which are joined in when a row is read, are left out. They can change without a rewind (the record
    that rows have changed), so a dump could not tell when they were out of date.
    """
    shown = row_id_column(spec.id_column), *SHOWN_ORIGIN, *spec.columns, POSITION
    return {feed_name(spec, column.name): column.kind.value for column in shown}


def amount_columns(spec: TableSpec) -> list[str]:
    return [name for name, kind in columns_of(spec).items() if kind == ColumnKind.AMOUNT]


def to_file_columns(spec: TableSpec, frame: pl.DataFrame) -> pl.DataFrame:
    """Returns a table's rows with the columns that `columns_of` lists, and hashes in hex."""
    in_hex = (column.name for column in spec.stored_columns if column.traits.json_form is JsonForm.HEX)
    frame = without_placeholders(spec, frame).with_columns(
        row_ids(frame["ledger"], frame["position"]).alias(spec.id_column),
        *(pl.col(name).bin.encode("hex") for name in in_hex),
    )
    return frame.rename(lambda name: feed_name(spec, name)).select(list(columns_of(spec)))


def as_decimal(amounts: pl.Series) -> pl.Series:
    """Returns amounts, which are integers or text, as decimals. One of more than 38 digits is null."""
    return amounts.cast(pl.Int128, strict=False).cast(_DECIMAL, strict=False)


def twin_columns(spec: TableSpec, suffix: str) -> dict[str, str]:
    """Returns the name of each amount's second column, by the amount's name. It is never one of the table's own."""
    twins, taken = {}, columns_of(spec)
    for name in amount_columns(spec):
        twins[name] = f"{name}_{suffix}"
        while twins[name] in taken:
            twins[name] += "_"
    return twins


def write_files(
    connection: Connection, objects: ObjectStore, spec: TableSpec, span: Span, *, with_numbers: bool
) -> Iterator[DumpedFile]:
    """Writes the rows of a span within one segment as a dump's files, in chain order, and yields their entries.

    Amounts are text, which clients replay exactly. `with_numbers` adds each one as a decimal too.
    """
    groups = _row_groups(connection, spec, span)
    for start in range(0, len(groups), _GROUPS_PER_FILE):
        file_groups = groups[start : start + _GROUPS_PER_FILE]
        ledgers = Span(file_groups[0].first, file_groups[-1].last)
        path = f"{spec.name}/{ledgers.first:010d}-{ledgers.last:010d}.parquet"
        conditions = (Scope(group).condition for group in file_groups)
        tables = (read_stored(connection, spec, condition, with_numbers=with_numbers) for condition in conditions)
        yield write_file(objects, path, ledgers, tables)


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


def read_stored(
    connection: Connection,
    spec: TableSpec,
    condition: sql.Composable,
    *,
    with_numbers: bool,
    table: sql.Identifier | None = None,
) -> pa.Table:
    """Returns the stored rows that meet the condition, in chain order, with the columns of a dump.

    `table` is a copy of the table to read instead.
    """
    stored = spec.stored_columns
    rows = sql.SQL("select {}, row_number() over (order by {}) as _order from {} where {}").format(
        names(column.name for column in stored),
        names(["ledger", "position", *spec.key]),
        table or physical(spec.name),
        condition,
    )
    frame = wire.read_frame(connection, [*stored, Column("_order", ColumnKind.INTEGER)], rows).sort("_order")
    frame = to_file_columns(spec, frame)
    twins = twin_columns(spec, "number") if with_numbers else {}
    return to_arrow(frame.with_columns(as_decimal(frame[name]).alias(twin) for name, twin in twins.items()))


def manifest_of(
    spec: TableSpec, network: Network, files: list[DumpedFile], ranges: list[DumpedRange], twin_suffix: str
) -> Manifest:
    """Returns the manifest of files that no feed continues. `twin_suffix` names the amounts' second columns."""
    key, twins = [feed_name(spec, name) for name in spec.key], list(twin_columns(spec, twin_suffix).values())
    description = FORMAT, network.passphrase, spec.name, spec.code_version, columns_of(spec), key
    return Manifest(*description, None, [], None, files, ranges, twins)
