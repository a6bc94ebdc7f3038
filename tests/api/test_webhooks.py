"""Every receiver here is on loopback, and so is every answer of the resolver."""

import hashlib
import hmac
import socket
from collections import defaultdict
from datetime import datetime

import pytest
from stellar_sdk import scval
from werkzeug.wrappers import Response

from lumen_api.webhooks import deliveries, targets
from lumen_etl.client import ApiError, IntegrityError, verify_webhook
from lumen_etl.store.postgres.database import connect
from lumen_etl.store.retention.pruning import erase, prune
from lumen_etl.store.schema.removal import drop_tables
from lumen_etl.testing import Chain, event, instance, transaction, upgrade, upload, wasm, wasm_hash, write_lake
from tests.support.feeds import HOLDERS, LAST, A, B, as_moves, client_of, lean, moves, want
from tests.support.harness import failure, wait_until, walk
from tests.support.receivers import TRANSFERS, dispatching, followed, reached


def summary(client, hook):
    return client.request("GET", f"/webhooks/{hook['id']}/deliveries")["summary"]


def signature(secret, body):
    return "sha256=" + hmac.new(secret.encode(), body, hashlib.sha256).hexdigest()


def test_the_verifier():
    known = "sha256=630c57b376dfe81673e0cce14e315dd0c63caff57c6cda0f81ab6c97eac820b3"
    for name in ("x-lumenqraph-signature", "X-Lumenqraph-Signature-Next"):
        assert verify_webhook("abc123", b'{"ledger":7}', {name: known}) == {"ledger": 7}
    for headers in ({}, {"X-Lumenqraph-Signature": known}, {"X-Lumenqraph-Signature": "é"}):
        with pytest.raises(IntegrityError):
            verify_webhook("abc123", b'{"ledger":8}', headers)


def test_the_routes_and_whose_they_are(site, hooks, receiver):
    api, url = hooks.api, receiver.url
    for wrong in (
        {"url": "ftp://127.0.0.1/"},
        {"url": "http://"},
        {"url": "http://u:p]x@127.0.0.1/"},
        {"kind": "other"},
        {"kind": "upgrade", "event_name": "x"},
        {"kind": "table"},
        TRANSFERS | {"table": "absent"},
        TRANSFERS | {"filter": {"payee": HOLDERS[0]}},
        {"contract_id": "C"},
        {"contract": A},
        {"contract_ids": [A] * 26},
        {"event_name": "\0"},
        {"filter": {"topic9": "x"}},
        {"since": "yesterday"},
    ):
        assert failure(api.post("/webhooks", json={"url": url} | wrong)) == (400, "bad_request"), wrong
    first, second = hooks.create_webhook(url, contract_id=A, event_name="transfer"), hooks.create_webhook(url)
    secret = first.pop("secret")
    assert len(bytes.fromhex(secret)) == 32
    assert secret.encode().hex() not in site.value("select string_agg(own::text, '') from lumen.subscriptions as own")
    assert [hook["id"] for hook in hooks.webhooks()] == [second["id"], first["id"]]
    path = f"/webhooks/{first['id']}"
    assert hooks.webhooks()[1] == first == api.get(path).json()
    assert (first["kind"], first["active"], first["auto_disabled_at"]) == ("event", True, None)
    changed = hooks.update_webhook(first["id"], event_name=None, url=f"{url}/new")
    assert changed == first | {"event_name": None, "url": f"{url}/new"}
    assert failure(api.patch(path, json={"contract_id": "C"})) == (400, "bad_request")
    assert failure(api.post(f"{path}/replay", json={"from_ledger": 2, "to_ledger": 12})) == (409, "not_indexed")

    assert hooks.test_webhook(first["id"]) | {"latency_ms": 0} == {"status": 200, "latency_ms": 0, "success": True}
    ((headers, body),) = receiver.requests["new"]
    assert verify_webhook(secret, body, headers).keys() == {"type", "subscription_id", "sent_at"}

    stranger = {"x-api-key": site.new_key(scopes=["admin"])}
    assert api.get("/webhooks", headers=stranger).json() == []
    asked = [("GET", ""), ("PATCH", ""), ("DELETE", ""), ("GET", "/deliveries")]
    asked += [("POST", f"/{name}") for name in ("rotate-secret", "redrive", "replay", "reenable", "test")]
    for method, ending in asked:
        body = {"from_ledger": 10, "to_ledger": 11} if ending == "/replay" else {}
        for target, key in ((path, stranger), ("/webhooks/x", {})):
            assert failure(api.request(method, target + ending, json=body, headers=key)) == (404, "not_found")
    assert api.get(path).json() == changed
    assert api.delete(path).json() == {"deleted": first["id"]}
    assert len(hooks.webhooks()) == 1


