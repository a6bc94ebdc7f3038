"""Reading a real history archive of testnet, against stellar-sdk's parse and the header's total of lumens."""

import msgspec
import polars as pl
import pytest
from stellar_sdk import scval, xdr

from lumen_etl.chain.networks import Network
from lumen_etl.sources.archive import HistoryArchive, batches, shards
from lumen_etl.sources.archive.checkpoints import StateFile
from lumen_etl.testing.bucket_list import BucketList
from tests.support import archives

TESTNET = Network.named("testnet")
CHECKPOINT = 10047


@pytest.fixture(scope="module")
def folder(real_data):
    return real_data / "archives/testnet"


@pytest.fixture(scope="module")
def live(folder):
    return archives.parsed_entries(folder)[0]


@pytest.fixture(scope="module")
def expected(live):
    return archives.expected_rows(live, {}, TESTNET.passphrase)


@pytest.fixture(scope="module")
def frames(folder):
    return archives.read_frames(folder, network=TESTNET)


def test_every_entry_equals_the_sdks_parse(frames, expected):
    assert archives.as_rows(frames) == expected


def test_entries_that_pass_through_the_temporary_file_do_too(folder, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MAX_BUFFERED_BYTES", 400_000)
    monkeypatch.setattr(batches, "_GROUP_BYTES", 1_000_000)
    assert archives.as_rows(archives.read_frames(folder, cache=tmp_path)) == expected


def test_the_counts_leave_out_only_pool_shares_and_nonces(frames, live):
    entries = [entry.data for entry in live.values()]
    pool_shares = sum(bool(data.trust_line and data.trust_line.asset.liquidity_pool_id) for data in entries)
    nonces = sum(bool(data.contract_data and data.contract_data.key.nonce_key) for data in entries)
    is_account = frames["account_changes"]["asset"] == "native"
    assert is_account.sum() == 12_007
    assert (~is_account).sum() + pool_shares == 9_918
    assert len(frames["changes"]) + nonces == 4_103
    assert len(frames["lifetime_changes"]) + nonces == 4_202
    assert len(frames["wasms"]) == 99


def test_one_contracts_entries_add_up_to_all_lumens(folder, live):
    native = archives.read_frames(folder, [TESTNET.asset_contract("native")])
    in_accounts = native["account_changes"]["amount"].sum()
    values = [xdr.SCVal.from_xdr_bytes(value) for value in native["changes"]["value"]]
    in_contract = sum(scval.to_native(value)["amount"] for value in values if value.map)
    pools = [entry.data.liquidity_pool.body.constant_product for entry in live.values() if entry.data.liquidity_pool]
    in_pools = sum(pool.reserve_a.int64 for pool in pools if pool.params.asset_a.type == 0)
    header = archives.header_of(folder, CHECKPOINT).header
    assert (in_accounts, in_contract) == (999999829012659823, 97110000100)
    assert in_accounts + in_contract + in_pools + header.fee_pool.int64 == header.total_coins.int64
    assert native["lifetime_changes"].filter(pl.col("wasm_hash").is_null()).height == len(values)


def test_the_header_is_the_sdks(folder):
    header, entry = HistoryArchive(str(folder)).checkpoint(CHECKPOINT).header, archives.header_of(folder, CHECKPOINT)
    assert (header.sequence, header.protocol, header.hash) == (CHECKPOINT, 22, entry.hash.hash)
    assert header.close_time == entry.header.scp_value.close_time.time_point.uint64


def test_the_hash_of_a_version_2_state_file(real_data):
    state = msgspec.json.decode((real_data / "archives/has-v2.json").read_bytes(), type=StateFile)
    assert state.bucket_list_hash.hex() == "136fa2ef979150e7d5fdbeeaf36f61c9af6016fe5b0f34ebc842301dfca95ebc"


def test_the_dev_networks_buckets_span_the_same_ledgers_as_real_ones(folder):
    simulated = BucketList(xdr.BucketListType.LIVE)
    for ledger in range(1, CHECKPOINT + 1):
        simulated.add(ledger, 22, {ledger.to_bytes(4): (0, b"")})
    spans = [set(map(int.from_bytes, one.records)) for level in simulated.levels() for one in level if one.records]
    for path, ledgers in zip(archives.bucket_paths(folder), spans, strict=True):
        entries = (xdr.BucketEntry.from_xdr_bytes(record).live_entry for record in archives.records_in(path)[::10])
        assert {entry.last_modified_ledger_seq.uint32 for entry in entries if entry} <= ledgers
