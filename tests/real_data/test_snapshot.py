"""A snapshot of a real history archive of testnet, against stellar-sdk's parse of its buckets."""

import hashlib

from stellar_sdk import Address, Asset, xdr

from lumen_etl.chain.networks import Network
from tests.support import archives
from tests.support.snapshots import take_snapshot

TESTNET = Network.named("testnet")


def test_the_tables_have_every_entry_and_interface(site, real_data):
    folder = real_data / "archives/testnet"
    take_snapshot(site, folder, network="testnet")
    live, _ = archives.parsed_entries(folder)
    expected = archives.expected_rows(live, {}, TESTNET.passphrase)
    columns = archives.COLUMNS

    def parsed(name, *wanted):
        return {tuple(row[columns[name].index(column)] for column in wanted) for row in expected[name]}

    def stored(query, *parameters):
        return {tuple(row.values()) for row in site.query(query, *parameters)}

    accounts = parsed("account_changes", "contract_id", "holder", "amount", "ledger")
    balances = stored("select contract_id, holder, amount, ledger from balances")
    assert accounts <= balances
    xlm = Asset.native().contract_id(TESTNET.passphrase)
    totals = "select left(holder, 1), sum(amount) from balances where contract_id = %s group by 1"
    assert stored(totals, xlm) == {("G", 999999829012659823), ("C", 97110000100)}
    lifetimes = stored("select ledger_key_hash, live_until_ledger from lifetimes")
    assert lifetimes == parsed("lifetime_changes", "ledger_key_hash", "live_until_ledger")

    data = {key: entry for key, entry in live.items() if entry.data.contract_data}
    instances = {
        Address.from_xdr_sc_address(entry.contract).address: entry.val.instance.executable.wasm_hash
        for entry in (entry.data.contract_data for entry in data.values())
        if entry.val.instance
    }
    code_of = {(contract, code and code.hash.hex()) for contract, code in instances.items()}
    assert stored("select contract_id, wasm_hash from contract_state_latest") == code_of
    assert stored("select contract_id, wasm_hash from lumen.versions") == {pair for pair in code_of if pair[1]}
    not_data = xdr.SCValType.SCV_LEDGER_KEY_CONTRACT_INSTANCE, xdr.SCValType.SCV_LEDGER_KEY_NONCE
    assert stored("select ledger_key_hash, ledger from contract_data_latest") == {
        (hashlib.sha256(key).hexdigest(), entry.last_modified_ledger_seq.uint32)
        for key, entry in data.items()
        if entry.data.contract_data.key.type not in not_data
    }

    hashes = {(hashlib.sha256(module).hexdigest(),) for module in expected["wasms"]}
    assert len(hashes) == 99
    assert stored("select wasm_hash from lumen.specs where interface is not null") == hashes
    with site.api() as api:
        contract = min(contract for contract, code in code_of if code)
        assert api.get(f"/contracts/{contract}/interface").status_code == 200
        assert api.get(f"/tokens/{xlm}/balances").headers["X-Lumen-Complete"] == "true"
