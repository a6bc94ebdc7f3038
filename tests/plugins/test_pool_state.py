"""What pools' and factories' storage adds to swaps: their tokens where the events lack them, and `verified`."""

import json

import pytest
from stellar_sdk import scval

from lumen_etl.testing import Chain, DevRpc, account, contract, event, instance, write, write_archive
from lumen_plugins.protocols import aquarius, phoenix, soroswap, sushiswap
from tests.support.receivers import dispatching, followed
from tests.support.snapshots import take_snapshot

PAIR, FIRST, SECOND, TRADER = contract("pair"), contract("first"), contract("second"), account("trader")
AQUARIUS, PHOENIX, SUSHI = map(contract, ("aquarius", "phoenix", "sushi"))


def pair_event(name, **fields):
    return event(PAIR, [scval.to_string("SoroswapPair"), name], {**dict(sorted(fields.items())), "to": TRADER})


@pytest.fixture(scope="module")
def pools_chain():
    chain = Chain(archive=True)
    chain.close(
        instance(PAIR, b"\1" * 32, {scval.to_uint32(0): FIRST, scval.to_uint32(1): SECOND}, created=True),
        write(soroswap.FACTORY, ["PairAddressesNIndexed", scval.to_uint32(0)], PAIR),
        write(soroswap.FACTORY, ["PairAddressesByTokens", [FIRST, SECOND]], PAIR),
        write(aquarius.ROUTER, ["TokensSetPools", b"\2" * 32], {b"\3" * 32: {"address": AQUARIUS, "pool_type": 1}}),
        write(phoenix.FACTORY, scval.to_uint32(2), [PHOENIX]),
        write(sushiswap.FACTORY, ["GetPool", FIRST, SECOND, scval.to_uint32(500)], SUSHI),
        write(contract("impostor"), ["PairAddressesNIndexed", scval.to_uint32(0)], contract("fake")),
    )
    chain.close_empty(63)
    chain.close(pair_event("swap", amount_0_in=10, amount_0_out=0, amount_1_in=0, amount_1_out=7))
    chain.close(pair_event("swap", amount_0_in=0, amount_0_out=3, amount_1_in=5, amount_1_out=0))
    chain.close(pair_event("deposit", amount_0=1, amount_1=2, liquidity=3))
    return chain


def traded(rows):
    return sorted((int(row["sell_amount"]), row["sell_token"], row["buy_token"]) for row in rows)


@pytest.mark.parametrize("source", ["rpc", "snapshot"])
def test_tokens_that_events_lack_are_filled_in_when_read(site, pools_chain, receiver, tmp_path, source):
    site.options["webhook_allow_private_targets"] = "loopback"
    expected = [(5, SECOND, FIRST), (10, FIRST, SECOND)]
    with DevRpc(pools_chain) as rpc:
        site.load(None, 64, 68, contracts=[PAIR], rpc_url=rpc.url)
        followed(site, 68)
        assert traded(site.rows("swaps")) == [(5, None, None), (10, None, None)]
        with site.api() as api:
            api.headers["x-api-key"] = site.new_key()
            feed = {"table": "swaps", "where": json.dumps({"sell_token": FIRST}), "from_ledger": 64}
            passed = api.get("/v1/rows", params=feed).raise_for_status().json()
            assert FIRST not in str(passed)
            if source == "rpc":
                site.learn(rpc)
            else:
                take_snapshot(site, write_archive(pools_chain, tmp_path), contracts=[PAIR])
            rewound = "select ledger, last_ledger from lumen.rewinds where table_name = 'swaps.sell_token'"
            assert site.query(rewound) == [{"ledger": 66, "last_ledger": 67}]
            assert traded(site.rows("swaps")) == traded(api.get("/swaps").json()["data"]) == expected
            assert traded(site.query("select * from swaps where sell_token = %s", SECOND)) == expected[:1]
            for path in ("/swaps", f"/contracts/{PAIR}/swaps"):
                assert traded(api.get(path, params={"sell_token": FIRST}).json()["data"]) == expected[1:]
                assert api.get(path, params={"sell_token": PAIR}).json()["data"] == []
            [deposit] = api.get(f"/contracts/{PAIR}/liquidity", params={"token_b": SECOND}).json()["data"]
            assert (deposit["token_a"], deposit["verified"]) == (FIRST, source == "snapshot")
            query = f'{{ swaps(buyToken: "{FIRST}") {{ edges {{ node {{ sellToken }} }} }} }}'
            edges = api.post("/graphql", json={"query": query}).json()["data"]["swaps"]["edges"]
            assert edges == [{"node": {"sellToken": SECOND}}]
            assert SECOND in api.get("/v1/rows", params=feed).text
            terms = {"kind": "table", "table": "swaps", "filter": {"sell_token": FIRST}, "since": "64"}
            created = api.post("/webhooks", json={"url": f"{receiver.url}/swaps", **terms})
            assert created.is_success, created.text
            with dispatching(site):
                assert SECOND in str(receiver.wait("swaps", 1))


def test_a_snapshot_lists_the_pools_of_the_known_factories(site, pools_chain, tmp_path):
    take_snapshot(site, write_archive(pools_chain, tmp_path), network=pools_chain.network.passphrase)
    assert {row["pool"]: (row["protocol"], row["tokens"]) for row in site.rows("pools")} == {
        PAIR: ("soroswap", [FIRST, SECOND]),
        AQUARIUS: ("aquarius", None),
        PHOENIX: ("phoenix", None),
        SUSHI: ("sushiswap_v3", None),
    }
