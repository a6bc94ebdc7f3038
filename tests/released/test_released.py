"""What release 0.3.0 stored and handed out goes on working."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest

from lumen_etl.client import verify_webhook
from lumen_etl.store.postgres.database import connect
from lumen_etl.testing import DevRpc, write_lake
from tests.api.test_feed import drain, page
from tests.pipeline.test_dumps import dump, manifest, on_disk, replayed
from tests.released.chain import released_chain
from tests.support.feeds import LAST, as_moves, client_of, moves
from tests.support.harness import walk
from tests.support.receivers import dispatching

HELD = moves(2, 29) + moves(35, 44)


@pytest.fixture(scope="module")
def released_lake(tmp_path_factory):
    return write_lake(released_chain(), tmp_path_factory.mktemp("lake"), node_seed=5)


@pytest.fixture
def upgraded(blank_site):
    """The site, after the upgrade's one step, and what its user had kept."""
    site = blank_site
    shutil.unpack_archive(Path(__file__).parent / "0.3.0.tar.gz", site.folder)
    with connect(site.url) as connection:
        connection.execute((site.folder / "database.sql").read_text())
    assert site.value("select version_num from lumen.alembic_version") == "0004"
    before = [site.rows(table) for table in ("events", "storage_changes", "transfers", "balances")]
    site.command("rebuild")
    before[2] = [row | {"operation_type": None, "to_muxed_id_type": None} for row in before[2]]
    assert [site.rows(table) for table in ("events", "storage_changes", "transfers", "balances")] == before
    site.options["webhook_allow_private_targets"] = "loopback"
    return site, json.loads((site.folder / "kept.json").read_text())


def test_the_database_is_whole_and_verifies_against_nodes_with_other_orders(upgraded, released_lake):
    site, _ = upgraded
    status = json.loads(site.command("status", "--json"))["tables"]
    assert {(str(own["gaps"]), str(own["skipped"]), str(own["holes"])) for own in status.values()} == {
        ("[]", "[[30, 34]]", "[]")
    }
    site.command("verify")
    site.command("verify", "--lake", released_lake)
    with DevRpc(released_chain(), node_seed=9) as rpc:
        site.command("verify", "--rpc", rpc.url)
    assert not site.query("select * from lumen.rewinds")


def test_cursors_the_webhook_and_the_dump_go_on(upgraded, released_lake, receiver):
    site, kept = upgraded
    with (
        site.api() as api,
        client_of(api, kept["api_key"], strict=True, public_key=kept["public_key"]) as client,
    ):
        assert as_moves(drain(api, kept["feed_cursor_after_50_transfers"])[0]) == HELD[50:]
        older = api.get("/transfers", params={"after": kept["page_cursor_after_10_transfers"], "limit": 1000})
        assert older.json()["data"] == walk(api, "/transfers", limit=1000)[10:]
        busiest, *others = api.get("/contracts").json()  # That release's cursor was the last contract's id.
        assert api.get("/contracts", params={"after": busiest["contract_id"]}).json()["data"] == others
        assert as_moves(replayed(client, site)) == HELD
        changes = pl.read_parquet(site.folder / "dumps/storage_changes")["change_id"].to_list()
        assert [row["change_id"] for row in replayed(client, site, table="storage_changes")] == changes

        client.update_webhook(kept["webhook"]["id"], url=f"{receiver.url}/a")
        site.load(released_lake, 45, LAST)
        with dispatching(site):
            assert as_moves(receiver.wait("a", len(moves(40)))) == moves(40)
        for headers, body in receiver.requests["a"]:
            verify_webhook(kept["webhook"]["secret"], body, headers)
        assert as_moves(drain(api, kept["feed_cursor_at_the_tip"])[0]) == moves(45)
        assert dump(site).rows_written == len(moves(45))
        assert manifest(site)["extra_columns"] == [], "new files must have the columns of the old ones"

        site.load(released_lake, 30, 34)
        assert page(api, kept["feed_cursor_at_the_tip"])["rewind"]["ledger"] == 30
        dump(site)
        assert as_moves(replayed(client, site)) == on_disk(site) == moves()
        assert manifest(site)["skipped"] == []
