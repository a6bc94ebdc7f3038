"""Swaps, liquidity and pools: each protocol's shapes, and the ways to misread them."""

import json
import random
from collections import Counter

import polars as pl
import pytest
from stellar_sdk import scval as sdk
from stellar_sdk import xdr

from lumen_etl.plugin import extends, value
from lumen_etl.testing import (
    Chain,
    account,
    burn,
    contract,
    event,
    instance,
    mint,
    rows_of,
    transaction,
    transfer,
    write_lake,
)
from lumen_plugins.protocols import aquarius, phoenix, soroswap, sushiswap
from tests.real_data.test_real_data import FIRST, LAST, MAINNET, Recorded, recorded_sample, unzipped
from tests.support.harness import failure, walk

POOL, LP, X, Y, Z = map(contract, ("pool", "lp", "x", "y", "z"))
USER, OTHER = account("user"), account("other")
S, U32, I32, U128 = sdk.to_string, sdk.to_uint32, sdk.to_int32, sdk.to_uint128
PAIR = instance(POOL, b"\1" * 32, [(U32(0), X), (U32(1), Y)])
XLM, USDC = MAINNET.asset_contract("native"), "CCW67TSZV3SSS2HXMBQ5JFGCKJNXKZM7UQUWUZPUTHXSTZLEO7SJMI75"


def soroswap_swap(*amounts, pool=POOL):
    names = "amount_0_in", "amount_0_out", "amount_1_in", "amount_1_out"
    return event(pool, [S("SoroswapPair"), "swap"], dict(zip(names, amounts, strict=True)) | {"to": USER})


def soroswap_liquidity(name):
    amounts = {"amount_0": 10, "amount_1": 20, "liquidity": 14, "new_reserve_0": 1, "new_reserve_1": 2, "to": USER}
    return event(POOL, [S("SoroswapPair"), name], amounts)


def phoenix_events(action, **fields):
    return [event(POOL, [S(action), S(name)], item) for name, item in fields.items()]


def phoenix_swap(sold, *optional):
    fields = {"sender": USER, "sell_token": X, "offer_amount": sold, "actual received amount": 9, "buy_token": Y}
    fields |= {"return_amount": 4, "spread_amount": 1, "referral_fee_amount": 0}
    left_out = {"actual received amount", "referral_fee_amount"} - set(optional)
    return phoenix_events("swap", **{name: item for name, item in fields.items() if name not in left_out})


def sushi_swap(first, second):
    state = {"liquidity": U128(1), "sqrt_price_x96": sdk.to_uint256(2**200), "tick": I32(-1)}
    return event(POOL, ["swap"], {"amount0": first, "amount1": second, "recipient": OTHER, "sender": USER, **state})


def sushi_position(name, size, owner=LP, **more):
    amounts = {"amount": U128(size), "amount0": U128(10), "amount1": U128(2**128 - 1)}
    return event(POOL, [name], {**amounts, "owner": owner, "tick_lower": I32(-6), "tick_upper": I32(6), **more})


def comet(name, **fields):
    return event(POOL, ["POOL", name], {"caller": USER, **fields})


def trade(sender=USER):
    return event(POOL, ["trade", X, Y, sender], [10, 4, 1])


def routed(emitter, user=USER):
    return event(emitter, ["swap", [X, Y], user], [POOL, X, Y, U128(10), U128(4)])


