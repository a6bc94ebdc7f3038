"""The directory of the locators makes a search read less, and never makes it miss a ledger."""

import random
from collections import defaultdict
from contextlib import closing

import numpy as np
import pytest

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.store.audit import directory_audit
from lumen_etl.store.coverage.records import ALL_LEDGERS
from lumen_etl.store.locators import directory_upkeep, locator_index
from lumen_etl.store.locators.directory_upkeep import update_directory
from lumen_etl.store.locators.locator_entries import PendingEntries
from lumen_etl.store.locators.locator_index import BUCKET_BITS, HASH_BITS, KEY_SHIFT, TRANSACTIONS, LocatorKey
from lumen_etl.store.postgres.database import Lock, connect, scalar
from lumen_etl.store.schema.declarations import declare_tables
from lumen_etl.store.schema.tables import EVENTS
from lumen_etl.testing import DevRpc, write_lake
from tests.support.harness import simulated_chain, wait_until

SIZE, GROUP = 10, 640
FILLER, ABSENT, LATE = (LocatorKey(TRANSACTIONS, number << 40) for number in (1, 2, 3))  # All are in the first bucket.


@pytest.fixture
def connection(site, monkeypatch):
    monkeypatch.setattr(directory_upkeep, "_BUCKETS_PER_STEP", 2048)
    with connect(site.url) as connection:
        declare_tables(connection, [EVENTS])
        for ledger in range(0, 150 * SIZE, SIZE):
            store(connection, ledger, FILLER)
        yield connection


def store(connection, ledger, key):
    with closing(PendingEntries(ledger - ledger % SIZE)) as pending, connection.transaction():
        pending.add({TRANSACTIONS: np.array([key.hash >> KEY_SHIFT << KEY_SHIFT | ledger % SIZE])})
        pending.store(connection, replace=False)


def located(connection, key, span=ALL_LEDGERS):
    return [ledger for _, ledgers in locator_index.locate(connection, [[key]], span, SIZE) for ledger in ledgers]


def update(connection, *within):
    return [group.first for group in update_directory(connection, SIZE, *within)]


def test_searches_find_every_ledger_whenever_the_directory_was_built(connection):
    rng, stored = random.Random(0), defaultdict(set)
    buckets = [0, 1, 2047, 2048, (1 << BUCKET_BITS) - 1]
    low_bits = HASH_BITS - BUCKET_BITS
    keys = [LocatorKey(TRANSACTIONS, rng.choice(buckets) << low_bits | rng.getrandbits(low_bits)) for _ in range(40)]
    builds = 0
    for _ in range(5):
        for _ in range(25):
            key, ledger = rng.choice(keys), rng.randrange(150 * SIZE)
            store(connection, ledger, key)
            stored[key].add(ledger)
        for builds_first in (False, True):
            builds += len(update(connection)) if builds_first else 0
            for key in keys:
                span = Span(rng.randrange(300), rng.randrange(900, 1600))
                inside = sorted(ledger for ledger in stored[key] if span.first <= ledger <= span.last)
                assert located(connection, key, span) == inside[::-1]
                starts = (ledger - ledger % SIZE for ledger in stored[key])
                oldest = min((start for start in starts if span.first <= start <= span.last), default=None)
                assert locator_index.oldest_segment(connection, key, span, SIZE) == oldest
    assert builds > 3


def test_a_search_for_an_absent_value_reads_only_the_newest_locators(connection):
    def rows_read():
        query = "select pg_stat_get_xact_tuples_fetched(indexrelid) from pg_index where indrelid = %s::regclass"
        with connection.transaction():
            connection.execute("set local enable_seqscan = off; set local enable_bitmapscan = off")
            before = scalar(connection, query, ["lumen.locators"])
            assert located(connection, ABSENT) == []
            return scalar(connection, query, ["lumen.locators"]) - before

    assert rows_read() >= 150
    assert (update(connection, Span(GROUP, GROUP)), update(connection), update(connection)) == ([640], [1280, 0], [])
    assert rows_read() < 20


def test_a_write_that_commits_during_a_build_is_found(site, connection, monkeypatch):
    set_listing = directory_upkeep._set_listing
    with connect(site.url) as writer:
        writer.execute("begin")
        store(writer, 5, LATE)

        def after_committing(*arguments):
            writer.commit()
            set_listing(*arguments)

        monkeypatch.setattr(directory_upkeep, "_set_listing", after_committing)
        assert update(connection, Span(0, 0)) == [0]
    assert located(connection, LATE) == [5]
    assert Ranges(locator_index._parts_to_search(connection, LATE, Span(0, GROUP - 1), SIZE)) == Ranges([(0, 9)])


@pytest.mark.parametrize("damage", ["fingerprints = '{}'", "slot = slot + 1"])
def test_a_damaged_directory_is_found_and_then_hides_nothing(connection, damage):
    store(connection, GROUP + 5, LATE)
    update(connection)
    store(connection, 7, LATE)  # A segment that is written after the build is not listed, and so is not damage.
    assert directory_audit.damaged_groups(connection, SIZE, ALL_LEDGERS) == []
    connection.execute(f"update lumen.locator_directory set {damage} where first_segment = {GROUP}")
    assert located(connection, LATE) == [7]
    assert directory_audit.damaged_groups(connection, SIZE, Span(2, GROUP - 1)) == []
    (found,) = directory_audit.damaged_groups(connection, SIZE, ALL_LEDGERS)
    assert found == (TRANSACTIONS, Span(GROUP, 2 * GROUP - 1))
    directory_audit.unlist(connection, *found)
    assert located(connection, LATE) == [GROUP + 5, 7]
    assert directory_audit.damaged_groups(connection, SIZE, ALL_LEDGERS) == []


def test_only_one_session_builds(site, connection):
    with connect(site.url) as other:
        other.execute("select pg_advisory_lock(%s, 0)", [Lock.DIRECTORY.value])
        assert update(connection) == []


def test_a_group_whose_locators_are_gone_is_dropped_and_can_be_stored_again(connection):
    update(connection)
    for segment in range(0, GROUP, SIZE):
        locator_index.delete(connection, TRANSACTIONS, segment)
    assert (update(connection), update(connection)) == ([0], [])
    assert scalar(connection, "select min(first_segment) from lumen.locator_directory") == GROUP
    store(connection, 5, LATE)
    assert located(connection, LATE) == [5]


def test_a_backfill_builds_its_own_groups_and_the_follower_starts_on_the_others(site, connection):
    site.options["partition_ledgers"], chain = SIZE, simulated_chain(4)

    def groups():
        query = "select distinct segment / %s * %s as first from lumen.locator_writes where listed_writes >= 0"
        return {row["first"] for row in site.query(query, GROUP, GROUP)}

    site.command("backfill", "--lake", write_lake(chain, site.folder / "lake"), "--from", 2, "--to", 3)
    assert groups() == {0}
    site.query("delete from lumen.locator_directory")
    assert f"directory of {TRANSACTIONS}: bad in ledgers 0-639" in site.command("verify", status=1)
    assert "Repaired the directory" in site.command("verify", "--repair")
    assert not groups()
    with DevRpc(chain) as rpc, site.background("follow", "--rpc", rpc.url, start_ledger=4):
        wait_until(lambda: 1280 in groups())
