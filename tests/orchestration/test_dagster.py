"""Through Dagster's own commands, its daemon and its UI."""

import os
import re
import shutil
import signal
import subprocess
import sys

import httpx
from playwright.sync_api import expect

from lumen_etl.chain.ranges import Ranges
from lumen_etl.cli.ports import unused_address
from lumen_etl.orchestration.assets import build_assets
from lumen_etl.orchestration.home import dagster_home
from lumen_etl.orchestration.names import NO_PREFIX
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.store.postgres.database import connect
from lumen_etl.testing import DevRpc
from lumen_etl.testing.economy import USDC
from lumen_etl.testing.showcase import COIN
from tests.cli.test_commands import BLOCKED, green
from tests.pipeline.test_broken_plugins import MINE
from tests.support import oracle
from tests.support.example_tables import ALL_TABLES
from tests.support.harness import browser, wait_until
from tests.support.installs import PROJECT, built_wheel, installed


def test_the_asset_graph():
    assets = build_assets(NO_PREFIX, Catalog(ALL_TABLES))
    graph = {spec.key.path[0]: sorted(dep.asset_key.path[0] for dep in spec.deps) for spec in assets.specs}
    assert graph == {
        "events": [],
        "storage_changes": [],
        "transactions": [],
        "calls": [],
        "trades": [],
        "ledgers": [],
        "transfers": ["events", "transactions"],
        "mint_records": ["storage_changes"],
        "mint_writes": ["events", "storage_changes"],
        "swapped_tokens": ["events", "storage_changes"],
        "large_transfers": ["events", "transfers"],
        "last_receipts": ["transfers"],
    }
    assert {check.asset_key.path[0] for check in assets.check_specs} == set(graph)
    transfers = next(spec for spec in assets.specs if spec.key.path == ["transfers"])
    assert ("amount", "numeric") in [(c.name, c.type) for c in transfers.metadata["dagster/column_schema"].columns]