def test_each_filter_gets_its_rows_and_no_history(site, hooks, receiver, moves_lake):
    def subscribe(name, **terms):
        return hooks.create_webhook(f"{receiver.url}/{name}", **terms)

    hook = subscribe("events", contract_ids=[A], event_names=["transfer", "mint"], filter={"topic2": HOLDERS[0]})
    subscribe("table", filter={"from_addr": HOLDERS[1]}, **TRANSFERS)
    closed = site.value("select closed_at from lumen.ledgers where sequence = 18").isoformat()
    for name, since in {"last": "last 2", "ledger": "17", "time": closed}.items():
        subscribe(name, since=since, **TRANSFERS)
    with dispatching(site):
        site.load(moves_lake, 2, 9)
        site.load(moves_lake, 20, 21)
        want(site, 22, 24)
        site.load(moves_lake, 25, 39)
        reached(hooks, hook, 22)
        site.load(moves_lake, 22, 24)
        rest = walk(hooks.api, f"/contracts/{A}/events", from_ledger=20, topic2=HOLDERS[0])[::-1]
        assert receiver.wait("events", len(rest)) == rest
        own = [move for move in moves(20, 39) if move[2] == HOLDERS[1]]
        for name, expected in {
            "table": own,
            "last": moves(19, 39)[1:],
            "ledger": moves(17, 39),
            "time": moves(18, 39),
        }.items():
            assert as_moves(receiver.wait(name, len(expected))) == expected
        wait_until(lambda: summary(hooks, hook) == {"delivered": len(rest), "failed": 0, "pending": 0})
    headers, body = receiver.requests["events"][0]
    assert headers["X-Lumenqraph-Signature"] == signature(hook["secret"], body)
    assert (headers["X-Lumenqraph-Event"], headers["X-Lumenqraph-Attempt"]) == ("contract.event", "1")
    assert (headers["Content-Type"], datetime.fromisoformat(headers["X-Lumenqraph-Timestamp"]).tzname()) == (
        "application/json",
        "UTC",
    )
    listed = hooks.request("GET", f"/webhooks/{hook['id']}/deliveries", limit=2, offset=1)
    assert (listed["total_count"], listed["has_more"]) == (len(rest), True)
    assert listed["deliveries"] == list(hooks.deliveries(hook["id"]))[1:3]
    delivered = site.value("select count(*) from lumen.deliveries")
    assert f"lumenqraph_webhook_delivered_total {delivered}.0" in hooks.api.get("/metrics").text


def test_a_subscription_made_before_any_follower_waits_for_one(site, receiver, moves_lake):
    site.options["webhook_allow_private_targets"] = True
    with lean(site).api() as api, client_of(api, site.new_key()) as client, dispatching(site):
        hook = client.create_webhook(f"{receiver.url}/a")
        site.load(moves_lake, 2, 30)
        followed(site, 50)
        site.load(moves_lake, 31, 52)
        reached(client, hook, 53)
        assert [body["ledger"] for body in receiver.wait("a", 9)] == [move[0] for move in moves(50, 52)]


