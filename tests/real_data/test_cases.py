"""Single inputs with their expected results, read in place from the real data's `cases` folder."""

import base64
import json
import types

import pytest
from stellar_sdk import scval as sdk
from stellar_sdk import xdr

from lumen_etl.cli.authoring.event_tables import from_events
from lumen_etl.contracts.arguments import encode_arguments
from lumen_etl.contracts.wasm import read_code
from lumen_etl.testing import Chain, event, evict, rows_of, transaction, wasm, write

FOLDERS = ["passing", "failing"]


def cases(real_data, field):
    """Those with this field, which tells their kind. The rest are about sources, and are tested with them."""
    found = [json.loads(path.read_text()) for name in FOLDERS for path in (real_data / "cases" / name).glob("*.json")]
    return {case["name"]: case for case in found if field in case}


def emitted(case):
    return event(case["contract_id"], list(map(xdr.SCVal.from_xdr, case["topics"])), xdr.SCVal.from_xdr(case["value"]))


def interface_of(case):
    return read_code(wasm(base64.b64decode(case["spec_xdr"]))).interface


def chain_of(case):
    chain = Chain()
    if storage := case.get("storage"):
        key = xdr.SCVal.from_xdr(storage["key"])
        chain.close(write(case["contract_id"], key, xdr.SCVal.from_xdr(storage["value"])))
        if storage.get("then") == "evicted":
            chain.close(evict(case["contract_id"], key))
    else:
        chain.close(transaction(*map(emitted, [case, *case.get("later_events_of_the_operation", [])])))
    return chain


def generated_tables(interface, contract=None):
    """By name, the tables that `plugins new m --contract` writes."""
    module = types.ModuleType("generated")
    exec(from_events(interface, contract, "m", "generated", ())[0], vars(module))
    return {table.name: table for table in module.register_tables()}


def test_the_rows_of_built_in_tables(real_data):
    found, expected = {}, {}
    for name, case in cases(real_data, "table").items():
        columns = list(case["expected"][0]) if case["expected"] else ["contract_id"]
        found[name] = sorted(([row[c] for c in columns] for row in rows_of(case["table"], chain_of(case))), key=repr)
        expected[name] = sorted(([row[c] for c in columns] for row in case["expected"]), key=repr)
    assert len(found) >= 20
    assert found == expected


@pytest.mark.parametrize("name", ["muxed-contract-argument", "duplicate-struct-name"])
def test_arguments(real_data, name):
    case = cases(real_data, "args")[name]
    interface = interface_of(case)
    (encoded,) = encode_arguments(interface, interface.function(case["function"]), case["args"])
    if isinstance(case["args"], list):
        assert encoded.to_xdr() == case["expected"]
    else:
        fields = {name: getattr(item, "address", item) for name, item in sdk.to_native(encoded).items()}
        assert fields == case["args"]["params"]


def test_generated_tables(real_data):
    case = cases(real_data, "spec_xdr")["generated-tables-claim-one-event-twice"]
    tables = generated_tables(interface_of(case), case["contract_id"])
    assert {name: rows_of(table, emitted(case)) for name, table in tables.items()} == case["expected"]
