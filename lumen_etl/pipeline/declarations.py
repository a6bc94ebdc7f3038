"""Declares a process's tables to the database, and tracks the ones that the process may not write for now.

To declare a table is to create or alter it so that it matches its table spec. To claim a table is to declare it with
this process's settings and plugin code, even if the database has recorded others.
"""

import logging
from collections.abc import Collection, Sequence

from lumen_etl.errors import PluginError
from lumen_etl.pipeline.plugins.handover import is_under_dev
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.postgres.table_locks import TableBusyError
from lumen_etl.store.schema.declarations import declare_tables, declared_tables
from lumen_etl.store.schema.tables import RAW_TABLES, TableSpec
from lumen_etl.store.schema.view_declarations import declare_views
from lumen_etl.store.schema.view_specs import ViewSpec

_log = logging.getLogger(__name__)


def _declare_only_raw_tables(
    connection: Connection, specs: Sequence[TableSpec], claimed: Collection[str]
) -> dict[str, PluginError]:
    """Declares the raw tables, and refuses each plugin table that differs from the one in the database.

    Under `dev`, only the process that applies a save declares plugin tables. One that still has the earlier code could
    otherwise put back a key or an extension that the save has removed.
    """
    refused = declare_tables(connection, [spec for spec in specs if spec in RAW_TABLES], claimed)
    declared = declared_tables(connection)
    for spec in specs:
        if spec not in RAW_TABLES and declared.get(spec.name) != spec:
            name = spec.name if spec.rollup else spec.latest_of or spec.name
            refused[name] = PluginError(f"{name} is left alone, because the database has another version of it")
    return refused


class Declarations:
    """The outcome of one process's attempts to declare its tables. It is empty until `update` is called."""

    def __init__(self, specs: Sequence[TableSpec], views: Sequence[ViewSpec] = ()) -> None:
        self.refused: dict[str, PluginError] = {}
        """The error for each append table that could not be declared, by name."""
        self.dropped: set[str] = set()
        """The tables that `plugins drop` has removed since this process first saw them. It does not make them again."""
        self.stored: dict[str, TableSpec] = {}
        """The table specs that the database had after the last update, by name."""
        self._specs = specs
        self._pending_views = list(views)
        """The views that this process has yet to declare. It declares each once, so as not to undo a newer process."""
        self._unmet_claims: set[str] = set()
        """The tables that were claimed and refused. Each update claims them again."""

    def update(self, connection: Connection, claimed: Collection[str] = ()) -> None:
        """Declares the tables whose table specs differ from the database's, and claims those named in `claimed`.

        A plugin table that cannot be declared is put in `refused`. For a raw table, this waits or raises instead.
        """
        existing = {name for name, spec in declared_tables(connection).items() if not spec.is_dropped}
        existed_before = {
            spec.name for spec in self._specs if spec.name in self.stored and not self.stored[spec.name].is_dropped
        }
        for name in sorted(existed_before - existing - self.dropped):
            _log.info("%s was dropped, so this process no longer writes it", name)
        self.dropped = (self.dropped | existed_before) - existing
        # A table is skipped while the transaction that blocked it is open, because other readers queue behind each
        # attempt to lock it.
        still_blocked = {
            name: error
            for name, error in self.refused.items()
            if isinstance(error, TableBusyError) and error.persists(connection)
        }
        left_out = self.dropped | still_blocked.keys()
        specs = [spec for spec in self._specs if spec.name not in left_out and spec.latest_of not in left_out]
        claims = self._unmet_claims.union(claimed)
        declare = _declare_only_raw_tables if is_under_dev() else declare_tables
        self.refused = still_blocked | declare(connection, specs, claims)
        self._unmet_claims = claims & self.refused.keys()
        if not is_under_dev():
            self.refused |= declare_views(connection, (v for v in self._pending_views if v.name not in left_out))
            self._pending_views = [view for view in self._pending_views if view.name in self.refused]
        self.stored = declared_tables(connection)
        for spec in (spec for spec in self._specs if spec in RAW_TABLES):  # Nothing can be written without them.
            if isinstance(error := self.refused.get(spec.name), TableBusyError):
                error.wait(connection)
                self.update(connection)
                return
            if error:
                raise error

    def wait_for_readers(self, connection: Connection, tables: Collection[str], deadline: float) -> None:
        """Waits for the readers that block altering these tables, and declares the tables as they become free.

        It gives up at `deadline`, which is a time of the monotonic clock.
        """
        while busy := [e for name, e in self.refused.items() if name in tables and isinstance(e, TableBusyError)]:
            if not busy[0].wait(connection, deadline):
                return
            self.update(connection)
