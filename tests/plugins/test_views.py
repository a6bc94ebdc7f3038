"""Views: their rows on every surface, their coverage, and how they follow changes to the tables under them."""

import json
from dataclasses import replace

import polars as pl
import psycopg
import pytest

from lumen_etl.chain.ranges import Span
from lumen_etl.cli.dev.trial import Trial
from lumen_etl.errors import PluginError
from lumen_etl.orchestration.graph import asset_spec, asset_tables
from lumen_etl.orchestration.names import Names
from lumen_etl.pipeline.plugins.catalog import Catalog, load_catalog
from lumen_etl.pipeline.plugins.installation import Installation
from lumen_etl.plugin import Amount, Integer, Sum, Text, latest, rollup, table, value, view
from lumen_etl.testing import Chain, contract, event, rows_of, write_lake
from tests.docs.test_docs import python_examples
from tests.support.harness import failure, walk

SHOPS, ORACLE, LAST = [contract("one shop"), contract("another")], contract("oracle"), 25


def price_at(ledger):
    return 100 + ledger - (ledger - 2) % 5


@pytest.fixture(scope="module")
def shops_chain():
    """Each ledger has a sale of as many units as its number. The oracle gives a price in every fifth."""
    chain = Chain()
    for ledger in range(2, LAST + 1):
        quoted = [event(ORACLE, ["quote"], price_at(ledger))] if ledger % 5 == 2 else []
        chain.close(*quoted, event(SHOPS[ledger % 2], ["sale"], ledger))
    return chain


@pytest.fixture(scope="module")
def shops_lake(shops_chain, tmp_path_factory):
    return write_lake(shops_chain, tmp_path_factory.mktemp("lake"))


def sales_table(column="units", kind=Amount, version=1):
    def sales(events):
        return events.select("event_id", value().i128().cast(pl.Int64).alias(column))

    return table(events="sale", columns=[kind(column)], version=version)(sales)


@table(events="quote", columns=[Amount("price")])
def quotes(events):
    return events.select("event_id", price=value().i128())


sales = sales_table()
last_quote = latest("last_quote", of=quotes, key="contract_id")
sold = rollup("sold", of="sales", by="contract_id", measures=[Sum("ledger_sum", "ledger")])
VALUED = """select sales.*, units * price as worth from sales left join lateral (
                select price from quotes where (quotes.ledger, quotes.position) < (sales.ledger, sales.position)
                order by ledger desc, position desc limit 1) as then_quoted on true
            where 'a % {b}' <> '' -- This text must stay as it is."""
valued = view("valued", VALUED, of=["sales", quotes], columns=[Amount("worth")])
takings = view(
    "takings",
    "select contract_id, max(ledger) as ledger, sum(worth) as total from valued group by 1;",
    of=valued,
    columns=[Amount("total")],
    key="contract_id",
)
marked = view(
    "marked",
    "select sold.contract_id, sold.ledger, ledger_sum * price as worth from sold, last_quote",
    of=[sold, last_quote],
    columns=[Amount("worth")],
    key="contract_id",
)
TABLES = [takings, marked, valued, sales, quotes, last_quote, sold]
WORTH = {ledger: ledger * price_at(ledger) for ledger in range(2, LAST + 1)}
TAKINGS = {shop: sum(worth for ledger, worth in WORTH.items() if SHOPS[ledger % 2] == shop) for shop in SHOPS}


def install(site, *changed):
    site.install(*{item.name: item for item in (*TABLES, *changed)}.values())


def errors_of(report):
    return {name: str(table.error) for name, table in report.tables.items() if table.error}


def totals(site):
    return {row["contract_id"]: row["total"] for row in site.query("select * from takings")}


