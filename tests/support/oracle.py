"""Expected values, worked out with stellar-sdk's object model and none of the product's code."""

import json
import re
from collections import Counter
from datetime import UTC, datetime
from functools import lru_cache

from stellar_sdk import Address, StrKey, scval, xdr

T = xdr.SCValType
INTEGERS = {
    T.SCV_U64: scval.from_uint64,
    T.SCV_I64: scval.from_int64,
    T.SCV_TIMEPOINT: scval.from_timepoint,
    T.SCV_DURATION: scval.from_duration,
    T.SCV_U128: scval.from_uint128,
    T.SCV_I128: scval.from_int128,
    T.SCV_U256: scval.from_uint256,
    T.SCV_I256: scval.from_int256,
}


def _camel(constant):
    return "".join(word.title() for word in constant.name.split("_")[1:])


def _text(raw):
    try:
        return "0x" + raw.hex() if b"\0" in raw else raw.decode()
    except UnicodeDecodeError:
        return "0x" + raw.hex()


def decoded(value):
    match value.type:
        case T.SCV_BOOL:
            return value.b
        case T.SCV_VOID:
            return None
        case T.SCV_U32 | T.SCV_I32:
            return scval.to_native(value)
        case T.SCV_BYTES:
            return "0x" + value.bytes.sc_bytes.hex()
        case T.SCV_STRING:
            return _text(value.str.sc_string)
        case T.SCV_SYMBOL:
            return _text(value.sym.sc_symbol)
        case T.SCV_EXECUTABLE_TAG:
            return _text(value.executable_tag.sc_string)
        case T.SCV_ADDRESS:
            return Address.from_xdr_sc_address(value.address).address
        case T.SCV_VEC:
            return [decoded(item) for item in value.vec.sc_vec] if value.vec else []
        case T.SCV_MAP:
            pairs = [(decoded(entry.key), decoded(entry.val)) for entry in (value.map.sc_map if value.map else [])]
            if all(isinstance(key, str) for key, _ in pairs) and len(dict(pairs)) == len(pairs):
                return dict(pairs)
            return [{"key": key, "val": item} for key, item in pairs]
        case T.SCV_ERROR:
            error = value.error
            code = error.contract_code.uint32 if error.contract_code else _camel(error.code)
            return {"error": {"type": _camel(error.type), "code": code}}
    return str(INTEGERS[value.type](value)) if value.type in INTEGERS else {"_xdr_tag": value.type.value}


def body(meta_xdr):
    meta = xdr.LedgerCloseMeta.from_xdr_bytes(meta_xdr)
    return (meta.v0, meta.v1, meta.v2)[meta.v]


def closed_at(ledger):
    return datetime.fromtimestamp(ledger.ledger_header.header.scp_value.close_time.time_point.uint64, UTC)


def _meta(applied):
    meta = applied.tx_apply_processing
    return meta.v, getattr(meta, f"v{meta.v}", None) or meta


def sited_events(applied, number):
    version, meta = _meta(applied)
    if version == 3 and meta.soroban_meta:
        yield from ((number, 0, event) for event in meta.soroban_meta.events)
    if version == 4:
        for index, operation in enumerate(meta.operations):
            yield from ((number, index, event) for event in operation.events)
        sites = [(0, 0), (number, 2**12 - 1), (2**20 - 1, 0)]
        yield from ((*sites[staged.stage.value], staged.event) for staged in meta.events)


def events(ledger):
    """Rows of the `events` view, in id order."""
    header, seen, rows = ledger.ledger_header.header, Counter(), []
    sequence = header.ledger_seq.uint32
    for number, applied in enumerate(ledger.tx_processing, 1):
        for tx, operation, event in sited_events(applied, number):
            topics, value = event.body.v0.topics, event.body.v0.data
            named = topics and topics[0].type in (T.SCV_SYMBOL, T.SCV_STRING)
            rows.append(
                {
                    "event_id": f"{sequence * 2**32 + tx * 2**12 + operation:019}-{seen[tx, operation]:010}",
                    "contract_id": StrKey.encode_contract(event.contract_id.contract_id.hash)
                    if event.contract_id
                    else "",
                    "ledger": sequence,
                    "ledger_closed_at": closed_at(ledger),
                    "tx_hash": applied.result.transaction_hash.hash.hex(),
                    "event_type": event.type.name.lower(),
                    "in_successful_call": applied.result.result.result.code.name
                    in ("txSUCCESS", "txFEE_BUMP_INNER_SUCCESS"),
                    "event_name": decoded(topics[0]) if named else None,
                    "topics": [topic.to_xdr_bytes() for topic in topics],
                    "value": value.to_xdr_bytes(),
                    "decoded_topics": [decoded(topic) for topic in topics],
                    "decoded_value": decoded(value),
                }
            )
            seen[tx, operation] += 1
    return sorted(rows, key=lambda row: row["event_id"])


def _by_entry(found):
    """Sorts changes by contract, durability and key. Those of one entry keep their order."""
    stored = [(kind, data, tx) for kind, data, tx in found if data and data.key.type != T.SCV_LEDGER_KEY_NONCE]
    return sorted(stored, key=lambda c: (c[1].contract.to_xdr_bytes(), c[1].durability.value, c[1].key.to_xdr_bytes()))


