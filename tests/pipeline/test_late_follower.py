"""Retention drops history only after it has reached the latest tables and the subscriptions."""

from dataclasses import replace

import pytest

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.client import ApiError, SqliteSink
from lumen_etl.pipeline.plan import gap_jobs
from lumen_etl.plugin import latest
from lumen_etl.store.postgres.database import Lock, connect
from lumen_etl.store.retention import pruning
from lumen_etl.store.retention.policy import Retention
from lumen_etl.testing import Chain, DevRpc, account, contract, transaction, transfer, write, write_lake
from lumen_plugins.transfers import transfers
from tests.api.test_feed import drain, page
from tests.cli.test_commands import BLOCKED
from tests.client.test_client import Store, keep
from tests.pipeline.test_follower import catch_up, following
from tests.store.test_missing_ledgers import of, rows_and_notices
from tests.support.feeds import LAST, A, B, as_moves, client_of, lean, moves, want
from tests.support.harness import wait_until
from tests.support.receivers import TRANSFERS, dispatching, reached

TOKEN, ALICE, BOB = contract("token"), account("alice"), account("bob")


def enforce(site, newest, grace=3600):
    """Keeps 20 ledgers, and returns the floor."""
    with connect(site.url) as connection:
        Retention(20, 20, grace, site.catalog.everything).enforce(connection, newest)
    return site.value("select retention_floor from lumen.progress")


def test_a_late_follower_misses_no_balance_and_no_webhook(site, receiver):
    def pay(amount):
        chain.close(transaction(transfer(TOKEN, ALICE, BOB, amount), write(TOKEN, ["Balance", BOB], amount)))

    def has_reached(ledger):
        return site.value("select follower_next from lumen.progress") == ledger + 1

    chain = Chain()
    pay(1)
    site.options |= {"retention_ledgers": 10, "poll_interval_secs": 0.05, "webhook_allow_private_targets": "loopback"}
    with DevRpc(chain) as rpc, site.api() as api, client_of(api, site.new_key()) as client:
        with site.background("follow", "--rpc", rpc.url):
            wait_until(lambda: has_reached(2))
        client.create_webhook(f"{receiver.url}/a", **TRANSFERS)
        pay(7)
        chain.close_empty(60)
        with site.background("follow", "--rpc", rpc.url):
            wait_until(lambda: has_reached(chain.latest))
            assert site.value("select amount from balances") == 7
            wait_until(lambda: site.value("select count(overtaken_at) from lumen.subscription_cursors"))
            with dispatching(site):
                assert as_moves(receiver.wait("a", 1)) == [(3, TOKEN, ALICE, BOB, 7)]
                wait_until(lambda: chain.close() and not site.rows("transfers"), pause=0.3)
        assert site.value("select amount from balances") == 7
        assert (api.get("/health").json()["holes"], len(receiver.bodies("a"))) == ([], 1)


def test_a_restart_after_a_backfill_of_pruned_ledgers_wants_no_others_again(site, chain, lake):
    lean(site).load(lake, 2, 98)
    site.query("update lumen.progress set follower_next = 99")
    assert enforce(site, 98) == 60
    site.load(lake, 5, 8)
    with DevRpc(chain) as rpc, following(site, rpc, start_ledger=2, retention_ledgers=20):
        catch_up(site, chain)
    assert site.table_status("events").wanted_for(()) == Ranges([(5, 8), (60, 99)])


def test_a_backfill_leaves_no_gap_where_retention_prunes_as_it_starts(site, moves_lake):
    site.load(moves_lake, 2, 19)
    with connect(site.url) as blocker:
        blocker.execute("select pg_advisory_lock(%s, 0)", [Lock.BACKFILL.value])
        backfill = site.start("backfill", "--lake", moves_lake, "--from", 2, "--to", 25)
        wait_until(lambda: site.value(BLOCKED))
        assert enforce(site, 39) == 20
    assert backfill.wait(120) == 0, backfill.log()
    events = site.table_status("events")
    assert (events.states.held, events.gaps) == (Ranges([(2, 25)]), Ranges())


def test_retention_waits_for_a_subscription_only_through_its_grace(site, hooks, receiver, moves_lake):
    hooks.create_webhook(f"{receiver.url}/a", **TRANSFERS)
    site.load(moves_lake, 20, LAST)
    assert enforce(site, LAST) == 20
    site.query("update lumen.subscription_cursors set overtaken_at = overtaken_at - interval '2 hours'")
    assert enforce(site, LAST) == 60
    with dispatching(site):
        notice, *rows = receiver.wait("a", 1 + len(moves(60)))
    assert (notice["reason"], notice["from_ledger"], notice["to_ledger"]) == ("pruned", 20, 59)
    assert as_moves(rows) == moves(60)


