"""Learning each contract's code, and enriching events with the code of their time."""

import itertools
import json
import threading

import msgspec
import pytest
from stellar_sdk import Address, xdr
from stellar_sdk import scval as sdk
from stellar_sdk.sep.contract_spec import ContractSpec

from lumen_etl.chain.networks import Network
from lumen_etl.contracts.wasm import read_code
from lumen_etl.store.interfaces import specs
from lumen_etl.store.postgres.database import connect
from lumen_etl.store.retention import pruning
from lumen_etl.testing import (
    Chain,
    DevRpc,
    Transaction,
    account,
    contract,
    event,
    instance,
    transaction,
    transfer,
    upgrade,
    upload,
    wasm,
    wasm_hash,
    write,
    write_lake,
)
from lumen_etl.testing.economy import USDC, USDC_ASSET
from tests.real_data.test_real_data import Recorded, core_stream
from tests.support import oracle
from tests.support.harness import failure, wait_until, walk

SHOP, A = contract("shop"), account("a")
CODE = {
    name: wasm(f"{name}(who: Address @topic, n: i128 @data) [single] topics (tick)", *functions)
    for name, functions in {"First": ["a()"], "Second": ["a()", "b()"], "Third": ["b()"]}.items()
}
HASH = {name: wasm_hash(module) for name, module in CODE.items()}


def tick(emitter=SHOP):
    return event(emitter, ["tick", A], 1)


def upgraded(old, new):
    return upgrade(SHOP, HASH[old], HASH[new]), instance(SHOP, HASH[new])


def enriched(api, emitter=SHOP):
    ticks = walk(api, f"/contracts/{emitter}/events", event_name="tick", limit=100)[::-1]
    return [(row["ledger"], row["enriched"] and row["enriched"]["event"]) for row in ticks]


def history(api, emitter=SHOP):
    return walk(api, f"/contracts/{emitter}/interface/history", "versions", limit=2)


@pytest.fixture(scope="module")
def upgrades(tmp_path_factory):
    """Four partitions, 5-24. The third has events and no sign of the code."""
    chain, truth, code = Chain(5), [], "First"
    chain.close(transaction(*map(upload, CODE.values())), transaction(instance(SHOP, HASH[code], created=True), tick()))
    for ledger in range(6, 25):
        new = {12: "Second", 22: "Third"}.get(ledger)
        # The call that upgrades goes on with the old code.
        chain.close(tick(), *([transaction(*upgraded(code, new), tick()), tick()] if new else []))
        truth += [(ledger, code), *([(ledger, code), (ledger, new)] if new else [])]
        code = new or code
    return chain, write_lake(chain, tmp_path_factory.mktemp("upgrades")), [(5, "First"), *truth]


def test_every_partition_order_gives_the_same_enrichment_and_history(site, upgrades):
    _, lake, truth = upgrades
    site.install()
    site.options["partition_ledgers"] = 5
    site.load(lake, 5, 5)
    with site.api() as api, site.pipeline(lake_url=str(lake)) as pipeline:
        for order in itertools.permutations([5, 10, 15, 20]):
            pruning.erase(pipeline.prepare_database())
            site.query("truncate lumen.specs")
            for first in order:
                site.run(pipeline, first, first + 4)
                found = enriched(api)
                assert all(row in truth or row[1] is None for row in found), order
                assert order[0] != 15 or first != 15 or {name for _, name in found} == {None}
                stored = site.query("select version from lumen.versions order by seen")
                assert [row["version"] for row in stored] == list(range(1, len(stored) + 1)), order
            assert found == truth, order
            versions = [(v["wasm_hash"], v["previous_wasm_hash"], v["ledger"], v["breaking"]) for v in history(api)]
            first, second, third = (code.hex() for code in HASH.values())
            assert versions == [(third, second, 22, True), (second, first, 12, True), (first, None, 5, False)], order


