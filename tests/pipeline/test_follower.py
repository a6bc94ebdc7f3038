"""Following the dev network through every fault. Each test ends by comparing the tables with the chain."""

import logging
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from lumen_etl.chain.networks import Network
from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.errors import ChainError, ConfigError, ProtocolError, SourceError, StoreError
from lumen_etl.pipeline.follow.follower import Follower
from lumen_etl.sources import rpc as rpc_module
from lumen_etl.sources.rpc import RpcClient
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.cluster import Cluster
from lumen_etl.testing import Chain, DevRpc, account, contract, event, mint, transaction, write_lake
from lumen_etl.testing.economy import TOKEN, simulated_transactions
from lumen_etl.testing.rpc_server import FAULTS
from tests.support import oracle
from tests.support.example_tables import ALL_TABLES
from tests.support.feeds import lean
from tests.support.harness import Site, simulated_chain, wait_until

both_methods = pytest.mark.parametrize("method", ["ledgers", "events"])
both_versions = pytest.mark.parametrize("version", [23, 30])


@contextmanager
def following(site, rpc, method="auto", **options):
    """Yields the follower's future."""
    stop = threading.Event()
    options = {"rpc_url": rpc.url, "rpc_method": method, "start_ledger": 2, "poll_interval_secs": 0.02} | options
    with site.pipeline(**options) as pipeline, ThreadPoolExecutor(1) as pool:
        site.follower = pool.submit(Follower(pipeline, stop, lambda ledger: None).run)
        try:
            yield site.follower
        finally:
            stop.set()


def catch_up(site, chain):
    def reached():
        if site.follower.done():
            site.follower.result()
        try:
            return site.value("select follower_next from lumen.progress") == chain.latest + 1
        except StoreError:
            return False

    wait_until(reached)


def as_told(site, version, rows):
    """The expected events, without what `getEvents` did not tell."""
    entries = site.table_status("events").coverage.entries
    untold = Ranges.union(e.ledgers for e in entries if e.source == "rpc-events" and version >= 30)
    return [oracle.without_fee_outcome(row) if untold & Ranges.of([row["ledger"]]) else row for row in rows]


def assert_complete(site, chain, version=30, **selection):
    catch_up(site, chain)
    expected = oracle.of_chain(chain, **selection)
    assert site.rows("events") == as_told(site, version, expected)
    moves = [row["event_id"] for row in expected if row["event_name"] in ("transfer", "mint", "burn")]
    assert [row["event_id"] for row in site.rows("transfers")] == moves
    assert not site.table_status("events").gaps
    assert not site.table_status("transfers").gaps


def grow(chain, ledgers, pause=0.0):
    for _ in range(ledgers):
        chain.close(*simulated_transactions(chain.latest + 1))
        time.sleep(pause)


def minted(token=TOKEN, amount=1):
    return mint(token, account("holder"), amount)


@both_versions
@both_methods
def test_from_the_tip_ledger_by_ledger(site, method, version):
    chain = simulated_chain(17)
    with DevRpc(chain, version=version) as rpc, following(site, rpc, method, start_ledger=0):
        catch_up(site, chain)
        grow(chain, 6, pause=0.1)
        assert_complete(site, chain, version, first=18)


@pytest.mark.parametrize(("options", "source"), [({}, "rpc-events"), ({"state_indexing": True}, "rpc-ledgers")])
def test_auto_takes_events_unless_state_is_asked_for(site, chain, options, source):
    site.install(*ALL_TABLES)
    with DevRpc(chain) as rpc, following(site, rpc, contract_ids=[TOKEN], **options):
        assert_complete(site, chain, contracts={TOKEN})
    assert {entry.source for entry in site.table_status("events").coverage.entries} == {source}
    for table in ("storage_changes", "mint_records"):
        assert bool(site.table_status(table).coverage.entries) == bool(site.rows(table)) == bool(options)
        assert not site.table_status(table).gaps


