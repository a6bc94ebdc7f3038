import base64
import json
import random
from collections import Counter

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stellar_sdk import Address, StrKey, scval, xdr

from lumen_etl.errors import XdrError
from lumen_etl.native.slices import Slices
from lumen_etl.pipeline.batch import Batch
from lumen_etl.plugin import value
from lumen_etl.store.postgres.hash_columns import hash_slices
from lumen_etl.store.postgres.hashing import hash_bytes
from lumen_etl.testing import Chain, Transaction, contract, event, transaction, upgrade, write, write_lake
from lumen_etl.xdr.render import to_json
from lumen_etl.xdr.scan import Scanner
from tests.support import oracle

T = xdr.SCValType
TOKEN = contract("token")


def integers(bits, signed, make):
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
    tens = [n for power in range(78) for n in (10**power, 10**power - 1, -(10**power)) if low <= n <= high]
    return (st.integers(low, high) | st.sampled_from([low, high, *tens])).map(make)


def sized(size, encode):
    return st.binary(min_size=size, max_size=size).map(lambda raw: Address(encode(raw)).to_xdr_sc_val())


NEARLY_UTF8 = st.lists(st.sampled_from(b"a\x80\x8f\x90\x9f\xa0\xbf\xc0\xc2\xe0\xed\xef\xf0\xf4\xf5"), max_size=5).map(
    bytes
)
TEXT = (
    st.text(max_size=8).map(str.encode)
    | st.binary(max_size=8)
    | NEARLY_UTF8
    | st.sampled_from([b"1", b"0x", b'"\\\n\x1f'])
)
HOST_ERRORS = st.builds(
    lambda kind, code: xdr.SCError(kind, code=code),
    st.sampled_from(list(xdr.SCErrorType)[1:]),
    st.sampled_from(xdr.SCErrorCode),
)
CONTRACT_ERRORS = integers(32, False, lambda code: xdr.SCError(xdr.SCErrorType.SCE_CONTRACT, xdr.Uint32(code)))
SCALARS = {
    T.SCV_BOOL: st.booleans().map(scval.to_bool),
    T.SCV_VOID: st.just(scval.to_void()),
    T.SCV_ERROR: (HOST_ERRORS | CONTRACT_ERRORS).map(lambda error: xdr.SCVal(T.SCV_ERROR, error=error)),
    T.SCV_U32: integers(32, False, scval.to_uint32),
    T.SCV_I32: integers(32, True, scval.to_int32),
    T.SCV_U64: integers(64, False, scval.to_uint64),
    T.SCV_I64: integers(64, True, scval.to_int64),
    T.SCV_TIMEPOINT: integers(64, False, scval.to_timepoint),
    T.SCV_DURATION: integers(64, False, scval.to_duration),
    T.SCV_U128: integers(128, False, scval.to_uint128),
    T.SCV_I128: integers(128, True, scval.to_int128),
    T.SCV_U256: integers(256, False, scval.to_uint256),
    T.SCV_I256: integers(256, True, scval.to_int256),
    T.SCV_BYTES: st.binary(max_size=40).map(scval.to_bytes),
    T.SCV_STRING: TEXT.map(scval.to_string),
    T.SCV_SYMBOL: TEXT.map(lambda raw: xdr.SCVal(T.SCV_SYMBOL, sym=xdr.SCSymbol(raw))),
    T.SCV_EXECUTABLE_TAG: TEXT.map(lambda raw: xdr.SCVal(T.SCV_EXECUTABLE_TAG, executable_tag=xdr.SCString(raw))),
    T.SCV_ADDRESS: st.one_of(
        sized(32, StrKey.encode_ed25519_public_key),
        sized(32, StrKey.encode_contract),
        sized(40, StrKey.encode_med25519_public_key),
        sized(32, lambda raw: StrKey.encode_claimable_balance(b"\0" + raw)),
        sized(32, StrKey.encode_liquidity_pool),
        sized(40, StrKey.encode_muxed_contract),
    ),
    T.SCV_LEDGER_KEY_CONTRACT_INSTANCE: st.just(xdr.SCVal(T.SCV_LEDGER_KEY_CONTRACT_INSTANCE)),
    T.SCV_LEDGER_KEY_NONCE: integers(
        64, True, lambda n: xdr.SCVal(T.SCV_LEDGER_KEY_NONCE, nonce_key=xdr.SCNonceKey(xdr.Int64(n)))
    ),
}


