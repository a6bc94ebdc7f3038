"""Ledgers that a table does not hold: how each interface names them, and how each reader gets past them."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.client import HoleError, SqliteSink
from lumen_etl.plugin import Address, Integer, latest, listed_in, table
from lumen_etl.store.coverage import gaps
from lumen_etl.store.coverage.records import record_coverage
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import Lock, connect
from lumen_etl.store.schema.tables import EVENTS
from lumen_etl.testing import DevRpc, LakeReplay
from lumen_plugins.transfers import transfers
from tests.api.test_feed import drain, frames, page
from tests.client.test_client import Store, keep
from tests.support.feeds import LAST, A, B, as_moves, client_of, lean, moves, want
from tests.support.harness import wait_until
from tests.support.receivers import TRANSFERS, dispatching, followed, reached


def of(contract, *bounds):
    return [move for move in moves(*bounds) if move[1] == contract]


def rows_and_notices(bodies):
    notices = [(body["type"], body["from_ledger"], body["to_ledger"]) for body in bodies if "type" in body]
    return as_moves(body for body in bodies if "type" not in body), notices


def test_every_report_names_a_hole_and_the_ways_past_it(site, moves_lake):
    site.load(moves_lake, 60, LAST)
    printed = site.command("backfill", "--lake", moves_lake, "--from", 2, "--to", 19)
    with site.api() as api, client_of(api) as client:
        health = api.get("/health").json()
        for text in (printed, site.command("status"), *health["notices"], api.get("/").text):
            assert "20-59" in text
            assert "lumen-etl backfill --from 20 --to 59" in text
            assert "lumen-etl skip --from 20 --to 59" in text
        assert (health["hole_ledgers"], health["holes"]) == (40, [{"from_ledger": 20, "to_ledger": 59}])
        assert json.loads(site.command("status", "--json"))["tables"]["transfers"]["holes"] == [[20, 59]]
        metrics = api.get("/metrics").text
        assert 'lumenqraph_table_ledgers{state="unrequested",table="transfers"} 40.0' in metrics

        store = Store(SqliteSink, site)
        with pytest.raises(HoleError, match=r"20 to 59.*backfill.*skip.*start at ledger 60"):
            client.consume(keep, table="transfers", sink=store.sink(), tail=False)
        assert store.moves == moves(2, 19)
        site.command("skip", "--from", 20, "--to", 59)
        client.consume(keep, table="transfers", sink=store.sink(), tail=False)
        assert (store.moves, api.get("/health").json()["notices"]) == (moves(2, 19) + moves(60), [])


def test_one_contracts_hole_is_named_as_its_own_and_is_no_lag(site, moves_lake):
    lean(site).load(moves_lake, 2, 9)
    site.load(moves_lake, 10, LAST, contracts=[A])
    site.load(moves_lake, 30, 39, contracts=[B])
    with site.api() as api:
        health = api.get("/health").json()
        assert 'lumenqraph_table_lag_ledgers{table="transfers"} 0.0' in api.get("/metrics").text
    assert health["holes"] == []
    assert [f"--from 10 --to 29 --contract {B}" in notice for notice in health["notices"]] == [True]


def test_ledgers_without_state_are_named_as_such_and_their_backfill_as_partly_new(site, moves_lake):
    site.load(moves_lake, 2, 9, contracts=[A])
    with DevRpc(LakeReplay(moves_lake, closed=LAST - 1)) as rpc, site.pipeline(rpc_url=rpc.url, contract_ids=A) as one:
        site.run(one, 10, 19, [A])
    site.load(moves_lake, 20, 29, contracts=[A])
    assert f"`STATE_INDEXING=true lumen-etl backfill --from 10 --to 19 --contract {A}`" in site.command("status")
    tables = site.load(moves_lake, 10, 19).tables
    assert tables["events"].comparison == "partly new, the rest the same"
    assert tables["transfers"].comparison == "changed at ledger 10"  # Whole ledgers give it `operation_type`.
    want(site, 30, 39)
    assert "`lumen-etl backfill --from 30 --to 39`" in site.command("rebuild")


def test_webhooks_and_streams_announce_a_hole_go_on_and_hear_of_its_filling(site, hooks, receiver, moves_lake):
    hook = hooks.create_webhook(f"{receiver.url}/a", since="5", **TRANSFERS)
    with hooks.api.stream("GET", "/v1/tables/transfers/stream") as response, dispatching(site):
        heard = (frame for frame in frames(response) if frame["event"] != "types")
        reached(hooks, hook, 20)
        site.load(moves_lake, 60, 61)
        announced, *rows = (json.loads(next(heard)["data"]) for _ in range(7))
        assert (announced["skipped"], as_moves(rows)) == ([{"from_ledger": 20, "to_ledger": 59}], moves(60, 61))
        expected = moves(10, 19) + moves(60, 61)
        notices = [("feed.skipped", 5, 9), ("feed.skipped", 20, 59)]
        assert rows_and_notices(receiver.wait("a", len(expected) + 2)) == (expected, notices)

        for first, last in ((40, 59), (2, 9), (20, 39)):
            site.load(moves_lake, first, last)
        assert json.loads(next(frame for frame in heard if frame["event"] == "rewind")["data"])["ledger"] == 40
        wait_until(lambda: len(rows_and_notices(receiver.bodies("a"))[0]) >= len(moves(5, 61)))
        assert sorted(rows_and_notices(receiver.bodies("a"))[0]) == sorted(moves(5, 61))


def test_what_a_running_follower_has_yet_to_reach_is_no_hole(site, moves_lake):
    lean(site).load(moves_lake, 2, 19)
    followed(site, 19)
    site.load(moves_lake, 60, LAST)
    assert site.table_status("transfers").holes == Ranges([(20, 59)])
    with connect(site.url) as follower:
        follower.execute("select pg_advisory_lock(%s, 0)", [Lock.FOLLOWER.value])
        standing = site.table_status("transfers")
    assert (standing.holes, standing.gaps, standing.states.filling) == (Ranges(), Ranges(), Ranges([(20, 59)]))


@pytest.mark.parametrize("later", [(), (40, 59)], ids=["at the end", "between ranges"])
def test_filling_a_skipped_range_rewinds_those_who_passed_it(site, moves_lake, later):
    lean(site).load(moves_lake, 2, 20)
    want(site, 21, 39)
    if later:
        site.load(moves_lake, *later)
    store = Store(SqliteSink, site)
    with site.api() as api, client_of(api) as client:
        waiting = drain(api)[1]["next_cursor"]
        site.command("skip", "--from", 21, "--to", 39)
        passed = client.consume(keep, table="transfers", sink=store.sink(), tail=False).cursor
        site.load(moves_lake, 21, 39)
        assert page(api, passed)["rewind"]["ledger"] == 22  # Ledger 21 has no rows.
        assert page(api, waiting)["rewind"] is None
        client.consume(keep, table="transfers", sink=store.sink(), tail=False)
    assert store.moves == moves(2, 59 if later else 39)


@pytest.mark.parametrize("only", [(), ("--table", "transfers")])
def test_a_skip_does_not_outlive_its_filling(site, moves_lake, only):
    lean(site).load(moves_lake, 2, 19)
    want(site, 20, 39)
    site.command("skip", "--from", 20, "--to", 39, *only)
    site.load(moves_lake, 20, 39)
    site.install(replace(transfers, version=transfers.version + 1))
    site.load(moves_lake, 40, 41)
    assert site.table_status("transfers").gaps == Ranges([(2, 39)])


def test_a_reader_of_two_contracts_can_be_let_past_the_one_that_is_missing(site, moves_lake):
    lean(site).load(moves_lake, 2, 19, contracts=[A])
    site.load(moves_lake, 20, 39, contracts=[A, B])
    with site.api() as api:
        assert page(api, contract_id=[A, B])["hole_reason"] == "unrequested"
        site.command("skip", "--from", 2, "--to", 19)
        assert as_moves(drain(api, contract_id=[A, B])[0]) == of(A, 2, 19) + moves(20, 39)
        assert page(api, contract_id=A)["skipped"] == page(api)["skipped"] == []


def test_a_webhook_gets_each_of_its_contracts_from_when_it_is_indexed(site, receiver, moves_lake):
    site.options["webhook_allow_private_targets"] = "loopback"
    lean(site).load(moves_lake, 10, 19, contracts=[A])
    followed(site, 19)
    with site.api() as api, client_of(api, site.new_key()) as client, dispatching(site):
        both = client.create_webhook(f"{receiver.url}/both", contract_ids=[A, B], **TRANSFERS)
        alone = client.create_webhook(f"{receiver.url}/alone", contract_id=B, **TRANSFERS)
        site.load(moves_lake, 20, 29, contracts=[A])
        assert as_moves(receiver.wait("both", len(of(A, 20, 29)))) == of(A, 20, 29)
        reached(client, alone, 30)
        assert [(hook["not_indexed"], hook["waiting_for"]) for hook in client.webhooks()] == [([B], None)] * 2

        with connect(site.url) as connection:  # As a follower with START_LEDGER does when it is given B.
            gaps.record_wanted(connection, Scope(Span(10, 29), frozenset([A, B])), with_state=True)
        site.load(moves_lake, 30, 39, contracts=[A, B])
        for hook in (both, alone):
            reached(client, hook, 40)
        expected = of(A, 20, 29) + moves(30, 39)
        assert rows_and_notices(receiver.wait("both", len(expected))) == (expected, [])
        later = of(B, 30, 39)
        assert rows_and_notices(receiver.wait("alone", len(later))) == (later, [])
        assert [hook["not_indexed"] for hook in client.webhooks()] == [[], []]

        site.load(moves_lake, 20, 29, contracts=[B])
        assert sorted(rows_and_notices(receiver.wait("alone", len(of(B, 20, 39)) + 1))[0]) == sorted(of(B, 20, 39))


def test_a_filter_on_a_listing_is_rewound_when_the_listing_arrives(site, moves_lake):
    @table(columns=[Address("token")])
    def admissions(events):
        return events.filter(ledger=5, contract_id=A).select("event_id", token="contract_id")

    admitted = latest("admitted", of=admissions, key="token")

    @table(columns=[Integer("n"), listed_in(admitted, "is_admitted")])
    def marked(events):
        return events.select("event_id", n="ledger")

    site.install(admissions, admitted, marked)
    site.load(moves_lake, 20, 39)
    path = "/v1/tables/marked/rows"
    with site.api() as api:
        (none, filtered), (_, unfiltered) = drain(api, path=path, is_admitted=True), drain(api, path=path)
        site.load(moves_lake, 2, 19)
        assert page(api, unfiltered["next_cursor"], path)["rewind"] is None
        rewound = page(api, filtered["next_cursor"], path, is_admitted=True)
        rows = drain(api, rewound["next_cursor"], path, is_admitted=True)[0]
    assert (none, rewound["rewind"]["ledger"]) == ([], 20)
    assert [row["n"] for row in rows] == [move[0] for move in of(A, 20, 39)]


SPANS = st.tuples(st.integers(2, 30), st.integers(0, 8)).map(lambda own: Span(own[0], own[0] + own[1]))
STEPS = st.tuples(
    st.sampled_from(["want", "load", "load", "load old", "skip"]), SPANS, st.sampled_from([(), (A,), (B,), (A, B)])
)


def test_each_ledger_is_in_the_state_that_its_history_gives_it(site, moves_lake):
    """The model keeps a set of (contract, ledger) for each fact, with "other" for any unnamed contract."""
    with lean(site).pipeline(lake_url=str(moves_lake)) as pipeline:
        connection, spec = pipeline.prepare_database(), site.catalog.appends["transfers"].spec

        @settings(max_examples=60)
        @given(st.lists(STEPS, min_size=1, max_size=6))
        def check(steps):
            connection.execute("truncate lumen.coverage, lumen.wanted, lumen.skipped")
            wanted, versions, skipped = set(), {}, set()
            for action, span, contracts in steps:
                scope, ledgers = Scope(span, frozenset(contracts)), range(span.first, span.last + 1)
                places = {(contract, ledger) for contract in contracts or (A, B, "other") for ledger in ledgers}
                if action == "skip":
                    given_up = gaps.skip(connection, EVENTS, span)
                    skipped |= {ledger for ledger in ledgers if given_up.span_of(ledger)}
                    continue
                gaps.record_wanted(connection, scope, with_state=False)
                wanted |= places
                if action != "want":
                    version = spec.code_version if action == "load" else "0"
                    record_coverage(connection, EVENTS.name, scope, EVENTS.code_version, "lake")
                    record_coverage(connection, spec.name, scope, version, "plugin")
                    versions |= dict.fromkeys(places, "held" if action == "load" else "stale")
            standing, known = site.table_status(spec.name), sorted(ledger for _, ledger in wanted)
            for ledger in range(known[0], known[-1] + 1) if known else ():
                expected = {}
                for contract in (A, B, "other"):
                    absent = "skipped" if ledger in skipped else "filling" if (contract, ledger) in wanted else None
                    expected[contract] = versions.get((contract, ledger)) or absent or "unrequested"
                    assert standing.states_of(contract).state_of(ledger) == expected[contract]
                assert bool(standing.gaps.span_of(ledger)) == bool({"stale", "filling"} & {*expected.values()})
                assert sum(bool(ledgers.span_of(ledger)) for ledgers in standing.states) == 1

        check()
