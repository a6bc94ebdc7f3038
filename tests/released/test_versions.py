"""A database that 0.3.0 made: its contracts' versions are renumbered, and only tables whose rows change are stale.

The dump holds ledgers 2 to 5, of which 5 was loaded first. The shop is upgraded in 3 and 5. In 4, its balance and an
NFT's count are evicted. The table `quick` is from a file in PLUGINS_DIR.
"""

import gzip
import json
from pathlib import Path

import pytest

from lumen_etl.store.postgres.database import connect
from tests.pipeline.test_interfaces import HASH, SHOP, history
from tests.pipeline.test_staleness import FILE
from tests.support.feeds import client_of
from tests.support.receivers import dispatching


@pytest.fixture
def released(blank_site):
    dump = Path(__file__).parent / "0.3.0-versions.sql.gz"
    with connect(blank_site.url) as connection:
        connection.execute(gzip.decompress(dump.read_bytes()).decode())
    return blank_site


def test_versions_are_renumbered_by_ledger(released, receiver):
    stored = "select wasm_hash, observed_at, version from lumen.versions order by seen"
    before = released.query(stored)
    assert [row["version"] for row in before] == [3, 1, 2]
    released.options["webhook_allow_private_targets"] = True
    first, second, third = (code.hex() for code in HASH.values())
    with released.api() as api, client_of(api, released.new_key()) as client, dispatching(released):
        assert released.query(stored) == [row | {"version": number} for number, row in enumerate(before, 1)]
        assert [(row["version"], row["wasm_hash"]) for row in history(api)] == [(3, third), (2, second), (1, first)]
        diff = api.get(f"/contracts/{SHOP}/interface/diff?from=1&to=2").json()["diff"]
        assert (diff["functions"]["added"], diff["functions"]["removed"]) == (["b() -> void"], [])
        client.create_webhook(f"{receiver.url}/up", kind="upgrade", since="2")
        assert {(body["version"], body["wasm_hash"]) for body in receiver.wait("up", 2)} == {(2, second), (3, third)}


def test_only_the_tables_whose_rows_change_are_stale(released):
    (released.folder / "quick.py").write_text(FILE.format(n=1))
    released.options["plugins_dir"] = released.folder
    assert len(released.rows("balances")) == 2
    assert "those of an earlier version" in released.command("status")
    assert "Nothing is stale" in released.command("rebuild", "quick")
    notices = json.loads(released.command("status", "--json"))["notices"]
    stale = {notice.split()[0] for notice in notices if " is stale: " in notice}
    assert stale == {"balance_changes", "liquidity_events", "nft_events", "swaps", "tokens"}
    with released.api() as api:
        assert [row["archived"] for row in api.get(f"/tokens/{SHOP}/balances").json()["data"]] == [True]
        released.command("rebuild")
        assert [(row["contract_id"], row["amount"]) for row in released.rows("balances")] == [(SHOP, 5)]
        assert [row["archived"] for row in api.get(f"/tokens/{SHOP}/balances").json()["data"]] == [True]
    status = released.command("status")
    assert "stale" not in status
    assert "those of an earlier version" not in status