def test_upgrades_and_parameters(site, receiver, tmp_path):
    site.options["webhook_allow_private_targets"] = True
    old, new = wasm("one() -> u32"), wasm("two() -> u32")
    chain = Chain()
    chain.close(upload(old), upload(new), instance(A, wasm_hash(old), created=True))
    chain.close(transaction(upgrade(A, wasm_hash(old), wasm_hash(new)), instance(A, wasm_hash(new))))
    native = chain.network.asset_contract("native")
    chain.close(*(event(native, ["transfer", HOLDERS[0], to, scval.to_string("native")], 5) for to in HOLDERS))
    lean(site).load(write_lake(chain, tmp_path), 2, 4)
    with site.api() as api, client_of(api, site.new_key()) as client, dispatching(site):
        client.create_webhook(f"{receiver.url}/up", kind="upgrade", since="2")
        client.create_webhook(f"{receiver.url}/to", filter={"to": [HOLDERS[3], B], "amount": 5}, since="2")
        assert receiver.wait("up", 1) == [
            {"type": "contract.upgraded", "contract_id": A}
            | api.get(f"/contracts/{A}/interface/history").json()["versions"][0]
        ]
        assert receiver.bodies("up")[0]["breaking"] is True
        assert [body["decoded_topics"][2] for body in receiver.wait("to", 1)] == [HOLDERS[3]]


def test_pause_replay_rewind_retention_and_reset(site, hooks, receiver, moves_lake, changed_lake, monkeypatch):
    monkeypatch.setattr(deliveries, "MAX_PENDING", 5)
    hook, other = (hooks.create_webhook(f"{receiver.url}/{name}", contract_id=B, **TRANSFERS) for name in "ab")
    seen = 0

    def fresh(count):
        nonlocal seen
        seen += count
        return receiver.wait("a", seen)[seen - count :]

    def of_b(*arguments):
        return [move for move in moves(*arguments) if move[1] == B]

    with dispatching(site, webhook_tick_secs=0.1):
        hooks.update_webhook(hook["id"], active=False)
        site.load(moves_lake, 20, 39)
        reached(hooks, other, 40)
        assert receiver.bodies("a") == []
        hooks.update_webhook(hook["id"], active=True)
        assert as_moves(fresh(len(of_b(20, 39)))) == of_b(20, 39)
        hooks.replay_webhook(hook["id"], 11, 12)
        assert as_moves(fresh(2)) == of_b(11, 12)

        site.load(changed_lake, 20, 39, force=True)
        notice, *rows = fresh(1 + len(of_b(27, 31)))
        assert notice == {"type": "feed.rewind", "table": "transfers", "from_ledger": 27, "to_ledger": 31}
        assert as_moves(rows) == of_b(27, 31, (27, 31))

        hooks.update_webhook(hook["id"], active=False)
        site.load(moves_lake, 40, 61)
        with connect(site.url) as connection:
            prune(connection, 60, 20)
        hooks.update_webhook(hook["id"], active=True)
        notice, *rows = fresh(3)
        assert (notice["type"], notice["from_ledger"], notice["to_ledger"]) == ("feed.skipped", 40, 59)
        assert as_moves(rows) == of_b(60, 61)

        with connect(site.url) as connection:
            erase(connection)
        assert fresh(1)[0]["type"] == "feed.reset"
        followed(site, 5)
        site.load(moves_lake, 2, 5)
        assert as_moves(fresh(1)) == of_b(5, 5)


def test_a_dropped_table_holds_up_no_other_and_its_rebuild_is_history(site, hooks, receiver, moves_lake, monkeypatch):
    monkeypatch.setattr("lumen_api.webhooks.deliveries.REST_SECS", 0.01)
    hooks.create_webhook(f"{receiver.url}/table", **TRANSFERS)
    hooks.create_webhook(f"{receiver.url}/events")
    with connect(site.url) as connection:
        drop_tables(connection, [site.catalog.appends["transfers"].spec])
    with dispatching(site, webhook_tick_secs=0.1):
        site.install()
        site.load(moves_lake, 20, 20)
        receiver.wait("events", 3)
        lean(site).load(moves_lake, 10, 20)
        notice, *rows = receiver.wait("table", 4)
    assert (notice["type"], as_moves(rows)) == ("feed.reset", moves(20, 20))