PHOENIX_MAP = {
    "sender": USER,
    "sell_token": X,
    "buy_token": Y,
    "offer_amount": 10,
    "return_amount": 4,
    "spread_amount": 1,
}
UNSEEN = contract("a pair whose instance is in no ledger")
MOVES = [transfer(X, USER, POOL, 10), transfer(Y, POOL, USER, 4)]
SWAPS = {
    "soroswap": ([soroswap_swap(10, 0, 0, 4), PAIR], [("soroswap", USER, X, Y, 10, 4)]),
    "soroswap, the other way": ([soroswap_swap(0, 4, 10, 0), PAIR], [("soroswap", USER, Y, X, 10, 4)]),
    "soroswap, netted": (
        [soroswap_swap(10000000, 8079362527, 2306549617, 0), PAIR],
        [("soroswap", USER, Y, X, 2306549617, 8069362527)],
    ),
    "soroswap, one-sided": ([soroswap_swap(0, 0, 265, 70), PAIR], []),
    "soroswap, amounts that would wrap": ([soroswap_swap(2**127 - 1, -5, 4, 0), PAIR], []),
    "soroswap, tokens from transfers": ([*MOVES, soroswap_swap(10, 0, 0, 4)], [("soroswap", USER, X, Y, 10, 4)]),
    "soroswap, an issuer trading": (
        [mint(X, POOL, 10), burn(Y, POOL, 4), soroswap_swap(10, 0, 0, 4)],
        [("soroswap", USER, X, Y, 10, 4)],
    ),
    "soroswap, tokens in doubt": (
        [
            *(transfer(token, USER, UNSEEN, 10) for token in (X, Z)),
            transfer(Y, UNSEEN, USER, 4),
            soroswap_swap(10, 0, 0, 4, pool=UNSEEN),
        ],
        [("soroswap", USER, None, Y, 10, 4)],
    ),
    "soroswap, a Symbol first": ([event(POOL, ["SoroswapPair", "swap"], soroswap_swap(10, 0, 0, 4).body.v0.data)], []),
    "soroswap, not pools": (
        [
            event(POOL, [S("SoroswapPair"), "sync"], {"new_reserve_0": 1, "new_reserve_1": 2}),
            event(LP, [S("SoroswapRouter"), "swap"], {"amounts": [10, 4], "path": [X, Y], "to": USER}),
            event(
                LP,
                [S("SoroswapAggregator"), "swap"],
                {"amount_in": 10, "amount_out": 4, "token_in": X, "token_out": Y, "to": USER},
            ),
        ],
        [],
    ),
    "aquarius": (
        [trade(), event(POOL, ["update_reserves"], [1, 2]), routed(aquarius.ROUTER)],
        [("aquarius", USER, X, Y, 10, 4)],
    ),
    "aquarius, chained": (
        [trade(aquarius.ROUTER), routed(aquarius.ROUTER), trade(aquarius.ROUTER), routed(aquarius.ROUTER, OTHER)],
        [("aquarius", USER, X, Y, 10, 4), ("aquarius", OTHER, X, Y, 10, 4)],
    ),
    "aquarius, a false router": ([trade(LP), routed(LP, OTHER)], [("aquarius", LP, X, Y, 10, 4)]),
    "aquarius, only a router": ([routed(aquarius.ROUTER)], []),
    "phoenix, 6, 7 and 8 events in one operation": (
        [
            *phoenix_swap(10),
            *phoenix_swap(11, "referral_fee_amount"),
            *phoenix_swap(12, "referral_fee_amount", "actual received amount"),
        ],
        [("phoenix", USER, X, Y, sold, 4) for sold in (10, 11, 12)],
    ),
    "phoenix, cut short": (phoenix_swap(10)[:3], []),
    "phoenix, one event": ([event(POOL, ["swap"], PHOENIX_MAP)], [("phoenix", USER, X, Y, 10, 4)]),
    "comet": (
        [comet("swap", token_in=X, token_out=Y, token_amount_in=10, token_amount_out=4)],
        [("comet", USER, X, Y, 10, 4)],
    ),
    "sushi": (
        [sushi_swap(-4, 2**127 - 1), instance(POOL, b"\1" * 32, {"params": {"token0": X, "token1": Y}})],
        [("sushiswap_v3", USER, Y, X, 2**127 - 1, 4)],
    ),
    "sushi, tokens from transfers": ([*MOVES, sushi_swap(10, -4)], [("sushiswap_v3", USER, X, Y, 10, 4)]),
    "sushi, dust": ([sushi_swap(1, 0), sushi_swap(0, 0)], [("sushiswap_v3", USER, None, None, 1, 0)]),
    "sushi, dust, and a stranger's transfer of nothing": (
        [transfer(X, USER, POOL, 1), transfer(Z, POOL, USER, 0), transfer(Z, USER, POOL, 0), sushi_swap(1, 0)],
        [("sushiswap_v3", USER, X, None, 1, 0)],
    ),
    "sushi, the lowest i128": ([sushi_swap(1, -(2**127))], [("sushiswap_v3", USER, None, None, 1, 2**127)]),
    "sushi, the router": ([event(LP, ["swap"], {"amount_in": 10, "amount_out": 4, "recipient": USER})], []),
    "two protocols at once": (
        [
            event(
                POOL,
                ["swap"],
                {e.key: e.val for e in sushi_swap(7, -7).body.v0.data.map.sc_map if e.key.sym.sc_symbol != b"sender"}
                | PHOENIX_MAP,
            )
        ],
        [("phoenix", USER, X, Y, 10, 4)],
    ),
    "a name alone": ([event(POOL, ["swap", X, Y], [10, 4]), event(POOL, ["trade"], 1), event(POOL, ["POOL"])], []),
    "a classic trade": (MOVES, []),
}

