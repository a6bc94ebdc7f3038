"""`--table`: only the chosen tables are stored, and everything says that the others are not indexed."""

import json

import pytest

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.errors import ConfigError
from lumen_etl.pipeline.plan import Job, gap_jobs
from lumen_etl.pipeline.verify.verifier import Verifier
from lumen_etl.store.coverage.gaps import record_wanted
from lumen_etl.store.coverage.records import ALL_LEDGERS
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.retention import pruning
from lumen_etl.testing import DevRpc
from lumen_etl.testing.economy import POOL, TOKEN, XLM
from tests.pipeline.test_follower import catch_up, following
from tests.support.dagster_states import partitions_in_state
from tests.support.harness import failure, simulated_chain

FIRST, LAST = 20, 59


@pytest.fixture(scope="module")
def whole(new_site, lake):
    site = new_site()
    site.load(lake, FIRST, LAST)
    return site


def stored_tables(site):
    return {row["table_name"] for row in site.query("select table_name from lumen.coverage")}


def fill_gaps(site, lake):
    with site.pipeline(lake_url=str(lake)) as pipeline:
        for job in gap_jobs(pipeline.prepare_database(), ALL_LEDGERS, pipeline.catalog.everything):
            assert not pipeline.run(job).problems


def test_a_backfill_of_one_table_is_honest_on_every_surface(site, lake, whole):
    site.command("backfill", "--lake", lake, "--from", FIRST, "--to", LAST, "--table", "swaps")
    assert site.rows("swaps") == whole.rows("swaps") != []
    assert stored_tables(site) == {"swaps", "pool_announcements", "pair_instances"}
    assert site.value("select count(*) from lumen.ledgers") <= len(site.rows("swaps")) + 4
    assert partitions_in_state(site, "swaps", "MATERIALIZED") == [20, 40]
    assert partitions_in_state(site, "events", "MATERIALIZED") == []

    status = json.loads(site.command("status", "--json"))
    assert status["attention"] == []
    assert status["tables"]["swaps"]["states"]["held"] == status["tables"]["events"]["states"]["unrequested"] != []
    assert "not indexed, because --table chose other tables" in " ".join(site.command("status").split())
    with site.api() as api:
        swaps, events = (api.get(f"/contracts/{POOL}/{name}") for name in ("swaps", "events"))
        assert (swaps.headers["x-lumen-complete"], events.headers["x-lumen-complete"]) == ("true", "false")
        swaps, events = (api.get(f"/v1/tables/{name}/rows").json() for name in ("swaps", "events"))
        assert (len(swaps["rows"]), events["rows"]) == (len(site.rows("swaps")), [])
        assert events["hole_reason"] == "unrequested"
        swap = site.rows("swaps")[0]
        assert failure(api.get(f"/events/{swap['event_id']}")) == (409, "not_indexed")
        activity = api.get(f"/accounts/{swap['sender']}/activity").json()
        assert swap["tx_hash"] in [row["tx_hash"] for row in activity["data"]]
        assert ("transfer" in activity["not_indexed"], "swap" in activity["not_indexed"]) == (True, False)

    site.query("update lumen.coverage set version = 'old' where table_name = 'swaps'")
    assert "give --extract, --lake or --rpc" in site.command("rebuild", status=1)
    site.command("rebuild", "--lake", lake)
    assert site.table_status("swaps").states.held == Ranges([(FIRST, LAST)])
    assert len(stored_tables(site)) == 3

    site.load(lake, FIRST, LAST)
    assert site.dump() == whole.dump()
    assert not site.query("select from lumen.rewinds where table_name = 'swaps'")


@pytest.mark.parametrize("table", ["transfers", "balance_changes"])
def test_a_table_gets_its_optional_inputs_although_other_details_are_not_read(site, lake, whole, table):
    with site.pipeline(lake_url=str(lake)) as pipeline:
        assert not pipeline.run(Job(Scope(Span(FIRST, LAST)), frozenset([table]), with_inputs=False)).problems
    assert site.rows(table) == whole.rows(table) != []