def test_the_routes_go_by_ledger_when_older_code_is_found_later(site, upgrades):
    chain, _, truth = upgrades
    site.install()
    base = f"/contracts/{SHOP}/interface"
    with DevRpc(chain) as rpc, site.api(rpc_url=rpc.url, network=chain.network.passphrase) as api:
        site.load(None, 23, 24, rpc_url=rpc.url, contracts=[SHOP])
        assert enriched(api) == [(23, None), (24, None)]
        assert site.learn(rpc)
        assert enriched(api) == truth[-2:]
        assert failure(api.get(f"{base}/diff")) == (400, "bad_request")

        site.load(None, 5, 22, rpc_url=rpc.url, contracts=[SHOP])  # By getEvents, so from upgrade events alone.
        assert site.learn(rpc)
        assert enriched(api) == truth
        assert [version["version"] for version in history(api)] == [3, 2, 1]
        now = api.get(base)
        assert (now.json()["has_events"], [f["name"] for f in now.json()["interface"]["functions"]]) == (True, ["b"])
        assert api.get(base, headers={"if-none-match": now.headers["etag"]}).status_code == 304
        assert api.get(base, params={"version": 1}).json()["wasm_hash"] == HASH["First"].hex()
        newest = api.get(f"{base}/diff").json()
        assert (newest["from"], newest["to"], newest["diff"]["functions"]["removed"]) == (2, 3, ["a() -> void"])
        assert api.get(f"{base}/diff?from=1&to=2").json()["diff"]["functions"]["added"] == ["b() -> void"]
        for query, status in {
            "?version=4": 404,
            "/diff?from=1&to=1": 400,
            "/diff?to=9": 404,
            "/history?after=2": 400,
        }.items():
            assert api.get(base + query).status_code == status
        owned = walk(api, f"/contracts/{SHOP}/events", param=json.dumps({"who": A, "n": "1"}))
        assert len(owned) == len(truth)
        assert len(walk(api, f"/contracts/{SHOP}/events", param='{"event": "Third"}')) == 3
        assert not walk(api, f"/contracts/{SHOP}/events", param='{"n": 1}')
        assert rpc.calls["getLedgerEntries"] <= 4


def test_going_back_to_old_code_is_a_new_version_and_refresh_finds_it(site):
    chain = Chain()
    chain.close(transaction(*map(upload, CODE.values()), instance(SHOP, HASH["First"], created=True)))
    chain.close(transaction(*upgraded("First", "Second")), transaction(*upgraded("Second", "Second")))
    site.install()
    site.load(write_lake(chain, site.folder / "lake"), 2, 3)
    chain.close_empty(3)
    chain.close(transaction(*upgraded("Second", "First")))
    with DevRpc(chain) as rpc, site.api(rpc_url=rpc.url) as api:
        assert len(history(api)) == 2
        assert api.post(f"/contracts/{SHOP}/refresh").json() == api.get(f"/contracts/{SHOP}/interface").json()
        assert [(version["version"], version["ledger"]) for version in history(api)] == [(3, 7), (2, 3), (1, 2)]
        assert failure(api.post(f"/contracts/{contract('absent')}/refresh")) == (404, "not_found")


def test_code_that_another_contract_chooses(site):
    owner, tag, chain = contract("owner"), sdk.to_executable_tag("stable"), Chain()
    target = xdr.ContractExecutableExternalRef(Address(owner).to_xdr_sc_address(), tag.executable_tag)
    reference = xdr.ContractExecutable(xdr.ContractExecutableType(2), external_ref=target)
    chain.close(
        transaction(*map(upload, CODE.values()), write(owner, tag, HASH["First"])),
        instance(SHOP, reference, created=True),
    )
    for ledger in range(3, 8):
        chain.close(*[write(owner, tag, HASH["Second"])] * (ledger == 5), tick())
    lake = write_lake(chain, site.folder / "lake")
    site.install()
    site.load(lake, 2, 7, contracts=[SHOP])
    with site.api() as api, DevRpc(chain) as rpc:
        assert {name for _, name in enriched(api)} == {None}
        assert site.learn(rpc)
        assert [name for _, name in enriched(api)] == [None, None, None, "Second", "Second"]
        site.load(lake, 2, 7, contracts=[owner])
        assert [name for _, name in enriched(api)] == ["First", "First", "Second", "Second", "Second"]
        assert [version["ledger"] for version in history(api)] == [5, 2]


