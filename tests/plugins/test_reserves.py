"""`pool_reserves`, for each protocol that tells its reserves."""

import pytest
from stellar_sdk import StrKey, scval

from lumen_etl.testing import Chain, account, contract, event, instance, rows_of, transaction, write, write_lake
from lumen_plugins.protocols import aquarius
from tests.support.harness import failure

FIRST, SECOND, THIRD = sorted(map(contract, ("one", "two", "three")), key=StrKey.decode_contract)
TRADER, CODE, u32 = account("trader"), b"\1" * 32, scval.to_uint32
NAMES = "soroswap", "aquarius", "concentrated", "stable", "announced", "phoenix", "phoenix stable", "comet", "odd"
POOLS = {name: contract(name) for name in NAMES}


def sync(first, second):
    fields = {"new_reserve_0": first, "new_reserve_1": second}
    return event(POOLS["soroswap"], [scval.to_string("SoroswapPair"), "sync"], fields)


def aquarius_update(name, amounts, **stored):
    storage = [([key], value) for key, value in stored.items()]
    return transaction(event(POOLS[name], ["update_reserves"], amounts), instance(POOLS[name], CODE, storage))


def phoenix_swap(name):
    fields = {"buy_token": FIRST, "offer_amount": 5, "return_amount": 4, "sell_token": SECOND, "sender": TRADER}
    return event(POOLS[name], ["swap"], fields)


@pytest.fixture(scope="module")
def pools_chain():
    chain, comet, phoenix, stable = Chain(), POOLS["comet"], POOLS["phoenix"], POOLS["phoenix stable"]
    chain.close(transaction(sync(1, 2), instance(POOLS["soroswap"], CODE, {u32(0): FIRST, u32(1): SECOND})))
    records = {token: {"balance": 50 + n, "index": u32(n)} for n, token in enumerate((FIRST, SECOND, THIRD))}
    chain.close(
        sync(10, 11),
        aquarius_update("aquarius", [20, 21], TokenA=FIRST, TokenB=SECOND),
        aquarius_update("concentrated", [22, 23], Token0=FIRST, Token1=THIRD),
        aquarius_update("stable", [24, 25, 26], Tokens=[FIRST, SECOND, THIRD]),
        event(POOLS["announced"], ["update_reserves"], [27, 28]),
        event(aquarius.ROUTER, ["add_pool", [SECOND, THIRD]], [POOLS["announced"]]),
        transaction(phoenix_swap("phoenix"), write(phoenix, u32(1), 30), write(phoenix, u32(2), 31)),
        transaction(phoenix_swap("phoenix stable"), instance(stable, CODE, {u32(1): 40, u32(2): 41})),
        transaction(event(comet, ["POOL", "swap"], {}), write(comet, ["AllRecordData"], records)),
        event(POOLS["odd"], ["update_reserves"], [1, "two"]),
        transaction(event(POOLS["odd"], ["POOL", "swap"], {}), write(POOLS["odd"], ["AllRecordData"], {1: 2, 3: 4})),
        phoenix_swap("odd"),
    )
    chain.close_empty(2)
    return chain


def test_each_protocol_tells_its_newest_reserves(site, pools_chain):
    lake = write_lake(pools_chain, site.folder / "lake")
    site.load(lake, 3, 3)
    site.load(lake, 2, 2)
    expected = {
        "soroswap": {FIRST: 10, SECOND: 11},
        "aquarius": {FIRST: 20, SECOND: 21},
        "concentrated": {FIRST: 22, THIRD: 23},
        "stable": {FIRST: 24, SECOND: 25, THIRD: 26},
        "announced": {SECOND: 27, THIRD: 28},
        "phoenix": {FIRST: 30, SECOND: 31},
        "phoenix stable": {FIRST: 40, SECOND: 41},
        "comet": {FIRST: 50, SECOND: 51, THIRD: 52},
    }
    with site.api() as api:
        for name, reserves in expected.items():
            found = api.get(f"/contracts/{POOLS[name]}/reserves").raise_for_status()
            assert {one["token"]: int(one["amount"]) for one in found.json()["reserves"]} == reserves, name
            assert (found.json()["verified"], found.headers["x-lumen-complete"]) == (name == "announced", "true")
        assert failure(api.get(f"/contracts/{POOLS['odd']}/reserves")) == (404, "not_found")
        site.load(lake, 5, 5)
        assert api.get(f"/contracts/{POOLS['comet']}/reserves").headers["x-lumen-complete"] == "false"
    assert len(rows_of("pool_reserves", pools_chain)) == len(site.rows("pool_reserves")) == len(expected)
