"""Backfills spread over worker processes."""

import re

from lumen_etl.store.postgres.database import Lock, connect
from lumen_etl.testing import LakeReplay, write_lake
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
