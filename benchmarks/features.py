"""Times the features through each of their interfaces, on a small chain and on a busy one.

python -m benchmarks.features [--only INTERFACE] [--keep FOLDER]

The busy chain has 100 times the small one's rows. So look into a page whose time grows with it, and into a command
whose time grows by more. `--keep` keeps the chains and their databases, which take minutes to make, for another run.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import httpx

import lumen_etl
from benchmarks.busy_chain import BOT, FACTORY, FIRST, LAST, POOL, RARE_USER, ROUTER, TOKEN, USDC, write_busy_chain
from benchmarks.common import Home, Timings, scratch_home, show
from benchmarks.service_features import time_following, time_mcp, time_pushing, time_worker
from benchmarks.web_folder import serving
from lumen_etl.client import Client
from lumen_etl.orchestration.names import DEFINITIONS_MODULE
from lumen_etl.orchestration.partitions import key_of
from lumen_etl.store.postgres.cluster import Cluster
from lumen_etl.testing import account

SCALES = {"small": 1, "busy": 100}
_RANGE = "--from", FIRST, "--to", LAST
_PARTITION = "--partition", key_of(FIRST, LAST + 1)
_REQUESTS = 7


def time_commands(home: Home) -> Timings:
    shutil.rmtree(home.folder / "extract", ignore_errors=True)
    shutil.rmtree(home.folder / "dumps", ignore_errors=True)
    from_lake = "backfill", "--lake", "lake", *_RANGE
    in_new_databases = {
        "backfill": from_lake,
        "backfill --factory": (*from_lake, "--factory", FACTORY),
        "backfill --wasm any": (*from_lake, "--wasm", "any"),
        "backfill --table swaps": (*from_lake, "--table", "swaps"),
        "extract --table swaps": ("extract", "--lake", "lake", *_RANGE, "--out", "extract", "--table", "swaps"),
        "backfill --extract": ("backfill", "--extract", "extract", *_RANGE),
        "backfill --extract --factory": ("backfill", "--extract", "extract", *_RANGE, "--factory", FACTORY),
        "snapshot": ("snapshot", "--archive", "archive"),
    }
    for name, arguments in in_new_databases.items():
        with scratch_home(home) as scratch:
            yield name, scratch.time(*arguments, is_quiet=True)[0]
            if name == "backfill --factory":
                yield "status of a factory", scratch.time("status", is_quiet=True)[0]
    in_the_filled_one = {
        "status": ("status",),
        "verify": ("verify", "--lake", "lake"),
        "rebuild swaps and their rollups": ("rebuild", "swaps", "--force"),
        "plugins preview": ("plugins", "preview", "swaps", *_RANGE),
        "snapshot over stored rows": ("snapshot", "--archive", "archive", "--force"),
        "dump": ("dump", "--out", "dumps"),
    }
    for name, arguments in in_the_filled_one.items():
        yield name, home.time(*arguments, is_quiet=True)[0]


def time_remote_files(home: Home) -> Timings:
    """The web server on loopback also stands in for S3, with the home as its only bucket."""
    shutil.rmtree(home.folder / "uploaded", ignore_errors=True)
    with serving(home.folder.parent) as (url, _):
        web, bucket = f"{url}/{home.folder.name}", f"s3://{home.folder.name}"
        aws = {"aws_endpoint": url, "aws_access_key_id": "id", "aws_secret_access_key": "key", "aws_region": "local"}
        commands = {
            "extract to S3": ("extract", "--lake", "lake", *_RANGE, "--out", f"{bucket}/uploaded"),
            "backfill --extract from S3": ("backfill", "--extract", f"{bucket}/uploaded", *_RANGE),
            "backfill --extract over HTTP": ("backfill", "--extract", f"{web}/uploaded", *_RANGE),
            "snapshot from S3": ("snapshot", "--archive", f"{bucket}/archive"),
            "snapshot over HTTP": ("snapshot", "--archive", f"{web}/archive"),
        }
        for name, arguments in commands.items():
            with scratch_home(home) as scratch:
                yield name, scratch.time(*arguments, is_quiet=True, **aws)[0]


def time_dagster(home: Home) -> Timings:
    """Materializes assets with Dagster's own command, in an instance that a backfill has listed the partition in."""
    shutil.rmtree(home.folder / "dagster-extract", ignore_errors=True)
    sources = {"LAKE_URL": "lake", "HISTORY_ARCHIVE_URL": "archive", "EXTRACT_OUT_URL": "dagster-extract"}
    ingest = f'{{"ops": {{"ingest": {{"config": {{"to_ledger": {LAST}, "force": true}}}}}}}}'
    runs = {
        "every table": ("group:stellar", *_PARTITION, "--config-json", ingest),
        "swaps and what follows": ("swaps+", *_PARTITION, "--config-json", ingest),
        "extract": ("extract", *_PARTITION),
        "state_snapshot": (
            "state_snapshot",
            "--config-json",
            '{"ops": {"state_snapshot": {"config": {"force": true}}}}',
        ),
    }
    environment = os.environ | home.variables | sources | {"DAGSTER_HOME": str(home.folder / "dagster")}
    for name, arguments in runs.items():
        command = [sys.executable, "-m", "dagster", "asset", "materialize", "-m", DEFINITIONS_MODULE, "--select"]
        started = time.perf_counter()
        run = subprocess.run([*command, *arguments], cwd=home.folder, env=environment, capture_output=True, text=True)
        if run.returncode:
            sys.exit(run.stderr[-3000:])
        yield name, time.perf_counter() - started
    with home.connection() as connection:  # A team's own assets and dbt models begin each run with this.
        started = time.perf_counter()
        connection.execute("select * from lumen.ledger_changes('{transfers, swaps, calls}', null)")
        yield "ledger_changes", time.perf_counter() - started


