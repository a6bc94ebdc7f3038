"""Transactions, calls, trades, ledgers, balances and lifetimes as stored tables and as plugins' inputs."""

import polars as pl
import pytest

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.errors import PluginError, SourceError, StoreError
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.pipeline.verify.verifier import Verifier
from lumen_etl.plugin import Amount, Integer, Text, latest, table
from lumen_etl.store.coverage.details import ledgers_without_diagnostics
from lumen_etl.store.coverage.records import ALL_LEDGERS
from lumen_etl.store.postgres.database import connect
from lumen_etl.store.retention.pruning import prune
from lumen_etl.store.schema.tables import DETAIL_TABLES
from lumen_etl.store.write import staging
from lumen_etl.store.write.writer import SegmentWriter
from lumen_etl.testing import (
    Chain,
    DevRpc,
    account,
    balance,
    call,
    contract,
    event,
    lifetime,
    payment,
    rows_of,
    trade,
    transaction,
    wasm_lifetime,
    write_lake,
)
from lumen_etl.testing.economy import USDC, USDC_ASSET, XLM
from tests.support.harness import walk

A, B, ROUTER = map(contract, ("a", "b", "router"))
ALICE, BOB = account("alice"), account("bob")
LAST = 27


def busy_chain(**options):
    """Every ledger has rows that concern only A, only B, both, and neither."""
    chain = Chain(**options)
    for n in range(2, LAST + 1):
        both = call(ROUTER, "route", n, calls=[call(A, "take", n), call(B, "give", n, error=7)])
        chain.close(
            transaction(call(A, "ping", n), event(A, ["ping"], n), lifetime(A, "k", 900 + n), source=ALICE, fee=100),
            transaction(call(B, "ping", n), event(B, ["ping"], n), wasm_lifetime(bytes(32), n), source=BOB, fee=200),
            transaction(both, event(A, ["took"], n), event(B, ["gave"], n), source=ALICE, fee=300),
            transaction(call(A, "fail", error=3), source=BOB, fee=400),
            transaction(trade(ALICE, BOB, "native", n, USDC_ASSET, 2 * n)),
            transaction(payment(account(f"payer {n}"), BOB, n)),
        )
    return chain


@table(columns=[Amount("fee")])
def fees(transactions):
    return transactions.select("transaction_id", fee="fee_charged")


@table(columns=[Text("ledger_key_hash"), Integer("live_until_ledger")])
def expiries(lifetime_changes):
    return lifetime_changes


@table(columns=[Integer("events")])
def event_counts(transactions, events):
    return transactions.join(events.group_by("tx_hash").agg(events=pl.len()), on="tx_hash")


@table(columns=[Text("sender"), Integer("transactions")])
def senders(events, transactions):
    counted = transactions.select("tx_hash", sender="source_account", transactions=pl.len().over("tx_hash"))
    return events.join(counted, on="tx_hash", how="left")


@table(columns=[Text("name"), Amount("fee", optional=True)])
def priced(events, transactions=None):
    named = events.with_columns(name="event_name")
    return named if transactions is None else named.join(transactions.select("tx_hash", fee="fee_charged"), "tx_hash")


PLUGINS = fees, expiries, senders, priced, latest("expiring", of=expiries, key="ledger_key_hash")


@pytest.fixture(scope="module")
def busy_lake(tmp_path_factory):
    return write_lake(busy_chain(), tmp_path_factory.mktemp("lake"))


@pytest.fixture(scope="module")
def quiet_lake(tmp_path_factory):
    """The same ledgers, from a node without diagnostics."""
    return write_lake(busy_chain(diagnostics=False), tmp_path_factory.mktemp("lake"))


@pytest.fixture
def site(site):
    site.install(*PLUGINS)
    return site


def contents(site):
    hidden = (
        "select * from lumen.summaries where table_name in ('account_changes', 'lifetime_changes') order by 1, 2, 3"
    )
    return site.dump() | {"hidden": site.query(hidden)}


@pytest.fixture(scope="module")
def loaded_at_once(new_site, busy_lake):
    """Gives the contents of a database that was loaded in one go, for some contracts or for all."""
    known = {}

    def load(*contracts, plugins=PLUGINS):
        if (contracts, plugins) not in known:
            site = new_site()
            site.install(*plugins)
            assert not site.load(busy_lake, 2, LAST, contracts=contracts).problems
            known[contracts, plugins] = contents(site)
        return known[contracts, plugins]

    return load


