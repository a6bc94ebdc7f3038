"""Defines the manifest of a *dump*, which is one table's rows as Parquet files. The writer and the client share it."""

from collections.abc import Iterable

import msgspec

from lumen_etl.chain.ranges import Ranges
from lumen_etl.formats.feed import LedgerRange as LedgerRange

FORMAT = 1


class DumpedFile(msgspec.Struct, frozen=True):
    """One Parquet file of a dump, with the ledgers that it spans and the feed's cursors before and after it."""

    path: str
    from_ledger: int
    to_ledger: int
    from_cursor: str
    to_cursor: str
    rows: int
    bytes: int
    sha256: str


class DumpedRange(msgspec.Struct, frozen=True):
    """Consecutive ledgers that a dump holds for the same contracts, at the same version of the table."""

    from_ledger: int
    to_ledger: int
    contracts: list[str] | None
    """The contracts whose rows it has. None means every contract."""
    schema_version: str


def spans(parts: Iterable[LedgerRange | DumpedRange | DumpedFile]) -> Ranges:
    """Returns the ledgers that any of the parts spans."""
    return Ranges((part.from_ledger, part.to_ledger) for part in parts)


class Manifest(msgspec.Struct, frozen=True):
    """Lists a dump's columns, its files and the ledgers that it holds."""

    format: int
    network: str
    table: str
    schema_version: str
    columns: dict[str, str]
    """Each column's kind, by name."""
    key: list[str]
    coverage: LedgerRange | None
    """The first unbroken range of ledgers in the dump. `end_cursor` is the feed's cursor just after it."""
    skipped: list[LedgerRange]
    """The ledgers that the operator gave up on indexing."""
    end_cursor: str | None
    files: list[DumpedFile]
    """The Parquet files. Ledgers without rows have none."""
    ranges: list[DumpedRange] = []
    """Every range that the dump holds. This is empty in a dump made by 0.3.0, which has only `coverage`."""

    @property
    def ledgers(self) -> Ranges:
        """The ledgers that the dump holds, together with those that the operator gave up on."""
        return spans([*self.ranges, *self.skipped, *filter(None, [self.coverage])])


class SignedManifest(msgspec.Struct):
    """A manifest's JSON and its signature. They are one file, so that a reader never gets a mismatched pair."""

    manifest: msgspec.Raw
    signature: str | None = None


def manifest_path(table: str) -> str:
    """Returns the path of a table's manifest. It lies beside the table's folder, so that holds only Parquet."""
    return f"{table}.manifest.json"
