from dataclasses import replace
from datetime import UTC, datetime

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stellar_sdk import scval as sdk

from lumen_etl import plugin
from lumen_etl.chain.ranges import Ranges
from lumen_etl.errors import PluginError
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.plugin import Amount, Boolean, Bytes, Float, Integer, Json, Text, Timestamp, latest, table, topic, value
from lumen_etl.testing import Chain, event, write_lake
from lumen_etl.testing.economy import POOL, TOKEN, USDC, XLM
from lumen_plugins.transfers import transfers
from tests.support import oracle
from tests.support.example_tables import ALL_TABLES, last_receipts, swapped_tokens


def simple(transform, name="simple", **options):
    return table(name=name, **{"columns": [Integer("n")]} | options)(transform)


def test_the_public_names():
    types = {"Address", "Amount", "Boolean", "Bytes", "Float", "Integer", "Json", "Text", "Timestamp"}
    others = {
        "AppendTable",
        "LatestTable",
        "Network",
        "Value",
        "hookimpl",
        "key",
        "latest",
        "table",
        "topic",
        "topic_count",
        "value",
    }
    others |= {"Extension", "Query", "Settings", "extends", "listed_in", "seeds", "topics"}
    others |= {"filled_from", "placeholder"}
    others |= {"rollup", "Rollup", "Count", "Sum", "Min", "Max", "First", "Last", "view", "View"}
    assert set(plugin.__all__) == types | others


@pytest.mark.parametrize("contracts", [[], [POOL, TOKEN], [POOL, USDC]])
def test_new_tables_are_built_from_the_database_alone(new_site, lake, contracts):
    at_once, later = new_site(), new_site()
    at_once.install(*ALL_TABLES)
    at_once.load(lake, 2, 99, contracts=contracts)
    later.install()
    later.load(lake, 2, 99, contracts=contracts)
    later.install(*ALL_TABLES)
    later.load(None, 2, 200, tables=later.catalog.appends)
    assert later.rows("swapped_tokens")
    assert later.dump() == at_once.dump()
    assert not any(later.table_status(declared.name).gaps for declared in ALL_TABLES)


def test_a_plugin_sees_the_rest_of_an_operation_under_a_contract_filter(site, lake, chain):
    site.install(swapped_tokens)
    site.load(lake, 2, 99, contracts=[POOL])
    expected = {(row["event_id"], token) for row in oracle.of_chain(chain, contracts={POOL}) for token in (XLM, USDC)}
    assert {(row["event_id"], row["token"]) for row in site.rows("swapped_tokens")} == expected
    assert site.query("select distinct contract_id from events") == [{"contract_id": POOL}]


@pytest.mark.parametrize("added_later", [False, True])
def test_a_latest_table_holds_the_newest_row_of_each_key(site, lake, added_later):
    site.install(transfers, *([] if added_later else [last_receipts]))
    site.load(lake, 60, 99)
    site.install(transfers, last_receipts)
    site.load(lake, 2, 59)
    newest = {(row["contract_id"], row["to_addr"]): row for row in site.rows("transfers") if row["to_addr"]}
    assert site.rows("last_receipts") == sorted(newest.values(), key=lambda row: row["event_id"])


def test_a_new_version_keeps_old_rows_until_it_is_built(site, lake):
    first = simple(lambda events: events.with_columns(n=1), events="mint")
    second = simple(
        lambda events: events.with_columns(n=2, note=pl.lit("new")), events="mint", columns=[Text("note"), Integer("n")]
    )
    site.install(first, latest("newest", of=first, key="contract_id"))
    site.load(lake, 2, 99)
    site.install(second)
    assert "raise its version to 2" in str(site.load(lake, 2, 99).tables["simple"].error)
    second = replace(second, version=2)
    site.install(second, latest("newest", of=second, key="contract_id"))
    site.load(None, 2, 50, tables=["simple"])
    assert site.table_status("simple").gaps == Ranges([(51, 99)])
    assert {(row["ledger"] > 50, row["n"], row["note"]) for row in site.rows("simple")} == {
        (False, 2, "new"),
        (True, 1, None),
    }
    site.load(None, 2, 99, tables=["simple"])
    assert [row["note"] for row in site.rows("newest")] == ["new"]


def test_a_new_key_reaches_segments_of_any_size(site, lake):
    site.install(simple(lambda events: events.with_columns(n=1), events="mint"))
    site.load(lake, 2, 99)
    once = len(site.rows("simple"))
    site.install(
        simple(lambda events: events.join(pl.DataFrame({"n": [1, 2]}), how="cross"), events="mint", key="n", version=2)
    )
    assert not site.load(lake, 2, 99).problems
    assert len(site.rows("simple")) == 2 * once


def test_old_code_leaves_a_newer_table_alone_and_still_indexes_events(site, lake, chain):
    site.install(replace(transfers, version=2))
    site.load(lake, 2, 30)
    site.install(transfers)
    assert "newer version of transfers" in str(site.load(lake, 2, 99).tables["transfers"].error)
    assert site.rows("events") == oracle.of_chain(chain)
    assert (site.table_status("transfers").spec.version, site.table_status("transfers").gaps) == (2, Ranges([(31, 99)]))


