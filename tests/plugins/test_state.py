"""Storage, balances and tokens."""

import base64
import json

import pytest
from stellar_sdk import scval as sdk
from stellar_sdk import xdr

from lumen_api.queries import history as history_queries
from lumen_etl.chain.networks import Network
from lumen_etl.store.postgres.database import connect
from lumen_etl.store.retention.pruning import prune
from lumen_etl.testing import (
    Chain,
    DevRpc,
    Transaction,
    account,
    contract,
    evict,
    instance,
    remove,
    rows_of,
    transaction,
    transfer,
    write,
    write_lake,
)
from lumen_etl.testing.economy import USDC, USDC_ASSET
from tests.real_data.test_real_data import Recorded, core_stream, json_lines
from tests.support import oracle
from tests.support.harness import failure, walk

COIN, A, B, POOL, CODE = contract("coin"), account("a"), account("b"), contract("pool"), b"\7" * 32
COUNTER = "57b376f2051f36690a4f2f3f0141d179185f9d0dffd4f85f35a837fec106b84b"


def metadata(symbol, decimals=6):
    return {"METADATA": {"decimal": sdk.to_uint32(decimals), "name": "A coin", "symbol": sdk.to_string(symbol)}}


@pytest.fixture(scope="module")
def storage_lake(tmp_path_factory):
    done = {
        20: [instance(COIN, CODE, metadata("OLD"), created=True), write(COIN, ["Balance", A], 1, created=True)],
        25: [write(COIN, ["Counter"], 1), write(COIN, ["Counter"], 2), write(COIN, ["Balance", B], 7)],
        45: [
            instance(COIN, CODE, metadata("NEW")),
            write(COIN, ["Balance", A], 2),
            write(COIN, "Nonce", 1, temporary=True),
        ],
        50: [
            write(USDC, ["Balance", POOL], {"amount": 9, "authorized": True}),
            transfer(USDC, A, POOL, 9, asset=USDC_ASSET),
        ],
        65: [write(COIN, ["Counter"], 3), evict(COIN, ["Balance", B]), evict(COIN, "Nonce", temporary=True)],
        70: [remove(COIN, ["Balance", A]), write(contract("nft"), ["Balance", A], sdk.to_uint32(1))],
    }
    chain = Chain(20)
    for ledger in range(20, 80):
        chain.close(*done.get(ledger, ()))
    return write_lake(chain, tmp_path_factory.mktemp("storage"))


def amounts(api, path, **params):
    return {row["holder"]: (row["amount"], row["as_of_ledger"]) for row in walk(api, path, limit=1, **params)}


def test_values_are_claimed_only_as_far_as_coverage_goes(site, storage_lake):
    base = f"/contracts/{COIN}"
    site.load(storage_lake, 60, 79)
    site.load(storage_lake, 20, 39)
    with site.api() as api:
        state = api.get(f"{base}/state").json()
        assert (state["as_of_ledger"], state["versions"][0]["storage"]["METADATA"]["symbol"]) == (39, "OLD")
        assert api.get(f"{base}/data/{COUNTER}").json()["versions"][0]["value"] == "3"
        assert amounts(api, f"{base}/balances", ledger=30) == {A: ("1", 30), B: ("7", 30)}
        assert amounts(api, f"{base}/balances") == {B: ("7", 39)}
        for path in (
            "state?ledger=40",
            "state?ledger=62",
            f"data/{COUNTER}?ledger=62",
            "data?ledger=50",
            "balances?ledger=62",
        ):
            assert failure(api.get(f"{base}/{path}")) == (409, "not_indexed"), path
        partly = api.get(f"{base}/data?ledger=66")
        assert {key["label"] for key in partly.json()["keys"]} == {"counter", "balance"}
        assert (len(partly.json()["not_indexed"]), partly.headers["x-lumen-complete"]) == (1, "false")

        site.load(storage_lake, 40, 59)
        assert api.get(f"{base}/state?ledger=62").json()["versions"][0]["ledger"] == 45
        assert [v["ledger"] for v in api.get(f"{base}/state?limit=9").json()["versions"]] == [45, 20]
        assert amounts(api, f"{base}/balances", ledger=62) == {A: ("2", 62), B: ("7", 62)}
        assert amounts(api, f"/accounts/{A}/balances", ledger=44) == {A: ("1", 44)}
        assert failure(api.get(f"{base}/state?ledger=80")) == (409, "not_indexed")
        for path in (
            "state?ledger=19",
            f"data/{COUNTER}?ledger=24",
            f"data/{'0' * 64}",
            "data/%00",
            "data?label=absent",
        ):
            assert failure(api.get(f"{base}/{path}")) == (404, "not_found"), path


