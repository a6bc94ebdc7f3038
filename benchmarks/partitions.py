"""Every route, `status` and the Dagster UI with 1,500 thin partitions, beside 15, on default lock limits.

python -m benchmarks.partitions      (the UI's part needs chromium)
"""

import multiprocessing
import re
import shutil
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import httpx
from playwright.sync_api import sync_playwright
from stellar_sdk import scval

from benchmarks.common import Home, new_database, new_home, show
from lumen_etl.chain.ranges import Span
from lumen_etl.cli.ports import unused_address
from lumen_etl.cli.services import answers
from lumen_etl.config.settings import Settings
from lumen_etl.orchestration.partitions import key_of
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plan import Job
from lumen_etl.pipeline.plugins.catalog import load_catalog
from lumen_etl.sources.choice import Sources
from lumen_etl.store.coverage.gaps import record_wanted
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.cluster import Cluster
from lumen_etl.store.postgres.database import connect, open_database, scalar
from lumen_etl.testing import Chain, DevRpc, LakeReplay, account, contract, event, transfer, write, write_lake
from lumen_etl.testing.economy import POOL, TOKEN, USDC, USERS, XLM, simulated_transactions
from lumen_etl.testing.showcase import BADGES, COIN, PAIR, UPGRADED_AT, Showcase

FIRST, SIZE, COUNTS, REQUESTS = 2, 2, (15, 1500), 60
RARE_TOKEN, RARE_USER, USER = contract("rare"), account("rare"), USERS[0]


def make_lake(folder: Path) -> Path:
    """Every table has rows in every partition. Only the oldest has the rare token and the rare user."""
    chain, contracts = Chain(FIRST, genesis_time=1_500_000_000), Showcase()
    swap = {"amount_0_in": 5, "amount_0_out": 0, "amount_1_in": 0, "amount_1_out": 4, "to": USER}
    deposit = {"amount_0": 1, "amount_1": 2, "liquidity": 3, "to": USER}
    for ledger in range(FIRST, FIRST + SIZE * max(COUNTS)):
        own = [
            transfer(USDC, USER, USERS[1], ledger),
            write(TOKEN, ["Balance", USERS[ledger % 8]], ledger),
            event(BADGES, ["mint", USER], {"token_id": scval.to_uint32(ledger)}),
            event(POOL, [scval.to_string("SoroswapPair"), "swap"], swap),
            event(POOL, [scval.to_string("SoroswapPair"), "deposit"], deposit),
        ]
        if ledger == FIRST:
            own += [transfer(token, RARE_USER, account("b"), 1) for token in (RARE_TOKEN, USDC)]
        scene = {FIRST + 1: UPGRADED_AT, UPGRADED_AT: FIRST + 1}.get(ledger, ledger)  # Both databases get the upgrade.
        chain.close(*contracts.transactions(scene), *own, *simulated_transactions(ledger))
    return write_lake(chain, folder)


def fill(url: str, lake: Path, span: Span) -> None:
    settings = Settings(_env_file=None, database_url=url, lake_url=str(lake), partition_ledgers=SIZE)
    sources, catalog = Sources(settings), load_catalog()
    with open_database(settings, sources.network) as db, closing(Pipeline(settings, db, catalog, sources)) as pipeline:
        record_wanted(pipeline.prepare_database(), Scope(span), with_state=True)
        assert not pipeline.run(Job(Scope(span), catalog.everything)).problems


def copy_the_run(url: str, last: int) -> None:
    """Gives each partition a copy of the one real run's records, since real runs would take a second each."""
    with connect(url) as connection:
        connection.execute("set search_path = lumen_dagster")
        connection.execute(
            """create temporary table copies as select gen_random_uuid()::text as new_run, new_key, run_id as old_run,
               partition as old_key from unnest(%s::text[]) as new_key, runs where new_key <> partition""",
            [[key_of(ledger, SIZE) for ledger in range(FIRST, last + 1, SIZE)]],
        )
        for table in ("runs", "run_tags", "event_logs", "asset_check_executions"):
            query = """select attname, format_type(atttypid, null) ~ 'text|char' from pg_attribute
                       where attrelid = %s::regclass and attnum > 0 and attname <> 'id'"""
            columns = dict(connection.execute(query, [table]).fetchall())
            values = (
                f"replace(replace({name}, old_run, new_run), old_key, new_key)" if is_text else name
                for name, is_text in columns.items()
            )
            connection.execute(
                f"""insert into {table} ({", ".join(columns)}) select {", ".join(values)}
                    from {table} join copies on run_id = old_run order by new_key, id"""
            )
        connection.execute("analyze")


