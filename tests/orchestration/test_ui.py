"""What a user sees and does in Dagster's UI under `up`, in a real browser.

It is one test in steps, because a deployment is slow to start and Dagster looks at backfills only every 30 seconds.
"""

import json
import re
import time
from contextlib import ExitStack
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from lumen_etl.cli.ports import unused_address
from lumen_etl.orchestration.partitions import key_of
from lumen_etl.store.postgres.database import Lock, connect
from lumen_etl.testing import DevRpc, write_lake
from lumen_etl.testing.economy import USDC
from tests.cli.test_commands import BLOCKED
from tests.support.harness import browser, simulated_chain, wait_until

# The ledger numbers are as high as mainnet's, so most partitions of 20 ledgers are not listed.
BASE = 63_000_000
WAIT_MS = 60_000
PLUGIN = """
import os
from lumen_etl.plugin import hookimpl, latest, table

@table(columns=[], version={version})
def mine(events):
    return events.select("absent" if os.path.exists({flag!r}) else "event_id")

@hookimpl
def register_tables():
    return [mine, latest("newest_mine", of=mine, key="contract_id")]
"""


def key(offset):
    return key_of(BASE + offset, 20)


class Ui:
    def __init__(self, site, page, url, up):
        self.site, self.page, self.url, self.up = site, page, url, up
        self.broken_flag = site.folder / "broken"

    def open(self, path):
        self.page.goto(self.url + path)

    def button(self, name, **options):
        return self.page.get_by_role("button", name=name, **options).first

    def sees(self, text):
        expect(self.page.get_by_text(text).filter(visible=True).first).to_be_visible(timeout=WAIT_MS)

    def sees_after_reloading(self, path, text):
        """The UI refreshes a page only every 15 seconds."""

        def is_there():
            self.open(path)
            self.sees(re.compile(r"Missing \(\d+\)|Latest execution"))
            self.page.wait_for_timeout(1000)
            if not (count := self.page.get_by_text(text).count()):
                self.wait_for_dagster_event()
            return count

        wait_until(is_there, 300)

    def sees_counts(self, asset, materialized, failed=0, partition=120):
        path = f"/assets/{asset}?view=partitions&partition={key(partition)}"
        self.sees_after_reloading(path, f"Materialized ({materialized})")
        self.sees(f"Failed ({failed})")

    def sees_log(self, run, search, text):
        """The page renders only the lines in view, so the log is filtered first."""
        self.open(f"/runs/{run['run_id']}?logs={quote(search)}")
        self.sees(text)

    def launch(self, asset, offsets, config=None):
        """Launches a run for one partition, or a backfill for more. No asset means all the tables."""
        self.open(f"/assets/{asset}" if asset else "/locations/lumen_etl/asset-groups/stellar/lineage")
        self.button("Materialize").click()
        self.page.get_by_text("Select a partition or create one").click()
        for offset in offsets:
            self.page.get_by_role("menuitem", name=key(offset)).click()
        self.page.get_by_text("Launch runs to materialize").click()
        if config:
            self.page.get_by_text("Config", exact=True).click()
            self.button("Add config").click()
            self.page.locator(".dagster-portal .CodeMirror").first.click()
            self.page.keyboard.insert_text(json.dumps({"ops": {"ingest": {"config": config}}}))
            self.page.wait_for_timeout(1000)
            self.button("Save config").click()
        with self.page.expect_response(re.compile("op=Launch(PartitionBackfill|PipelineExecution)")):
            self.button(re.compile("^Launch")).click()
        self.page.goto("about:blank")  # An open page keeps the browser and the web server busy.

    def runs(self, offset):
        query = "select * from lumen_dagster.runs where partition is not distinct from %s order by id"
        return self.site.query(query, None if offset is None else key(offset))

    def finished_run(self, offset, status):
        """Waits until a run of the partition has this status, and returns it."""
        return wait_until(lambda: [run for run in self.runs(offset) if run["status"] == status], 300, pause=0.3)[0]

    def wait_for_tick(self):
        """Waits for a whole tick of the sensor that starts after this call."""
        newest = self.site.value("select coalesce(max(id), 0) from lumen_dagster.job_ticks")
        query = "select count(*) from lumen_dagster.job_ticks where id > %s and status in ('SKIPPED', 'SUCCESS')"
        wait_until(lambda: self.site.value(query, newest), WAIT_MS / 1000, pause=0.3)

    def wait_for_dagster_event(self):
        """Waits until Dagster logs another event or ends a tick, since loading a page again takes seconds of CPU."""
        self.page.goto("about:blank")
        query = """select (select max(id) from lumen_dagster.event_logs where asset_key is not null) as event,
                          (select max(id) from lumen_dagster.job_ticks where status <> 'STARTED') as tick"""
        before = self.site.query(query)
        wait_until(lambda: self.site.query(query) != before, WAIT_MS / 1000, pause=1)

    def reload_plugin(self, version):
        self.write_plugin(version)
        self.open("/asset-groups")
        with self.page.expect_response(re.compile("op=Reload")):
            self.button("Reload definitions").click()

    def write_plugin(self, version):
        (self.site.folder / "plugins/mine.py").write_text(PLUGIN.format(version=version, flag=str(self.broken_flag)))

    def wait_for_rows(self, table, ranges):
        query = "select range_agg(ledgers)::text from lumen.coverage where table_name = %s"
        expected = "{" + ",".join(f"[{first},{last + 1})" for first, last in ranges) + "}"
        wait_until(lambda: self.site.value(query, table) == expected, 300, pause=0.3)

    def status(self, table):
        return json.loads(self.site.command("status", "--json"))["tables"][table]


