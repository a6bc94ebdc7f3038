"""Rules out whole groups of segments for a value, so that a search need not read a row of locators for each segment.

The *directory* has a copy of the fingerprints of each *group* of 64 segments. It divides each bucket into 64 *slots*,
by the fingerprint's leading bits. So one of its rows is as small as a row of locators, but answers for a whole group.

The directory is built after the locators, and may be behind them. So each write of locators is counted, and a segment
is *listed* only while the directory was built after its last write. A search reads the other segments' own locators.
"""

from collections.abc import Iterable

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.store.postgres.database import Connection

SLOT_BITS = 6
GROUP_SEGMENTS = 1 << SLOT_BITS


def count_write(connection: Connection, lookups: Iterable[str], segment: int) -> None:
    """Unlists a segment for these lookups. Call it in any transaction that adds entries to their locators."""
    connection.execute(
        """insert into lumen.locator_writes as counted select unnest(%s::text[]), %s, 1
           on conflict (lookup, segment) do update set writes = counted.writes + 1""",
        [sorted(lookups), segment],
    )


def ruled_out(connection: Connection, lookup: str, slot: int, fingerprint: int, span: Span, size: int) -> Ranges:
    """Returns the ledgers of the listed segments that start within `span` and whose group lacks the fingerprint.

    `size` is the number of ledgers in a segment.
    """
    # One statement reads both tables, so that they are of one moment.
    runs = connection.execute(
        """select lower(run), upper(run) - 1 from unnest((
               select range_agg(int8range(segment, segment + %(size)s::int8)) from lumen.locator_writes
               where lookup = %(lookup)s and segment between %(first)s and %(last)s and listed_writes = writes
                 and segment - segment %% %(group)s <> all(array(
                     select first_segment from lumen.locator_directory
                     where lookup = %(lookup)s and slot = %(slot)s and %(fingerprint)s::int4 = any(fingerprints)
                       and first_segment between %(first)s::int4 - %(group)s::int4 and %(last)s)))) as run""",
        {"lookup": lookup, "slot": slot, "fingerprint": fingerprint, "size": size, "group": size * GROUP_SEGMENTS}
        | span._asdict(),
    )
    return Ranges(runs.fetchall())
