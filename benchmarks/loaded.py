"""Gives the benchmarks of reading a database with rows in it."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.common import Home, stock_home
from lumen_etl.config.settings import Settings
from lumen_etl.sources.lake import Lake
from lumen_etl.store.postgres.database import open_database


def add_source(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("home", type=Path, nargs="?", help="a loaded LUMEN_HOME")
    source.add_argument("--lake", type=Path, help="backfill this lake into a new server with stock settings")


@contextmanager
def loaded_home(options: argparse.Namespace) -> Iterator[tuple[Home, str]]:
    """Yields the home that the options of `add_source` describe, and its database's URL."""
    if options.home:
        folder = options.home.resolve()
        with open_database(Settings(_env_file=None, lumen_home=folder, database_url="")) as database:
            yield Home(folder, {"LUMEN_HOME": str(folder)}), database.url
        return
    span = Lake(str(options.lake)).extent()
    assert span
    with stock_home() as home:
        home.time("backfill", "--lake", options.lake.resolve(), "--from", span.first, "--to", span.last)
        with home.connection() as connection:  # The server would otherwise do both in the middle of a timing.
            connection.execute("vacuum (analyze)")
            connection.execute("checkpoint")
        yield home, home.variables["DATABASE_URL"]
