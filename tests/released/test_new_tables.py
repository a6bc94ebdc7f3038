"""A database of 0.3.0 gains the tables of transactions, calls and trades from then on, and loses nothing to them."""

import json
import shutil
from pathlib import Path

import pytest

from lumen_etl.chain.ranges import Ranges
from lumen_etl.orchestration.graph import asset_tables
from lumen_etl.pipeline.plan import gap_jobs
from lumen_etl.pipeline.plugins.catalog import load_catalog
from lumen_etl.store.coverage.details import ledgers_without_optional_inputs
from lumen_etl.store.coverage.records import ALL_LEDGERS
from lumen_etl.store.postgres.database import connect
from lumen_etl.testing import DevRpc, write_lake
from tests.api.test_feed import page
from tests.pipeline.test_detail_tables import damage
from tests.pipeline.test_follower import catch_up, following
from tests.released.chain import released_chain
from tests.support.feeds import LAST
from tests.support.rollups import miscounted_rollups

# What 0.3.0 would have made of a plugin's table with the columns of `balance_changes`, under another name.
RENAME = """
insert into lumen.tables select '{name}', declaration || '{{"name": "{name}", "indexes": [], "version": 1}}'
from lumen.tables where name = 'balance_changes';
create table lumen_rows.{name} (like lumen_rows.balance_changes including defaults) partition by range (ledger);
create view public.{name} as select *, '' as change_id from lumen_rows.{name};
"""
PLUGIN = """
import polars as pl
from lumen_etl.plugin import Address, Amount, Boolean, Text, hookimpl, table

@table(name="{name}", columns=[Address("holder"), Amount("amount"), Boolean("authorized"), Text("change_type")])
def mine(changes):
    return changes.with_columns(holder=pl.lit("me"), amount=1, authorized=True)

@hookimpl
def register_tables():
    return [mine]
"""


@pytest.fixture(scope="module")
def chain():
    return released_chain()


@pytest.fixture(scope="module")
def lake(chain, tmp_path_factory):
    return write_lake(chain, tmp_path_factory.mktemp("lake"))


@pytest.fixture
def site(blank_site):
    """Ledgers 2-29 and 35-44 are held, 30-34 are skipped, and the follower's next ledger is 40."""
    shutil.unpack_archive(Path(__file__).parent / "0.3.0.tar.gz", blank_site.folder)
    with connect(blank_site.url) as connection:
        connection.execute((blank_site.folder / "database.sql").read_text())
    return blank_site


def test_following_stores_them_from_then_on_and_a_backfill_adds_history(site, chain, lake):
    assert not site.load(None, 2, 44, tables=site.catalog.appends).problems  # This is the upgrade's `rebuild`.
    assert site.rows("token_stats")
    assert not miscounted_rollups(site.url)
    with site.api() as api:
        first_page = page(api, path="/v1/tables/ledgers/rows")
    assert (first_page["rows"], first_page["next_cursor"]) == ([], None)

    with DevRpc(chain) as rpc, following(site, rpc, start_ledger=2):
        catch_up(site, chain)
    with site.pipeline() as pipeline:
        assert not gap_jobs(pipeline.prepare_database(), ALL_LEDGERS, site.catalog.everything)
        transfers = site.catalog.appends["transfers"].spec
        assert ledgers_without_optional_inputs(pipeline.connection, transfers) == Ranges([(2, 29), (35, 39)])
    status = json.loads(site.command("status", "--json"))
    assert not any(table["gaps"] or table["holes"] for table in status["tables"].values())
    assert site.table_status("transactions").states.held == Ranges([(40, LAST)])
    assert "2-29, 35-39 (read by an earlier version" in " ".join(site.command("status").split())
    with site.api() as api:
        assert [row["ledger"] for row in page(api, path="/v1/tables/ledgers/rows", limit=100)["rows"]] == list(
            range(40, LAST + 1)
        )

    before = site.rows("events"), site.rows("storage_changes")
    assert not site.load(lake, 2, 29).problems
    assert site.table_status("transactions").states.held == Ranges([(2, 29), (40, LAST)])
    assert (site.rows("events"), site.rows("storage_changes")) == before
    rewound = {row["table_name"] for row in site.query("select table_name from lumen.rewinds")}
    assert rewound == {"ledgers", "transactions"}
    assert "Ledgers 35-39 lie between indexed ranges and were stored before" in " ".join(site.command("status").split())
    assert damage(site, lake) == {}


@pytest.mark.parametrize("name", ["transactions", "lifetimes"])
def test_a_plugin_keeps_its_tables_name(site, lake, name):
    site.query(RENAME.format(name=name))
    (plugins := site.folder / "plugins").mkdir()
    (plugins / "mine.py").write_text(PLUGIN.format(name=name))
    built_in, site.catalog = site.catalog, load_catalog(plugins)
    assert not site.load(lake, 45, 49).problems
    assert [spec.name for spec in asset_tables(site.catalog)].count(name) == 1
    rows = site.query(f"select * from {name}")
    assert {row["holder"] for row in rows} == {"me"}
    assert site.table_status("calls").states.held == Ranges([(45, 49)])
    assert damage(site, lake) == {}

    # Without its plugin, the table is still left alone, until it is dropped.
    site.catalog = built_in
    site.load(lake, 50, 52)
    assert site.query(f"select * from {name}") == rows
    assert site.table_status("transfers").states.held.span_of(52)
    site.command("plugins", "drop", name, "--yes")
    assert not site.load(lake, 45, 55).problems
    assert site.table_status(name).states.held == Ranges([(45, 55)])


def test_a_users_table_or_view_keeps_its_name(site, lake):
    site.query("create table public.ledgers as select 1 as mine; create view public.lifetimes as select 2 as mine")
    assert not site.load(lake, 45, 49).problems
    assert site.value("select count(*) from lumen_ledgers") == 5
    site.load(lake, 50, 50, database_schema="stellar")
    assert site.query("select * from public.ledgers union all select * from public.lifetimes") == [
        {"mine": 1},
        {"mine": 2},
    ]
    assert site.value("select count(*) from stellar.lumen_ledgers") == 6
    assert site.value("select count(*) from stellar.lumen_lifetimes") == 0
