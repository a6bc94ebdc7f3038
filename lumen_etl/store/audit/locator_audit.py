"""Checks a segment's locators against its rows, and restores the entries that they lack.

A false entry only costs a reader a look at one ledger, but a missing one hides rows.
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
    """The entries that the rows of a physical table need, a part at a time."""
    own = _EVENT_COLUMNS if spec == EVENTS else [Column(name, ColumnKind.TEXT) for name in spec.located_columns]
    if not own:
        return
    columns = [LEDGER, CONTRACT_ID, *own]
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
    """By lookup. The rows are read first, so a write in the meantime can only add to the entries that are found."""
    needed = defaultdict(list)
    for entries in entries_of_rows(connection, spec, spec.name, Scope(segment).condition, segment.first):
        for lookup, values in entries.items():
            needed[lookup].append(values)
    missing = {}
    while needed:
        lookup, parts = needed.popitem()
        wanted = np.sort(np.concatenate(parts))
        lacking = []
        for buckets in locator_index.BUCKETS.split(_BUCKETS_PER_READ):
            start, end = (
                np.searchsorted(wanted, (buckets.first << FINGERPRINT_BITS + KEY_SHIFT)),
                np.searchsorted(wanted, (buckets.last + 1 << FINGERPRINT_BITS + KEY_SHIFT) - 1, "right"),
            )
            if len(own := wanted[start:end]):
                lacking.append(own[~_is_in(own, _reachable(connection, lookup, segment.first, buckets))])
        if any(map(len, lacking)):
            missing[lookup] = np.concatenate(lacking)
    return missing


def damaged(connection: Connection, spec: TableSpec, segment: Span) -> dict[str, Ranges]:
    """By lookup, the ledgers in which a search can miss rows."""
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
    """Needs no lock, since it removes nothing that a search could use."""
    query = f"delete from lumen.locators where {WHOLE_SEGMENT} and not ({_WELL_FORMED})"
    for lookup in locator_index.lookups_of(spec):
        connection.execute(query, [lookup, segment.first, *locator_index.BUCKETS])
    with closing(PendingEntries(segment.first)) as pending:
        pending.add(missing_entries(connection, spec, segment))
        with connection.transaction():
            pending.store(connection, replace=False)


def renew_checksum(connection: Connection, segment: int) -> None:
    """Vouches for the locators of topics as they are now. Call it under the segment's lock, once they are checked."""
    total = sum(map(locator_index.checksum_of, _topic_entries(connection, segment)))
    locator_index.delete_checksum(connection, segment)
    locator_index.add_to_checksum(connection, segment, total)


def checked_topic_entries(connection: Connection, segment: int, prefixes: Ints) -> Ints | None:
    """The entries that start with these bits, or None unless the segment's entries are exactly those written."""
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
    query = f"select string_agg(entries, '') from lumen.locators where {WHOLE_SEGMENT} and length(entries) %% 8 = 0"
    for buckets in locator_index.BUCKETS.split(_BUCKETS_PER_READ):
        ((packed,),) = connection.execute(query, [locator_index.TOPICS, segment, *buckets], binary=True)
        yield np.frombuffer(packed or b"", "<i8")


def _reachable(connection: Connection, lookup: str, segment: int, buckets: Span) -> Ints:
    """The entries that a search finds: those in the right bucket, in a row that lists their fingerprint."""
    ((sizes, packed, listed),) = connection.execute(
        f"""select string_agg(int4send(bucket) || int4send(length(entries) / 8) || int4send(cardinality(fingerprints)),
                              ''),
                   string_agg(entries, ''), string_agg(substr(array_send(fingerprints), 21), '')
            from lumen.locators where {WHOLE_SEGMENT} and {_WELL_FORMED}""",
        [lookup, segment, *buckets],
        binary=True,
    )
    own_buckets, entry_counts, fingerprint_counts = np.frombuffer(sizes or b"", ">i4").astype(np.int64).reshape(-1, 3).T
    entries, rows = np.frombuffer(packed or b"", "<i8"), np.arange(len(own_buckets))
    fingerprints = np.frombuffer(listed or b"", ">u4")[1::2].astype(np.int64)
    keys, owners = entries >> KEY_SHIFT, np.repeat(rows, entry_counts)
    is_listed = _is_in(
        owners << 32 | keys & _FINGERPRINT_MASK, np.repeat(rows, fingerprint_counts) << 32 | fingerprints
    )
    reachable: Ints = entries[is_listed & (keys >> FINGERPRINT_BITS == own_buckets[owners])]
    return reachable


def _is_in(values: Ints, among: Ints) -> np.typing.NDArray[np.bool_]:
    """By hashing, which is several times quicker than `np.isin`."""
    return pl.Series(values).is_in(pl.Series(among, dtype=pl.Int64).implode()).to_numpy()
