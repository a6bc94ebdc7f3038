"""GraphQL and MCP, which give what REST gives."""

import json
import subprocess

import pytest
from graphql import get_introspection_query

from lumen_etl.testing import contract
from lumen_etl.testing.economy import USERS, XLM
from lumen_etl.testing.showcase import BADGES, COIN, PAIR
from tests.support.harness import COMMAND, failure, walk


@pytest.fixture(scope="module")
def api(showcase):
    with showcase[0].api() as client:
        yield client


def ask(api, query, **variables):
    return api.post("/graphql", json={"query": query, "variables": variables}).raise_for_status().json()


@pytest.mark.parametrize(
    ("field", "path", "column", "name"),
    [
        (
            f'events(contractId: "{COIN}", eventName: "mint"',
            f"/contracts/{COIN}/events?event_name=mint",
            "enriched",
            "enriched",
        ),
        ("transfers(", "/transfers?", "amount", "amount"),
        (
            f'swaps(contractId: "{PAIR}", sellToken: "{XLM}", verified: false',
            f"/contracts/{PAIR}/swaps?sell_token={XLM}",
            "buy_amount",
            "buyAmount",
        ),
        ("balances(", "/tables/balances?", "ledger_closed_at", "ledgerClosedAt"),
    ],
)
def test_a_connection_pages_as_rest_does(api, field, path, column, name):
    query = f"""query($after: String) {{ rows: {field} first: 9, after: $after) {{
                edges {{ node {{ {name} }} }} pageInfo {{ hasNextPage endCursor }} }} }}"""
    found, page = [], {"hasNextPage": True, "endCursor": None}
    while page["hasNextPage"]:
        rows = ask(api, query, after=page["endCursor"])["data"]["rows"]
        found, page = found + [edge["node"][name] for edge in rows["edges"]], rows["pageInfo"]
    assert page["endCursor"]
    assert found == [row[column] for row in api.get(f"{path}&limit=1000&after=").json()["data"]]


def test_lists_defaults_and_missing_data(api):
    found = ask(
        api,
        """query($pair: String!, $coin: String!, $absent: String!) {
          contracts { contractId eventCount } transfers { edges { cursor } }
          most: transfers(first: 9999) { edges { cursor } }
          contractState(contractId: $pair, limit: 2) { ledger storage capturedAt }
          contractData(contractId: $coin, label: "balance") { keyHash key value durability }
          none: contractState(contractId: $absent) { ledger } }""",
        pair=PAIR,
        coin=COIN,
        absent=contract("absent"),
    )["data"]
    assert [tuple(row.values()) for row in found["contracts"]] == [
        tuple(row.values())[:2] for row in api.get("/contracts").json()
    ]
    assert (len(found["transfers"]["edges"]), len(found["most"]["edges"]), found["none"]) == (20, 200, [])
    assert [tuple(v.values()) for v in found["contractState"]] == [
        tuple(v.values()) for v in api.get(f"/contracts/{PAIR}/state?limit=2").json()["versions"]
    ]
    assert [key["value"] for key in found["contractData"]] == [
        key["value"] for key in walk(api, f"/contracts/{COIN}/data", "keys", limit=100)
    ]
    assert ask(api, get_introspection_query())["data"]["__schema"]["mutationType"] is None
    assert "graphiql" in api.get("/graphql").text