PHOENIX_OUT = {"sender": USER, "shares_amount": 14, "return_amount_a": 10, "return_amount_b": 20}
PAID_OUT = [transfer(X, POOL, USER, 10), transfer(Y, POOL, USER, 20)]
JOIN = [comet("join_pool", token_in=X, token_amount_in=10), comet("join_pool", token_in=Y, token_amount_in=20)]
ADD, REMOVE = ("add", USER, X, Y, 10, 20, 14), ("remove", USER, X, Y, 10, 20, 14)
DEPOSIT = event(POOL, ["deposit_liquidity", X, Y], [14, 10, 20])
WITHDRAWAL = event(POOL, ["withdraw_liquidity", X, Y], [14, 10, 20])
AQUARIUS_POOL = instance(POOL, b"\1" * 32, [(["TokenShare"], LP)])
PHOENIX_IN = event(
    POOL,
    ["provide_liquidity"],
    {"actual_received_a": 10, "actual_received_b": 20, "sender": USER, "token_a": X, "token_b": Y},
)
LIQUIDITY = {
    "aquarius, a burn forged by the pool's token": ([burn(LP, USER, 14), burn(X, OTHER, 14), WITHDRAWAL], [REMOVE]),
    "aquarius, a burn forged by a stranger": (
        [burn(LP, USER, 14), burn(Z, OTHER, 14), WITHDRAWAL, AQUARIUS_POOL],
        [REMOVE],
    ),
    "aquarius, a forged burn and no instance": (
        [burn(LP, USER, 14), burn(Z, OTHER, 14), WITHDRAWAL],
        [("remove", None, *REMOVE[2:])],
    ),
    "aquarius, a forged mint alone": ([mint(Z, OTHER, 14), DEPOSIT, AQUARIUS_POOL], [("add", None, *ADD[2:])]),
    "aquarius, two providers of one amount": (
        [mint(LP, USER, 14), DEPOSIT, mint(LP, OTHER, 14), DEPOSIT, AQUARIUS_POOL],
        [ADD, ("add", OTHER, *ADD[2:])],
    ),
    "aquarius, the router's event is of another action": (
        [DEPOSIT, WITHDRAWAL, event(aquarius.ROUTER, ["withdraw", [X, Y], USER], [POOL, U128(14), [U128(10)]])],
        [("add", None, *ADD[2:]), REMOVE],
    ),
    "phoenix, a mint forged by the pool's token": ([mint(LP, USER, 14), mint(X, USER, 99), PHOENIX_IN], [ADD]),
    "phoenix, a mint forged by a stranger": (
        [
            mint(LP, USER, 14),
            mint(Z, USER, 99),
            PHOENIX_IN,
            instance(POOL, b"\1" * 32, {"CONFIG": {"share_token": LP}}),
        ],
        [ADD],
    ),
    "phoenix, a forged mint and no instance": (
        [mint(LP, USER, 14), mint(Z, USER, 99), PHOENIX_IN],
        [(*ADD[:-1], None)],
    ),
    "sushi, a burn and a stranger's transfer": (
        [transfer(Z, POOL, USER, 10), sushi_position("burn", 14, USER)],
        [("remove", USER, None, None, 10, 2**128 - 1, 14)],
    ),
    "soroswap": ([soroswap_liquidity("deposit"), soroswap_liquidity("withdraw"), PAIR], [ADD, REMOVE]),
    "soroswap, the router": (
        [
            event(LP, [S("SoroswapRouter"), name], {"amount_a": 1, "amount_b": 2, "liquidity": 3, "to": USER})
            for name in ("add", "remove")
        ],
        [],
    ),
    "aquarius, shares first": ([mint(LP, OTHER, 13), event(LP, ["mint", POOL, USER], 14), DEPOSIT], [ADD]),
    "aquarius, a withdrawal": ([burn(LP, USER, 14), event(POOL, ["withdraw_liquidity", X, Y], [14, 10, 20])], [REMOVE]),
    "aquarius, concentrated": ([DEPOSIT, event(POOL, ["position_update", USER], [I32(1), I32(2), 14])], [ADD]),
    "aquarius, by the router": (
        [DEPOSIT, event(aquarius.ROUTER, ["deposit", [X, Y], USER], [POOL, [U128(10), U128(20)], U128(14)])],
        [ADD],
    ),
    "aquarius, no provider": ([DEPOSIT], [("add", None, *ADD[2:])]),
    "aquarius, malformed": ([event(POOL, ["deposit_liquidity", X, Y], data) for data in ([1, 2], [1, 2, "x"], 5)], []),
    "phoenix, adding": (
        [
            mint(LP, POOL, 1000),
            mint(LP, USER, 14),
            *phoenix_events(
                "provide_liquidity",
                sender=USER,
                token_a=X,
                **{"token_a-amount": 10, "token_b": Y, "token_b-amount": 20},
            ),
        ],
        [ADD],
    ),
    "phoenix, removing": (
        [*PAID_OUT, *phoenix_events("withdraw_liquidity", **{"auto unbonded": [1, sdk.to_uint64(2)]}, **PHOENIX_OUT)],
        [REMOVE],
    ),
    "phoenix, one event each": (
        [
            event(
                POOL,
                ["provide_liquidity"],
                {"actual_received_a": 10, "actual_received_b": 20, "sender": USER, "token_a": X, "token_b": Y},
            ),
            event(POOL, ["withdraw_liquidity"], {"auto_unstake_amount": None, **PHOENIX_OUT}),
            instance(POOL, b"\1" * 32, {"CONFIG": {"token_a": X, "token_b": Y}}),
        ],
        [(*ADD[:-1], None), REMOVE],
    ),
    "comet, joining twice": (JOIN * 2, [(*ADD[:-1], None)] * 2),
    "comet, exiting": (
        [
            burn(POOL, POOL, 14),
            *(comet("exit_pool", token_out=token, token_amount_out=n) for token, n in ((X, 10), (Y, 20))),
        ],
        [REMOVE],
    ),
    "comet, one-sided": (
        [comet("deposit", token_in=Y, token_amount_in=3)] * 2
        + [comet("withdraw", token_out=Y, token_amount_out=3, pool_amount_in=2)],
        [("add", USER, Y, None, 3, None, None)] * 2 + [("remove", USER, Y, None, 3, None, 2)],
    ),
    "sushi": (
        [
            transfer(X, USER, POOL, 10),
            sushi_position("mint", 14, sender=USER),
            sushi_position("burn", 14),
            sushi_position("burn", 1, USER),
        ],
        [
            ("add", USER, X, None, 10, 2**128 - 1, 14),
            ("remove", None, None, None, 10, 2**128 - 1, 14),
            ("remove", USER, None, None, 10, 2**128 - 1, 1),
        ],
    ),
    "sushi, not changes": (
        [
            sushi_position("burn", 0),
            sushi_position("collect", 1),
            event(LP, ["increase_liquidity"], {"amount0": U128(1), "token_id": U32(1)}),
        ],
        [],
    ),
    "a name alone": ([event(POOL, ["deposit", USER], [1, 2]), mint(X, USER, 1)], []),
}
SWAP_COLUMNS = "protocol", "sender", "sell_token", "buy_token", "sell_amount", "buy_amount"
LIQUIDITY_COLUMNS = "event_kind", "provider", "token_a", "token_b", "amount_a", "amount_b", "shares"
ANNOUNCEMENTS = {
    soroswap.FACTORY: ([S("SoroswapFactory"), "new_pair"], lambda pool: {"pair": pool, "token_0": X, "token_1": Y}),
    aquarius.ROUTER: (["add_pool", [X, Y]], lambda pool: [pool, "constant", b"salt", []]),
    phoenix.FACTORY: ([S("create"), S("liquidity_pool")], lambda pool: pool),
    sushiswap.FACTORY: (["pool_created"], lambda pool: {"pool_address": pool, "token0": X, "token1": Y}),
}


