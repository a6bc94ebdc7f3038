"""A snapshot plus the later ledgers gives the latest tables of the whole history, whatever the order."""

import random
import threading
from itertools import pairwise

import pytest

from lumen_etl.chain.ranges import Span
from lumen_etl.pipeline.follow.follower import Follower
from lumen_etl.pipeline.snapshot.loader import load_snapshot
from lumen_etl.pipeline.verify import derived_data
from lumen_etl.pipeline.verify.verifier import Verifier
from lumen_etl.store.retention.policy import Retention
from lumen_etl.store.snapshots.publication import Publication
from lumen_etl.testing import Chain, DevRpc, remove, write, write_archive, write_lake
from tests.support.harness import wait_until
from tests.support.snapshots import (
    CHECKPOINTS,
    HOLDERS,
    LAST,
    LATEST_TABLES,
    TOKENS,
    leftovers,
    present_values,
    take_snapshot,
    whole_rows,
)


def pieces(rng, first, last, count):
    cuts = [first, *sorted(rng.sample(range(first + 1, last + 1), count - 1)), last + 1]
    return [(start, end - 1) for start, end in pairwise(cuts)]


def index_latest_tables(site):
    """Gives each table an index of the user's, so that it is seeded in place."""
    with site.pipeline() as pipeline:
        pipeline.prepare_database()
    for name in LATEST_TABLES:
        site.query(f"create index users_{name} on lumen_rows.{name} (created_at)")


def damage(site):
    with site.pipeline() as pipeline:
        connection, verifier = pipeline.prepare_database(), Verifier(pipeline, against_chain=False)
        found = [verifier.check(segment).by_table for segment in verifier.segments(Span(2, LAST))]
        return list(filter(None, [*found, derived_data.check_totals(connection)]))


@pytest.mark.parametrize("seed", range(6))
def test_any_order_gives_the_tables_of_the_whole_history(world, seed):
    rng, given = random.Random(seed), world(seed % 2)
    site, checkpoint = given.empty_site(), rng.choice(CHECKPOINTS)
    if seed % 3 == 2:
        index_latest_tables(site)
    older = pieces(rng, 2, checkpoint, 3)
    rng.shuffle(older)
    steps = [*pieces(rng, checkpoint + 1, LAST, 2), older.pop(), checkpoint, rng.choice(CHECKPOINTS)]
    rng.shuffle(steps)
    for step in steps:
        if isinstance(step, int):
            take_snapshot(site, given.archive, step)
        else:
            assert not site.load(given.lake, *step).problems
    expected = present_values(given.whole)
    assert all(expected.values())
    assert present_values(site) == expected
    assert not damage(site)
    for step in older:
        site.load(given.lake, *step)
        assert present_values(site) == expected
    assert whole_rows(site) == whole_rows(given.whole)
    assert not leftovers(site)


def test_a_snapshot_changes_nothing_where_all_history_is_stored(world):
    given = world()
    site = given.empty_site()
    site.load(given.lake, 2, LAST)
    before = site.dump()
    take_snapshot(site, given.archive, 63)
    assert site.dump() == before


def test_a_snapshot_invents_no_history(world):
    given = world()
    site = given.empty_site()
    take_snapshot(site, given.archive)
    appended = site.query("select name from lumen.tables where declaration->>'latest_of' is null")
    assert {site.value(f"select count(*) from lumen_rows.{row['name']}") for row in appended} == {0}
    assert site.value("select (select count(*) from lumen.coverage) + (select count(*) from lumen.rewinds)") == 0
    assert site.value("select count(*) from pg_indexes where indexname like 'balances$_'") == 5


def test_snapshots_of_single_contracts_and_of_all_commute(world):
    given, (gold, silver) = world(), TOKENS
    site = given.empty_site()
    site.load(given.lake, 2, 30)
    take_snapshot(site, given.archive, 127, [gold])
    site.load(given.lake, 128, LAST, contracts=[gold])
    assert present_values(site, [gold]) == present_values(given.whole, [gold])
    take_snapshot(site, given.archive, 63)
    assert present_values(site, [gold]) == present_values(given.whole, [gold])
    site.load(given.lake, 64, LAST, contracts=[silver])
    assert present_values(site, TOKENS) == present_values(given.whole, TOKENS)
    assert not damage(site)


