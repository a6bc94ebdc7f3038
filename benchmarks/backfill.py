"""Times the whole `backfill` command on a lake, each time on a new server with stock settings.

python -m benchmarks.backfill LAKE [--runs 5] [--yardstick COMMAND] [--against CHECKOUT] [--contract C…]
"""

import argparse
import json
import shlex
import subprocess
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.common import show, stock_home
from lumen_etl.chain.ranges import Span
from lumen_etl.sources.lake import Lake
from lumen_etl.store.postgres.database import connect, scalar

# These are version 0.3.0's tables, with the latest tables that they bring along. `balance_changes` is left out, because
# it now has the balances of G accounts too. It then had one row for every 145 events.
_EVENT_TABLES = "events storage_changes contract_data contract_state nft_events transfers tokens liquidity_events swaps"


class Case(NamedTuple):
    name: str
    arguments: list[str]
    checkout: Path | None = None


class Result(NamedTuple):
    seconds: float
    events: int
    database_bytes: int
    memory_mb: int


def backfill(case: Case, lake: Path, span: Span) -> Result:
    with stock_home(case.checkout) as home:
        seconds, memory = home.time(
            "backfill", "--lake", lake, "--from", span.first, "--to", span.last, *case.arguments
        )
        with connect(home.variables["DATABASE_URL"]) as connection:
            events = scalar(connection, "select events_stored from lumen.progress")
            return Result(seconds, events, scalar(connection, "select pg_database_size(current_database())"), memory)


def row_store(command: str) -> int:
    """Returns the yardstick's events a second."""
    with stock_home() as home:
        words = [word.replace("{url}", home.variables["DATABASE_URL"]) for word in shlex.split(command)]
        return int(json.loads(subprocess.check_output(words))["row_store_events_per_s"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lake", type=Path)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--yardstick", help="a command that times row_store on the database {url}, and prints JSON")
    parser.add_argument("--against", type=Path, help="also time this checkout of another version")
    parser.add_argument("--contract", help="time backfills of this contract alone")
    options = parser.parse_args()
    span = Lake(str(options.lake)).extent()
    assert span
    chosen = ["--contract", options.contract] if options.contract else []
    cases = [Case("every table", chosen)]
    if not chosen:
        cases.append(Case("0.3.0's tables", [f"--table={name}" for name in _EVENT_TABLES.split()]))
    if options.against:
        cases.append(Case("the other version", chosen, options.against))

    results, rates = defaultdict(list), []
    for _ in range(options.runs):  # The cases take turns, so that a slow spell of the machine affects them alike.
        rates += [row_store(options.yardstick)] if options.yardstick else []
        for case in cases:
            results[case.name].append(backfill(case, options.lake.resolve(), span))
    if rates:
        show("row_store, in events/s", ", ".join(f"{rate:,}" for rate in rates))
    for name, runs in results.items():
        seconds, events = median(run.seconds for run in runs), runs[0].events
        show(f"{name}: seconds", f"{seconds:.1f}, the median of " + ", ".join(f"{run.seconds:.1f}" for run in runs))
        show(f"{name}: peak memory, PostgreSQL aside", f"{max(run.memory_mb for run in runs)} MB")
        if not chosen:
            show(f"{name}: rate for {events:,} events", f"{events / seconds:,.0f} events/s")
            show(f"{name}: whole database", f"{runs[0].database_bytes / events:.0f} bytes an event")
        if rates:
            show(f"{name}: over the quickest row_store", f"{events / seconds / max(rates):.1f} times")


if __name__ == "__main__":
    main()
