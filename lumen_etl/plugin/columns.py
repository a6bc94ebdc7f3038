"""Defines the column types that a plugin's table can have.

Each is called with a name and an optional description: `Amount("fee", "In stroops.")`. With `optional=True`, the column
is one that is null unless the function gets its optional inputs, and a table can gain it without a new version.
"""

from dataclasses import dataclass

from lumen_etl.store.schema.columns import Column
from lumen_etl.store.schema.kinds import ColumnKind


@dataclass(frozen=True)
class ColumnType:
    """Makes columns of one kind when it is called."""

    kind: ColumnKind

    def __call__(self, name: str, description: str = "", *, optional: bool = False) -> Column:
        return Column(name, self.kind, description, optional)


Text = ColumnType(ColumnKind.TEXT)
Address = ColumnType(ColumnKind.ADDRESS)
Amount = ColumnType(ColumnKind.AMOUNT)
Integer = ColumnType(ColumnKind.INTEGER)
Float = ColumnType(ColumnKind.FLOAT)
Boolean = ColumnType(ColumnKind.BOOLEAN)
Timestamp = ColumnType(ColumnKind.TIMESTAMP)
Json = ColumnType(ColumnKind.JSON)
Bytes = ColumnType(ColumnKind.BYTES)
