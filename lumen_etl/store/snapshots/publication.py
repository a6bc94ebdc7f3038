"""Takes a snapshot from its staged tables to the one short transaction that publishes it."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from psycopg import sql

from lumen_etl.chain.headers import Header
from lumen_etl.chain.ranges import FIRST_LEDGER, Span
from lumen_etl.errors import PluginError
from lumen_etl.store.coverage import headers, rewinds
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import Connection, Database, Lock, scalar
from lumen_etl.store.postgres.table_locks import TableBusyError, try_change
from lumen_etl.store.publishing import publishing
from lumen_etl.store.schema.contract_totals import count_totals
from lumen_etl.store.schema.ddl import physical
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.store.schema.user_objects import is_replaceable
from lumen_etl.store.snapshots.records import SeedScope, Snapshot, seed_version
from lumen_etl.store.snapshots.replacing import InPlace, Replacement, Swap
from lumen_etl.store.snapshots.staging import StagedSeeds, build_indexes
from lumen_etl.store.write import merging

_log = logging.getLogger(__name__)

# Writing a row into an indexed table costs about as much as copying and indexing this many in bulk.
_BULK_ADVANTAGE = 8
_MANY_ROWS = 100_000


class SeededTable(NamedTuple):
    """A table's staged seeds, the contracts that they are of, and what to record of them."""

    staged: StagedSeeds
    scope: SeedScope
    snapshot: Snapshot


def check_declarations(connection: Connection, specs: Sequence[TableSpec]) -> None:
    """Raises PluginError unless the database has these latest tables as this process's plugins define them."""
    declared = declared_tables(connection)
    for spec in specs:
        stored = declared.get(spec.name)
        if (
            not stored
            or stored.is_dropped
            or (seed_version(stored), stored.layout) != (seed_version(spec), spec.layout)
        ):
            raise PluginError(
                f"the database's {spec.name} differs from this process's plugins or settings, so the snapshot was "
                "not loaded; `lumen-etl status` says how"
            )


class Publication:
    """Publishes the seeds of several tables together. The connection must be that of `snapshot_session`."""

    def __init__(
        self, database: Database, connection: Connection, header: Header, tables: Sequence[SeededTable]
    ) -> None:
        """`header` is the checkpoint's."""
        self._database, self._connection, self._header = database, connection, header
        self._replacements: list[Replacement] = []
        self._indexed_last: list[Replacement] = []
        """The swaps that copy so many rows that these should be indexed in bulk too."""
        for table in sorted(tables, key=lambda table: table.staged.spec.name):  # Writers lock them in this order.
            spec, count = table.staged.spec, table.staged.count
            present = self._estimate_rows(spec)
            is_worth_swapping = present < max(count * _BULK_ADVANTAGE, _MANY_ROWS)
            if is_worth_swapping and is_replaceable(connection, spec.name, table.staged.name):
                self._replacements.append(swap := Swap.plan(connection, *table))
                if present * _BULK_ADVANTAGE > count:
                    self._indexed_last.append(swap)
                continue
            if is_worth_swapping and count > _MANY_ROWS:
                _log.info("lumen_rows.%s has objects of yours, so it is seeded in place, which is slower", spec.name)
            self._replacements.append(InPlace.plan(connection, *table))

    def prepare(self) -> None:
        """Does the slow work that readers cannot see, in which PostgreSQL may still refuse a plugin's rows."""
        connection, replacements = self._connection, self._replacements
        build_indexes(self._database, [each.staged for each in replacements if each not in self._indexed_last])
        merging.merge(connection, [each.spec.latest_of or "" for each in replacements], wait=True)
        for each in replacements:
            connection.execute("select pg_advisory_lock(%s, hashtext(%s))", [Lock.MERGE.value, each.spec.name])
        check_declarations(connection, [each.spec for each in replacements])
        for each in replacements:
            each.begin()
        build_indexes(self._database, [each.staged for each in self._indexed_last])
        with publishing(connection):
            # From here on, no writer can store ledgers of another chain than the snapshot's.
            headers.check(connection, [self._header])
            headers.record(connection, [self._header])

    def publish(self, on_publish: Callable[[], None]) -> None:
        """Makes the seeds the tables' rows. It waits for as long as a query keeps a table from being replaced.

        `on_publish` is called under the publish lock, in the transaction that publishes.
        """
        connection = self._connection
        for each in self._replacements:
            if isinstance(each, InPlace):
                with connection.transaction():
                    each.lock()
                    with publishing(connection):
                        each.record(is_loaded=False)
                each.write_seeds()
        swapped = [each.spec.name for each in self._replacements if isinstance(each, Swap)]
        while True:
            for each in self._replacements:
                each.catch_up()
            try:
                try_change(connection, "a latest table", swapped, lambda: self._commit(on_publish))
                break
            except TableBusyError as busy:
                busy.wait(connection)
        for each in self._replacements:
            connection.execute("select pg_advisory_unlock(%s, hashtext(%s))", [Lock.MERGE.value, each.spec.name])
        count_totals(connection, [each.spec for each in self._replacements])

    def _commit(self, on_publish: Callable[[], None]) -> None:
        connection = self._connection
        for each in self._replacements:
            each.lock()
        check_declarations(connection, [each.spec for each in self._replacements])
        for each in self._replacements:
            each.catch_up(is_final=True)
            each.finish()
        with publishing(connection):
            declared = declared_tables(connection).values()
            for each in self._replacements:
                each.record()
                rewinds.record_listing(
                    connection, each.spec, Scope(Span(FIRST_LEDGER, self._header.sequence)), declared
                )
            on_publish()

    def _estimate_rows(self, spec: TableSpec) -> int:
        """Returns about how many rows a latest table has, from its size on disk."""
        typical_row_bytes = 300
        query = sql.SQL("select pg_relation_size({}::regclass)").format(physical(spec.name).as_string())
        return int(scalar(self._connection, query)) // typical_row_bytes