def test_state_can_be_added_to_ledgers_read_without_it(site, new_site, chain, lake):
    with DevRpc(chain) as rpc:
        site.load(None, 2, 99, contracts=[TOKEN], rpc_url=rpc.url)
    assert site.load(lake, 2, 99, contracts=[TOKEN]).tables["events"].comparison == "identical"
    assert site.rows("storage_changes", "change_id") == oracle.of_chain(chain, oracle.changes)


@both_versions
def test_an_empty_scan_window_before_the_next_event(site, version):
    lean(site)
    chain = Chain()
    chain.close_empty(10_050)
    chain.close(minted())
    options = {"contract_ids": [TOKEN], "partition_ledgers": 10_000, "max_catchup_ledgers": 20_000}
    with DevRpc(chain, version=version) as rpc:
        with site.pipeline(rpc_url=rpc.url, **options) as pipeline:
            read = list(pipeline.sources.rpc_events.read(Scope(Span(2, chain.latest), frozenset([TOKEN]))))
        assert [ledger.header.sequence for ledger in read if len(ledger.records)] == [chain.latest]
        assert rpc.calls["getEvents"] == 2
        with following(site, rpc, **options):
            assert_complete(site, chain, version, first=chain.latest)
    assert site.table_status("events").complete == Ranges([(2, chain.latest)])


@both_versions
@pytest.mark.parametrize(
    "per_ledger", [3, 5, 23], ids=["page ends inside a ledger", "page ends with one", "ledger exceeds a page"]
)
def test_pages_and_ledgers_do_not_line_up(site, per_ledger, version):
    lean(site)
    chain = Chain()
    for _ in range(7):
        chain.close(transaction(*(minted(amount=amount) for amount in range(per_ledger))))
    with DevRpc(chain, version=version) as rpc, following(site, rpc, "events", page_size=5, max_catchup_ledgers=3):
        assert_complete(site, chain, version)


@both_versions
@both_methods
def test_sixty_contracts(site, method, version):
    lean(site)
    tokens, chain, rng = [contract(str(number)) for number in range(70)], Chain(), random.Random(0)
    for _ in range(10):
        chain.close(transaction(*map(minted, rng.sample(tokens, 50))))
    with DevRpc(chain, version=version) as rpc, following(site, rpc, method, contract_ids=tokens[:60], page_size=20):
        assert_complete(site, chain, version, contracts=set(tokens[:60]))
    assert site.value("select count(*) from lumen.contracts") == 60


@both_versions
@both_methods
def test_events_with_no_topics_with_five_and_from_the_host(site, method, version):
    chain = Chain()
    chain.close(event(TOKEN, []), event(TOKEN, [1, 2, 3, 4, 5]), event(TOKEN, ["executable_update"], system=True))
    with DevRpc(chain, version=version) as rpc, following(site, rpc, method, contract_ids=[TOKEN]):
        assert_complete(site, chain, version)


@both_versions
@both_methods
def test_a_start_below_retention_comes_from_the_lake(site, chain, lake, method, version):
    lean(site)
    with DevRpc(chain, retention=30, version=version) as rpc, following(site, rpc, method, lake_url=str(lake)):
        assert_complete(site, chain, version)
    by_source = {entry.source: entry.ledgers for entry in site.table_status("events").coverage.entries}
    assert by_source == {"lake": Ranges([(2, 69)]), f"rpc-{method}": Ranges([(70, 99)])}


@both_methods
def test_retention_overtakes_a_stopped_follower(site, tmp_path, method):
    chain = simulated_chain(10)
    with DevRpc(chain, retention=15) as rpc:
        with following(site, rpc, method):
            catch_up(site, chain)
        grow(chain, 40)
        with following(site, rpc, method, lake_url=str(write_lake(chain, tmp_path))):
            assert_complete(site, chain)


@both_versions
@both_methods
def test_retention_overtakes_a_read(site, chain, lake, method, version):
    lean(site)
    with (
        DevRpc(chain, version=version) as rpc,
        site.pipeline(rpc_url=rpc.url, rpc_method=method, lake_url=str(lake)) as pipeline,
    ):
        pipeline.sources.poll()
        rpc.retention = 30
        site.run(pipeline, 2, 99)
    assert site.rows("events") == as_told(site, version, oracle.of_chain(chain))


