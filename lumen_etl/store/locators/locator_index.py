"""Searches and maintains the locators, which find the ledgers that hold a value without visiting every segment.

A *lookup* names what is indexed, such as `events.tx_hash`. An *entry* is one 63-bit number. From the top, it packs the
*bucket* and the *fingerprint*, which are the leading bits of the value's hash, then a *tag* that is the leading bits of
the contract's hash, then the ledger's offset in its segment. A segment is identified by its first ledger.

A row of `lumen.locators` holds the entries of one bucket from one write. So a search reads one small row for each
segment, and a bulk write adds thousands of rows, not millions. Hashes can collide, so a search may name a few ledgers
that do not hold the value, but it never misses one that does. A long search skips segments by the `directory`.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.store.locators import directory
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.postgres.hashing import hash_bytes
from lumen_etl.store.schema import segments
from lumen_etl.store.schema.tables import EVENTS, TableSpec

BUCKET_BITS, FINGERPRINT_BITS, TAG_BITS, OFFSET_BITS = 13, 24, 12, 14
KEY_BITS = BUCKET_BITS + FINGERPRINT_BITS
KEY_SHIFT = TAG_BITS + OFFSET_BITS
HASH_BITS = 63

BUCKETS = Span(0, (1 << BUCKET_BITS) - 1)
CHECKSUM_MODULUS = 1 << 64
# This condition matches one segment's rows. Naming each bucket lets it use the index, which ends with the segment.
WHOLE_SEGMENT = "lookup = %s and segment = %s and bucket = any(array(select generate_series(%s::int4, %s::int4)))"
_IN_BUCKET = "lookup = %(lookup)s and bucket = %(bucket)s and segment between %(first)s and %(last)s"
_HOLDS_KEY = f"{_IN_BUCKET} and %(fingerprint)s::int4 = any(fingerprints)"
_NEWEST_MATCH = f"""
    select segment, string_agg(entries, '') from lumen.locators where {_HOLDS_KEY} {{}}
    group by segment order by segment desc limit 1"""
# This searches the bucket's newest segments. It also returns where it stopped, if the bucket has older ones.
_NEAR_MATCH = f"""
    select case when oldest <= stop then stop end, match.*
    from (select (select segment from lumen.locators where {_IN_BUCKET} order by segment limit 1) as oldest,
                 (select segment from lumen.locators where {_IN_BUCKET} order by segment desc limit 1)
                 - %(reach)s::int4 as stop offset 0) as bounds
    left join lateral ({_NEWEST_MATCH.format("and segment > stop")}) as match on true"""
_NEAR_SEGMENTS = 16  # Reading this many segments' rows costs about as much as asking the directory.

TRANSACTIONS = "events.tx_hash"
TOPICS = "events.topics"
LOCATED_TOPICS = 4  # Only an event's first topics are located by their place.
# An address in an event's value, nested in a topic, or in a later topic is located as if it were a topic at this place.
OTHER_ADDRESSES = LOCATED_TOPICS


@dataclass(frozen=True)
class LocatorKey:
    """A value to search for, given by its lookup and its hash."""

    lookup: str
    hash: int
    contract: str | None = None
    """If set, `locate` keeps only the entries that have this contract's tag."""


Term = Sequence[LocatorKey]  # A ledger satisfies a term if it holds any one of the keys.


class Located(NamedTuple):
    """The ledgers of one segment that may hold a match, newest first. The list may be empty."""

    segment: int
    ledgers: list[int]


def transaction_key(tx_hash: bytes) -> LocatorKey:
    return LocatorKey(TRANSACTIONS, hash_bytes(tx_hash))


def topic_key(contract: str, place: int, json_text: str) -> LocatorKey:
    """Returns the key for a contract's events whose topic number `place` has this JSON.

    The contract is part of the hash, since a topic such as `transfer` is in every ledger of many contracts.
    """
    return LocatorKey(TOPICS, hash_bytes(json_text.encode(), hash_bytes(contract.encode()) ^ place))


def column_key(table: str, column: str, value: str | bytes, contract: str | None) -> LocatorKey:
    """Returns the key for a value in the locators named after `column`, for one contract or, given None, for any."""
    return LocatorKey(f"{table}.{column}", hash_bytes(value.encode() if isinstance(value, str) else value), contract)


