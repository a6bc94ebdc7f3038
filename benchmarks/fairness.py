"""Times one caller's pages while another sends the most expensive requests known. It builds its own data.

python -m benchmarks.fairness      (Linux only, since it reads memory use from /proc)
"""

import itertools
import json
import os
import re
import socket
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

from stellar_sdk import scval

from benchmarks.common import Home, new_home, show
from benchmarks.inputs import Encoded
from lumen_etl.store.access import api_keys
from lumen_etl.testing import (
    Chain,
    Transaction,
    account,
    contract,
    event,
    instance,
    transaction,
    transfer,
    write,
    write_lake,
)

MAX_PAGE_MS, MAX_GROWTH_MB = 200, 200
TOKEN, BULKY, SENDER = contract("token"), contract("bulky"), account("sender")
_WORKERS, _BURST, _FLOOD, _FLOOD_SECS, _IDLE_SECS = 2, 8, 30, 8, 4
_LEDGERS = 200

Headers = dict[str, str]


class Request(NamedTuple):
    path: str
    body: str | None = None


def build_chain() -> Chain:
    """100,000 transfers of one token, and a contract whose entries and events are as large as mainnet allows."""
    chain, entry, data = Chain(), scval.to_bytes(bytes(range(250)) * 250), scval.to_bytes(bytes(range(250)) * 64)
    payments = transaction(*(transfer(TOKEN, SENDER, account(f"user {n}"), n + 1) for n in range(20)))
    templates = [payments.meta.to_xdr_bytes()] * 25 + [
        transaction(event(BULKY, ["blob"], data)).meta.to_xdr_bytes()
    ] * 6
    for number in range(_LEDGERS):
        chain.close(
            *(Transaction(Encoded(meta)) for meta in templates),
            instance(BULKY, b"\1" * 32, {"blob": entry, "number": number}),
            *(write(BULKY, ["Blob", number, part], entry) for part in range(3)),
        )
    return chain


def get(path: str, **parameters: object) -> Request:
    return Request(f"{path}?{urlencode(parameters, doseq=True)}")


def graphql(field: str, times: int, fragment: str = "") -> Request:
    fields = " ".join(f"f{number}: {field}" for number in range(times))
    return Request("/graphql", json.dumps({"query": f"{{ {fields} }} {fragment}"}))


def aliases(kind: str, field: str, times: int) -> str:
    return f"fragment F on {kind} {{ {' '.join(f'a{number}: {field}' for number in range(times))} }}"


def expensive_requests() -> dict[str, Request]:
    events, absent = f"/contracts/{TOKEN}/events", '{"amount": "x"}'
    strangers = [account(f"stranger {number}") for number in range(99)]
    state = f'contractState(contractId: "{BULKY}") {{ ...F }}'
    return {
        "a scan that cannot stop": get(events, param=absent, offset=1),
        "a scan, oldest first": get(events, param=absent, offset=1, order="asc"),
        "any of 100 values, and a range": get("/transfers", **{"from": [*strangers, SENDER]}, min_amount=10**9),
        "the deepest offset": get(events, offset=10_000, limit=1000),
        "stats by ledger and name": get(f"/contracts/{TOKEN}/stats", bucket="ledger", group_by="event_name"),
        "1,000 large events": get(f"/contracts/{BULKY}/events", limit=1000),
        "1,000 large entries": get(f"/contracts/{BULKY}/data", limit=1000),
        "63 large changes": get(f"/contracts/{BULKY}/contract_data", limit=63),
        "large changes, oldest first": get(f"/contracts/{BULKY}/contract_data", limit=1000, order="asc"),
        "60 versions of a large instance": get(f"/contracts/{BULKY}/state", limit=60),
        "the explorer on large entries": get(f"/explorer/contracts/{BULKY}/state"),
        "GraphQL: 39,900 aliases of large storage": graphql(state, 100, aliases("StateVersion", "storage", 399)),
        "GraphQL: 37,000 small fields": graphql(
            "transfers(first: 200) { edges { node { ...F } } }", 5, aliases("Transfer", "amount", 37)
        ),
        "GraphQL: 4,000 fields to validate": Request("/graphql", json.dumps({"query": f"{{{' __typename' * 4000}}}"})),
    }


def send(port: int, request: Request, headers: Headers) -> int:
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        method = "POST" if request.body else "GET"
        connection.request(method, request.path, request.body, headers | {"content-type": "application/json"})
        reply = connection.getresponse()
        while reply.read(1 << 20):
            pass
        return reply.status


