"""Takes exclusive locks on tables without making their readers wait.

PostgreSQL queues every new query behind a statement that waits for an exclusive lock. So such a statement gives up
quickly, and is not tried again until the transactions that were in its way have ended.
"""

import logging
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from psycopg import errors

from lumen_etl.errors import PluginError
from lumen_etl.store.postgres.database import Connection

_log = logging.getLogger(__name__)

SHORT_LOCK_TIMEOUT = "set local lock_timeout = '100ms'"
_ATTEMPTS = 4
_PAUSE_SECS = 0.05
_POLL_SECS = 0.25


class LockHolder(NamedTuple):
    """A transaction that holds a lock. Every role may see these fields, whoever owns the session."""

    pid: int | None
    transaction: str
    application: str | None

    def __str__(self) -> str:
        name = f" ({self.application})" if self.application else ""
        return f"process {self.pid}{name}" if self.pid else "a prepared transaction"


class TableBusyError(PluginError):
    """A change to a table needs a lock that other transactions hold. It can be made once they have ended."""

    def __init__(self, table: str, relations: Collection[str], holders: frozenset[LockHolder]) -> None:
        who = ", ".join(sorted(map(str, holders))[:5]) or "other queries"
        super().__init__(f"{table} cannot be changed while it is in use by {who}")
        self.table, self._relations, self._holders = table, relations, holders

    def persists(self, connection: Connection) -> bool:
        """Returns whether one of the transactions that were in the way still holds its lock."""
        return bool(self._holders & lock_holders_of(connection, self._relations))

    def wait(self, connection: Connection, deadline: float = float("inf")) -> bool:
        """Waits, holding no lock, until the transactions that were in the way have ended.

        Returns False if `deadline`, a `time.monotonic` value, comes first.
        """
        is_announced = False
        while time.monotonic() < deadline:
            time.sleep(_POLL_SECS)
            if not self.persists(connection):
                return True
            if not is_announced:
                _log.warning("%s; waiting", self)
                is_announced = True
        return False


def lock_holders_of(connection: Connection, relations: Collection[str]) -> frozenset[LockHolder]:
    """Returns the other transactions that have a lock on one of these tables, segments or views."""
    rows = connection.execute(
        """select pid, virtualtransaction, application_name from pg_locks left join pg_stat_activity using (pid)
           where granted and pid is distinct from pg_backend_pid()
             and database = (select oid from pg_database where datname = current_database())
             and relation in (select pg_class.oid from pg_class join pg_namespace on pg_namespace.oid = relnamespace
                              where relname = any(%s::name[])
                                and nspname in ('lumen_rows', (select name from lumen.view_schema)))""",
        [list(relations)],
    )
    return frozenset(LockHolder(*row) for row in rows)


def lasting_lock_holders(connection: Connection, relations: Collection[str]) -> frozenset[LockHolder]:
    """Returns the transactions that still hold their lock after a short pause, which quick queries do not."""
    before = lock_holders_of(connection, relations)
    time.sleep(_PAUSE_SECS)
    return before & lock_holders_of(connection, relations)


def try_change(connection: Connection, table: str, relations: Collection[str], change: Callable[[], object]) -> None:
    """Runs `change`, which locks `relations`, in a transaction that waits only briefly for each lock.

    Raises TableBusyError, with nothing changed, if the locks cannot be had.
    """
    holders: frozenset[LockHolder] = frozenset()
    for _ in range(_ATTEMPTS):
        try:
            with connection.transaction():
                connection.execute(SHORT_LOCK_TIMEOUT)
                change()
            return
        except errors.LockNotAvailable:
            if holders := lasting_lock_holders(connection, relations):
                break
    raise TableBusyError(table, relations, holders)


def change_when_free(
    connection: Connection, table: str, relations: Collection[str], change: Callable[[], object]
) -> None:
    """Repeats `try_change` until it succeeds."""
    while True:
        try:
            return try_change(connection, table, relations, change)
        except TableBusyError as busy:
            busy.wait(connection)
