"""How the rows of a table are selected and turned into the API's shape."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import msgspec

from lumen_api.http.replies import Row
from lumen_api.reader import Reader
from lumen_etl.chain.positions import format_id
from lumen_etl.store.schema.ddl import column_value
from lumen_etl.store.schema.tables import ColumnKind, TableSpec

_AS_TEXT = (ColumnKind.AMOUNT, ColumnKind.JSON, ColumnKind.DECODED)


class Layout:
    def __init__(self, spec: TableSpec, *extra: str) -> None:
        columns = spec.own_columns
        self.sql = ", ".join(
            ["contract_id, ledger_closed_at, encode(tx_hash, 'hex')", *extra]
            + [column_value(spec, c.name).as_string() + "::text" * (c.kind in _AS_TEXT) for c in columns]
        )
        self._id = spec.id_column
        self._names = (
            "ledger",
            self._id,
            "contract_id",
            "ledger_closed_at",
            "tx_hash",
            *extra,
            *(c.name for c in columns),
        )
        self._json = [column.name for column in columns if column.kind in (ColumnKind.JSON, ColumnKind.DECODED)]

    def rows(self, found: Sequence[tuple[Any, ...]]) -> list[Row]:
        rows: list[Row] = list(map(dict, map(zip, repeat(self._names), found)))
        for row, values in zip(rows, found, strict=True):
            row[self._id] = format_id(values[0], values[1])
        for name in self._json:
            for row in rows:
                row[name] = row[name] and msgspec.Raw(row[name])
        return rows


def layout_of(reader: Reader, spec: TableSpec, *extra: str) -> Layout:
    return reader.cached(("layout", spec.name, extra), lambda: Layout(spec, *extra))