def damage(site, lake=None, *, repair=False):
    """Returns the damaged ledgers by name, as `verify` finds them."""
    found = {}
    with site.pipeline(lake_url=lake and str(lake)) as pipeline:
        pipeline.prepare_database()
        verifier = Verifier(pipeline, against_chain=bool(lake) and not repair)
        for segment in verifier.segments(ALL_LEDGERS):
            findings = verifier.check(segment)
            found |= {name: found.get(name, Ranges()) | ledgers for name, ledgers in findings.by_table}
            if repair and findings.by_table:
                verifier.repair(findings)
    return {name: str(ledgers) for name, ledgers in found.items()}


def undiagnosed(site, *contracts):
    with connect(site.url) as connection:
        return ledgers_without_diagnostics(connection, contracts)


def test_a_filter_keeps_what_concerns_its_contracts(loaded_at_once):
    def of_ledger_5(rows, *columns):
        return [tuple(row[name] for name in columns) for row in rows if row["ledger"] == 5]

    of_b, of_usdc = loaded_at_once(B), loaded_at_once(USDC)
    assert of_ledger_5(of_b["transactions"], "contract_id", "fee_charged") in (
        [(B, 200), (ROUTER, 300)],
        [(ROUTER, 300), (B, 200)],
    )
    assert sorted(of_ledger_5(of_b["calls"], "function", "depth")) == [("give", 1), ("ping", 0)]
    assert of_ledger_5(of_b["expiries"], "contract_id", "live_until_ledger") == [("", 5)]
    assert of_ledger_5(of_b["ledgers"], "transaction_count") == [(6,)]
    assert (of_b["trades"], [row["contract_id"] for row in of_b["contracts"]]) == ([], [B])
    assert of_ledger_5(of_usdc["trades"], "sell_token", "buy_amount") == [(XLM, 10)]


@pytest.mark.parametrize("swaps", [False, True])
def test_filters_in_any_order_store_each_row_once(site, busy_lake, loaded_at_once, monkeypatch, swaps):
    if swaps:
        monkeypatch.setattr(staging, "_MIN_ROWS_TO_SWAP", 5)
    steps = ([B], 2, 15), ([A], 10, LAST), ([USDC], 2, LAST), ([A, B], 2, LAST), ([B], 5, 22)
    for contracts, first, last in steps[::-1] if swaps else steps:
        report = site.load(busy_lake, first, last, contracts=contracts, force=True)
        assert not any(written.changed_at or written.error for written in report.tables.values())
    assert contents(site) == loaded_at_once(A, B, USDC)
    assert damage(site, busy_lake) == {}
    site.load(busy_lake, 2, LAST)
    site.load(busy_lake, 2, LAST, contracts=[A], force=True)
    assert contents(site) == loaded_at_once()
    assert damage(site, busy_lake) == {}


def test_a_write_that_another_filter_overtakes_loses_nothing(site, busy_lake, loaded_at_once, monkeypatch):
    publish, overtaken = SegmentWriter.publish, []

    def publish_second(*arguments, **options):
        if not overtaken:
            overtaken.append(True)
            site.load(busy_lake, 2, LAST, contracts=[A])
        return publish(*arguments, **options)

    monkeypatch.setattr(SegmentWriter, "publish", publish_second)
    site.load(busy_lake, 2, LAST, contracts=[B])
    assert contents(site) == loaded_at_once(A, B)


def test_a_second_filter_rewinds_the_readers_of_tables_that_gain_rows(site, busy_lake):
    site.load(busy_lake, 2, 19, contracts=[A])
    site.load(busy_lake, 2, 19, contracts=[B])
    rewound = {row["table_name"] for row in site.query("select table_name from lumen.rewinds")}
    assert {"transactions", "fees"} <= rewound
    assert not {"ledgers", "trades", "expiries"} & rewound


def test_plugins_are_rebuilt_from_the_database_as_from_the_source(site, busy_lake, loaded_at_once):
    plugins = (*PLUGINS, event_counts)
    site.install()
    for contract_id in (A, B):
        site.load(busy_lake, 2, LAST, contracts=[contract_id])
    site.install(*plugins)
    assert not site.load(None, 2, LAST, tables=site.catalog.appends).problems
    assert contents(site) == loaded_at_once(A, B, plugins=plugins)


def test_a_table_of_transactions_that_reads_events_sees_every_stored_contract(site, busy_lake, loaded_at_once):
    site.install(event_counts)
    for contract_id in (A, B):
        site.load(busy_lake, 2, LAST, contracts=[contract_id])
    assert sorted(row["events"] for row in site.rows("event_counts") if row["ledger"] == 5) == [1, 1, 2]
    assert contents(site) == loaded_at_once(A, B, plugins=(event_counts,))
    assert damage(site) == {}