def test_an_unknown_table_is_refused(site, lake):
    with pytest.raises(ConfigError, match=r"there is no table swap; the tables are .*swaps"):
        site.load_only(["swap"], lake, FIRST, LAST)


def test_gaps_and_rebuilds_add_nothing_that_was_not_chosen(site, lake, whole):
    with site.pipeline(lake_url=str(lake)) as pipeline:
        connection = pipeline.prepare_database()
        record_wanted(connection, Scope(Span(2, LAST)), with_state=True, only=["events", "calls", "transfers"])
        pruning.prune(connection, FIRST, 20, pipeline.catalog.everything)  # Retention keeps unfilled gaps wanted.
        fill_gaps(site, lake)
        pruning.prune(connection, FIRST, 20, pipeline.catalog.everything)
        assert not pipeline.run(Job(Scope(ALL_LEDGERS), frozenset(site.catalog.appends), force=True)).problems
    assert stored_tables(site) == {"events", "calls", "transfers"}
    for name in stored_tables(site):
        assert site.rows(name) == whole.rows(name)
        assert not site.table_status(name).gaps
    site.load_only(["transactions"], lake, FIRST, LAST)
    assert not site.table_status("transfers").states.stale


def test_filters_add_up_in_tables_that_span_contracts(new_site, site, lake):
    expected, names = new_site(), ["transactions", "lifetimes", "transfers"]
    expected.load(lake, FIRST, LAST, contracts=[POOL, TOKEN, XLM])
    site.load_only(names, lake, FIRST, LAST, contracts=[POOL])
    site.load_only(names, lake, FIRST, LAST, contracts=[TOKEN])
    site.load(lake, FIRST, LAST, contracts=[XLM])
    for name in names:
        assert site.rows(name) == expected.rows(name)
        assert not site.table_status(name).gaps
    assert {row["contract_id"] for row in site.rows("events")} == {XLM}


def test_verify_finds_and_repairs_damage_without_storing_more(site, lake, whole):
    site.load_only(["transfers", "calls"], lake, FIRST, LAST)
    before = stored_tables(site)
    with site.pipeline(lake_url=str(lake)) as pipeline:
        pipeline.prepare_database()
        verifiers = [Verifier(pipeline, against_chain=flag) for flag in (False, True)]
        (segment, _) = verifiers[0].segments(ALL_LEDGERS)
        assert [verifier.check(segment).by_table for verifier in verifiers] == [[], []]
        moved, called = (site.rows(name)[0]["ledger"] for name in ("transfers", "calls"))
        site.query("update lumen_rows.transfers set amount = amount + 1 where ledger = %s", moved)
        site.query("update lumen_rows.calls set function = 'other' where ledger = %s", called)
        for verifier in verifiers:
            found = verifier.check(segment)
            assert dict(found.by_table) == {"transfers": Ranges.of([moved]), "calls": Ranges.of([called])}
        verifiers[1].repair(found)
    assert stored_tables(site) == before
    assert [site.rows(name) for name in ("transfers", "calls")] == [whole.rows(name) for name in ("transfers", "calls")]


def test_a_filtered_follower_reads_whole_ledgers_for_a_table_that_needs_them(site, whole):
    chain = simulated_chain(LAST)
    with DevRpc(chain) as rpc, following(site, rpc, contract_ids=[POOL], tables="calls,swaps", start_ledger=FIRST):
        catch_up(site, chain)
    for name in ("calls", "swaps"):
        rows = [row for row in site.rows(name) if row["ledger"] <= LAST]
        assert rows == [row for row in whole.rows(name) if row["contract_id"] == POOL] != []
        assert not site.table_status(name).gaps
    assert site.table_status("events").states.unrequested == Ranges([(FIRST, chain.latest)])
