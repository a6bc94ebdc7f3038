"""Times `consume`, `dump` and `replay` on a loaded LUMEN_HOME.

python -m benchmarks.export HOME
"""

import argparse
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from benchmarks.common import Home, new_database, show
from lumen_etl.client import Client, PostgresSink, Progress
from lumen_etl.config.settings import Settings
from lumen_etl.store.postgres.cluster import Cluster
from lumen_etl.store.postgres.database import connect, open_database

_TABLES = """
create table transfers (event_id text collate "C" primary key, ledger int4, ledger_closed_at timestamptz,
                        contract_id text, from_addr text, to_addr text, amount numeric);
create table events (event_id text collate "C" primary key, ledger int4, ledger_closed_at timestamptz,
                     contract_id text, event_name text, decoded_topics jsonb, decoded_value jsonb);
create table replayed (like transfers including all)
"""


def timed(name: str, read: Callable[[], Progress]) -> None:
    started = time.perf_counter()
    rows = read().rows
    show(name, f"{rows / (time.perf_counter() - started):,.0f} rows/s, of {rows:,}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("home", type=Path)
    folder = parser.parse_args().home.resolve()
    home, cluster, name = Home(folder, {"LUMEN_HOME": str(folder)}), Cluster(folder), f"sink_{uuid.uuid4().hex}"
    with (
        open_database(Settings(_env_file=None, lumen_home=folder, database_url="")),
        home.api() as api,
        Client(str(api.base_url), strict=True) as client,
        tempfile.TemporaryDirectory() as dumps,
    ):
        with connect(url := new_database(cluster, name)) as connection:
            connection.execute(_TABLES)
        first = client.page(limit=1).rows[0]["ledger"]

        def into(table: str) -> dict[str, object]:
            sink = PostgresSink(url, table, [table])
            return {"on_batch": lambda batch: batch.insert(table), "sink": sink, "tail": False}

        timed("consume transfers into PostgreSQL", lambda: client.consume(table="transfers", **into("transfers")))
        timed("consume events into PostgreSQL", lambda: client.consume(to_ledger=first + 499, **into("events")))
        seconds, memory = home.time("dump", "transfers", "--out", dumps)
        size = sum(path.stat().st_size for path in Path(dumps).rglob("*.parquet"))
        show("dump transfers", f"{seconds:.1f} s, {memory} MB of memory, {size >> 20} MB of Parquet")
        bounded = {"table": "transfers", "tail": False}
        timed("replay as Arrow", lambda: client.replay(dumps, print, on_file=lambda file: file.trim(), **bounded))
        timed("replay as dicts", lambda: client.replay(dumps, lambda batch: None, **bounded))
        timed("replay into PostgreSQL", lambda: client.replay(dumps, table="transfers", **into("replayed")))
        with connect(cluster.url("postgres")) as connection:
            connection.execute(f"drop database {name} with (force)")


if __name__ == "__main__":
    main()
