"""Connection poolers. `--pooler` runs any other test through one as well."""

import pytest

from lumen_etl.errors import ConfigError
from lumen_etl.store.postgres.database import open_database
from tests.cli.test_commands import green
from tests.support import oracle
from tests.support.pooler import pgbouncer


def test_a_backfill_through_pgbouncer_into_a_published_database(site, cluster, lake, chain):
    site.query("create publication everything for all tables")
    with pgbouncer(cluster, site.folder) as url_of:
        url = url_of(site.value("select current_database()"))
        site.command("backfill", "--lake", lake, "--from", 20, "--to", 39, database_url=url)
    assert site.rows("events") == oracle.of_chain(chain, first=20, last=39)
    assert green(site, "events") == [20]
    assert site.query("select tablename from pg_tables where schemaname = 'public'") == []


def test_a_pooler_that_shares_sessions_is_refused(site, cluster):
    with pgbouncer(cluster, site.folder, mode="transaction") as url_of:
        settings = site.settings(database_url=url_of(site.value("select current_database()")))
        with pytest.raises(ConfigError, match="pool_mode = session"), open_database(settings):
            pass