def test_a_view_is_served_as_a_table_is(site, shops_lake):
    install(site)
    site.load(shops_lake, 2, 9)
    site.load(shops_lake, 12, LAST, tables=["events", "sales"])
    with site.api() as api:
        described = {each["name"]: each for each in api.get("/v1/tables").json()["tables"]}["takings"]
        assert (described["kind"], described["gaps"]) == ("view", [{"from_ledger": 12, "to_ledger": LAST}])
        assert described["coverage"] == [{"contract_id": None, "ranges": [{"from_ledger": 2, "to_ledger": 9}]}]
        assert api.get("/tables/valued").headers["x-lumen-complete"] == "false"
        assert api.get("/tables/valued?to_ledger=9").headers["x-lumen-complete"] == "true"
        site.load(shops_lake, 10, LAST)

        assert api.get("/tables/takings").headers["x-lumen-complete"] == "true"
        rows = walk(api, "/tables/valued")
        assert [(row["ledger"], int(row["worth"])) for row in rows] == list(WORTH.items())
        assert [(r["event_id"], r["tx_hash"]) for r in rows] == [
            (r["event_id"], r["tx_hash"]) for r in site.rows("sales")
        ]
        dear = walk(api, f"/contracts/{SHOPS[0]}/valued", min_worth=WORTH[20], order="desc", limit=2)
        assert [row["ledger"] for row in dear] == [24, 22, 20]
        edges = api.post(
            "/graphql", json={"query": "{ takings { edges { node { contractId total ledgerClosedAt } } } }"}
        )
        nodes = [edge["node"] for edge in edges.json()["data"]["takings"]["edges"]]
        assert {node["contractId"]: int(node["total"]) for node in nodes} == TAKINGS
        [row] = api.get(f"/contracts/{SHOPS[0]}/marked").json()["data"]
        assert int(row["worth"]) == sum(range(2, LAST + 1, 2)) * price_at(LAST)
        assert failure(api.get("/v1/rows?table=valued")) == (400, "bad_request")

    site.command("dump", "takings", "--out", site.folder / "dumps")
    [file] = (site.folder / "dumps").rglob("*.parquet")
    assert {row["contract_id"]: int(row["total"]) for row in pl.read_parquet(file).to_dicts()} == TAKINGS
    site.load(shops_lake, 2, 2, database_schema="moved")
    assert site.value("select count(*) from moved.takings") == 2

    names = Names()
    assets = {spec.name: asset_spec(names, site.catalog, spec) for spec in asset_tables(site.catalog)}
    assert {dep.asset_key for dep in assets["marked"].deps} == {names.asset_key("sold"), names.asset_key("last_quote")}
    assert site.catalog.select(["takings"]) == {"sales", "quotes"}


def test_a_view_follows_the_tables_under_it(site, shops_lake):
    install(site)
    site.load(shops_lake, 2, LAST)
    site.query("create view mine as select total from takings")

    install(site, sales_table(kind=Integer, version=2))
    with site.pipeline() as pipeline:
        pipeline.prepare_database()
    assert str(site.table_status("takings").states.stale) == f"2-{LAST}"
    assert errors_of(site.load(shops_lake, 2, LAST)) == {}
    assert totals(site) == TAKINGS

    # The query no longer fits, which breaks the view and the one that reads it, and nothing else.
    install(site, renamed := sales_table("pieces", version=3))
    assert errors_of(site.load(shops_lake, 2, LAST)) == {
        "valued": 'the view valued does not work: column "units" does not exist',
        "takings": "the view takings is held back by the failure of valued",
    }
    assert site.value("select sum(pieces) from sales") == sum(WORTH)
    assert [bool(site.table_status(name).states.held) for name in ("valued", "takings", "marked")] == [
        False,
        False,
        True,
    ]
    with pytest.raises(psycopg.Error, match="valued does not work"):
        site.query("select * from mine where total = 1")
    with site.api() as api:
        assert failure(refused := api.get("/tables/takings")) == (503, "unavailable")
        assert '"units" does not exist' in refused.json()["error"]
        assert len(api.get("/tables/marked").json()["data"]) == 2

    mended = replace(valued, sql=valued.sql.replace("units", "pieces"), columns=(Amount("pieces"), Amount("worth")))
    install(site, renamed, mended := replace(mended, version=2))
    assert errors_of(site.load(shops_lake, 2, LAST)) == {}
    assert sorted(row["total"] for row in site.query("table mine")) == sorted(TAKINGS.values())

    install(site, renamed, replace(mended, version=1))
    assert "has a newer version of valued" in errors_of(site.load(shops_lake, 2, LAST))["valued"]
    install(site, renamed, mended, replace(takings, columns=(Text("total"),)))
    assert "total is used by view public.mine" in errors_of(site.load(shops_lake, 2, LAST))["takings"]
    assert totals(site) == TAKINGS