def _listed(entry_changes, tx_hash):
    for change in entry_changes.ledger_entry_changes:
        kind = change.type.name.removeprefix("LEDGER_ENTRY_").lower()
        if kind != "state":
            item = getattr(change, kind)
            yield kind, item.contract_data if kind == "removed" else item.data.contract_data, tx_hash


def changes(ledger):
    """Rows of `storage_changes`, in id order."""
    found = []
    for applied in ledger.tx_processing:
        for operation in _meta(applied)[1].operations:
            found += _by_entry(_listed(operation.changes, applied.result.transaction_hash.hash.hex()))
    upgraded = [change for upgrade in ledger.upgrades_processing for change in _listed(upgrade.changes, None)]
    found += _by_entry(upgraded + [("evicted", key.contract_data, None) for key in getattr(ledger, "evicted_keys", [])])
    return [
        {
            "contract_id": Address.from_xdr_sc_address(data.contract).address,
            "ledger": ledger.ledger_header.header.ledger_seq.uint32,
            "ledger_closed_at": closed_at(ledger),
            "tx_hash": tx_hash,
            "change_type": kind,
            "durability": data.durability.name.lower(),
            "key": data.key.to_xdr_bytes(),
            "value": data.val.to_xdr_bytes() if hasattr(data, "val") else None,
            "decoded_key": decoded(data.key),
            "decoded_value": decoded(data.val) if hasattr(data, "val") else None,
        }
        for kind, data, tx_hash in found
    ]


_cached_body = lru_cache(maxsize=512)(body)


def _read_only_body(meta):
    """Parses a small ledger only once, since many tests compare with the same simulated chain."""
    return _cached_body(meta) if len(meta) < 50_000 else body(meta)


def of_chain(chain, extract=events, first=None, last=None, contracts=None):
    sequences = range(first or chain.first, (last or chain.latest) + 1)
    rows = [row for sequence in sequences for row in extract(_read_only_body(chain.meta(sequence)))]
    return [row for row in rows if contracts is None or row["contract_id"] in contracts]


def without_fee_outcome(row):
    """An event as `getEvents` gives it from Stellar RPC 30, which does not say whether a fee's transaction failed."""
    transaction, operation = divmod(int(row["event_id"][:19]) % 2**32, 2**12)
    is_fee = transaction in (0, 2**20 - 1) or operation == 2**12 - 1
    return row | {"in_successful_call": None} if is_fee else row


def canonical(value):
    """Tells true from 1, which == does not."""
    return json.dumps(value, sort_keys=True)


def _type_name(node):
    if isinstance(node, str):
        is_lower = node in ("bool", "void") or node[1:].isdecimal()
        return node if is_lower else node.title().replace("_", "")
    ((kind, detail),) = node.items()
    if kind in ("udt", "bytes_n"):
        return detail.get("name") or f"BytesN<{detail['n']}>"
    if kind == "tuple":
        return f"({', '.join(map(_type_name, detail['value_types']))})" if detail["value_types"] else "void"
    return f"{kind.title()}<{', '.join(map(_type_name, detail.values()))}>"


def _unescaped(text):
    """XDR-JSON writes bytes outside printable ASCII as escapes."""
    return text.encode().decode("unicode_escape").encode("latin-1").decode()


def interface(published):
    """The API's shape, from a publisher's XDR-JSON."""

    def of(kind):
        return [entry[kind] for entry in published if kind in entry]

    def typed(fields):
        return [{"name": field["name"], "type": _type_name(field["type_"])} for field in fields]

    def cases(union):
        found = [next(iter(case.values())) for case in union["cases"]]
        return [{"name": case["name"], "types": list(map(_type_name, case.get("type_", [])))} for case in found]

    return {
        "functions": [
            {
                "name": f["name"],
                "doc": _unescaped(f["doc"]),
                "inputs": typed(f["inputs"]),
                "outputs": list(map(_type_name, f["outputs"])),
            }
            for f in of("function_v0")
        ],
        "events": [
            {
                "name": e["name"],
                "doc": _unescaped(e["doc"]),
                "prefix_topics": e["prefix_topics"],
                "data_format": e["data_format"].removesuffix("_value"),
                "params": [typed([p])[0] | {"location": p["location"].removesuffix("_list")} for p in e["params"]],
            }
            for e in of("event_v0")
        ],
        "structs": [{"name": s["name"], "fields": typed(s["fields"])} for s in of("udt_struct_v0")],
        "unions": [{"name": u["name"], "cases": cases(u)} for u in of("udt_union_v0")],
        "enums": [
            {"name": e["name"], "cases": [[c["name"], c["value"]] for c in e["cases"]]} for e in of("udt_enum_v0")
        ],
    }


def entries_by_name(published):
    def without_docs(node):
        if isinstance(node, dict):
            return {key: without_docs(item) for key, item in node.items() if key not in ("doc", "lib")}
        return list(map(without_docs, node)) if isinstance(node, list) else node

    found = {"functions": {}, "events": {}, "types": {}}
    for ((kind, entry),) in map(dict.items, published):
        found[{"function_v0": "functions", "event_v0": "events"}.get(kind, "types")][entry["name"]] = without_docs(
            entry
        )
    return found


def name_in(signature):
    return re.match(r"(?:(?:struct|union|enum|error) )*(\w+)", signature)[1]
