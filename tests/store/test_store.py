"""The same ledgers give the same tables, however they are loaded."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lumen_etl.chain.ranges import Ranges
from lumen_etl.errors import ChainError, ConfigError, StoreError
from lumen_etl.store.postgres.database import connect
from lumen_etl.store.write import loading, staging, writer
from lumen_etl.testing import Chain, account, transfer, write_lake
from lumen_etl.testing.economy import POOL, TOKEN, USDC, XLM
from tests.support import oracle
from tests.support.example_tables import ALL_TABLES


@pytest.fixture(params=["merge", "swap"])
def site(request, site, monkeypatch):
    """Runs a test both ways that new rows can replace old ones."""
    if request.param == "swap":
        monkeypatch.setattr(staging, "_MIN_ROWS_TO_SWAP", 1)
        monkeypatch.setattr(staging, "_BULK_ADVANTAGE", 10**6)
        monkeypatch.setattr(loading, "_BYTES_WORTH_A_CONNECTION", 8000)
        monkeypatch.setattr(writer, "_ROWS_WORTH_A_CONNECTION", 60)
    site.install(*ALL_TABLES)
    return site


@pytest.fixture(scope="module")
def unbroken(new_site, lake, chain):
    site = new_site()
    site.install(*ALL_TABLES)
    site.load(lake, 2, 99)
    assert site.rows("events") == oracle.of_chain(chain)
    assert [name for name, rows in site.dump().items() if not rows] == ["trades", "versions"]
    return site.dump()


@pytest.mark.parametrize("seed", range(2))
def test_any_order_of_ranges_and_contracts(site, lake, unbroken, seed):
    rng = random.Random(seed)
    for _ in range(8):
        first = rng.randint(2, 99)
        contracts = rng.sample([XLM, USDC, TOKEN, POOL], rng.randint(0, 2))
        report = site.load(
            lake, first, min(first + rng.randint(0, 30), 99), contracts=contracts, force=rng.random() < 0.5
        )
        assert not any(table.changed_at or table.error for table in report.tables.values())
    site.load(lake, 2, 99)
    assert site.dump() == unbroken


def test_one_contract_and_then_another(site, lake, chain, unbroken):
    site.load(lake, 2, 99, contracts=[POOL])
    assert site.rows("events") == oracle.of_chain(chain, contracts={POOL})
    coverage = site.table_status("transfers").coverage
    assert coverage.current("1", [POOL]) == Ranges([(2, 99)])
    assert not coverage.current("1", [POOL, USDC])
    assert not coverage.current("1")
    for contract in (USDC, TOKEN, XLM):
        site.load(lake, 2, 99, contracts=[contract])
    assert site.dump() == unbroken


def test_the_partition_size_does_not_matter(site, lake, unbroken):
    site.load(lake, 2, 99, partition_ledgers=33)
    assert site.dump() | {"summaries": None} == unbroken | {"summaries": None}


def test_redoing_part_of_a_partition(site, lake, unbroken):
    site.load(lake, 2, 99)
    assert site.load(lake, 2, 99).tables["events"].rows == 0
    site.query("update lumen_rows.events set event_name = 'damaged' where ledger = 26")
    assert site.load(lake, 25, 45, force=True).tables["events"].comparison == "identical"
    assert site.dump() == unbroken


def two_histories(folder):
    """The same headers with different events, as lakes made by different versions of stellar-core have."""
    lakes = []
    for name in ("old", "new"):
        chain = Chain()
        for sequence in range(2, 50):
            changed = name == "new" and sequence >= 27
            recipient = account(f"holder {sequence % 25}")
            chain.close(
                *(
                    []
                    if changed and sequence % 2 == 0
                    else [transfer(TOKEN, account("a"), recipient, sequence + changed)]
                )
            )
        lakes.append(write_lake(chain, folder / name))
    return lakes


def test_changed_content_is_reported_and_leaves_no_trace(site, new_site, tmp_path):
    old, new = two_histories(tmp_path)
    site.load(old, 2, 49)
    report = site.load(new, 2, 49, force=True)
    assert report.tables["events"].comparison == report.tables["transfers"].comparison == "changed at ledger 27"
    assert site.value("select min(ledger) from lumen.rewinds where table_name = 'events'") == 27
    fresh = new_site()
    fresh.install(*ALL_TABLES)
    fresh.load(new, 2, 49)
    assert site.dump() == fresh.dump()


def test_tables_left_out_of_a_change_become_stale(site, tmp_path):
    old, new = two_histories(tmp_path)
    site.load(old, 2, 49)
    site.load(new, 2, 49, force=True, tables=["events"])
    assert site.table_status("transfers").gaps == Ranges([(20, 49)])
    assert site.value("select amount from transfers where ledger = 27") == 27
    site.load(None, 2, 49, tables=["transfers"])
    assert site.value("select amount from transfers where ledger = 27") == 28
    assert not site.table_status("transfers").gaps


def test_writers_on_one_range_beside_a_reader(site, lake, unbroken):
    site.load(lake, 2, 39)
    expected, done = site.value("select count(*) from events"), threading.Event()

    def read():
        counts = set()
        with connect(site.url) as connection:
            while not done.is_set():
                counts.add(connection.execute("select count(*) from events where ledger < 40").fetchone()[0])
        return counts

    with ThreadPoolExecutor(4) as pool:
        reader = pool.submit(read)
        try:
            list(pool.map(lambda first: site.load(lake, first, 99, force=True), [2, 2, 30]))
        finally:
            done.set()
    assert reader.result() == {expected}
    assert site.dump() == unbroken


def test_a_long_query_blocks_no_write(site, lake, unbroken):
    site.load(lake, 2, 90)
    with connect(site.url) as analyst, analyst.transaction():
        analyst.execute("select count(*) from events")
        site.load(lake, 80, 99, force=True)
    assert site.dump() == unbroken


def test_a_failure_between_loading_and_publishing_leaves_nothing(site, lake, unbroken):
    site.load(lake, 2, 30)
    before = site.dump()
    site.query("alter table lumen.coverage add constraint trap check (upper(ledgers) < 35)")
    with pytest.raises(StoreError, match="trap"):
        site.load(lake, 2, 99)
    assert site.dump() == before
    site.query("alter table lumen.coverage drop constraint trap")
    site.load(lake, 2, 99)
    assert site.dump() == unbroken
    assert (
        site.value("select count(*) from pg_class where relkind = 'r' and relname ~ '[$]' and not relispartition") == 0
    )


def test_a_database_keeps_its_network_and_partition_size(new_site, lake):
    site = new_site()
    site.load(lake, 2, 3)
    with pytest.raises(ConfigError, match="fixed at 20"):
        site.load(lake, 2, 3, partition_ledgers=50)
    with pytest.raises(ChainError, match="not mainnet"):
        site.load(None, 2, 3, network="mainnet", tables=["transfers"])
    site.query("update lumen.alembic_version set version_num = '9999'")
    with pytest.raises(StoreError, match="newer lumen-etl"):
        site.load(lake, 2, 3)
