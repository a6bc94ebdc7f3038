"""Column types. Each is called with a name and, if you like, a description: `Amount("fee", "In stroops.")`."""

from dataclasses import dataclass

from lumen_etl.store.tables import Column, Kind


@dataclass(frozen=True)
class ColumnType:
    kind: Kind

    def __call__(self, name: str, description: str = "") -> Column:
        return Column(name, self.kind, description)


Text = ColumnType(Kind.TEXT)
Address = ColumnType(Kind.ADDRESS)
Amount = ColumnType(Kind.AMOUNT)
Integer = ColumnType(Kind.INTEGER)
Float = ColumnType(Kind.FLOAT)
Boolean = ColumnType(Kind.BOOLEAN)
Timestamp = ColumnType(Kind.TIMESTAMP)
Json = ColumnType(Kind.JSON)
Bytes = ColumnType(Kind.BYTES)
