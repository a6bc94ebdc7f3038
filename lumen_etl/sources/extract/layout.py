"""Defines the names and columns of an extract's files. A *part* is the files of some consecutive ledgers."""

import re
import secrets

import polars as pl

from lumen_etl.chain.ranges import Span
from lumen_etl.store.postgres.wire import polars_type
from lumen_etl.store.schema import tables
from lumen_etl.store.schema.columns import ORIGIN, Column
from lumen_etl.store.schema.kinds import ColumnKind

EVENTS, CHANGES, TRANSACTIONS = tables.EVENTS.name, tables.CHANGES.name, tables.TRANSACTIONS.name
LEDGERS, TRADES, LIFETIME_CHANGES = tables.LEDGERS.name, tables.TRADES.name, tables.LIFETIME_CHANGES.name
WASM, INDEX_FOLDER = "wasm", "index"
TOUCHED = "contracts"
"""The column of `transactions` that lists the contracts which a transaction called or touched."""
SHARED = ""
"""The key in a part's index of the row groups that every reader needs."""
KEY_CHARS = 10
"""An index names a contract by this many of its last characters. A false match only fetches a row group in vain."""

COLUMNS = {
    EVENTS: (*ORIGIN, *tables.RAW_EVENT_COLUMNS),
    CHANGES: (*ORIGIN, *tables.RAW_CHANGE_COLUMNS),
    **{spec.name: spec.stored_columns for spec in tables.DETAIL_TABLES},
    WASM: (Column("ledger", ColumnKind.LEDGER), Column("wasm_hash", ColumnKind.TEXT), Column("code", ColumnKind.BYTES)),
}
# A ledger's own amounts are 64-bit integers.
SCHEMAS: dict[str, dict[str, pl.DataType]] = {
    table: {c.name: pl.Int64() if c.kind == ColumnKind.AMOUNT else polars_type(c.kind) for c in columns}
    for table, columns in COLUMNS.items()
}
SCHEMAS[TRANSACTIONS][TOUCHED] = pl.List(pl.String)

_NAME = re.compile(r"\w+/([0-9]{10})-([0-9]{10})-[0-9a-f]{8}(?:-merged)?\.(?:parquet|json\.zst)")


def contract_columns(table: str) -> tuple[str, ...]:
    """Returns the columns that say which contracts a row of the table belongs to."""
    return ("sell_token", "buy_token") if table == TRADES else ("contract_id",)


def new_name(span: Span, *, is_merged: bool = False) -> str:
    """Returns a name for new files of these ledgers. It is partly random, so that no file is ever overwritten.

    `is_merged` marks files that are to replace shorter ones.
    """
    return f"{span.first:010d}-{span.last:010d}-{secrets.token_hex(4)}{'-merged' * is_merged}"


def is_merged(path: str) -> bool:
    return "-merged." in path


def file_path(table: str, name: str) -> str:
    return f"{table}/{name}.parquet"


def index_path(name: str) -> str:
    return f"{INDEX_FOLDER}/{name}.json.zst"


def span_of(path: str) -> Span | None:
    """Returns the ledgers that a file is named for, or None if no extract would have a file at that path."""
    match = _NAME.fullmatch(path)
    return Span(int(match[1]), int(match[2])) if match else None
