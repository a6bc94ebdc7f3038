from dataclasses import replace

import pytest
from psycopg.errors import LockNotAvailable

from lumen_etl.chain.ranges import Ranges
from lumen_etl.store.locators import locator_index
from lumen_etl.store.postgres.database import connect
from lumen_etl.store.retention.policy import Retention
from lumen_etl.store.retention.pruning import prune
from lumen_etl.store.schema import segments
from lumen_etl.testing.economy import POOL, USDC, XLM
from lumen_plugins.transfers import transfers
from tests.support.example_tables import ALL_TABLES, last_receipts


@pytest.mark.parametrize("floor", [60, 67])
def test_pruning_leaves_what_a_shorter_history_would_and_every_newest_state(site, new_site, lake, floor):
    shorter = new_site()
    for each, first in ((site, 2), (shorter, floor)):
        each.install(*ALL_TABLES)
        each.load(lake, first, 99)
    newest = site.dump()["last_receipts"]
    with connect(site.url) as connection:
        prune(connection, floor, 20)
    assert min(row["ledger"] for row in newest) < floor
    assert site.dump() == shorter.dump() | {"last_receipts": newest}
    for table in ("events", "storage_changes", "transfers"):
        assert site.table_status(table).complete == site.table_status(table).wanted["*"] == Ranges([(floor, 99)])
    assert site.value("select min(segment) from lumen.locators") == 60
    assert site.value("select min(sequence) from lumen.ledgers") == floor


def test_a_latest_table_keeps_its_pruned_keys_through_a_new_layout(site, lake):
    site.install(transfers, last_receipts)
    site.load(lake, 2, 99)
    with connect(site.url) as connection:
        prune(connection, 80, 20)
    before = site.rows("last_receipts")
    site.install(transfers, replace(last_receipts, indexes=(("amount",),)))
    site.load(lake, 80, 99)
    assert site.rows("last_receipts") == before


def test_a_rebuild_claims_nothing_that_is_pruned_under_it(site, lake):
    site.install()
    site.load(lake, 2, 59)
    site.install(transfers)
    with site.pipeline() as pipeline, connect(site.url) as connection:
        pipeline.on_progress = lambda *_: prune(connection, 40, 20)
        site.run(pipeline, 2, 59, tables=["transfers"])
    assert site.table_status("transfers").coverage.current("1") == Ranges([(40, 59)])


def test_pruning_waits_for_no_long_query(site, lake):
    site.load(lake, 2, 99)
    before = site.dump()
    with connect(site.url) as analyst, analyst.transaction(), connect(site.url) as connection:
        analyst.execute("select count(*) from events")
        with pytest.raises(LockNotAvailable):
            prune(connection, 60, 20)
    assert site.dump() == before


def test_a_users_view_on_a_segment_keeps_no_rows(site, lake):
    site.load(lake, 2, 59)
    with connect(site.url) as connection:
        connection.execute(f'create view mine as table lumen_rows."{segments.attached(connection, "events", 0)[0]}"')
        prune(connection, 40, 20)
    assert (site.query("table mine"), site.value("select min(ledger) from events")) == ([], 40)


@pytest.mark.parametrize("retention", [1, 50, 9_999, 10_000, 120_960])
def test_the_floor_keeps_what_was_asked_and_not_twice_that(retention):
    for newest in range(500_000, 520_000, 37):
        assert retention <= newest + 1 - Retention(retention, 10_000).floor(newest) < 2 * retention


def test_compacted_locators_find_the_same(site, lake):
    for contract in (XLM, USDC, POOL):  # A swap's transaction is then in three rows of one bucket.
        site.load(lake, 2, 19, contracts=[contract])
    assert site.query(
        "select bucket from lumen.locators where lookup = %s group by 1 having count(*) = 3", locator_index.TRANSACTIONS
    )
    with connect(site.url) as connection:
        locator_index.compact(connection, locator_index.TRANSACTIONS, 0)
        counts = site.query(
            "select count(*), count(distinct bucket) as buckets from lumen.locators where lookup = %s",
            locator_index.TRANSACTIONS,
        )
        assert counts[0]["count"] == counts[0]["buckets"]
    with site.api() as api:
        for row in site.query("select tx_hash, count(*) from events group by 1"):
            assert api.get(f"/transactions/{row['tx_hash']}/events").json()["count"] == row["count"]
