"""Runs the API's queries and writes, each on a connection from the pool that is meant for it.

A query is a function whose first parameter is a `Reader`. A write is one whose first parameter is a connection.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Concatenate, ParamSpec, Self, TypeVar

from psycopg import errors

from lumen_api.caches import WorkerCache
from lumen_api.connections import Pool, Pools
from lumen_api.extensions import Extensions
from lumen_api.http.errors import ApiError
from lumen_api.reader import EnrichmentCounter, Reader, count_nothing
from lumen_etl.store.postgres.database import Connection, Database, identity

T = TypeVar("T")
P = ParamSpec("P")


def _with_current_columns(
    query: Callable[Concatenate[Reader, P], T], reader: Reader, /, *args: P.args, **kwargs: P.kwargs
) -> T:
    """Returns `query(reader, ...)`, and runs it again if a plugin has dropped or retyped a column meanwhile."""
    try:
        return query(reader, *args, **kwargs)
    except (errors.UndefinedColumn, errors.UndefinedFunction, errors.DatatypeMismatch):
        if not reader.refresh():
            raise
        return query(reader, *args, **kwargs)


class DatabaseAccess:
    """One worker's connection pools, and the cache of what it has read through them."""

    def __init__(
        self, database: Database, pools: Pools, extensions: Extensions, count_enriched: EnrichmentCounter
    ) -> None:
        self.database = database
        """Its network is None until a writer has set one. Call `identify` where the network matters."""
        self.pools = pools
        self.extensions = extensions
        """What the installed plugins add to the API."""
        self.cache = WorkerCache()
        self._count_enriched = count_enriched

    @classmethod
    def open(
        cls, database: Database, extensions: Extensions, count_enriched: EnrichmentCounter = count_nothing
    ) -> Self:
        """Opens the pools. The caller must `close` the result."""
        pools = Pools(database)
        pools.open()
        return cls(database, pools, extensions, count_enriched)

    def with_extensions(self, extensions: Extensions) -> Self:
        """Returns access through the same pools for other plugins. Its cache is new, since filter rules are cached."""
        return type(self)(self.database, self.pools, extensions, self._count_enriched)

    def close(self) -> None:
        self.pools.close()

    def identify(self, pool: Pool | None = None) -> Database:
        """Returns the database's description, reading its network and partition size if they are not known yet.

        The first writer sets both, and that can happen after this worker has started.
        """
        if self.database.network is None and (found := (pool or self.pools.readers).read(identity)):
            self.database = Database(self.database.url, *found, self.database.cluster)
        return self.database

    def read(self, query: Callable[Concatenate[Reader, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Returns `query(reader, ...)`. The query is run again if it meets a lock or a lost connection."""
        database = self.identify()
        return self.pools.readers.read(
            lambda connection: _with_current_columns(query, self._reader(connection, database), *args, **kwargs)
        )

    def read_page(
        self, query: Callable[Concatenate[Reader, str, P], T], table: str, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Like `read`, but saves a round trip for a quick query of one page of an append table.

        `read` first asks whether the cache is still current. This assumes that it is, and has the page's own statement
        check. If something was written meanwhile, the query is run a second time.
        """
        database = self.identify()

        def run(connection: Connection) -> T:
            reader = Reader.open(connection, database, self.cache, self.extensions, self._count_enriched, paging=table)
            if (assumed_revision := (pager := reader.pager).assumed_revision) is not None:
                try:
                    result = query(reader, table, *args, **kwargs)
                    if pager.assumed_revision is None:
                        return result
                except (ApiError, errors.ProgrammingError):  # The table may have been dropped or changed.
                    reader.refresh()
                    if reader.revision == assumed_revision:
                        raise
                else:
                    reader.refresh()
                    if reader.revision == assumed_revision:
                        return result
            return _with_current_columns(query, reader, table, *args, **kwargs)

        return self.pools.readers.read(run)

    def read_health(self, query: Callable[[Reader], T]) -> T:
        """Like `read`, but uses the connection that is reserved for health checks."""
        database = self.identify(self.pools.health)
        return self.pools.health.read(lambda connection: query(self._reader(connection, database)))

    @contextmanager
    def blocking_reader(self) -> Iterator[Reader]:
        """Yields a reader that waits for locks. It is for work that must not be run twice, as `read` might do."""
        database = self.identify()
        with self.pools.blocking_readers.connections.connection() as connection:
            yield self._reader(connection, database)

    def write(self, change: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Returns `change(connection, ...)`, which is run at most once, on a connection that may write."""
        return self.pools.writers.write(lambda connection: change(connection, *args, **kwargs))

    def _reader(self, connection: Connection, database: Database) -> Reader:
        return Reader.open(connection, database, self.cache, self.extensions, self._count_enriched)
