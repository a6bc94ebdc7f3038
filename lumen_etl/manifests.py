"""The manifest of a table's dump, for the writer and the client alike."""

import msgspec

FORMAT = 1


class DumpedFile(msgspec.Struct, frozen=True):
    path: str
    from_ledger: int
    to_ledger: int
    from_cursor: str
    to_cursor: str
    rows: int
    bytes: int
    sha256: str


class LedgerRange(msgspec.Struct, frozen=True):
    from_ledger: int
    to_ledger: int


class Manifest(msgspec.Struct, frozen=True):
    format: int
    network: str
    table: str
    schema_version: str
    columns: dict[str, str]
    """Each one's kind."""
    key: list[str]
    coverage: LedgerRange | None
    """Unbroken. Ledgers without rows need no file."""
    skipped: list[LedgerRange]
    end_cursor: str | None
    files: list[DumpedFile]


class Envelope(msgspec.Struct):
    """One object, so that a reader never gets one manifest with another's signature."""

    manifest: msgspec.Raw
    signature: str | None = None


def manifest_path(table: str) -> str:
    """Beside the table's folder, which so holds nothing but Parquet."""
    return f"{table}.manifest.json"