def containers(children):
    keys = children | SCALARS[T.SCV_SYMBOL] | SCALARS[T.SCV_STRING]
    maps = st.none() | st.lists(st.builds(xdr.SCMapEntry, keys, children), max_size=5).map(xdr.SCMap)
    asset = xdr.ContractExecutable(xdr.ContractExecutableType.CONTRACT_EXECUTABLE_STELLAR_ASSET)
    return {
        T.SCV_VEC: (st.none() | st.lists(children, max_size=4).map(xdr.SCVec)).map(
            lambda vec: xdr.SCVal(T.SCV_VEC, vec=vec)
        ),
        T.SCV_MAP: maps.map(lambda entries: xdr.SCVal(T.SCV_MAP, map=entries)),
        T.SCV_CONTRACT_INSTANCE: maps.map(
            lambda held: xdr.SCVal(T.SCV_CONTRACT_INSTANCE, instance=xdr.SCContractInstance(asset, held))
        ),
    }


VALUES = st.recursive(
    st.one_of(*SCALARS.values()), lambda children: st.one_of(*containers(children).values()), max_leaves=12
)


def rendered(*raw):
    return [json.loads(text) for text in to_json(Slices.of(pl.Series(raw, dtype=pl.Binary)))]


def unknown(raw):
    return {"_type": "unknown", "xdr": base64.b64encode(raw).decode()}


@pytest.mark.parametrize("kind", T, ids=lambda kind: kind.name)
@settings(max_examples=60)
@given(data=st.data())
def test_every_type_agrees_with_the_sdk(kind, data):
    values = data.draw(st.lists((SCALARS | containers(VALUES))[kind], min_size=1, max_size=5))
    expected = [oracle.decoded(item) for item in values]
    assert oracle.canonical(rendered(*(item.to_xdr_bytes() for item in values))) == oracle.canonical(expected)


@given(VALUES, st.data())
def test_a_cut_or_overlong_value_is_kept_as_xdr(item, data):
    raw = item.to_xdr_bytes()
    damaged = [raw[: data.draw(st.integers(0, len(raw) - 1))], raw + bytes(4)]
    assert rendered(*damaged) == [unknown(one) for one in damaged]


@given(st.lists(VALUES, max_size=4), st.dictionaries(st.sampled_from(["a", "ab", "abcde"]), VALUES))
def test_items_and_fields_are_found(items, fields):
    as_map = xdr.SCVal(T.SCV_MAP, map=xdr.SCMap([xdr.SCMapEntry(scval.to_symbol(k), v) for k, v in fields.items()]))
    frame = pl.DataFrame({"value": [scval.to_vec(items).to_xdr_bytes(), as_map.to_xdr_bytes(), None]})
    for index in range(-5, 5):
        expected = items[index].to_xdr_bytes() if -len(items) <= index < len(items) else None
        assert frame.select(value().item(index).raw).to_series().to_list() == [expected, None, None]
    for name in ("a", "ab", "abcde", "b"):
        expected = fields[name].to_xdr_bytes() if name in fields else None
        assert frame.select(value().field(name).raw).to_series().to_list() == [None, expected, None]


def test_accessors_give_null_for_every_other_type():
    samples = {
        "boolean": (scval.to_bool(True), True),
        "u32": (scval.to_uint32(2**32 - 1), 2**32 - 1),
        "i32": (scval.to_int32(-5), -5),
        "u64": (scval.to_uint64(2**64 - 1), 2**64 - 1),
        "i64": (scval.to_int64(-(2**63)), -(2**63)),
        "i128": (scval.to_int128(-(2**127)), -(2**127)),
        "u128": (scval.to_uint128(2**128 - 1), str(2**128 - 1)),
        "u256": (scval.to_uint256(2**256 - 1), str(2**256 - 1)),
        "i256": (scval.to_int256(-(2**255)), str(-(2**255))),
        "bytes": (scval.to_bytes(b"\0\xff"), b"\0\xff"),
        "string": (scval.to_string('say "x"'), 'say "x"'),
        "symbol": (scval.to_symbol("x"), "x"),
        "address": (scval.to_address(TOKEN), TOKEN),
    }
    frame = pl.DataFrame({"value": [sample.to_xdr_bytes() for sample, _ in samples.values()]})
    for name, (_, expected) in samples.items():
        found = frame.select(getattr(value(), name)()).to_series().to_list()
        assert found == [expected if other == name else None for other in samples], name


def nested(depth):
    return bytes.fromhex("00000010 00000001 00000001") * depth + scval.to_void().to_xdr_bytes()


