"""Times the whole `backfill` command on a lake, each time in a new LUMEN_HOME.

python -m benchmarks.backfill LAKE [--contract C…] [--yardstick COMMAND]
"""

import argparse
import json
import shlex
import subprocess
from pathlib import Path

from benchmarks.common import new_database, new_home, show
from lumen_etl.settings import Settings
from lumen_etl.sources.lake import Lake
from lumen_etl.store.cluster import Cluster
from lumen_etl.store.database import open_database, scalar

_RARE_PLUGIN = """
from lumen_etl.plugin import Amount, hookimpl, table, value

@table(events="supply", columns=[Amount("amount")])
def rare(events):
    return events.select("event_id", amount=value().item(0).i128())

@hookimpl
def register_tables():
    return [rare]
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lake", type=Path)
    parser.add_argument("--contract", help="also time a scan for this rare contract")
    parser.add_argument("--partition-ledgers", type=int, default=10_000)
    parser.add_argument("--yardstick", help="a command that times row_store on the database {url}, and prints JSON")
    options = parser.parse_args()
    lake, span = options.lake.resolve(), Lake(str(options.lake)).extent()
    assert span
    whole = "backfill", "--lake", lake, "--from", span.first, "--to", span.last

    with new_home() as home:
        seconds, memory = home.time(*whole, partition_ledgers=options.partition_ledgers)
        with open_database(Settings(_env_file=None, lumen_home=home.folder, database_url="")) as database:
            with database.connect() as connection:
                events = scalar(connection, "select count(*) from events")
                size = scalar(connection, "select pg_database_size(current_database())")
            show("ledgers, events", f"{span.size:,}, {events:,}")
            show("backfill", f"{seconds:.1f} s, {events / seconds:,.0f} events/s")
            show("peak memory, PostgreSQL aside", f"{memory} MB")
            show("whole database", f"{size / events:.0f} bytes an event")
            rebuild, _ = home.time("rebuild", "transfers", "--force")
            show("rebuild of transfers", f"{rebuild:.1f} s, {events / rebuild:,.0f} events/s")
            (home.folder / "rare.py").write_text(_RARE_PLUGIN)
            rare, _ = home.time("rebuild", "rare", plugins_dir=home.folder)
            show("first build of a plugin for a rare event", f"{rare:.1f} s")
            if options.yardstick:
                url = new_database(Cluster(home.folder), "yardstick")
                command = [word.replace("{url}", url) for word in shlex.split(options.yardstick)]
                rate = json.loads(subprocess.check_output(command))["row_store_events_per_s"]
                show("row_store on the same server", f"{rate:,} events/s")
                show("backfill over row_store", f"{events / seconds / rate:.1f} times")
                show("rebuild of transfers over row_store", f"{events / rebuild / rate:.1f} times")

    if options.contract:
        with new_home() as home:
            start_up, _ = home.time(*whole[:-1], span.first, "--contract", options.contract)
        with new_home() as home:
            seconds, _ = home.time(*whole, "--contract", options.contract)
        show("start-up: the command for one ledger", f"{start_up:.1f} s")
        if span.size >= 1000:
            show("scan for one contract, start-up aside", f"{span.size / (seconds - start_up):,.0f} ledgers/s")


if __name__ == "__main__":
    main()
