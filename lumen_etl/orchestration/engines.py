"""Configures the SQLAlchemy engines that Dagster and Celery create, through a plugin and a dialect in their URL."""

import math
import time
from typing import Any
from weakref import WeakSet

import psycopg2
import sqlalchemy
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy.dialects import plugins, registry
from sqlalchemy.dialects.postgresql.psycopg2 import PGDialect_psycopg2

from lumen_etl.store.postgres.database import Database

DRIVER = "postgresql+psycopg2"  # dagster-postgres does not work with psycopg 3.
SCHEMA = "lumen_dagster"
_CACHING_DRIVER = "postgresql+lumen_psycopg2"
_PLUGIN, _SCHEMA_PARAMETER = "lumen_session", "lumen_schema"
_PING_AFTER_IDLE_SECS = 0.1

_pooled_engines: WeakSet[sqlalchemy.Engine] = WeakSet()


class SchemaCachingDialect(PGDialect_psycopg2):
    """The psycopg2 dialect, but it remembers which tables and columns exist until it changes the schema itself.

    Dagster looks them up again for nearly every event that it reads or writes, in case its migrations are behind.
    Those look-ups cost more than the queries that they guard.
    """

    supports_statement_cache = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)  # type: ignore[no-untyped-call]
        self._schema_cache: dict[Any, Any] = {}

    def _with_cache(self, options: dict[str, Any]) -> dict[str, Any]:
        return options | {"info_cache": self._schema_cache}

    def has_table(self, *arguments: Any, **options: Any) -> Any:
        return super().has_table(*arguments, **self._with_cache(options))  # type: ignore[no-untyped-call]

    def get_table_names(self, *arguments: Any, **options: Any) -> Any:
        return super().get_table_names(*arguments, **self._with_cache(options))  # type: ignore[no-untyped-call]

    def get_columns(self, *arguments: Any, **options: Any) -> Any:
        return super().get_columns(*arguments, **self._with_cache(options))  # type: ignore[no-untyped-call]

    def do_execute(self, cursor: Any, statement: str, parameters: Any, context: Any = None) -> None:
        if context and context.isddl:
            self._schema_cache.clear()
        super().do_execute(cursor, statement, parameters, context)  # type: ignore[no-untyped-call]


class SessionPlugin(sqlalchemy.engine.CreateEnginePlugin):
    """Gives an engine a connection pool, and points each of its sessions at Dagster's schema.

    The schema is set after connecting, because PgBouncer refuses the `options` start-up parameter.
    """

    def __init__(self, url: sqlalchemy.URL, kwargs: dict[str, Any]) -> None:
        super().__init__(url, kwargs)
        self._schema = url.query.get(_SCHEMA_PARAMETER, SCHEMA)
        # Dagster asks for no pool and has no setting for one, so it would connect anew for each event of a run.
        self._adds_pool = kwargs.get("poolclass") is sqlalchemy.NullPool
        if self._adds_pool:
            kwargs.update(poolclass=sqlalchemy.QueuePool, pool_size=2, max_overflow=-1)

    def update_url(self, url: sqlalchemy.URL) -> sqlalchemy.URL:
        return url.difference_update_query([_SCHEMA_PARAMETER])

    def engine_created(self, engine: sqlalchemy.Engine) -> None:
        # This listener must run before SQLAlchemy's own, which reads the default schema.
        sqlalchemy.event.listen(engine, "connect", self._set_up_session, insert=True)
        if self._adds_pool:
            sqlalchemy.event.listen(engine, "checkin", _note_time)
            sqlalchemy.event.listen(engine, "checkout", _ping_if_idle)
            # Dagster creates engines for each run and each sensor tick, and never closes them. So the idle
            # connections of the earlier engines are closed here. An engine that is still in use connects again.
            for earlier in list(_pooled_engines):
                earlier.dispose()
            _pooled_engines.add(engine)

    def _set_up_session(self, connection: Any, _: object) -> None:
        # Commits need not wait for the disk, because `mirror` restores the partition states that a crash loses.
        with connection.cursor() as cursor:
            cursor.execute("set search_path = %s; set synchronous_commit = off", [self._schema])
        connection.commit()


def _note_time(_connection: Any, entry: Any) -> None:
    entry.info["returned_at"] = time.monotonic()


def _ping_if_idle(connection: Any, entry: Any, _proxy: object) -> None:
    """Has the pool replace a connection that was lost while it lay idle.

    `pool_pre_ping` would also ping between the queries of one run, and so double the round trips.
    """
    if time.monotonic() - entry.info.get("returned_at", math.inf) > _PING_AFTER_IDLE_SECS:
        try:
            with connection.cursor() as cursor:
                cursor.execute("select")
            connection.rollback()
        except psycopg2.Error as error:
            raise sqlalchemy.exc.InvalidatePoolError(str(error)) from error


plugins.register(_PLUGIN, __name__, SessionPlugin.__name__)
registry.register(_CACHING_DRIVER.replace("+", "."), __name__, SchemaCachingDialect.__name__)


def engine_url(database: Database, schema: str = SCHEMA) -> str:
    query = _connect_args(database) | {"plugin": _PLUGIN, _SCHEMA_PARAMETER: schema}
    return sqlalchemy.URL.create(_CACHING_DRIVER, query=query).render_as_string(hide_password=False)


def engine_options(database: Database) -> dict[str, Any]:
    """Returns arguments for `create_engine` that replace the URL's, since Celery would log a password in a URL."""
    return {"connect_args": _connect_args(database), "plugins": [_PLUGIN], "pool_pre_ping": True}


def _connect_args(database: Database) -> dict[str, str]:
    return {name: str(value) for name, value in conninfo_to_dict(database.url).items()}
