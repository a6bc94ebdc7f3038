"""Implements `sql`, which opens psql on the database or prints its URL.

The private server is the PostgreSQL in LUMEN_HOME, used when DATABASE_URL is unset. It runs only while some command
is using it.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import typer
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from lumen_etl.config.settings import Settings
from lumen_etl.store.postgres.cluster import Cluster, install_postgres
from lumen_etl.store.postgres.database import Database, open_database
from lumen_etl.store.schema.views import view_schema


def print_url(settings: Settings) -> None:
    """Prints the database's URL on standard output. It returns at once, unless the server would then stop."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if settings.database_url:
        print(settings.database_url)
        return
    cluster = Cluster(settings.lumen_home)
    if cluster.is_in_use():
        with open_database(settings, only_reads=True) as database:
            url = database.url
        if cluster.is_in_use():  # The other command may have ended meanwhile.
            print(url)
            return
    with open_database(settings, only_reads=True) as database:
        print(database.url, flush=True)
        print(
            "No other command is keeping the private server running, so this one stays until Ctrl-C.", file=sys.stderr
        )
        threading.Event().wait()


def run_psql(settings: Settings, query: str | None) -> None:
    """Runs psql, on the query if one is given, and exits with its status."""
    with open_database(settings, only_reads=True) as database:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        # The password is passed in the environment, since any user can read a command line.
        parts = {name: str(value) for name, value in conninfo_to_dict(database.url).items()}
        environment = os.environ | ({"PGPASSWORD": parts.pop("password")} if "password" in parts else {})
        command = [str(install_postgres() / "psql"), make_conninfo(**parts), *(["--command", query] if query else [])]
        signal.signal(signal.SIGINT, lambda *_: None)  # psql handles Ctrl-C, by cancelling its query.
        with tempfile.NamedTemporaryFile("w", suffix=".psqlrc") as start_up:
            if script := _start_up_script(database):
                print(script, file=start_up, flush=True)
                environment["PSQLRC"] = start_up.name
            raise typer.Exit(subprocess.run(command, env=environment).returncode)


def _start_up_script(database: Database) -> str | None:
    """Returns a psqlrc that puts the views' schema on the search path and then does what the user's own psqlrc does.

    It is None if the views are in `public`. A connection option could set the path, but a pooler refuses those.
    """
    with database.connect() as connection:
        if (schema := view_schema(connection)) == "public":
            return None
        search = sql.SQL("set search_path = {}, public;").format(sql.Identifier(schema)).as_string(connection)
    users_file = Path(os.environ.get("PSQLRC", "~/.psqlrc")).expanduser()
    return "\n".join(
        [r"\set QUIET on", search, r"\unset QUIET", users_file.read_text() if users_file.is_file() else ""]
    )
