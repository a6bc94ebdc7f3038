"""Builds the directory of the locators, one lookup and group of segments at a time. It holds up no reader or writer."""

from collections.abc import Iterator

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.store.locators.directory import GROUP_SEGMENTS, SLOT_BITS
from lumen_etl.store.locators.locator_index import BUCKETS, FINGERPRINT_BITS, lookups_of
from lumen_etl.store.postgres.database import Connection, Lock, scalar
from lumen_etl.store.schema.declarations import declared_tables

_UNLISTED_SEGMENTS_WORTH_A_BUILD = 16
_BUCKETS_PER_STEP = 64
_SLOT_SHIFT = FINGERPRINT_BITS - SLOT_BITS

# The first bucket stands for all. A lookup whose locators are too thin to have rows there is quick without a directory.
_GROUPS_DUE = """
    with stored as (select distinct segment from lumen.locators where lookup = %(lookup)s and bucket = 0),
         listed as (select segment, listed_writes = writes as is_current from lumen.locator_writes
                    where lookup = %(lookup)s and listed_writes is not null)
    select segment - segment %% %(group)s, count(stored.segment) > 0 from stored full join listed using (segment)
    group by 1
    having count(stored.segment) filter (where is_current is not true) >= %(enough)s or count(stored.segment) = 0
    order by 1 desc"""


def update_directory(connection: Connection, segment_ledgers: int, within: Span | None = None) -> Iterator[Span]:
    """Builds each group that has many unlisted segments, and drops each whose locators are gone, such as by retention.

    It yields a group's ledgers after the work on one lookup, which can take seconds. `within` leaves out the groups
    that it does not touch. It stops early if another session is at this work.
    """
    size = segment_ledgers * GROUP_SEGMENTS
    tables = (spec for spec in declared_tables(connection).values() if not spec.latest_of)
    for lookup in [lookup for spec in tables for lookup in lookups_of(spec)]:
        parameters = {"lookup": lookup, "group": size, "enough": _UNLISTED_SEGMENTS_WORTH_A_BUILD}
        for first, has_locators in connection.execute(_GROUPS_DUE, parameters).fetchall():
            group = Span(first, first + size - 1)
            if within and not Ranges([group]) & Ranges([within]):
                continue
            # Of two builders, the one that had read less could write last.
            if not scalar(connection, "select pg_try_advisory_lock(%s, 0)", [Lock.DIRECTORY.value]):
                return
            try:
                if has_locators:
                    _build(connection, lookup, group, segment_ledgers)
                else:
                    _drop(connection, lookup, group, segment_ledgers)
            finally:
                connection.execute("select pg_advisory_unlock(%s, 0)", [Lock.DIRECTORY.value])
            yield group


def _build(connection: Connection, lookup: str, group: Span, segment_ledgers: int) -> None:
    """Copies a group's fingerprints, and then lists its segments as of the writes that had committed before the copy.

    Each step replaces some slots with ones that have every fingerprint still stored, so the listed segments stay true.
    """
    query = "select segment, writes from lumen.locator_writes where lookup = %s and segment between %s and %s"
    writes = dict[int, int](connection.execute(query, [lookup, *group]).fetchall())
    for buckets in BUCKETS.split(_BUCKETS_PER_STEP):
        with connection.transaction():
            connection.execute("set local synchronous_commit = off")  # The listing comes later in the log.
            _delete_slots(connection, lookup, group, buckets)
            connection.execute(
                f"""insert into lumen.locator_directory
                    select %(lookup)s, bucket << {SLOT_BITS} | part, %(first)s, fingerprints
                    from generate_series(%(low)s::int4, %(high)s::int4) as bucket, lateral (
                        select fingerprint >> {_SLOT_SHIFT} as part, array_agg(fingerprint) as fingerprints
                        from (select unnest(fingerprints) as fingerprint from lumen.locators as own
                              where lookup = %(lookup)s and own.bucket = bucket.bucket
                                and segment between %(first)s and %(last)s) as stored
                        group by 1) as parts""",
                {"lookup": lookup, "low": buckets.first, "high": buckets.last} | group._asdict(),
            )
    for segment in range(group.first, group.last + 1, segment_ledgers):
        _set_listing(connection, lookup, segment, writes.get(segment, 0))


def _drop(connection: Connection, lookup: str, group: Span, segment_ledgers: int) -> None:
    for segment in range(group.first, group.last + 1, segment_ledgers):
        _set_listing(connection, lookup, segment, None)
    for buckets in BUCKETS.split(_BUCKETS_PER_STEP):
        _delete_slots(connection, lookup, group, buckets)


def _set_listing(connection: Connection, lookup: str, segment: int, writes: int | None) -> None:
    """Each segment gets its own transaction, since one that locked several could deadlock with their writers."""
    connection.execute(
        """insert into lumen.locator_writes values (%s, %s, 0, %s)
           on conflict (lookup, segment) do update set listed_writes = excluded.listed_writes""",
        [lookup, segment, writes],
    )


def _delete_slots(connection: Connection, lookup: str, group: Span, buckets: Span) -> None:
    connection.execute(
        "delete from lumen.locator_directory where lookup = %s and slot >= %s and slot < %s and first_segment = %s",
        [lookup, buckets.first << SLOT_BITS, buckets.last + 1 << SLOT_BITS, group.first],
    )
