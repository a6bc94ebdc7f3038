"""All that decides which rows a query finds is verified and repairable, and damage to it never costs a row."""

from dataclasses import replace
from functools import cache

import pytest

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.errors import SourceError
from lumen_etl.pipeline import stored_batches
from lumen_etl.pipeline.verify.verifier import Verifier
from lumen_etl.plugin import Amount, table, value
from lumen_etl.store.locators import locator_index
from lumen_etl.store.postgres.database import connect
from lumen_etl.store.read.scanning import Scan
from lumen_etl.store.read.selection import Selection
from lumen_etl.store.retention.pruning import prune
from lumen_etl.testing import (
    Chain,
    DevRpc,
    Transaction,
    account,
    contract,
    event,
    mint,
    transaction,
    transfer,
    write,
    write_lake,
)
from lumen_etl.testing import instance as instance_write
from lumen_plugins.transfers import transfers
from tests.pipeline.test_verify import findings
from tests.support import feeds
from tests.support.harness import wait_until, walk

TOKEN, OTHER = contract("token"), contract("other")
PAYER, PAYEE = account("payer"), account("payee")
LAST = 49


def close(chain):
    """Transfers are few among the events, so that a rebuild of their table goes by the locators."""
    ledger = chain.latest + 1
    moved = transaction(
        transfer(TOKEN, PAYER, PAYEE, ledger),
        write(TOKEN, ["Balance", PAYEE], ledger),
        instance_write(TOKEN, b"\1" * 32, {"METADATA": {"name": "The token", "symbol": f"T {ledger}"}}),
        event(OTHER, ["saw"], ledger),
        write(OTHER, "count", ledger),
    )
    return chain.close(moved, transaction(*(event(TOKEN, ["noise"], number) for number in range(15))))


def closed(last=LAST):
    chain = Chain()
    while chain.latest < last:
        close(chain)
    return chain


@pytest.fixture(scope="module")
def quiet_lake(tmp_path_factory):
    return write_lake(closed(), tmp_path_factory.mktemp("lake"))


@pytest.fixture(scope="module")
def templates(new_site, quiet_lake):
    """A database of everything, and one of a single contract from which retention has dropped ledgers."""
    new_site(name="hints_whole").load(quiet_lake, 2, 21)
    (trimmed := new_site(name="hints_trimmed")).load(quiet_lake, 2, 21, contracts=[TOKEN])
    with connect(trimmed.url) as connection:
        prune(connection, 7, 20, rollups=list(trimmed.catalog.rollups.values()))
    return lambda name: new_site(f"hints_{name}")


def state(site):
    """The rows, what readers were told, and the answers that go by each kind of bookkeeping."""
    tx_hash, time = site.query("select tx_hash, ledger_closed_at from events where ledger = 9 limit 1")[0].values()
    with site.api() as api:
        answers = [
            walk(api, f"/contracts/{TOKEN}/transfers", to=PAYEE, limit=100),
            walk(api, f"/contracts/{TOKEN}/events", event_name="transfer", limit=100),
            walk(api, f"/contracts/{TOKEN}/events", until=time.isoformat(), limit=1000),
            api.get(f"/transactions/{tx_hash}/events").json()["data"],
        ]
    assert all(answers)
    ids = [[row["event_id"] for row in rows] for rows in answers]
    codes = site.query("select * from lumen.sightings order by 1, 2")
    return site.dump(), site.query("select * from lumen.rewinds"), ids, codes


@pytest.fixture(scope="module")
def sound_state(templates):
    """A function that returns the `state` of a template."""
    return cache(lambda name: state(templates(name)))


TOPICS, TO = "where lookup = 'events.topics'", "where lookup = 'transfers.to_addr'"


