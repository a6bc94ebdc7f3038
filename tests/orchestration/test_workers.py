"""Backfills spread over worker processes."""

import re
import subprocess
import sys

import polars as pl

import lumen_etl
from lumen_etl.chain.ranges import Ranges
from lumen_etl.store.postgres.database import Lock, connect
from lumen_etl.testing import LakeReplay, write_lake
from lumen_etl.testing.economy import TOKEN, USDC
from tests.cli.test_commands import BLOCKED, RUNS, green
from tests.support import oracle
from tests.support.harness import wait_until


def test_two_workers_share_a_backfill_and_one_is_killed(site, lake, chain):
    site.load(lake, 2, 3)
    shorter = write_lake(LakeReplay(lake, closed=58), site.folder / "lake")
    with (
        site.background("worker", "--lake", shorter) as doomed,
        site.background("worker", "--lake", shorter) as survivor,
        connect(site.url) as blocker,
    ):
        blocker.execute("select pg_advisory_lock(%s, 0)", [Lock.SEGMENT.value])
        blocker.execute("select pg_advisory_lock(%s, 20)", [Lock.SEGMENT.value])
        with site.background("backfill", "--lake", lake, "--from", 2, "--to", 59, worker_runs=2) as backfill:
            wait_until(lambda: site.value(BLOCKED + " and classid = %s::oid", Lock.SEGMENT.value) == 2, 120)
            doomed.kill()
            blocker.close()
            assert backfill.wait(120) == 0, backfill.log()
        runs = sorted(site.query(RUNS), key=str)
        failed = site.command("backfill", "--lake", lake, "--from", 60, "--to", 99, worker_runs=1, status=1)
    assert re.findall("error: (.*) is not in the lake", failed) == ["ledger 60"]
    assert len(re.findall("worker was lost.*sending it again", backfill.log())) == 1
    assert runs == [{"status": "FAILURE", "count": 1}, {"status": "SUCCESS", "count": 3}]
    assert site.rows("events") == oracle.of_chain(chain, last=59)
    assert green(site, "transfers") == [0, 20, 40]
    assert survivor.returncode == 0
    password = re.search(":([0-9a-f]{64})@", site.url)[1]
    assert password not in survivor.log() + backfill.log() + str(
        site.query("select * from lumen_dagster.kombu_message")
    )


_LAUNCH_EXTRACT = """
from lumen_etl.chain.ranges import Span
from lumen_etl.orchestration import internals, partitions
from lumen_etl.orchestration.command_instance import open_command_instance
from lumen_etl.orchestration.names import DEFINITIONS_MODULE, NO_PREFIX
from lumen_etl.orchestration.process import process_database, process_settings

with open_command_instance(process_settings(), for_workers=True).instance as instance:
    partitions.register(instance, NO_PREFIX, process_database(), [Span(2, 59)])
    for key in partitions.keys_of([Span(2, 59)], 20):
        assets = frozenset([NO_PREFIX.asset_key("extract")])
        internals.launch_run(instance, DEFINITIONS_MODULE, "__ASSET_JOB", assets, {}, key, None)
"""


def test_workers_write_the_partitions_of_an_extract_and_of_a_selectors_table(site, lake, chain):
    site.load(lake, 2, 3)
    site.options |= {"lake_url": lake, "extract_out_url": site.folder / "extract"}
    with site.background("worker"), site.background("worker"):
        environment = site.environment(worker_runs=2)
        subprocess.run([sys.executable, "-c", _LAUNCH_EXTRACT], env=environment, cwd=site.folder, check=True)
        ended = "select array_agg(status::text) from lumen_dagster.runs where status in ('SUCCESS', 'FAILURE')"
        wait_until(lambda: len(site.value(ended) or []) == 3, 120)
        assert site.value(ended) == ["SUCCESS"] * 3
        site.command("backfill", "--from", 20, "--to", 59, "--wasm", "any", "--table", "transfers", worker_runs=2)
    events = pl.concat(batch["events"] for batch in lumen_etl.read(site.folder / "extract", 2, 59, tables="events"))
    assert events["event_id"].to_list() == [row["event_id"] for row in oracle.of_chain(chain, last=59)]

    members = {row["contract_id"] for row in site.query("select contract_id from lumen.members")}
    assert (TOKEN in members, USDC in members) == (True, False)
    (batch,) = lumen_etl.read(lake, 20, 59, tables="transfers", contracts=members)
    stored = [row["event_id"] for row in site.rows("transfers") if row["ledger"] >= 20]
    assert stored == batch["transfers"]["event_id"].to_list() != []
    assert (site.value("select max(ledger) from events"), site.table_status("transfers").gaps) == (3, Ranges())
