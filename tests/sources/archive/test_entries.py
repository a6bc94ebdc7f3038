"""The entries that are read from the dev network's archives, against stellar-sdk and against the whole history."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from stellar_sdk import xdr

from lumen_etl.chain.positions import INDEX_BITS
from lumen_etl.pipeline.batch import Batch
from lumen_etl.sources.archive import HistoryArchive, batches, shards, unpacking
from lumen_etl.testing import Chain, account, contract, evict, lifetime, transaction, write, write_archive
from lumen_etl.xdr.details.frames import detail_frames
from lumen_etl.xdr.scan import Scanner
from tests.support.archives import (
    ASSETS,
    COLUMNS,
    CONTRACTS,
    as_rows,
    churning_chain,
    expected_rows,
    parsed_entries,
    read_frames,
)

KEYS = {
    "changes": ["contract_id", "durability", "key"],
    "account_changes": ["contract_id", "holder"],
    "lifetime_changes": ["ledger_key_hash"],
}


def history_frames(chain, last):
    ledgers = [Scanner((), chain.network).scan_one(chain.meta(sequence)) for sequence in range(chain.first, last + 1)]
    details = detail_frames([one.header for one in ledgers], [one.details for one in ledgers])
    return details | {"changes": Batch.of(ledgers).changes}


def final_state(frame, name):
    """Returns each key's last row, without the keys that are gone and without what a bucket cannot tell."""
    rows = frame.unique(KEYS[name], keep="last").select(COLUMNS[name])
    if name == "account_changes":
        return rows.filter(pl.col("amount").is_not_null())
    is_evicted = pl.col("change_type") == "evicted"
    is_gone = (pl.col("change_type") == "removed") | (is_evicted & (pl.col("durability") == "temporary"))
    return rows.filter(~is_gone).with_columns(change_type=is_evicted, ledger=pl.when(~is_evicted).then("ledger"))


@pytest.mark.parametrize("ledger", [63, 127, 191])
def test_entries_equal_the_sdks_parse(archived_chain, archive, ledger):
    live, archived = parsed_entries(archive, ledger)
    assert archived
    assert as_rows(read_frames(archive, ledger=ledger)) == expected_rows(
        live, archived, archived_chain.network.passphrase
    )


@pytest.mark.parametrize(("seed", "protocol"), [(1, 30), (2, 23), (3, 22)])
def test_a_checkpoint_holds_what_the_whole_history_leaves(tmp_path, seed, protocol):
    chain = churning_chain(seed, 127, protocol=protocol)
    frames, history = read_frames(write_archive(chain, tmp_path)), history_frames(chain, 127)
    for name in COLUMNS:
        assert frames[name].schema == history[name].schema
        assert frames[name].select(KEYS[name]).is_unique().all()
        assert_frame_equal(final_state(frames[name], name), final_state(history[name], name), check_row_order=False)
    assert (frames["lifetime_changes"]["live_until_ledger"] < 127).any(), "some entry has expired and is not evicted"


def test_positions_are_unique_and_sort_before_real_changes(archive):
    frames = read_frames(archive)
    for name in COLUMNS:
        assert frames[name]["position"].is_unique().all()
        assert frames[name]["position"].max() < 1 << INDEX_BITS
        assert frames[name]["tx_hash"].is_null().all()


@pytest.mark.parametrize(("stored", "assets"), [(CONTRACTS[:1], []), (CONTRACTS[1:], ASSETS[:1]), ([], ASSETS[1:])])
def test_a_filter_keeps_the_same_rows_of_its_contracts_and_all_wasm(archived_chain, archive, stored, assets):
    wanted = [*stored, *map(archived_chain.network.asset_contract, assets)]
    everything, filtered = read_frames(archive), read_frames(archive, wanted)
    for name in [*COLUMNS, "archived"]:
        assert_frame_equal(filtered[name], everything[name].filter(pl.col("contract_id").is_in([*wanted, ""])))
    assert set(filtered["account_changes"]["asset"]) == set(assets)
    assert set(filtered["changes"]["contract_id"]) == set(stored)
    assert filtered["wasms"] == everything["wasms"]


@pytest.mark.parametrize("contracts", [(), CONTRACTS[:1]])
def test_small_limits_of_memory_change_no_row(archive, tmp_path, monkeypatch, contracts):
    whole = read_frames(archive, contracts)
    monkeypatch.setattr(unpacking, "_PIECE_BYTES", 1001)
    monkeypatch.setattr(shards, "MAX_BUFFERED_BYTES", 500)
    monkeypatch.setattr(batches, "_GROUP_BYTES", 3000)
    monkeypatch.setattr(batches, "MAX_BATCH_ROWS", 3)
    reader = HistoryArchive(str(archive), cache=tmp_path / "cache")
    found = list(reader.entries(reader.checkpoint(), contracts))
    for name in COLUMNS:
        assert max(len(getattr(batch, name)) for batch in found) <= 3
        assert_frame_equal(pl.concat(getattr(batch, name) for batch in found), whole[name], check_row_order=False)
    fractions = [batch.fraction_done for batch in found]
    assert fractions == sorted(set(fractions))
    assert list((tmp_path / "cache").iterdir()) == []


def test_evicted_restored_and_evicted_again(tmp_path):
    token, chain = contract("token"), Chain(archive=True)
    keys = ["restored", "archived", "twice"]
    chain.close(*(transaction(write(token, key, 1), lifetime(token, key, 10)) for key in keys))
    chain.close_empty(10)
    chain.close(*(evict(token, key) for key in keys))
    chain.close_empty(35)
    restored_at = chain.close(write(token, "restored", 2, restored=True), write(token, "twice", 3, restored=True))
    chain.close_empty(10)
    chain.close(evict(token, "twice"))
    chain.close_empty(5)
    frames = read_frames(write_archive(chain, tmp_path))

    def values(frame):
        rows = frame.select("key", "value", "change_type", "ledger").rows()
        return {xdr.SCVal.from_xdr_bytes(key).sym.sc_symbol: (value and value[-1], *rest) for key, value, *rest in rows}

    assert values(frames["changes"]) == {
        b"restored": (2, "updated", restored_at),
        b"archived": (None, "evicted", 2),
        b"twice": (None, "evicted", restored_at),
    }
    assert values(frames["archived"]) == {b"archived": (1, "updated", 2), b"twice": (3, "updated", restored_at)}


def test_a_state_of_only_nonces_or_of_nothing_gives_no_batch(tmp_path):
    chain, signer = Chain(archive=True), contract("wallet")
    nonce = xdr.SCVal(xdr.SCValType.SCV_LEDGER_KEY_NONCE, nonce_key=xdr.SCNonceKey(xdr.Int64(7)))
    chain.close_empty(62)
    for owner in (signer, account("alice")):
        chain.close(write(owner, nonce, None, temporary=True), lifetime(owner, nonce, 500, temporary=True))
    chain.close_empty(62)
    reader = HistoryArchive(str(write_archive(chain, tmp_path)))
    assert not reader.checkpoint(63).live_buckets
    assert [list(reader.entries(reader.checkpoint(ledger))) for ledger in (63, 127)] == [[], []]
