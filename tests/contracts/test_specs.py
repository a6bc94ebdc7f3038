"""Parsing, diffs, enrichment and arguments, without a database."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stellar_sdk import Address, MuxedAccount, xdr
from stellar_sdk import scval as sdk

from lumen_etl.chain.ranges import Ranges
from lumen_etl.contracts.arguments import encode_arguments
from lumen_etl.contracts.diff import diff
from lumen_etl.contracts.enrichment import DecodedEvent, asset_template, enrich, enrich_asset_event
from lumen_etl.contracts.naming import name_parts
from lumen_etl.contracts.timeline import Observation, code_periods, executables_at, merge_observations
from lumen_etl.contracts.wasm import read_code
from lumen_etl.errors import ArgumentError
from lumen_etl.testing import account, contract, scval, wasm
from lumen_etl.testing.chain import SIMULATED
from lumen_etl.testing.economy import USDC, USDC_ASSET, XLM
from tests.support import oracle

A, B, U32 = account("a"), account("b"), sdk.to_uint32
TYPES = (
    "struct Lot { id: u32, owner: Address, note: Option<String> }",
    "struct Pair { 0: i128, 1: Tier }",
    "union Step { Idle, Ask(Vec<u32>), Bid(Address, Tier), Next(Step) }",
    "enum Tier { Low = 0, High = 7 }",
    "error enum Fault { Closed = 4 }",
)


def interface(*entries):
    return read_code(wasm(*entries)).interface


def real(real_data, name):
    return interface((real_data / f"specs/{name}.spec.xdr").read_bytes())


def published(real_data, name):
    return json.loads((real_data / f"specs/{name}.spec.json").read_text())


def test_every_real_spec_says_what_its_publisher_says(real_data):
    names = [path.name.removesuffix(".spec.xdr") for path in real_data.glob("specs/*.spec.xdr")]
    assert len(names) == 27
    for name in names:
        parsed = real(real_data, name)
        assert parsed.functions
        if not name.startswith("test-"):
            assert parsed.shown() == oracle.interface(published(real_data, name)), name


@pytest.mark.parametrize(
    ("name", "breaking"), [("domains-registry", True), ("reflector-oracle", True), ("blend-pool", True)]
)
def test_real_version_pairs(real_data, name, breaking):
    found = diff(*(real(real_data, f"{name}.{version}") for version in ("v1", "v2")))
    old, new = (oracle.entries_by_name(published(real_data, f"{name}.{version}")) for version in ("v1", "v2"))
    for kind in ("functions", "events", "types"):
        before, after = old[kind], new[kind]
        assert [oracle.name_in(signature) for signature in found[kind]["added"]] == sorted(after.keys() - before.keys())
        assert [oracle.name_in(signature) for signature in found[kind]["removed"]] == sorted(
            before.keys() - after.keys()
        )
        changed = sorted(name for name in before.keys() & after.keys() if before[name] != after[name])
        assert [change["name"] for change in found[kind]["changed"]] == changed
    assert found["breaking"] is breaking


def test_a_diff_is_spelled_as_documented():
    old = interface("gone()", "quote(pool: Address) -> i128", "Listed(a: u32 @data) [map] topics (old)", *TYPES)
    new = interface(
        "quote(pool: Address, size: (i128, BytesN<32>)) -> Result<Map<Symbol, u32>, Fault>",
        "Listed(a: u32 @data) [map] topics (new)",
        "Sold(owner: Address @topic, price: i128 @data) [vec]",
        *TYPES[:2],
        "enum Tier { Low = 0 }",
        "error enum Fault { Closed = 5 }",
    )
    assert diff(old, new)["summary"] == [
        "removed function gone() -> void",
        "changed function quote: quote(pool: Address) -> i128 became "
        "quote(pool: Address, size: (i128, BytesN<32>)) -> Result<Map<Symbol, u32>, Fault>",
        "changed event Listed: Listed(a: u32 @data) [map] topics (old) became Listed(a: u32 @data) [map] topics (new)",
        "added event Sold(owner: Address @topic, price: i128 @data) [vec]",
        "removed type union Step { Idle, Ask(Vec<u32>), Bid(Address, Tier), Next(Step) }",
        "changed type Fault: error enum Fault { Closed = 4 } became error enum Fault { Closed = 5 }",
        "changed type Tier: enum Tier { Low = 0, High = 7 } became enum Tier { Low = 0 }",
    ]
    grown = diff(interface("a()"), interface("a()", TYPES[0]))
    assert (grown["breaking"], grown["types"]["added"]) == (False, [TYPES[0]])


def test_no_spec_can_make_the_parser_raise():
    module, rng, problems = wasm("f(a: Vec<Option<Lot>>) -> u32", *TYPES), random.Random(0), set()
    for _ in range(1000):
        damaged = bytearray(module[: rng.choice([len(module), rng.randrange(len(module))])])
        for _ in range(rng.randrange(3) * bool(damaged)):
            damaged[rng.randrange(len(damaged))] = rng.choice([0, 1, 255, rng.randrange(256)])
        code = read_code(bytes(damaged))
        assert (code.interface is None) != (code.problem is None)
        problems.add((code.problem or "").partition(":")[0])
    assert problems == {"", "its spec is damaged", "its WASM has no spec"}
    endless = bytes(12) + (0).to_bytes(4) + (1).to_bytes(4) + (1000).to_bytes(4) * 5000
    assert read_code(wasm(endless)).interface is None


def test_a_spec_in_two_sections_is_joined():
    assert [f.name for f in read_code(wasm("a()") + wasm("b()")[8:]).interface.functions] == ["a", "b"]


def emitted(topics, value):
    topics, value = [scval(topic) for topic in topics], scval(value)
    raw = [topic.to_xdr_bytes() for topic in topics], value.to_xdr_bytes()
    return DecodedEvent.of(list(map(oracle.decoded, topics)), oracle.decoded(value), *raw)


EVENTS = interface(
    "Short(what: Symbol @topic, n: i128 @data) [single] topics (lot)",
    "Long(n: i128 @data) [single] topics (lot, sold)",
    "Fungible(to: Address @topic, amount: i128 @data) [single] topics (mint)",
    "Numbered(to: Address @topic, id: u32 @data) [single] topics (mint)",
    "Muxed(to: Address @topic, amount: i128 @data, memo: Option<u64> @data) [map] topics (mint)",
    "Tagged(to: Address @topic, token_id: u32 @data) [map] topics (mint)",
    "Moved(step: Step @data, tier: Tier @topic, lots: Map<Symbol, Vec<Pair>> @data) [vec] topics (moved)",
    "Paused() [single] topics (paused)",
    "Opened() [vec] topics (twin)",
    "Shut() [vec] topics (twin)",
    *TYPES,
)


@pytest.mark.parametrize(
    ("topics", "value", "name", "params"),
    [
        (["twin"], None, "Opened", {}),
        (["lot", "sold"], 5, "Long", {"n": "5"}),
        ([sdk.to_string("lot"), "kept"], 5, "Short", {"what": "kept", "n": "5"}),
        (["mint", A], 5, "Fungible", {"to": A, "amount": "5"}),
        (["mint", A], U32(5), "Numbered", {"to": A, "id": 5}),
        (["mint", A], True, "Fungible", {"to": A, "amount": True}),
        (["mint", A], {"amount": 5}, "Muxed", {"to": A, "amount": "5", "memo": None}),
        (["mint", A], {"token_id": U32(5)}, "Tagged", {"to": A, "token_id": 5}),
        (["moved", U32(7)], [["Idle"]], "Moved", {"step": "Idle", "tier": "High", "lots": None}),
        (
            ["moved", U32(3)],
            [["Bid", A, U32(0)], {"x": [[1, U32(7)]]}],
            "Moved",
            {"step": {"Bid": [A, "Low"]}, "tier": 3, "lots": {"x": [["1", "High"]]}},
        ),
        (["moved", U32(0)], [["Bid", A], 9], "Moved", {"step": ["Bid", A], "tier": "Low", "lots": "9"}),
        (["paused"], None, "Paused", {}),
        (["paused"], 1, None, None),
        (["mint", A, B], 5, None, None),
        (["mint", A], [5], None, None),
        (["moved", U32(0)], {}, None, None),
        ([b"lot", "sold"], 5, None, None),
        ([], None, None, None),
    ],
)
def test_enrichment(topics, value, name, params):
    found = enrich(EVENTS, emitted(topics, value))
    assert (found and found["event"]) == name
    assert (found and {key: param["value"] for key, param in found["params"].items()}) == params


def test_only_a_verified_asset_gets_the_built_in_events():
    def values(emitter, topics, value):
        found = enrich_asset_event(SIMULATED, emitter, emitted(topics, value))
        return found and {name: (param["type"], param["value"]) for name, param in found["params"].items()}

    parties = {"from": ("Address", A), "to": ("Address", B)}
    assert values(USDC, ["transfer", A, B, USDC_ASSET], 5) == parties | {"amount": ("i128", "5")}
    assert values(USDC, ["transfer", A, B, USDC_ASSET], {"amount": 5, "to_muxed_id": "a memo"})["amount"][1] == "5"
    assert values(USDC, ["mint", A, B, USDC_ASSET], 5)["to"] == values(USDC, ["mint", B, USDC_ASSET], 5)["to"]
    assert values(USDC, ["clawback", B, A, USDC_ASSET], 5)["from"] == parties["from"]
    assert values(XLM, ["fee", A], -5) == {"from": ("Address", A), "amount": ("i128", "-5")}
    assert values(contract("imitation"), ["transfer", A, B, USDC_ASSET], 5) is None
    assert values(USDC, ["fee", A], 5) is None


@pytest.mark.parametrize(
    ("topics", "value", "has_template"),
    [
        (["transfer", A, B], 5, True),
        (["mint", B], {"amount": -5, "to_muxed_id": "a, memo é %s"}, True),
        (["transfer", A, B], {"amount": 5, "to_muxed_id": sdk.to_uint64(7)}, True),
        (["transfer", A, B], {"amount": 5, "to_muxed_id": 'a"}memo'}, False),
        (["transfer", A, B], {"amount": 5, "to_muxed_id": "x", "z": "y"}, False),
        (["transfer", A, B], {"amount": 5}, False),
        (["approve", A, B], [5, U32(9)], False),
    ],
)
def test_an_assets_template_gives_what_enrichment_does(topics, value, has_template):
    event, asset = emitted([*topics, USDC_ASSET], value), sdk.to_string(USDC_ASSET).to_xdr_bytes()
    fill = asset_template(SIMULATED.passphrase, USDC, topics[0], len(event.topics), asset, event.value_tag)
    texts = (json.dumps(part, separators=(",", ":"), ensure_ascii=False) for part in (event.topics, event.value))
    filled = fill and fill(*texts)
    assert (filled and json.loads(filled)) == (enrich_asset_event(SIMULATED, USDC, event) if has_template else None)


def encoded(declared, value):
    spec = interface(f"f(x: {declared})", *TYPES)
    return spec, encode_arguments(spec, spec.functions[0], {"x": value})[0]


MUXED = MuxedAccount(A, 9).account_muxed
CLOSED = xdr.SCVal(xdr.SCValType.SCV_ERROR, error=xdr.SCError(xdr.SCErrorType.SCE_CONTRACT, xdr.Uint32(4)))


@pytest.mark.parametrize(
    ("declared", "spellings", "expected"),
    [
        ("u32", [7, "7"], U32(7)),
        ("i256", [-(2**255), str(-(2**255))], sdk.to_int256(-(2**255))),
        ("u256", [2**256 - 1], sdk.to_uint256(2**256 - 1)),
        ("u128", [2**128 - 1], sdk.to_uint128(2**128 - 1)),
        ("Timepoint", ["5"], sdk.to_timepoint(5)),
        ("BytesN<2>", ["0xAb01", "ab01"], b"\xab\1"),
        ("String", ['é "'], sdk.to_string('é "')),
        ("MuxedAddress", [MUXED], sdk.to_address(MUXED)),
        ("Option<bool>", [None], None),
        ("(Symbol, Option<bool>)", [["a", False]], ["a", False]),
        ("Tier", ["High", 7], U32(7)),
        ("Fault", ["Closed", 4], CLOSED),
        ("Pair", [[-1, "Low"]], [-1, U32(0)]),
        ("Lot", [{"owner": A, "note": None, "id": 1}], {"id": U32(1), "note": None, "owner": A}),
        ("Step", ["Idle", {"Idle": None}, {"Idle": []}], ["Idle"]),
        ("Step", [{"Next": "Idle"}, {"Next": ["Idle"]}], ["Next", ["Idle"]]),
        ("Step", [{"Ask": [[1]]}], ["Ask", [U32(1)]]),
        (
            "Map<i128, Tier>",
            [{"2": 0, "-10": 7}, [{"key": 2, "val": 0}, {"key": -10, "val": 7}]],
            {-10: U32(7), 2: U32(0)},
        ),
        ("Map<Symbol, bool>", [{"b": True, "aa": True}], {"aa": True, "b": True}),
        ("Map<u32, bool>", [{"10": True, "9": False}], {U32(9): False, U32(10): True}),
        ("Map<bool, u32>", [{}, []], {}),
        ("Map<Step, Tier>", [{"Idle": "Low"}], {("Idle",): U32(0)}),
    ],
)
def test_arguments_and_that_a_result_is_one(declared, spellings, expected):
    for spelling in spellings:
        spec, value = encoded(declared, spelling)
        assert value == scval(expected)
    returned = name_parts(spec, spec.functions[0].inputs[0].type, oracle.decoded(value))
    assert encoded(declared, returned)[1] == value


def nested_steps(depth):
    return {"Next": nested_steps(depth - 1)} if depth else "Idle"


@pytest.mark.parametrize(
    ("declared", "value", "message"),
    [
        ("u32", 1.0, "expected u32"),
        ("u32", True, "expected u32"),
        ("u64", "1e3", "expected u64"),
        ("u64", -1, "out of range for u64"),
        ("i128", 2**127, "out of range for i128"),
        ("bool", 1, "expected true or false"),
        ("Symbol", "a b", "up to 32"),
        ("String", "\ud800", "expected a string"),
        ("Bytes", "abc", "expected hex"),
        ("BytesN<32>", "00", "expected 32 bytes"),
        ("Address", A[:-1] + "B", "invalid address strkey"),
        ("Address", MUXED, "invalid address strkey"),
        ("Vec<Lot>", [{"id": 1, "note": None, "owner": "x"}], r"invalid address strkey at x\[0\]\.owner$"),
        ("Lot", {"id": 1}, 'missing field "owner"'),
        ("Lot", {"id": 1, "note": None, "owner": A, "extra": 1}, 'no field "extra"'),
        ("Step", {"Bid": [A, "Mid"]}, r"case of Tier: Low, High at x\.Bid\[1\]"),
        ("Step", "Bid", "array of 2"),
        ("Step", nested_steps(100), "nested more than 64"),
        ("Tier", 3, "case of Tier"),
        ("Tier", False, "case of Tier"),
        ("Map<u32, u32>", {"1": 1, "01": 2}, "duplicate map key"),
        ("(u32, u32)", [1], "array of 2"),
        ("Val", 1, "not supported"),
        ("Result<u32, Fault>", 1, "not supported"),
        ("Undefined", 1, "not supported"),
    ],
    ids=lambda value: str(value)[:20].encode(errors="replace").decode(),
)
def test_a_bad_argument_is_named_with_its_path(declared, value, message):
    with pytest.raises(ArgumentError, match=f'^argument "x": .*{message}'):
        encoded(declared, value)


@given(
    st.lists(
        st.tuples(st.sampled_from(["upgrade", "write", "quiet"]), st.sampled_from("abc"), st.booleans()), max_size=12
    ),
    st.randoms(),
)
def test_a_timeline_is_right_or_silent_and_whole_when_everything_is_watched(ledgers, rng):
    truth, code, observations = {}, "a", []
    for ledger, (kind, new, is_watched) in enumerate(ledgers, 2):
        moment, truth[ledger] = ledger << 32 | 5 << 12, code
        seen = {"upgrade": [Observation(moment, moment, code), Observation(moment + 1, moment + 1, new, 0)]}
        observations += seen.get(kind, [Observation(moment + 1, moment + 1, code)] * (kind == "write")) * is_watched
        code = new if kind == "upgrade" else code
    watched = Ranges((ledger, ledger) for ledger, (*_, is_watched) in enumerate(ledgers, 2) if is_watched)
    timeline = code_periods(observations, watched)
    for ledger, code in truth.items():
        island = watched.span_of(ledger)
        is_known = island and any(
            island.first <= observation.first >> 32 <= island.last for observation in observations
        )
        assert executables_at(timeline, ledger, 1 << 43) == [code] * bool(is_known)
    rng.shuffle(observations)
    assert code_periods(merge_observations(observations, watched), watched) == timeline


def test_a_muxed_contract_is_a_muxed_address_and_no_plain_one():
    address = xdr.SCAddress.from_xdr_bytes((5).to_bytes(4) + (12345).to_bytes(8) + b"\7" * 32)
    strkey = Address.from_xdr_sc_address(address).address
    interface = read_code(wasm("muxed(to: MuxedAddress)", "plain(to: Address)")).interface
    assert strkey.startswith("W")
    assert encode_arguments(interface, interface.function("muxed"), [strkey])[0].address == address
    with pytest.raises(ArgumentError, match="invalid address"):
        encode_arguments(interface, interface.function("plain"), [strkey])
