"""What a filter refuses, muxed addresses, both orders, and where a webhook starts."""

import json

import polars as pl
import pytest
from stellar_sdk import MuxedAccount
from stellar_sdk import scval as sdk

from lumen_etl.plugin import Integer, table
from lumen_etl.store.read import paging
from lumen_etl.testing import Chain, event, write, write_lake
from lumen_etl.testing.economy import XLM
from tests.support.feeds import HOLDERS, A, B, as_moves, client_of, lean, moves
from tests.support.harness import failure, walk
from tests.support.receivers import TRANSFERS, dispatching

G, OTHER = HOLDERS[:2]
M = MuxedAccount(G, 7).account_muxed
NEVER = [
    {"to_addr": "GNOTANADDRESS"},
    {"to": G[:-1] + ("A" if G[-1] != "A" else "B")},
    {"from": M},
    {"to_addr": [G, ""]},
    {"contract_id": G},
    {"kind": "payment"},
    {"asset": "USDC"},
    {"tx_hash": "abc"},
    {"event_id": "5"},
    {"amount": "1.5"},
    {"min_amount": "9", "max_amount": "8"},
    {"min_amount": ["1", "2"]},
    {"to_muxed_id": "\0"},
]


def test_the_filters_that_each_route_once_ignored(fed):
    _, api = fed
    newest_first = moves()[::-1]
    assert as_moves(walk(api, "/tables/transfers", limit=99, contract_id=B)) == [m for m in newest_first if m[1] == B]
    paid = [move for move in newest_first if move[3] == G]
    assert as_moves(walk(api, "/transfers", to_addr=G)) == as_moves(walk(api, "/tables/transfers", to=G)) == paid
    assert walk(api, f"/accounts/{G}/transfers", asset="native") == []


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/transfers?to_adr=x", "did you mean to_addr?"),
        ("/tables/transfers?limt=5", "did you mean limit?"),
        (f"/contracts/{A}/events?eventName=x", "did you mean event_name?"),
        (f"/contracts/{A}/events/stream?topic=x", "did you mean topic"),
        (f"/contracts/{A}/stats?resolutoin=1d", "did you mean resolution?"),
        ("/v1/tables/transfers/rows?cursr=x", "did you mean cursor?"),
        ("/contracts?zzz=1", "expected one of after, limit, sort"),
        ("/transfers?limit=1&limit=2", "limit is given twice"),
        ("/transfers?sort=amount", "only a latest table"),
        (f"/contracts/{A}/transfers?contract_id={B}", "names none of the contracts"),
    ],
)
def test_a_wrong_parameter_is_refused_with_advice(fed, path, advice):
    response = fed[1].get(path)
    assert (failure(response), advice in response.json()["error"]) == ((400, "bad_request"), True), response.text


def test_a_value_that_can_never_match_is_refused_everywhere(hooks):
    api = hooks.api
    for wanted in NEVER:
        for path in ("/transfers", "/tables/transfers", f"/accounts/{G}/transfers", "/v1/tables/transfers/rows"):
            assert failure(api.get(path, params=wanted)) == (400, "bad_request"), (path, wanted)
        made = api.post("/webhooks", json={"url": "https://example.com", "filter": wanted, **TRANSFERS})
        assert failure(made) == (400, "bad_request"), wanted
    for terms in ({"filter": {"to": []}}, {"contract_id": A, "filter": {"contract_id": B}, **TRANSFERS}):
        assert failure(api.post("/webhooks", json={"url": "https://example.com", **terms})) == (400, "bad_request")
    errors = api.post("/graphql", json={"query": '{ transfers(to: "GNOT") { complete } }'}).json()["errors"]
    assert "invalid address" in errors[0]["message"]