@pytest.mark.parametrize(
    ("template", "damage", "named"),
    [
        ("whole", f"delete from lumen.locators {TOPICS}", "locators of events.topics"),
        ("trimmed", f"delete from lumen.locators {TOPICS}", "locators of events.topics"),
        ("whole", f"delete from lumen.locators {TO}", "locators of transfers.to_addr"),
        ("trimmed", "delete from lumen.locators where lookup = 'events.tx_hash'", "locators of events.tx_hash"),
        ("whole", f"update lumen.locators set fingerprints = '{{1}}' {TOPICS}", "locators of events.topics"),
        ("whole", f"update lumen.locators set bucket = bucket # 1 {TO}", "locators of transfers.to_addr"),
        ("trimmed", f"update lumen.locators set entries = substr(entries, 4) {TOPICS}", "locators of events.topics"),
        ("whole", "delete from lumen.summaries where table_name = 'events'", "summaries of events"),
        ("trimmed", "update lumen.summaries set last_ledger = first_ledger", "summaries of transfers"),
        ("trimmed", "insert into lumen.summaries values ('events', 'C', 0, 8, 9, 1, 1)", "summaries of events"),
        ("whole", "update lumen.ledgers set closed_at = closed_at + '1 hour' where sequence = 8", "close times"),
        ("whole", "delete from lumen.sightings", "contract versions"),
        ("whole", "update lumen.sightings set executable = 'asset'", "contract versions"),
        ("trimmed", "delete from lumen.versions", "contract versions"),
        ("whole", "delete from lumen.contracts", "lumen.contracts"),
        ("trimmed", "update lumen.contracts set first_seen_ledger = 2", "lumen.contracts"),
        ("trimmed", "update lumen.progress set events_stored = 5", "lumen.progress"),
        ("trimmed", "update lumen_rows.balances set ledger = 5000", "balances"),
        ("whole", "update lumen_rows.token_sightings set name = 'x' where ledger < 20", "token_sightings"),
        ("trimmed", "delete from lumen.coverage where table_name = 'transfers'", "transfers"),
    ],
)
def test_damaged_bookkeeping_is_named_and_repaired_without_a_source(templates, sound_state, template, damage, named):
    site, before = templates(template), sound_state(template)
    site.query(damage)
    assert f"{named}: bad" in site.command("verify", "--repair")
    assert state(site) == before


@pytest.mark.parametrize(
    ("template", "damage", "named"),
    [
        ("whole", "update lumen.summaries set row_count = 1 where table_name = 'events'", "events"),
        ("whole", "delete from lumen.coverage where table_name = 'events'", "events"),
        ("trimmed", "delete from lumen.coverage", "storage_changes"),
        ("trimmed", "delete from lumen_rows.event_context where ledger = 9", "event_context"),
        (
            "trimmed",
            "delete from lumen_rows.change_context; delete from lumen.summaries where table_name = 'change_context'",
            "change_context",
        ),
    ],
)
def test_damage_that_may_be_lost_rows_is_repaired_from_the_source(
    templates, sound_state, quiet_lake, template, damage, named
):
    site = templates(template)
    context = "select (select count(*) from lumen_rows.event_context), count(*) as c from lumen_rows.change_context"
    before = sound_state(template), site.query(context)
    site.query(damage)
    assert f"{named}: bad" in site.command("verify", "--lake", quiet_lake, "--repair")
    assert (state(site), site.query(context)) == before


def test_a_wrong_total_alone_fails_the_command(templates):
    (site := templates("whole")).query("update lumen.contracts set event_count = 1 where contract_id = %s", TOKEN)
    assert f"lumen.contracts: bad for {TOKEN}\n" in site.command("verify", status=1)


def test_context_is_sound_however_the_contracts_were_added(site, quiet_lake):
    site.load(quiet_lake, 2, 12, contracts=[TOKEN])
    site.load(quiet_lake, 8, 15, contracts=[OTHER])
    site.load(quiet_lake, 14, 18, contracts=[TOKEN, OTHER])
    site.load(quiet_lake, 4, 5)
    assert findings(site, quiet_lake) == {}


@table(events="transfer", columns=[Amount("amount")])
def amounts(events):
    return events.select("event_id", amount=value().i128())


@pytest.mark.parametrize(
    ("damage", "goes_by_locators"),
    [
        ("select", True),
        (f"delete from lumen.locators {TOPICS}", False),
        (f"update lumen.locators set entries = substr(entries, 9) {TOPICS}", False),
        (f"update lumen.locators set entries = overlay(entries placing 'xxxx' from 4) {TOPICS}", False),
        (f"update lumen.locators set fingerprints = '{{}}' {TOPICS}", True),
        (f"update lumen.summaries set contract_id = 'C' where contract_id = '{TOKEN}'", True),
    ],
)
def test_a_rebuild_uses_the_locators_only_while_they_are_sound(site, quiet_lake, monkeypatch, damage, goes_by_locators):
    site.install()
    site.load(quiet_lake, 2, 10)
    site.query(damage)
    site.load(quiet_lake, 11, 19)  # What is written afterwards must not cover the damage up.
    probed, probes = [], stored_batches._probes
    monkeypatch.setattr(stored_batches, "_probes", lambda *given: probed.append(given) or probes(*given))
    site.install(amounts)
    site.load(None, 2, 19, tables=["amounts"])
    assert [row["amount"] for row in site.rows("amounts")] == list(range(2, 20))
    assert bool(probed) == goes_by_locators


