"""How Dagster and Celery, which make their own SQLAlchemy engines, connect to their schema of the database."""

from typing import Any

import sqlalchemy
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy.dialects import plugins

from lumen_etl.store.postgres.database import Database

DRIVER = "postgresql+psycopg2"  # dagster-postgres needs it.
SCHEMA = "lumen_dagster"
_PLUGIN, _SCHEMA_PARAMETER = "lumen_session", "lumen_schema"


class SessionPlugin(sqlalchemy.engine.CreateEnginePlugin):
    """Sets up each session after it connects, because PgBouncer refuses the `options` start-up parameter."""

    def __init__(self, url: sqlalchemy.URL, kwargs: dict[str, Any]) -> None:
        super().__init__(url, kwargs)
        self._schema = url.query.get(_SCHEMA_PARAMETER, SCHEMA)

    def update_url(self, url: sqlalchemy.URL) -> sqlalchemy.URL:
        return url.difference_update_query([_SCHEMA_PARAMETER])

    def engine_created(self, engine: sqlalchemy.Engine) -> None:
        # It must come before SQLAlchemy's own listener, which reads the default schema.
        sqlalchemy.event.listen(engine, "connect", self._set_up, insert=True)

    def _set_up(self, connection: Any, _: object) -> None:
        # Commits need not wait for the disk, since the mirror restores what a crash loses of Dagster's records.
        with connection.cursor() as cursor:
            cursor.execute("set search_path = %s; set synchronous_commit = off", [self._schema])
        connection.commit()


plugins.register(_PLUGIN, __name__, SessionPlugin.__name__)


def engine_url(database: Database, schema: str = SCHEMA) -> str:
    query = _connect_args(database) | {"plugin": _PLUGIN, _SCHEMA_PARAMETER: schema}
    return sqlalchemy.URL.create(DRIVER, query=query).render_as_string(hide_password=False)


def engine_options(database: Database) -> dict[str, Any]:
    """The arguments of `create_engine` that go with a bare URL, for a library that would log the password in one."""
    return {"connect_args": _connect_args(database), "plugins": [_PLUGIN], "pool_pre_ping": True}


def _connect_args(database: Database) -> dict[str, str]:
    return {name: str(value) for name, value in conninfo_to_dict(database.url).items()}