@pytest.fixture
def ui(site):
    """The lake has 8 partitions. The follower has filled the seventh, and half of the eighth."""
    chain = simulated_chain(150, first=BASE)
    (site.folder / "plugins").mkdir()
    lake, address = write_lake(chain, site.folder / "lake"), unused_address()
    site.options |= {"plugins_dir": site.folder / "plugins", "dump_url": site.folder / "dumps", "lake_url": lake}
    settings = {"api_bind_addr": unused_address(), "dagster_bind_addr": address, "start_ledger": BASE + 120}
    with ExitStack() as stack:
        page, rpc = stack.enter_context(browser()), stack.enter_context(DevRpc(chain, retention=40))
        up = stack.enter_context(site.background("up", "--rpc", rpc.url, **settings))
        page.set_default_timeout(WAIT_MS)
        wait_until(lambda: "curl" in up.log(), 180)
        yield Ui(site, page, f"http://{address}", up)


@pytest.mark.timeout(1800)
def test_the_ui_tells_what_is_held(ui):
    with connect(ui.site.url) as ui.blocker:
        for step in (
            the_lakes_partitions_and_the_open_one_are_listed,
            launch_two_backfills,
            the_launchpad_lists_the_options_and_columns_are_described,
            all_checks_can_be_executed,
            a_complete_partition_has_nothing_to_write,
            cancel_the_blocked_backfill,
            a_partition_with_one_contract_is_not_green_and_names_it,
            a_new_plugin_is_built_only_after_a_reload,
            a_stale_table_is_not_green_and_fails_its_check,
            a_latest_table_turns_green_when_its_base_is_built_alone,
            a_backfill_that_stored_what_was_asked_succeeds,
            a_canceled_backfill_is_not_launched_again,
            dumps_name_their_hole,
        ):
            print(time.strftime("%H:%M:%S"), step.__name__)
            try:
                step(ui)
            finally:
                ui.page.screenshot(path=ui.site.folder / f"{step.__name__}.png")
            ui.page.goto("about:blank")


def the_lakes_partitions_and_the_open_one_are_listed(ui):
    wait_until(lambda: ui.site.value("select count(*) from lumen_dagster.dynamic_partitions") == 8, 120)
    ui.sees_after_reloading(f"/assets/storage_changes?view=partitions&partition={key(140)}", "newest ledger closed at")
    for text in ("Materialized (1)", "Missing (7)", key(0), f"ledgers {BASE + 140}-{BASE + 149} for every contract"):
        ui.sees(text)


def launch_two_backfills(ui):
    """The first one's range leaves nothing of its first partition. The second one blocks in its first partition."""
    ui.launch(None, [0, 20], {"from_ledger": BASE + 22, "to_ledger": BASE + 30, "contract_ids": [USDC]})
    ui.blocker.execute("select pg_advisory_lock(%s, %s)", [Lock.SEGMENT.value, BASE + 40])
    ui.launch("events", [40, 60], {"to_ledger": BASE + 59})


