"""Which of a process's tables the database lets it write, and when to ask again."""

import logging
from collections.abc import Collection, Sequence

from lumen_etl.errors import PluginError
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.postgres.table_locks import TableBusyError
from lumen_etl.store.schema.declarations import declare_tables, declared_tables
from lumen_etl.store.schema.tables import RAW_TABLES, TableSpec

_log = logging.getLogger(__name__)


class Declarations:
    def __init__(self, specs: Sequence[TableSpec]) -> None:
        self.refused: dict[str, PluginError] = {}
        """The append tables that are held back, and why."""
        self.dropped: set[str] = set()
        """The tables that `plugins drop` has removed since this process first saw them. It does not make them again."""
        self.stored: dict[str, TableSpec] = {}
        """The database's declarations, as last read."""
        self._specs = specs
        self._unmet_claims: set[str] = set()

    def update(self, connection: Connection, claimed: Collection[str] = ()) -> None:
        """Declares the tables that differ from the database's. See `declare_tables` for `claimed`."""
        live = {name for name, spec in declared_tables(connection).items() if not spec.is_dropped}
        seen = {spec.name for spec in self._specs if spec.name in self.stored and not self.stored[spec.name].is_dropped}
        for name in sorted(seen - live - self.dropped):
            _log.info("%s was dropped, so this process no longer writes it", name)
        self.dropped = (self.dropped | seen) - live
        # Trying again behind the same transaction would only make readers queue again.
        waiting = {
            name: error
            for name, error in self.refused.items()
            if isinstance(error, TableBusyError) and error.persists(connection)
        }
        left_out = self.dropped | waiting.keys()
        specs = [spec for spec in self._specs if spec.name not in left_out and spec.latest_of not in left_out]
        claims = self._unmet_claims.union(claimed)
        self.refused = waiting | declare_tables(connection, specs, claims)
        self._unmet_claims = claims & self.refused.keys()
        self.stored = declared_tables(connection)
        for spec in RAW_TABLES:  # Nothing can be written without them.
            if isinstance(error := self.refused.get(spec.name), TableBusyError):
                error.wait(connection)
                return self.update(connection)
            if error:
                raise error
        return None

    def wait_for(self, connection: Connection, tables: Collection[str], deadline: float) -> None:
        """Waits, at most until the deadline, for the readers that keep these tables from being changed."""
        while busy := [e for name, e in self.refused.items() if name in tables and isinstance(e, TableBusyError)]:
            if not busy[0].wait(connection, deadline):
                return
            self.update(connection)