def _paths(api: httpx.Client) -> list[str]:
    huge = api.get(f"/accounts/{RARE_USER}/activity").json()["data"][0]["tx_hash"]
    absent, token, router = account("absent"), f"/tokens/{TOKEN}", f"/contracts/{ROUTER}"
    return [
        *("/health", "/metrics", "/v1/tables", "/contracts", "/contracts?sort=event_count"),
        *(f"/transactions/{tx_hash}" for tx_hash in (huge, "7" * 64)),
        *(f"{router}/calls{query}" for query in ("", "?successful=false", "?function=survey", f"?caller={absent}")),
        f"{router}/call-stats",
        *(f"/accounts/{user}/{kind}" for user in (BOT, RARE_USER) for kind in ("activity", "balances", "swaps")),
        f"/accounts/{absent}/activity",
        *(f"/tables/{table}" for table in ("transactions", "trades", "pools", "pool_reserves", "candles", "ledgers")),
        *("/tables/token_stats", "/tables/call_stats", "/tables/candles?order=asc", "/swaps?verified=true"),
        f"/tables/candles?base_token={TOKEN}",
        f"/tables/transfers?min_amount={10**12}",
        f"/contracts/{TOKEN}/lifetimes",
        *(f"{token}/balances{query}" for query in ("", "?sort=amount", "?ledger=30")),
        *(f"/tokens/{own}{part}" for own in (TOKEN, USDC) for part in ("/stats", "/markets", "/candles")),
        f"/tokens/{USDC}",
        f"{token}/candles?quote={USDC}&resolution=1m&limit=2000",
        *(f"/contracts/{POOL}/{part}" for part in ("reserves", "swaps", "stats")),
        *(f"/busiest/{kind}?days=31" for kind in ("tokens", "pools", "contracts")),
        *(f"/v1/tables/{table}/rows?limit=50" for table in ("calls", "trades", "swaps")),
        *("/", "/explorer/tables", "/explorer/tables/candles", f"/explorer/transactions/{huge}"),
        *(f"/explorer/contracts/{own}" for own in (TOKEN, USDC, POOL, ROUTER)),
        *(f"/explorer/contracts/{TOKEN}/{tab}" for tab in ("holders", "expiry")),
        f"/explorer/contracts/{ROUTER}/calls",
        *(f"/explorer/accounts/{BOT}{tab}" for tab in ("", "/balances")),
    ]


