"""Each route's latency with 1,500 thinly filled partitions, beside that with 15, on default lock limits.

python -m benchmarks.partitions
"""

import statistics
import time
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.common import new_database, new_home, show
from lumen_etl.pipeline.catalog import load_catalog
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plan import Job
from lumen_etl.ranges import Span
from lumen_etl.settings import Settings
from lumen_etl.sources.choice import Sources
from lumen_etl.store.cluster import Cluster
from lumen_etl.store.database import open_database
from lumen_etl.store.gaps import record_wanted
from lumen_etl.store.scope import Scope
from lumen_etl.testing import Chain, account, contract, transfer, write_lake
from lumen_etl.testing.economy import USDC, XLM, simulated_transactions

FIRST, SIZE, REQUESTS = 50_000_000, 10_000, 300
RARE_TOKEN, RARE_USER = contract("rare"), account("rare")


def fill(url: str, lake: Path, partitions: int) -> None:
    """Five ledgers in each partition. Only the oldest has the rare token and the rare user."""
    spans = []
    for number in range(partitions):
        chain = Chain(FIRST + number * SIZE, genesis_time=1_500_000_000)
        rare = [] if number else [transfer(token, RARE_USER, account("b"), 1) for token in (RARE_TOKEN, USDC)]
        for step in range(5):
            chain.close(*rare, *simulated_transactions(5 * (partitions - number) + step))
        write_lake(chain, lake)
        spans.append(Span(chain.first, chain.latest))
    settings = Settings(_env_file=None, database_url=url, lake_url=str(lake))
    sources = Sources(settings)
    with (
        open_database(settings, sources.network) as db,
        closing(Pipeline(settings, db, load_catalog(), sources)) as pipeline,
    ):
        for span in spans:
            record_wanted(pipeline.connection, Scope(span), with_state=True)
            pipeline.run(Job(Scope(span), frozenset({"events", "transfers"})))


def routes(oldest: dict[str, str]) -> dict[str, str]:
    events, transfers = f"/contracts/{USDC}/events", f"/contracts/{USDC}/transfers"
    return {
        **{path: path for path in ("/health", "/livez", "/readyz", "/metrics", "/contracts", "/transfers")},
        "events": f"/contracts/{XLM}/events",
        "events of a contract seen only in the oldest": f"/contracts/{RARE_TOKEN}/events",
        "events by name": f"/contracts/{XLM}/events?event_name=fee",
        "events by an absent name": f"{events}?event_name=absent",
        "events by a rare address": f"{events}?topic1={RARE_USER}",
        "events by ledger": f"{events}?from_ledger={FIRST}&to_ledger={FIRST + SIZE}",
        "events by time": f"{events}?until={oldest['ledger_closed_at']}",
        "successful events": f"/contracts/{XLM}/events?successful_only=true",
        "transfers": transfers,
        "transfers from a rare address": f"{transfers}?from={RARE_USER}",
        "transfers to an absent address": f"{transfers}?to={account('absent')}",
        "an event": f"/events/{oldest['event_id']}",
        "a transaction": f"/transactions/{oldest['tx_hash']}/events",
        "an absent transaction": f"/transactions/{'7' * 64}/events",
    }


def main() -> None:
    with new_home() as home, ExitStack() as stack:
        cluster = Cluster(home.folder, max_locks_per_transaction=64)
        stack.enter_context(cluster.running())
        clients = []
        for count in (15, 1500):
            url, started = new_database(cluster, f"with_{count}"), time.perf_counter()
            fill(url, home.folder / str(count), count)
            show(f"filling {count} partitions", f"{(time.perf_counter() - started) / count * 1000:.0f} ms each")
            show("status", f"{home.time('status', database_url=url)[0]:.2f} s")
            clients.append(stack.enter_context(home.api(database_url=url, readyz_max_age_secs=86_400)))
        for name, path in routes(clients[0].get(f"/contracts/{RARE_TOKEN}/events").json()["data"][-1]).items():
            timings: list[list[float]] = [[], []]
            for _ in range(REQUESTS):
                for client, taken in zip(clients, timings, strict=True):
                    taken.append(client.get(path).raise_for_status().elapsed.total_seconds() * 1000)
            few, many = map(statistics.median, timings)
            show(name, f"{few:.2f} ms, {many:.2f} ms: {many / few:.2f} times")


if __name__ == "__main__":
    main()
