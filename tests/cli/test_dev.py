"""Edits plugins under `dev` and `up`, and watches the result over HTTP."""

import os
import re
import signal
from contextlib import contextmanager

import httpx

from lumen_etl.cli.ports import unused_address
from lumen_etl.testing import Chain, DevRpc, contract, event, write_lake
from tests.support.feeds import in_thread
from tests.support.harness import wait_until, walk

COUNTER, OTHER = contract("counter"), contract("other")
PLUGIN = """\
from lumen_etl.plugin import Amount, hookimpl, latest, table, value
from {helper} import FACTOR

{on_import}
@table(events="tick", columns=[Amount("{column}")])
def ticks(events):
    {first}
    return events.select("event_id", {column}=value().i128() * FACTOR)


@hookimpl
def register_tables():
    return [ticks, latest("last_ticks", of=ticks, key=["contract_id"])]


@hookimpl
def register_routes(routes, query):
    @routes.get("/ticks/column")
    def column():
        return {{"name": "{column}", "rows": query("select {column}::text from ticks limit 1")}}
"""
EXTENSION = """\
import polars as pl

from lumen_etl.plugin import extends, hookimpl


@extends("swaps", events="tick")
def tick_swaps(events):
    return events.select("event_id", protocol=pl.lit("tick"))


@hookimpl
def extend_tables():
    return [tick_swaps]
"""


def plugin(column="amount", *, first="pass", on_import="", helper="_factor"):
    """Returns a plugin whose rows are each ledger's number times FACTOR. `on_import` is line 4, and `first` line 7."""
    return PLUGIN.format(column=column, first=first, on_import=on_import, helper=helper)


def tick(chain):
    """Closes a ledger in which both contracts emit its number."""
    chain.close(*(event(emitter, ["tick"], chain.latest + 1) for emitter in (COUNTER, OTHER)))


def ticking_chain(last):
    chain = Chain()
    while chain.latest < last:
        tick(chain)
    return chain


def save_by_rename(path, source):
    """Saves as some Windows editors do: to another file that then takes the name, with a BOM and CRLF."""
    draft = path.with_name(f"{path.name}~")
    draft.write_bytes(source.replace("\n", "\r\n").encode("utf-8-sig"))
    draft.replace(path)


class Running:
    """A running `dev` or `up`, with clients of its API and its Dagster UI."""

    def __init__(self, process, api, dagster):
        self.process, self.api, self.dagster = process, api, dagster

    def values(self, column="amount", table="ticks"):
        """Returns the table's column by ledger, for one contract. It is empty while there is no such table."""
        if self.api.get(f"/tables/{table}").status_code == 404:
            return {}
        rows = walk(self.api, f"/tables/{table}", limit=1000, contract_id=COUNTER)
        return {row["ledger"]: row.get(column) and int(row[column]) for row in rows}

    def assets(self):
        reply = self.dagster.post("/graphql", json={"query": "{ assetNodes { assetKey { path } } }"}).json()
        return {node["assetKey"]["path"][-1] for node in reply["data"]["assetNodes"]}

    @contextmanager
    def logging(self, pattern):
        """Waits, after the block, for a line that matches and was not in the log before."""
        start = len(self.process.log())
        yield
        wait_until(lambda: re.search(pattern, self.process.log()[start:]))

    @contextmanager
    def under_requests(self):
        """Sends requests of every kind throughout the block, and checks that none of them fails."""
        replies = []

        def send(stop):
            with httpx.Client(base_url=self.api.base_url, trust_env=False, timeout=60) as client:
                while not stop.wait(0.02):
                    for path in ("/tables/ticks?limit=1", "/tables/last_ticks", "/ticks/column", "/"):
                        replies.append(client.get(path))
                    replies.append(client.post("/graphql", json={"query": "{ __typename }"}))

        with in_thread(send):
            yield
        assert replies
        assert [(reply.url.path, reply.text) for reply in replies if reply.status_code != 200] == []