def time_routes(home: Home) -> Timings:
    queries = {
        "swaps": "{ swaps(first: 50) { edges { node { sellAmount buyToken verified } } } }",
        "activity": f'{{ accountActivity(address: "{BOT}", first: 50) {{ edges {{ node {{ ledger }} }} }} }}',
    }
    with home.api(api_workers=1, anon_rate_limit_per_min=0) as api:
        api.timeout, api.follow_redirects = httpx.Timeout(60), True
        for path in _paths(api):
            yield _shortened(path), _median_secs(partial(api.get, path))
        for name, query in queries.items():
            yield f"GraphQL {name}", _median_secs(partial(api.post, "/graphql", json={"query": query}))


def _shortened(path: str) -> str:
    names = {TOKEN: "TOKEN", USDC: "USDC", POOL: "POOL", ROUTER: "ROUTER", BOT: "BOT", RARE_USER: "RARE"}
    for address, name in (names | {account("absent"): "ABSENT", "7" * 64: "ABSENT"}).items():
        path = path.replace(address, name)
    head, _, tail = path.rpartition("/")
    return f"{head}/HUGE" if len(tail) == 64 else path


def _median_secs(request: Callable[[], httpx.Response]) -> float:
    replies = [request() for _ in range(_REQUESTS)]
    if "7" * 64 not in replies[0].url.path:  # The absent transaction is rightly not found.
        replies[0].raise_for_status()
    assert not replies[0].text.startswith('{"errors"'), replies[0].text
    return statistics.median(reply.elapsed.total_seconds() for reply in replies)


def time_client(home: Home) -> Timings:
    """Reads whole lists, so these times do grow with the rows."""
    with home.api(api_workers=1, anon_rate_limit_per_min=0) as api:
        client = Client(str(api.base_url), "")
        read = partial(lumen_etl.read, str(home.folder / "lake"), FIRST, LAST)
        lists: dict[str, Callable[[], Iterable[Any]]] = {
            "calls": partial(client.calls, ROUTER),
            "trades": client.trades,
            "activity": partial(client.activity, BOT),
            "balances": partial(client.balances, TOKEN),
            "balances as of a ledger": partial(client.balances, TOKEN, ledger=30),
            "lifetimes": partial(client.lifetimes, TOKEN),
            "rows of candles": partial(client.rows, "candles"),
            "walk of calls": partial(client.walk, table="calls", from_ledger=FIRST, to_ledger=LAST),
            "lumen_etl.read": read,
            "lumen_etl.read of a factory": partial(read, factories=[FACTORY]),
        }
        for name, listed in lists.items():
            next(iter(listed()))  # The first use has imports to make.
            started = time.perf_counter()
            for _ in listed():
                pass
            yield name, time.perf_counter() - started


INTERFACES = {
    "cli": time_commands,
    "remote": time_remote_files,
    "follower": time_following,
    "dagster": time_dagster,
    "worker": time_worker,
    "http": time_routes,
    "mcp": time_mcp,
    "push": time_pushing,
    "client": time_client,
}


@contextmanager
def _filled_home(folder: Path, scale: int) -> Iterator[Home]:
    home = Home(folder, {"LUMEN_HOME": str(folder), "PARTITION_LEDGERS": str(LAST + 1)})
    if not (folder / "archive").exists():
        write_busy_chain(folder, scale)
    with Cluster(folder).running():
        home.time("backfill", "--lake", "lake", *_RANGE, is_quiet=True)
        with home.connection() as connection:
            connection.execute("analyze")  # Autovacuum would do so within a minute.
        yield home


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=INTERFACES, action="append")
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = (options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))).resolve()
        homes = [stack.enter_context(_filled_home(folder / name, scale)) for name, scale in SCALES.items()]
        for interface in options.only or INTERFACES:
            small, busy = (dict(INTERFACES[interface](home)) for home in homes)
            for name in small:
                ratio = busy[name] / small[name]
                show(
                    f"{interface}: {name}",
                    f"{small[name] * 1000:8,.1f} ms {busy[name] * 1000:9,.1f} ms {ratio:6.1f} times",
                )


if __name__ == "__main__":
    main()
