"""Stores ledger headers in `lumen.ledgers`, and uses them to keep every write on the same chain."""

from collections.abc import Sequence
from datetime import datetime

from lumen_etl.chain.headers import NEWEST_PROTOCOL, Header
from lumen_etl.chain.ranges import FIRST_LEDGER, Ranges, Span
from lumen_etl.errors import ChainError
from lumen_etl.store.postgres.database import MAX_SEGMENT_LEDGERS, Connection, scalar

# `getEvents` gives the protocol of only an occasional ledger. The bound keeps health checks quick when none has one.
_LEDGERS_SEARCHED_FOR_PROTOCOL = 20_000
# Where no table has rows, one header in this many is kept, so that a time still maps to a nearby ledger.
_IDLE_LEDGERS_PER_HEADER = 1_000


def check(connection: Connection, headers: Sequence[Header]) -> None:
    """Raises ChainError unless these headers, which are in order, are from the same chain as the stored ones."""
    first, last = headers[0], headers[-1]
    expected = {first.sequence - 1: first.previous_hash} | {header.sequence: header.hash for header in headers}
    stored = connection.execute(
        "select sequence, hash, previous_hash from lumen.ledgers where sequence between %s and %s order by 1",
        [first.sequence - 1, last.sequence + 1],
        binary=True,
    )
    for sequence, stored_hash, previous_hash in stored:
        # The stored ledger after the last header tells what that header's hash must be.
        ledger, ours = (sequence, stored_hash) if sequence <= last.sequence else (last.sequence, previous_hash)
        if ours and (theirs := expected.get(ledger)) and ours != theirs:
            raise other_chain_error(f"ledger {ledger} has hash {theirs.hex()} there and {ours.hex()} here")
    # The headers may have no stored neighbour to compare hashes with. Another chain then shows by its close times,
    # which are out of order with those of the nearest stored ledgers.
    if timed := [header for header in headers if header.close_time is not None]:
        query = """select sequence from (select * from lumen.ledgers where sequence {0} %s
                   order by sequence {1} limit 1) as neighbour where to_timestamp(%s) {0} closed_at"""
        for header, side, order, word in ((timed[-1], ">", "asc", "after"), (timed[0], "<", "desc", "before")):
            if other := scalar(connection, query.format(side, order), [header.sequence, header.close_time]):
                raise other_chain_error(f"its ledger {header.sequence} closed {word} ledger {other} here")


def other_chain_error(evidence: str) -> ChainError:
    """Returns the error for a source on another chain. `evidence` is a clause that says how that is known."""
    return ChainError(
        f"the source is on another chain than the database: {evidence}. The data is kept. "
        "If the network was reset, `lumen-etl reset --yes` deletes it and starts over"
    )


def newest_hashed(connection: Connection) -> Header | None:
    """Returns the newest stored header that has a hash, or None. Not every source gives hashes."""
    row = connection.execute(
        """select sequence, extract(epoch from closed_at)::int8, hash from lumen.ledgers
           where hash is not null order by sequence desc limit 1"""
    ).fetchone()
    return Header(*row) if row else None


def protocol_notice(connection: Connection) -> str | None:
    """Returns a warning for the operator if the newest stored ledgers have a later protocol than was tested."""
    protocol = scalar(
        connection,
        """select protocol from (select sequence, protocol from lumen.ledgers order by sequence desc limit %s) as newest
           where protocol is not null order by sequence desc limit 1""",
        [_LEDGERS_SEARCHED_FOR_PROTOCOL],
    )
    if protocol is None or protocol <= NEWEST_PROTOCOL:
        return None
    return (
        f"The network is on protocol {protocol}, and this lumen-etl was tested up to {NEWEST_PROTOCOL}. "
        "Indexing goes on for as long as every structure is one that it knows; look for an upgrade."
    )


def record(connection: Connection, headers: Sequence[Header]) -> None:
    """Stores the headers that have a close time. A stored header with no previous hash is completed, if possible.

    Under a filter, a write keeps its last header even if that ledger has no rows. The follower writes one ledger at a
    time, so a single header replaces such a one before it. Call this under the publish lock.
    """
    fields = [
        (h.close_time, h.sequence, h.protocol, h.hash, h.previous_hash) for h in headers if h.close_time is not None
    ]
    if not fields:
        return
    connection.execute(
        """insert into lumen.ledgers as stored select to_timestamp(time), sequence, protocol, hash, parent
           from unnest(%b::int8[], %b::int4[], %b::int4[], %b::bytea[], %b::bytea[])
                as new (time, sequence, protocol, hash, parent)
           on conflict (sequence) do update
           set protocol = excluded.protocol, hash = excluded.hash, previous_hash = excluded.previous_hash
           where stored.previous_hash is null and excluded.hash is not null""",
        [list(column) for column in zip(*fields, strict=True)],
    )
    if len(headers) == 1 and headers[0].previous_hash:
        _drop_if_idle(connection, headers[0].sequence - 1)


def _drop_if_idle(connection: Connection, sequence: int) -> None:
    """Deletes a ledger's header if the ledger has no rows, and is not the first of its stored range."""
    if sequence % _IDLE_LEDGERS_PER_HEADER:
        connection.execute(
            """delete from lumen.ledgers where sequence = %(ledger)s
               and not exists (select from lumen.summaries where table_name = any(array(select name from lumen.tables))
                               and segment between %(earliest)s and %(ledger)s
                               and %(ledger)s between first_ledger and last_ledger)
               and exists (select from lumen.coverage where ledgers @> int4range(%(ledger)s - 1, %(ledger)s + 1))""",
            {"ledger": sequence, "earliest": sequence - MAX_SEGMENT_LEDGERS},
        )


def ledgers_between(
    connection: Connection, since: datetime | None, until: datetime | None
) -> tuple[int | None, int | None]:
    """Returns the first and the last ledger that can have closed from `since` to `until`, both included.

    The bounds come from the stored headers, so they may be wide where headers are missing. None means no bound.
    """
    earlier = "select sequence from lumen.ledgers where closed_at < %s order by closed_at desc, sequence desc limit 1"
    later = "select sequence - 1 from lumen.ledgers where closed_at > %s order by closed_at, sequence limit 1"
    first = (scalar(connection, earlier, [since]) or FIRST_LEDGER - 1) + 1 if since else None
    return first, scalar(connection, later, [until]) if until else None


def broken_links(connection: Connection, span: Span) -> Ranges:
    """Returns the ledgers of the span whose previous hash is not the stored hash of the ledger before them."""
    rows = connection.execute(
        """select sequence from (select *, lag(sequence) over w as before, lag(hash) over w as parent
                                 from lumen.ledgers where sequence between %s and %s
                                 window w as (order by sequence)) as linked
           where before = sequence - 1 and parent <> previous_hash""",
        [span.first - 1, span.last],
    )
    return Ranges.of(sequence for (sequence,) in rows)