def routes(api: httpx.Client) -> dict[str, str]:
    oldest = api.get(f"/contracts/{RARE_TOKEN}/events").json()["data"][-1]
    key = api.get(f"/contracts/{TOKEN}/data?label=balance").json()["keys"][0]["key_hash"]
    events, transfers, coin = f"/contracts/{USDC}/events", f"/contracts/{USDC}/transfers", f"/contracts/{COIN}"
    plain = (
        "/health",
        "/livez",
        "/readyz",
        "/metrics",
        "/contracts",
        "/transfers",
        "/swaps",
        "/v1/tables",
        "/v1/keys",
        "/",
    )
    return {
        **{path: path for path in plain},
        **{path: coin + path for path in ("/interface", "/interface/history", "/interface/diff", "/functions", "/sdk")},
        "events": f"/contracts/{XLM}/events",
        "events of a contract seen only in the oldest": f"/contracts/{RARE_TOKEN}/events",
        "events by name": f"/contracts/{XLM}/events?event_name=fee",
        "events by an absent name": f"{events}?event_name=absent",
        "events by a rare address": f"{events}?topic1={RARE_USER}",
        "events by a rare parameter": f'{events}?param={{"from":"{RARE_USER}"}}',
        "events by ledger": f"{events}?from_ledger={FIRST}&to_ledger={FIRST + 9}",
        "events by time": f"{events}?until={oldest['ledger_closed_at']}",
        "successful events": f"/contracts/{XLM}/events?successful_only=true",
        "stats of ten ledgers": f"/contracts/{XLM}/stats?from_ledger={FIRST}&to_ledger={FIRST + 9}",
        "stats of all history": f"/contracts/{XLM}/stats",
        "an event": f"/events/{oldest['event_id']}",
        "a transaction": f"/transactions/{oldest['tx_hash']}/events",
        "an absent transaction": f"/transactions/{'7' * 64}/events",
        "transfers": transfers,
        "transfers from a rare address": f"{transfers}?from={RARE_USER}",
        "transfers to an absent address": f"{transfers}?to={account('absent')}",
        **{f"a busy account's {kind}": f"/accounts/{USER}/{kind}" for kind in ("transfers", "swaps", "balances")},
        "a rare account's transfers": f"/accounts/{RARE_USER}/transfers",
        **{f"a pool's {kind}": f"/contracts/{POOL}/{kind}" for kind in ("swaps", "liquidity")},
        "NFTs": f"/contracts/{BADGES}/nfts",
        "an NFT's owner": f"/contracts/{BADGES}/nfts/{FIRST}/owner",
        "any table": "/tables/balance_changes",
        "state": f"/contracts/{PAIR}/state",
        "state long ago": f"/contracts/{PAIR}/state?ledger=20",
        "data": f"/contracts/{TOKEN}/data",
        "an entry long ago": f"/contracts/{TOKEN}/data/{key}?ledger=20",
        "a token": f"/tokens/{COIN}",
        "balances": f"/tokens/{TOKEN}/balances",
        "balances long ago": f"/tokens/{TOKEN}/balances?ledger=20",
        "the feed": "/v1/tables/transfers/rows",
        "the feed of a contract": f"/v1/rows?table=events&contract_id={USDC}",
        "the feed of a rare address": f"/v1/tables/transfers/rows?from_addr={RARE_USER}",
        "explorer: a contract": f"/explorer/contracts/{USDC}",
        "explorer: an account": f"/explorer/accounts/{RARE_USER}",
        "explorer: a transaction": f"/explorer/transactions/{oldest['tx_hash']}",
    }


