"""`--factory` and `--wasm` on the recorded mainnet ledgers, from a lake, RPC and an extract."""

import json

import pytest
from stellar_sdk import Address, xdr

from lumen_etl.testing import Chain, DevRpc, LakeReplay, Transaction, write_lake
from tests.real_data.test_real_data import FIRST, LAST, recorded_sample
from tests.support import oracle
from tests.support.extracts import extract, stored
from tests.support.selectors import load, members

AQUARIUS = "CBQDHNBFBZYE4MKPWBSJOPIYLW4SFSXAXUTSXJN76GNKYVYPCKWC6QUK"
AQUARIUS_POOL_CODE = "ae0da5a84b15805c5c7931ac567a8d1b34be3f26b483993d9ff80cb2c3de9852"


@pytest.fixture(scope="module")
def sources(real_data, tmp_path_factory):
    """The settings that name each source."""
    lake = write_lake(recorded_sample(real_data), tmp_path_factory.mktemp("lake"))
    folder = extract(lake, tmp_path_factory.mktemp("extract"), FIRST, LAST)
    with DevRpc(LakeReplay(lake, closed=LAST - FIRST + 1)) as rpc:
        yield {"lake_url": str(lake)}, {"rpc_url": rpc.url}, {"extract_url": str(folder)}


@pytest.fixture(scope="module")
def events(real_data):
    return oracle.of_chain(recorded_sample(real_data))


@pytest.fixture(scope="module")
def code_of(real_data):
    """The WASM hash of each WASM contract that has events in the ledgers."""
    by_ledger = json.loads((real_data / "specs/by-ledger.json").read_text())
    return {
        contract: seen["wasm_hash"]
        for contract, ledgers in by_ledger.items()
        for ledger, seen in ledgers.items()
        if FIRST <= int(ledger) <= LAST
    }


@pytest.mark.parametrize(
    "choice", [{"factory_ids": AQUARIUS}, {"wasm_hashes": AQUARIUS_POOL_CODE}, {"wasm_hashes": "any"}], ids=str
)
def test_lake_rpc_and_extract_give_the_same_tables(new_site, sources, events, code_of, choice):
    sites = [new_site() for _ in sources]
    for site, source in zip(sites, sources, strict=True):
        load(site, (FIRST, LAST), **source, **choice)
    assert stored(sites[0]) == stored(sites[1]) == stored(sites[2])
    assert members(sites[0]) == members(sites[1]) == members(sites[2])
    emitters = {one for one, code in code_of.items() if choice.get("wasm_hashes") in ("any", code)} or {AQUARIUS}
    assert sites[0].rows("events") == [row for row in events if row["contract_id"] in emitters]


def test_a_recorded_deployment_by_a_contract(site, real_data, tmp_path):
    """The run of mainnet ledgers has no deployment, so these transactions are replayed in ledgers of their own."""
    chain, names = Chain(), ("contract-deployed-with-constructor", "sac-token-contract-created-from-deployer-contract")
    for name in names:
        recorded = json.loads((real_data / f"transactions/effects/{name}.json").read_text())
        chain.close(Transaction(xdr.TransactionMeta.from_xdr(recorded["meta"])))
    (operation,) = xdr.TransactionEnvelope.from_xdr(recorded["tx"]).v1.tx.operations
    callee = operation.body.invoke_host_function_op.host_function.invoke_contract.contract_address
    factory = Address.from_xdr_sc_address(callee).address
    load(site, (2, 3), lake_url=str(write_lake(chain, tmp_path)), factory_ids=factory)
    created = {effect["contract"] for effect in recorded["expected"][0] if effect.get("kind") == "wasm"}
    assert len(members(site)) == 2  # It also deployed two assets' contracts.
    assert members(site) == {factory, *created}
