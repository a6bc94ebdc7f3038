"""A database that holds other people's tables and publications."""

import re

import pytest

from lumen_etl.errors import ConfigError, StoreError
from lumen_etl.store.postgres.database import connect, open_database
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.store.schema.removal import drop_tables
from tests.support import feeds

VIEWS = "select array_agg(viewname::text order by viewname) from pg_views where schemaname = %s"
COUNTING_ROUTE = """
from lumen_etl.plugin import hookimpl

@hookimpl
def register_routes(routes, query):
    @routes.get("/counted")
    def counted():
        return query("select count(*) from transfers")
"""


def test_the_views_make_way_for_a_table_of_the_same_name(site, moves_lake):
    feeds.lean(site).query("create table public.transfers as select 'theirs' as note")
    held_back = site.load(moves_lake, 2, 19).tables["transfers"].error
    assert re.search(r'"transfers" already exists.*DATABASE_SCHEMA', str(held_back))

    site.load(moves_lake, 2, 19, database_schema="stellar")
    site.load(moves_lake, 20, feeds.LAST)  # Without the setting, which the database remembers.
    assert site.value("select count(*) from stellar.transfers") == len(feeds.moves())
    assert "events" in site.value(VIEWS, "stellar")
    assert site.value(VIEWS, "public") is None

    (site.folder / "counting.py").write_text(COUNTING_ROUTE)
    with site.api(plugins_dir=site.folder) as api:
        assert api.get("/counted").json() == [{"count": len(feeds.moves())}]

    with connect(site.url) as connection:
        drop_tables(connection, [declared_tables(connection)["transfers"]])
    assert "transfers" not in site.value(VIEWS, "stellar")
    assert site.query("table public.transfers") == [{"note": "theirs"}]


def test_views_move_with_what_users_built_on_them(site, moves_lake):
    feeds.lean(site).load(moves_lake, 2, feeds.LAST)
    site.query("create view mine as select count(*) from transfers; grant select on transfers to pg_monitor")
    ours = [name for name in site.value(VIEWS, "public") if name != "mine"]
    with connect(site.url) as reader, reader.transaction():
        reader.execute("table mine")
        with pytest.raises(StoreError, match="while a query reads them"):
            site.load(moves_lake, 2, 3, database_schema="stellar")
    assert site.value(VIEWS, "stellar") is None

    with open_database(site.settings(database_schema="stellar")):
        assert (site.value(VIEWS, "stellar"), site.value(VIEWS, "public")) == (ours, ["mine"])
    assert site.value("table mine") == len(feeds.moves())
    assert site.value("select has_table_privilege('pg_monitor', 'stellar.transfers', 'select')")
    with pytest.raises(ConfigError, match="lumen_rows is reserved"):
        site.load(moves_lake, 2, 3, database_schema="lumen_rows")


@pytest.mark.parametrize("older_segments", [False, True])
def test_rows_are_written_and_replaced_under_a_publication(site, new_site, moves_lake, changed_lake, older_segments):
    site.load(moves_lake, 2, 29)
    if older_segments:
        for row in site.query("select oid::regclass::text from pg_class where relispartition and relkind = 'r'"):
            site.query(f"alter table {row['oid']} replica identity default")
    site.query("create publication everything for all tables")
    site.load(moves_lake, 30, 39)
    site.load(changed_lake, 2, 39, force=True)

    (clean := new_site()).load(changed_lake, 2, 39)
    assert site.dump() == clean.dump()


def test_sql_finds_the_views_and_never_moves_them(site, lake):
    site.load(lake, 2, 5, database_schema="stellar")
    count = site.value("select count(*) from stellar.events")
    assert f"is {count}" in site.command("sql", "select 'is ' || count(*) from events", database_schema="other")
    assert site.value("select count(*) from stellar.events") == count
