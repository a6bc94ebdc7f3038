"""SQL that is bounded by `ledger_closed_at` reads only the rows of those ledgers."""

import pytest

from lumen_etl.testing import Chain, DevRpc, account, transfer, write_lake
from lumen_etl.testing.economy import TOKEN
from tests.support.feeds import lean
from tests.support.harness import wait_until

PER_LEDGER = 60
TIME_INDEXES = "select oid::regclass::text as name from pg_class where relname like '%$t'"


@pytest.fixture(scope="module")
def busy_chain():
    chain = Chain()
    for _ in range(38):
        chain.close(*(transfer(TOKEN, account("ann"), account("bob"), amount) for amount in range(PER_LEDGER)))
    return chain


@pytest.fixture(scope="module")
def busy_lake(busy_chain, tmp_path_factory):
    return write_lake(busy_chain, tmp_path_factory.mktemp("lake"))


def rows_read(site, table, ledger):
    """How many rows PostgreSQL looks at to select one ledger's rows by their time."""
    closed_at = site.value("select closed_at from lumen.ledgers where sequence = %s", ledger)
    site.query("analyze")
    query = f"select * from {table} where ledger_closed_at between '{closed_at}' and '{closed_at}'"

    def scanned(node):
        own = node["Actual Rows"] + node.get("Rows Removed by Filter", 0) if "Relation Name" in node else 0
        return own + sum(map(scanned, node.get("Plans", [])))

    return scanned(site.value(f"explain (analyze, format json) {query}")[0]["Plan"])


def test_segments_that_are_loaded_whole_or_grow_slowly(site, busy_lake):
    lean(site)
    site.load(busy_lake, 2, 19)
    for first, last in (20, 20), (21, 39):
        site.load(busy_lake, first, last)
    for table in "transfers", "events":
        for ledger in 10, 30:
            assert rows_read(site, table, ledger) == site.value(f"select count(*) from {table} where ledger = {ledger}")


def test_the_follower_indexes_older_segments(site, busy_chain, busy_lake):
    site.load(busy_lake, 2, 38)
    indexes = site.query(TIME_INDEXES)
    site.query("drop index " + ", ".join(index["name"] for index in indexes))
    assert rows_read(site, "transfers", 10) == 37 * PER_LEDGER
    with DevRpc(busy_chain) as rpc, site.background("follow", "--rpc", rpc.url):
        wait_until(lambda: len(site.query(TIME_INDEXES)) >= len(indexes))
    assert rows_read(site, "transfers", 10) == PER_LEDGER
