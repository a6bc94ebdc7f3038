"""Tests the routes of transactions, calls, trades, accounts' balances, activity and lifetimes."""

import polars as pl
import pytest

from lumen_api.filters import Filter
from lumen_api.queries import tables
from lumen_etl import plugin
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.plugin.api import BadRequestError
from lumen_etl.store.postgres.database import connect
from lumen_etl.store.schema.tables import CALLS, TRANSACTIONS
from lumen_etl.testing import DevRpc, write_lake
from tests.api.test_extensions import mcp_server
from tests.pipeline.test_dumps import dump
from tests.pipeline.test_follower import catch_up, following
from tests.support.feeds import client_of
from tests.support.harness import COMMAND, browser, failure, walk
from tests.support.receivers import dispatching
from tests.support.visits import Visit
from tests.support.whole_ledgers import (
    ALICE,
    BOB,
    CAROL,
    RELAYER,
    SHOP,
    USD,
    VAULT,
    XLM,
    busy_ledger,
    purchase,
    shop_chain,
    upgrade_shop,
)

LAST = 30
NEW_TABLES = ("transactions", "calls", "trades", "ledgers", "call_signers", "lifetime_history", "balance_changes")


@pytest.fixture(scope="module")
def shop_lake(tmp_path_factory):
    return write_lake(shop_chain(), tmp_path_factory.mktemp("lake"))


@pytest.fixture(scope="module")
def whole(new_site, shop_lake):
    """Every contract's rows, and their API."""
    site = new_site()
    site.load(shop_lake, 2, LAST)
    with site.api() as api:
        yield site, api


@pytest.fixture(scope="module")
def filtered(new_site):
    """A follower of the shop and of one token, which has reached the tip, and its API."""
    site, chain = new_site(), shop_chain()
    site.options["webhook_allow_private_targets"] = "loopback"
    with DevRpc(chain) as rpc, following(site, rpc, "ledgers", contract_ids=[SHOP, USD]), site.api() as api:
        catch_up(site, chain)
        yield site, api


def hash_in(site, ledger):
    return site.value("select tx_hash from transactions where ledger = %s and contract_id <> '' limit 1", ledger)


def outline(calls):
    return [(call["contract_id"], outline(call["calls"])) for call in calls]


def is_complete(response):
    return {"true": True, "false": False}[response.raise_for_status().headers["X-Lumen-Complete"]]


def graphql(api, query):
    reply = api.post("/graphql", json={"query": query}).json()
    assert "errors" not in reply, reply
    return reply["data"]


def test_a_transaction_has_its_call_tree_named_by_each_interface(whole):
    site, api = whole
    found = (response := api.get(f"/transactions/{hash_in(site, 3).upper()}")).json()
    assert is_complete(response)
    assert (found["source_account"], found["fee_account"], found["fee_charged"]) == (RELAYER, BOB, "300")
    assert (outline(found["calls"]), found["inner_calls"]) == ([(SHOP, [(VAULT, [(USD, [])])])], "complete")
    (buy,) = found["calls"]
    (keep,) = buy["calls"]
    assert buy["enriched"] == {
        "args": {"buyer": {"type": "Address", "value": ALICE}, "tier": {"type": "Tier", "value": "High"}},
        "result": {"type": "Tier", "value": "High"},
        "error": None,
    }
    assert keep["enriched"]["args"] == {"ids": {"type": "Vec<u32>", "value": [1, 1]}}
    paid = keep["calls"][0]["enriched"]["args"]
    assert {name: arg["value"] for name, arg in paid.items()} == {"from": ALICE, "to": VAULT, "amount": "5"}


def test_an_error_is_named_by_the_contract_that_raised_it(whole):
    _, api = whole
    failed = walk(api, "/tables/calls", successful="false", depth=0)
    assert [(row["contract_id"], row["raised_by"], row["enriched"]["error"]) for row in failed] == [
        (USD, USD, "BalanceError"),
        (SHOP, VAULT, "Full"),
    ]
    assert failed[1]["enriched"]["result"] is None


