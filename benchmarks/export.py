"""Times `consume`, `dump` and `replay`. The sink is a database on the same server as the API's.

python -m benchmarks.export (HOME | --lake LAKE) [--only-transfers]
"""

import argparse
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from psycopg.conninfo import make_conninfo

from benchmarks.common import Home, show
from benchmarks.loaded import add_source, loaded_home
from lumen_etl.client import Client, PostgresSink, Progress
from lumen_etl.store.postgres.database import connect, scalar

_RUNS = 5
_TABLES = """
create table transfers (event_id text collate "C" primary key, ledger int4, ledger_closed_at timestamptz,
                        contract_id text, from_addr text, to_addr text, amount numeric);
create table events (event_id text collate "C" primary key, ledger int4, ledger_closed_at timestamptz,
                     contract_id text, event_name text, decoded_topics jsonb, decoded_value jsonb);
create table replayed (like transfers including all)
"""


def rate_of(read: Callable[[], Progress]) -> tuple[float, int]:
    """Rows a second, and the number of rows."""
    started = time.perf_counter()
    rows = read().rows
    return rows / (time.perf_counter() - started), rows


def timed(name: str, read: Callable[[], Progress]) -> None:
    show(name, "{:,.0f} rows/s, of {:,}".format(*rate_of(read)))


@contextmanager
def sink_database(source_url: str) -> Iterator[str]:
    """Yields the URL of a new database with the sink's tables, on the server that holds the source."""
    name = f"sink_{uuid.uuid4().hex}"
    with connect(source_url) as source:
        source.execute(f"create database {name}")
        try:
            with connect(url := make_conninfo(source_url, dbname=name)) as connection:
                connection.execute(_TABLES)
            yield url
        finally:
            source.execute(f"drop database {name} with (force)")


def into(url: str, table: str) -> dict[str, object]:
    return {"on_batch": lambda batch: batch.insert(table), "sink": PostgresSink(url, table, [table]), "tail": False}


def time_transfers(client: Client, source_url: str) -> None:
    rates = []
    for _ in range(_RUNS):
        with sink_database(source_url) as url:
            rate, rows = rate_of(lambda: client.consume(table="transfers", **into(url, "transfers")))
            with connect(url) as connection:
                assert scalar(connection, "select count(*) from transfers") == rows
        rates.append(rate)
    spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
    show("consume transfers into PostgreSQL", f"{statistics.median(rates):,.0f} rows/s ({spread}), of {rows:,}")


def time_the_rest(client: Client, home: Home, url: str, dumps: str) -> None:
    first = client.page(limit=1).rows[0]["ledger"]
    timed("consume events into PostgreSQL", lambda: client.consume(to_ledger=first + 499, **into(url, "events")))
    bounded = {"table": "transfers", "tail": False}
    timed("consume transfers as dicts", lambda: client.consume(lambda batch: batch.rows, **bounded))
    seconds, memory = home.time("dump", "transfers", "--out", dumps)
    size = sum(path.stat().st_size for path in Path(dumps).rglob("*.parquet"))
    show("dump transfers", f"{seconds:.1f} s, {memory} MB of memory, {size >> 20} MB of Parquet")
    timed("replay as Arrow", lambda: client.replay(dumps, print, on_file=lambda file: file.trim(), **bounded))
    timed("replay as dicts", lambda: client.replay(dumps, lambda batch: None, **bounded))
    timed("replay into PostgreSQL", lambda: client.replay(dumps, table="transfers", **into(url, "replayed")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_source(parser)
    parser.add_argument("--only-transfers", action="store_true", help="time only `consume` of the transfers")
    options = parser.parse_args()
    with (
        loaded_home(options) as (home, source_url),
        home.api() as api,
        Client(str(api.base_url), strict=True) as client,
    ):
        time_transfers(client, source_url)
        if not options.only_transfers:
            with sink_database(source_url) as url, tempfile.TemporaryDirectory() as dumps:
                time_the_rest(client, home, url, dumps)


if __name__ == "__main__":
    main()
