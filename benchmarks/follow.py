"""Times the follower on a replayed lake, with every table, on a PostgreSQL server with stock settings.

python -m benchmarks.follow LAKE [--with-backfill]

A ledger's *delay* runs from the poll that finds it until it is served. It is *served* once every table holds it, no
latest table or rollup has anything queued, and the API has then answered with one of its events.
"""

import argparse
import random
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from benchmarks.common import Home, show, stock_home
from benchmarks.replay import Parts, PreparedRpc, Replay, joined
from lumen_etl.sources.lake import Lake
from lumen_etl.store.coverage.progress import CHANGES_CHANNEL
from lumen_etl.store.postgres.database import Connection, scalar

_WARM_UP = 3  # A follower's first ledgers also load its kernels and prepare its statements.
_BEHIND = 1000
_HOLDS_EVERYTHING = """
select not exists (select from lumen.unmerged where %(ledger)s between first_ledger and last_ledger)
       and nullif(count(distinct table_name), 0) = (select count(*) from lumen.tables
                                                    where declaration->>'latest_of' is null)
from lumen.coverage where ledgers @> %(ledger)s::int4"""


@dataclass
class Following:
    """A running follower, with the network that it follows and the API that serves its rows."""

    replay: Replay
    rpc: PreparedRpc
    listener: Connection
    api: httpx.Client
    api_seconds: list[float] = field(default_factory=list)
    """How long the API took to answer for each ledger, which is part of its delay."""

    def wait_until_served(self, ledger: int) -> float:
        """Returns the time at which the ledger was served. It sleeps between commits, to leave the cores alone."""
        deadline = time.monotonic() + 300
        while not scalar(self.listener, _HOLDS_EVERYTHING, {"ledger": ledger}):
            assert time.monotonic() < deadline, f"ledger {ledger} was never stored"
            list(self.listener.notifies(timeout=1, stop_after=1))
        # Every mainnet ledger has fee events, which the XLM contract emits.
        path = f"/contracts/{self.replay.network.asset_contract('native')}/events"
        stored_at = time.perf_counter()
        page = self.api.get(path, params={"limit": 1, "from_ledger": ledger, "to_ledger": ledger}).json()
        assert page["data"], f"ledger {ledger} was stored and not served"
        self.api_seconds.append((served_at := time.perf_counter()) - stored_at)
        return served_at

    def delays(self, interval: float, more: Callable[[int], bool]) -> list[float]:
        """Closes a ledger about every `interval` seconds, once the last is served, and returns their delays."""
        rng, delays, due = random.Random(0), list[float](), time.perf_counter()
        while more(len(delays)):
            due += interval * rng.uniform(0.9, 1.1)
            time.sleep(max(due - time.perf_counter(), 0))
            self.replay.latest += 1
            delays.append(self.wait_until_served(self.replay.latest) - self.rpc.found_at[self.replay.latest])
        return delays

    def keep_up(self, count: int) -> None:
        """Closes a ledger every second, whether or not the last is served, and shows how far the follower lags."""
        first, started = self.replay.latest + 1, time.perf_counter()

        def close_ledgers() -> None:
            for number in range(count):
                time.sleep(max(started + number - time.perf_counter(), 0))
                self.replay.latest += 1

        threading.Thread(target=close_ledgers, daemon=True).start()
        served = [self.wait_until_served(first + number) for number in range(count)]
        lags = [at - started - number for number, at in enumerate(served)]
        show("  from the poll", summary([at - self.rpc.found_at[first + n] for n, at in enumerate(served)]))
        # The lag of a follower that keeps up does not grow.
        show("  from the close, first half", summary(lags[: count // 2]))
        show("  from the close, second half", summary(lags[count // 2 :]))


def summary(seconds: list[float]) -> str:
    return f"median {statistics.median(seconds) * 1000:,.0f} ms, worst {max(seconds) * 1000:,.0f} ms of {len(seconds)}"


@contextmanager
def following(home: Home, replay: Replay) -> Iterator[Following]:
    with (
        PreparedRpc(replay) as rpc,
        home.connection() as listener,
        home.running("follow", "--rpc", rpc.url, rpc_method="ledgers"),
        home.api(network=replay.network.passphrase) as api,
    ):
        listener.execute(f"listen {CHANGES_CHANNEL}")
        run = Following(replay, rpc, listener, api)
        run.wait_until_served(replay.latest)
        run.delays(0, lambda done: done < _WARM_UP)
        yield run


def large_ledgers(lake: Lake, after: int, count: int, transactions: int) -> list[bytes]:
    """Returns ledgers that follow the ledger `after`. Each joins the lake's next ones, until it has `transactions`."""
    metas, sequence = [lake.meta(after)], after
    for _ in range(count):
        parts: list[Parts] = []
        while sum(part.transaction_count for part in parts) < transactions:
            parts.append(Parts.of(lake.meta(sequence := sequence + 1)))
        metas.append(joined(parts, metas[-1]))
    return metas[1:]


def at_the_tip(lake: Lake, first: int, options: argparse.Namespace) -> None:
    """Follows ledgers of the lake's own size and then large ones, in a partition that a backfill has begun."""
    start = first + options.history
    last_usual = start + _WARM_UP + options.ledgers
    large = large_ledgers(lake, last_usual, options.large_ledgers, options.transactions)
    replay = Replay(lake.network, start, [*map(lake.meta, range(start, last_usual + 1)), *large], start)
    with stock_home() as home:
        home.time("backfill", "--lake", options.lake, "--from", first, "--to", start - 1)
        with following(home, replay) as run:
            show("from the poll", summary(run.delays(options.interval, lambda done: done < options.ledgers)))
            show("  of which the API's answer", summary(run.api_seconds[-options.ledgers :]))
            if large:
                counts, size = [Parts.of(meta).transaction_count for meta in large], sum(map(len, large)) / len(large)
                show(
                    "large ledgers, one a second",
                    f"{min(counts):,} to {max(counts):,} transactions, {size / 1e6:.0f} MB",
                )
                run.keep_up(len(large))


def beside_a_backfill(lake: Lake, first: int, options: argparse.Namespace) -> None:
    """The backfill's history ends where the follower began, in the same partition."""
    start = first + _BEHIND
    replay = Replay(lake.network, start, list(map(lake.meta, range(start, start + 200))), start)
    arguments = "backfill", "--lake", options.lake, "--from", first, "--to", start - 1
    with stock_home() as home, following(home, replay) as run, home.running(*arguments) as backfill:
        started = time.perf_counter()
        delays = run.delays(options.interval, lambda done: backfill.poll() is None and done < 190)
        show("beside a backfill", summary(delays))
        assert backfill.wait() == 0
        show("that backfill", f"{_BEHIND:,} ledgers in {time.perf_counter() - started:.0f} s")


def catching_up(lake: Lake, first: int) -> None:
    last = first + _WARM_UP + _BEHIND
    replay = Replay(lake.network, first, list(map(lake.meta, range(first, last + 1))), first)
    with stock_home() as home, following(home, replay) as run:
        replay.latest = last
        show(f"catching up {_BEHIND:,} ledgers", f"{run.wait_until_served(last) - run.rpc.found_at[last]:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lake", type=lambda path: Path(path).resolve())
    parser.add_argument("--history", type=int, default=500, help="the ledgers that are backfilled first")
    parser.add_argument("--ledgers", type=int, default=28)
    parser.add_argument("--interval", type=float, default=1)
    parser.add_argument("--large-ledgers", type=int, default=24)
    parser.add_argument("--transactions", type=int, default=6000, help="the least number in a large ledger")
    parser.add_argument("--with-backfill", action="store_true", help="also follow beside a backfill, and catch up")
    options = parser.parse_args()
    lake = Lake(str(options.lake))
    span = lake.extent()
    assert span
    at_the_tip(lake, span.first, options)
    if options.with_backfill:
        beside_a_backfill(lake, span.first, options)
        catching_up(lake, span.first)


if __name__ == "__main__":
    main()
