"""What `/health` and `status` say of the follower, from before it starts until after it stops."""

import json

from lumen_etl.sources import rpc as rpc_module
from lumen_etl.testing import DevRpc
from tests.pipeline.test_follower import catch_up, following, grow
from tests.support.harness import simulated_chain, wait_until


def test_an_outage_shows_for_as_long_as_it_lasts(site, monkeypatch):
    monkeypatch.setattr(rpc_module, "_ATTEMPTS", 1)
    site.install()
    chain = simulated_chain(3)
    with site.api() as api, DevRpc(chain) as rpc:

        def health():
            body = api.get("/health").json()
            return body["status"], body["follower"]

        assert health() == ("starting", "none")
        with following(site, rpc):
            catch_up(site, chain)
            assert health() == ("ok", "following")

            rpc.is_closed = True
            wait_until(lambda: health() == ("degraded", "retrying"))
            # The follower gives up its own lock between attempts, and must not look stopped meanwhile.
            calls = rpc.calls.total()
            while rpc.calls.total() < calls + 1:
                assert health() == ("degraded", "retrying")
            status = json.loads(site.command("status", "--json"))
            assert status["follower"] == "retrying"
            assert status["attention"][0] == api.get("/health").json()["notices"][0]
            assert "cannot read from its RPC server" in status["attention"][0]
            rpc.is_closed = False
            wait_until(lambda: health() == ("ok", "following"))

            site.query("update lumen.progress set advanced_at = now() - interval '31 s'")
            assert health() == ("degraded", "stalled")
            grow(chain, 1)
            catch_up(site, chain)
            assert health() == ("ok", "following")
        wait_until(lambda: health() == ("degraded", "stopped"))