def flood(port: int, requests: list[Request], headers: Headers, threads: int, seconds: float) -> Counter[int]:
    """Each thread sends one request, and then more until the time is up."""
    deadline, upcoming = time.monotonic() + seconds, itertools.cycle(requests)

    def run(_: int) -> Counter[int]:
        statuses = Counter([send(port, next(upcoming), headers)])
        while time.monotonic() < deadline:
            statuses[send(port, next(upcoming), headers)] += 1
        return statuses

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(run, range(threads)), Counter())


def leave_unread(port: int, paths: list[str], headers: Headers) -> Counter[int]:
    with ExitStack() as stack:
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        for path in paths:
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n{lines}\r\n".encode())
        time.sleep(_IDLE_SECS)
    return Counter()


def attacks(port: int, key: str) -> Iterator[tuple[str, Callable[..., Counter[int]], tuple[object, ...]]]:
    """Each comes from a new address, whose share is still whole."""
    addresses = ({"x-forwarded-for": f"192.0.2.{number}"} for number in itertools.count(2))
    requests, keyed = expensive_requests(), {"x-api-key": key}
    for name, request in requests.items():
        yield name, flood, (port, [request], next(addresses), _BURST, 0)
    feed = get("/v1/rows", table="events,contract_data,contract_state", contract_id=BULKY)
    yield "with a key: the feed's largest page", flood, (port, [feed], keyed, _BURST, 0)
    mixed = port, list(requests.values()), next(addresses), _FLOOD, _FLOOD_SECS
    yield f"all of those, {_FLOOD} at a time", flood, mixed
    large = [requests["1,000 large events"].path, f"/contracts/{BULKY}/events/stream?cursor=1"]
    yield "100 replies and streams left unread", leave_unread, (port, large * 50, next(addresses))


def memory_mb(field: str) -> dict[int, int]:
    """Of each process that `serve` has started."""

    def children(parent: int) -> list[int]:
        return [
            int(pid) for path in Path(f"/proc/{parent}/task").glob("*/children") for pid in path.read_text().split()
        ]

    servers = [pid for pid in children(os.getpid()) if b"\0serve\0" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    statuses = {pid: Path(f"/proc/{pid}/status").read_text() for server in servers for pid in children(server)}
    return {pid: int(re.findall(rf"{field}:\s+(\d+)", status)[0]) // 1024 for pid, status in statuses.items()}


def measure(home: Home, key: str) -> bool:
    """Returns whether every target was met."""
    page, caller = Request(f"/contracts/{TOKEN}/events"), {"x-forwarded-for": "192.0.2.1"}
    # With no rate limit, only the shares protect the other caller.
    settings = {"api_workers": _WORKERS, "rate_limit_trust_xff": True, "anon_rate_limit_per_min": 0}
    with (
        home.api(**settings, readyz_max_age_secs=3600) as api,
        ProcessPoolExecutor(1, get_context("spawn")) as attacker,
    ):
        port = api.base_url.port
        assert port
        attacker.submit(flood, port, [page], caller, _BURST, 1).result()
        before, is_met = memory_mb("VmRSS"), True
        for name, attack, arguments in attacks(port, key):
            running, times, statuses = attacker.submit(attack, *arguments), list[float](), set[int]()
            while not times or not running.done():
                started = time.perf_counter()
                statuses.add(send(port, page, caller))
                times.append((time.perf_counter() - started) * 1000)
                statuses.add(send(port, Request("/readyz"), {}))
                time.sleep(0.02)
            peaks = memory_mb("VmHWM")
            growth = max(peaks[pid] - size for pid, size in before.items())
            is_met &= statuses == {200} and max(times) < MAX_PAGE_MS and growth <= MAX_GROWTH_MB
            pages = f"pages: median {statistics.median(times):.0f} ms, worst {max(times):.0f} ms"
            failed = f"; PAGES OR /readyz GOT {sorted(statuses - {200})}" if statuses != {200} else ""
            show(name, f"{pages}; peak so far +{growth} MB; its statuses {dict(running.result())}{failed}")
    return is_met


def main() -> None:
    with new_home() as home:
        chain = build_chain()
        lake = write_lake(chain, home.folder / "lake", node_seed=None)
        # This command keeps the private server running, so that it is no child of `serve`.
        with home.running("sql", "--url", is_quiet=True):
            home.time("backfill", "--lake", lake, "--from", chain.first, "--to", chain.latest)
            with home.connection() as connection:
                key = api_keys.create(connection, "benchmark", rate_limit_per_min=0)[0]
            is_met = measure(home, key)
    show(f"pages under {MAX_PAGE_MS} ms, /readyz, at most +{MAX_GROWTH_MB} MB", "met" if is_met else "MISSED")
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
