"""The follower's delay while a latest table gains a column and an index, beside pg_dump and a user's view and grant.

python -m benchmarks.schema_change
"""

import argparse
import os
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import httpx
from psycopg.conninfo import make_conninfo

from benchmarks.common import Home, new_home, show
from lumen_etl.store.postgres.cluster import install_postgres
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.testing import Chain, DevRpc, account, contract, transfer, write_lake

KEYS_PER_LEDGER = 1000
# Each event stands for a thousand holders, because a million real events would take minutes to compose.
PLUGIN = """
import polars as pl

from lumen_etl.plugin import Amount, Integer, Text, hookimpl, latest, table

@table(version={version}, events="transfer", key="n", columns=[Integer("n"), Text("holder"), Amount("amount"), {added}])
def holdings(events):
    rows = events.join(pl.DataFrame({{"n": range({keys})}}), how="cross")
    number = pl.struct("ledger", "n").hash()
    return rows.with_columns(holder=number.cast(pl.String).str.pad_end(56, "G"), amount=number, note=pl.lit("new"))

@hookimpl
def register_tables():
    return [holdings, latest("holders", of=holdings, key=["contract_id", "holder"], indexes={indexes})]
"""
HAS_INDEX = """select exists (select from pg_index where indrelid = 'lumen_rows.holders'::regclass and indisvalid
                              and pg_get_indexdef(indexrelid) like '%(amount)')"""


def install(home: Home, *, is_changed: bool) -> None:
    added, indexes = ('Text("note")', ["amount"]) if is_changed else ("", [])
    code = PLUGIN.format(version=1 + is_changed, added=added, indexes=indexes, keys=KEYS_PER_LEDGER)
    (home.folder / "plugins" / "holdings.py").write_text(code)


def close_ledger(chain: Chain) -> None:
    chain.close(transfer(contract("token"), account("a"), account("b"), 1))


def wait_for_follower(connection: Connection, chain: Chain) -> float:
    """Closes a ledger, and returns the seconds until the follower has stored it."""
    close_ledger(chain)
    closed = time.perf_counter()
    while (scalar(connection, "select follower_next from lumen.progress") or 0) <= chain.latest:
        assert time.perf_counter() - closed < 300, f"ledger {chain.latest} was never stored"
        time.sleep(0.01)
    return time.perf_counter() - closed


def measure(name: str, connection: Connection, chain: Chain, is_done: Callable[[], bool] = lambda: True) -> None:
    delays: list[float] = []
    while len(delays) < 15 or not is_done():
        delays.append(wait_for_follower(connection, chain) * 1000)
        time.sleep(0.3)
    show(name, f"median {statistics.median(delays):.0f} ms, worst {max(delays):.0f} ms of {len(delays)}")


@contextmanager
def dumping(connection: Connection) -> Iterator[None]:
    """pg_dump keeps its snapshot and its locks until the block ends, because nothing reads its output before then."""
    command = [str(install_postgres() / "pg_dump"), make_conninfo(connection.info.dsn)]
    environment = os.environ | {"PGPASSWORD": connection.info.password}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as dump:
        assert dump.stdout
        try:
            dump.stdout.read(1)
            yield
            assert dump.poll() is None
            while dump.stdout.read(1 << 20):
                pass
        except BaseException:
            dump.kill()
            raise
    assert dump.returncode == 0


@contextmanager
def requesting(api: httpx.Client) -> Iterator[Counter[int]]:
    """Counts the statuses of a steady stream of requests for the changing tables and for another."""
    statuses: Counter[int] = Counter()
    stop = threading.Event()

    def request() -> None:
        while not stop.wait(0.05):
            for table in ("holders", "holdings", "transfers"):
                try:
                    statuses[api.get(f"/tables/{table}?limit=10").status_code] += 1
                except httpx.HTTPError:
                    statuses[0] += 1

    thread = threading.Thread(target=request)
    thread.start()
    try:
        yield statuses
    finally:
        stop.set()
        thread.join()


def run(home: Home, connection: Connection, chain: Chain, rpc: DevRpc) -> None:
    with ExitStack() as follower:

        def restart(name: str) -> None:
            follower.close()
            follower.enter_context(home.running("follow", "--rpc", rpc.url, poll_interval_secs=0.05))
            show(name, f"{wait_for_follower(connection, chain):.1f} s to its first ledger")

        restart("the follower starts with no change to make")
        measure("delay before the change", connection, chain)
        with dumping(connection):
            install(home, is_changed=True)
            restart("it starts with the new plugin, beside pg_dump")
            measure("delay while the change waits for pg_dump", connection, chain)
        measure(
            "delay while the column and the index are added", connection, chain, lambda: scalar(connection, HAS_INDEX)
        )
        with home.running("rebuild", "holdings", is_quiet=True) as rebuild:
            measure("delay while every row is rebuilt", connection, chain, lambda: rebuild.poll() is not None)
        assert rebuild.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=1_000_000)
    chain = Chain()
    for _ in range(parser.parse_args().keys // KEYS_PER_LEDGER):
        close_ledger(chain)
    with new_home() as home, DevRpc(chain) as rpc:
        (folder := home.folder / "plugins").mkdir()
        home.variables |= {"PLUGINS_DIR": str(folder), "START_LEDGER": "2"}
        install(home, is_changed=False)
        lake = write_lake(chain, home.folder / "lake")
        seconds, _ = home.time("backfill", "--lake", lake, "--from", 2, "--to", chain.latest, is_quiet=True)
        with home.connection() as connection, home.api() as api:
            show("keys loaded", f"{scalar(connection, 'select count(*) from holders'):,} in {seconds:.0f} s")
            connection.execute("create view mine as select holder from holders; grant select on holders to pg_monitor")
            with requesting(api) as statuses:
                run(home, connection, chain, rpc)
            show("requests that failed", f"{statuses.total() - statuses[200]} of {statuses.total():,}")
            is_whole = """select (select count(*) from mine) = %s and bool_and(note is not null)
                                 and has_table_privilege('pg_monitor', 'holders', 'select') from holders"""
            if not scalar(connection, is_whole, [(chain.latest - 1) * KEYS_PER_LEDGER]):
                sys.exit("rows, the user's view or the grant were lost")


if __name__ == "__main__":
    main()
