"""Latest tables fill and merge in steps, beside other writers and through crashes, and say what they lack."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.errors import StoreError
from lumen_etl.pipeline.plan import gap_jobs
from lumen_etl.plugin import latest
from lumen_etl.store.postgres.database import connect
from lumen_etl.store.retention import pruning
from lumen_etl.store.schema import latest_indexes
from lumen_etl.store.write import latest_share, merging
from lumen_etl.testing import Chain, DevRpc, account, contract, transfer, write_lake
from lumen_plugins.transfers import transfers
from tests.pipeline.test_follower import catch_up, following
from tests.support.harness import wait_until

TOKENS = [contract("a"), contract("b")]
newest = latest("newest", of=transfers, key="to_addr")


def payments(history, last=59):
    """Histories have the same headers and different payments: a ledger, token, recipient and amount for each."""
    rng = random.Random(history)
    return [
        (ledger, token, account(str(rng.randrange(25))), rng.randrange(1000))
        for ledger in range(2, last + 1)
        for token in TOKENS[: rng.randrange(3)]
    ]


def chain_of(history, last=59):
    chain, paid = Chain(), payments(history, last)
    for ledger in range(2, last + 1):
        chain.close(*(transfer(token, account("payer"), to, amount) for at, token, to, amount in paid if at == ledger))
    return chain


def expected(paid):
    return {to: (ledger, amount) for ledger, _, to, amount in paid}


def stored(site, table="newest"):
    return {row["to_addr"]: (row["ledger"], row["amount"]) for row in site.rows(table)}


def indexed_columns(site):
    rows = site.query("select indexdef from pg_indexes where (schemaname, tablename) = ('lumen_rows', 'newest')")
    return sorted(row["indexdef"].split("(")[1].split(")")[0] for row in rows)


@pytest.fixture(scope="module")
def lakes(tmp_path_factory):
    return [write_lake(chain_of(history), tmp_path_factory.mktemp("lake")) for history in range(2)]


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(merging, "_KEYS_PER_STEP", 3)
    monkeypatch.setattr(merging, "_ROWS_PER_SHARD", 4)
    monkeypatch.setattr(merging, "_MAX_SHARDS", 3)
    monkeypatch.setattr(latest_share, "_MAX_ROWS_MERGED_AT_ONCE", 6)


def test_a_latest_table_that_is_filling_says_so_and_holds_nobody_up(site, lakes, monkeypatch):
    site.install(transfers)
    site.load(lakes[0], 2, 59)
    site.install(transfers, newest)
    is_paused, go_on, stage = threading.Event(), threading.Event(), merging._Merge._stage

    def slow_scan(merge, *arguments):
        if merge._entry.scope.span == Span(20, 39):
            is_paused.set()
            assert go_on.wait(60)
        return stage(merge, *arguments)

    monkeypatch.setattr(merging._Merge, "_stage", slow_scan)
    with DevRpc(chain := chain_of(0, 62)) as rpc, site.api() as api, following(site, rpc, start_ledger=60):
        try:
            assert is_paused.wait(60)
            catch_up(site, chain)
            assert stored(site) == expected(paid for paid in payments(0, 62) if paid[0] >= 40)
            assert site.table_status("newest").states.filling == Ranges([(2, 39)])
            assert api.get("/tables/newest").headers["x-lumen-complete"] == "false"
            assert api.get("/tables/transfers", params={"limit": 1000}).headers["x-lumen-complete"] == "true"
            with connect(site.url) as connection:
                pruning.prune(connection, 60, 20)
            assert site.table_status("transfers").states.held == Ranges([(2, 39), (60, 62)])
        finally:
            go_on.set()
        wait_until(lambda: not site.table_status("newest").gaps)
    assert stored(site) == expected(payments(0, 62))


def test_a_merge_that_fails_halfway_is_a_gap_that_the_next_run_fills(site, lakes):
    site.install(transfers, newest)
    site.load(lakes[0], 2, 39)
    before = stored(site)
    site.query(
        """create sequence steps;
           create function crash() returns trigger language plpgsql as
           $$ begin if nextval('steps') = 3 then perform pg_terminate_backend(pg_backend_pid()); end if;
              return null; end $$;
           create trigger crash after insert on lumen_rows.newest execute function crash()"""
    )
    with pytest.raises(StoreError, match="terminating connection"):
        site.load(lakes[1], 20, 39, force=True)
    after = expected([*payments(0, 19), *(paid for paid in payments(1, 39) if paid[0] >= 20)])
    assert stored(site) not in (before, after)
    assert (site.table_status("transfers").gaps, site.table_status("newest").gaps) == (Ranges(), Ranges([(20, 39)]))
    with site.pipeline() as pipeline:
        (job,) = gap_jobs(pipeline.prepare_database(), Span(20, 39), frozenset({"events", "transfers"}))
        pipeline.run(job)
    assert (stored(site), site.table_status("newest").gaps) == (after, Ranges())


def test_shards_stop_when_the_session_with_the_merge_lock_ends(site, lakes, monkeypatch):
    site.install(transfers, newest)
    stage, shards = merging._Merge._stage, []

    def end_the_session(merge, *arguments):
        shards.append(merge._shard.number)
        site.query(f"select pg_terminate_backend({merge._shard.lock_holder}, 10000)")
        return stage(merge, *arguments)

    monkeypatch.setattr(merging._Merge, "_stage", end_the_session)
    with pytest.raises(StoreError):
        site.load(lakes[0], 20, 39)
    monkeypatch.setattr(merging._Merge, "_stage", stage)
    assert (sorted(shards), stored(site), site.table_status("newest").gaps) == ([0, 1, 2], {}, Ranges([(20, 39)]))
    site.load(lakes[0], 2, 39)
    assert (stored(site), indexed_columns(site)) == (expected(payments(0, 39)), ["ledger", "to_addr"])


@pytest.mark.parametrize("is_in_use", [False, True])
def test_an_empty_table_is_indexed_after_it_is_filled_unless_a_query_is_using_it(site, lakes, monkeypatch, is_in_use):
    site.install(transfers, newest)
    stage, seen = merging._Merge._stage, []

    def look_first(merge, *arguments):
        seen.append(indexed_columns(site))
        return stage(merge, *arguments)

    monkeypatch.setattr(merging._Merge, "_stage", look_first)
    monkeypatch.setattr(latest_indexes, "build", lambda connection: {})  # It would restore a missing index.
    with site.pipeline(lake_url=str(lakes[0])) as pipeline, connect(site.url) as reader, reader.transaction():
        pipeline.prepare_database()
        reader.execute("table newest" if is_in_use else "select")
        site.run(pipeline, 20, 39)
    assert seen == [["ledger", "to_addr"] if is_in_use else ["to_addr"]] * 3
    assert indexed_columns(site) == ["ledger", "to_addr"]
    assert stored(site) == expected(paid for paid in payments(0, 39) if paid[0] >= 20)


def test_a_row_that_is_about_to_go_does_not_hide_an_older_one(site, tmp_path, monkeypatch):
    """Ledger 45's payment is rewritten away, and ledger 25's arrives after the merge has looked for a fallback."""
    lakes = []
    for number, ledgers in enumerate([(5, 25, 45), (5, 25)]):
        chain = Chain()
        for ledger in range(2, 50):
            chain.close(*[transfer(TOKENS[0], account("payer"), account("a"), ledger)] * (ledger in ledgers))
        lakes.append(write_lake(chain, tmp_path / str(number)))
    site.install(transfers, newest)
    site.load(lakes[0], 2, 19)
    site.load(lakes[0], 40, 49)
    step = merging._Merge._step

    def write_first(merge):
        monkeypatch.setattr(merging._Merge, "_step", step)
        with site.pipeline(lake_url=str(lakes[1])) as pipeline:
            pipeline.is_following = True
            site.run(pipeline, 20, 39)
        return step(merge)

    monkeypatch.setattr(merging._Merge, "_step", write_first)
    site.load(lakes[1], 40, 49, force=True)
    assert stored(site) == {account("a"): (25, 25)}


@pytest.mark.parametrize("seed", range(2))
def test_concurrent_writes_and_rewrites_leave_the_newest_row_of_each_key(site, lakes, seed):
    site.install(transfers, newest)
    site.load(lakes[0], 2, 3)
    rng = random.Random(seed)
    jobs = [
        (rng.choice(lakes), first, min(first + rng.randrange(25), 59), rng.sample(TOKENS, rng.randrange(2)))
        for first in rng.choices(range(2, 60), k=15)
    ]
    with ThreadPoolExecutor(3) as pool:
        reports = pool.map(lambda job: site.load(*job[:3], contracts=job[3], force=True), jobs)
        assert not [problem for report in reports for problem in report.problems]
    query = "select distinct on (to_addr) * from transfers order by to_addr, ledger desc, position desc"
    assert site.query("select * from newest order by to_addr") == site.query(query)
    assert not site.query("table lumen.unmerged")
