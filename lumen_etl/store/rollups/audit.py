"""Checks and repairs a rollup for `lumen-etl verify`, one segment (a PostgreSQL partition) at a time.

The live parts are compared with a new count of the source's rows, and the totals with their parts. The package's
docstring defines those terms. Frozen parts have no rows left to compare with.
"""

from collections.abc import Iterator

from psycopg import sql

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.store.coverage.records import read_coverage
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import Connection, Database, Lock
from lumen_etl.store.publishing import publishing
from lumen_etl.store.rollups import locking, queue, recounting, statements
from lumen_etl.store.rollups.aggregation import Aggregator
from lumen_etl.store.rollups.counting import StoredCount
from lumen_etl.store.rollups.totals import Totals
from lumen_etl.store.schema.ddl import names, physical
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.store.schema.tables import TableSpec


def miscounted_ledgers(connection: Connection, aggregator: Aggregator, segment: Span) -> Ranges:
    """Returns all that the source stores of a segment if the rollup is wrong there, and otherwise no ledgers.

    A segment that is queued for a recount is not checked, and nor is a rollup that the database defines otherwise.
    """
    spec = aggregator.spec
    with locking.session_lock(connection, Lock.MERGE, spec.name):
        is_declared = locking.counts_alike(spec, declared_tables(connection).get(spec.name))
        if not is_declared or queue.entries(connection, [spec.name], segment):
            return Ranges()
        count = StoredCount(connection, aggregator, Scope(segment))
        count.update()
        with locking.session_lock(connection, Lock.SEGMENT, segment.first):
            count.update()
            with recounting.Differences(connection, spec, Scope(segment), count) as differences:
                is_wrong = differences.size and not queue.entries(connection, [spec.name], segment)
    if is_wrong or any(totals.are_wrong(connection) for totals in _totals_of(spec, segment)):
        return read_coverage(connection, aggregator.source.name, segment).stored_for_any
    return Ranges()


def repair(connection: Connection, database: Database, aggregator: Aggregator, segment: Span) -> None:
    """Recounts a segment, and merges anew every total that it has a part in. Raises PluginError if that fails."""
    spec = aggregator.spec
    with publishing(connection):
        queue.enqueue(connection, spec, Scope(segment))
    for failure in recounting.recount(connection, database, [aggregator], segment, wait=True).values():
        raise failure
    with locking.step(connection, spec):
        for totals in _totals_of(spec, segment):
            totals.merge_anew(connection)
        with publishing(connection):
            pass  # Readers only need to hear of the change.


def _totals_of(spec: TableSpec, segment: Span) -> Iterator[Totals]:
    """Yields, for each grain, the totals that have a part in the segment, or whose newest row lies in it."""
    keys = sql.SQL(
        """(select {key} from {parts} where "$segment" = {0}
            union select {key} from {totals} where ledger between {0} and {1})"""
    ).format(*segment, key=names(spec.key), parts=physical(statements.parts_name(spec)), totals=physical(spec.name))
    # The finest go last, because replacing them can take keys out of that subquery.
    for grain in (*statements.definition_of(spec).coarser_grains, None):
        yield Totals(spec, keys, grain)
