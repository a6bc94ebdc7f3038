"""The part of `benchmarks.features` that needs a running service: the follower, the dispatcher, a worker or MCP."""

import itertools
import json
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks.busy_chain import BOT, FACTORY, FIRST, LAST, POOL, RARE_USER, ROUTER, TOKEN, USDC
from benchmarks.common import Home, Timings, scratch_home
from benchmarks.push import Peers
from benchmarks.replay import PreparedRpc, Replay
from lumen_etl.client import Client
from lumen_etl.sources.lake import Lake
from lumen_etl.store.access import api_keys
from lumen_etl.store.postgres.database import scalar

_LEDGERS_AT_THE_TIP = 7
_CALLS = 7
_PATIENCE_SECS = 300


def _wait_until(is_done: Callable[[], object]) -> float:
    """Returns the time at which the condition came true."""
    deadline = time.perf_counter() + _PATIENCE_SECS
    while not is_done():
        assert time.perf_counter() < deadline, "the service never finished"
        time.sleep(0.005)
    return time.perf_counter()


@contextmanager
def _dev_network(home: Home, latest: int) -> Iterator[tuple[Replay, PreparedRpc]]:
    lake = Lake(str(home.folder / "lake"))
    replay = Replay(lake.network, FIRST, list(map(lake.meta, range(FIRST, LAST + 1))), latest)
    with PreparedRpc(replay) as rpc:
        yield replay, rpc


def time_following(home: Home) -> Timings:
    """Each choice catches up with the chain, which includes the command's start-up, and then takes single ledgers."""
    for choice in ((), ("--factory", FACTORY), ("--wasm", "any"), ("--table", "swaps")):
        name = " ".join(("follow", *choice[:1]))
        with scratch_home(home) as scratch, _dev_network(home, LAST - _LEDGERS_AT_THE_TIP) as (replay, rpc):
            started, options = time.perf_counter(), {"rpc_method": "ledgers", "start_ledger": FIRST, "is_quiet": True}
            with scratch.running("follow", "--rpc", rpc.url, *choice, **options, poll_interval_secs=0.2):
                _wait_until(lambda: rpc.found_at)
                yield f"{name}, catching up", _stored_at(scratch, replay.latest) - started
                delays = []
                while replay.latest < LAST:
                    replay.latest += 1
                    delays.append(_stored_at(scratch, replay.latest) - rpc.found_at[replay.latest])
                yield f"{name}, a ledger at the tip", statistics.median(delays)


def _stored_at(home: Home, ledger: int) -> float:
    with home.connection() as connection:
        return _wait_until(lambda: scalar(connection, "select follower_next > %s from lumen.progress", [ledger]))


def time_pushing(home: Home) -> Timings:
    """Waits for every row of a subscription or a stream, so these times do grow with the rows."""
    peers, router_calls = Peers(), f"calls where contract_id = '{ROUTER}'"
    subscriptions: dict[str, tuple[dict[str, Any], str]] = {
        "webhook of calls": ({"table": "calls", "contract_id": ROUTER}, router_calls),
        "webhook of trades": ({"table": "trades"}, "trades"),
        "webhook of expiry": (
            {"kind": "expiry", "contract_id": TOKEN, "ledgers_ahead": 10**6, "since": None},
            f"lifetimes where contract_id = '{TOKEN}'",
        ),
    }
    with scratch_home(home) as scratch, _dev_network(home, LAST) as (_, rpc):
        scratch.time("backfill", "--lake", "lake", "--from", FIRST, "--to", LAST - 1, is_quiet=True)
        scratch.variables["WEBHOOK_ALLOW_PRIVATE_TARGETS"] = "loopback"
        with (
            scratch.running("follow", "--rpc", rpc.url, rpc_method="ledgers", start_ledger=LAST, is_quiet=True),
            scratch.running("dispatch", is_quiet=True),
            scratch.api(api_workers=1) as api,
            scratch.connection() as connection,
        ):
            _stored_at(scratch, LAST)
            key = api_keys.create(connection, "benchmark", rate_limit_per_min=0)[0]
            client = Client(str(api.base_url), key)
            for name, (terms, rows) in subscriptions.items():
                expected = len(peers.arrivals) + scalar(connection, f"select count(*) from {rows}")
                started = time.perf_counter()
                client.create_webhook(f"http://{peers.address}/", **{"kind": "table", "since": str(FIRST)} | terms)
                yield name, _wait_until(lambda count=expected: len(peers.arrivals) >= count) - started

            count, started = scalar(connection, "select count(*) from calls"), time.perf_counter()
            with api.stream("GET", "/v1/tables/calls/stream?from_start=true", headers={"x-api-key": key}) as stream:
                events = (line for line in stream.raise_for_status().iter_lines() if line == "event: row")
                assert len(list(itertools.islice(events, count))) == count
                yield "stream of calls", time.perf_counter() - started


def time_worker(home: Home) -> Timings:
    """The worker's own start-up is left out, by a first run of one ledger."""
    with scratch_home(home) as scratch, scratch.running("worker", "--lake", "lake", is_quiet=True):
        backfill = "backfill", "--lake", "lake", "--from", FIRST, "--to"
        scratch.time(*backfill, FIRST, worker_runs=1, is_quiet=True)
        yield "backfill", scratch.time(*backfill, LAST, worker_runs=1, is_quiet=True)[0]
    with scratch_home(home) as scratch, scratch.running("worker", "--lake", "lake", is_quiet=True):
        yield "backfill --factory", scratch.time(*backfill, LAST, "--factory", FACTORY, worker_runs=1, is_quiet=True)[0]


def time_mcp(home: Home) -> Timings:
    with home.connection() as connection:
        huge = scalar(connection, "select tx_hash from transactions where source_account = %s", [RARE_USER])
    tools: dict[str, dict[str, object]] = {
        "get_transaction": {"tx_hash": huge},
        "query_calls": {"contract_id": ROUTER, "successful": False},
        "get_account_activity": {"address": BOT},
        "get_contract_lifetimes": {"contract_id": TOKEN},
        "get_token": {"contract_id": USDC, "quote": TOKEN},
        "get_token_stats": {"contract_id": USDC},
        "get_call_stats": {"contract_id": ROUTER},
        "get_candles": {"contract_id": TOKEN, "quote": USDC},
        "get_pool_reserves": {"contract_id": POOL},
        "list_busiest": {"kind": "pools"},
        "query_table": {"table": "candles"},
        "list_contracts": {},
    }
    with home.start("mcp", pipe=subprocess.PIPE) as server:

        def request(method: str, **params: object) -> float:
            assert server.stdin
            assert server.stdout
            started = time.perf_counter()
            message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            server.stdin.write(json.dumps(message).encode() + b"\n")
            server.stdin.flush()
            reply = json.loads(server.stdout.readline())
            assert not reply["result"].get("isError"), reply
            return time.perf_counter() - started

        request("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo={"name": "", "version": ""})
        for name, arguments in tools.items():
            yield name, statistics.median(request("tools/call", name=name, arguments=arguments) for _ in range(_CALLS))
