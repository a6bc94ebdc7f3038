"""Keeps Dagster's runs and events in the `lumen_dagster` schema of Lumen ETL's database."""

import secrets
from typing import Any

import dagster as dg
from dagster_postgres import DagsterPostgresStorage
from psycopg import sql

from lumen_etl.config.settings import Settings
from lumen_etl.orchestration import internals
from lumen_etl.orchestration.engines import SCHEMA, engine_url
from lumen_etl.orchestration.home import dagster_home
from lumen_etl.orchestration.locks import DagsterLock, locked_connection
from lumen_etl.orchestration.process import process_database, use_settings
from lumen_etl.store.postgres.database import Connection, Database, scalar

_DRAFT_PREFIX = f"{SCHEMA}_draft"


class LumenStorage(DagsterPostgresStorage):
    """Dagster's PostgreSQL storage, which finds its database from Lumen ETL's settings and not from dagster.yaml."""

    @classmethod
    def config_type(cls) -> Any:
        return {}

    @classmethod
    def from_config_value(cls, inst_data: Any, config_value: Any) -> "LumenStorage":
        """Creates Dagster's tables if they are missing. Dagster calls nothing else before it uses them."""
        database = process_database()
        with locked_connection(database, DagsterLock.TABLES) as connection:
            if not scalar(connection, "select to_regnamespace(%s)", [SCHEMA]):
                _create_schema(database, connection)
        return cls(engine_url(database), should_autocreate_tables=False, inst_data=inst_data)


def _create_schema(database: Database, locked: Connection) -> None:
    """Creates Dagster's tables in a draft schema, and renames that once they are all there.

    Dagster creates its tables one by one, and after a crash would take a partial set for a complete one. Each draft
    has a random name, because a process that has lost the lock may still be writing to an earlier one.
    """
    old_drafts = locked.execute("select nspname from pg_namespace where nspname ~ %s", [f"^{_DRAFT_PREFIX}"]).fetchall()
    for (name,) in old_drafts:
        locked.execute(sql.SQL("drop schema {} cascade").format(sql.Identifier(name)))
    draft = f"{_DRAFT_PREFIX}_{secrets.token_hex(4)}"
    locked.execute(f"create schema {draft}")
    try:
        DagsterPostgresStorage(engine_url(database, draft), should_autocreate_tables=True)
    finally:
        locked.execute("")  # If the database was lost, this raises that error in place of Dagster's.
    locked.execute(f"alter schema {draft} rename to {SCHEMA}")


def open_instance(settings: Settings) -> dg.DagsterInstance:
    """Opens the Dagster instance in which a command with these settings records its runs."""
    use_settings(settings)
    return internals.load_instance(dagster_home(settings))