@pytest.mark.parametrize("is_in_place", [False, True])
def test_ledgers_that_are_stored_while_it_loads_are_kept(world, monkeypatch, is_in_place):
    given, publish = world(), Publication.publish
    site = given.empty_site()
    if is_in_place:
        index_latest_tables(site)
    site.load(given.lake, 50, 58)

    def publish_after_writes(publication, on_publish):
        with site.pipeline(lake_url=str(given.lake)) as pipeline:
            pipeline.is_following = True
            site.run(pipeline, 59, 99)
            site.run(pipeline, 100, LAST)
        publish(publication, on_publish)

    monkeypatch.setattr(Publication, "publish", publish_after_writes)
    take_snapshot(site, given.archive, 63)
    assert present_values(site) == present_values(given.whole)
    assert not damage(site)


@pytest.mark.parametrize("is_snapshot_first", [True, False])
def test_the_follower_wants_the_ledgers_since_the_checkpoint(world, is_snapshot_first):
    given, stop = world(), threading.Event()
    site = given.empty_site()
    if is_snapshot_first:
        take_snapshot(site, given.archive)
    with DevRpc(given.chain) as rpc, site.pipeline(rpc_url=rpc.url) as pipeline:
        follower = threading.Thread(target=Follower(pipeline, stop, lambda ledger: None).run)
        follower.start()
        try:
            wait_until(lambda: site.value("select follower_next from lumen.progress") == LAST + 1)
            take_snapshot(site, given.archive)
        finally:
            stop.set()
            follower.join()
    assert list(site.table_status("balances").gaps) == [(128, LAST - 1)]


@pytest.mark.parametrize("is_snapshot_first", [True, False])
def test_a_rewrite_that_removes_a_change_brings_the_seed_back(world, tmp_path, is_snapshot_first):
    def chain_with(*late):
        chain = Chain(archive=True)
        chain.close(*(write(TOKENS[0], ["Balance", holder], 5, created=True) for holder in HOLDERS[:2]))
        chain.close_empty(64)
        chain.close(*late)
        return chain

    right = chain_with()
    wrong = chain_with(write(TOKENS[0], ["Balance", HOLDERS[0]], 9), remove(TOKENS[0], ["Balance", HOLDERS[1]]))
    site, archive = world().empty_site(), write_archive(right, tmp_path / "archive")
    if is_snapshot_first:
        take_snapshot(site, archive)
    site.load(write_lake(wrong, tmp_path / "wrong"), 64, 67)
    take_snapshot(site, archive)
    assert {row["amount"] for row in site.rows("balances")} == {9, None}
    site.query("delete from lumen.ledgers where sequence = 67")  # The two ledgers' hashes differ.
    site.load(write_lake(right, tmp_path / "right"), 64, 67, force=True)
    assert [(row["ledger"], row["amount"]) for row in site.rows("balances")] == [(2, 5), (2, 5)]
    assert not damage(site)


def test_seeds_survive_forced_backfills_and_retention(world):
    given = world()
    site = given.empty_site()
    take_snapshot(site, given.archive, 63)
    site.load(given.lake, 40, LAST)
    site.load(given.lake, 40, LAST, force=True)
    with site.pipeline() as pipeline:
        Retention(10, 100).enforce(pipeline.prepare_database(), LAST)
    assert present_values(site) == present_values(given.whole)
    site.load(given.lake, 5, 20)
    assert present_values(site) == present_values(given.whole)
    assert not damage(site)


def test_a_key_whose_tombstone_retention_dropped_does_not_come_back(world, built_in):
    given = world()
    site = given.empty_site()
    site.load(given.lake, 2, LAST)
    lifetimes = {item.name: item.lifetime for item in built_in if getattr(item, "lifetime", None)}
    with site.pipeline(history_archive_url=str(given.archive)) as pipeline:
        Retention(5, 100, lifetimes=lifetimes).enforce(pipeline.prepare_database(), LAST)
        assert len(site.rows("balances")) < len(given.whole.rows("balances"))
        load_snapshot(pipeline, 63)
    assert present_values(site) == present_values(given.whole)
