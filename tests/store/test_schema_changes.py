"""Tables change beside users' own objects, long readers and the follower, and none of them stops the rest."""

import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import polars as pl
import pytest

from lumen_etl.chain.ranges import Ranges
from lumen_etl.plugin import Address, Amount, Integer, Text, latest, table, topic, value
from lumen_etl.store.postgres.cluster import install_postgres
from lumen_etl.store.postgres.database import connect
from lumen_etl.store.write import staging
from lumen_etl.testing import Chain, DevRpc, account, contract, transfer, write_lake
from lumen_plugins.transfers import transfers
from tests.pipeline.test_follower import catch_up, following
from tests.support.harness import wait_until

TOKEN, HOLDERS = contract("token"), 7
ADDED, BY_AMOUNT = {"note": Text("note")}, ["amount"]

PLUGIN_FILE = """
from lumen_etl.plugin import Integer, hookimpl, latest, table

@table(columns=[Integer("n")])
def ticks(events):
    return events.with_columns(n=1)

@hookimpl
def register_tables():
    return [ticks, latest("last_ticks", of=ticks, key="contract_id")]
"""


def receipts(events):
    return events.select(
        "event_id", holder=topic(2).address(), amount=value().i128(), spare=pl.lit(None), note=pl.lit("new")
    )


def install(site, version=1, *, key="holder", indexes=(), latest_indexes=(), **changes):
    """A change of None removes a column."""
    columns = {"holder": Address("holder"), "amount": Amount("amount"), "spare": Integer("spare")} | changes
    options = {"columns": [column for column in columns.values() if column], "indexes": indexes}
    append = table(events="transfer", version=version, **options)(receipts)
    site.install(transfers, append, latest("newest", of=append, key=key, indexes=latest_indexes))


def close(chain, ledgers=1):
    """Each ledger pays its own number to the next holder."""
    for _ in range(ledgers):
        chain.close(transfer(TOKEN, account("payer"), account(str((chain.latest + 1) % HOLDERS)), chain.latest + 1))
    return chain


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    """Ledgers 2 to 59, of which `site` has those up to 29."""
    return write_lake(close(Chain(), 58), tmp_path_factory.mktemp("lake"))


@pytest.fixture
def site(site, lake):
    install(site)
    site.load(lake, 2, 29)
    return site


@pytest.fixture
def swapping(monkeypatch):
    monkeypatch.setattr(staging, "_MIN_ROWS_TO_SWAP", 1)
    monkeypatch.setattr(staging, "_BULK_ADVANTAGE", 10**6)


def amounts(site, name):
    return site.value(f"select array_agg(amount::int order by amount) from {name}")


def newest(last):
    return list(range(last - HOLDERS + 1, last + 1))


def columns_of(site, view):
    return list(site.query(f"select * from {view} limit 1")[0])


def index_definitions(site, name):
    query = """select array_agg(substring(pg_get_indexdef(indexrelid) from '\\(.*\\)') order by indexrelid)
               from pg_index where indrelid = %s::regclass and indisvalid"""
    return site.value(query, f'lumen_rows."{name}"')


def segment_names(site):
    query = """select array_agg(relname::text order by relname) from pg_class
               where relname ~ '^receipts[$]' and relkind = 'r'"""
    return site.value(query)


def may_select(site, relation):
    return site.value("select has_table_privilege('pg_monitor', %s, 'select')", relation)