def test_dead_letters_disabling_and_pruning(site, hooks, receiver, moves_lake):
    receiver.answers["a"] = lambda _: Response(status=302, headers={"Location": "/elsewhere"})
    hook = hooks.create_webhook(f"{receiver.url}/a", **TRANSFERS)
    path = f"/webhooks/{hook['id']}"
    with dispatching(site, webhook_max_attempts=2, webhook_failure_threshold=3):
        site.load(moves_lake, 20, 20)
        disabled = wait_until(lambda: (own := hooks.request("GET", path))["auto_disabled_at"] and own)
        assert (disabled["active"], disabled["auto_disabled_reason"]) == (False, "3 deliveries in a row have failed")
        dead = list(hooks.deliveries(hook["id"], status="failed"))
        assert [(one["attempts"], one["last_error"]) for one in dead] == [(2, "HTTP 302")] * 3
        assert sorted(headers["X-Lumenqraph-Attempt"] for headers, _ in receiver.requests["a"]) == [*"111222"]
        site.load(moves_lake, 21, 22)
        reached(hooks, hook, 23)
    site.query("update lumen.deliveries set due_at = now() - interval '20 days' where status = 'pending' or id = 1")
    with dispatching(site):
        wait_until(lambda: summary(hooks, hook) == {"delivered": 0, "failed": 2, "pending": 3})
        assert (len(receiver.requests["a"]), receiver.requests["elsewhere"]) == (6, [])
        receiver.answers.clear()
        assert [hooks.request("POST", f"{path}/reenable")["reenabled"] for _ in range(2)] == [True, False]
        assert hooks.request("POST", f"{path}/redrive", since="2999-01-01T00:00:00Z") == {"redriven": 0}
        assert hooks.redrive(hook["id"]) == 2
        wait_until(lambda: summary(hooks, hook) == {"delivered": 5, "failed": 0, "pending": 0})


def test_rotation_leaves_no_gap_and_a_revoked_key_gets_nothing(site, hooks, receiver, moves_lake):
    hook = hooks.create_webhook(f"{receiver.url}/a", contract_id=B)
    witness = client_of(hooks.api, site.new_key())
    with dispatching(site):
        new = hooks.rotate_secret(hook["id"])["secret"]
        site.load(moves_lake, 20, 20)
        receiver.wait("a", 1)
        site.query("update lumen.subscriptions set previous_secret_valid_until = now()")
        site.load(moves_lake, 21, 22)
        receiver.wait("a", 2)
        witness.create_webhook(f"{receiver.url}/b", contract_id=B)
        site.query(
            "update lumen.api_keys set revocation_scheduled_at = now() "
            "where owner = (select owner from lumen.subscriptions where id = %s)",
            hook["id"],
        )
        site.load(moves_lake, 23, 23)
        receiver.wait("b", 1)
    (during, first), (after, second) = receiver.requests["a"]
    assert (during["X-Lumenqraph-Signature"], during["X-Lumenqraph-Signature-Next"]) == (
        signature(hook["secret"], first),
        signature(new, first),
    )
    assert (after["X-Lumenqraph-Signature"], after.get("X-Lumenqraph-Signature-Next")) == (signature(new, second), None)


