"""The follower on a replayed lake: from the RPC having a ledger to the API serving its rows, and catching up.

python -m benchmarks.follow LAKE
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import httpx

from benchmarks.common import Home, new_home, show
from lumen_etl.chain.networks import Network
from lumen_etl.chain.ranges import Span
from lumen_etl.sources.lake import Lake
from lumen_etl.testing import DevRpc, LakeReplay

BEHIND = 1000


def wait_for(api: httpx.Client, network: Network, ledger: int, pause: float = 0.01) -> None:
    """Every mainnet ledger has fee events, which the XLM contract emits."""
    path = f"/contracts/{network.asset_contract('native')}/events?limit=1&from_ledger={ledger}"
    deadline = time.monotonic() + 300
    while not api.get(path).json()["data"]:
        assert time.monotonic() < deadline, f"ledger {ledger} was never served"
        time.sleep(pause)


def at_the_tip(
    name: str, replay: LakeReplay, rpc: DevRpc, api: httpx.Client, interval: float, more: Callable[[int], bool]
) -> None:
    rng, delays, polls, started = random.Random(0), [], rpc.calls["getHealth"], time.perf_counter()
    due = started
    while more(len(delays)):
        due += interval * rng.uniform(0.9, 1.1)
        time.sleep(max(due - time.perf_counter(), 0))
        closed = time.perf_counter()
        wait_for(api, replay.network, replay.close())
        delays.append((time.perf_counter() - closed) * 1000)
    rate = (rpc.calls["getHealth"] - polls) / (time.perf_counter() - started)
    worst = sorted(delays)[int(len(delays) * 0.99)]
    show(name, f"median {statistics.median(delays):.0f} ms, p99 {worst:.0f} ms of {len(delays)}; {rate:.1f} polls/s")


def uncut_rpc(replay: LakeReplay) -> DevRpc:
    """Cutting pages and reordering changes would spend the cores that the follower is measured on."""
    rpc = DevRpc(replay, node_seed=None)
    rpc.max_response_bytes = None
    return rpc


def live(home: Home, lake: Path, span: Span, options: argparse.Namespace) -> None:
    """The backfill's history ends where the follower began, in the same segment."""
    start = span.last - 400
    replay = LakeReplay(lake, closed=start - span.first + 1)
    with (
        uncut_rpc(replay) as rpc,
        home.running("follow", "--rpc", rpc.url, rpc_method=options.method),
        home.api(network=replay.network.passphrase) as api,
    ):
        wait_for(api, replay.network, start)
        at_the_tip("at the tip", replay, rpc, api, options.interval, lambda done: done < options.ledgers)
        with home.running("backfill", "--lake", lake, "--from", start - BEHIND, "--to", start - 1) as backfill:
            started = time.perf_counter()
            at_the_tip(
                "beside a backfill",
                replay,
                rpc,
                api,
                options.interval,
                lambda done: backfill.poll() is None and replay.latest < span.last,
            )
            show("that backfill", f"{BEHIND:,} ledgers in {time.perf_counter() - started:.0f} s")


def catching_up(home: Home, lake: Path, span: Span, options: argparse.Namespace) -> None:
    replay = LakeReplay(lake, closed=1)
    with (
        uncut_rpc(replay) as rpc,
        home.running("follow", "--rpc", rpc.url, rpc_method=options.method),
        home.api(network=replay.network.passphrase) as api,
    ):
        wait_for(api, replay.network, span.first)
        replay.latest, started = span.first + BEHIND, time.perf_counter()
        wait_for(api, replay.network, replay.latest, pause=0.1)
        show(f"catching up {BEHIND:,} ledgers", f"{time.perf_counter() - started:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lake", type=Path)
    parser.add_argument("--ledgers", type=int, default=60)
    parser.add_argument("--interval", type=float, default=2)
    parser.add_argument("--method", default="ledgers")
    options = parser.parse_args()
    lake, span = options.lake.resolve(), Lake(str(options.lake)).extent()
    assert span
    for measure in (live, catching_up):
        with new_home() as home:
            measure(home, lake, span, options)
    with new_home() as home:
        seconds, _ = home.time("backfill", "--lake", lake, "--from", span.first, "--to", span.first + BEHIND - 1)
        show("the backfill command for as many, from the lake", f"{seconds:.1f} s")


if __name__ == "__main__":
    main()