def test_a_stored_subscription_with_such_a_value_still_delivers_and_can_be_edited(site, hooks, receiver):
    hook = hooks.create_webhook(f"{receiver.url}/old", since="10", **TRANSFERS)
    stored = {"to_addr": ["GNOTANADDRESS", G], "kind": ["transfer", "payment"]}
    site.query("update lumen.subscriptions set terms = terms::jsonb || %s::jsonb", json.dumps({"filter": stored}))
    assert [own["filter"] for own in hooks.webhooks()] == [stored]
    assert hooks.update_webhook(hook["id"], url=f"{receiver.url}/new", contract_id=A)["filter"] == stored
    expected = [move for move in moves(10, 19) if (move[1], move[3]) == (A, G)]
    with dispatching(site):
        assert as_moves(receiver.wait("new", len(expected))) == expected
    path = f"/webhooks/{hook['id']}"
    assert failure(hooks.api.patch(path, json={"filter": {"to_addr": "GNOR"}})) == (400, "bad_request")
    assert hooks.update_webhook(hook["id"], filter=stored | {"to_addr": G})["filter"]["to_addr"] == G


@pytest.fixture
def payments(site):
    """Ledger N pays N to an account, with the muxed id 7 in every third."""
    chain = Chain()
    for ledger in range(2, 50):
        value = {"amount": ledger, "to_muxed_id": sdk.to_uint64(6 + ledger % 3)} if ledger % 3 else ledger
        payer, payee = (OTHER, G) if ledger < 30 else (G, OTHER)
        chain.close(event(XLM, ["transfer", payer, payee, sdk.to_string("native")], value))
    site.options["webhook_allow_private_targets"] = "loopback"
    lean(site).load(write_lake(chain, site.folder / "lake"), 2, 49)
    with site.api() as api:
        yield api


def test_a_muxed_address_means_its_account_and_id(payments):
    expected = [str(ledger) for ledger in range(4, 30, 3)]
    assert [row["amount"] for row in walk(payments, "/transfers", to=M, order="asc")] == expected
    assert [row["amount"] for row in walk(payments, f"/accounts/{M}/transfers")] == expected[::-1]
    assert [r["amount"] for r in payments.get("/v1/tables/transfers/rows", params={"to": M}).json()["rows"]] == expected
    assert G in payments.get("/transfers", params={"from": M}).json()["error"]
    assert payments.get(f"/explorer/accounts/{M}").status_code == 200


def test_last_n_counts_after_the_filter_and_a_ledger_can_be_a_number(site, payments, receiver):
    with client_of(payments, site.new_key()) as client, dispatching(site):
        client.create_webhook(f"{receiver.url}/last", filter={"to": G}, since="last 3")
        assert [body["ledger"] for body in receiver.wait("last", 3)] == [27, 28, 29]
        client.create_webhook(f"{receiver.url}/number", since=48)
        assert [body["ledger"] for body in receiver.wait("number", 2)] == [48, 49]


def test_a_slow_search_in_ascending_order_ends_early_and_loses_nothing(fed, monkeypatch):
    monkeypatch.setattr(paging, "SCAN_SECS", 0)
    _, api = fed
    wanted = {"order": "asc", "min_amount": 5000, "max_amount": 10**6}
    first = api.get("/tables/transfers", params=wanted)
    assert (first.json()["data"], first.json()["has_more"], first.headers["x-lumen-ledgers"]) == ([], True, "2-19")
    assert as_moves(walk(api, "/tables/transfers", **wanted)) == moves(50)
    assert as_moves(api.get("/transfers", params=wanted | {"offset": 4, "limit": 2}).json()) == moves(50)[4:6]


def test_a_void_storage_key_does_not_fail_a_graphql_query(site):
    chain = Chain()
    chain.close(write(A, None, 1))
    site.load(write_lake(chain, site.folder / "lake"), 2, 2)
    with site.api() as api:
        found = api.post("/graphql", json={"query": f'{{ contractData(contractId: "{A}") {{ key value }} }}'})
    assert found.json() == {"data": {"contractData": [{"key": None, "value": "1"}]}}


def test_a_column_named_like_a_range_leaves_the_range_a_name(site, moves_lake):
    @table(columns=[Integer("n"), Integer("min_n")])
    def limits(events):
        return events.select("event_id", n="ledger", min_n=pl.col("ledger") % 2)

    site.install(limits)
    site.load(moves_lake, 2, 9)
    with site.api() as api:
        assert {row["n"] for row in walk(api, "/tables/limits", min_n=0, min_n_=4, max_n=7)} == {4, 6}
