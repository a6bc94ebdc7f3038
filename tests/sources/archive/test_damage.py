"""A missing, cut or wrong file is an error that names it, before any batch is given."""

import gzip
import json
import random
import re

import pytest
from stellar_sdk import xdr

from lumen_etl.chain.networks import Network
from lumen_etl.errors import ChainError, ConfigError, MissingLedgerError, SourceError
from lumen_etl.sources.archive import PUBLIC_ARCHIVES, HistoryArchive
from lumen_etl.testing.bucket_list import framed
from tests.support.archives import bucket_paths, header_of, path_of, records_in, replace_bucket, state_path


def first_batch(folder, network=None):
    reader = HistoryArchive(str(folder), network)
    return next(reader.entries(reader.checkpoint()), None)


def flipped(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


def repacked(change):
    return lambda packed: gzip.compress(change(gzip.decompress(packed)))


def edit_state(folder, **fields):
    state = json.loads(state_path(folder).read_text()) | fields
    state_path(folder).write_text(json.dumps({name: value for name, value in state.items() if value is not None}))


@pytest.mark.parametrize("which", [0, -1], ids=["newest live", "oldest hot"])
@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda packed: packed[: len(packed) // 2], "cut short"),
        (lambda packed: packed[:-3], "cut short"),
        (lambda packed: b"", "hash"),
        (lambda packed: b"<html>Sign in</html>", "not valid gzip"),
        (lambda packed: flipped(packed, len(packed) - 6), "not valid gzip"),
        (lambda packed: packed[:10] + b"\xff" * 50, "not valid gzip"),
        (repacked(lambda content: flipped(content, len(content) - 9)), "hash"),
        (repacked(lambda content: flipped(content, 0)), "hash"),
        (repacked(lambda content: content[:20]), "hash"),
        (repacked(lambda content: content * 2), "hash"),
    ],
)
def test_a_damaged_bucket_is_named(copy, which, damage, reason):
    path = bucket_paths(copy)[which]
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SourceError, match=f"{path.name}.*{reason}"):
        first_batch(copy)
    assert path.exists()


@pytest.mark.parametrize("find", [state_path, lambda f: path_of(f, "ledger", 191), lambda f: bucket_paths(f)[-1]])
def test_a_missing_file_is_named(copy, find):
    (path := find(copy)).unlink()
    with pytest.raises(SourceError, match=f"has no {path.relative_to(copy)}"):
        first_batch(copy)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda packed: packed[:-20], "cut short"),
        (repacked(lambda content: content[:-4]), "cut short"),
        (repacked(lambda content: flipped(content, len(content) - 20)), "ledger 191 does not match its hash"),
        (repacked(lambda content: content[: len(content) // 2]), "no header of ledger 191"),
        (lambda packed: b"", "no header of ledger 191"),
    ],
)
def test_damaged_headers_are_named(copy, damage, reason):
    path = path_of(copy, "ledger", 191)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SourceError, match=f"{path.name}.*{reason}"):
        first_batch(copy)


@pytest.mark.parametrize("name", ["currentBuckets", "hotArchiveBuckets"])
def test_a_list_must_have_the_headers_hash(copy, name):
    edit_state(copy, **{name: json.loads(state_path(copy, 127).read_text())[name]})
    with pytest.raises(SourceError, match=r"stellar-history.json.*header of ledger 191"):
        first_batch(copy)


@pytest.mark.parametrize(
    "fields",
    [
        {"version": 1},
        {"version": 3},
        {"hotArchiveBuckets": None},
        {"currentLedger": -1},
        {"currentBuckets": []},
        {"currentBuckets": [{"curr": "../" * 21 + "a", "snap": "0" * 64}] * 11},
    ],
)
def test_a_wrong_state_file_is_named(copy, fields):
    edit_state(copy, **fields)
    with pytest.raises(SourceError, match=r"cannot use .well-known/stellar-history.json"):
        first_batch(copy)


