"""The manifest of a table's dump, for the writer and the client alike."""

from collections.abc import Iterable

import msgspec

from lumen_etl.chain.ranges import Ranges
from lumen_etl.formats.feed import LedgerRange as LedgerRange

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


class DumpedRange(msgspec.Struct, frozen=True):
    from_ledger: int
    to_ledger: int
    contracts: list[str] | None
    """Those whose rows it has. None means every contract."""
    schema_version: str


def spans(parts: Iterable[LedgerRange | DumpedRange | DumpedFile]) -> Ranges:
    return Ranges((part.from_ledger, part.to_ledger) for part in parts)


class Manifest(msgspec.Struct, frozen=True):
    format: int
    network: str
    table: str
    schema_version: str
    columns: dict[str, str]
    """Each one's kind."""
    key: list[str]
    coverage: LedgerRange | None
    """The first unbroken stretch of ledgers, which `end_cursor` follows."""
    skipped: list[LedgerRange]
    end_cursor: str | None
    files: list[DumpedFile]
    """Ledgers without rows need none."""
    ranges: list[DumpedRange] = []
    """All that it holds. A dump made by 0.3.0 has only `coverage`."""

    @property
    def ledgers(self) -> Ranges:
        """Those that it holds, or that the operator gave up on."""
        return spans([*self.ranges, *self.skipped, *filter(None, [self.coverage])])


class SignedManifest(msgspec.Struct):
    """One object, so that a reader never gets one manifest with another's signature."""

    manifest: msgspec.Raw
    signature: str | None = None


def manifest_path(table: str) -> str:
    """Beside the table's folder, which so holds nothing but Parquet."""
    return f"{table}.manifest.json"