def test_enrichment_and_history_outlast_retention(site, upgrades):
    _, lake, truth = upgrades
    site.options["partition_ledgers"] = 5
    site.load(lake, 5, 19)
    with connect(site.url) as connection, site.api() as api:
        pruning.prune(connection, 15, 5)
        assert enriched(api) == [row for row in truth if 15 <= row[0] <= 19]
        assert len(history(api)) == 2
        assert api.get(f"/contracts/{SHOP}/state").json()["as_of_ledger"] == 19
        assert failure(api.get(f"/contracts/{SHOP}/state?ledger=8")) == (409, "not_indexed")


def test_the_real_upgrade_and_reflectors_real_events(site, real_data):
    recorded = json.loads((real_data / "transactions/effects/contract-code-updated.json").read_text())
    (expected,) = (effect for effect in recorded["expected"][0] if effect["type"] == "contractUpdated")
    prices = [json.loads(path.read_text()) for path in sorted(real_data.glob("events/reflector/*.json"))]
    modules = {
        path.name.removesuffix(".spec.xdr"): wasm(path.read_bytes())
        for path in real_data.glob("specs/[dr]*.v?.spec.xdr")
    }
    oracle_code, chain = modules["reflector-oracle.v2"], Chain()
    chain.close(Transaction(xdr.TransactionMeta.from_xdr(recorded["meta"])), upload(oracle_code))
    chain.close(*(instance(feed, wasm_hash(oracle_code)) for feed in {price["contract_id"] for price in prices}))
    for price in prices:
        chain.close(
            event(
                price["contract_id"], list(map(xdr.SCVal.from_xdr, price["topics"])), xdr.SCVal.from_xdr(price["value"])
            )
        )
    site.load(write_lake(chain, site.folder / "lake"), 2, chain.latest)
    hashes = {"v1": expected["prevWasmHash"], "v2": expected["wasmHash"]}
    with connect(site.url) as connection, site.api() as api:
        assert [(v["wasm_hash"], v["breaking"]) for v in history(api, expected["contract"])] == [
            (hashes["v2"], None),
            (hashes["v1"], False),
        ]
        # Only the specs of these two modules were recorded, so they go in under the real hashes.
        codes = [
            msgspec.structs.replace(read_code(modules[f"domains-registry.{v}"]), wasm_hash=hashes[v]) for v in hashes
        ]
        specs.record_specs(connection, codes)
        connection.execute("update lumen.progress set revision = revision + 1")
        assert history(api, expected["contract"])[0]["diff"]["functions"]["removed"]
        for ledger, price in enumerate(prices, 4):
            (row,) = walk(api, f"/contracts/{price['contract_id']}/events", from_ledger=ledger, to_ledger=ledger)
            updates = sdk.to_native(xdr.SCVal.from_xdr(price["value"]))["update_data"]
            assert row["enriched"] == {
                "event": "UpdateEvent",
                "params": {
                    "timestamp": {"type": "u64", "value": str(sdk.from_uint64(price["topics"][2]))},
                    "update_data": {
                        "type": "Vec<(Val, i128)>",
                        "value": [[getattr(asset, "address", asset), str(amount)] for asset, amount in updates],
                    },
                },
            }


def test_real_uploads_give_their_specs(site, real_data):
    ledgers = Recorded(Network("(V) (;,,;) (V)"), 2, core_stream(real_data / "core-streams/complex-contract.xdr.zst"))
    site.load(write_lake(ledgers, site.folder / "lake"), 2, ledgers.latest, contracts=[SHOP])
    uploaded = {
        code.hash.hash.hex(): [f.name.sc_symbol.decode() for f in ContractSpec.from_wasm(code.code).functions]
        for meta in ledgers.metas
        for applied in oracle.body(meta).tx_processing
        for operation in applied.tx_apply_processing.v4.operations
        for change in operation.changes.ledger_entry_changes
        if change.created and (code := change.created.data.contract_code)
    }
    stored = site.query("select wasm_hash, interface::json -> 'functions' as functions from lumen.specs")
    assert any(uploaded.values())
    assert {row["wasm_hash"]: [f["name"] for f in row["functions"] or ()] for row in stored} == uploaded