def picked(rows, columns):
    return [tuple(row[name] for name in columns) for row in rows]


@pytest.fixture(scope="module")
def cases(new_site):
    """Every case in a ledger of its own, and all of them in one batch."""
    site, chain = new_site(), Chain()
    tables = {"swaps": SWAPS, "liquidity_events": LIQUIDITY}
    ledgers = {
        (table, name): chain.close(transaction(*actions))
        for table in tables
        for name, (actions, _) in tables[table].items()
    }
    site.options["partition_ledgers"] = 1000
    assert not site.load(write_lake(chain, site.folder / "lake"), 2, chain.latest).problems
    return site, chain, lambda table, name: [row for row in site.rows(table) if row["ledger"] == ledgers[table, name]]


@pytest.mark.parametrize("name", SWAPS)
def test_a_swap(cases, name):
    assert picked(cases[2]("swaps", name), SWAP_COLUMNS) == SWAPS[name][1]


@pytest.mark.parametrize("name", LIQUIDITY)
def test_a_change_of_liquidity(cases, name):
    assert picked(cases[2]("liquidity_events", name), LIQUIDITY_COLUMNS) == LIQUIDITY[name][1]


def test_the_cases_are_the_same_in_any_batch_and_when_rebuilt(cases):
    site, chain, _ = cases
    for table, columns in (("swaps", SWAP_COLUMNS), ("liquidity_events", LIQUIDITY_COLUMNS)):
        assert picked(rows_of(table, chain), columns) == picked(site.rows(table), columns)
    report = site.load(None, 2, chain.latest, tables=site.catalog.appends, force=True)
    assert {table.comparison for table in report.tables.values()} == {"identical"}