def test_the_storage_routes(site, storage_lake):
    for first in (60, 40, 20):  # An older range never displaces a newer value.
        site.load(storage_lake, first, first + 19)
    with site.api() as api:
        keys = walk(api, f"/contracts/{COIN}/data", "keys", limit=1)
        assert [(k["key"], k["label"], k["value"], k.get("archived")) for k in keys] == [
            (["Balance", B], "balance", None, True),
            (["Counter"], "counter", "3", None),
        ]
        assert keys[1]["key_hash"] == COUNTER
        for name in (COUNTER.upper(), keys[1]["ledger_key_hash"]):
            entry = api.get(f"/contracts/{COIN}/data/{name}?limit=2").json()
            assert [(v["ledger"], v["value"]) for v in entry["versions"]] == [(65, "3"), (25, "2")]
        gone = {row["label"]: row["key_hash"] for row in site.query("select * from contract_data where ledger = 45")}
        for key_hash in gone.values():
            assert (
                api.get(f"/contracts/{COIN}/data/{key_hash}").json()["versions"][0].items()
                >= {"value": None, "deleted": True}.items()
            )

        (archived,) = walk(api, f"/tokens/{COIN}/balances")
        assert (
            archived.items() >= {"holder": B, "amount": "7", "archived": True, "symbol": "NEW", "decimals": 6}.items()
        )
        own = api.get(f"/accounts/{A}/balances").json()
        assert (own["data"], own["left_out"]) == ([], None)
        held = api.get(f"/accounts/{POOL}/balances").json()
        assert (held["data"][0]["amount"], held["data"][0]["asset"], held["left_out"]) == ("9", USDC_ASSET, None)
        usdc = {"contract_id": USDC, "name": USDC_ASSET, "symbol": "USDC", "decimals": 7, "asset": USDC_ASSET}
        assert api.get(f"/tokens/{USDC}").json().items() >= (usdc | {"verified": True, "ledger": 50}).items()
        assert api.get(f"/tokens/{COIN}").json().items() >= {"symbol": "NEW", "asset": None, "verified": False}.items()
        assert failure(api.get(f"/tokens/{POOL}")) == (404, "not_found")


def test_a_token_is_known_from_rpc_before_its_instance_changes(site):
    chain = Chain()
    chain.close(instance(COIN, CODE, metadata("RPC")))
    chain.close(transfer(COIN, A, B, 1))
    with DevRpc(chain) as rpc:
        site.load(None, 3, 3, rpc_url=rpc.url, contracts=[COIN])
        site.learn(rpc)
    with site.api() as api:
        assert api.get(f"/tokens/{COIN}").json()["symbol"] == "RPC"
        assert api.get(f"/contracts/{COIN}/state?ledger=3").json()["versions"][0]["ledger"] == 2


def test_a_reading_from_rpc_does_not_vouch_for_what_retention_dropped(site, tmp_path):
    chain = Chain()
    chain.close(instance(COIN, CODE, metadata("READ")), transfer(COIN, A, B, 1))
    with DevRpc(chain) as rpc:
        site.load(None, 2, 2, rpc_url=rpc.url)
        site.learn(rpc)
    for ledger in range(3, 40):
        chain.close(*[instance(COIN, CODE, metadata(f"AT {ledger}"))] * (ledger in (10, 35)))
    site.load(write_lake(chain, tmp_path), 3, 39)
    with connect(site.url) as connection:
        prune(connection, 20, 20)
    with site.api() as api:
        assert failure(api.get(f"/contracts/{COIN}/state?ledger=30")) == (409, "not_indexed")
        assert api.get(f"/contracts/{COIN}/state?ledger=36").json()["versions"][0]["ledger"] == 35


