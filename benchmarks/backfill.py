"""Times the whole `backfill` command on a lake, each time in a new LUMEN_HOME.

python -m benchmarks.backfill LAKE [--contract C…] [--yardstick COMMAND]
"""

import argparse
import json
import shlex
import subprocess
from pathlib import Path

from benchmarks.common import Home, new_database, new_home, show
from lumen_etl.sources.lake import Lake
from lumen_etl.store.postgres.cluster import Cluster
from lumen_etl.store.postgres.database import scalar

_RARE_PLUGIN = """
from lumen_etl.plugin import Amount, hookimpl, table, value

@table(events="supply", columns=[Amount("amount")])
def rare(events):
    return events.select("event_id", amount=value().item(0).i128())

@hookimpl
def register_tables():
    return [rare]
"""


def yardstick(home: Home, command: str) -> int:
    url = new_database(Cluster(home.folder), "yardstick")
    words = [word.replace("{url}", url) for word in shlex.split(command)]
    return int(json.loads(subprocess.check_output(words))["row_store_events_per_s"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lake", type=Path)
    parser.add_argument("--contract", help="also time a scan for this rare contract")
    parser.add_argument("--partition-ledgers", type=int, default=10_000)
    parser.add_argument("--yardstick", help="a command that times row_store on the database {url}, and prints JSON")
    parser.add_argument("--only-backfill", action="store_true")
    options = parser.parse_args()
    lake, span = options.lake.resolve(), Lake(str(options.lake)).extent()
    assert span
    whole = "backfill", "--lake", lake, "--from", span.first, "--to", span.last

    if span.size >= 10_000 and not options.only_backfill:
        with new_home() as home:
            seconds, memory = home.time(*whole[:-1], span.first + span.size // 10 - 1)
        show("a tenth of the lake", f"{seconds:.1f} s, {memory} MB")

    rates = []
    if options.yardstick:  # Also on a server that has done nothing yet, in case the backfill leaves it slower.
        with new_home() as home, home.connection():
            rates.append(yardstick(home, options.yardstick))

    with new_home() as home:
        seconds, memory = home.time(*whole, partition_ledgers=options.partition_ledgers)
        with home.connection() as connection:
            events = scalar(connection, "select events_stored from lumen.progress")
            size = scalar(connection, "select pg_database_size(current_database())")
            show("ledgers, events", f"{span.size:,}, {events:,}")
            show("backfill", f"{seconds:.1f} s, {events / seconds:,.0f} events/s")
            show("peak memory, PostgreSQL aside", f"{memory} MB")
            show("whole database", f"{size / events:.0f} bytes an event")
            if rate := rates and max(rates := [*rates, yardstick(home, options.yardstick)]):
                show("row_store before, and after on the same server", "{:,} and {:,} events/s".format(*rates))
                show("backfill over the quicker", f"{events / seconds / rate:.1f} times")
            if options.only_backfill:
                return
            rebuild, _ = home.time("rebuild", "transfers", "--force")
            over = f", {events / rebuild / rate:.1f} times row_store" if rate else ""
            show("rebuild of transfers", f"{rebuild:.1f} s, {events / rebuild:,.0f} events/s{over}")
            show("verify", f"{home.time('verify')[0]:.1f} s")
            (home.folder / "rare.py").write_text(_RARE_PLUGIN)
            rare, _ = home.time("rebuild", "rare", plugins_dir=home.folder)
            show("first build of a plugin for a rare event", f"{rare:.1f} s")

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