@both_versions
@both_methods
def test_a_range_with_no_source_is_a_gap(site, chain, method, version):
    lean(site)
    with DevRpc(chain, retention=30, version=version) as rpc, following(site, rpc, method):
        catch_up(site, chain)
    assert site.rows("events") == as_told(site, version, oracle.of_chain(chain, first=70))
    assert site.table_status("events").gaps == site.table_status("transfers").gaps == Ranges([(2, 69)])


def test_a_lake_that_lags_does_not_hold_up_the_tip(site, chain, tmp_path):
    short = write_lake(simulated_chain(30), tmp_path)
    with DevRpc(chain, retention=30) as rpc, following(site, rpc, lake_url=str(short)):
        catch_up(site, chain)
    assert site.table_status("events").gaps == Ranges([(32, 69)])


@both_versions
@both_methods
def test_nodes_that_disagree_on_the_tip(site, method, version):
    lean(site)
    chain = simulated_chain(10)
    with DevRpc(chain, version=version) as rpc:
        rpc.node_lags = [0, 3, 3, 1, 3]
        with following(site, rpc, method, page_size=4):
            grow(chain, 15, pause=0.1)
            assert_complete(site, chain, version)


@both_methods
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault(site, method, fault):
    lean(site)
    chain = simulated_chain(10)
    with DevRpc(chain) as rpc, following(site, rpc, method):
        catch_up(site, chain)
        rpc.fail_next(fault, method=f"get{method.title()}", times=1 if fault == "rate_limit" else 3)
        rpc.fail_next(fault, method="getHealth")
        grow(chain, 8)
        assert_complete(site, chain)
        assert not rpc.pending_faults


def test_retry_after_is_honoured(chain):
    with DevRpc(chain) as rpc:
        client = RpcClient([rpc.url])
        rpc.fail_next("rate_limit", method="getHealth")
        started = time.monotonic()
        assert client.health().latest_ledger == 99
        assert time.monotonic() - started >= 1
        assert rpc.calls["getHealth"] == 2


@both_versions
def test_get_ledgers_timing_out_above_ten_ledgers(site, version):
    lean(site)
    chain = simulated_chain(400)
    with DevRpc(chain, version=version) as rpc:
        rpc.slow_above_ledgers = 10
        with following(site, rpc, partition_ledgers=1000):
            assert_complete(site, chain, version)
        assert rpc.calls["getLedgers"] < 80  # It settles near the limit, and does not keep running into it.