def test_none_is_told_from_not_known(whole, filtered):
    site, api = whole
    assert failure(api.get(f"/transactions/{'0' * 64}")) == (404, "not_found")
    assert failure(api.get("/transactions/0")) == (400, "bad_request")
    blind = api.get(f"/transactions/{hash_in(site, 7)}")
    assert (outline(blind.json()["calls"]), blind.json()["inner_calls"]) == ([(SHOP, [])], "unknown")
    assert not is_complete(blind)
    asked = [{}, {"from_ledger": 8}, {"max_depth": 0}]
    assert [is_complete(api.get(f"/contracts/{VAULT}/calls", params=one)) for one in asked] == [False, True, True]

    _, api = filtered
    assert failure(api.get(f"/transactions/{'0' * 64}")) == (409, "not_indexed")
    partial = api.get(f"/transactions/{hash_in(site, 3)}").json()
    assert (outline(partial["calls"]), partial["inner_calls"]) == ([(SHOP, [(USD, [])])], "partial")
    lists = {
        f"/contracts/{USD}/trades": True,
        f"/tables/trades?sell_token={XLM}&buy_token={USD}": True,
        f"/contracts/{XLM}/trades": False,
        "/tables/trades": False,
        "/tables/ledgers": False,
        f"/contracts/{SHOP}/transactions": True,
        f"/tokens/{USD}/balances": True,
        f"/accounts/{ALICE}/activity": False,
        f"/accounts/{ALICE}/activity?contract_id={USD}": True,
    }
    replies = {path: api.get(path) for path in lists}
    assert {path: is_complete(reply) for path, reply in replies.items()} == lists
    assert all(reply.json()["data"] for reply in replies.values())


def test_calls_are_named_across_an_upgrade_and_for_a_contract_without_events(site):
    chain = shop_chain()
    chain.close(purchase(), upgrade_shop(), purchase())
    with DevRpc(chain) as rpc, following(site, rpc, start_ledger=chain.latest), site.api() as api:
        catch_up(site, chain)
        assert site.learn(rpc)
        assert [list(row["enriched"]["args"]) for row in walk(api, f"/contracts/{VAULT}/calls")] == [["ids"]] * 2
        assert not site.query("select from events where contract_id = %s", VAULT)
        named = [list(row["enriched"]["args"]) for row in walk(api, f"/contracts/{SHOP}/calls")]
    assert named == [["customer", "count"], ["buyer", "tier"]]


def holders(api, token, **parameters):
    return {row["holder"]: row["amount"] for row in walk(api, f"/tokens/{token}/balances", **parameters)}


def test_g_and_c_holders_are_listed_alike(filtered):
    _, api = filtered
    assert holders(api, USD, ledger=5) == {CAROL: "9", VAULT: "4"}
    start = 10**14
    assert holders(api, USD) == {ALICE: str(start + 36), BOB: str(start - 36), VAULT: "4"}
    assert [row["contract_id"] for row in walk(api, f"/accounts/{ALICE}/balances")] == [USD]
    assert walk(api, f"/accounts/{CAROL}/balances") == []
    assert api.get(f"/tokens/{USD}/balances").json()["left_out"] is None


def test_ledgers_without_accounts_balances_are_owned_up_to(site, shop_lake):
    site.load(shop_lake, 2, LAST)
    with connect(site.url) as connection:  # This leaves the coverage of ledgers that 0.3.0 indexed.
        connection.execute(
            """update lumen.coverage set ledgers = ledgers - '{[10,13)}' where table_name = 'account_changes';
               update lumen.progress set revision = revision + 1"""
        )
    with site.api() as api:
        now = api.get(f"/tokens/{USD}/balances")
        assert "ledgers 10-12" in now.json()["left_out"]
        lists = f"/tables/balances?contract_id={USD}", f"/contracts/{USD}/balance_changes"
        assert not any(map(is_complete, [now, *map(api.get, lists)]))
        then = api.get(f"/tokens/{USD}/balances", params={"ledger": 15}).json()
        assert [row["holder"] for row in then["data"]] == [VAULT]
        assert {key["holder"] for key in then["not_indexed"]} == {ALICE, BOB, CAROL}
        assert is_complete(api.get(f"/tokens/{USD}/balances", params={"ledger": 9}))
        assert is_complete(of_contract := api.get(f"/accounts/{VAULT}/balances"))
        assert of_contract.json()["left_out"] is None


def test_a_filter_on_a_column_is_incomplete_where_the_column_is_not_known(site, shop_lake):
    site.load(shop_lake, 2, LAST)
    with connect(site.url) as connection:  # This leaves the coverage of ledgers that 0.3.0 indexed.
        connection.execute(
            """update lumen.coverage set ledgers = ledgers - '{[10,13)}' where table_name = 'transactions';
               update lumen.progress set revision = revision + 1"""
        )
    lists = {
        "/tables/transfers": True,
        "/tables/transfers?operation_type=payment": False,
        "/tables/transfers?operation_type=payment&from_ledger=13": True,
        f"/contracts/{USD}/transfers?to_muxed_id_type=text": False,
        # Ledger 7 has no diagnostics, which give the errors.
        f"/contracts/{SHOP}/calls?max_depth=0&successful=false": True,
        f"/contracts/{SHOP}/calls?max_depth=0&raised_by={VAULT}": False,
    }
    with site.api() as api:
        replies = {path: api.get(path) for path in lists}
    assert {path: is_complete(reply) for path, reply in replies.items()} == lists
    assert {path: "X-Lumen-Hint" not in reply.headers for path, reply in replies.items()} == lists