def test_dagsters_own_commands_share_the_runs(site, lake, chain):
    site.command("backfill", "--lake", lake, "--from", 45, "--to", 50)
    home = shutil.copytree(
        PROJECT / "dagster_home", site.folder / "dagster_home", ignore=lambda _, names: set(names) - {"dagster.yaml"}
    )

    def dagster(*arguments):
        environment = site.environment(dagster_home=home, lake_url=lake)
        result = subprocess.run(
            [sys.executable, "-m", "dagster", *arguments],
            env=environment,
            cwd=site.folder,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert "fill_gaps" in dagster("sensor", "list", "-w", str(PROJECT / "workspace.yaml"))
    dagster(
        "asset",
        "materialize",
        "-m",
        "lumen_etl.orchestration.definitions",
        "--select",
        "*",
        "--partition",
        "0000000020-0000000039",
    )
    assert site.rows("events") == oracle.of_chain(chain, first=20, last=39) + oracle.of_chain(chain, first=45, last=50)
    assert green(site, "transfers") == [20]
    assert site.value("select count(*) from lumen_dagster.runs") == 2


def test_a_killed_run_is_failed_so_that_it_blocks_no_other(site, lake):
    site.load(lake, 2, 3)
    home = dagster_home(site.settings())
    materialize = ["asset", "materialize", "-m", "lumen_etl.orchestration.definitions", "--select", "*", "--partition"]
    site.command("backfill", "--lake", lake, "--from", 30, "--to", 30)
    with connect(site.url) as blocker, blocker.transaction():
        blocker.execute("lock table lumen.summaries in exclusive mode")
        command, environment = (
            [sys.executable, "-m", "dagster", *materialize, "0000000000-0000000019"],
            site.environment(dagster_home=home, lake_url=lake),
        )
        with subprocess.Popen(command, env=environment, cwd=site.folder) as run:
            wait_until(lambda: site.value(BLOCKED))
            run.kill()
    site.command("backfill", "--lake", lake, "--from", 31, "--to", 31)
    assert [row["status"] for row in site.query("select status from lumen_dagster.runs order by id")] == [
        "SUCCESS",
        "FAILURE",
        "SUCCESS",
    ]


def descendants(pid):
    rows = [
        line.split(None, 2)
        for line in subprocess.check_output(["ps", "-eo", "pid=,ppid=,args="], text=True).splitlines()
    ]
    children = {int(child): command for child, parent, command in rows if int(parent) == pid}
    return children | {key: command for child in children for key, command in descendants(child).items()}


def assert_stops_everything(process, stop_signal):
    started = descendants(process.pid)
    assert len(started) >= 5
    process.send_signal(stop_signal)
    assert process.wait(60) == 0
    assert "Traceback" not in process.log()

    def running():
        states = subprocess.run(
            ["ps", "-o", "stat=", "-p", ",".join(map(str, started))], capture_output=True, text=True
        )
        return [state for state in states.stdout.split() if not state.startswith("Z")]

    wait_until(lambda: not running(), 5)


def test_up_fills_gaps_and_nothing_more_and_restarts_a_service(site, chain, lake):
    site.load(lake, 30, 35, contracts=[USDC], tables=["events"])
    addresses = {"api_bind_addr": unused_address(), "dagster_bind_addr": unused_address()}
    site.query("update lumen.progress set follower_next = 90")
    with (
        DevRpc(chain, retention=15) as rpc,
        site.background("up", "--rpc", rpc.url, "--lake", lake, "--contract", USDC, start_ledger=80, **addresses) as up,
    ):
        wait_until(lambda: "curl" in up.log(), 120)
        (follower,) = [pid for pid, command in descendants(up.pid).items() if command.endswith("lumen_etl follow")]
        os.kill(follower, signal.SIGKILL)
        wait_until(lambda: up.log().count("Following") >= 1 and "follower was killed by signal 9" in up.log())
        wait_until(lambda: site.table_status("transfers").complete == Ranges([(30, 35), (80, 99)]), 120)
        wait_until(lambda: green(site, "transfers") == [80])
        expected = oracle.of_chain(chain, first=30, last=35, contracts={USDC}) + oracle.of_chain(
            chain, first=80, contracts={USDC}
        )
        assert site.rows("events") == expected
        wait_until(lambda: any(command.endswith("lumen_etl follow") for command in descendants(up.pid).values()))
        assert_stops_everything(up, signal.SIGTERM)


def test_a_backfill_launched_in_the_ui_of_a_wheels_demo_turns_its_partitions_green(blank_site):
    site = blank_site
    site.python = installed(built_wheel(site.folder / "dist"), site.folder / "venv")
    api, ui = unused_address(), unused_address()
    (site.folder / "plugins").mkdir()
    (site.folder / "plugins/mine.py").write_text(MINE)
    site.options |= {"plugins_dir": site.folder / "plugins", "dump_url": site.folder / "dumps"}
    with browser() as page, site.background("demo", api_bind_addr=api, dagster_bind_addr=ui) as demo:
        wait_until(lambda: "Ctrl-C stops" in demo.log(), 180)
        for url in re.findall(r"curl '?([^'\s]+)", demo.log()):
            assert httpx.get(url, trust_env=False).raise_for_status().json()
        assert (
            httpx.get(f"http://{ui}/server_info", headers={"host": "rebound.example"}, trust_env=False).status_code
            == 400
        )
        for header in ({"sec-fetch-site": "cross-site"}, {"origin": "http://other.example"}):
            assert (
                httpx.get(f"http://{ui}/graphql?query={{version}}", headers=header, trust_env=False).status_code == 400
            )
        page.goto(f"http://{api}/explorer/contracts/{COIN}/call?function=supply")
        page.get_by_role("button", name="Call").click()
        expect(page.locator("#outcome")).to_contain_text("holders", timeout=60_000)
        page.goto(f"http://{ui}/assets/dumps")
        expect(page.get_by_text("Parquet files and manifests").first).to_be_visible(timeout=60_000)
        page.goto(f"http://{ui}/assets/mine?view=partitions")
        expect(page.get_by_text(re.compile(r"Materialized \([34]\)"))).to_be_visible(timeout=60_000)
        page.goto(f"http://{ui}/locations/lumen_etl/asset-groups/stellar/lineage")
        page.get_by_role("button", name="Materialize all").click(timeout=60_000)
        page.get_by_role("button", name="Missing", exact=True).click()
        page.get_by_role("button", name="Launch backfill").click()
        wait_until(lambda: len(set(re.findall(r"transfers: holds ledgers (2|[123]00)-", demo.log()))) == 4, 180)
        page.goto(f"http://{ui}/assets/transfers?view=partitions")
        expect(page.get_by_text(re.compile(r"Materialized \([78]\)"))).to_be_visible(timeout=60_000)
        expect(page.get_by_text("Failed (0)")).to_be_visible()
        page.screenshot(path=site.folder / "partitions.png")
        # With its many downstream assets, the graph would be zoomed out too far to show the checks.
        page.goto(f"http://{ui}/assets/events?view=lineage&lineageScope=upstream")
        expect(page.get_by_text("2 / 2 Passed")).to_be_visible(timeout=60_000)
        health = httpx.get(f"http://{api}/health", trust_env=False).json()
        assert (health["simulated"], health["gap_ledgers"]) == (True, 0)
        assert health["last_processed_ledger"] > 705
        assert_stops_everything(demo, signal.SIGINT)
    assert site.value("select to_regnamespace('lumen')") is None  # DATABASE_URL was set, and never touched.
