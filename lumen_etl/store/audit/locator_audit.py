"""Checks a segment's locators against its rows, and restores the entries that they lack.

A *locator* maps the hash of a value to the ledgers that hold it, and a *lookup* is one kind of value, such as event
topics. Each *entry* is a 64-bit integer that packs the hash (a bucket and a fingerprint), a tag of the contract and the
ledger's offset in its segment. A false entry only costs a reader a look at one ledger, but a missing one hides rows.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing

import numpy as np
import polars as pl
from psycopg import sql

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.native.jit import Ints
from lumen_etl.native.slices import flattened, grouped
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.locators import locator_index
from lumen_etl.store.locators.locator_entries import PendingEntries, entries_of
from lumen_etl.store.locators.locator_index import FINGERPRINT_BITS, KEY_SHIFT, OFFSET_BITS, WHOLE_SEGMENT
from lumen_etl.store.postgres import wire
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.schema.columns import CONTRACT_ID, LEDGER, TX_HASH, Column
from lumen_etl.store.schema.ddl import physical
from lumen_etl.store.schema.kinds import ColumnKind
from lumen_etl.store.schema.tables import EVENTS, TableSpec
from lumen_etl.xdr import render

_ROWS_PER_READ = 80_000
_BUCKETS_PER_READ = 1024
_FINGERPRINT_MASK = (1 << FINGERPRINT_BITS) - 1
# In its binary form, an int4 array without nulls is a header of 20 bytes, then a size and a value for each item.
_WELL_FORMED = "length(entries) %% 8 = 0 and length(array_send(fingerprints)) = 20 + 8 * cardinality(fingerprints)"
_EVENT_COLUMNS = (
    TX_HASH,
    Column("topics", ColumnKind.BYTES_LIST),
    Column("decoded_value", ColumnKind.TEXT),
)


def entries_of_rows(
    connection: Connection, spec: TableSpec, table: str, condition: sql.Composable, segment: int
) -> Iterator[dict[str, Ints]]:
    """Yields the entries, by lookup, for a physical table's rows that meet the condition, a batch of rows at a time."""
    located = _EVENT_COLUMNS if spec == EVENTS else [c for c in spec.stored_columns if c.name in spec.located_columns]
    if not located:
        return
    columns = [LEDGER, CONTRACT_ID, *located]
    rows = sql.SQL("from {} where {}").format(physical(table), condition)
    parts = sql.SQL(
        """select min(ledger), max(ledger) from
           (select ledger, (sum(count(*)) over (order by ledger))::int8 / {} as part {} group by 1) as counted
           group by part"""
    )
    for first, last in connection.execute(parts.format(_ROWS_PER_READ, rows)).fetchall():
        query = sql.SQL("select * {} and {}").format(rows, Scope(Span(first, last)).condition)
        frame = wire.read_frame(connection, columns, query)
        if spec == EVENTS:
            topics, counts = flattened(frame["topics"])
            frame = frame.with_columns(topic_texts=grouped(render.json_of(topics), counts))
        if len(frame):
            yield entries_of(spec, frame, segment)


def missing_entries(connection: Connection, spec: TableSpec, segment: Span) -> dict[str, Ints]:
    """Returns, by lookup, the entries that a segment's rows need and that a search would not find.

    The rows are read before the locators, so a write in the meantime cannot make an entry look missing.
    """
    needed = defaultdict(list)
    for entries in entries_of_rows(connection, spec, spec.name, Scope(segment).condition, segment.first):
        for lookup, values in entries.items():
            needed[lookup].append(values)
    missing = {}
    while needed:
        lookup, parts = needed.popitem()
        expected = np.sort(np.concatenate(parts))
        lacking = []
        for buckets in locator_index.BUCKETS.split(_BUCKETS_PER_READ):
            start, end = (
                np.searchsorted(expected, (buckets.first << FINGERPRINT_BITS + KEY_SHIFT)),
                np.searchsorted(expected, (buckets.last + 1 << FINGERPRINT_BITS + KEY_SHIFT) - 1, "right"),
            )
            if len(in_buckets := expected[start:end]):
                reachable = _reachable(connection, lookup, segment.first, buckets)
                lacking.append(in_buckets[~_is_in(in_buckets, reachable)])
        if any(map(len, lacking)):
            missing[lookup] = np.concatenate(lacking)
    return missing