def the_launchpad_lists_the_options_and_columns_are_described(ui):
    ui.open("/assets/liquidity_events")
    ui.sees("How much of token_a")
    ui.sees("config for a backfill")
    ui.button("Materialize").click(modifiers=["Shift"])
    for option in ("from_ledger", "to_ledger", "contract_ids", "force", "only_gaps"):
        expect(ui.page.locator(".dagster-portal .CodeMirror").first).to_contain_text(option, timeout=WAIT_MS)


def all_checks_can_be_executed(ui):
    ui.open("/assets/events?view=checks")
    ui.button("Execute all").click()
    ui.sees_log(ui.finished_run(None, "SUCCESS"), "hashes_link", "hashes_link")


def a_complete_partition_has_nothing_to_write(ui):
    ui.launch("transfers", [120])
    ui.sees_log(ui.finished_run(120, "SUCCESS"), "holds", "for every contract; nothing to write")


def cancel_the_blocked_backfill(ui):
    wait_until(lambda: ui.site.value(BLOCKED + " and classid = %s::oid", Lock.SEGMENT.value), 120, pause=0.3)
    assert ui.status("events")["gaps"][-1] == [BASE + 40, BASE + 59]
    ui.open(f"/runs/b/{ui.runs(40)[0]['backfill_id']}")
    ui.button("expand_more").click()
    ui.page.get_by_role("menuitem", name="Cancel backfill").click()
    with ui.page.expect_response(re.compile("op=CancelBackfill")):
        ui.button("Cancel backfill").click()


def a_partition_with_one_contract_is_not_green_and_names_it(ui):
    for offset in (0, 20):
        ui.finished_run(offset, "SUCCESS")
    ui.sees_counts("transfers", materialized=1, partition=20)
    ui.sees(f"ledgers {BASE + 22}-{BASE + 30} for {USDC}")


def a_new_plugin_is_built_only_after_a_reload(ui):
    ui.write_plugin(version=1)
    ui.wait_for_tick()
    assert not ui.site.query("select from lumen.tables where name = 'mine'")
    assert not ui.site.query("select from lumen_dagster.runs where pipeline_name = 'fill_gaps_job'")
    ui.finished_run(40, "CANCELED")  # Until then, its gap would be the new table's too.
    ui.blocker.close()
    ui.reload_plugin(version=1)
    ui.wait_for_rows("mine", [[BASE + 22, BASE + 30], [BASE + 120, BASE + 149]])
    ui.sees_counts("mine", materialized=1)


def a_stale_table_is_not_green_and_fails_its_check(ui):
    ui.broken_flag.touch()  # This keeps the table stale, since each rebuild fails.
    ui.reload_plugin(version=2)
    ui.finished_run(120, "FAILURE")
    assert ui.status("mine")["states"]["stale"][-1] == [BASE + 120, BASE + 149]
    ui.sees_after_reloading("/assets/newest_mine?view=partitions", "Materialized (0)")
    ui.sees_after_reloading("/assets/mine?view=checks", re.compile("^Failed$"))


def a_latest_table_turns_green_when_its_base_is_built_alone(ui):
    ui.broken_flag.unlink()
    ui.launch("mine", [120])
    ui.sees_after_reloading("/assets/newest_mine?view=partitions", "Materialized (1)")


def a_backfill_that_stored_what_was_asked_succeeds(ui):
    ui.open(f"/runs/b/{ui.runs(20)[0]['backfill_id']}")
    # One is the backfill's status, and the other is the heading of a column.
    expect(ui.page.get_by_text("Succeeded", exact=True)).to_have_count(2, timeout=WAIT_MS)
    assert ui.site.value("select status from lumen_dagster.bulk_actions order by id limit 1") == "COMPLETED_SUCCESS"


def a_canceled_backfill_is_not_launched_again(ui):
    assert ([run["status"] for run in ui.runs(40)], ui.status("events")["gaps"]) == (["CANCELED"], [])
    ui.sees_counts("events", materialized=1)


def dumps_name_their_hole(ui):
    ui.launch("dumps", [80])
    ui.sees_log(ui.finished_run(80, "FAILURE"), "failed", f"it lacks ledgers {BASE + 80}-{BASE + 99}")