def test_a_third_token_is_kept():
    (row,) = rows_of("liquidity_events", event(POOL, ["withdraw_liquidity", X, Y, Z, LP], [5, 0, 0, 7, 0]))
    assert (row["shares"], row["amount_a"], row["extra_tokens"], row["extra_amounts"]) == (5, 0, [Z, LP], ["7", "0"])


def test_only_a_known_factory_verifies_a_pool_whenever_that_is_learned(site):
    chain, pools = Chain(), {factory: contract(factory) for factory in ANNOUNCEMENTS}
    chain.close(*(event(factory, topics, data(pools[factory])) for factory, (topics, data) in ANNOUNCEMENTS.items()))
    chain.close(*(event(POOL, topics, data(POOL)) for topics, data in ANNOUNCEMENTS.values()))
    chain.close(*(event(pool, ["trade", X, Y, USER], [10, 4, 1]) for pool in (*pools.values(), POOL)))
    lake = write_lake(chain, site.folder / "lake")
    site.load(lake, 3, 4)
    assert [row["verified"] for row in site.rows("swaps")] == [False] * 5
    site.load(lake, 2, 2)
    assert [row["verified"] for row in site.rows("swaps")] == [True] * 4 + [False]
    assert [row["tokens"] for row in site.rows("pools")] == [[X, Y], [X, Y], None, [X, Y]]
    # No swap is rewritten, so only a reader that filters on the column is rewound.
    assert site.query("select table_name from lumen.rewinds where table_name like 'swaps%%'") == [
        {"table_name": "swaps.verified"}
    ]
    with site.api() as api:
        assert [row["contract_id"] for row in walk(api, "/swaps", verified="false")] == [POOL]


def test_the_routes(cases):
    site = cases[0]
    swaps, changes = site.rows("swaps")[::-1], site.rows("liquidity_events")[::-1]

    def ids(rows, **equal):
        found = [row["event_id"] for row in rows if equal.items() <= row.items()]
        assert found
        return found

    with site.api() as api:
        assert ids(walk(api, "/swaps")) == ids(swaps)
        assert ids(walk(api, f"/contracts/{POOL}/swaps")) == ids(swaps, contract_id=POOL)
        assert ids(walk(api, f"/contracts/{POOL}/swaps", sell_token=Y, buy_token=X)) == ids(
            swaps, sell_token=Y, buy_token=X
        )
        assert (
            ids(walk(api, f"/accounts/{OTHER}/swaps"))
            == ids(walk(api, "/swaps", sender=OTHER))
            == ids(swaps, sender=OTHER)
        )
        assert ids(walk(api, f"/contracts/{POOL}/liquidity", kind="remove", provider=USER)) == ids(
            changes, event_kind="remove", provider=USER
        )
        assert walk(api, "/swaps", protocol="sushiswap_v3")[0]["buy_amount"] == str(2**127)
        assert failure(api.get(f"/contracts/{POOL}/liquidity?kind=swap")) == (400, "bad_request")
        touching = [row for row in site.rows("transfers")[::-1] if USER in (row["from_addr"], row["to_addr"])]
        assert ids(walk(api, f"/accounts/{USER}/transfers")) == ids(touching)


def test_an_outside_protocol_joins_the_table():
    @extends("swaps", events="exchanged")
    def mine(events):
        return events.select("event_id", protocol=pl.lit("mine"), sell_amount=value().i128())

    rows = rows_of(mine, event(POOL, ["exchanged"], 5), trade())
    assert picked(rows, SWAP_COLUMNS) == [("mine", None, None, None, 5, None), ("aquarius", USER, X, Y, 10, 4)]


