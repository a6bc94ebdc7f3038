"""Finds where the directory of the locators would make a search pass over a segment that has the value.

A *group* is the 64 segments that one row of the directory answers for, and a segment is *listed* while it does so.
"""

from lumen_etl.chain.ranges import Span
from lumen_etl.store.locators.directory import GROUP_SEGMENTS, SLOT_BITS
from lumen_etl.store.locators.locator_index import BUCKETS, FINGERPRINT_BITS
from lumen_etl.store.postgres.database import Connection, scalar

_BUCKETS_PER_READ = 512

# One statement reads the listing, the locators and the directory, so that a writer cannot make them seem to differ.
_LACKS_A_FINGERPRINT = f"""
with listed as (select array_agg(segment) as segments from lumen.locator_writes
                where lookup = %(lookup)s and segment between %(first)s and %(last)s and listed_writes = writes)
select exists (
    select from listed, generate_series(%(low)s::int4, %(high)s::int4) as wanted, lateral (
        select wanted << {SLOT_BITS} | (fingerprint >> {FINGERPRINT_BITS - SLOT_BITS}), fingerprint
        from lumen.locators, unnest(fingerprints) as fingerprint
        where lookup = %(lookup)s and bucket = wanted and segment between %(first)s and %(last)s
          and segment = any(segments)
        except
        select slot, unnest(fingerprints) from lumen.locator_directory
        where lookup = %(lookup)s and first_segment = %(first)s
          and slot >= wanted << {SLOT_BITS} and slot < wanted + 1 << {SLOT_BITS}) as lacking)"""


def damaged_groups(connection: Connection, segment_ledgers: int, span: Span) -> list[tuple[str, Span]]:
    """Returns the lookup and the ledgers of each group that overlaps the span and lacks a listed segment's value."""
    size = segment_ledgers * GROUP_SEGMENTS
    listed = connection.execute(
        """select distinct lookup, segment - segment %% %s from lumen.locator_writes where listed_writes = writes
           order by 1, 2""",
        [size],
    )
    groups = [(lookup, Span(first, first + size - 1)) for lookup, first in listed]
    return [
        (lookup, group)
        for lookup, group in groups
        if group.first <= span.last and span.first <= group.last and _is_damaged(connection, lookup, group)
    ]


def _is_damaged(connection: Connection, lookup: str, group: Span) -> bool:
    named = {"lookup": lookup} | group._asdict()
    steps = BUCKETS.split(_BUCKETS_PER_READ)
    return any(scalar(connection, _LACKS_A_FINGERPRINT, named | {"low": low, "high": high}) for low, high in steps)


def unlist(connection: Connection, lookup: str, group: Span) -> None:
    """Makes searches read the group's own locators, until the directory is next built."""
    # Each segment gets its own transaction, since one that locked several could deadlock with their writers.
    for segment in range(group.first, group.last + 1, group.size // GROUP_SEGMENTS):
        statement = "update lumen.locator_writes set listed_writes = null where lookup = %s and segment = %s"
        connection.execute(statement, [lookup, segment])