def test_a_slow_list_as_of_a_ledger_ends_early_and_loses_nothing(site, storage_lake, monkeypatch):
    site.load(storage_lake, 20, 79)
    monkeypatch.setattr(history_queries, "SCAN_SECS", 0)
    with site.api() as api:
        assert api.get(f"/tokens/{COIN}/balances?ledger=50").json()["has_more"]
        assert {row["holder"]: row["amount"] for row in walk(api, f"/tokens/{COIN}/balances", ledger=50)} == {
            A: "2",
            B: "7",
        }


@pytest.mark.parametrize(
    ("storage", "expected"),
    [
        ({"METADATA": {"decimals": sdk.to_uint32(18), "name": "O Z", "symbol": "O Z"}}, [("O Z", 18, None)]),
        ([(["Meta"], {"decimals": sdk.to_uint32(2), "name": "O Z", "symbol": "O Z"})], [("O Z", 2, None)]),
        ([(["Metadata"], {"base_uri": "a b", "name": "N F T", "symbol": "N F T"})], [("N F T", None, None)]),
        ({"METADATA": {"decimal": sdk.to_uint32(7), "name": USDC_ASSET, "symbol": "U S"}}, [("U S", 7, None)]),
        ({"METADATA": 5}, []),
        (None, []),
    ],
)
def test_metadata_layouts(storage, expected):
    assert [
        (row["symbol"], row["decimals"], row["asset"]) for row in rows_of("tokens", instance(COIN, CODE, storage))
    ] == expected


def decoded(text):
    return oracle.decoded(xdr.SCVal.from_xdr(text))


def test_changes_equal_stellar_experts(real_data):
    compared = 0
    for path in sorted(real_data.glob("transactions/effects/*.json")):
        recorded = json.loads(path.read_text())
        by_operation = [effects for effects in recorded["expected"] if isinstance(effects, list)]
        effects = [e for operation in by_operation for e in operation if e["type"].startswith("contractData")]
        applied = Transaction(xdr.TransactionMeta.from_xdr(recorded["meta"]))
        data = {row["ledger_key_hash"]: row for row in rows_of("contract_data_latest", applied)} if effects else {}
        states = {row["contract_id"]: row for row in rows_of("contract_state", applied)} if effects else {}
        for effect in {(effect["owner"], effect["key"]): effect for effect in effects}.values():
            key = xdr.SCVal.from_xdr(effect["key"])
            if key.type == xdr.SCValType.SCV_LEDGER_KEY_CONTRACT_INSTANCE:
                held = xdr.SCVal.from_xdr(effect["value"]).instance
                assert states[effect["owner"]]["storage"] == oracle.decoded(
                    xdr.SCVal(xdr.SCValType.SCV_MAP, map=held.storage)
                )
                assert states[effect["owner"]]["wasm_hash"] == (
                    held.executable.wasm_hash and held.executable.wasm_hash.hash.hex()
                )
            elif effect["durability"] == "instance":  # Older records have an effect for each key of the instance.
                storage = states[effect["owner"]]["storage"]
                pairs = storage.items() if isinstance(storage, dict) else [(p["key"], p["val"]) for p in storage]
                assert (oracle.decoded(key), decoded(effect["value"])) in list(pairs)
            elif key.type != xdr.SCValType.SCV_LEDGER_KEY_NONCE:
                (row,) = (
                    r for r in data.values() if (r["contract_id"], r["key"]) == (effect["owner"], oracle.decoded(key))
                )
                assert row["ledger_key_hash"] == effect.get("keyHash", row["ledger_key_hash"])
                assert (row["contract_id"], row["key"], row["durability"]) == (
                    effect["owner"],
                    oracle.decoded(key),
                    effect["durability"],
                )
                assert (row["change_type"], row["value"]) == (
                    effect["type"].removeprefix("contractData").lower(),
                    effect.get("value") and decoded(effect["value"]),
                )
            compared += 1
        for effect in (e for operation in by_operation for e in operation if e["type"] == "contractBalanceUpdated"):
            assert (effect["source"], int(effect["balance"])) in [
                (r["holder"], r["amount"]) for r in rows_of("balances", applied)
            ]
    assert compared >= 30


