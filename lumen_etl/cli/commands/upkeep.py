"""`skip`, `reset` and `sql`."""

import os
import signal
import subprocess
import tempfile
import threading
from pathlib import Path

import typer
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError
from lumen_etl.store.coverage import gaps
from lumen_etl.store.coverage.records import ALL_LEDGERS
from lumen_etl.store.postgres.cluster import install_postgres
from lumen_etl.store.postgres.database import Database, Lock, lock_holders, open_database, scalar
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.store.schema.tables import RAW_TABLES
from lumen_etl.store.schema.views import view_schema


def skip_gaps(settings: Settings, first: int, last: int, table: str | None) -> None:
    if first > last:
        raise ConfigError(f"--from {first} is after --to {last}")
    with open_database(settings) as database, database.connect() as connection:
        specs = {name: spec for name, spec in declared_tables(connection).items() if spec.public}
        if table and table not in specs:
            raise ConfigError(f"there is no table {table}; the tables are {', '.join(specs)}")
        chosen = [specs[table]] if table else sorted(specs.values(), key=lambda spec: spec not in RAW_TABLES)
        skipped = Ranges.union(
            gaps.skip(connection, spec, span)
            for span in Ranges([(first, last)]) & Ranges([ALL_LEDGERS])
            for spec in chosen
        )
    print(f"Gave up on ledgers {skipped}." if skipped else f"There is no gap in ledgers {Span(first, last)}.")


def reset_database(settings: Settings, *, confirmed: bool) -> None:
    from lumen_etl.orchestration import partitions
    from lumen_etl.orchestration.names import NO_PREFIX
    from lumen_etl.orchestration.storage import open_instance
    from lumen_etl.store.retention.pruning import erase

    with open_database(settings) as database, database.connect() as connection:
        if database.network is None:
            raise ConfigError("nothing has been indexed yet")
        following = not scalar(connection, "select pg_try_advisory_lock(%s, 0)", [Lock.FOLLOWER.value])
        if following or lock_holders(connection, Lock.BACKFILL):
            raise ConfigError("a follower or a backfill is writing to this database; stop it first")
        if not confirmed:
            typer.confirm(f"Delete everything indexed from {database.network}?", abort=True)
        with open_instance(settings.model_copy(update={"network": database.network.passphrase})) as instance:
            partitions.forget_everything(instance, NO_PREFIX, declared_tables(connection))
        erase(connection)
    print(f"Deleted everything indexed from {database.network}. `lumen-etl up` starts over.")


def open_sql(settings: Settings, query: str | None, *, url_only: bool) -> None:
    with open_database(settings, only_reads=True) as database:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        if url_only:
            if not database.cluster:
                raise ConfigError("DATABASE_URL is set, so there is no private database")
            print(database.url, flush=True)
            threading.Event().wait()
        # The password goes by the environment, since any user can read a command line.
        parts = {name: str(value) for name, value in conninfo_to_dict(database.url).items()}
        environment = os.environ | ({"PGPASSWORD": parts.pop("password")} if "password" in parts else {})
        command = [str(install_postgres() / "psql"), make_conninfo(**parts), *(["--command", query] if query else [])]
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is psql's, to cancel a query.
        with tempfile.NamedTemporaryFile("w", suffix=".psqlrc") as start_up:
            if script := _start_up_script(database):
                print(script, file=start_up, flush=True)
                environment["PSQLRC"] = start_up.name
            raise typer.Exit(subprocess.run(command, env=environment).returncode)


def _start_up_script(database: Database) -> str | None:
    """Lets psql name the views without their schema. A start-up option would do, but a pooler refuses those."""
    with database.connect() as connection:
        if (schema := view_schema(connection)) == "public":
            return None
        search = sql.SQL("set search_path = {}, public;").format(sql.Identifier(schema)).as_string(connection)
    own = Path(os.environ.get("PSQLRC", "~/.psqlrc")).expanduser()
    return "\n".join([r"\set QUIET on", search, r"\unset QUIET", own.read_text() if own.is_file() else ""])
