"""Times the API beside a bare Flask route. Needs `wrk`.

python -m benchmarks.api (HOME | --lake LAKE) [--only-pages]
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

from benchmarks.common import show
from benchmarks.loaded import add_source, loaded_home
from lumen_etl.chain.positions import format_id
from lumen_etl.cli.ports import unused_address
from lumen_etl.cli.services import answers
from lumen_etl.runtime.concurrency import CORES
from lumen_etl.store.access import api_keys
from lumen_etl.store.postgres.database import Connection, connect, scalar

_ABSENT = "GAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAWHF"
_CONNECTIONS, _SECONDS, _ROUNDS = 8, 3, 5


def load(folder: Path, url: object, paths: list[str], key: str, seconds: int = _SECONDS) -> tuple[float, float]:
    """Requests a second, and the 99th percentile in ms."""
    script = folder / "paths.lua"
    script.write_text(
        f"local paths, n = {{{json.dumps(paths)[1:-1]}}}, 0\n"
        "request = function() n = n % #paths + 1; return wrk.format(nil, paths[n]) end\n"
        'done = function(_, latency) io.write("p99 ", latency:percentile(99), "\\n") end\n'
    )
    options = ["-t1", f"-c{_CONNECTIONS}", f"-d{seconds}", "-H", f"x-api-key: {key}", "-s", str(script)]
    output = subprocess.check_output(["wrk", *options, str(url)], text=True)
    assert "Non-2xx" not in output, output
    return float(re.findall(r"Requests/sec: +(\S+)", output)[0]), float(re.findall(r"p99 (\S+)", output)[0]) / 1000


@contextmanager
def bare_route(database_url: str) -> Iterator[str]:
    host, port = unused_address().split(":")
    options = [
        "--interface",
        "wsgi",
        "--host",
        host,
        "--port",
        port,
        "--workers",
        str(CORES),
        "--blocking-threads",
        "4",
    ]
    command = [sys.executable, "-m", "granian", *options, "--no-log", "benchmarks.bare:app"]
    with subprocess.Popen(command, env=os.environ | {"DATABASE_URL": database_url}) as server:
        while not answers(f"http://{host}:{port}/"):
            time.sleep(0.1)
        yield f"http://{host}:{port}"
        server.terminate()


def busy_paths(connection: Connection) -> list[str]:
    busiest = connection.execute("select contract_id from lumen.contracts order by event_count desc limit 200")
    return [f"/contracts/{contract}/events" for (contract,) in busiest]


def lookups(connection: Connection) -> dict[str, tuple[str, dict[str, object]]]:
    ((contract, count),) = connection.execute(
        "select contract_id, event_count from lumen.contracts order by 2 desc limit 1"
    )
    depth = min(1_000_000, count * 9 // 10)
    own = "from lumen_rows.{} where contract_id = %s order by ledger desc, position desc offset %s limit 1"
    deep = connection.execute(
        f"select ledger, position, ledger_closed_at {own.format('events')}", [contract, depth]
    ).fetchall()[0]
    counted = """select from_addr from transfers where contract_id = %s and from_addr is not null
                 group by 1 order by count(*) {}, min(ledger) limit 1"""
    rare, common = (scalar(connection, counted.format(order), [contract]) for order in ("asc", "desc"))
    events, transfers = f"/contracts/{contract}/events", f"/contracts/{contract}/transfers"
    found: dict[str, tuple[str, dict[str, object]]] = {
        "the first page": (events, {}),
        f"the page at row {depth:,}": (events, {"after": f"{deep[0]}:{format_id(*deep[:2])}"}),
        "a common name": (events, {"event_name": "transfer"}),
        "an absent name": (events, {"event_name": "absent"}),
        "by ledger": (events, {"to_ledger": deep[0]}),
        "by time": (events, {"until": deep[2].isoformat()}),
    }
    for kind, address in {"common": common, "rare": rare, "absent": _ABSENT}.items():
        found[f"from, {kind}"] = transfers, {"from": address}
        found[f"to, {kind}"] = transfers, {"to": address}
        found[f"topic1, {kind}"] = events, {"topic1": address}
        found[f"param from, {kind}"] = events, {"param": json.dumps({"from": address})}
        found[f"param to, {kind}"] = events, {"param": json.dumps({"to": address})}
        found[f"an account's transfers, {kind}"] = f"/accounts/{address}/transfers", {}
    found["scan: param amount"] = events, {"param": '{"amount": "123456789"}'}
    found["scan: a topic that is an array"] = events, {"topic1": "[1]"}
    found["stats by hour"] = f"/contracts/{contract}/stats", {"resolution": "1h"}
    found["the explorer's contract page"] = f"/explorer/contracts/{contract}", {}
    return found


def timed(api: httpx.Client, path: str, params: dict[str, object]) -> str:
    replies = [api.get(path, params=params, timeout=60).raise_for_status() for _ in range(7)]
    times = [reply.elapsed.total_seconds() * 1000 for reply in replies]
    return f"median {statistics.median(times):.1f} ms, worst {max(times):.0f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_source(parser)
    parser.add_argument("--only-pages", action="store_true", help="leave out the single requests")
    options = parser.parse_args()
    with loaded_home(options) as (home, database_url):
        with connect(database_url) as connection:
            key = api_keys.create(connection, "benchmark", rate_limit_per_min=1_000_000)[0]
            paths, asked = busy_paths(connection), {} if options.only_pages else lookups(connection)
        with home.api(require_api_key=True) as api, bare_route(database_url) as bare:
            api.headers["x-api-key"] = key
            # The first round warms both servers up.
            rounds = [[load(home.folder, url, paths, key) for url in (bare, api.base_url)] for _ in range(_ROUNDS + 1)]
            (bare_rate, _), (rate, p99) = (
                map(statistics.median, zip(*runs, strict=True)) for runs in zip(*rounds[1:], strict=True)
            )
            show("the bare route", f"{bare_rate:,.0f} requests/s")
            show("the API", f"{rate:,.0f} requests/s, {rate / bare_rate:.2f} of that; p99 {p99:.1f} ms")
            show("that ratio in each round", ", ".join(f"{own[0] / other[0]:.2f}" for other, own in rounds[1:]))
            for name, request in asked.items():
                show(name, timed(api, *request))


if __name__ == "__main__":
    main()
