"""The PostgreSQL advisory locks that let one process at a time change Dagster's records."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from lumen_etl.store.postgres.database import Connection, Database, Lock


class DagsterLock(IntEnum):
    """The second key of each lock. The first is `Lock.SCHEMA`. A process takes MIRROR before PARTITIONS."""

    TABLES = 1
    """Held while creating Dagster's or Celery's tables."""
    PARTITIONS = 2
    """Held while changing the list of partitions."""
    MIRROR = 3
    """Held while correcting the states of partitions."""


@contextmanager
def locked_connection(database: Database, lock: DagsterLock) -> Iterator[Connection]:
    """Waits for the lock, and yields the new connection that holds it."""
    with database.connect() as connection:
        connection.execute("select pg_advisory_lock(%s, %s)", [Lock.SCHEMA.value, lock.value])
        yield connection
