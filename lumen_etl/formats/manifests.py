"""Defines the manifests that list the Parquet files of dumps and extracts. Writers and readers share them.

A *dump* is one table's rows, and has one `Manifest`. An *extract* has every raw input of some ledgers, in *parts* of
consecutive ledgers. Its `ExtractManifest` lists the parts, and each part has a `Manifest` for each of its tables.
"""

from collections.abc import Iterable

import msgspec

from lumen_etl.chain.ranges import Ranges
from lumen_etl.formats.feed import LedgerRange as LedgerRange

FORMAT = 1
EXTRACT_MANIFEST = "extract.json"


class ByteRange(msgspec.Struct, frozen=True, array_like=True):
    """A piece of a file that can be fetched and checked alone."""

    start: int
    length: int
    sha256: str


class DumpedFile(msgspec.Struct, frozen=True, omit_defaults=True):
    """One Parquet file of a dump, with the ledgers that it spans and the feed's cursors before and after it."""

    path: str
    from_ledger: int
    to_ledger: int
    from_cursor: str
    to_cursor: str
    rows: int
    bytes: int
    sha256: str
    pieces: list[ByteRange] = []
    """In a part of an extract: each row group, and then the footer. Together they are the whole file."""


class DumpedRange(msgspec.Struct, frozen=True):
    """Consecutive ledgers that a dump holds for the same contracts, at the same version of the table."""

    from_ledger: int
    to_ledger: int
    contracts: list[str] | None
    """The contracts whose rows it has. None means every contract."""
    schema_version: str


class Part(msgspec.Struct, frozen=True, omit_defaults=True):
    """Consecutive ledgers of an extract. Each of their files is named after the part."""

    name: str
    from_ledger: int
    to_ledger: int
    previous_hash: str
    """The hash of the ledger before the first."""
    hash: str
    """The hash of the last ledger."""
    source: str
    sha256: str
    """The hash of the file that has the part's `PartIndex`."""
    is_full: bool = False
    """True if the part ended early because of its size, so that it is never merged with another."""


def spans(parts: Iterable[LedgerRange | DumpedRange | DumpedFile | Part]) -> Ranges:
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
    extra_columns: list[str] = []
    """The columns that the files have after `columns`. Each is another form of an amount."""

    @property
    def ledgers(self) -> Ranges:
        """The ledgers that the dump holds, together with those that the operator gave up on."""
        return spans([*self.ranges, *self.skipped, *filter(None, [self.coverage])])


class PartIndex(msgspec.Struct, frozen=True):
    """Lists the files of one part of an extract, and the row groups that a reader of each contract needs."""

    tables: dict[str, Manifest]
    row_groups: dict[str, dict[str, list[int]]]
    """The numbers of the row groups, by table and then by the last characters of a contract's address."""
    code_changes: list[str]
    """The contracts that were deployed or upgraded in these ledgers."""


class ExtractManifest(msgspec.Struct, frozen=True):
    """Lists an extract's parts, in the order of their ledgers."""

    format: int
    network: str
    parts: list[Part]
    tables: list[str] = []
    """The plugin tables that are kept beside the raw inputs. Each has a manifest of its own, as in a dump."""


class SignedManifest(msgspec.Struct, omit_defaults=True):
    """A manifest's JSON and its signature. They are one file, so that a reader never gets a mismatched pair."""

    manifest: msgspec.Raw
    signature: str | None = None
    sha256: str | None = None
    """The manifest's hash. An extract has no key to sign with, and gives this so that damage shows."""


def manifest_path(table: str) -> str:
    """Returns the path of a table's manifest. It lies beside the table's folder, so that holds only Parquet."""
    return f"{table}.manifest.json"


def latest_path(table: str) -> str:
    """Returns the path of a latest table's one file. It is the only kind that is replaced under its own name."""
    return f"{table}/latest.parquet"