def test_entries_equal_stellar_etls(real_data):
    expected = json_lines((real_data / "expected/stellar-etl/contract_data.jsonl").read_text())
    writes = [
        write(
            row["contract_id"],
            xdr.SCVal.from_xdr(row["key"]),
            xdr.SCVal.from_xdr(row["val"]),
            temporary=row["contract_durability"].endswith("Temporary"),
        )
        for row in expected
    ]
    entries = [row for row in expected if base64.b64decode(row["key"])[3] not in (20, 21)]
    assert [(row["ledger_key_hash"], row["value"]) for row in rows_of("contract_data", *writes)] == [
        (row["ledger_key_hash"], decoded(row["val"])) for row in entries
    ]
    held = [(row["contract_id"], row["balance_holder"], int(row["balance"])) for row in expected if row["balance"]]
    found = [
        (row["contract_id"], row["holder"], row["amount"]) for row in rows_of("balance_changes", transaction(*writes))
    ]
    assert entries
    assert set(held) <= set(found)


@pytest.mark.parametrize(
    ("stream", "ending"),
    [("temp-entry-eviction", "evicted"), ("evict-then-autorestore", "restored"), ("evict-restore-update", "updated")],
)
def test_eviction_and_restoration(site, real_data, stream, ending):
    ledgers = Recorded(Network("(V) (;,,;) (V)"), 2, core_stream(real_data / f"core-streams/{stream}.xdr.zst"))
    lake, changes = write_lake(ledgers, site.folder / "lake"), oracle.of_chain(ledgers, oracle.changes)
    site.load(lake, 20, ledgers.latest)
    site.load(lake, 2, 19)
    (eviction,) = (change for change in changes if change["change_type"] == "evicted")
    own = [c for c in changes if (c["contract_id"], c["key"]) == (eviction["contract_id"], eviction["key"])]
    (row,) = site.query(
        "select * from contract_data_latest where contract_id = %s and key = %s",
        eviction["contract_id"],
        json.dumps(eviction["decoded_key"]),
    )
    assert (row["change_type"], row["value"], row["ledger"]) == (ending, own[-1]["decoded_value"], own[-1]["ledger"])
    with site.api() as api:
        versions = api.get(f"/contracts/{row['contract_id']}/data/{row['key_hash']}?limit=9").json()["versions"]
    assert {v["ledger"]: v["value"] for v in versions} == {c["ledger"]: c["decoded_value"] for c in own}
    assert next(v for v in versions if v["ledger"] == eviction["ledger"])[
        "deleted" if ending == "evicted" else "archived"
    ]


@pytest.mark.parametrize("symbol", ["Balance", "Bal"])
def test_an_eviction_archives_a_balance_and_makes_none_of_an_nfts_count(site, symbol):
    nft, chain = contract("nft"), Chain(19)
    chain.close(write(COIN, [symbol, A], 5), write(COIN, [symbol, POOL], 6), write(nft, [symbol, A], sdk.to_uint32(1)))
    chain.close(evict(COIN, [symbol, A]), evict(COIN, [symbol, POOL]), evict(nft, [symbol, A]))
    chain.close(write(COIN, [symbol, A], 5, restored=True))
    lake = write_lake(chain, site.folder / "lake")
    for first, last in [(20, 21), (19, 19)]:
        site.load(lake, first, last, balance_key_symbol=symbol)
    assert {row["contract_id"] for row in site.rows("balance_changes")} == {COIN}
    assert {row["holder"]: row["amount"] for row in site.rows("balances")} == {A: 5, POOL: 6}
    with site.api() as api:
        for asked, archived in [({"ledger": 19}, set()), ({"ledger": 20}, {A, POOL}), ({}, {POOL})]:
            rows = walk(api, f"/tokens/{COIN}/balances", **asked)
            assert {row["holder"]: row["amount"] for row in rows} == {A: "5", POOL: "6"}
            assert {row["holder"] for row in rows if row["archived"]} == archived


def test_a_tokens_metadata_under_separate_keys():
    storage = [(["Decimals"], sdk.to_uint32(2)), (["Name"], sdk.to_string("Coin")), (["Symbol"], sdk.to_string("C"))]
    assert rows_of("tokens", instance(COIN, b"\1" * 32, storage), instance(POOL, b"\1" * 32, storage[:2])) == [
        {"contract_id": COIN, "name": "Coin", "symbol": "C", "decimals": 2, "asset": None}
    ]
