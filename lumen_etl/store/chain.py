"""The stored ledger headers, which keep every write on one chain."""

from collections.abc import Sequence
from datetime import datetime

from lumen_etl.errors import ChainError
from lumen_etl.headers import Header
from lumen_etl.store.database import Connection, scalar


def check(connection: Connection, headers: Sequence[Header]) -> None:
    """Raises unless these consecutive headers agree with the stored ones that they overlap or touch."""
    first, last = headers[0], headers[-1]
    expected = {first.sequence - 1: first.previous_hash} | {header.sequence: header.hash for header in headers}
    stored = connection.execute(
        "select sequence, hash, previous_hash from lumen.ledgers where sequence between %s and %s order by 1",
        [first.sequence - 1, last.sequence + 1],
        binary=True,
    )
    for sequence, own_hash, previous_hash in stored:
        disputed, held = (sequence, own_hash) if sequence <= last.sequence else (last.sequence, previous_hash)
        if held != expected[disputed]:
            raise ChainError(
                f"the source is on another chain than the database: ledger {disputed} has hash "
                f"{expected[disputed].hex()} there and {held.hex()} here. If the network was reset, use a new database"
            )


def record(connection: Connection, headers: Sequence[Header]) -> None:
    fields = [(h.close_time, h.sequence, h.protocol, h.hash, h.previous_hash) for h in headers]
    connection.execute(
        """insert into lumen.ledgers select to_timestamp(time), sequence, protocol, hash, parent
           from unnest(%b::int8[], %b::int4[], %b::int4[], %b::bytea[], %b::bytea[])
                as new (time, sequence, protocol, hash, parent)
           on conflict do nothing""",
        [list(column) for column in zip(*fields, strict=True)],
    )


def first_closed_since(connection: Connection, time: datetime) -> int | None:
    query = "select sequence from lumen.ledgers where closed_at >= %s order by closed_at, sequence limit 1"
    return scalar(connection, query, [time])  # type: ignore[no-any-return]


def last_closed_until(connection: Connection, time: datetime) -> int | None:
    query = "select sequence from lumen.ledgers where closed_at <= %s order by closed_at desc, sequence desc limit 1"
    return scalar(connection, query, [time])  # type: ignore[no-any-return]