def test_no_mangling_of_real_shapes_stops_a_table(site):
    rng, chain = random.Random(0), Chain()
    odd = [
        None,
        0,
        -1,
        2**127 - 1,
        -(2**127),
        U32(2**32 - 1),
        "x",
        S("\0"),
        S("x" * 5000),
        USER,
        [],
        [[]],
        {},
        {"token_id": [b"\0" * 4000]},
    ]
    groups = [actions for cases in (SWAPS, LIQUIDITY) for actions, _ in cases.values()]

    def mangled(node):
        if rng.random() < 0.12:
            return rng.choice(odd)
        if node.vec:
            return [mangled(item) for item in node.vec.sc_vec]
        return {entry.key: mangled(entry.val) for entry in node.map.sc_map} if node.map else node

    for actions in groups * 6:
        bodies = [action.body.v0 for action in actions if isinstance(action, xdr.ContractEvent)]
        chain.close(
            transaction(*(event(POOL, list(map(mangled, body.topics)), mangled(body.data)) for body in bodies), PAIR)
        )
    assert not site.load(write_lake(chain, site.folder / "lake"), 2, chain.latest, partition_ledgers=1000).problems
    assert site.rows("swaps")


def test_the_real_ledgers(site, real_data):
    sample = recorded_sample(real_data)
    site.load(write_lake(sample, site.folder / "lake"), FIRST, LAST)
    swaps = site.rows("swaps")
    assert Counter(row["protocol"] for row in swaps) == {"aquarius": 13, "soroswap": 2, "phoenix": 1}
    found = {
        (r["ledger"], r["contract_id"][:8], r["sell_amount"], r["sell_token"], r["buy_amount"], r["buy_token"])
        for r in swaps
    }
    assert found >= {
        (63092982, "CA6PUJLB", 36621093750, XLM, 8491331502, USDC),
        (63092990, "CAM7DY53", 1873180072, XLM, 434109811, USDC),
        (63092992, "CBHCRSVX", 11817679939, XLM, 2740905734, USDC),
    }
    paid = {(row["tx_hash"], row["contract_id"], row["from_addr"], row["amount"]) for row in site.rows("transfers")}
    assert all((row["tx_hash"], row["buy_token"], row["contract_id"], row["buy_amount"]) in paid for row in swaps)
    assert not site.rows("liquidity_events") + site.rows("nft_events")
    assert site.value("select count(asset) from tokens") == 338
    known = json.loads((real_data / "specs/by-ledger.json").read_text())
    seen = {
        (c, int(n), at["wasm_hash"])
        for c in known
        for n, at in known[c].items()
        if at["evidence"] == "instance" and FIRST <= int(n) <= LAST
    }
    written = {(row["contract_id"], row["ledger"], row["wasm_hash"]) for row in site.rows("contract_state")}
    assert seen & written
    assert not {place[:2] for place in seen - written} & {place[:2] for place in written}
    earliest = Recorded(MAINNET, 51000294, [unzipped(real_data / "ledgers/pubnet/51000294.xdr.zst")[12:]])
    assert rows_of("swaps", earliest) == []  # Its pool emitted nothing, and the router's event is not a row.


def test_every_recorded_event(real_data):
    chain, expected = Chain(), []
    for path in sorted(real_data.glob("events/*/*.json")):
        recorded = json.loads(path.read_text())
        parts = [
            (list(map(xdr.SCVal.from_xdr, one["topics"])), xdr.SCVal.from_xdr(one["value"]))
            for one in recorded.get("events", [recorded])
        ]
        chain.close(transaction(*(event(recorded["contract_id"], *part) for part in parts)))
        topics, data = [sdk.to_native(topic) for topic in parts[0][0]], sdk.to_native(parts[0][1])
        if path.parent.name == "aquarius":
            expected.append(("aquarius", topics[3].address, topics[1].address, topics[2].address, *data[:2]))
        elif path.parent.name == "phoenix":
            fields = {sdk.to_native(topics[1]): sdk.to_native(item) for topics, item in parts}
            parties = [fields[name].address for name in ("sender", "sell_token", "buy_token")]
            expected.append(("phoenix", *parties, fields["offer_amount"], fields["return_amount"]))
        elif path.name.startswith("swap"):
            moved = (data[f"amount_0_{way}"] + data[f"amount_1_{way}"] for way in ("in", "out"))
            expected.append(("soroswap", data["to"].address, None, None, *moved))
    assert len(expected) == 14
    assert picked(rows_of("swaps", chain), SWAP_COLUMNS) == expected
    assert rows_of("liquidity_events", chain) == rows_of("transfers", chain) == []
