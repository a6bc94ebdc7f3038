"""Turns the bytes of buckets into Polars frames of their records, with no regard yet to which record of a key wins."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from hashlib import sha256

import numpy as np
import polars as pl

from lumen_etl.chain.networks import Network
from lumen_etl.errors import XdrError
from lumen_etl.native.jit import Ints
from lumen_etl.native.slices import Slices, address_of, scratch
from lumen_etl.xdr import render, tags, walker
from lumen_etl.xdr.buckets import marks, records
from lumen_etl.xdr.definitions import enum_members
from lumen_etl.xdr.details.assets import ASSET_MARKS, AssetTable
from lumen_etl.xdr.details.rows import ACCOUNT_ADDRESS, KEY_BYTES
from lumen_etl.xdr.details.selection import MarkSelector
from lumen_etl.xdr.identifiers import contract_addresses
from lumen_etl.xdr.program import Program, compile_type
from lumen_etl.xdr.scan import fault_error, wanted_words
from lumen_etl.xdr.versions import KNOWN_TAGS

_MARKS_PER_RECORD = 16
_SMALLEST_ROW_BYTES = 44  # The shortest record that becomes a row is the key of a lifetime.
_ACCOUNT_VALUE_START = tags.ADDRESS.to_bytes(4) + ACCOUNT_ADDRESS.to_bytes(4) + bytes(4)


@dataclass(frozen=True)
class BucketRecords:
    """Some consecutive records of a bucket.

    Every frame has these columns:
    - `position`: the number of records that the scanner has passed before this one, wanted or not.
    - `ledger`: the last ledger that changed the entry. It is null for a record with only a key, which says that the
      entry has left this bucket list.
    - `shard`: the first byte of the holder's key or of `key_hash`. It spreads keys evenly over 256 values.
    """

    balances: pl.DataFrame
    """Accounts and trustlines, with `contract_id`, `holder`, `asset` and `amount`."""
    entries: pl.DataFrame
    """Contracts' storage and WASM, with `key_hash`, `is_archived`, `contract_id`, `is_persistent`, `key` and `value`.

    `key_hash` is the SHA-256 of the LedgerKey. WASM has an empty `contract_id`, its hash as `key`, and its module as
    `value`.
    """
    lifetimes: pl.DataFrame
    """TTL entries, with `key_hash` and `live_until_ledger`."""


@cache
def _program(is_hot_archive: bool) -> Program:
    known_tags = {"ContractDataEntry.ext": KNOWN_TAGS["ContractDataEntry.ext"]}
    return compile_type("HotArchiveBucketEntry" if is_hot_archive else "BucketEntry", marks.ENTRY_MARKS, {}, known_tags)


@cache
def _type_tag(name: str) -> bytes:
    """Returns the XDR that starts a LedgerKey of this type."""
    return next(value for value, member in enum_members("LedgerEntryType").items() if member == name).to_bytes(4)


class BucketScanner:
    """Scans buckets for the records of some contracts, or of all if `contracts` is empty.

    It keeps all WASM and all lifetimes. It leaves out nonces, pool shares, and the types of entry that no table holds.
    """

    def __init__(self, network: Network, contracts: Collection[str] = ()) -> None:
        self._wanted = wanted_words(contracts)
        self._assets, self._selector = AssetTable(network), MarkSelector(ASSET_MARKS)
        self._work = scratch(walker.STACK_SLOTS), scratch(_MARKS_PER_RECORD)
        self._marks = self._rows = scratch(0)
        self._position = 0

    def scan(self, pieces: Iterable[bytes], *, is_hot_archive: bool) -> Iterator[BucketRecords]:
        """Yields the records of one bucket, given its unpacked bytes in pieces that may end anywhere."""
        program, unread = _program(is_hot_archive), b""
        for piece in pieces:
            data = unread + piece
            if len(self._marks) < len(data) // 2 + 2:
                self._marks = scratch(len(data) + 2)
                self._rows = scratch((2 * len(data) // _SMALLEST_ROW_BYTES + 2) * records.WIDTH)
            base = address_of(np.frombuffer(data, np.uint8))
            end = records.walk_records(program.code, program.entry, base, base + len(data), self._work, self._marks)
            if end < 0:
                raise fault_error(end)
            yield self._collect(data, is_hot_archive)
            unread = data[end - base :]
        if unread:
            raise fault_error(walker.CUT_SHORT)

    def _collect(self, data: bytes, is_hot_archive: bool) -> BucketRecords:
        """Returns the wanted records among those that were just walked, which lie in `data`."""
        asset_marks, _, _ = self._selector.select(self._marks)
        assets, places = self._assets.look_up(self._marks, asset_marks), np.zeros(marks.COUNT, np.int64)
        count, walked = records.select_records(
            self._marks, assets, self._assets.native, self._wanted, places, self._rows
        )
        if count < 0:
            raise fault_error(count)
        table = self._rows[: count * records.WIDTH].reshape(-1, records.WIDTH)
        if count and table[:, records.LEDGER].max() > np.iinfo(np.int32).max:
            raise XdrError("an entry was last changed in an impossible ledger")
        table[:, records.INDEX] += self._position
        self._position += walked
        kinds = table[:, records.KIND]
        return BucketRecords(
            _balances(_Rows(table[kinds == records.BALANCE], data)),
            _entries(_Rows(table[kinds >= records.STORAGE], data), is_hot_archive),
            _lifetimes(_Rows(table[kinds == records.LIFETIME], data)),
        )


class _Rows:
    """Some of the rows that `records.select_records` filled, which point into `data`."""

    def __init__(self, table: Ints, data: bytes) -> None:
        self.columns, self._data = np.ascontiguousarray(table.T), data

    def slices(self, column: int) -> Slices:
        """Returns the bytes whose addresses are in this column, and whose sizes are in the next."""
        return Slices(self.columns[column], self.columns[column + 1], self._data)

    def contracts(self) -> pl.Series:
        owners = self.columns[records.OWNER]
        return contract_addresses(Slices(owners, np.where(owners, KEY_BYTES, -1), self._data))

    def frame(self, **columns: pl.Series) -> pl.DataFrame:
        """Returns a frame of these columns and those that every kind of record has. `shard` can be given too."""
        common = {
            "position": pl.Series(self.columns[records.INDEX].copy()),
            "ledger": pl.Series(self.columns[records.LEDGER].astype(np.int32)).replace(records.NO_ENTRY, None),
            "shard": pl.Series(self.columns[records.FIRST_BYTE].astype(np.uint8)),
        }
        return pl.DataFrame(common | columns)

    def numbers(self) -> pl.Series:
        return pl.Series(self.columns[records.NUMBER].copy())


def _balances(rows: _Rows) -> pl.DataFrame:
    holders = pl.select(pl.lit(_ACCOUNT_VALUE_START) + rows.slices(records.ID).binary()).to_series()
    return rows.frame(
        contract_id=rows.contracts(),
        holder=render.text_of(holders, tags.ADDRESS),
        asset=render.to_text(rows.slices(records.VALUE), tags.STRING),
        amount=rows.numbers(),
    )


def _lifetimes(rows: _Rows) -> pl.DataFrame:
    return rows.frame(key_hash=rows.slices(records.ID).binary(), live_until_ledger=rows.numbers())


def _entries(rows: _Rows, is_archived: bool) -> pl.DataFrame:
    identities = rows.slices(records.ID).binary()
    types = pl.Series([_type_tag("CONTRACT_DATA"), _type_tag("CONTRACT_CODE")])
    ledger_keys = types.gather(rows.columns[records.KIND] - records.STORAGE) + identities
    hashes = np.frombuffer(b"".join([sha256(key).digest() for key in ledger_keys.to_list()]), np.uint8)
    return rows.frame(
        shard=pl.Series(hashes[::KEY_BYTES].copy()),
        key_hash=Slices.of_fixed(hashes.view(f"V{KEY_BYTES}")).binary(),
        is_archived=pl.repeat(is_archived, len(identities), eager=True),
        contract_id=rows.contracts(),
        is_persistent=rows.numbers() == 1,
        key=rows.slices(records.KEY).binary().fill_null(identities),
        value=rows.slices(records.VALUE).binary(),
    )
