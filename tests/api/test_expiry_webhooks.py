"""Tests webhooks of the kind `expiry`. Each receiver is on loopback."""

from contextlib import closing, contextmanager

import psycopg
import pytest

from lumen_api.database_access import DatabaseAccess
from lumen_api.extensions import Extensions
from lumen_api.webhooks import expiries
from lumen_etl.client import verify_webhook
from lumen_etl.pipeline.plugins.discovery import load_plugins
from lumen_etl.store.postgres.database import open_database
from lumen_etl.testing import (
    INSTANCE_KEY,
    Chain,
    DevRpc,
    evict,
    lifetime,
    wasm_hash,
    wasm_lifetime,
    write,
    write_archive,
    write_lake,
)
from tests.pipeline.test_follower import catch_up, following
from tests.support.feeds import client_of, want
from tests.support.harness import failure, wait_until
from tests.support.receivers import dispatching, followed, reached
from tests.support.snapshots import take_snapshot
from tests.support.whole_ledgers import OTHER, SHOP, SHOP_CODE, deployment

EXPIRY = {"kind": "expiry", "contract_id": SHOP, "ledgers_ahead": 5}


@pytest.fixture
def client(site):
    site.options["webhook_allow_private_targets"] = "loopback"
    with site.api() as api, client_of(api, key := site.new_key()) as client:
        api.headers["x-api-key"], client.api = key, api
        yield client


def made(name, live_until, owner=SHOP, **options):
    return lifetime(owner, [name], live_until, created=True, **options)


def warned(bodies):
    return sorted((body["live_until_ledger"], body["key"][0] if body["key"] else body["entry_type"]) for body in bodies)


def queued(site):
    rows = site.query("select convert_from(body, 'utf8')::json as body from lumen.deliveries")
    return [row["body"] for row in rows]


@contextmanager
def queuer(site):
    with (
        open_database(site.settings()) as database,
        closing(DatabaseAccess.open(database, Extensions.load(load_plugins()))) as db,
    ):
        yield expiries.ExpiryQueuer(db)


def drain(one):
    while one.advance():
        pass


def test_two_dispatchers_warn_once_of_each_lifetime_at_the_tip(site, client, receiver):
    chain = Chain()
    chain.close(*deployment(), made("Past", 2), made("Soon", 7), made("Foreign", 7, OTHER))
    chain.close(made("Later", 12), made("Extended", 12), made("Removed", 12))
    with DevRpc(chain) as rpc, following(site, rpc, "ledgers", contract_ids=[SHOP, OTHER]):
        catch_up(site, chain)
        hook = client.create_webhook(f"{receiver.url}/all", **EXPIRY)
        vital = client.create_webhook(f"{receiver.url}/vital", **EXPIRY, filter={"entry_type": ["instance", "code"]})

        def close(*actions):
            chain.close(*actions)
            reached(client, hook, chain.latest + 1)

        with dispatching(site), dispatching(site):
            assert warned(receiver.wait("all", 1)) == [(7, "Soon")]
            close(lifetime(SHOP, ["Extended"], 900), lifetime(SHOP, ["Removed"], None))
            close(lifetime(SHOP, ["Soon"], 9))
            close(made("Brief", 8, temporary=True))
            assert warned(queued(site)) == [(7, "Soon"), (8, "Brief"), (9, "Soon")]
            close()
            assert receiver.wait("all", 4)[-1] | {"ledger_key_hash": None} == {
                "type": "entry.expiring",
                "contract_id": SHOP,
                "entry_type": "data",
                "durability": "persistent",
                "key": ["Later"],
                "ledger_key_hash": None,
                "wasm_hash": None,
                "live_until_ledger": 12,
                "ledger": 3,
                "complete": True,
                "as_of_ledger": 7,
                "ledgers_left": 5,
            }
            close(
                lifetime(SHOP, INSTANCE_KEY, 15), wasm_lifetime(wasm_hash(SHOP_CODE), 16), wasm_lifetime(b"\1" * 32, 9)
            )
            for _ in range(10):
                close()
            reached(client, vital, chain.latest + 1)
            assert warned(receiver.wait("vital", 2)) == [(15, "instance"), (16, "code")]
            assert warned(receiver.wait("all", 6))[4:] == [(15, "instance"), (16, "code")]
    assert len(queued(site)) == 8
    headers, body = receiver.requests["all"][0]
    assert verify_webhook(hook["secret"], body, headers)["type"] == headers["X-Lumenqraph-Event"]
    assert site.value("select count(*) from lumen.expiry_warnings") == 0


