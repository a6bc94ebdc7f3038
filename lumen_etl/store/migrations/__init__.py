"""Migrates the bookkeeping schema, `lumen`, with Alembic. Each file in `versions` is one migration."""

from pathlib import Path
from typing import Any

import psycopg

from lumen_etl.errors import StoreError

_FOLDER = Path(__file__).parent


def migrate(connection: psycopg.Connection[Any], url: str, lock: int) -> None:
    """Applies the migrations that the database lacks, in one transaction, under the advisory lock `lock`.

    `connection` is used only to read the current revision; Alembic makes its own to `url`. Raises StoreError if the
    database is from a newer release.
    """
    known = sorted(path.name.partition("_")[0] for path in _FOLDER.glob("versions/[0-9]*.py"))
    current = _current_revision(connection)
    if current == known[-1]:
        return
    if current and current not in known:
        raise StoreError(f"the database is at schema {current}, from a newer lumen-etl; upgrade this one")

    # These are imported here because that takes half a second, and nearly every start finds the schema current.
    import sqlalchemy
    from alembic import command
    from alembic.config import Config

    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://", creator=lambda: psycopg.connect(url), poolclass=sqlalchemy.NullPool
    )
    try:
        with engine.begin() as transaction:
            transaction.exec_driver_sql(f"select pg_advisory_xact_lock({lock:d}, 0)")
            transaction.exec_driver_sql("create schema if not exists lumen")
            config = Config(attributes={"connection": transaction})
            config.set_main_option("script_location", str(_FOLDER).replace("%", "%%"))
            command.upgrade(config, "head")
    except sqlalchemy.exc.DBAPIError as error:
        raise StoreError(f"could not migrate the database: {error.orig}") from error


def _current_revision(connection: psycopg.Connection[Any]) -> str | None:
    """Returns the number of the last migration that was applied, or None in a new database."""
    if connection.execute("select to_regclass('lumen.alembic_version')").fetchone() == (None,):
        return None
    row = connection.execute("select version_num from lumen.alembic_version").fetchone()
    return row[0] if row else None
