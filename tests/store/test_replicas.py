"""What docs/replication.md says of read replicas and logical replication, tried on real ones."""

import shutil
import subprocess

import pytest

from lumen_etl.cli.ports import unused_address
from lumen_etl.store.postgres.cluster import Cluster, install_postgres, without_root
from lumen_etl.store.postgres.database import connect
from tests.support.harness import Site, wait_until

SERVER = {"shared_buffers": "16MB", "fsync": "off", "wal_level": "logical", "max_wal_senders": 10}


@pytest.fixture(scope="module")
def primary(tmp_path_factory):
    with (server := Cluster(tmp_path_factory.mktemp("primary"), **SERVER)).running():
        yield server


def new_database(server, name, folder):
    with connect(server.url("postgres")) as connection:
        connection.execute(f"create database {name}")
    return Site(server.url(name), folder)


def test_a_read_replica_has_every_row_and_refuses_writers_clearly(primary, lake, tmp_path):
    site = new_database(primary, "physical", tmp_path)
    site.load(lake, 2, 19)
    standby = Cluster(tmp_path / "standby", **SERVER)
    standby.folder.mkdir(parents=True)
    shutil.copy(primary.folder / "password", standby.folder)
    backup = [install_postgres() / "pg_basebackup", "--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
    subprocess.run([*without_root(), *backup, "--dbname", site.url, "--pgdata", standby.folder / "data"], check=True)
    with standby.running():
        replica = Site(standby.url("physical"), tmp_path)
        site.load(lake, 20, 59)
        written = site.value("select pg_current_wal_flush_lsn()")
        wait_until(lambda: replica.value("select pg_last_wal_replay_lsn() >= %s", written))
        assert replica.dump() == site.dump()
        assert "2-59" in replica.command("status")
        for command in (["serve"], ["dispatch"], ["backfill", "--lake", lake, "--from", 60, "--to", 61]):
            assert "is a read replica" in replica.command(*command, status=1, api_bind_addr=unused_address())


def test_a_logical_subscriber_gets_latest_tables_whole_and_history_only_in_part(primary, lake, tmp_path):
    site, subscriber = (new_database(primary, name, tmp_path) for name in ("publisher", "subscriber"))
    site.load(lake, 2, 9)
    tables = ("lumen_rows.balances", "lumen_rows.transfers")
    site.query(f"create publication mine for table {', '.join(tables)} with (publish_via_partition_root)")
    site.query("select pg_create_logical_replication_slot('mine', 'pgoutput')")  # Both are on one server.
    subscriber.query("create schema lumen_rows")
    for table in tables:
        columns = """select string_agg(format('%%I %%s', attname, format_type(atttypid, atttypmod)), ', ')
                     from pg_attribute where attrelid = %s::regclass and attnum > 0"""
        subscriber.query(f"create table {table} ({site.value(columns, table)})")
    subscriber.query(f"create subscription mine connection '{site.url}' publication mine with (create_slot = false)")
    wait_until(lambda: subscriber.value("select bool_and(srsubstate = 'r') from pg_subscription_rel"))

    site.load(lake, 10, 59)
    site.load(lake, 10, 19, force=True)
    wait_until(lambda: subscriber.rows(tables[0]) == site.rows(tables[0]))
    # The segment from ledger 0 existed, and took rows one by one. The later ones were attached with theirs.
    assert subscriber.rows(tables[1]) == [row for row in site.rows(tables[1]) if row["ledger"] < 20]