@pytest.mark.parametrize(
    ("table", "column", "given", "ledgers"),
    [
        ("transactions", "operation_types", "payment", [8, 29]),
        ("transactions", "operation_types", '["payment"]', [8, 29]),
        ("transactions", "operation_types", "path_payment", []),
        ("calls", "signers", ALICE, [3, 4, 7, 8, 29]),
    ],
)
def test_a_list_of_text_is_matched_by_one_item(whole, table, column, given, ledgers):
    _, api = whole
    assert [row["ledger"] for row in walk(api, f"/tables/{table}", order="asc", **{column: given})] == ledgers
    # Webhooks and streams test rows in memory.
    in_memory = Filter(TRANSACTIONS if table == "transactions" else CALLS, {column: given})
    assert [row["ledger"] for row in walk(api, f"/tables/{table}", order="asc") if in_memory.matches(row)] == ledgers


def test_a_plugins_table_of_trades_refuses_a_contract_that_none_of_its_rows_has():
    @plugin.table(columns=[plugin.Address("buyer")])
    def buyers(trades):
        return trades.select("trade_id", buyer="taker")

    spec = Catalog([buyers]).appends["buyers"].spec
    for given in ({"contract": USD}, {"wanted": {"contract_id": USD}}):
        with pytest.raises(BadRequestError, match="rows of buyers belong to no contract"):
            Filter(spec, **given)
    assert Filter(spec, {"buyer": ALICE}).matches({"buyer": ALICE})


def test_under_get_events_nothing_of_this_is_claimed(site, receiver):
    chain = shop_chain()
    site.options["webhook_allow_private_targets"] = "loopback"
    with DevRpc(chain) as rpc, following(site, rpc, "events"), site.api() as api:
        catch_up(site, chain)
        for path in (f"/contracts/{SHOP}/calls", f"/contracts/{SHOP}/lifetimes", f"/tokens/{USD}/balances"):
            assert (is_complete(reply := api.get(path)), reply.json()["data"]) == (False, [])
            assert "STATE_INDEXING" in reply.headers["X-Lumen-Hint"]
        assert "G accounts" in reply.json()["left_out"]
        activity = api.get(f"/accounts/{ALICE}/activity").json()
        assert activity["not_indexed"] == ["trade", "signed_call", "call", "fee"]
        assert {(row["type"], row["details"]["operation_type"]) for row in activity["data"]} == {("transfer", None)}
        assert failure(api.get(f"/transactions/{activity['data'][0]['tx_hash']}")) == (409, "not_indexed")
        assert "STATE_INDEXING" in api.get(f"/transactions/{'0' * 64}").json()["error"]
        assert "STATE_INDEXING" in api.get(f"/accounts/{ALICE}/activity").headers["X-Lumen-Hint"]
        assert "STATE_INDEXING" in graphql(api, "{ trades { hint } }")["trades"]["hint"]
        page = api.get("/v1/tables/calls/rows").json()
        assert (page["hole"], page["hole_reason"]) == ({"from_ledger": 2, "to_ledger": LAST}, "unrequested")
        with client_of(api, site.new_key()) as client:
            wanted = {"kind": "expiry", "ledgers_ahead": 5}, {"kind": "table", "table": "trades"}, {"kind": "event"}
            hooks = [client.create_webhook(receiver.url, **one) for one in wanted]
        assert ["STATE_INDEXING" in (hook["hint"] or "") for hook in hooks] == [True, True, False]


BUSY = ["signed_call", "transfer", "call", "fee", "transfer", "transfer", "trade", "fee", "transfer", "fee"]


def summary(activity):
    return [(row["ledger"], row["type"]) for row in activity]


@pytest.mark.parametrize("limit", [1, 2, 3, 1000])
def test_activity_is_the_same_at_any_page_size(whole, limit):
    rows = walk(whole[1], f"/accounts/{ALICE}/activity", limit=limit)
    busy = [(ledger, kind) for ledger in (29, 8) for kind in BUSY]
    assert summary(rows) == [*busy, *((ledger, "signed_call") for ledger in (7, 4, 3))]
    assert rows[0]["details"]["enriched"]["args"]["buyer"]["value"] == ALICE


