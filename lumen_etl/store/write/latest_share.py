"""Does the latest tables' share of one write: it applies a few rows of new ledgers, and queues any others.

A latest table holds the newest row for each key of an append table. `store.write.merging` works through the queue.
"""

from collections.abc import Collection, Iterable
from operator import attrgetter

from lumen_etl.chain.ranges import LAST_LEDGER, Span
from lumen_etl.store.coverage import rewinds
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.store.write import latest
from lumen_etl.store.write.loading import rejecting_bad_rows
from lumen_etl.store.write.staging import Replacement

_MAX_ROWS_MERGED_AT_ONCE = 5_000


class LatestShare:
    """Make it under the segment's lock. Call `apply` for each table once its rows are stored, and then `record`."""

    def __init__(self, connection: Connection, scope: Scope, written: Iterable[TableSpec]) -> None:
        self._connection, self._scope = connection, scope
        shapes = {spec.name: spec.shape for spec in written}
        specs = latest.all_latest_tables(declared_tables(connection).values())
        specs = [spec for spec in specs if spec.shape == shapes.get(spec.latest_of or "")]
        rewritten = latest.with_rows(connection, specs, scope)
        self._without_rows = sorted((spec for spec in specs if spec.name not in rewritten), key=attrgetter("name"))
        """The latest tables that have no row of the scope yet, by name, which is the order of their locks."""
        self._updated: dict[str, TableSpec] = {}
        self._is_locked = False

    def lock_all(self) -> None:
        """Locks every table that `apply` may change, so that it can then be called in any order."""
        latest.lock_tables(self._connection, self._without_rows)
        self._is_locked = True

    def apply(self, tables: Collection[Replacement]) -> None:
        """Applies these tables' new rows to each latest table for which they are few and of new ledgers."""
        connection, by_name = self._connection, {table.spec.name: table for table in tables}
        for spec in self._without_rows:
            table = by_name.get(spec.latest_of or "")
            if not table or table.overlaps or table.outcome.rows > _MAX_ROWS_MERGED_AT_ONCE:
                continue
            if table.outcome.rows and table.current_table:
                if not self._is_locked:
                    latest.lock_rows(connection, spec)
                with rejecting_bad_rows(table.spec):
                    rows = latest.newest_rows(spec, table.current_table, self._scope.of_rows_in(spec).condition)
                    latest.upsert_newest(connection, spec, rows, self._scope.span.first)
            self._updated[spec.name] = spec

    def record(self, tables: Iterable[Replacement], declared: Collection[TableSpec]) -> None:
        """Queues the scope for each latest table of the written tables that still has to merge it.

        For the others, it rewinds the readers that filter on whether a contract is listed in that latest table. Call it
        under the publish lock.
        """
        connection, scope = self._connection, self._scope
        # If later ledgers are queued, their merge may delete a row that has just kept one of this write's rows out.
        # The scope is then queued too, so that its rows are applied again.
        behind = latest.queued_tables(connection, Span(scope.span.first, LAST_LEDGER))
        for table in tables:
            outcome = table.outcome
            has_new_rows = bool(outcome.rewind or (outcome.rows and not outcome.redone))
            for spec in latest.latest_tables_of(declared, table.spec):
                if self._updated.get(spec.name) != spec or (outcome.rows and spec.name in behind):
                    latest.enqueue(connection, spec, [scope], rewinds_lookups=has_new_rows)
                elif has_new_rows:
                    rewinds.record_listing(connection, spec, scope, declared)