@contextmanager
def running(site, *arguments, **variables):
    api, ui = unused_address(), unused_address()
    with (
        site.background(*arguments, api_bind_addr=api, dagster_bind_addr=ui, **variables) as process,
        httpx.Client(base_url=f"http://{api}", trust_env=False, timeout=60) as api_client,
        httpx.Client(base_url=f"http://{ui}", trust_env=False, timeout=120) as ui_client,
    ):
        wait_until(lambda: "curl" in process.log() or process.poll() is not None, 200, 0.2)
        yield Running(process, api_client, ui_client)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
        assert "Traceback" not in process.log()


def times(factor, first, last):
    return {ledger: factor * ledger for ledger in range(first, last + 1)}


def test_saves_reach_the_follower_the_api_and_dagster_while_it_follows_one_contract(site):
    chain, folder = ticking_chain(70), site.folder / "plugins é"
    folder.mkdir()
    source, helper = folder / "ticks.py", folder / "_factor.py"
    lake = write_lake(chain, site.folder / "lake")
    site.load(lake, 10, 70, contracts=[COUNTER])
    options = {"plugins_dir": folder, "poll_interval_secs": 0.1, "retention_ledgers": 10_000, "start_ledger": 71}

    with (
        DevRpc(chain) as rpc,
        running(site, "dev", "--rpc", rpc.url, "--lake", lake, "--contract", COUNTER, "--timeout", 4, **options) as dev,
    ):
        with dev.logging(r"ticks: 61 added, 0 changed, 0 removed"):
            helper.write_text("FACTOR = 2\n")
            source.write_text(plugin())
        wait_until(lambda: dev.values() == times(2, 10, 70))

        with dev.under_requests():
            with dev.logging(r'(?s)ticks: 0 added, 61 changed.*amount: "20" -> "30"'):
                save_by_rename(helper, "FACTOR = 3\n")
            wait_until(lambda: dev.values() == times(3, 10, 70))

            # A column is renamed with no new version, while ledgers close.
            tick(chain)
            save_by_rename(source, plugin("total"))
            tick(chain)
            wait_until(lambda: dev.values("total") == times(3, 10, 72))
            assert dev.values("total", "last_ticks") == {72: 216}
            assert dev.api.get("/ticks/column").json()["name"] == "total"
            fields = dev.api.post("/graphql", json={"query": '{ __type(name: "TicksRow") { fields { name } } }'})
            assert {"total", "amount"} & {field["name"] for field in fields.json()["data"]["__type"]["fields"]} == {
                "total"
            }

            # This code passes on every stored ledger, and hangs in the follower on the next one.
            with dev.logging("Serving the new code"):
                source.write_text(plugin("total", first='while events["ledger"].max() > 72: pass'))
            with dev.logging(r"(?s)ran for over 4 s.*ticks\.py, line 7\).*Going back"):
                tick(chain)
            tick(chain)
            wait_until(lambda: dev.values("total") == times(3, 10, 74))

        wait_until(lambda: {"ticks", "last_ticks"} <= dev.assets(), 120, 0.5)
        assert not site.table_status("ticks").gaps
        assert site.value("select count(*) from ticks where contract_id = %s", OTHER) == 0


