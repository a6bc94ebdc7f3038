"""What a plugin's author does: scaffold, install, test, preview, change and remove."""

import itertools
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from stellar_sdk import scval as sdk

from lumen_etl.chain.ranges import Ranges
from lumen_etl.cli.authoring.package import create_plugin
from lumen_etl.cli.ports import unused_address
from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError, PluginError
from lumen_etl.pipeline.plugins.catalog import Catalog, load_catalog
from lumen_etl.plugin import Integer, Value, extends, table, topics, value
from lumen_etl.store.postgres import wire
from lumen_etl.store.postgres.database import connect
from lumen_etl.store.schema.declarations import forget_extensions
from lumen_etl.testing import (
    Chain,
    DevRpc,
    account,
    contract,
    event,
    instance,
    rows_of,
    transaction,
    upload,
    wasm,
    wasm_hash,
    write_lake,
)
from lumen_etl.testing.economy import TOKEN
from tests.api.test_calls import hostile_entries
from tests.pipeline.test_plugins import simple
from tests.real_data.test_real_data import FIRST, LAST, recorded_sample
from tests.support import oracle
from tests.support.harness import failure, walk

EXAMPLE = Path(__file__).parents[2] / "examples/blend"
A = account("a")


def install(site, package):
    target = site.folder / "installed"
    options = ["--quiet", "--no-index", "--no-build-isolation", "--disable-pip-version-check", "--target", target]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, package], check=True, capture_output=True)
    return target


def passes_its_tests(*folders):
    paths = " ".join(str(folder / "src") for folder in folders)
    options = [
        "-q",
        "-p",
        "no:cacheprovider",
        "--import-mode=importlib",
        "-c",
        folders[0] / "pyproject.toml",
        "-o",
        f"pythonpath={paths}",
    ]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *folders], capture_output=True, text=True, cwd=folders[0]
    )
    assert result.returncode == 0, result.stdout[-3000:]
    return result.stdout


def test_new_install_rebuild_and_curl_with_no_source(site, lake, chain):
    site.load(lake, 2, 39)
    assert "curl http://127.0.0.1:8080/tables/my_moves" in site.command("plugins", "new", "my-moves")
    installed = install(site, site.folder / "my-moves")
    with site.served() as api:
        assert failure(api.get("/tables/my_moves")) == (404, "not_found")
        output = site.command("rebuild", pythonpath=installed)
        expected = [row for row in oracle.of_chain(chain, last=39)[::-1] if row["event_name"] == "transfer"]
        assert [line for line in output.splitlines() if " rows, " in line] == [f"my_moves: {len(expected)} rows, new"]
        assert [(r["event_id"], r["amount"]) for r in walk(api, "/tables/my_moves")] == [
            (r["event_id"], r["decoded_value"]) for r in expected
        ]
        first = expected[0]
        own = walk(
            api,
            f"/contracts/{first['contract_id']}/my_moves",
            sender=first["decoded_topics"][1],
            amount=first["decoded_value"],
        )
        assert [row["event_id"] for row in own] == [first["event_id"]]
        parameters = api.get("/openapi.json").json()["paths"]["/tables/my_moves"]["get"]["parameters"]
        assert {"sender", "after"} <= {parameter["name"] for parameter in parameters}
        assert api.post("/graphql", json={"query": "{ myMoves { edges { node { recipient } } } }"}).json()["data"][
            "myMoves"
        ]["edges"]

        assert len(walk(api, "/tables/my_moves")) == len(expected)
        assert "still loaded" in site.command("plugins", "drop", "my_moves", "--yes", status=1, pythonpath=installed)
        site.command("plugins", "drop", "my_moves", "--yes")
        assert failure(api.get("/tables/my_moves")) == (404, "not_found")
        assert not site.query("select * from pg_class where relname like 'my_moves%'")


