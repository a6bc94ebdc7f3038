"""Builds and stores the entries of the locators, which map a value to the ledgers that hold it.

An *entry* is one number that packs a value's hash (a bucket and a fingerprint), a tag of the contract, and the ledger's
offset in its segment. A *lookup* names what is indexed, such as `events.tx_hash`.
"""

import tempfile
from collections import defaultdict

import numpy as np
import polars as pl
from psycopg import sql

from lumen_etl.chain.addresses import ANY_ADDRESS
from lumen_etl.native.jit import Ints
from lumen_etl.native.slices import Slices, address_of, flattened, integers
from lumen_etl.store.locators import directory, locator_index
from lumen_etl.store.locators.locator_index import (
    FINGERPRINT_BITS,
    HASH_BITS,
    KEY_BITS,
    KEY_SHIFT,
    OFFSET_BITS,
    TAG_BITS,
)
from lumen_etl.store.postgres import wire
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.postgres.hash_columns import hash_slices
from lumen_etl.store.schema.tables import EVENTS, TableSpec

_MAX_ENTRIES_IN_MEMORY = 8_000_000
_COLUMNS = ("lookup", "bucket", "segment", "fingerprints", "entries")


def entries_of(spec: TableSpec, frame: pl.DataFrame, segment: int) -> dict[str, Ints]:
    """Returns the entries for a frame of a table's rows, by lookup. The rows are in the segment `segment`.

    A frame of events must also have the column `topic_texts`, with the JSON of each topic.
    """
    if not locator_index.lookups_of(spec):
        return {}
    contracts = hash_slices(Slices.of(frame["contract_id"]))
    # An entry's low bits are the tag of the row's contract and the offset of its ledger.
    low_bits = ((contracts >> (HASH_BITS - TAG_BITS)) << OFFSET_BITS) | (integers(frame["ledger"]) - segment)

    def pack(values: Slices, rows: Ints, seeds: Ints | int = 0) -> Ints:
        """Returns the distinct entries of the values that are not null. `rows` gives each value's row."""
        entries = ((hash_slices(values, seeds) >> (HASH_BITS - KEY_BITS)) << KEY_SHIFT) | low_bits[rows]
        return _distinct(np.sort(entries[values.sizes >= 0]))

    every_row = np.arange(len(frame))
    if spec != EVENTS:
        by_lookup = defaultdict(list)
        for name, shared_name in spec.located_columns.items():
            by_lookup[f"{spec.name}.{shared_name}"].append(pack(Slices.of(frame[name]), every_row))
        return {
            lookup: _distinct(np.sort(np.concatenate(parts))) if parts[1:] else parts[0]
            for lookup, parts in by_lookup.items()
        }

    # The topics of all the events are put in one column. `rows` has each topic's event.
    texts, counts = flattened(frame["topic_texts"])
    topics, rows = Slices.of(texts), np.repeat(every_row, counts)
    topic_place = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    is_located = topic_place < locator_index.LOCATED_TOPICS
    # An address is also located where it is in a later topic, inside a Vec or Map topic, or in the event's value.
    is_searched = ~is_located | (texts.str.starts_with("[") | texts.str.starts_with("{")).to_numpy()
    others = pl.concat([texts.filter(pl.Series(is_searched)), frame["decoded_value"]])
    addresses, found = flattened(others.str.extract_all(f'"{ANY_ADDRESS}"'))
    address_rows = np.repeat(np.concatenate([rows[is_searched], every_row]), found)
    # The seeds are those that `topic_key` uses: the contract's hash, XORed with the topic's place.
    by_topic = pack(topics.take(is_located), rows[is_located], (contracts[rows] ^ topic_place)[is_located])
    by_address = pack(Slices.of(addresses), address_rows, contracts[address_rows] ^ locator_index.OTHER_ADDRESSES)
    low_bits &= (1 << OFFSET_BITS) - 1  # A transaction needs one entry, whichever contracts it touched.
    return {
        locator_index.TOPICS: np.concatenate([by_topic, by_address]),
        locator_index.TRANSACTIONS: pack(Slices.of(frame["tx_hash"]), every_row),
    }


def _run_starts(ordered: Ints) -> Ints:
    """Returns the index at which each run of equal values begins. The values are sorted and not negative."""
    return np.flatnonzero(np.diff(ordered, prepend=-1))


def _distinct(ordered: Ints) -> Ints:
    return ordered[_run_starts(ordered)]


class PendingEntries:
    """Collects one table's entries for one segment, in a temporary file so that memory stays bounded."""

    def __init__(self, segment: int) -> None:
        self._segment = segment
        self._file = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115
        self._pieces: dict[str, list[tuple[int, int]]] = defaultdict(list)
        """By lookup, the offset in the file and the number of entries of each array that was added."""

    def close(self) -> None:
        self._file.close()

    def add(self, entries: dict[str, Ints]) -> None:
        for lookup, values in entries.items():
            if len(values):
                self._pieces[lookup].append((self._file.tell(), len(values)))
                self._file.write(values.data)

    def store(self, connection: Connection, *, replace: bool) -> None:
        """Writes the collected entries to `lumen.locators`.

        `replace` first deletes the segment's entries, for a write that leaves none of its old rows.
        """
        if self._pieces:
            directory.count_write(connection, self._pieces, self._segment)
        for lookup, pieces in self._pieces.items():
            if replace:
                locator_index.delete(connection, lookup, self._segment)
            loaded: list[Ints] = []
            for number, (start, count) in enumerate(pieces, 1):
                self._file.seek(start)
                loaded.append(np.frombuffer(self._file.read(8 * count), np.int64))
                if number == len(pieces) or sum(map(len, loaded)) >= _MAX_ENTRIES_IN_MEMORY:
                    entries, loaded = np.concatenate(loaded), []
                    self._copy(connection, lookup, entries)

    def _copy(self, connection: Connection, lookup: str, entries: Ints) -> None:
        """Sorts the entries, and writes a row for each bucket with its distinct fingerprints and its entries."""
        if lookup == locator_index.TOPICS:
            locator_index.add_to_checksum(connection, self._segment, locator_index.checksum_of(entries))
        entries.sort()
        keys = _distinct(entries >> KEY_SHIFT)
        first_keys = _run_starts(keys >> FINGERPRINT_BITS)
        buckets = keys[first_keys] >> FINGERPRINT_BITS
        first_entries = np.searchsorted(entries, buckets << FINGERPRINT_BITS + KEY_SHIFT)
        fingerprints = Slices.of_fixed((keys & (1 << FINGERPRINT_BITS) - 1).astype(">i4"))
        _, data = wire.join_fields(
            [
                Slices.of_fixed(np.full(len(buckets), lookup.encode())),
                Slices.of_fixed(buckets.astype(">i4")),
                Slices.of_fixed(np.full(len(buckets), self._segment, ">i4")),
                wire.encode_arrays(fingerprints, np.diff(first_keys, append=len(keys)), wire.INT4_OID),
                Slices(
                    address_of(entries) + 8 * first_entries, 8 * np.diff(first_entries, append=len(entries)), entries
                ),
            ]
        )
        with wire.copying(connection, sql.Identifier("lumen", "locators"), _COLUMNS) as copy:
            copy.write(data.data)
