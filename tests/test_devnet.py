"""The dev network's RPC, as stellar-sdk's own client and plain HTTP see it."""

import httpx
import pytest
from stellar_sdk import SorobanServer, scval
from stellar_sdk.soroban_rpc import EventFilter

from lumen_etl.cli.ports import unused_address
from lumen_etl.cli.services import answers
from lumen_etl.testing import DevRpc
from lumen_etl.testing.economy import USDC
from tests import oracle
from tests.harness import wait_until


@pytest.fixture(scope="module")
def rpc(chain):
    with DevRpc(chain, retention=90) as server:
        yield server


def call(url, method, **params):
    return httpx.post(url, json={"jsonrpc": "2.0", "id": 1, "method": method, "params": params}, trust_env=False).json()


def test_the_sdk_reads_it(rpc, chain):
    with SorobanServer(rpc.url) as server:
        assert (server.get_health().oldest_ledger, server.get_latest_ledger().sequence) == (10, 99)
        assert server.get_network().passphrase == chain.network.passphrase
        (ledger,) = server.get_ledgers(start_ledger=12, limit=1).ledgers
        assert ledger.header_xdr == oracle.body(chain.meta(12)).ledger_header.to_xdr()
        burns = [
            row["event_id"] for row in oracle.of_chain(chain, first=10, contracts={USDC}) if row["event_name"] == "burn"
        ]
        for pattern, expected in ((["*", "*"], burns), (["**"], burns), (["*"], [])):
            wanted = EventFilter(contract_ids=[USDC], topics=[[scval.to_symbol("burn").to_xdr(), *pattern]])
            assert [event.id for event in server.get_events(start_ledger=10, filters=[wanted]).events] == expected


def test_cursors(rpc):
    full = call(rpc.url, "getEvents", startLedger=10, pagination={"limit": 2})["result"]
    assert full["cursor"] == full["events"][-1]["id"]
    at_tip = call(rpc.url, "getEvents", startLedger=99, endLedger=500)["result"]["cursor"]
    assert at_tip == f"{100 * 2**32 - 1:019}-4294967295"
    again = call(rpc.url, "getEvents", pagination={"cursor": at_tip})["result"]
    assert (again["events"], again["cursor"]) == ([], at_tip)


@pytest.mark.parametrize(
    ("method", "params", "code", "message"),
    [
        ("getEvents", {"startLedger": 9}, -32600, "startLedger must be within the ledger range: 10 - 99"),
        ("getEvents", {"startLedger": 100}, -32600, "ledger range: 10 - 99"),
        ("getEvents", {}, -32602, "startLedger must be positive"),
        (
            "getEvents",
            {"endLedger": 20, "pagination": {"cursor": "x"}},
            -32602,
            "ledger ranges and cursor cannot both be set",
        ),
        ("getEvents", {"startLedger": 10, "pagination": {"limit": 10001}}, -32602, "limit must not exceed 10000"),
        ("getEvents", {"startLedger": 10, "filters": [{}] * 6}, -32602, "maximum 5 filters per request"),
        (
            "getEvents",
            {"startLedger": 10, "filters": [{"contractIds": [USDC] * 6}]},
            -32602,
            "filter 1 invalid: maximum 5 contract IDs",
        ),
        ("getEvents", {"startLedger": 10, "filters": [{"topics": [["*"] * 5]}]}, -32602, "more than 4 segments"),
        (
            "getLedgers",
            {"startLedger": 5},
            -32600,
            "start ledger (5) must be between the oldest ledger: 10 and the latest ledger: 99",
        ),
        ("getLedgers", {"pagination": {"cursor": "99"}}, -32602, "cursor ('99') must be between"),
        ("getLedgers", {"startLedger": 10, "pagination": {"limit": 201}}, -32600, "limit must not exceed 200"),
        ("sendTransaction", {}, -32601, "not found"),
    ],
)
def test_documented_errors(rpc, method, params, code, message):
    error = call(rpc.url, method, **params)["error"]
    assert error["code"] == code
    assert message in error["message"]


def test_the_command_replays_a_lake_and_fails_on_request(site, lake):
    address = unused_address()
    url = f"http://{address}"
    with site.background("devnet", "--bind", address, "--lake", lake, "--history", 90, "--interval", 0.1):
        wait_until(lambda: answers(url))
        wait_until(lambda: call(url, "getHealth")["result"]["latestLedger"] == 99)
        httpx.post(f"{url}/faults", json={"fault": "over_time_budget", "method": "getLedgers"}, trust_env=False)
        assert "result" in call(url, "getHealth")
        assert call(url, "getLedgers", startLedger=2)["error"]["code"] == -32001
        assert len(call(url, "getLedgers", startLedger=2)["result"]["ledgers"]) == 50