WITHOUT_INTERFACE = {
    "its spec is damaged": wasm(b"\0\0\0\0\xff"),
    "more than 32 levels deep": wasm(f"f(x: {'Vec<' * 100}u32{'>' * 100})"),
    "its WASM has no spec": b"\0asm\1\0\0\0",
}


def test_contracts_without_an_interface(site):
    chain = Chain()
    for problem, module in WITHOUT_INTERFACE.items():
        chain.close(upload(module), instance(contract(problem), wasm_hash(module)), tick(contract(problem)))
    chain.close(instance(SHOP, None), transfer(USDC, A, A, 1, asset=USDC_ASSET))
    site.load(write_lake(chain, site.folder / "lake"), 2, chain.latest)
    with DevRpc(chain) as rpc, site.api(rpc_url=rpc.url) as api:

        def answers(address):
            gets = [api.get(f"/contracts/{address}/{path}") for path in ("interface", "sdk", "functions")]
            posts = [
                api.post(f"/contracts/{address}/{path}", json={"function": "f"})
                for path in ("call", "simulate", "refresh")
            ]
            return gets + posts

        for problem in WITHOUT_INTERFACE:
            assert all(
                failure(a) == (422, "sac_not_supported") and problem in a.text for a in answers(contract(problem))
            )
            assert enriched(api, contract(problem))[0][1] is None
        for asset in (SHOP, USDC):
            assert list(map(failure, answers(asset))) == [(404, "not_found")] * 2 + [(422, "sac_not_supported")] * 4
            assert failure(api.get(f"/contracts/{asset}/interface/history")) == (404, "not_found")
        assert "levels deep" in site.command(
            "inspect", contract("more than 32 levels deep"), "--rpc", rpc.url, status=1
        )


def test_a_failed_fetch_is_tried_again_and_holds_nothing_up(site, upgrades, monkeypatch):
    chain, _, truth = upgrades
    release = threading.Event()
    with DevRpc(chain) as rpc, site.pipeline(rpc_url=rpc.url) as pipeline, site.api(rpc_url=rpc.url) as api:
        site.run(pipeline, 23, 23)
        rpc.fail_next("bad_gateway", times=8, method="getLedgerEntries")
        assert not pipeline.interface_fetcher.catch_up()
        assert failure(api.get(f"/contracts/{SHOP}/interface")) == (404, "spec_unavailable")
        assert failure(api.post(f"/contracts/{SHOP}/call", json={"function": "b"})) == (404, "spec_unavailable")
        assert failure(api.post(f"/contracts/{SHOP}/refresh")) == (502, "bad_gateway")
        assert "lumenqraph_spec_fetch_failures_total 4.0" in api.get("/metrics").text

        answer = rpc.answer
        monkeypatch.setattr(rpc, "answer", lambda m, p: (m != "getLedgerEntries" or release.wait(30)) and answer(m, p))
        with pipeline.fetching_interfaces():
            wait_until(lambda: rpc.calls["getLedgerEntries"] == 9)
            site.run(pipeline, 24, 24)
            assert enriched(api) == [(23, None), (24, None)]
            release.set()
            wait_until(lambda: enriched(api) == truth[-2:])


def test_backfill_and_inspect_read_interfaces_over_rpc(site, upgrades):
    with DevRpc(upgrades[0]) as rpc:
        site.command("backfill", "--rpc", rpc.url, "--contract", SHOP, "--from", 23, "--to", 24)
        shown = site.command("inspect", SHOP.lower(), "--rpc", rpc.url, database_url="postgresql://nowhere.invalid")
    assert f"WASM {HASH['Third'].hex()}" in shown
    assert "  b() -> void\n" in shown
    with site.api() as api:
        assert enriched(api) == upgrades[2][-2:]
        state = api.get(f"/contracts/{SHOP}/state").json()
        assert (state["as_of_ledger"], state["versions"][0]["ledger"], state["versions"][0]["storage"]) == (24, 22, {})