def test_every_row_arrives_though_receivers_misbehave_and_dispatchers_are_killed(site, hooks, receiver, moves_lake):
    accepted = defaultdict(set)

    def moody(first_answer):
        def answer(request):
            number = int(request.headers["X-Lumenqraph-Delivery-Id"])
            if request.headers["X-Lumenqraph-Attempt"] == "1" and number % 3 == 0:
                return first_answer(request)
            row = verify_webhook(secrets[request.path[1:]], request.get_data(), request.headers)
            accepted[request.path[1:]].add(*as_moves([row]))
            return Response()

        return answer

    answers = {
        "fails": lambda _: Response(status=500),
        "redirects": lambda _: Response(status=307),
        "hangs": receiver.hang,
    }
    receiver.answers = {name: moody(answer) for name, answer in answers.items()}
    secrets = {name: hooks.create_webhook(f"{receiver.url}/{name}", **TRANSFERS)["secret"] for name in answers}
    site.options["webhook_total_timeout_secs"] = 1
    with site.background("dispatch") as one, site.background("dispatch") as other:
        site.load(moves_lake, 20, 23)
        wait_until(lambda: len(receiver.requests["hangs"]) >= 3)
        one.kill()
        other.kill()
    site.load(moves_lake, 24, 26)
    with dispatching(site), dispatching(site):
        wait_until(lambda: accepted == {name: set(moves(20, 26)) for name in answers})
    assert site.value("select count(*) from lumen.deliveries") == 3 * len(moves(20, 26))


def test_endpoints_that_hang_delay_no_other(site, hooks, receiver, moves_lake):
    for number in range(4):
        receiver.answers[f"slow{number}"] = receiver.hang
        hooks.create_webhook(f"{receiver.url}/slow{number}", **TRANSFERS)
    hooks.create_webhook(f"{receiver.url}/quick", **TRANSFERS)
    with dispatching(site, webhook_total_timeout_secs=600, webhook_max_concurrent_deliveries=5):
        site.load(moves_lake, 20, LAST)
        assert as_moves(receiver.wait("quick", len(moves(20)))) == moves(20)
        assert not site.query("select 1 from lumen.deliveries where last_error is not null")
        assert max(len(receiver.requests[f"slow{number}"]) for number in range(4)) == 5
        receiver.released.set()


def test_which_addresses_are_public():
    """Only classified; nothing connects."""
    private = (
        "127.0.0.1 0.0.0.0 10.0.0.1 100.64.0.1 169.254.0.1 172.16.0.1 192.168.0.1 224.0.0.1 255.255.255.255 ::1 ::"
    )
    private += " fe80::1 fc00::1 fec0::1 ff02::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1:: 2001::1"
    assert [text for text in private.split() if targets.is_allowed(text, False)] == []
    assert [text for text in private.split() if targets.is_allowed(text, "loopback")] == ["127.0.0.1", "::1"]
    assert all(targets.is_allowed(text, False) for text in ("1.2.3.4", "::ffff:1.2.3.4", "64:ff9b::1.2.3.4", "2600::1"))


def test_a_private_target_is_refused_when_sending(site, hooks, receiver, moves_lake, monkeypatch):
    port, resolve = receiver.url.rpartition(":")[2], socket.getaddrinfo
    names = {"plain.test": "127.0.0.1", "mapped.test": "::ffff:127.0.0.1", "127.0.0.1": "127.0.0.1"}
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *rest, **more: resolve(names[host], *rest[:1], type=socket.SOCK_STREAM)
    )
    made = [hooks.create_webhook(f"http://{name}:{port}/a", contract_id=B) for name in names]
    site.options["webhook_allow_private_targets"] = False
    with site.api() as api, client_of(api, hooks.api.headers["x-api-key"]) as client, dispatching(site):
        site.load(moves_lake, 20, 20)
        for hook in made:
            assert client.test_webhook(hook["id"])["error"] == targets.REFUSAL
            wait_until(lambda: [one["last_error"] for one in client.deliveries(hook["id"])] == [targets.REFUSAL])  # noqa: B023
        with pytest.raises(ApiError, match="not a public address"):
            client.create_webhook(receiver.url)
    assert not receiver.requests
    assert hooks.test_webhook(made[0]["id"])["success"]


def test_another_encryption_key_is_named(site, hooks, receiver):
    hook = hooks.create_webhook(receiver.url)
    with site.api(webhook_encryption_key="k" * 32) as api, client_of(api, hooks.api.headers["x-api-key"]) as client:
        assert "another WEBHOOK_ENCRYPTION_KEY" in client.test_webhook(hook["id"])["error"]
        client.rotate_secret(hook["id"], grace_seconds=0)
        assert client.test_webhook(hook["id"])["success"]
