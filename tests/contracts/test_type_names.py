"""A spec can declare one name several times, once for each library that the contract links."""

import pytest
from stellar_sdk import scval as sdk

from lumen_etl.contracts.arguments import encode_arguments
from lumen_etl.contracts.naming import name_parts
from lumen_etl.contracts.typescript import client_source
from lumen_etl.contracts.wasm import read_code
from lumen_etl.errors import ArgumentError
from lumen_etl.testing import contract, scval, wasm
from tests.api.test_calls import compiled

TWICE = [
    "struct Quote { amount_out: i128, tier: u32 }",
    "struct Quote { amount: i128, tier: Tier }",
    "union Signer { Key(u32) }",
    "union Signer { Key(bool), Policy }",
    "enum Tier { Low = 0 }",
    "enum Tier { High = 1 }",
]


def encoded(entries, declared, value):
    interface = read_code(wasm(f"f(x: {declared})", *entries)).interface
    return encode_arguments(interface, interface.function("f"), [value])[0]


@pytest.mark.parametrize("entries", [TWICE, TWICE[::-1]])
def test_a_value_takes_the_definition_that_it_fits(entries):
    one = sdk.to_uint32(1)
    assert encoded(entries, "Quote", {"amount": 5, "tier": "High"}) == scval({"amount": 5, "tier": one})
    assert encoded(entries, "Quote", {"amount_out": 5, "tier": 1}) == scval({"amount_out": 5, "tier": one})
    assert encoded(entries, "Signer", {"Key": [1]}) == scval(["Key", one])
    assert encoded(entries, "Signer", {"Key": [True]}) == scval(["Key", True])
    with pytest.raises(ArgumentError, match=r"expected i128.* at x\.amount$"):
        encoded(entries, "Quote", {"amount": "many", "tier": "High"})

    interface = read_code(wasm("f() -> (Quote, Quote, Signer)", *entries)).interface
    result = [{"amount": "5", "tier": 1}, {"amount_out": "5", "tier": 1}, ["Policy"]]
    assert name_parts(interface, interface.function("f").result, result) == [
        {"amount": "5", "tier": "High"},
        {"amount_out": "5", "tier": 1},
        "Policy",
    ]


def test_nested_choices_do_not_multiply():
    entries = [f"struct Node {{ next: Option<Node>, tag: {kind} }}" for kind in ("u32", "i32", "u64")]
    value = "not a node"
    for _ in range(60):  # Trying each of 3**60 combinations would never end.
        value = {"next": value, "tag": 1}
    with pytest.raises(ArgumentError, match="expected an object"):
        encoded(entries, "Node", value)


def test_the_typescript_client_takes_either(tmp_path):
    interface = read_code(wasm("f(x: Quote)", *TWICE)).interface
    (tmp_path / "client.ts").write_text(client_source(contract("any"), interface))
    (tmp_path / "use.ts").write_text(
        'import { Quote } from "./client";\n'
        'export const quotes: Quote[] = [{ amount: 1, tier: "High" }, { amount_out: 1, tier: 2 }];\n'
    )
    compiled(tmp_path)