def test_a_gap_outlives_retention_and_its_rows_still_reach_a_subscription(site, hooks, receiver, moves_lake):
    hook = hooks.create_webhook(f"{receiver.url}/a", **TRANSFERS)
    want(site, 20, 39)
    site.load(moves_lake, 40, LAST)
    assert enforce(site, LAST) == 20
    with dispatching(site, webhook_tick_secs=0.1):
        reached(hooks, hook, LAST + 1)
    assert enforce(site, LAST) == 60
    assert site.table_status("events").gaps == Ranges([(20, 39)])
    assert as_moves(drain(hooks.api)[0]) == moves(60)

    with site.pipeline(lake_url=str(moves_lake)) as pipeline:
        for job in gap_jobs(pipeline.prepare_database(), Span(20, 39), site.catalog.everything):
            pipeline.run(job)
    enforce(site, LAST)
    with dispatching(site):
        rows, notices = rows_and_notices(receiver.wait("a", len(moves(20)) + 2))
    assert (rows, notices) == (moves(40) + moves(20, 39), [("feed.skipped", 20, 39), ("feed.rewind", 20, 39)])
    enforce(site, LAST)
    assert (as_moves(site.rows("transfers")), site.table_status("events").known) == (moves(60), Ranges([(60, LAST)]))


def test_rows_that_arrive_as_retention_begins_wait_for_their_subscription(
    site, hooks, receiver, moves_lake, monkeypatch
):
    hook, prune = hooks.create_webhook(f"{receiver.url}/a", **TRANSFERS), pruning.prune
    site.load(moves_lake, 40, LAST)
    with dispatching(site):
        reached(hooks, hook, LAST + 1)

    def after_a_backfill(*arguments, **options):
        site.load(moves_lake, 20, 39)
        prune(*arguments, **options)

    monkeypatch.setattr(pruning, "prune", after_a_backfill)
    enforce(site, LAST)
    assert as_moves(site.rows("transfers")) == moves(20)


@pytest.mark.parametrize("is_loaded", [True, False])
def test_ledgers_that_a_plugin_missed_are_read_again_for_its_latest_table(site, moves_lake, is_loaded):
    by_amount = latest("by_amount", of=transfers, key="amount")
    site.install(transfers, by_amount)
    site.load(moves_lake, 2, 19)
    site.load(moves_lake, 20, 39, tables=["events"])
    site.load(moves_lake, 40, LAST)
    if not is_loaded:
        site.install()
    with site.api() as api:
        cursor = drain(api, path="/v1/tables/events/rows")[1]["next_cursor"]
        assert enforce(site, LAST) == 60
        assert site.table_status("events").gaps == Ranges([(20, 39)] if is_loaded else [])
        with site.pipeline(lake_url=str(moves_lake)) as pipeline:
            for job in gap_jobs(pipeline.prepare_database(), Span(2, 59), site.catalog.everything):
                pipeline.run(job)
        assert page(api, cursor, "/v1/tables/events/rows")["rewind"] is None
    expected = moves() if is_loaded else moves(2, 19) + moves(40)
    assert {row["amount"] for row in site.rows("by_amount")} == {move[4] for move in expected}


def test_a_new_or_stale_table_makes_retention_keep_nothing_wanted(site, moves_lake):
    site.install(transfers)
    site.load(moves_lake, 2, 59)
    site.install(replace(transfers, version=transfers.version + 1), replace(transfers, name="more_transfers"))
    site.load(moves_lake, 60, LAST)
    assert enforce(site, LAST) == 60
    assert site.table_status("events").known == Ranges([(60, LAST)])


def test_a_contract_added_to_pruned_ledgers_reaches_webhooks_and_rolls_back_no_sink(site, receiver, moves_lake):
    site.options["webhook_allow_private_targets"] = "loopback"
    lean(site).load(moves_lake, 20, LAST, contracts=[A])
    with site.api() as api, client_of(api, site.new_key()) as client, dispatching(site):
        hook, cursor = client.create_webhook(f"{receiver.url}/a", since="20", **TRANSFERS), drain(api)[1]["next_cursor"]
        reached(client, hook, LAST + 1)
        assert enforce(site, LAST) == 60
        site.load(moves_lake, 20, 39, contracts=[B])
        expected = of(A, 20) + of(B, 20, 39)
        assert rows_and_notices(receiver.wait("a", len(expected))) == (expected, [])
        assert page(api, cursor)["rewind"] is None


def test_a_rewind_into_pruned_ledgers_deletes_nothing_from_a_sink(site, moves_lake, changed_lake):
    lean(site).load(moves_lake, 2, LAST)
    store = Store(SqliteSink, site)
    with site.api() as api, client_of(api) as client:
        client.consume(keep, table="transfers", sink=store.sink(), tail=False)
        site.load(changed_lake, 20, 39, force=True)
        enforce(site, LAST)
        with pytest.raises(ApiError, match="ledger 27 have changed, and retention has dropped"):
            client.consume(keep, table="transfers", sink=store.sink(), tail=False)
    assert store.moves == moves()


def test_a_rebuild_names_the_backfill_that_redoes_a_latest_tables_pruned_rows(site, tmp_path):
    chain = Chain()
    chain.close(write(TOKEN, ["Balance", ALICE], 1), write(TOKEN, ["Bal", BOB], 2))
    chain.close_empty(LAST - 2)
    site.load(lake := write_lake(chain, tmp_path), 2, LAST)
    enforce(site, LAST)
    site.options |= {"balance_key_symbol": "Bal", "retention_ledgers": 20}
    assert "balances keeps its earlier rows from ledgers 2-59" in site.command("rebuild")
    assert "then retention drops them" in site.command("backfill", "--lake", lake, "--from", 2, "--to", 59)
    assert site.query("select holder, amount from balances") == [{"holder": BOB, "amount": 2}]