def test_activity_is_filtered_and_refuses_what_it_cannot_do(whole):
    api, path = whole[1], f"/accounts/{ALICE}/activity"
    assert summary(walk(api, path, type="trade,call", to_ledger=8)) == [(8, "call"), (8, "trade")]
    assert summary(walk(api, path, contract_id=XLM, from_ledger=9)) == [(29, "transfer"), (29, "trade")]
    assert walk(api, path, from_ledger=LAST + 1) == []
    for wrong in (
        {"type": "tip"},
        {"order": "asc"},
        {"offset": 1},
        {"amount": 1},
        {"after": "x"},
        {"contract_id": BOB},
    ):
        assert failure(api.get(path, params=wrong)) == (400, "bad_request"), wrong


def test_a_ledger_that_arrives_while_activity_is_read_is_left_whole_for_later(site, monkeypatch):
    chain, read_rows = shop_chain(), tables.rows

    def read_as_ledgers_close(reader, table, *arguments, **options):
        if table == "trades":
            chain.close(*busy_ledger())
            catch_up(site, chain)
            reader.refresh()
        return read_rows(reader, table, *arguments, **options)

    with DevRpc(chain) as rpc, following(site, rpc, start_ledger=29), site.api() as api:
        catch_up(site, chain)
        monkeypatch.setattr(tables, "rows", read_as_ledgers_close)
        assert summary(walk(api, f"/accounts/{ALICE}/activity", limit=4)) == [(29, kind) for kind in BUSY]


LIFETIMES = [
    (["Old"], None, "archived"),
    (["Lapsed"], 20, "expired"),
    ("code", 300, "live"),
    (["Stock"], 400, "live"),
    ("instance", 500, "live"),
]


def lifetimes(rows):
    return [(row["key"] or row["entry_type"], row["live_until_ledger"], row["status"]) for row in rows]


def test_lifetimes_are_listed_soonest_first_with_the_code(filtered):
    api, path = filtered[1], f"/contracts/{SHOP}/lifetimes"
    for limit in (1, 2, 3, 5):
        assert lifetimes(walk(api, path, limit=limit)) == LIFETIMES
    assert lifetimes(walk(api, path, expired="false")) == LIFETIMES[2:]
    assert lifetimes(walk(api, path, expired="true")) == LIFETIMES[:2]
    assert lifetimes(walk(api, path, entry_type="data", min_live_until_ledger=21)) == [LIFETIMES[3]]
    first = api.get(path, params={"limit": 1})
    assert is_complete(first)
    assert [first.json()[name]["ledgers_left"] for name in ("instance", "code")] == [500 - LAST, 300 - LAST]
    assert failure(api.get(path, params={"sort": "key"})) == (400, "bad_request")


def test_lifetimes_say_what_a_hole_may_hide(site, shop_lake):
    site.load(shop_lake, 4, 6)
    site.load(shop_lake, 25, LAST)
    with site.api() as api:
        page = api.get(f"/contracts/{SHOP}/lifetimes")
    assert lifetimes(page.json()["data"]) == [(["Lapsed"], 20, "unknown"), LIFETIMES[3]]
    assert (is_complete(page), page.json()["not_indexed"]) == (False, ["instance", "code"])


