"""The dev network's history archives, as stellar-sdk reads them."""

import gzip
import json
from hashlib import sha256

import pytest
from stellar_sdk import xdr

from lumen_etl.cli.ports import unused_address
from lumen_etl.sources.archive import HistoryArchive
from lumen_etl.sources.lake import Lake
from lumen_etl.testing import Chain, write_archive
from tests.support import oracle
from tests.support.archives import bucket_paths, churning_chain, header_of, list_hash, records_in, state_path
from tests.support.harness import wait_until


@pytest.mark.parametrize(("protocol", "version"), [(22, 1), (30, 2)])
def test_every_hash_is_true_and_the_headers_are_the_ledgers_own(tmp_path, protocol, version):
    chain = churning_chain(0, 130, protocol=protocol)
    write_archive(chain, tmp_path)
    for ledger in (63, 127):
        state, entry = json.loads(state_path(tmp_path, ledger).read_text()), header_of(tmp_path, ledger)
        assert state["version"] == version
        assert entry == oracle.body(chain.meta(ledger)).ledger_header
        assert entry.header.bucket_list_hash.hash == list_hash(state)
        for path in bucket_paths(tmp_path, ledger):
            assert sha256(gzip.decompress(path.read_bytes())).hexdigest() in path.name


def test_it_has_every_type_of_record(tmp_path):
    write_archive(churning_chain(0, 127), tmp_path)
    for name, record, types in (
        ("currentBuckets", xdr.BucketEntry, xdr.BucketEntryType),
        ("hotArchiveBuckets", xdr.HotArchiveBucketEntry, xdr.HotArchiveBucketEntryType),
    ):
        paths = bucket_paths(tmp_path, None, [name])
        assert {record.from_xdr_bytes(one).type for path in paths for one in records_in(path)} == set(types)


def test_writing_again_adds_the_later_checkpoints(tmp_path):
    chain = churning_chain(0, 70)
    first = state_path(write_archive(chain, tmp_path)).read_text()
    chain.close_empty(60)
    write_archive(chain, tmp_path)
    assert state_path(tmp_path, 63).read_text() == first
    assert json.loads(state_path(tmp_path).read_text())["currentLedger"] == 127


def test_a_chain_without_state_or_a_checkpoint_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"Chain\(archive=True\)"):
        write_archive(Chain(), tmp_path)
    with pytest.raises(ValueError, match="ends at ledger 62, before its first checkpoint"):
        write_archive(churning_chain(0, 62), tmp_path)


def test_the_devnet_command_writes_an_archive_of_its_lakes_chain(site, tmp_path):
    lake, folder = tmp_path / "lake", tmp_path / "archive"
    options = "--history", 64, "--write-lake", lake, "--write-archive", folder
    with site.background("devnet", "--bind", unused_address(), *options):
        wait_until(state_path(folder).exists)
    archive = HistoryArchive(str(folder))
    checkpoint = archive.checkpoint(63)
    assert checkpoint.header == Lake(str(lake)).header(63)
    (batch,) = archive.entries(checkpoint)
    assert len(batch.changes)
    assert len(batch.account_changes)
