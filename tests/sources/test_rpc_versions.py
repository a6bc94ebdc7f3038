"""Reading from Stellar RPC 30, whose `getEvents` tells less than that of RPC 23."""

import msgspec
import pytest

from lumen_etl.chain.ranges import Span
from lumen_etl.pipeline.batch import Batch
from lumen_etl.sources.rpc import RpcClient
from lumen_etl.sources.rpc_ledgers import RpcLedgers
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.testing import Chain, DevRpc, account, contract, event, mint, transaction, write_lake
from tests.support import oracle
from tests.support.harness import simulated_chain

TOKEN, HOLDER = contract("token"), account("holder")


@pytest.mark.parametrize("method", ["ledgers", "events"])
@pytest.mark.parametrize("max_response_bytes", [1, 2500, 5000])
def test_pages_cut_below_their_limit_lose_no_event(site, method, max_response_bytes):
    chain = Chain(protocol=28)
    for _ in range(4):
        chain.close(transaction(*(mint(TOKEN, HOLDER, amount) for amount in range(10))))
    with DevRpc(chain) as rpc:
        rpc.max_response_bytes = max_response_bytes
        site.load(None, 2, chain.latest, rpc_url=rpc.url, rpc_method=method)
    assert site.rows("events") == oracle.of_chain(chain)


@pytest.fixture(scope="module")
def fees():
    """A transaction that fails and one that succeeds."""
    chain, fee = Chain(protocol=28), event(TOKEN, ["fee", HOLDER], 100)
    chain.close(transaction(fee=fee, failed=True), transaction(mint(TOKEN, HOLDER, 1), fee=fee))
    return chain


@pytest.mark.parametrize(
    ("version", "method", "expected"),
    [(30, "events", [None, None, True]), (23, "events", [False, True, True]), (30, "ledgers", [False, True, True])],
)
def test_success_is_stored_and_served_only_where_it_is_known(site, fees, version, method, expected):
    with DevRpc(fees, version=version) as rpc:
        site.load(None, 2, 2, rpc_url=rpc.url, rpc_method=method)
    assert [row["in_successful_call"] for row in site.rows("events")] == expected
    with site.api() as api:
        listed = api.get(f"/contracts/{TOKEN}/events").json()["data"]
        assert [row["in_successful_call"] for row in listed] == expected[::-1]
        successful = api.get(f"/contracts/{TOKEN}/events", params={"successful_only": True}).json()["data"]
        assert successful == [row for row in listed if row["in_successful_call"] is True]
        query = f'{{ events(contractId: "{TOKEN}") {{ edges {{ node {{ inSuccessfulCall }} }} }} }}'
        edges = api.post("/graphql", json={"query": query}).json()["data"]["events"]["edges"]
        assert [edge["node"]["inSuccessfulCall"] for edge in edges] == expected[::-1]


def test_whole_ledgers_fill_in_what_was_unknown(site, fees, tmp_path):
    with DevRpc(fees) as rpc:
        site.load(None, 2, 2, contracts=[TOKEN], rpc_url=rpc.url)
    site.load(write_lake(fees, tmp_path), 2, 2, contracts=[TOKEN])
    assert site.rows("events") == oracle.of_chain(fees)


def test_base64_whose_slashes_a_proxy_has_escaped_is_read():
    class Escaping(DevRpc):
        def answer(self, method, params):
            result = super().answer(method, params)
            for ledger in result.get("ledgers", ()):
                text = bytes(ledger["metadataXdr"])
                assert b"/" in text
                ledger["metadataXdr"] = msgspec.Raw(text.replace(b"/", b"\\/"))
            return result

    chain = simulated_chain(5)
    with Escaping(chain) as rpc:
        ledgers = list(RpcLedgers(RpcClient([rpc.url])).read(Scope(Span(2, chain.latest))))
    assert len(Batch.of(ledgers).events) == len(oracle.of_chain(chain)) > 0