@pytest.mark.parametrize("text", [b"", b"<html>", b'{"version": 2', b'{"networkPassphrase": "\xff"}', b"[" * 9999])
def test_a_state_file_that_is_not_json_is_named(copy, text):
    state_path(copy).write_bytes(text)
    with pytest.raises(SourceError, match=r"cannot use .well-known/stellar-history.json"):
        first_batch(copy)


def test_the_network_is_checked_or_must_be_given(archived_chain, copy):
    with pytest.raises(ChainError, match=f"{re.escape(str(copy))} is of the simulated network, not mainnet"):
        first_batch(copy, Network.named("mainnet"))
    edit_state(copy, networkPassphrase=None)
    with pytest.raises(ConfigError, match="names no network"):
        first_batch(copy)
    assert len(first_batch(copy, archived_chain.network).changes)


def test_choosing_a_checkpoint(copy):
    reader = HistoryArchive(str(copy))
    assert reader.checkpoint().ledger == 191
    assert reader.checkpoint(127).header.hash == header_of(copy, 127).hash.hash
    for ledger, nearest in ((100, "63 and 127"), (0, "63"), (-1, "63")):
        with pytest.raises(ConfigError, match=f"not a checkpoint; the nearest: {nearest}$"):
            reader.checkpoint(ledger)
    with pytest.raises(MissingLedgerError, match=r"history-000000ff.json.*newest is 191"):
        reader.checkpoint(255)
    state_path(copy, 63).write_bytes(state_path(copy, 127).read_bytes())
    with pytest.raises(SourceError, match=r"history-0000003f.json.*describes ledger 127"):
        reader.checkpoint(63)


def test_the_default_is_the_networks_public_archive(archived_chain):
    """Only the name is looked at. No request is made."""
    assert str(HistoryArchive(None, Network.named("testnet"))) == PUBLIC_ARCHIVES["testnet"]
    with pytest.raises(ConfigError, match="the simulated network has no public history archive"):
        HistoryArchive(None, archived_chain.network)


def test_a_sound_bucket_of_a_newer_protocol_asks_for_an_upgrade(copy):
    old = bucket_paths(copy)[0]
    path = replace_bucket(copy, old, framed([*records_in(old), bytes(8) + (99).to_bytes(4)]))
    with pytest.raises(SourceError, match=f"{path.name}.*upgrade lumen-etl"):
        first_batch(copy)


def test_mutated_buckets_with_true_hashes_are_read_or_refused(copy):
    """The hashes are made true again, so that each mutation reaches the kernels."""
    rng, outcomes = random.Random(0), set()
    path = max(bucket_paths(copy), key=lambda one: one.stat().st_size)
    original = records_in(path)
    empty = [{"curr": "0" * 64, "snap": "0" * 64}] * 11
    edit_state(copy, currentBuckets=[empty[0] | {"curr": path.name[7:71]}, *empty[1:]], hotArchiveBuckets=empty)
    for _ in range(300):
        records = [bytearray(record) for record in original]
        record = rng.choice(records)
        at = 4 * rng.randrange(len(record) // 4)
        word = rng.choice([*range(10), 21, 2**31, 2**32 - 1, rng.getrandbits(32)]).to_bytes(4)
        record[at : at + rng.choice([4, 4, 4, 0, 8, 999])] = word
        content = framed(map(bytes, records))
        content = flipped(content, rng.randrange(len(content))) if rng.random() < 0.2 else content
        path, refusal = replace_bucket(copy, path, content), ""
        try:
            first_batch(copy)
        except SourceError as error:
            refusal = str(error)
        outcomes.add(bool(refusal))
        if refusal:
            assert path.name in refusal
        else:
            for accepted in records_in(path):
                _assert_has_the_size_of_its_type(accepted)
    assert outcomes == {True, False}


def _assert_has_the_size_of_its_type(record):
    """stellar-sdk also checks enums, booleans and padding that the reader passes over, so it may refuse more."""
    try:
        parsed = xdr.BucketEntry.from_xdr_bytes(record)
    except ValueError:
        return
    assert len(parsed.to_xdr_bytes()) == len(record)
