"""The tables that `plugins new --contract` writes give each event to one table."""

import pytest
from stellar_sdk import scval as sdk

from lumen_etl.contracts.wasm import read_code
from lumen_etl.testing import account, contract, event, rows_of, wasm
from tests.real_data.test_cases import generated_tables

A, U32 = account("a"), sdk.to_uint32
# The entries of a spec, and events with the table that each belongs in.
SPECS = {
    "Vecs of two lengths": (
        ["Short(a: i128 @data) [vec] topics (t)", "Long(a: i128 @data, b: i128 @data) [vec] topics (t)"],
        [(["t"], [1], "short"), (["t"], [1, 2], "long"), (["t"], [1, 2, 3], None)],
    ),
    "Maps with other keys": (
        ["Short(a: i128 @data) [map] topics (t)", "Long(a: i128 @data, b: i128 @data) [map] topics (t)"],
        [(["t"], {"a": 1}, "short"), (["t"], {"a": 1, "b": 2}, "long"), (["t"], {"a": 1, "c": 2}, None)],
    ),
    "an optional field": (
        ["Long(a: i128 @data, b: Option<u32> @data) [map] topics (t)", "Short(a: i128 @data) [map] topics (t)"],
        [(["t"], {"a": 1}, "short"), (["t"], {"a": 1, "b": None}, "long"), (["t"], {"a": 1, "b": U32(2)}, "long")],
    ),
    "single values": (
        [
            "Bare() [single] topics (t)",
            "Many(a: Vec<u32> @data) [single] topics (t)",
            "Keyed(a: Map<Symbol, u32> @data) [single] topics (t)",
        ],
        [(["t"], None, "bare"), (["t"], [], "many"), (["t"], {}, "keyed"), (["t"], 1, None)],
    ),
    "a longer prefix": (
        ["Any(what: Symbol @topic) [single] topics (t)", "Sold() [single] topics (t, sold)"],
        [(["t", "sold"], None, "sold"), (["t", "kept"], None, "any")],
    ),
    "one shape twice": (["One() [map] topics (t)", "Two() [map] topics (t)"], [(["t"], {}, "one")]),
    "a field that an upgrade adds": (["One(a: i128 @data) [map] topics (t)"], [(["t"], {"a": 1, "new": A}, "one")]),
}


@pytest.mark.parametrize("name", SPECS)
def test_an_event_lands_in_its_own_table_alone(name):
    entries, events = SPECS[name]
    tables = generated_tables(read_code(wasm(*entries)).interface)
    for topics, data, expected in events:
        emitted = event(contract("any"), topics, data)
        claimed = [name.removeprefix("m_") for name, table in tables.items() if rows_of(table, emitted)]
        assert claimed == ([expected] if expected else []), (topics, data)