def test_nesting_is_decoded_to_256_levels():
    deepest, too_deep, absurd = nested(256), nested(257), nested(100_000)
    assert to_json(Slices.of(pl.Series([deepest])))[0] == "[" * 256 + "null" + "]" * 256
    assert rendered(too_deep, absurd) == [unknown(too_deep), unknown(absurd)]


def test_the_most_swollen_values_fit_their_buffer():
    error = xdr.SCVal(
        T.SCV_ERROR, error=xdr.SCError(xdr.SCErrorType.SCE_CONTEXT, code=xdr.SCErrorCode.SCEC_UNEXPECTED_TYPE)
    )
    maps = [
        xdr.SCVal(T.SCV_MAP, map=xdr.SCMap([xdr.SCMapEntry(item, item)] * 5000))
        for item in (error, xdr.SCVal(T.SCV_LEDGER_KEY_CONTRACT_INSTANCE))
    ]
    for item in (*maps, scval.to_string(b"\x01" * 50_000)):
        assert rendered(item.to_xdr_bytes()) == [oracle.decoded(item)]


@given(st.lists(st.binary(max_size=40), min_size=1), st.integers(0, 2**63 - 1))
def test_the_compiled_hash_is_the_plain_one(values, seed):
    assert hash_slices(Slices.of(pl.Series(values)), seed).tolist() == [hash_bytes(item, seed) for item in values]


def test_the_stored_hash_never_changes():
    assert hash_bytes(b"locators and digests") == 8875752777428162072


def test_every_transaction_meta_version(site, tmp_path):
    nothing, change = xdr.LedgerEntryChanges([]), xdr.LedgerEntryChanges([write(TOKEN, "key", 1)])
    operations = [xdr.OperationMeta(change)]
    emitted = event(TOKEN, ["hello"], 1)
    copy = xdr.DiagnosticEvent(True, emitted)
    soroban = xdr.SorobanTransactionMeta(xdr.SorobanTransactionMetaExt(0), [emitted, emitted], scval.to_void(), [copy])
    staged = transaction(emitted, upgrade(TOKEN, bytes(32), b"\1" * 32), event(None, []))
    staged.meta.v4.events = [xdr.TransactionEvent(stage, emitted) for stage in [*xdr.TransactionEventStage] * 2]
    staged.meta.v4.diagnostic_events = [copy]
    chain = Chain()
    chain.close(
        Transaction(xdr.TransactionMeta(0, operations=operations)),
        Transaction(xdr.TransactionMeta(1, v1=xdr.TransactionMetaV1(nothing, operations))),
        Transaction(xdr.TransactionMeta(2, v2=xdr.TransactionMetaV2(nothing, operations, nothing))),
        Transaction(
            xdr.TransactionMeta(
                3, v3=xdr.TransactionMetaV3(xdr.ExtensionPoint(0), nothing, operations, nothing, soroban)
            )
        ),
        staged,
        Transaction(staged.meta, failed=True),
    )
    site.load(write_lake(chain, tmp_path), 2, 2)
    assert len(site.rows("events")) == 2 + 2 * 9
    assert site.rows("events") == oracle.of_chain(chain)
    assert len(site.rows("storage_changes")) == 4
    assert site.rows("storage_changes", "change_id") == oracle.of_chain(chain, oracle.changes)


def mutations(meta, rng, count):
    for _ in range(count):
        damaged = bytearray(meta)
        if rng.random() < 0.2:
            del damaged[rng.randrange(len(damaged)) :]
        else:
            for _ in range(rng.randint(1, 3)):
                at, word = (
                    rng.randrange(len(damaged) // 4) * 4,
                    rng.choice([0, 1, 2, 16, 17, 18, 2**31, 2**32 - 1, rng.getrandbits(32)]),
                )
                damaged[at : at + 4] = word.to_bytes(4)
        yield bytes(damaged)


def survive(metas, count):
    """Each damaged ledger is refused, or else decodes all the way to valid JSON."""
    scanner, rng, outcomes, accepted = Scanner(), random.Random(1), Counter(), []
    for meta in metas:
        for damaged in mutations(meta, rng, count):
            try:
                accepted.append(scanner.scan_one(damaged))
                assert len(damaged) == len(meta)
            except XdrError as error:
                outcomes[str(error)[:12]] += 1
    for start in range(0, len(accepted), 50):
        events = Batch.of(accepted[start : start + 50]).raw_rows()["events"]
        json.loads("[" + ",".join([*events["decoded_topics"], *events["decoded_value"]]) + "]")
    assert accepted
    assert len(outcomes) >= 3, outcomes


def test_damaged_ledgers_give_clean_errors(chain):
    survive([chain.meta(sequence) for sequence in range(2, 42)], 500)
