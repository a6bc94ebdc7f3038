"""Makes 0.3.0.tar.gz: a database, key files, a dump, cursors and a webhook, as that release leaves them.

Copy this folder into the tests of a checkout of 0.3.0, and run `python -m tests.released.make` there.
"""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

from lumen_etl.ranges import Span
from lumen_etl.store.cluster import Cluster, install_postgres
from lumen_etl.store.database import connect

from lumen_etl import __version__
from lumen_etl.store import gaps, progress
from lumen_etl.store.schema import declared_tables
from lumen_etl.testing import write_lake
from tests.feeds import client_of, want
from tests.harness import Site, wait_until
from tests.released.chain import released_chain
from tests.test_dumps import dump
from tests.test_webhooks import dispatching


def fill(site, lake):
    """Ledgers 2-29 and 35-44 are held, and 30-34 are skipped. Returns what a user would have kept."""
    site.options["webhook_allow_private_targets"] = "loopback"
    site.load(lake, 2, 29)
    want(site, 30, 34)
    site.load(lake, 35, 39)
    with connect(site.url) as connection:
        for spec in declared_tables(connection).values():
            gaps.skip(connection, spec, Span(30, 34))
        progress.record_following(connection, 39)
        progress.record_follower(connection, 40)
    with site.api() as api, client_of(api, key := site.new_key()) as client:
        # Its own API answers 404 there, so the deliveries stay pending.
        hook = client.create_webhook(f"{api.base_url}/nowhere", kind="table", table="transfers")
        with dispatching(site):
            site.load(lake, 40, 41)
            wait_until(lambda: client.webhooks()[0]["next_ledger"] == 42)
        site.load(lake, 42, 44)
        for table in ("transfers", "storage_changes"):
            dump(site, table)
        return {
            "api_key": key,
            "webhook": {"id": hook["id"], "secret": hook["secret"]},
            "public_key": api.get("/v1/keys").json()["keys"][0]["public_key"],
            "feed_cursor_after_50_transfers": client.page(table="transfers", limit=50).next_cursor,
            "feed_cursor_at_the_tip": client.page(table="transfers").next_cursor,
            "page_cursor_after_10_transfers": api.get("/transfers", params={"limit": 10, "after": ""}).json()[
                "next_cursor"
            ],
        }


def main():
    assert __version__ == "0.3.0"
    with tempfile.TemporaryDirectory() as name, (cluster := Cluster(Path(name))).running():
        (folder := Path(name) / "site").mkdir()
        site = Site(cluster.url("postgres"), folder)
        kept = fill(site, write_lake(released_chain(), Path(name) / "lake"))
        (folder / "kept.json").write_text(json.dumps(kept, indent=2))
        command = [install_postgres() / "pg_dump", "--no-owner", "--inserts", site.url]
        lines = subprocess.check_output(command, text=True).splitlines()
        (folder / "database.sql").write_text("\n".join(line for line in lines if not line.startswith("\\")))
        shutil.make_archive(str(Path(__file__).with_name("0.3.0")), "gztar", folder)


if __name__ == "__main__":
    main()