EDGES = "transfers(first: $n) { edges { cursor } }"


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ('{ events(contractId: "x") { edges { cursor } } }', "invalid contract id"),
        ('{ transfers(after: "x") { edges { cursor } } }', "not a cursor"),
        ("{ absent }", "Cannot query field"),
        ("{" * 3000, "Syntax Error"),
        ("{a" * 2000, "nested too deeply"),
        ("{ ...A } fragment A on Query { ...A }", "Cannot spread"),
        (
            f"query($n: Int = 200) {{ {' '.join(f'a{i}: {EDGES}' for i in range(6))} }}",
            "costs 1200, over the limit of 1000",
        ),
        (
            "{ ...F0 } fragment F30 on Query { contracts { eventCount } }"
            + "".join(f"fragment F{i} on Query {{ ...F{i + 1} ...F{i + 1} }}" for i in range(30)),
            "over the limit",
        ),
        ("{ __schema { types" + " { fields { type" * 4 + " { name }" + " } }" * 4 + " } }", "depth|deeper"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_query_is_a_200_with_errors(api, query, message):
    body = ask(api, query)
    assert not body.get("data")
    assert any(word in json.dumps(body["errors"]) for word in message.split("|"))


def test_the_settings(showcase):
    with showcase[0].api(graphql_max_depth=2, graphql_introspection_enabled=False) as api:
        assert "limit of 2" in ask(api, "{ transfers { edges { cursor } } }")["errors"][0]["message"]
        assert ask(api, "{ contracts { eventCount } }")["data"]
        assert ask(api, "{ __schema { types { name } } }")["errors"]
        assert failure(api.get("/graphql")) == (404, "not_found")


def test_every_mcp_tool(showcase, api):
    site = showcase[0]
    with subprocess.Popen(
        [*COMMAND, "mcp"],
        env=site.environment(),
        cwd=site.folder,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:

        def send(method, **params):
            print(
                json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}),
                file=server.stdin,
                flush=True,
            )
            return json.loads(server.stdout.readline())["result"]

        def tool(name, contract_id=COIN, **arguments):
            used.add(name)
            named = {"contract_id": contract_id} if contract_id else {}
            result = send("tools/call", name=name, arguments=named | arguments)
            body = json.loads(result["content"][0]["text"])
            assert result["isError"] == (body.keys() == {"error"})
            return body

        def rest(path):
            return api.get(path).json()

        used = set()
        hello = send(
            "initialize", protocolVersion="2024-11-05", capabilities={}, clientInfo={"name": "test", "version": "1"}
        )
        assert hello["protocolVersion"] == "2024-11-05"
        print(json.dumps({"jsonrpc": "2.0", "method": "notifications/initialized"}), file=server.stdin, flush=True)
        assert send("ping") == {}
        assert tool("list_contracts", None)["contracts"] == rest("/contracts")
        assert "no argument contract_id" in tool("list_contracts")["error"]
        assert tool("list_tables", None) == rest("/v1/tables")
        top = tool("query_table", table="balances", sort="amount", holder=None)["rows"]
        assert top == rest(f"/tables/balances?contract_id={COIN}&sort=amount&limit=20")["data"]
        same = {
            "get_contract_interface": "interface",
            "list_contract_functions": "functions",
            "get_contract_state": "state",
        }
        for name, route in (same | {"get_contract_data": "data", "diff_contract_interface": "interface/diff"}).items():
            assert tool(name) == rest(f"/contracts/{COIN}/{route}")
        assert tool("get_contract_upgrades") == {
            "contract_id": COIN,
            "upgrades_observed": 1,
            "versions": rest(f"/contracts/{COIN}/interface/history")["versions"],
        }
        assert tool("call_contract", function="decimals")["result"] == 6
        assert tool("simulate_call", function="transfer", args=[USERS[0], USERS[1], 0])["tables"]["transfers"]
        events = rest(f"/contracts/{COIN}/events?limit=20")["data"]
        assert tool("query_events", include_raw=True)["events"] == events
        brief = tool("get_event", None, event_id=events[0]["event_id"])["event"]
        assert (brief["params"], brief["name"], brief["closed_at"]) == tuple(
            events[0][name] for name in ("enriched", "event_name", "ledger_closed_at")
        )
        with_fees = tool("get_transaction_events", None, tx_hash=events[0]["tx_hash"])["events"]
        assert [event for event in with_fees if event["name"] != "fee"] == [brief]
        swapped = rest(f"/contracts/{PAIR}/swaps")["data"][0]["tx_hash"]
        assert tool("get_transaction_events", None, tx_hash=swapped, limit=1)["has_more"]
        paid = rest(f'/contracts/{COIN}/events?param={{"to":"{USERS[0]}"}}')["data"]
        assert tool("query_events", include_raw=True, param={"to": USERS[0]})["events"] == paid
        assert tool("query_transfers", to=USERS[0])["transfers"] == rest(f"/contracts/{COIN}/transfers?to={USERS[0]}")
        assert tool("query_swaps", PAIR, limit=3)["swaps"] == rest(f"/contracts/{PAIR}/swaps?limit=3")["data"]
        assert tool("query_nft_events", BADGES, kind="mint")["nft_events"] == rest(f"/contracts/{BADGES}/nfts")["data"]
        assert tool("query_liquidity_events")["count"] == 0
        counted = site.query(
            "select event_name, count(*) from events where contract_id = %s group by 1 order by 2 desc limit 1", XLM
        )
        assert tool("get_contract_stats", XLM, limit=1)["counts"] == counted
        called = tool("query_calls", limit=1)
        assert called["calls"] == rest(f"/contracts/{COIN}/calls?limit=1")["data"]
        paid = rest("/tables/transactions?limit=1")["data"][0]
        assert tool("get_transaction", None, tx_hash=paid["tx_hash"]) == rest(f"/transactions/{paid['tx_hash']}")
        payer = paid["fee_account"]
        activity = tool("get_account_activity", None, address=payer)["activity"]
        assert activity == rest(f"/accounts/{payer}/activity")["data"]
        assert tool("get_contract_lifetimes")["lifetimes"] == rest(f"/contracts/{COIN}/lifetimes")["data"]
        assert "do not tell the reserves" in tool("get_pool_reserves")["error"]
        assert tool("get_token") == rest(f"/tokens/{COIN}")
        assert tool("get_candles", XLM)["candles"] == rest(f"/tokens/{XLM}/candles")["data"]
        assert tool("get_token_stats")["days"] == rest(f"/tokens/{COIN}/stats")["data"] != []
        assert tool("get_call_stats")["functions"] == rest(f"/contracts/{COIN}/call-stats")["data"]
        assert tool("list_busiest", None, kind="tokens")["tokens"] == rest("/busiest/tokens")["data"] != []
        assert used == {listed["name"] for listed in send("tools/list")["tools"]}
        assert "invalid contract id" in tool("query_events", "x")["error"]
        assert "no tool" in tool("absent")["error"]
    assert server.returncode == 0