def time_routes(clients: list[httpx.Client]) -> None:
    """Pages are of five rows, which both databases can fill."""
    asked = {
        name: ("GET", f"{path}{'&' if '?' in path else '?'}limit=5", None) for name, path in routes(clients[0]).items()
    }
    asked["GraphQL"] = "POST", "/graphql", {"query": "{ transfers(first: 5) { edges { node { amount } } } }"}
    for name, (method, path, body) in asked.items():
        timings: list[list[float]] = [[], []]
        deadline = time.monotonic() + 5
        while len(timings[0]) < REQUESTS and time.monotonic() < deadline:
            for client, taken in zip(clients, timings, strict=True):
                taken.append(client.request(method, path, json=body).raise_for_status().elapsed.total_seconds() * 1000)
        few, many = map(statistics.median, timings)
        show(name, f"{few:.2f} ms, {many:.2f} ms: {many / few:.2f} times")


def time_ui(home: Home, url: str, lake: Path, count: int) -> None:
    ui, addresses = unused_address(), {"api_bind_addr": unused_address()}
    pages = {
        "/asset-groups": "2 / 2 Passed",
        "/assets/transfers?view=partitions": f"Materialized \\({count:,}\\)".replace(",", ",?"),
        "/runs": "Success",
    }
    with (
        DevRpc(LakeReplay(lake, closed=SIZE * count)) as rpc,
        home.running("up", "--rpc", rpc.url, database_url=url, dagster_bind_addr=ui, **addresses),
        sync_playwright() as playwright,
    ):
        while not answers(f"http://{ui}/server_info"):
            time.sleep(0.5)
        time.sleep(6)  # The daemon is still starting.
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            viewport={"width": 1400, "height": 800}
        )
        page.route(lambda address: not address.startswith(f"http://{ui}/"), lambda route: route.abort())
        for path, text in pages.items():
            seconds = []
            for _ in range(2):
                started = time.perf_counter()
                page.goto(f"http://{ui}{path}")
                page.get_by_text(re.compile(text)).first.wait_for(timeout=60_000)
                seconds.append(time.perf_counter() - started)
            show(f"Dagster {path}, {count} partitions", "{:.1f} s at first, then {:.1f} s".format(*seconds))


def prepare(home: Home, url: str, lake: Path, count: int) -> None:
    started, last = time.perf_counter(), FIRST + SIZE * count - 1
    home.time("backfill", "--lake", lake, "--from", last - 1, "--to", last, database_url=url, partition_ledgers=SIZE)
    middle = FIRST + SIZE * (count // 2)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(fill, url, lake), [Span(FIRST, middle - 1), Span(middle, last)]))
    copy_the_run(url, last)
    with connect(url) as connection:
        attached = scalar(connection, "select count(*) from pg_class where relispartition and relkind = 'r'")
    show(f"filling {count} partitions", f"{time.perf_counter() - started:.0f} s; {attached:,} attached in all")


def measure(home: Home, urls: dict[int, str], lake: Path) -> None:
    for count, url in urls.items():
        seconds = statistics.median(home.time("status", is_quiet=True, database_url=url)[0] for _ in range(5))
        show(f"status, {count} partitions", f"{seconds:.2f} s")
    with ExitStack() as stack:
        time_routes([stack.enter_context(home.api(database_url=u, readyz_max_age_secs=86_400)) for u in urls.values()])
    for count, url in urls.items():
        time_ui(home, url, lake, count)


def main() -> None:
    with new_home() as home, (cluster := Cluster(home.folder, max_locks_per_transaction=64)).running():
        lake, urls = (
            make_lake(home.folder / "lake"),
            {count: new_database(cluster, f"with_{count}") for count in COUNTS},
        )
        for count, url in urls.items():
            prepare(home, url, lake, count)
        measure(home, urls, lake)


if __name__ == "__main__":
    main()