def test_a_rewrite_keeps_the_locators_of_rows_whose_summary_is_lost(site, moves_lake, changed_lake):
    feeds.lean(site).load(moves_lake, 20, 39)
    site.query("delete from lumen.summaries where contract_id = %s", feeds.B)
    site.load(changed_lake, 20, 39, contracts=[feeds.A], force=True)
    assert findings(site).keys() == {"summaries of events", "summaries of transfers"}


def test_an_index_added_by_a_plugin_hides_no_old_row(site, moves_lake):
    def found():
        with site.api() as api, connect(site.url) as connection:
            paged = walk(api, "/tables/transfers", to_addr=payee)
            spec, key = (
                site.catalog.appends["transfers"].spec,
                locator_index.column_key("transfers", "to_addr", payee, None),
            )
            search = Selection(spec, terms=[[key]])
            search.require("to_addr = %s", payee)
            scan = Scan(connection, 20, spec, "to_addr", [search])
            scanned = [row[0] for step in scan.steps(Span(2, feeds.LAST), 0, 10) for row in step.rows]
        assert scanned == [row["ledger"] for row in reversed(paged)]
        return feeds.as_moves(reversed(paged))

    payee = feeds.HOLDERS[1]
    expected = [move for move in feeds.moves() if move[3] == payee]
    site.install(replace(transfers, indexes=(("from_addr",),)))
    site.load(moves_lake, 2, feeds.LAST)
    site.install(replace(transfers, version=transfers.version + 1))
    site.query("delete from lumen.locators where lookup = 'transfers.from_addr'")
    assert findings(site, repair=True).keys() == {"locators of transfers.from_addr"}
    for first, last in ((25, 30), (60, feeds.LAST), (2, feeds.LAST)):
        site.load(None, first, last, tables=["transfers"])
        assert found() == expected
        assert findings(site) == {}


def test_retention_during_a_check_is_not_damage(site, quiet_lake, monkeypatch):
    site.load(quiet_lake, 2, 19)
    with site.pipeline(lake_url=str(quiet_lake)) as pipeline, connect(site.url) as connection:
        monkeypatch.setattr("lumen_etl.store.coverage.headers.check", lambda *_: prune(connection, 10, 20))
        pipeline.connect()
        assert not Verifier(pipeline, against_chain=True).check(Span(0, 19)).by_table
    assert site.value("select min(ledger) from events") == 10


def test_repairs_beside_a_running_follower(site):
    site.options |= {"partition_ledgers": 1000}
    chain = closed(20)

    def keep_closing(stop):
        while not stop.wait(0.2):
            close(chain)

    with DevRpc(chain) as rpc, site.background("follow", rpc_url=rpc.url, start_ledger=2, poll_interval_secs=0.1):
        wait_until(lambda: site.value("select last_ledger from lumen.progress"))
        with feeds.in_thread(keep_closing):
            site.query("delete from lumen.locators; delete from lumen.contracts")
            assert "Repaired" in site.command("verify", "--repair", rpc_url=rpc.url)
        wait_until(lambda: site.value("select last_ledger from lumen.progress") == chain.latest)
        assert "agree with their digests and the chain" in site.command("verify", rpc_url=rpc.url)
    assert [row["amount"] for row in site.rows("transfers")] == list(range(2, chain.latest + 1))
    assert not site.query("select * from lumen.rewinds where table_name in ('events', 'transfers')")


def early_lake(folder, *, with_classic_events):
    chain = Chain()
    chain.protocol = 22
    for ledger in range(2, 10):
        # Every source has the same transactions. They differ only in the events that they give for them.
        classic = [transfer(OTHER, PAYER, PAYEE, 1)] * with_classic_events
        meta = transaction(mint(TOKEN, PAYEE, ledger), *classic).meta
        chain.close(Transaction(meta, hash=ledger.to_bytes(32)))
    return write_lake(chain, folder)


def test_a_source_without_the_classic_events_of_early_ledgers_deletes_none(site, tmp_path):
    full, plain = (early_lake(tmp_path / str(has), with_classic_events=has) for has in (True, False))
    feeds.lean(site).load(full, 2, 9)
    before = site.dump()
    assert findings(site, plain, repair=True) == {}
    assert "has other events for ledgers 2-9" in site.command("verify", "--lake", plain)
    site.query("update lumen_rows.events set event_name = 'x' where ledger = 5 and contract_id = %s", TOKEN)
    with pytest.raises(SourceError, match="lacks events that are stored for ledgers 5,"):
        findings(site, plain, repair=True)
    assert findings(site, full, repair=True) == {"events": Ranges.of([5])}
    assert site.rows("events") == sorted(before["events"], key=lambda row: row["event_id"])