def test_every_scaffold_and_the_example_pass_their_own_tests(real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    odd = wasm(
        "Odd(ledger: u32 @topic, from: Address @topic, class: Tier @data, "
        "Class: Option<Timepoint> @data, _1: Vec<u32> @data) [map] topics (a, b)",
        "odd(a: i256 @data, b: BytesN<1> @data, c: bool @data) [vec]",
        "Odd() [single] topics (c)",
        "enum Tier { Low = 0 }",
        *hostile_entries(),
    )
    modules = {"odd": odd} | {
        name.replace("-", "_"): wasm((real_data / f"specs/{name}.spec.xdr").read_bytes())
        for name in ("smart-account", "concentrated-pool", "test-custom-types")
    }
    for name, module in modules.items():
        Path(f"{name}.wasm").write_bytes(module)
        create_plugin(Settings(), name, f"{name}.wasm")
    create_plugin(Settings(), "plain", None)
    assert "38 passed" in passes_its_tests(*(tmp_path / name for name in (*modules, "plain")), EXAMPLE)
    for name in ("plain", "swaps", "import", "../x", "events"):
        with pytest.raises(ConfigError):
            create_plugin(Settings(), name, None)


def test_a_plugin_from_a_contracts_spec(site):
    module, shop, chain = (
        wasm("Sold(to: Address @topic, price: u128 @data) [map] topics (lot, sold)"),
        contract("shop"),
        Chain(),
    )
    sales = [
        event(emitter, ["lot", name, A], {"price": sdk.to_uint128(2**127)})
        for emitter in (shop, TOKEN)
        for name in ("sold", "kept")
    ]
    chain.close(upload(module), instance(shop, wasm_hash(module)), *sales)
    with DevRpc(chain) as rpc:
        site.command("plugins", "new", "shop", "--contract", shop, "--rpc", rpc.url)
    source = site.folder / "shop/src/lumen_etl_shop"
    (source / "__init__.py").rename(source / "shop.py")
    site.catalog = load_catalog(source)
    site.load(write_lake(chain, site.folder / "lake"), 2, 2)
    assert site.query("select contract_id, to_addr, price from shop_sold") == [
        {"contract_id": shop, "to_addr": A, "price": 2**127}
    ]


def test_the_blend_example_on_the_real_ledgers(site, real_data):
    sample = recorded_sample(real_data)
    site.options["partition_ledgers"] = ""
    site.load(write_lake(sample, site.folder / "lake"), FIRST, LAST)
    installed = install(site, EXAMPLE)
    assert "blend_actions: 2 rows, new" in site.command("rebuild", pythonpath=installed)
    with site.served(pythonpath=installed, api_workers=1) as api:
        rows = walk(api, "/tables/blend_actions")
        assert [row["action"] for row in rows] == ["supply"] * 2
        assert (
            rows[1]["ledger"],
            rows[1]["asset"][:8],
            rows[1]["account"][:8],
            rows[1]["amount"],
            rows[1]["units"],
        ) == (63092982, "CCW67TSZ", "CDB2WMKQ", "130000000", "115423918")
        total = sum(int(row["amount"]) for row in rows if row["account"] == rows[1]["account"])
        assert [row["amount"] for row in api.get(f"/blend/{rows[1]['account']}/totals").json()["data"]] == [str(total)]
        own = [row for row in rows if row["account"] == rows[1]["account"]]
        [position] = walk(api, "/tables/blend_positions", account=own[0]["account"])
        assert (int(position["supplied"]), position["debt"]) == (sum(int(row["units"]) for row in own), "0")
        assert [row["volume"] for row in walk(api, "/tables/blend_volumes", account=own[0]["account"])] == [str(total)]
        assert "/blend/{address}/totals" in api.get("/openapi.json").json()["paths"]


QUICK = """
import polars as pl
from lumen_etl.plugin import *

@table(version={version}, events=["mint", "burn"], columns=[Amount("amount"), Json("raw"), Bytes("b"), Timestamp("t")])
def quick(events):
    rows = events.filter({keep})
    return rows.select("event_id", amount=value().i128() + {plus}, raw=topic(0).json(), b="value", t="ledger_closed_at")

@hookimpl
def register_tables():
    return [quick]
"""


def test_a_file_in_plugins_dir_is_previewed_without_a_write(site, lake, chain):
    folder = site.folder / "my plugins"
    folder.mkdir()
    (folder / "_helper.py").write_text("not Python")
    (folder / "json.py").write_text(
        QUICK.format(version=1, keep="event_name='mint'", plus=0), "utf-8-sig", newline="\r\n"
    )
    site.catalog = load_catalog(folder)
    site.load(lake, 2, 59)
    before = site.dump(), site.query("select * from lumen.tables"), site.query("select * from lumen.progress")
    (folder / "json.py").write_text(
        QUICK.format(version=2, keep="pl.col('ledger') > 15", plus="(pl.col('ledger') > 40)")
    )
    output = site.command("plugins", "preview", "json", "--from", 0, "--to", 999, plugins_dir=folder)
    kinds = [
        "added" if name == "burn" else "removed" if ledger <= 15 else "changed" if ledger > 40 else "unchanged"
        for name, ledger in ((row["event_name"], row["ledger"]) for row in oracle.of_chain(chain, last=59))
        if name == "mint" or (name == "burn" and ledger > 15)
    ]
    counts = ", ".join(f"{kinds.count(kind)} {kind}" for kind in ("added", "changed", "removed", "unchanged"))
    assert len(set(kinds)) == 4
    assert output.startswith(f"quick: {counts}, in ledgers 2-59\n  + 0")
    assert (site.dump(), site.query("select * from lumen.tables"), site.query("select * from lumen.progress")) == before


def test_a_plugin_that_does_not_load_or_takes_a_route_is_named(site, tmp_path):
    (tmp_path / "broken.py").write_text("\nimport absent")
    with pytest.raises(PluginError, match=r"broken.*No module named 'absent' \(.*broken.py, line 2\)"):
        load_catalog(tmp_path)
    (tmp_path / "broken.py").rename(tmp_path / "greedy.py")
    (tmp_path / "greedy.py").write_text(
        "from lumen_etl.plugin import hookimpl\n@hookimpl\n"
        "def register_routes(routes): routes.get('/events/<x>')(lambda x: x)"
    )
    assert "GET /events/<x> of plugin_greedy" in site.command(
        "serve", status=1, plugins_dir=tmp_path, api_bind_addr=unused_address()
    )


def test_an_extension_makes_its_table_stale_and_its_rows_outlast_it(site, lake):
    base, child = simple(lambda: None, "base"), simple(lambda base: base, "child")
    mints, burns = (
        extends("base", name=name, events=name)(lambda events: events.with_columns(n=1)) for name in ("mint", "burn")
    )
    site.install(base, child, mints)
    site.load(lake, 2, 30)
    before = len(site.rows("child"))
    site.install(base, child, mints, burns)
    site.load(None, 2, 30, tables=["base"])
    assert site.table_status("child").gaps == Ranges([(2, 30)])
    site.load(None, 2, 30, tables=["child"])
    assert (after := len(site.rows("child"))) > before

    site.install(base, child, mints)
    assert "`lumen-etl rebuild base --force`" in str(site.load(lake, 2, 40).tables["base"].error)
    assert len(site.rows("base")) == after
    with site.pipeline() as pipeline:
        forget_extensions(pipeline.prepare_database(), ["base", "child"])
    assert not site.load(None, 2, 30, tables=["base", "child"]).problems
    assert len(site.rows("child")) == before


@pytest.mark.parametrize(
    ("extension", "message"),
    [
        (extends("absent")(lambda events: events), "no such append table"),
        (extends("simple")(lambda changes: changes), "must take events"),
        (extends("simple")(lambda events, simple: events), "no input simple"),
    ],
)
def test_bad_extensions(extension, message):
    with pytest.raises(PluginError, match=message):
        Catalog([simple(lambda: None), extension])


def test_a_rare_events_plugin_reads_only_its_own_operations(site, monkeypatch):
    chain, rare = Chain(), contract("rare")
    for ledger in range(2, 20):
        chain.close(
            *[event(TOKEN, ["common"])] * 30,
            *[transaction(event(rare, ["rare"]), event(TOKEN, ["beside"]))] * (ledger == 9),
        )
    site.install()
    site.load(write_lake(chain, site.folder / "lake"), 2, 19)
    site.install(simple(lambda events, operation_events: events.with_columns(n=len(operation_events)), events="rare"))
    read, queries = wire.read_frame, []
    monkeypatch.setattr(wire, "read_frame", lambda *given: queries.append(given[2]) or read(*given))
    site.load(None, 2, 19, tables=["simple"])
    assert [row["n"] for row in site.rows("simple")] == [2]
    with connect(site.url) as connection, connection.transaction():
        connection.execute("set local enable_seqscan = off")  # As the planner chooses for a table of any size.
        for query in queries:
            connection.execute(query)
        fetched = """select sum(seq_tup_read + idx_tup_fetch) from pg_stat_xact_user_tables
                     where starts_with(relname, 'events')"""
        assert connection.execute(fetched).fetchone()[0] <= 40


def test_the_kit_catches_rows_that_depend_on_the_run_or_the_batch():
    calls, ledgers = itertools.count(), [event(TOKEN, ["x"])] * 3
    with pytest.raises(AssertionError, match="not deterministic"):
        rows_of(simple(lambda events: events.with_columns(n=next(calls))), *ledgers)
    with pytest.raises(AssertionError, match="depends on batch boundaries"):
        rows_of(simple(lambda events: events.with_columns(n=pl.len())), *ledgers)
    with pytest.raises(PluginError, match="ZeroDivisionError"):
        rows_of(simple(lambda events: 1 / 0), *ledgers)


def test_lists_of_values():
    @table(columns=[Integer("items"), Integer("sum"), Integer("symbols")])
    def counted(events):
        numbers = value().each(Value.u32)
        return events.select(
            "event_id",
            items=numbers.list.len(),
            sum=numbers.list.sum(),
            symbols=topics(Value.symbol).list.drop_nulls().list.len(),
        )

    given = [
        event(TOKEN, ["a", sdk.to_string("a")], data)
        for data in ([sdk.to_uint32(2), [1], sdk.to_uint32(3)], [], {"a": 1})
    ]
    assert [tuple(row.values())[1:] for row in rows_of(counted, *given)] == [(3, 5, 1), (0, 0, 1), (None, None, 1)]
