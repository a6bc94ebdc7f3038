"""Compares the API's transactions, balances, activity and lifetimes of recorded mainnet ledgers with stellar-sdk."""

from collections import Counter

import pytest

from lumen_etl.chain.positions import INDEX_BITS, OPERATION_BITS
from lumen_etl.testing import write_lake
from tests.real_data.test_real_data import FIRST, MAINNET, recorded_sample
from tests.real_data.test_stored_details import USDC
from tests.support import details_oracle
from tests.support.harness import browser, walk
from tests.support.visits import Visit

LEDGERS = range(FIRST, FIRST + 4)


@pytest.fixture(scope="module")
def served(new_site, real_data, tmp_path_factory):
    """A site, its API, and the SDK's rows by table."""
    site, sample = new_site(), recorded_sample(real_data)
    site.load(write_lake(sample, tmp_path_factory.mktemp("sample")), LEDGERS[0], LEDGERS[-1])
    with site.api() as api:
        yield site, api, details_oracle.of_ledgers(map(sample.meta, LEDGERS), MAINNET.passphrase)


def flattened(calls, depth=0):
    return [row for c in calls for row in [(depth, c["contract_id"], c["function"]), *flattened(c["calls"], depth + 1)]]


def test_each_call_tree_equals_the_sdks(served):
    _, api, expected = served
    for sent in (row for row in expected["transactions"] if row["contract_id"]):
        found = api.get(f"/transactions/{sent['tx_hash'].hex()}").json()
        assert (found["successful"], int(found["fee_charged"])) == (sent["successful"], sent["fee_charged"])
        calls = [row for row in expected["calls"] if row["tx_hash"] == sent["tx_hash"]]
        assert flattened(found["calls"]) == [(row["depth"], row["contract_id"], row["function"]) for row in calls]


def test_usdcs_g_holders_equal_the_sdks(served):
    _, api, expected = served
    for ledger in (LEDGERS[1], LEDGERS[-1]):
        changes = [row for row in expected["account_changes"] if row["contract_id"] == USDC and row["ledger"] <= ledger]
        newest = {row["holder"]: row["amount"] for row in changes}
        listed = walk(api, f"/tokens/{USDC}/balances", ledger=ledger, limit=1000)
        found = {row["holder"]: int(row["amount"]) for row in listed if row["holder"].startswith("G")}
        assert found == {holder: amount for holder, amount in newest.items() if amount is not None} != {}


def test_lifetimes_and_operation_types_equal_the_sdks(served):
    site, api, expected = served
    newest = {row["ledger_key_hash"]: row for row in expected["lifetime_changes"]}
    listed = {row["ledger_key_hash"]: row["live_until_ledger"] for row in walk(api, "/tables/lifetimes", limit=1000)}
    assert listed == {key_hash: row["live_until_ledger"] for key_hash, row in newest.items()}
    live = [row for row in newest.values() if row["live_until_ledger"] and row["contract_id"]]
    ((busiest, _),) = Counter(row["contract_id"] for row in live).most_common(1)
    soonest_first = [row["live_until_ledger"] for row in walk(api, f"/contracts/{busiest}/lifetimes", expired="false")]
    assert soonest_first == sorted(row["live_until_ledger"] for row in live if row["contract_id"] == busiest)

    types = {row["tx_hash"].hex(): row["operation_types"] for row in expected["transactions"]}
    for row in site.query("select tx_hash, position, operation_type from transfers"):
        assert row["operation_type"] == types[row["tx_hash"]][(row["position"] >> INDEX_BITS) % (1 << OPERATION_BITS)]


def test_the_activity_of_busy_accounts_equals_the_sdks(served):
    _, api, expected = served
    parties = {
        "fee": [{row["fee_account"]} for row in expected["transactions"]],
        "trade": [{row["taker"], row["maker"]} for row in expected["trades"]],
        "call": [{row["caller"]} for row in expected["calls"]],
        "signed_call": [set(row["signers"] or ()) - {row["caller"]} for row in expected["calls"]],
    }
    counts = {kind: Counter(address for row in rows for address in row) for kind, rows in parties.items()}
    for address in [busiest for counted in counts.values() for busiest, _ in counted.most_common(1)]:
        found = Counter(row["type"] for row in walk(api, f"/accounts/{address}/activity", limit=20))
        assert {kind: found[kind] for kind in counts} == {kind: counted[address] for kind, counted in counts.items()}


def test_the_explorer_shows_a_deep_tree_and_a_failure(served):
    _, api, expected = served
    deepest = max(expected["calls"], key=lambda row: row["depth"])
    failed = max((row for row in expected["calls"] if row["error"]), key=lambda row: row["depth"])
    with browser() as page:
        visit = Visit(page, api.base_url)
        visit.search(deepest["tx_hash"].hex())
        visit.shows("real-call-tree", deepest["function"])
        visit.search(failed["tx_hash"].hex())
        visit.shows("real-failure", "Reason", "trapped")


@pytest.mark.parametrize(
    ("table", "column"), [("transactions", "result_code"), ("calls", "result_code"), ("transfers", "operation_type")]
)
def test_a_filter_takes_every_stored_code_and_refuses_a_misspelt_one(served, table, column):
    site, api, _ = served
    codes = {row[column] for row in site.rows(table)} - {None}
    assert len(codes) > 1
    for code in codes:
        assert {row[column] for row in api.get(f"/tables/{table}", params={column: code}).json()["data"]} == {code}
    refused = api.get(f"/tables/{table}", params={column: "paymnet"})
    assert refused.status_code == 400
    assert all(code in refused.text for code in codes)
