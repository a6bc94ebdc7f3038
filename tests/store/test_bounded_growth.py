"""Under retention, the database stops growing, and a full disk is freed."""

import pytest
from stellar_sdk import scval

from lumen_etl.pipeline.plugins.installation import load_installation
from lumen_etl.plugin import latest
from lumen_etl.store.postgres.database import connect, open_database
from lumen_etl.store.retention import tombstones
from lumen_etl.store.retention.policy import Retention
from lumen_etl.testing import (
    Chain,
    DevRpc,
    account,
    contract,
    event,
    evict,
    instance,
    remove,
    transaction,
    write,
    write_lake,
)
from lumen_plugins.state import contract_data
from tests.pipeline.test_late_follower import enforce
from tests.support import oracle
from tests.support.harness import wait_until, walk

OWNER = contract("owner")
SEGMENT_BYTES = "select sum(pg_relation_size(oid)) from pg_class where relispartition and relkind = 'r'"


def test_retention_frees_the_disk_of_a_follower_that_waits_for_room(site, lake, chain):
    """On the private server, whose disk is watched. All ledgers share a segment, so retention has to delete rows."""
    del site.options["database_url"], site.options["partition_ledgers"]
    with open_database(site.settings(network=chain.network.passphrase)) as database, DevRpc(chain) as rpc:
        site.url = database.url
        site.load(lake, 2, 98)
        full, balances = site.value(SEGMENT_BYTES), site.rows("balances")
        with site.background("follow", "--rpc", rpc.url, retention_ledgers=5, min_free_disk_mb=2**40) as follower:
            wait_until(lambda: "Paused" in follower.log() and site.value(SEGMENT_BYTES) < full / 2)
        assert site.rows("events") == oracle.of_chain(chain, first=94, last=98)
        assert site.rows("balances") == balances


def test_a_fetched_instance_lasts_only_while_something_stored_needs_it(site):
    passing, token, active, redeployed = map(contract, ["passing", "token", "active", "redeployed"])
    name = scval.to_string("Old")
    metadata = {"METADATA": {"decimal": scval.to_uint32(2), "name": name, "symbol": name}}
    chain = Chain()
    chain.close(*(instance(address, b"\1" * 32, metadata) for address in (passing, token, active)))
    chain.close(
        transaction(write(token, ["Balance", account("holder")], 5), instance(redeployed, b"\1" * 32, metadata)),
        *(event(address, ["ping"]) for address in (passing, token, active, redeployed, contract("undeployed"))),
    )
    chain.close_empty(40)
    chain.close(event(active, ["ping"]))
    site.load(write_lake(chain, site.folder / "lake"), 3, chain.latest)
    with DevRpc(chain) as rpc:
        site.learn(rpc)
    assert site.value("select count(*) from lumen.instances") == 5

    enforce(site, chain.latest)
    assert {row["contract_id"] for row in site.query("table lumen.instances")} == {token, active}
    with site.api() as api:
        assert [api.get(f"/tokens/{c}").json()["decimals"] for c in (token, active, redeployed)] == [2, 2, 2]


def temporary(name, value=1, **options):
    return write(OWNER, name, value, temporary=True, **options)


def expire(name):
    return evict(OWNER, name, temporary=True)


def lake_with(folder, changes):
    """Ledgers 2 to 99. `changes` gives the actions of some."""
    chain = Chain()
    for ledger in range(2, 100):
        chain.close(*changes.get(ledger, ()))
    return write_lake(chain, folder / "lake")


def prune_to(site, floor, ledgers=20):
    installation = load_installation(None)
    with connect(site.url) as connection:
        retention = Retention(ledgers, 20, tables=site.catalog.everything, lifetimes=installation.lifetimes)
        retention.enforce(connection, floor + ledgers - 1)
    assert site.value("select retention_floor from lumen.progress") == floor


def keys(site):
    return {row["key"]: row["change_type"] for row in site.rows("contract_data_latest")}


@pytest.mark.parametrize("retention", [20, 10], ids=["segments", "rows"])
def test_keys_that_come_and_go_leave_nothing_behind(site, retention, monkeypatch):
    monkeypatch.setattr(tombstones, "_ROWS_PER_STEP", 3)
    changes = {n: [temporary(f"k{n}", created=True), temporary(f"k{n - 10}", 2)] for n in range(20, 100)}
    for ledger in range(20, 30):
        changes[ledger].pop()
    for ledger in range(45, 100):
        changes[ledger].append(expire(f"k{ledger - 25}"))
    changes[21] += [write(OWNER, name, 1, created=True) for name in ("archived", "removed")]
    changes[22] += [evict(OWNER, "archived"), remove(OWNER, "removed")]
    site.load(lake_with(site.folder, changes), 20, 99)
    for floor in (40, 60, 80):
        prune_to(site, floor, retention)
    expected = {f"k{n}": "evicted" if n < 75 else "updated" if n < 90 else "created" for n in range(55, 100)}
    assert keys(site) == expected | {"archived": "evicted"}
    remembered = site.value("select count(*) from lumen.first_rows where table_name = 'contract_data_latest'")
    assert remembered == len(range(55, 80)) + 1


@pytest.mark.parametrize("contracts", [[], [OWNER]], ids=["all", "one"])
def test_no_older_backfill_brings_back_a_deleted_key_or_loses_a_live_one(site, contracts):
    lake = lake_with(
        site.folder,
        {
            5: [temporary(name, created=True) for name in ("inherited", "reborn", "lasting")],
            25: [temporary(name, created=True) for name in ("brief", "quiet", "across_a_hole")],
            26: [expire("inherited"), expire("reborn")],
            27: [temporary("reborn", created=True)],
            35: [expire("brief"), expire("reborn")],
            45: [temporary("across_a_hole", 2)],
            65: [expire("across_a_hole")],
        },
    )
    site.load(lake, 20, 39, contracts=contracts)
    site.load(lake, 60, 99, contracts=contracts)
    prune_to(site, 80)
    unfinished = dict.fromkeys(["inherited", "reborn", "across_a_hole"], "evicted")
    assert keys(site) == unfinished | {"quiet": "created"}

    live = {"quiet": "created", "lasting": "created"}
    for first, last in ((2, 19), (40, 59), (20, 29)):  # The last were read before, and lack the deletions.
        site.load(lake, first, last, contracts=contracts)
    assert keys(site) == unfinished | live
    site.command("verify", "--stored-only")
    prune_to(site, 80)
    assert keys(site) == live

    for first, last in ((2, 19), (27, 29), (40, 59)):
        site.load(lake, first, last, contracts=contracts, force=True)
        assert keys(site) == live
    with site.api() as api:
        assert {row["key"] for row in walk(api, f"/contracts/{OWNER}/data", rows="keys")} == live.keys()


@pytest.mark.parametrize(
    ("key", "deleted_when", "complaint"),
    [
        ("contract_id", (), "go together"),
        ("key_hash", {"change_type": "removed"}, "need contract_id in the key"),
        ("contract_id", {"chnage_type": "removed"}, "Text columns of contract_data"),
    ],
)
def test_a_wrong_lifetime_is_refused(key, deleted_when, complaint):
    with pytest.raises(ValueError, match=complaint):
        latest("x", of=contract_data, key=key, created_when={"change_type": "created"}, deleted_when=deleted_when)