def test_a_changed_table_makes_its_dependants_stale(site, lake):
    site.install(*ALL_TABLES)
    site.load(lake, 2, 30)
    site.install(replace(transfers, version=2), *ALL_TABLES[1:])
    site.load(None, 2, 30, tables=["transfers"])
    assert site.table_status("large_transfers").gaps == Ranges([(2, 30)])
    assert not site.table_status("mint_records").gaps


def test_a_failing_plugin_holds_back_only_itself_and_its_dependants(site, lake, chain):
    def fragile(events):
        if 47 in events["ledger"]:
            raise ValueError("unlucky")
        return events.with_columns(n=1)

    site.install(transfers, simple(fragile, "fragile"), simple(lambda fragile: fragile, "child"))
    report = site.load(lake, 2, 99)
    assert f"fragile failed at ledger 47, event {oracle.of_chain(chain, first=47)[0]['event_id']}" in str(
        report.tables["fragile"].error
    )
    assert "ValueError: unlucky" in str(report.tables["fragile"].error)
    assert "held back by the failure of fragile" in str(report.tables["child"].error)
    assert site.rows("events") == oracle.of_chain(chain)
    assert not site.table_status("transfers").gaps
    assert site.table_status("fragile").gaps == site.table_status("child").gaps == Ranges([(40, 99)])


@pytest.mark.parametrize(
    ("transform", "columns", "message"),
    [
        (lambda events: None, [], "returned NoneType"),
        (lambda events: events, [Text("absent")], "no column absent"),
        (lambda events: pl.concat([events, events]), [], "several rows for"),
        (lambda events: events.select(event_id=pl.lit("made up")), [], "made up, which is not in its input"),
        (lambda events: events.with_columns(x=1.5), [Amount("x")], "cannot take Float"),
        (lambda events: events.with_columns(x=pl.lit("1e3")), [Amount("x")], "'1e3', not an integer"),
        (lambda events: events.with_columns(x=pl.lit(2**70, pl.Int128)), [Integer("x")], "conversion"),
        (lambda events: events.with_columns(x=pl.lit("{")), [Json("x")], "PostgreSQL refused"),
        (lambda events: events.with_columns(x=pl.lit("\0")), [Text("x")], "PostgreSQL refused"),
    ],
)
def test_bad_results_get_plain_messages(site, lake, transform, columns, message):
    site.install(transfers, simple(transform, columns=columns))
    assert message in str(site.load(lake, 2, 5).tables["simple"].error)
    assert site.rows("transfers")
    assert not site.rows("simple")


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ([transfers, transfers], "two plugins declare it"),
        ([simple(lambda events: events, 'x"; drop')], "a name is"),
        ([simple(lambda events: events, "events")], "reserved"),
        ([simple(lambda event: event)], "no input event;"),
        ([simple(lambda network: None)], "must take events"),
        ([simple(lambda events: events, columns=[Text("ledger")])], "added to every table"),
        ([simple(lambda events: events, indexes=["m"])], "names m"),
        ([simple(lambda events: events, contracts="C1")], "not a contract address"),
        ([simple(lambda b: b, "a"), simple(lambda a: a, "b")], "cycle"),
        ([last_receipts], "transfers is not registered"),
    ],
)
def test_bad_declarations_get_plain_messages(tables, message):
    with pytest.raises(PluginError, match=message):
        Catalog(tables)


def test_every_column_type_reaches_sql(site, lake):
    values = {
        "order": "it's",
        "i": -(2**63),
        "f": 0.25,
        "b": False,
        "t": datetime(1999, 1, 2, 3, 4, 5, 6, UTC),
        "y": b"\0",
    }
    columns = [
        Text("order", "50% 'quoted'"),
        Integer("i"),
        Float("f"),
        Boolean("b"),
        Timestamp("t"),
        Bytes("y"),
        Json("j"),
    ]

    def typed(events):
        given = {name: pl.lit(item) for name, item in values.items()} | {"j": topic(0).json()}
        return events.lazy().select(
            "event_id", **{name: pl.when(pl.col("ledger") == 2).then(e) for name, e in given.items()}
        )

    site.install(simple(typed, columns=columns, events="fee", indexes=["order"]))
    site.load(lake, 2, 3)
    rows = site.query('select "order", i, f, b, t, y, j from simple order by ledger')
    assert (rows[0], rows[-1]) == (values | {"j": "fee"}, dict.fromkeys([*values, "j"]))


@settings(max_examples=5)
@given(st.lists(st.integers(-(2**255), 2**255 - 1) | st.sampled_from([0, -1, 10**4, 10**76]), min_size=20, max_size=60))
def test_amounts_are_exact(new_site, amounts):
    chain, site = Chain(), new_site()
    chain.close(*(event(TOKEN, [], sdk.to_int256(amount)) for amount in amounts))
    site.install(simple(lambda events: events.select("event_id", amount=value().i256()), columns=[Amount("amount")]))
    site.load(write_lake(chain, site.folder / "lake"), 2, 2)
    assert [str(row["amount"]) for row in site.rows("simple")] == list(map(str, amounts))
