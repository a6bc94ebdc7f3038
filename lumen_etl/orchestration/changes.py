"""Tells a team's own assets which ledgers have changed since they last ran, and runs them when some have.

A *cursor* is text that records what a reader has been told. A ledger is *rewound* if the rows that the reader was given
for it are no longer right. The SQL function `lumen.ledger_changes` works both out, so that dbt gets the same answers.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import dagster as dg
from psycopg import errors, pq, sql

from lumen_etl.chain.ranges import Ranges
from lumen_etl.errors import ConfigError
from lumen_etl.orchestration.process import process_database
from lumen_etl.store.coverage.records import to_ranges
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.schema.views import search_views_first, view_schema

_SENSOR_TAG = "lumen/changes_sensor"


class ForeignCursorError(ConfigError):
    """The cursor was made by another database."""


@dataclass(frozen=True)
class LedgerChanges:
    """What changed since a cursor. Delete your rows of `rewound`, add those of `new`, and save `cursor` with them.

    Iterating over a set of ledgers yields the first and the last ledger of each range. The object is false if nothing
    has changed.
    """

    new: Ranges
    """The ledgers to read: those that were not reported before, and the rewound ones that are still stored."""
    rewound: Ranges
    """The ledgers whose rows have changed since they were reported. After a reset, this is every ledger."""
    missed: Ranges
    """The ledgers that were new or rewound, but that retention dropped before they could be reported."""
    cursor: str
    connection: Connection
    """A read-only connection that sees the tables exactly as they were when the cursor was made."""

    def __bool__(self) -> bool:
        return bool(self.new or self.rewound or self.missed)


class LumenResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    """Lumen ETL's database, for your own assets. It is found from Lumen ETL's settings, so it needs no config."""

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        """Yields a connection in a transaction that commits when the block ends. Tables need no schema in it."""
        with process_database().connect() as connection, connection.transaction():
            search_views_first(connection)
            yield connection

    @contextmanager
    def changes(self, tables: Sequence[str], cursor: str | None) -> Iterator[LedgerChanges]:
        """Yields what has changed in any of these tables since the cursor. With None, every stored ledger is new.

        Nothing is recorded, so a run that fails before it has saved the next cursor is told the same again. Raises
        ConfigError for an unknown table, a latest table, or a cursor that this database did not make.
        """
        with process_database().connect() as connection:
            _read_changes(connection, tables, cursor)  # This explains a wrong table better than LOCK would.
            views = sql.SQL(", ").join(sql.Identifier(view_schema(connection), table) for table in tables)
            with connection.transaction():
                connection.execute("set transaction isolation level repeatable read, read only")
                # A snapshot does not keep a segment from being swapped or dropped, so the lock comes before it.
                connection.execute(sql.SQL("lock table {} in access share mode").format(views))
                search_views_first(connection)
                changes = _read_changes(connection, tables, cursor)
                if changes.missed:
                    dg.get_dagster_logger().warning(f"Retention dropped ledgers {changes.missed} before this read.")
                yield changes

    def environment(self) -> dict[str, str]:
        """Returns the variables that lead a program such as dbt to the database: libpq's PG*, and DATABASE_SCHEMA."""
        database = process_database()
        options = pq.Conninfo.parse(database.url.encode())
        variables = {option.envvar.decode(): option.val.decode() for option in options if option.envvar and option.val}
        with database.connect() as connection:
            # The URL may leave these to libpq's defaults, which dbt does not know.
            info = connection.info
            variables |= {"PGHOST": info.host, "PGPORT": str(info.port), "PGUSER": info.user, "PGDATABASE": info.dbname}
            return variables | {"DATABASE_SCHEMA": view_schema(connection)}


def _read_changes(connection: Connection, tables: Sequence[str], cursor: str | None) -> LedgerChanges:
    _require_list(tables)
    try:
        rows = connection.execute("select * from lumen.ledger_changes(%s, %s)", [list(tables), cursor])
    except errors.InvalidCursorState as error:
        raise ForeignCursorError(str(error.diag.message_primary)) from None
    except (errors.InvalidParameterValue, errors.UndefinedTable, errors.WrongObjectType) as error:
        raise ConfigError(str(error.diag.message_primary)) from None
    new, rewound, missed, next_cursor = rows.fetchall()[0]
    return LedgerChanges(to_ranges(new), to_ranges(rewound), to_ranges(missed), next_cursor, connection)


def _require_list(tables: Sequence[str]) -> None:
    if isinstance(tables, str) or not tables:
        raise ConfigError('give the tables as a list of names, such as ["transfers"]')


def build_changes_sensor(
    name: str,
    *,
    tables: Sequence[str],
    target: dg.AssetSelection | Sequence[dg.AssetsDefinition],
    minimum_interval_seconds: int = 120,
) -> dg.SensorDefinition:
    """Returns a sensor that materializes the target's assets when any of the tables has new or rewound ledgers.

    It has one run at a time, and launches another after one that failed. The assets keep their own cursors, so they
    may also be run in any other way.
    """
    _require_list(tables)

    @dg.sensor(
        name=name,
        target=target,
        minimum_interval_seconds=minimum_interval_seconds,
        default_status=dg.DefaultSensorStatus.RUNNING,
        description=f"Launches a run when ledgers are new or rewound in: {', '.join(tables)}.",
    )
    def on_changes(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        tags = {_SENSOR_TAG: name}
        records = context.instance.get_run_records(dg.RunsFilter(tags=tags), limit=1)
        last_run = records[0].dagster_run if records else None
        if last_run and not last_run.is_finished:
            return dg.SensorResult(skip_reason="The last run has not finished.")
        with process_database().connect() as connection:
            if not scalar(connection, "select exists (select from lumen.tables)"):
                return dg.SensorResult(skip_reason="Nothing has been indexed yet.")
            try:
                changes = _read_changes(connection, tables, context.cursor or None)
            except ForeignCursorError:  # The assets decide what to do with their rows from the other database.
                changes = _read_changes(connection, tables, None)
        if changes or (last_run and last_run.status == dg.DagsterRunStatus.FAILURE):
            return dg.SensorResult([dg.RunRequest(tags=tags)], cursor=changes.cursor)
        return dg.SensorResult(skip_reason="No ledger is new or rewound.", cursor=changes.cursor)

    return on_changes