def test_a_table_left_out_of_a_write_that_adds_to_its_input_is_stale(site, busy_lake, loaded_at_once):
    site.load(busy_lake, 2, LAST, contracts=[A])
    site.load(busy_lake, 2, LAST, contracts=[B], tables=["events"])
    assert site.table_status("fees").coverage.current("1", [A]) == Ranges()
    assert damage(site) == {}
    site.load(None, 2, LAST, tables=site.catalog.appends)
    assert contents(site) == loaded_at_once(A, B)


def test_an_optional_input_is_used_where_it_is_held(site, busy_lake, loaded_at_once):
    with DevRpc(busy_chain()) as rpc, site.pipeline(rpc_url=rpc.url, rpc_method="events") as pipeline:
        assert not site.run(pipeline, 2, LAST).problems
    assert {row["fee"] for row in site.rows("priced")} == {None}
    assert site.table_status("transactions").states.unrequested == Ranges([(2, LAST)])
    assert not site.table_status("senders").gaps

    site.load(busy_lake, 10, 14, contracts=[A], tables=["events"])
    assert site.table_status("priced").gaps == Ranges([(10, 14)])
    site.load(None, 2, LAST, tables=["priced"], force=True)
    with_fees = {(row["contract_id"], row["ledger"]) for row in site.rows("priced") if row["fee"]}
    assert with_fees == {(A, ledger) for ledger in range(10, 15)}
    assert damage(site) == {}

    site.load(busy_lake, 2, LAST)
    assert contents(site)["priced"] == loaded_at_once()["priced"]


def test_a_table_gains_an_optional_column_without_a_new_version(site, busy_lake):
    site.install(table(name="priced", columns=[Text("name")])(lambda events: events.with_columns(name="event_name")))
    with DevRpc(busy_chain()) as rpc, site.pipeline(rpc_url=rpc.url, rpc_method="events") as pipeline:
        site.run(pipeline, 2, 9)
    digests = "select digest from lumen_rows.priced where ledger < 10 order by ledger, position"
    before = site.query(digests)
    site.install(priced)
    assert not site.load(None, 2, 9, tables=["priced"], force=True).problems
    assert site.query(digests) == before
    assert not site.query("select from lumen.rewinds")


@pytest.mark.parametrize("contracts", [[], [B]])
def test_diagnostics_are_added_and_never_erased(site, busy_lake, quiet_lake, loaded_at_once, contracts):
    site.load(quiet_lake, 2, LAST, contracts=contracts)
    assert {(row["depth"], row["error"]) for row in site.rows("calls")} == {(0, None)}
    assert undiagnosed(site) == undiagnosed(site, B) == Ranges([(2, LAST)])
    assert damage(site, busy_lake) == {}

    site.load(busy_lake, 10, LAST, contracts=contracts, force=True)
    assert undiagnosed(site) == Ranges([(2, 9)])
    site.load(busy_lake, 2, 9, contracts=contracts, force=True)
    assert damage(site, quiet_lake) == {}
    report = site.load(quiet_lake, 2, LAST, contracts=contracts, force=True)
    assert {written.comparison for written in report.tables.values()} == {"identical"}
    assert not undiagnosed(site)
    assert contents(site) == loaded_at_once(*contracts)


def test_diagnostics_are_covered_by_contract(site, busy_lake, quiet_lake):
    site.load(busy_lake, 2, 9, contracts=[A])
    site.load(quiet_lake, 2, 9)
    assert (undiagnosed(site, A), undiagnosed(site, B)) == (Ranges(), Ranges([(2, 9)]))
    assert {row["contract_id"] for row in site.rows("calls") if row["depth"]} == {A}
    assert damage(site, busy_lake) == damage(site, quiet_lake) == {}


def test_quiet_ledgers_do_not_split_the_record_of_missing_diagnostics(site, tmp_path):
    chain = Chain(diagnostics=False)
    for n in range(8):
        chain.close(call(A, "ping") if n % 3 == 1 else payment(ALICE, BOB, 1))
    lake = write_lake(chain, tmp_path / "lake")
    for ledger in range(2, 10):  # As the follower writes them.
        site.load(lake, ledger, ledger)
    assert undiagnosed(site) == Ranges([(3, 9)])