@contextmanager
def pg_dump(site):
    """A real dump, which keeps its snapshot and its locks because nobody reads its output until the block ends."""
    site.query("create table if not exists bulk as select repeat('x', 100) from generate_series(1, 100000)")
    command = [install_postgres() / "pg_dump", site.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.read(1)
            yield
            assert process.poll() is None
        finally:
            process.stdout.read()
    assert process.returncode == 0


def test_views_grants_and_indexes_survive_an_added_column(site, lake):
    site.query(
        """create view totals as select sum(amount) from receipts; create view everything as table newest;
           grant select on receipts, newest to pg_monitor; alter view newest set (security_barrier);
           create index mine on lumen_rows.receipts (amount, holder); create index own on lumen_rows.newest (spare)"""
    )
    install(site, 2, latest_indexes=BY_AMOUNT, **ADDED)
    assert not site.load(lake, 2, 59).problems
    assert site.value("table totals") == sum(range(2, 60))
    assert amounts(site, "everything") == amounts(site, "newest where note = 'new'") == newest(59)
    assert may_select(site, "receipts")
    assert may_select(site, "newest")
    assert site.value("select reloptions from pg_class where oid = 'public.newest'::regclass") == [
        "security_barrier=true"
    ]
    assert index_definitions(site, "receipts") == ["(amount, holder)"]
    assert index_definitions(site, "newest") == ["(holder)", "(ledger)", "(spare)", "(amount)"]

    install(site, 2, latest_indexes=["note"], **ADDED)
    site.load(lake, 2, 59)
    assert index_definitions(site, "newest") == ["(holder)", "(ledger)", "(spare)", "(note)"]


def test_a_new_key_keeps_what_was_built_on_a_latest_table(site, lake):
    site.query("create view mine as table newest; create index own on lumen_rows.newest (spare)")
    install(site, key="amount")
    assert not site.load(lake, 2, 29).problems
    assert amounts(site, "mine") == list(range(2, 30))
    assert index_definitions(site, "newest") == ["(spare)", "(amount)", "(ledger)"]


def test_indexes_and_views_survive_the_replacement_of_segments(site, lake, swapping):
    first, second = segment_names(site)
    site.query(
        f"""create index everywhere on lumen_rows.receipts ((amount % 2)) where amount > 5;
            create index here on lumen_rows."{first}" (spare); create view direct as table lumen_rows."{second}" """
    )
    assert not site.load(lake, 2, 59, force=True).problems
    names = segment_names(site)
    assert (names[0] != first, names[1] == second) == (True, True)
    assert amounts(site, "direct") == list(range(20, 40))
    assert names[0] in site.value(
        "select indrelid::regclass::text from pg_index where indexrelid = 'lumen_rows.here'::regclass"
    )
    assert [sum("amount" in index for index in index_definitions(site, name)) for name in names] == [1, 1, 1]


@pytest.mark.parametrize("change", [None, Text("spare")], ids=["removed", "retyped"])
def test_a_column_that_nothing_uses_goes_and_the_rest_stays(site, lake, change):
    site.query(
        """create view mine as select amount from newest; grant select on receipts to pg_monitor with grant option;
           grant select (holder) on receipts to pg_signal_backend;
           alter default privileges grant select on tables to pg_read_all_stats"""
    )
    install(site, 2, spare=change)
    with site.api() as api:
        assert "spare" in api.get("/tables/newest").json()["data"][0]
        assert not site.load(lake, 2, 59).problems
        assert ("spare" in api.get("/tables/newest").raise_for_status().json()["data"][0]) == bool(change)
    assert amounts(site, "mine") == newest(59)
    assert ("spare" in columns_of(site, "receipts")) == ("spare" in columns_of(site, "newest")) == bool(change)
    assert not [name for name in columns_of(site, "receipts") if "$" in name]
    assert site.value("select has_table_privilege('pg_monitor', 'receipts', 'select with grant option')")
    assert site.value("select has_column_privilege('pg_signal_backend', 'receipts', 'holder', 'select')")
    assert not site.value("select has_table_privilege('pg_read_all_stats', 'receipts', 'select')")


@pytest.mark.parametrize(
    ("statement", "name", "change"),
    [
        ("create view mine as select spare from receipts", "view public.mine", None),
        ("create materialized view mine as table newest", "materialized view public.mine", Text("spare")),
        ("create index mine on lumen_rows.receipts (spare)", "index lumen_rows.mine", None),
    ],
)
def test_a_column_in_use_holds_back_its_table_until_it_is_free(site, caplog, statement, name, change):
    site.query(f"set search_path = public; {statement}")
    install(site, 2, spare=change)
    with DevRpc(chain := close(Chain(), 30)) as rpc, following(site, rpc, start_ledger=30):
        catch_up(site, chain)
        assert amounts(site, "transfers") == list(range(2, 32))
        assert f"spare is used by {name}. Drop that" in caplog.text
        assert site.table_status("receipts").gaps == site.table_status("newest").gaps == Ranges([(30, 31)])

        site.query(f"drop {name}")
        catch_up(site, close(chain))
        assert amounts(site, "newest")[-1] == 32
    site.load(None, 2, 32, tables=["receipts"])
    assert amounts(site, "receipts") == list(range(2, 33))


def test_a_column_and_an_index_are_added_beside_pg_dump_and_the_follower(site, caplog):
    site.query("create view mine as table newest; grant select on newest to pg_monitor")
    install(site, 2, latest_indexes=BY_AMOUNT, **ADDED)
    waiting = """select count(*) from pg_locks join pg_stat_activity using (pid)
                 where not granted and locktype = 'relation' and datname = current_database()"""
    with DevRpc(chain := close(Chain(), 29)) as rpc, site.api() as api, ExitStack() as stack:
        with pg_dump(site):
            stack.enter_context(following(site, rpc, start_ledger=30))
            for _ in range(3):
                catch_up(site, close(chain))
                assert site.value(waiting) == 0
                assert api.get("/tables/transfers").json()["data"][0]["ledger"] == chain.latest
                assert len(api.get("/tables/newest").json()["data"]) == HOLDERS
            assert "receipts cannot be changed while it is in use by process" in caplog.text
            assert "(pg_dump)" in caplog.text
            assert site.table_status("newest").gaps == Ranges([(30, 33)])

        catch_up(site, close(chain))
        assert {row["note"] for row in api.get("/tables/newest").json()["data"]} == {None, "new"}
        wait_until(lambda: "(amount)" in index_definitions(site, "newest"))
        site.load(None, 2, chain.latest, tables=["receipts"])
    assert amounts(site, "mine") == newest(chain.latest)
    assert may_select(site, "newest")


def test_an_index_waits_for_pg_dump_while_its_table_is_written(site):
    install(site, latest_indexes=BY_AMOUNT)
    building = """select count(*) from pg_stat_progress_create_index
                  where datname = current_database() and phase = 'waiting for old snapshots'"""
    with DevRpc(chain := close(Chain(), 29)) as rpc:
        with pg_dump(site), following(site, rpc, start_ledger=30):
            wait_until(lambda: site.value(building))
            catch_up(site, close(chain, 2))
            assert amounts(site, "newest") == newest(32)
        # The follower was stopped in the middle of the build, which left an invalid index.
        with following(site, rpc, start_ledger=30):
            wait_until(lambda: "(amount)" in index_definitions(site, "newest"))
    assert site.value("select count(*) from pg_index where indrelid = 'lumen_rows.newest'::regclass") == 3


@pytest.mark.parametrize("change", [ADDED, {"indexes": ["holder"]}], ids=["column", "index"])
def test_the_follower_adds_to_a_segment_from_before_a_change(site, change):
    install(site, 2, **change)
    site.load(None, 2, 19, tables=["receipts"])
    before = segment_names(site)
    with DevRpc(chain := close(Chain(), 30)) as rpc, pg_dump(site), following(site, rpc, start_ledger=30):
        catch_up(site, chain)
    assert (segment_names(site), amounts(site, "newest")) == (before, newest(31))
    site.load(None, 2, 31, tables=["receipts"])
    with site.api() as api:
        rows = api.get("/tables/receipts", params={"holder": account("3")}).json()["data"]
    assert [row["ledger"] for row in rows] == [31, 24, 17, 10, 3]
    assert ["(holder)" in index_definitions(site, name) for name in segment_names(site)] == ["indexes" in change] * 2


def test_a_segment_that_must_be_replaced_holds_back_only_its_table(site):
    rekeyed = replace(site.catalog.appends["receipts"].declared, key=("holder",), version=2)
    site.install(transfers, rekeyed)
    with DevRpc(chain := close(Chain(), 29)) as rpc, ExitStack() as stack:
        with connect(site.url) as analyst, analyst.transaction():
            analyst.execute("select count(*) from receipts")
            stack.enter_context(following(site, rpc, start_ledger=30))
            catch_up(site, chain)
            assert (amounts(site, "transfers")[-1], amounts(site, "receipts")[-1]) == (30, 29)
        catch_up(site, close(chain))
    assert amounts(site, "receipts")[-2:] == [29, 31]


def test_a_table_is_dropped_beside_a_follower_that_has_its_plugin(new_site):
    site = new_site()
    (folder := site.folder / "plugins").mkdir()
    (folder / "ticks.py").write_text(PLUGIN_FILE)
    site.options["plugins_dir"] = folder
    leftovers = """select array(select relname::text from pg_class where relname ~ '^(last_)?ticks' union all
                                select table_name from lumen.coverage where table_name = 'ticks' union all
                                select table_name from lumen.summaries where table_name = 'ticks' union all
                                select name from lumen.tables where name ~ 'ticks')"""

    def reach(ledger):
        wait_until(
            lambda: follower.poll() is not None or site.value("select follower_next from lumen.progress") == ledger + 1
        )
        assert follower.poll() is None, follower.log()

    with (
        DevRpc(chain := close(Chain(), 3)) as rpc,
        site.background("follow", "--rpc", rpc.url, start_ledger=2, poll_interval_secs=0.02) as follower,
    ):
        reach(chain.latest)
        (folder / "ticks.py").unlink()
        site.command("plugins", "drop", "ticks", "--yes")
        for _ in range(2):
            reach(close(chain).latest)
    assert amounts(site, "transfers") == list(range(2, chain.latest + 1))
    assert site.value(leftovers) == []
    assert site.value("select errors from lumen.progress") == 0


def test_dropping_a_table_names_a_users_view_and_waits_for_a_reader_without_stopping_writes(site, lake):
    site.install(transfers)
    site.query("create view public.mine as table newest")
    assert "still used by view public.mine" in site.command("plugins", "drop", "receipts", "--yes", status=1)
    site.query("drop view mine")
    with connect(site.url) as analyst, analyst.transaction():
        analyst.execute("table receipts")
        dropping = site.start("plugins", "drop", "receipts", "--yes")
        wait_until(lambda: "waiting" in dropping.log())
        assert not site.load(lake, 30, 39).problems
    assert dropping.wait(60) == 0, dropping.log()
    assert site.value("select to_regclass('lumen_rows.receipts')") is None