def test_graphql_mcp_and_the_client_give_the_same(whole):
    site, api = whole
    tx_hash = hash_in(site, 4)
    found, activity = api.get(f"/transactions/{tx_hash}").json(), walk(api, f"/accounts/{ALICE}/activity")
    page = "complete pageInfo { endCursor } edges { node"
    data = graphql(
        api,
        f"""{{ transaction(txHash: "{tx_hash}") {{ successful innerCalls calls }}
               absent: transaction(txHash: "{"0" * 64}") {{ ledger }}
               calls(contractId: "{SHOP}", successful: false) {{ edges {{ node {{ enriched }} }} }}
               contractLifetimes(contractId: "{SHOP}", first: 3) {{ {page} {{ status }} }} }}
               accountActivity(address: "{ALICE}", first: 2) {{ {page} {{ type }} }} }} }}""",
    )
    assert data["transaction"] == {"successful": False, "innerCalls": "complete", "calls": found["calls"]}
    assert (data["absent"], data["calls"]["edges"]) == (None, [{"node": {"enriched": found["calls"][0]["enriched"]}}])
    assert [edge["node"]["status"] for edge in data["contractLifetimes"]["edges"]] == ["archived", "expired", "live"]
    after = data["accountActivity"]["pageInfo"]["endCursor"]
    rest = graphql(api, f'{{ accountActivity(address: "{ALICE}", after: "{after}") {{ {page} {{ details }} }} }} }}')
    assert [edge["node"]["details"] for edge in rest["accountActivity"]["edges"]] == [
        row["details"] for row in activity[2:22]
    ]
    with client_of(api) as client:
        assert client.transaction_details(tx_hash)["fee_charged"] == 300
        assert [row["call_id"] for row in client.calls(SHOP, successful=False)] == [found["calls"][0]["call_id"]]
        assert summary(client.activity(ALICE)) == summary(activity)
        assert [row["details"]["buy_amount"] for row in client.activity(ALICE, type=["trade"])] == [25, 25]
        assert [row["sell_amount"] for row in client.trades(USD)] == [100, 100]
        assert lifetimes(client.lifetimes(SHOP, expired=False)) == LIFETIMES[2:]
    with mcp_server(site, [*COMMAND, "mcp"]) as (_, tool):
        assert tool("get_transaction", tx_hash=tx_hash) == found
        assert tool("query_calls", contract_id=SHOP)["calls"] == walk(api, f"/contracts/{SHOP}/calls")
        assert tool("get_account_activity", address=ALICE, limit=100)["activity"] == activity
        assert lifetimes(tool("get_contract_lifetimes", contract_id=SHOP)["lifetimes"]) == LIFETIMES


@pytest.mark.parametrize("table", NEW_TABLES)
def test_each_table_has_routes_a_feed_a_webhook_and_a_dump(filtered, receiver, table):
    site, api = filtered
    listed = walk(api, f"/tables/{table}", order="asc", limit=1000)
    assert len(listed) == site.value(f"select count(*) from {table}") > 0
    with client_of(api, site.new_key()) as client:
        hook = client.create_webhook(f"{receiver.url}/rows", kind="table", table=table, since=2)
        with dispatching(site):
            sent = receiver.wait("rows", len(listed))
        client.delete_webhook(hook["id"])
    fed = api.get("/v1/rows", params={"table": table, "limit": 1000}).json()["rows"]
    for rows in (sent, fed):
        assert [{name: row[name] for name in listed[0]} for row in rows] == listed
    dump(site, table)
    id_column = next(name for name in listed[0] if name.endswith("_id"))
    assert pl.read_parquet(site.folder / "dumps" / table)[id_column].to_list() == [row[id_column] for row in listed]


@pytest.mark.parametrize(
    ("table", "where", "ledgers"),
    [
        ("trades", {"contract_id": USD}, [8, 29]),
        ("trades", {"buy_token": USD}, [8, 29]),
        ("trades", {"maker": BOB}, [8, 29]),
        ("transactions", {"fee_account": BOB}, [3, 5]),
        ("calls", {"caller": BOB}, [5]),
        ("balance_changes", {"holder": CAROL}, [2, 6]),
    ],
)
def test_a_token_or_an_account_can_be_watched_under_a_contract_filter(filtered, receiver, table, where, ledgers):
    site, api = filtered
    page = api.get("/v1/rows", params={"table": table, **where}).json()
    assert ([row["ledger"] for row in page["rows"]], page["scanned_ledger"], page["hole"]) == (ledgers, LAST, None)
    with client_of(api, site.new_key()) as client:
        hook = client.create_webhook(f"{receiver.url}/rows", kind="table", table=table, filter=where, since=2)
        with dispatching(site):
            assert [row["ledger"] for row in receiver.wait("rows", len(ledgers))] == ledgers
        client.delete_webhook(hook["id"])


def test_the_explorer_shows_why_a_transaction_failed_and_what_it_cannot_know(whole, filtered):
    site, api = whole
    with browser() as page:
        visit = Visit(page, api.base_url)
        visit.search(hash_in(site, 4))
        visit.shows("failed-transaction", "failed", "Full (#3)", "tx_failed", "tier High", "rolled back", "signed by")
        visit.search(hash_in(site, 7))
        visit.shows("transaction-without-diagnostics", "succeeded", "Inner calls and errors are not known")
        visit.search(site.value("select tx_hash from transactions where memo is not null"))
        visit.shows("payment", "<b>rent</b>", "payment", "0.00001 XLM")
    partial = filtered[1].get(f"/explorer/transactions/{hash_in(site, 3)}").text
    assert "calls of others are not shown" in partial
    assert "which is not indexed" in partial
