"""Dagster's own storage, in the `lumen_dagster` schema of the same database."""

import atexit
import secrets
from contextlib import ExitStack
from functools import cache
from typing import Any

import dagster as dg
import sqlalchemy
from dagster._serdes import ConfigurableClassData
from dagster_postgres import DagsterPostgresStorage
from psycopg import sql

from lumen_etl.config.settings import Settings, load_settings
from lumen_etl.orchestration.engines import SCHEMA, engine_url
from lumen_etl.orchestration.home import dagster_home
from lumen_etl.store.postgres.database import Connection, Database, Lock, open_database, scalar

_DRAFT = f"{SCHEMA}_draft"


@cache
def process_database() -> Database:
    """Open until the process ends, which keeps the private server running for that long."""
    settings, stack = load_settings(), ExitStack()
    atexit.register(stack.close)
    network = None
    if not settings.network and (settings.lake_url or settings.rpc_url):
        from lumen_etl.sources.choice import Sources  # Brings Numba, which the webserver and daemon can do without.

        network = Sources(settings).network
    return stack.enter_context(open_database(settings, network))


class LumenStorage(DagsterPostgresStorage):
    @classmethod
    def config_type(cls) -> Any:
        return {}

    @classmethod
    def from_config_value(cls, inst_data: ConfigurableClassData | None, config_value: Any) -> "LumenStorage":
        database = process_database()
        with database.connect() as connection:
            connection.execute("select pg_advisory_lock(%s, 1)", [Lock.SCHEMA.value])
            if not scalar(connection, "select to_regnamespace(%s)", [SCHEMA]):
                cls._create(database, connection)
        storage = cls(engine_url(database), should_autocreate_tables=False, inst_data=inst_data)
        for part in (storage.run_storage, storage.event_log_storage, storage.schedule_storage):
            part._engine = _engine(storage.postgres_url)  # type: ignore[union-attr]
        return storage

    @classmethod
    def _create(cls, database: Database, locked: Connection) -> None:
        """Dagster makes its tables one by one, and after a crash would take some of them for all. The draft's name
        is its own, because a process that has lost its lock may still be at work on another."""
        for (name,) in locked.execute("select nspname from pg_namespace where nspname ~ %s", [f"^{_DRAFT}"]).fetchall():
            locked.execute(sql.SQL("drop schema {} cascade").format(sql.Identifier(name)))
        draft = f"{_DRAFT}_{secrets.token_hex(4)}"
        locked.execute(f"create schema {draft}")
        try:
            cls(engine_url(database, draft), should_autocreate_tables=True)
        finally:
            locked.execute("")  # If it is lost, that is the cause to report.
        locked.execute(f"alter schema {draft} rename to {SCHEMA}")


@cache
def _engine(url: str) -> sqlalchemy.Engine:
    """Dagster would connect anew for each of a run's hundreds of events, and has no setting for a pool."""
    return sqlalchemy.create_engine(url, isolation_level="AUTOCOMMIT", pool_size=2, max_overflow=-1, pool_pre_ping=True)


def open_instance(settings: Settings) -> dg.DagsterInstance:
    return dg.DagsterInstance.from_config(str(dagster_home(settings)))