def locate(connection: Connection, terms: Sequence[Term], span: Span, segment_ledgers: int) -> Iterator[Located]:
    """Yields the ledgers of `span` that may satisfy all the terms, a segment at a time, newest first.

    A segment that turns out to have none is yielded with an empty list, so that the caller can stop a long search.
    """
    lowest, segment = span.first - span.first % segment_ledgers, span.last
    # For each key, this has its newest segment at or before `segment`, and its ledgers there.
    found: dict[LocatorKey, tuple[int, set[int]]] = {}

    def newest(key: LocatorKey) -> int:
        if key not in found or found[key][0] > segment:
            found[key] = _newest_match(connection, key, Span(lowest, segment), segment_ledgers) or (-1, set())
        return found[key][0]

    while segment >= lowest:
        # Each term moves the search back to its own newest segment, until all the terms agree on one.
        segment_by_term = []
        for term in terms:
            segment = max(map(newest, term))
            if segment < lowest:
                return
            segment_by_term.append(segment)
        if segment_by_term[0] != segment:
            yield Located(segment_by_term[0], [])
            continue
        matches = (set().union(*(found[key][1] for key in term if found[key][0] == segment)) for term in terms)
        inside = (ledger for ledger in set.intersection(*matches) if span.first <= ledger <= span.last)
        yield Located(segment, sorted(inside, reverse=True))
        segment -= 1


def locate_any(
    connection: Connection, alternatives: Sequence[Sequence[Term]], span: Span, segment_ledgers: int
) -> Iterator[Located]:
    """Yields, as `locate` does, the ledgers that may satisfy all the terms of at least one alternative."""
    searches = (locate(connection, terms, span, segment_ledgers) for terms in alternatives)
    if len(alternatives) == 1:  # Merging would read a segment ahead.
        yield from next(searches)
    for segment, found in groupby(heapq.merge(*searches, reverse=True), attrgetter("segment")):
        yield Located(segment, sorted(set().union(*(located.ledgers for located in found)), reverse=True))


def ledgers_in_segment(
    connection: Connection, keys: Collection[LocatorKey], segment: int
) -> dict[LocatorKey, set[int]]:
    """Returns the ledgers of one segment that may hold each key, in one query. The keys share one lookup."""
    if not keys:
        return {}
    prefixes = prefixes_of(keys)
    rows = connection.execute(
        """select entries from (select bucket, array_agg(fingerprint) as wanted
                                from unnest(%b::int4[], %b::int4[]) as key (bucket, fingerprint) group by 1) as keys
           join lumen.locators using (bucket) where lookup = %s and segment = %s and fingerprints && wanted""",
        [
            (prefixes >> FINGERPRINT_BITS).tolist(),
            (prefixes & (1 << FINGERPRINT_BITS) - 1).tolist(),
            next(iter(keys)).lookup,
            segment,
        ],
        binary=True,
    )
    entries = np.frombuffer(b"".join(packed for (packed,) in rows), "<i8")
    return ledgers_by_key(entries[np.isin(entries >> KEY_SHIFT, prefixes)], keys, segment)


def prefixes_of(keys: Collection[LocatorKey]) -> npt.NDArray[np.int64]:
    """Returns each key's bucket and fingerprint as one number, which is what the key's entries start with."""
    return np.array([key.hash >> HASH_BITS - KEY_BITS for key in keys], np.int64)


def ledgers_by_key(
    entries: npt.NDArray[np.int64], keys: Collection[LocatorKey], segment: int
) -> dict[LocatorKey, set[int]]:
    """Returns, for each key, the ledgers that these entries of one segment name. Contracts' tags are ignored."""
    found = defaultdict(set)
    for entry in entries.tolist():
        found[entry >> KEY_SHIFT].add(segment + (entry & (1 << OFFSET_BITS) - 1))
    return {key: found[key.hash >> HASH_BITS - KEY_BITS] for key in keys}


def oldest_segment(connection: Connection, key: LocatorKey, span: Span, segment_ledgers: int) -> int | None:
    """Returns the first segment that starts within `span` and may hold the key, or None if none does."""
    query = f"select segment from lumen.locators where {_HOLDS_KEY} order by segment limit 1"
    for part in _parts_to_search(connection, key, span, segment_ledgers):
        if (segment := scalar(connection, query, _key_parameters(key, part))) is not None:
            return int(segment)
    return None


def _key_parameters(key: LocatorKey, span: Span) -> dict[str, object]:
    """Returns the parameters of `_HOLDS_KEY`, for the segments that start within `span`."""
    bucket, fingerprint = divmod(key.hash >> HASH_BITS - KEY_BITS, 1 << FINGERPRINT_BITS)
    return {"lookup": key.lookup, "bucket": bucket, "fingerprint": fingerprint} | span._asdict()


def _parts_to_search(connection: Connection, key: LocatorKey, span: Span, segment_ledgers: int) -> list[Span]:
    """Returns the parts of `span`, in order, in which the directory does not rule the key out."""
    if span.size <= _NEAR_SEGMENTS * segment_ledgers:
        return [span]
    slot = key.hash >> HASH_BITS - BUCKET_BITS - directory.SLOT_BITS
    fingerprint = key.hash >> HASH_BITS - KEY_BITS & (1 << FINGERPRINT_BITS) - 1
    return list(Ranges([span]) - directory.ruled_out(connection, key.lookup, slot, fingerprint, span, segment_ledgers))