def test_failover_keeps_keys_out_of_logs_and_errors(site, chain, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr(rpc_module, "_ATTEMPTS", 2)
    with DevRpc(chain) as broken, DevRpc(chain) as rpc:
        broken.fail_next("bad_gateway", times=1000)
        urls = [f"{broken.url}/v1/SECRETPATH?key=SECRETQUERY", rpc.url.replace("//", "//user:SECRETWORD@")]
        with following(site, rpc, rpc_url=urls, rpc_headers="X-Api-Key: SECRETHEADER"):
            assert_complete(site, chain)
        assert broken.calls.total() == 1
    with pytest.raises(SourceError) as failure:
        RpcClient(urls, attempts=2).health()
    assert "RPC server 1 got HTTP 502" in caplog.text
    assert "SECRET" not in caplog.text + str(failure.value) + repr(site.settings(rpc_url=urls))


def test_a_dead_second_server_does_not_hide_that_a_ledger_is_too_old(site, chain, lake, monkeypatch):
    monkeypatch.setattr(rpc_module, "_ATTEMPTS", 2)
    site.load(lake, 2, 10)
    with DevRpc(chain) as dead, DevRpc(chain, retention=30) as rpc:
        dead.fail_next("bad_gateway", times=1000)
        with following(site, rpc, rpc_url=[rpc.url, dead.url], lake_url=str(lake)):
            assert_complete(site, chain)


def test_a_start_beyond_the_tip_is_refused_and_not_remembered(site, chain):
    with DevRpc(chain) as rpc:
        with following(site, rpc, start_ledger=990) as follower, pytest.raises(ConfigError, match="has not closed yet"):
            follower.result(30)
        with following(site, rpc, start_ledger=90):
            assert_complete(site, chain, first=90)


def test_postgres_restarting(tmp_path):
    chain, cluster = simulated_chain(10), Cluster(tmp_path)
    with cluster.running(), DevRpc(chain) as rpc:
        site = Site(cluster.url("postgres"), tmp_path)
        with following(site, rpc):
            for crash in (False, True):
                catch_up(site, chain)
                grow(chain, 5)
                if crash:
                    os.kill(int((cluster.folder / "data/postmaster.pid").read_text().split()[0]), signal.SIGQUIT)
                cluster.stop()
                grow(chain, 5)
                cluster.ensure_running()
            assert_complete(site, chain)


def test_a_second_follower_stands_by(site):
    chain = simulated_chain(10)
    with DevRpc(chain) as first_rpc, DevRpc(chain) as second_rpc:
        first = following(site, first_rpc)
        first.__enter__()
        catch_up(site, chain)
        with following(site, second_rpc):
            grow(chain, 5, pause=0.1)
            catch_up(site, chain)
            assert set(second_rpc.calls) <= {"getNetwork"}
            first.__exit__(None, None, None)
            grow(chain, 5)
            assert_complete(site, chain)


def test_a_backfill_in_the_followers_own_segment(site, tmp_path):
    chain = simulated_chain(150)
    lake = write_lake(chain, tmp_path)
    site.options["partition_ledgers"] = 1000
    with DevRpc(chain) as rpc, following(site, rpc, start_ledger=0), ThreadPoolExecutor(1) as pool:
        catch_up(site, chain)
        backfill = pool.submit(site.load, lake, 2, 150)
        grow(chain, 10, pause=0.05)
        backfill.result()
        assert_complete(site, chain)


def test_another_network_is_refused(site, chain):
    with DevRpc(chain) as rpc, following(site, rpc):
        catch_up(site, chain)
    with DevRpc(simulated_chain(200, network=Network.named("testnet"))) as stranger:
        with pytest.raises(ChainError, match="not testnet"), following(site, stranger):
            pass
        with (
            following(site, stranger, network=chain.network.passphrase) as follower,
            pytest.raises(ChainError, match="is on testnet"),
        ):
            follower.result(30)


@both_methods
@pytest.mark.parametrize("while_stopped", [False, True])
@pytest.mark.parametrize("new_length", [3, 60], ids=["behind", "ahead"])
def test_a_reset_stops_the_follower_and_keeps_the_data(site, method, while_stopped, new_length):
    lean(site)
    chain = simulated_chain(30, first=20 if while_stopped else 2)
    reborn = simulated_chain(new_length, genesis_time=1_900_000_000)
    with DevRpc(chain) as rpc:
        with following(site, rpc, method, start_ledger=chain.first) as follower:
            catch_up(site, chain)
            if not while_stopped:
                rpc.replace_chain(reborn)
                follower.exception(30)
        if while_stopped:
            rpc.replace_chain(reborn)
            with following(site, rpc, method, start_ledger=0) as follower:
                follower.exception(30)
    with pytest.raises(ChainError, match="lumen-etl reset --yes"):
        follower.result()
    assert site.rows("events") == as_told(site, 30, oracle.of_chain(chain))


def test_an_unknown_tag_stops_at_that_ledger(site):
    chain = simulated_chain(9)
    original = chain.meta
    chain.meta = lambda sequence: (
        original(sequence)[:-4] + b"\0\0\0\1\0\0\0\x63" if sequence >= 8 else original(sequence)
    )
    with (
        DevRpc(chain) as rpc,
        following(site, rpc) as follower,
        pytest.raises(ProtocolError, match=r"ledger 8\b.*[Uu]pgrade lumen-etl"),
    ):
        follower.result(30)
    assert site.rows("events") == oracle.of_chain(chain, last=7)
