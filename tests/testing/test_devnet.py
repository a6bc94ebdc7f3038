"""The dev network's RPC, as stellar-sdk's own client and plain HTTP see it."""

import httpx
import pytest
from stellar_sdk import SorobanServer, scval, xdr
from stellar_sdk.soroban_rpc import EventFilter

from lumen_etl.cli.ports import unused_address
from lumen_etl.cli.services import answers
from lumen_etl.testing import Chain, DevRpc, LakeReplay, contract, remove, transaction, write, write_lake
from lumen_etl.testing.economy import USDC
from tests.support import oracle
from tests.support.harness import wait_until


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


@pytest.mark.parametrize(("version", "is_current"), [(23, False), (30, True)])
def test_only_rpc_30_cuts_pages_and_drops_the_success_flag(chain, version, is_current):
    expected = oracle.of_chain(chain)
    with DevRpc(chain, version=version) as rpc:
        page = call(rpc.url, "getEvents", startLedger=2, pagination={"limit": 10_000})["result"]
        ledgers = call(rpc.url, "getLedgers", startLedger=2, pagination={"limit": 200})["result"]
    events = page["events"]
    assert [event["id"] for event in events] == [row["event_id"] for row in expected[: len(events)]]
    assert (len(events) < len(expected)) == (page["cursor"] == events[-1]["id"]) == is_current
    assert {"inSuccessfulContractCall" not in event for event in events} == {is_current}
    assert (len(ledgers["ledgers"]) < 98) == is_current
    assert ledgers["cursor"] == str(ledgers["ledgers"][-1]["sequence"])


def test_headers_have_milliseconds_from_protocol_30():
    chain = Chain(genesis_time=1000, interval=0.6, protocol=29)
    chain.close()
    chain.protocol = Chain().protocol
    chain.close_empty(2)
    old, *new = (oracle.body(chain.meta(sequence)).ledger_header.header for sequence in (2, 3, 4))
    assert old.scp_value.ext.signed_ms_value is None
    assert {(header.ledger_version.uint32, header.scp_value.close_time.time_point.uint64) for header in new} == {
        (30, 1001)
    }
    times = [header.scp_value.ext.signed_ms_value.close_time_ms.to_xdr_bytes() for header in new]
    assert list(map(int.from_bytes, times)) == [1_001_200, 1_001_800]


def test_each_node_lists_changes_in_its_own_order(tmp_path):
    owner, chain = contract("owner"), Chain()
    of_one_key = [write(owner, "key", 1, restored=True), write(owner, "key", 2), remove(owner, "key")]
    given = [*of_one_key, *(write(owner, number, number) for number in range(10))]
    chain.close(transaction(*given))
    with DevRpc(chain) as rpc:
        rpc.node_lags = [0, 0]
        replies = [call(rpc.url, "getLedgers", startLedger=2)["result"]["ledgers"][0] for _ in range(3)]
    first, second, first_again = (xdr.LedgerCloseMeta.from_xdr(reply["metadataXdr"]).v2 for reply in replies)
    in_lake = oracle.body(LakeReplay(write_lake(chain, tmp_path)).meta(2))
    assert first == first_again
    assert first != second != in_lake != first
    for ledger in (first, second, in_lake):
        changes = ledger.tx_processing[0].tx_apply_processing.v4.operations[0].changes.ledger_entry_changes
        assert sorted(change.to_xdr() for change in changes) == sorted(change.to_xdr() for change in given)
        assert [change for change in changes if change in of_one_key] == of_one_key
    assert LakeReplay(write_lake(chain, tmp_path, node_seed=None)).meta(2) == chain.meta(2)


def test_a_stale_node_fails_its_health_check_and_still_serves_ledgers(chain):
    with DevRpc(chain) as rpc:
        rpc.latency_secs = 45
        assert call(rpc.url, "getHealth")["error"] == {
            "code": -32603,
            "message": "latency (45s) since last known ledger closed is too high (>30s)",
        }
        assert call(rpc.url, "getLedgers", startLedger=99)["result"]["latestLedger"] == 99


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
        assert call(url, "getLedgers", startLedger=2)["result"]["ledgers"][0]["sequence"] == 2