def test_no_warning_is_lost_or_doubled_by_a_crash_an_outage_a_gap_or_a_backfill(site, client, receiver, monkeypatch):
    chain = Chain()
    chain.close(made("Backfilled", 44))
    chain.close(made("First", 6), made("Evicted", 15, temporary=True), made("Lapsed", 20), made("Saved", 32))
    chain.close_empty(16)
    chain.close(evict(SHOP, ["Evicted"], temporary=True))
    chain.close_empty(7)
    chain.close(lifetime(SHOP, ["Saved"], 900))
    chain.close_empty(12)
    lake = write_lake(chain, site.folder / "lake")
    site.load(lake, 3, 4)
    followed(site, 4)
    hook = client.create_webhook(receiver.url, **EXPIRY)

    def lose_the_connection(*_):
        raise psycopg.OperationalError

    with queuer(site) as first:
        monkeypatch.setattr(expiries, "_finish", lose_the_connection)
        with pytest.raises(psycopg.OperationalError):
            first.advance()
        monkeypatch.undo()
        assert queued(site) == []
        drain(first)
        assert warned(queued(site)) == [(6, "First")]

    site.load(lake, 5, 25)
    with queuer(site) as second:
        drain(second)
        late = [(6, "First"), (15, "Evicted"), (20, "Lapsed")]
        assert warned(queued(site)) == late
        want(site, 26, 29)
        site.load(lake, 30, 40)
        drain(second)
        assert client.request("GET", f"/webhooks/{hook['id']}")["waiting_for"] == {"from_ledger": 26, "to_ledger": 29}
        site.load(lake, 26, 29)
        drain(second)
        assert warned(queued(site)) == late
        site.load(lake, 2, 2)
        drain(second)
        assert warned(queued(site)) == [*late, (44, "Backfilled")]


def test_wrong_terms_are_refused(site, client, receiver):
    chain = Chain()
    chain.close(*deployment())
    site.load(write_lake(chain, site.folder / "lake"), 2, 2, contracts=[SHOP])
    for wrong in (
        {"ledgers_ahead": None},
        {"ledgers_ahead": 0},
        {"ledgers_ahead": 2**40},
        {"kind": "event"},
        {"since": 2},
        {"event_name": "x"},
        {"contract_id": "C"},
        {"filter": {"entry_type": "wasm"}},
        {"filter": {"owner": SHOP}},
    ):
        reply = client.api.post("/webhooks", json={"url": receiver.url} | EXPIRY | wrong)
        assert failure(reply) == (400, "bad_request"), wrong
    hook = client.create_webhook(receiver.url, **EXPIRY, contract_ids=[OTHER])
    assert hook["not_indexed"] == [OTHER]
    replay = client.api.post(f"/webhooks/{hook['id']}/replay", json={"from_ledger": 2, "to_ledger": 2})
    assert failure(replay) == (400, "bad_request")
    with queuer(site) as one:
        drain(one)
        assert queued(site) == []
        client.update_webhook(hook["id"], ledgers_ahead=300, contract_id=None, contract_ids=None)
        drain(one)
    assert warned(queued(site)) == [(300, "code")]


def test_a_snapshot_that_arrives_later_brings_warnings(site, client, receiver):
    chain = Chain(archive=True)
    chain.close(write(SHOP, ["Old"], 1, created=True), made("Old", 68))
    chain.close_empty(63)
    site.load(write_lake(chain, site.folder / "lake"), 64, 65)
    followed(site, 65)
    client.create_webhook(receiver.url, **EXPIRY)
    with queuer(site) as one:
        drain(one)
        assert not queued(site)
        take_snapshot(site, write_archive(chain, site.folder / "archive"))
        wait_until(lambda: drain(one) or queued(site), 20)
    assert [(body["key"], body["live_until_ledger"], body["complete"]) for body in queued(site)] == [
        (["Old"], 68, True)
    ]