def test_broken_saves_stop_nothing_on_a_backfill_with_no_rpc_server(site):
    """The plugin is an editable package. PLUGINS_DIR starts with a file that is broken."""
    folder, project = site.folder / "plugins", site.folder / "project"
    source, helper, other = project / "ticker/__init__.py", project / "ticker/factor.py", folder / "extension.py"
    files = {
        source: plugin(helper=".factor"),
        helper: "FACTOR = 2\n",
        project / "ticker-1.dist-info/METADATA": "Name: ticker\nVersion: 1\n",
        project / "ticker-1.dist-info/entry_points.txt": "[lumen_etl]\nticker = ticker\n",
        other: "import os\nimport absent\n",
    }
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    # The old ledgers are far from the recent ones, so they are rebuilt afterwards.
    old, recent = ticking_chain(50), Chain(30_000)
    for _ in range(5):
        tick(recent)
    site.load(write_lake(old, site.folder / "old"), 2, 50)
    site.load(write_lake(recent, site.folder / "recent"), 30_000, 30_004)

    def every_ledger(factor):
        return times(factor, 2, 50) | times(factor, 30_000, 30_004)

    def edited(**changes):
        return plugin(helper=".factor", **changes)

    python_path = os.pathsep.join([str(project), *filter(None, [os.environ.get("PYTHONPATH")])])
    with running(site, "dev", "--timeout", 3, plugins_dir=folder, pythonpath=python_path) as dev:
        assert re.search(r"No module named 'absent' \(.*extension\.py, line 2\)", dev.process.log())
        assert "follower" not in dev.process.log()
        wait_until(lambda: dev.values() == every_ledger(2))

        with dev.under_requests():
            for text, error, line in [
                (edited(first="return (1"), "SyntaxError", 7),
                (edited(on_import="import sys; sys.exit(3)"), "SystemExit: 3", 4),
                (edited(on_import="import ctypes; ctypes.string_at(0)"), "crashed: Segmentation fault", 4),
                (edited(column="total", first="1 / 0"), "ticks failed at ledger 30000", 7),
                (edited(first="return events"), "its result has no column amount", 5),
                (edited(first="while True: pass"), "ran for over 3 s", 7),
                (edited(first='events["ledger"].min() > 50 or __import__("os").abort()'), "crashed: Aborted", 7),
            ]:
                place = re.escape(f"{source}, line {line})")
                with dev.logging(rf"(?s)(?=.*{error}).*{place}.*(__init__\.py[^\n]* is not applied|Going back)"):
                    source.write_text(text)
                assert dev.values() == every_ledger(2)

            # A newer save overtakes a rebuild that would never end.
            with dev.logging("Serving the new code"):
                source.write_text(edited(first='while events["ledger"].min() < 50: __import__("time").sleep(0.1)'))
            source.write_text(edited())
            helper.write_text("FACTOR = 5\n")
            wait_until(lambda: dev.values() == every_ledger(5))

            # While one file is broken, another one's saves are applied, even though the helper is no longer on disk.
            with dev.logging(r"No module named 'ticker\.factor'"):
                helper.unlink()
            other.write_text(EXTENSION)
            wait_until(lambda: site.value("select count(*) from swaps") == 2 * len(every_ledger(1)))
            with dev.logging("swaps: 0 added, 0 changed, 10 removed"):
                other.unlink()
            wait_until(lambda: site.value("select count(*) from swaps") == 0)
            assert dev.values() == every_ledger(5)

        # Only the declaration changes here, and the function stays the same.
        helper.write_text("FACTOR = 5\n")
        with dev.logging("Serving the new code"):
            source.write_text(edited().replace('[Amount("amount")]', "[]"))
        source.write_text(edited())
        wait_until(lambda: dev.values() == every_ledger(5))


def test_reload_definitions_loads_a_new_plugin_everywhere_under_up(site):
    chain, folder = ticking_chain(30), site.folder / "plugins"
    folder.mkdir()
    with DevRpc(chain) as rpc, running(site, "up", "--rpc", rpc.url, plugins_dir=folder, poll_interval_secs=0.1) as up:
        wait_until(lambda: up.api.get("/health").json().get("last_processed_ledger") == 30)
        (folder / "_factor.py").write_text("FACTOR = 2\n")
        (folder / "ticks.py").write_text(plugin())
        assert up.api.get("/ticks/column").status_code == 404
        with up.logging("Following"):
            up.dagster.post("/graphql", json={"query": "mutation { reloadWorkspace { __typename } }"})
        tick(chain)
        wait_until(lambda: up.values().get(31) == 62)
        assert up.api.get("/ticks/column").json()["name"] == "amount"
        assert "ticks" in up.assets()