def delete(connection: Connection, lookup: str, segment: int) -> None:
    """Deletes one lookup's entries for a segment, and their checksum if they have one."""
    connection.execute(f"delete from lumen.locators where {WHOLE_SEGMENT}", [lookup, segment, *BUCKETS])
    if lookup == TOPICS:
        delete_checksum(connection, segment)


def checksum_of(entries: npt.NDArray[np.int64]) -> int:
    """Returns the sum of the entries, modulo 2**64.

    A rebuild reads only the events that the locators of topics name, so it must be able to tell when those are damaged.
    """
    return int(entries.view(np.uint64).sum())


def read_checksum(connection: Connection, segment: int) -> int | None:
    """Returns the checksum of the topic entries that were written for a segment, or None if it is not known."""
    total = scalar(connection, "select total from lumen.locator_checksums where segment = %s", [segment])
    return None if total is None else int(total) % CHECKSUM_MODULUS


def add_to_checksum(connection: Connection, segment: int, amount: int) -> None:
    """Adds the checksum of newly written topic entries to the segment's. An unknown checksum stays unknown."""
    connection.execute(
        """insert into lumen.locator_checksums as stored values (%s, %s::numeric)
           on conflict (segment) do update set total = stored.total + excluded.total""",
        [segment, amount],
    )


def delete_checksum(connection: Connection, segment: int) -> None:
    connection.execute("delete from lumen.locator_checksums where segment = %s", [segment])


def compact(connection: Connection, lookup: str, segment: int) -> None:
    """Merges the rows that many small writes left in each bucket, in short transactions."""
    for buckets in BUCKETS.split(128):
        connection.execute(
            f"""with pieces as (delete from lumen.locators where {WHOLE_SEGMENT} returning *)
                insert into lumen.locators select lookup, bucket, segment, array_agg, string_agg from
                (select lookup, bucket, segment, array_agg(distinct fingerprint)
                 from pieces, unnest(fingerprints) as fingerprint group by 1, 2, 3) as keys
                join (select bucket, string_agg(entries, '') from pieces group by 1) as entries using (bucket)""",
            [lookup, segment, *buckets],
        )


def lookups_of(spec: TableSpec) -> list[str]:
    """Returns the names of the lookups that a table has locators for."""
    if spec == EVENTS:
        return [TOPICS, TRANSACTIONS]
    return [f"{spec.name}.{name}" for name in dict.fromkeys(spec.located_columns.values())]


def ledgers_without_locators(
    connection: Connection, spec: TableSpec, terms: Iterable[Term], segment_ledgers: int
) -> Ranges:
    """Returns the ledgers that were stored before a plugin indexed one of the terms' columns.

    They have no entries for that column, so a reader must scan them.
    """
    query = "select exists (select from lumen.coverage where table_name = %s and version <> %s)"
    if spec == EVENTS or not scalar(connection, query, [spec.name, spec.code_version]):
        return Ranges()
    columns = {key.lookup.partition(".")[2] for term in terms for key in term}
    firsts = map(segments.first_ledger, segments.without_indexes(connection, spec, columns))
    return Ranges((first, first + segment_ledgers - 1) for first in firsts)


def _newest_entries(
    connection: Connection, key: LocatorKey, span: Span, segment_ledgers: int
) -> tuple[int, bytes] | None:
    """Returns the newest segment that starts within `span` and has the key's hash, with the entries of its rows."""
    near = _key_parameters(key, span) | {"reach": _NEAR_SEGMENTS * segment_ledgers}
    ((stop, segment, entries),) = connection.execute(_NEAR_MATCH, near, binary=True)
    if segment is not None:
        return segment, entries
    if stop is not None:
        for part in reversed(_parts_to_search(connection, key, Span(span.first, stop), segment_ledgers)):
            if row := connection.execute(_NEWEST_MATCH.format(""), _key_parameters(key, part), binary=True).fetchone():
                return row[0], row[1]
    return None


def _newest_match(
    connection: Connection, key: LocatorKey, span: Span, segment_ledgers: int
) -> tuple[int, set[int]] | None:
    """Returns the newest segment that starts within `span` and has the key's hash, and the key's ledgers in it.

    Returns None if there is no such segment. The set is empty if the entries there are all of other contracts.
    """
    prefix, row = key.hash >> HASH_BITS - KEY_BITS, _newest_entries(connection, key, span, segment_ledgers)
    if row is None:
        return None
    entries = np.frombuffer(row[1], "<i8")
    if key.contract is None:
        entries = entries[entries >> KEY_SHIFT == prefix]
    else:
        tag = hash_bytes(key.contract.encode()) >> HASH_BITS - TAG_BITS
        entries = entries[entries >> OFFSET_BITS == prefix << TAG_BITS | tag]
    return row[0], set(((entries & (1 << OFFSET_BITS) - 1) + row[0]).tolist())