def damaged_ledgers(connection: Connection, spec: TableSpec, segment: Span) -> dict[str, Ranges]:
    """Returns, by lookup, the ledgers in which a search can miss rows. A malformed locator affects all ledgers."""
    found = {
        lookup: Ranges.of((np.unique(entries & (1 << OFFSET_BITS) - 1) + segment.first).tolist())
        for lookup, entries in missing_entries(connection, spec, segment).items()
    }
    query = f"select exists (select from lumen.locators where {WHOLE_SEGMENT} and not ({_WELL_FORMED}))"
    for lookup in locator_index.lookups_of(spec):
        if lookup not in found and scalar(connection, query, [lookup, segment.first, *locator_index.BUCKETS]):
            found[lookup] = Ranges([segment])
    return found


def restore(connection: Connection, spec: TableSpec, segment: Span) -> None:
    """Deletes a segment's malformed locators and adds the missing entries.

    It needs no lock, since it removes nothing that a search could use.
    """
    query = f"delete from lumen.locators where {WHOLE_SEGMENT} and not ({_WELL_FORMED})"
    for lookup in locator_index.lookups_of(spec):
        connection.execute(query, [lookup, segment.first, *locator_index.BUCKETS])
    with closing(PendingEntries(segment.first)) as pending:
        pending.add(missing_entries(connection, spec, segment))
        with connection.transaction():
            pending.store(connection, replace=False)


def renew_checksum(connection: Connection, segment: int) -> None:
    """Records the checksum of a segment's topic locators as they are now, so that rebuilds may rely on them.

    Call it under the segment's lock, once the locators have been checked.
    """
    total = sum(map(locator_index.checksum_of, _topic_entries(connection, segment)))
    locator_index.delete_checksum(connection, segment)
    locator_index.add_to_checksum(connection, segment, total)


def checked_topic_entries(connection: Connection, segment: int, prefixes: Ints) -> Ints | None:
    """Returns a segment's topic entries whose hashes are among `prefixes`.

    It returns None if the segment has no checksum, or if its entries do not match the checksum.
    """
    found, total = [], 0
    with connection.transaction():
        connection.execute("set transaction isolation level repeatable read")
        if (recorded := locator_index.read_checksum(connection, segment)) is None:
            return None
        for entries in _topic_entries(connection, segment):
            total += locator_index.checksum_of(entries)
            found.append(entries[_is_in(entries >> KEY_SHIFT, prefixes)])
    return np.concatenate(found) if total % locator_index.CHECKSUM_MODULUS == recorded else None


def _topic_entries(connection: Connection, segment: int) -> Iterator[Ints]:
    """Yields all of a segment's topic entries, a batch of buckets at a time."""
    query = f"select string_agg(entries, '') from lumen.locators where {WHOLE_SEGMENT} and length(entries) %% 8 = 0"
    for buckets in locator_index.BUCKETS.split(_BUCKETS_PER_READ):
        ((packed,),) = connection.execute(query, [locator_index.TOPICS, segment, *buckets], binary=True)
        yield np.frombuffer(packed or b"", "<i8")


def _reachable(connection: Connection, lookup: str, segment: int, buckets: Span) -> Ints:
    """Returns the entries of these buckets that a search can find.

    A search finds an entry only if it is in the row of its own bucket, and that row lists its fingerprint.
    """
    ((sizes, packed, listed),) = connection.execute(
        f"""select string_agg(int4send(bucket) || int4send(length(entries) / 8) || int4send(cardinality(fingerprints)),
                              ''),
                   string_agg(entries, ''), string_agg(substr(array_send(fingerprints), 21), '')
            from lumen.locators where {WHOLE_SEGMENT} and {_WELL_FORMED}""",
        [lookup, segment, *buckets],
        binary=True,
    )
    row_buckets, entry_counts, fingerprint_counts = np.frombuffer(sizes or b"", ">i4").astype(np.int64).reshape(-1, 3).T
    entries, rows = np.frombuffer(packed or b"", "<i8"), np.arange(len(row_buckets))
    # In binary form each item of an array follows its size, so every second number is a fingerprint.
    fingerprints = np.frombuffer(listed or b"", ">u4")[1::2].astype(np.int64)
    keys, row_of_entry = entries >> KEY_SHIFT, np.repeat(rows, entry_counts)
    # Each fingerprint is paired with the number of its row, so that one test covers all the rows.
    is_listed = _is_in(
        row_of_entry << 32 | keys & _FINGERPRINT_MASK, np.repeat(rows, fingerprint_counts) << 32 | fingerprints
    )
    reachable: Ints = entries[is_listed & (keys >> FINGERPRINT_BITS == row_buckets[row_of_entry])]
    return reachable


def _is_in(values: Ints, among: Ints) -> np.typing.NDArray[np.bool_]:
    """Returns a mask of the values that occur in `among`. It hashes, which is several times faster than `np.isin`."""
    return pl.Series(values).is_in(pl.Series(among, dtype=pl.Int64).implode()).to_numpy()