@pytest.mark.parametrize("contracts", [[], [A, USDC]])
def test_damage_to_each_table_is_found_and_repaired(site, busy_lake, loaded_at_once, contracts):
    site.load(busy_lake, 2, LAST, contracts=contracts)
    for ledger, spec in enumerate(DETAIL_TABLES, 3):
        number = next(column.name for column in spec.columns if column.traits.sql_type in ("numeric", "int8"))
        site.query(f"update lumen_rows.{spec.name} set {number} = {number} + 1 where ledger = {ledger}")
    site.query("delete from lumen_rows.trades where ledger = 22")
    expected = {spec.name: str(ledger) for ledger, spec in enumerate(DETAIL_TABLES, 3)}
    assert damage(site, busy_lake) == expected | {"trades": "5, 22"}
    damage(site, busy_lake, repair=True)
    assert contents(site) == loaded_at_once(*contracts)

    site.query("delete from lumen.locators where lookup = 'transactions.tx_hash' and segment = 20")
    assert damage(site, busy_lake, repair=True) == {"locators of transactions.tx_hash": "20-27"}
    assert damage(site, busy_lake) == {}


def test_a_write_does_not_hide_damage_that_it_cannot_repair(site, busy_lake, quiet_lake):
    site.load(busy_lake, 2, 9, contracts=[A])
    site.query("update lumen_rows.transactions set memo = 'x' where ledger = 4")
    with pytest.raises(StoreError, match="transactions is damaged in ledgers 4"):
        site.load(busy_lake, 2, 9, contracts=[B])
    site.query("update lumen_rows.calls set function = 'x' where ledger = 6 and depth = 1")
    with pytest.raises(SourceError, match="calls of ledgers 6 are damaged, and this source has no diagnostics"):
        damage(site, quiet_lake, repair=True)


@pytest.mark.parametrize("contracts", [[], [USDC]])
def test_events_must_sum_to_the_changes_in_balances(site, tmp_path, contracts):
    chain = Chain()
    chain.close(payment(ALICE, BOB, 5, USDC_ASSET))
    chain.close(transaction(payment(ALICE, BOB, 5, USDC_ASSET), balance(ALICE, 1, USDC_ASSET)))
    chain.close(payment(BOB, USDC_ASSET.removeprefix("USDC:"), 5, USDC_ASSET))
    site.load(write_lake(chain, tmp_path / "lake"), 2, 4, contracts=contracts)
    assert damage(site) == {"sums of events and balances": "3"}


def test_retention_drops_them_and_keeps_latest_rows(site, busy_lake):
    site.load(busy_lake, 2, LAST, contracts=[A, USDC])
    newest = site.rows("expiring")
    with connect(site.url) as connection:
        prune(connection, 23, 20, site.catalog.everything)
    for spec in DETAIL_TABLES:
        assert site.value(f"select min(ledger) from lumen_rows.{spec.name}") == 23
    status = site.table_status("trades")
    assert (status.states.held, status.gaps, site.rows("expiring")) == (Ranges([Span(23, LAST)]), Ranges(), newest)
    assert damage(site, busy_lake) == {}


def test_lookups_read_only_the_ledgers_that_locators_name(site, busy_lake):
    site.load(busy_lake, 2, LAST)
    lookups = {
        "transactions": ["tx_hash", "source_account", "fee_account"],
        "calls": ["tx_hash", "function", "caller"],
        "trades": ["tx_hash", "taker", "maker", "sell_token", "buy_token"],
    }
    with site.api() as api:
        for name, columns in lookups.items():
            rows = site.rows(name)
            for column in columns:
                wanted = rows[-1][column]
                found = walk(api, f"/tables/{name}", limit=1000, **{column: wanted})
                assert len(found) == sum(row[column] == wanted for row in rows)
    site.query("delete from lumen.locators")
    with site.api() as api:
        for name, columns in lookups.items():
            row = site.rows(name)[-1]
            assert not any(walk(api, f"/tables/{name}", **{column: row[column]}) for column in columns)


def test_rows_of_gives_the_inputs():
    failed = transaction(call(A, "fail", error=3), fee=400)
    assert rows_of(fees, failed) == [{"contract_id": A, "fee": 400}]
    assert [(row["function"], row["successful"]) for row in rows_of("calls", failed)] == [("fail", False)]


def test_an_id_column_is_reserved_only_in_the_tables_that_have_it():
    Catalog([table(name="old", columns=[Text("trade_id"), Text("call_id")])(lambda events: events)])
    with pytest.raises(PluginError, match="the column trade_id is added to it"):
        Catalog([table(name="new", columns=[Text("trade_id")])(lambda trades: trades)])


@pytest.mark.parametrize(
    ("columns", "problem"),
    [
        ([Text("a", optional=True)], "an optional column needs an optional input"),
        ([Text("a", optional=True), Text("b")], "its optional columns must come after the others"),
    ],
)
def test_optional_columns_are_checked(columns, problem):
    with pytest.raises(PluginError, match=problem):
        Catalog([table(name="odd", columns=columns)(lambda events: events)])
