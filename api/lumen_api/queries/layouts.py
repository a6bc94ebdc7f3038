"""Says how the rows of a table are selected, and turns them into the API's shape."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import msgspec

from lumen_api.http.replies import Row
from lumen_api.reader import Reader
from lumen_etl.chain.positions import format_id
from lumen_etl.store.schema.columns import LEDGER, SHOWN_ORIGIN
from lumen_etl.store.schema.ddl import column_value
from lumen_etl.store.schema.tables import TableSpec

_ORIGIN = [column for column in SHOWN_ORIGIN if column != LEDGER]  # Every page selects the ledger first.


class Layout:
    """A table's select list, as `sql`, and the way from its results to rows. `extra` names further stored columns."""

    def __init__(self, spec: TableSpec, *extra: str) -> None:
        columns = spec.declared_columns
        self.sql = ", ".join(
            [*(column.traits.view_sql.format(column.name) for column in _ORIGIN), *extra]
            + [column_value(spec, c.name).as_string() + "::text" * c.traits.is_read_as_text for c in columns]
        )
        self._id = spec.id_column
        self._names = ("ledger", self._id, *(c.name for c in _ORIGIN), *extra, *(c.name for c in columns))
        self._json = [column.name for column in columns if column.traits.is_json]

    def rows(self, found: Sequence[tuple[Any, ...]]) -> list[Row]:
        """Turns tuples of the ledger, the position and `sql` into rows, whose JSON columns are left unparsed."""
        rows: list[Row] = list(map(dict, map(zip, repeat(self._names), found)))
        for row, values in zip(rows, found, strict=True):
            row[self._id] = format_id(values[0], values[1])
        for name in self._json:
            for row in rows:
                row[name] = row[name] and msgspec.Raw(row[name])
        return rows

    def columns(self, found: Sequence[tuple[Any, ...]]) -> dict[str, Sequence[Any]]:
        """Returns the values that `rows` would give for one or more tuples, by column."""
        columns: dict[str, Sequence[Any]] = dict(zip(self._names, zip(*found, strict=True), strict=True))
        columns[self._id] = list(map(format_id, columns["ledger"], columns[self._id]))
        for name in self._json:
            columns[name] = [text and msgspec.Raw(text) for text in columns[name]]
        return columns


def layout_of(reader: Reader, spec: TableSpec, *extra: str) -> Layout:
    """Returns the table's layout, which is cached until the next write."""
    return reader.cached(("layout", spec.name, extra), lambda: Layout(spec, *extra))
