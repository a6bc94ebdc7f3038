"""Loading every entry of a history archive into an empty database. Linux only.

python -m benchmarks.snapshot ARCHIVE
"""

import argparse
import os
import resource
import time
from pathlib import Path

from benchmarks.common import new_home, show
from lumen_etl.sources.archive import HistoryArchive
from lumen_etl.store.postgres.database import scalar

_ENTRY_TABLES = ("contract_state_latest", "contract_data_latest", "lifetimes")


def _server_cpu_secs(postmaster: int) -> float:
    """Returns the CPU time of PostgreSQL's processes, both those that have ended and those that still run."""
    children = Path(f"/proc/{postmaster}/task/{postmaster}/children").read_text().split()
    stats = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in (postmaster, *children)]
    return sum(int(ticks) for fields in stats for ticks in fields[11:15]) / os.sysconf("SC_CLK_TCK")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    archive = parser.parse_args().archive.resolve()
    network = HistoryArchive(str(archive)).checkpoint().network.passphrase
    with new_home() as home:
        home.time("prepare")
        home.time("status", "--network", network)
        with home.connection() as connection:
            postmaster = int(scalar(connection, "select pg_read_file('postmaster.pid')").split()[0])
            before, server_before = resource.getrusage(resource.RUSAGE_CHILDREN), _server_cpu_secs(postmaster)
            seconds, peak_mb = home.time("snapshot", "--archive", archive)
            time.sleep(0.5)  # The server's sessions end a moment after the command.
            after, server_cpu = (
                resource.getrusage(resource.RUSAGE_CHILDREN),
                _server_cpu_secs(postmaster) - server_before,
            )
            own_cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
            # A balance in contract storage is in `contract_data_latest` too, so it is not counted again.
            entries = sum(scalar(connection, f"select count(*) from {table}") for table in _ENTRY_TABLES)
            entries += scalar(
                connection,
                """select (select count(*) from balances)
                          - count(value) from contract_data_latest where label = 'balance'""",
            )
            size = scalar(connection, "select pg_size_pretty(pg_database_size(current_database()))")
    show("entries", f"{entries:,}")
    show("from start to exit", f"{seconds:,.1f} s, {entries / seconds:,.0f} entries/s")
    show("CPU time of lumen-etl, and of PostgreSQL", f"{own_cpu:,.1f} s, {server_cpu:,.1f} s")
    show("peak memory of lumen-etl", f"{peak_mb:,} MB")
    show("database", size)


if __name__ == "__main__":
    main()
