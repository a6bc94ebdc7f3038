"""Takes the locks for changing a rollup, and checks that it is still the one that this process has.

The order of the locks is in `store.publishing`. A rollup's parts change only under their segment's lock. Its totals,
which span segments, also need the lock on its rows.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec

from lumen_etl.store.postgres.database import Connection, Lock, scalar
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.store.write import latest


class RedeclaredError(Exception):
    """Another process has changed or dropped a rollup while this one was counting for it."""


def as_spec(declaration: object) -> TableSpec:
    return msgspec.convert(declaration, TableSpec)


def counts_alike(spec: TableSpec, other: TableSpec | None) -> bool:
    """Returns whether `other` is a rollup that would make the same parts of the same rows."""
    if other is None or other.is_dropped:
        return False
    return (spec.latest_of, spec.rollup, spec.shape) == (other.latest_of, other.rollup, other.shape)


def lock_rows(connection: Connection, specs: Sequence[TableSpec]) -> None:
    """Takes the locks for changing these rollups' totals or declarations, until the transaction ends."""
    latest.lock_tables(connection, sorted(specs, key=lambda spec: spec.name))


@contextmanager
def step(connection: Connection, spec: TableSpec) -> Iterator[None]:
    """Runs the block in a transaction that may change the rollup. Raises RedeclaredError if it has been changed.

    A step that a crash loses is made up for, because the queue's entry is deleted in a later commit.
    """
    with connection.transaction():
        connection.execute("set local synchronous_commit = off")
        lock_rows(connection, [spec])
        stored = scalar(connection, "select declaration from lumen.tables where name = %s", [spec.name])
        if not counts_alike(spec, stored and as_spec(stored)):
            raise RedeclaredError
        yield


@contextmanager
def session_lock(connection: Connection, lock: Lock, key: str | int, *, wait: bool = True) -> Iterator[bool]:
    """Holds the advisory lock for a table's name or a segment's first ledger during the block.

    It yields False, with no lock, if another session has the lock and `wait` is false.
    """
    arguments = "(%s, hashtext(%s))" if isinstance(key, str) else "(%s, %s)"
    take = "select true from pg_advisory_lock" if wait else "select pg_try_advisory_lock"
    is_locked = bool(scalar(connection, take + arguments, [lock.value, key]))
    try:
        yield is_locked
    finally:
        if is_locked and not connection.closed:
            connection.execute("select pg_advisory_unlock" + arguments, [lock.value, key])