def test_a_wrong_query_says_why(site, shops_lake):
    wrong = {
        "selec 1": "syntax error",
        "select ledger, position from sales": "does not select units",
        "select ledger, units from sales": "does not select position; select that, or declare another `key`",
        "select sales.* from sales, quotes": "reads quotes, which `of` does not name",
        "select *, 1 as units from lumen_rows.quotes": "tx_hash|decode",
        "table sales) as query; drop view quotes; select * from (table sales": "multiple commands",
        "select ledger, position, now() as units from sales": "cannot cast",
    }
    views = [view(f"wrong_{n}", query, of=sales, columns=[Amount("units")]) for n, query in enumerate(wrong)]
    failing = view("failing", "select *, 1 / (units - 5) as part from sales", of=sales, columns=[Amount("part")])
    install(site, *views, failing)
    errors = site.load(shops_lake, 2, LAST).tables
    for each, reason in zip(views, wrong.values(), strict=True):
        with pytest.raises(PluginError, match=reason):
            raise errors[each.name].error
    assert totals(site) == TAKINGS
    with site.api() as api:
        assert "syntax error" in api.get("/tables/wrong_0").json()["error"]
        assert api.get("/tables/failing").json()["error"] == "the view failing failed: division by zero"


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"of": ("absent",)}, "it reads absent, which is no table"),
        ({"of": ("takings",)}, "cycle"),
        ({"key": ("absent",)}, "its key must be some of"),
        ({"columns": (Integer("ledger"),)}, "ledger is added to every table"),
        ({"name": "trades"}, "reserved"),
    ],
)
def test_a_wrong_declaration_is_refused(changes, problem):
    with pytest.raises(PluginError, match=problem):
        Catalog({item.name: item for item in (*TABLES, replace(valued, **changes))}.values())


PLUGIN = """
from lumen_etl.plugin import Integer, hookimpl, view

@hookimpl
def register_tables():
    query = "select contract_id, max(ledger) as ledger, count(*) * {factor} as seen from events group by 1"
    return [view("seen", query, of="events", columns=[Integer("seen")], key="contract_id")]
"""


def test_the_commands(site, shops_lake):
    (folder := site.folder / "plugins").mkdir()
    (folder / "counting.py").write_text(PLUGIN.format(factor=1))
    site.options["plugins_dir"] = folder
    site.command("backfill", "--lake", shops_lake, "--from", 2, "--to", 19)
    status = json.loads(site.command("status", "--json"))
    assert status["tables"]["seen"]["coverage"][0]["ledgers"] == status["tables"]["events"]["coverage"][0]["ledgers"]
    (folder / "counting.py").write_text(PLUGIN.format(factor=2))
    assert "seen (view of events" in site.command("plugins", "list")
    assert "seen: 4 -> 8" in site.command("plugins", "preview", "seen", "--from", 17, "--to", 17)
    (folder / "counting.py").unlink()
    assert "plugins drop seen" in site.command("status")
    site.command("plugins", "drop", "seen", "--yes")
    assert site.query("select to_regclass('seen') as view, to_regclass('lumen_rows.seen') as inner") == [
        {"view": None, "inner": None}
    ]


def test_rows_of_a_view(shops_chain, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "not one to connect to")
    expected = [{"contract_id": shop, "total": total} for shop, total in sorted(TAKINGS.items())]
    assert rows_of(takings, shops_chain, also=[sales]) == expected


def test_dev_tries_an_edited_view(site, shops_lake, capsys):
    install(site)
    site.load(shops_lake, 2, 9)
    for query, errors in ((takings.sql.replace("sum(", "max("), 0), ("select absent from valued", 1)):
        install(site, replace(takings, sql=query))
        with site.pipeline() as pipeline:
            found = Trial(pipeline, Installation([], [], site.catalog, []), {}).view_errors(Span(2, 9))
        assert found == ['the view takings does not work: column "absent" does not exist'] * errors
    assert "takings: 0 added, 2 changed" in "".join(capsys.readouterr())


def test_the_documented_view_works_and_newer_built_ins_give_way(site, shops_lake):
    (folder := site.folder / "plugins").mkdir()
    [example] = [code for code in python_examples("aggregates.md") if "priced_swaps" in code]
    own = "view(name, 'table events', of='events', columns=[]) for name in ('candles', 'pool_reserves')"
    hook = f"from lumen_etl.plugin import hookimpl\nregister_tables = hookimpl(lambda: [priced_swaps, *({own})])"
    (folder / "priced.py").write_text(f"{example}\n{hook}")
    site.catalog = load_catalog(folder)
    assert errors_of(site.load(shops_lake, 2, 3)) == {}
    assert [len(site.rows(name)) for name in ("priced_swaps", "candles", "pool_reserves")] == [0, 3, 3]
