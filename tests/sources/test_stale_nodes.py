"""An RPC server that is behind the network, down, or behind a proxy that changes its errors."""

import pytest
from werkzeug.wrappers import Response

from lumen_etl.chain.ranges import Span
from lumen_etl.sources import rpc as rpc_module
from lumen_etl.sources.choice import Sources
from lumen_etl.sources.rpc import Health, RefusedError, RpcClient, RpcError, TooOldError
from lumen_etl.testing import DevRpc
from tests.pipeline.test_follower import assert_complete, both_methods, following, grow
from tests.support import oracle
from tests.support.harness import http_server, simulated_chain


@pytest.fixture(autouse=True)
def _few_attempts(monkeypatch):
    monkeypatch.setattr(rpc_module, "_ATTEMPTS", 2)


def test_a_stale_node_does_not_block_the_backfill_command(site, chain, lake):
    with DevRpc(chain, retention=30) as rpc:
        rpc.latency_secs = 45
        site.command("backfill", "--rpc", rpc.url, "--lake", lake, "--from", 2, "--to", 15)
    assert site.rows("events") == oracle.of_chain(chain, last=15)


@pytest.mark.parametrize("trouble", ["stale", "down"])
def test_the_lake_gives_what_the_node_cannot(site, chain, lake, trouble):
    with DevRpc(chain) as rpc:
        rpc.node_lags, rpc.latency_secs = [40], 200
        rpc.fail_next("bad_gateway", times=1000 * (trouble == "down"))
        options = {"rpc_url": rpc.url, "network": chain.network.passphrase}
        sources = Sources(site.settings(lake_url=str(lake), **options))
        assert sources.clip(Span(50, 70)) == (50, 70)
        assert sources.extent() == (2, 99)
        site.load(lake, 50, 70, **options)
    assert site.rows("events") == oracle.of_chain(chain, first=50, last=70)


def test_an_outage_is_reported_when_the_lake_cannot_stand_in(site, chain, lake):
    with DevRpc(chain) as rpc:
        rpc.fail_next("bad_gateway", times=1000)
        with pytest.raises(RpcError, match="HTTP 502"):
            site.load(lake, 100, 110, rpc_url=rpc.url, network=chain.network.passphrase)


@both_methods
def test_a_stale_node_is_followed_for_as_long_as_it_advances(site, method):
    chain = simulated_chain(5)
    with DevRpc(chain) as rpc:
        rpc.latency_secs = 45
        with following(site, rpc, method):
            grow(chain, 3, pause=0.05)
            assert_complete(site, chain)


def test_a_healthy_server_is_preferred_to_a_stale_one_and_a_stale_one_to_none(chain):
    with DevRpc(chain, retention=30) as stale, DevRpc(chain) as other:
        stale.node_lags, stale.latency_secs = [9], 45
        client = RpcClient([stale.url, other.url])
        assert client.health() == Health(latest_ledger=99, oldest_ledger=2)
        other.fail_next("bad_gateway", times=1000)
        assert client.health() == Health(latest_ledger=90, oldest_ledger=61, is_stale=True)


@pytest.mark.parametrize(
    ("status", "body", "kind", "message"),
    [
        (400, '{"error": {"code": -32600, "message": "ledger range: 10 - 99"}}', TooOldError, "range: 10 - 99"),
        (400, '{"error": {"code": -32600, "message": "database is locked"}}', RpcError, "database is locked"),
        (500, '{"error": {"code": -32602, "message": "no such filter"}}', RefusedError, "no such filter"),
        (401, '{"error": {"code": -32000, "message": "the key SECRET1234 expired"}}', RefusedError, "401.*expired"),
        (400, "<html>Bad Request</html>", RefusedError, "HTTP 400$"),
    ],
)
def test_an_error_wrapped_in_an_http_status_keeps_its_meaning(status, body, kind, message):
    def answer(request):
        is_network = request.json["method"] == "getNetwork"
        return Response('{"result": {"passphrase": "a b"}}') if is_network else Response(body, status)

    with http_server(answer) as url, pytest.raises(RpcError, match=message) as failure:
        RpcClient([url], headers={"x-key": "SECRET1234"}, attempts=1).call("getEvents", None, Health, ledger=5)
    assert failure.type is kind
    assert "SECRET" not in str(failure.value)
