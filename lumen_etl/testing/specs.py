"""Builds a WASM module that holds an interface and no code, from signatures in the notation of the API's diffs."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

from stellar_sdk import xdr

_SECTION_NAME = b"contractspecv0"
_KINDS = {kind.name.removeprefix("SC_SPEC_TYPE_").replace("_", "").lower(): kind for kind in xdr.SCSpecType}
_FORMATS = {"single": 0, "vec": 1, "map": 2}


def wasm(*entries: str | bytes | xdr.SCSpecEntry) -> bytes:
    """Returns a module with these entries, each XDR or a signature. An event's `topics (…)` are its fixed topics.

    quote(pool: Address, size: i128) -> Option<i128>
    Listed(owner: Address @topic, price: i128 @data) [map] topics (listed)
    struct Lot { id: u32 }      union Step { Idle, Bid(Address, i128) }      error enum Fault { Closed = 1 }
    """
    parsed = (_entry(entry) if isinstance(entry, str) else entry for entry in entries)
    spec = b"".join(entry if isinstance(entry, bytes) else entry.to_xdr_bytes() for entry in parsed)
    section = bytes([len(_SECTION_NAME)]) + _SECTION_NAME + spec
    size = bytes(len(section) >> shift & 0x7F | 0x80 * (shift < 28) for shift in range(0, 35, 7))  # Padded LEB128.
    return b"\0asm\1\0\0\0\0" + size + section


def wasm_hash(module: bytes) -> bytes:
    return hashlib.sha256(module).digest()


def _items(text: str) -> Iterator[str]:
    """Splits at the commas that are outside any brackets."""
    depth = start = 0
    for at, letter in enumerate(text + ","):
        depth += (letter in "<(") - (letter in ">)")
        if letter == "," and not depth:
            if item := text[start:at].strip():
                yield item
            start = at + 1


def _type(text: str) -> xdr.SCSpecTypeDef:
    """Parses a type such as `Vec<(u32, Address)>`. A name that is not built in is one of the contract's own types."""
    name, _, inside = (f"Tuple<{text[1:]}" if text.startswith("(") else text).partition("<")
    kind = _KINDS.get(name.lower())
    if kind is None:
        return xdr.SCSpecTypeDef(_KINDS["udt"], udt=xdr.SCSpecTypeUDT(text.encode()))
    if name == "BytesN":
        return xdr.SCSpecTypeDef(kind, bytes_n=xdr.SCSpecTypeBytesN(xdr.Uint32(int(inside[:-1]))))
    parts = [_type(part) for part in _items(inside[:-1])]
    arm: dict[str, Any] = {}
    if parts:
        arm[name.lower()] = getattr(xdr, f"SCSpecType{name}")(*([parts] if name == "Tuple" else parts))
    return xdr.SCSpecTypeDef(kind, **arm)


def _fields(text: str) -> Iterator[tuple[bytes, bytes, xdr.SCSpecTypeDef]]:
    """Parses `name: Type, …`, and yields each field's doc (always empty), name and type."""
    for item in _items(text):
        name, _, declared = item.partition(":")
        yield b"", name.encode(), _type(declared.partition("@")[0].strip())


def _entry(text: str) -> xdr.SCSpecEntry:
    """Parses the signature of a function, an event or a type."""
    kinds = xdr.SCSpecEntryKind
    if match := re.fullmatch(r"(struct|union|enum|error enum) (\w+) {(.*)}", text):
        return _definition(match[1], match[2].encode(), match[3])
    if match := re.fullmatch(r"(\w+)\((.*)\) \[(single|vec|map)\](?: topics \((.*)\))?", text):
        places = [xdr.SCSpecEventParamLocationV0(int(item.endswith("@topic"))) for item in _items(match[2])]
        params = [xdr.SCSpecEventParamV0(*field, place) for field, place in zip(_fields(match[2]), places, strict=True)]
        prefix = [xdr.SCSymbol(topic.encode()) for topic in _items(match[4] or "")]
        data_format = xdr.SCSpecEventDataFormat(_FORMATS[match[3]])
        event = xdr.SCSpecEventV0(b"", b"", match[1].encode(), prefix, params, data_format)
        return xdr.SCSpecEntry(kinds.SC_SPEC_ENTRY_EVENT_V0, event_v0=event)
    call, _, output = text.partition(" -> ")
    if not (match := re.fullmatch(r"(\w+)\((.*)\)", call)):
        raise ValueError(f"{text!r} is not the signature of a function, event or type")
    inputs = [xdr.SCSpecFunctionInputV0(*field) for field in _fields(match[2])]
    outputs = [_type(output)] if output not in ("", "void") else []
    function = xdr.SCSpecFunctionV0(b"", xdr.SCSymbol(match[1].encode()), inputs, outputs)
    return xdr.SCSpecEntry(kinds.SC_SPEC_ENTRY_FUNCTION_V0, function_v0=function)


def _definition(keyword: str, name: bytes, body: str) -> xdr.SCSpecEntry:
    """Parses the body of a `struct`, `union`, `enum` or `error enum`."""
    kinds = xdr.SCSpecEntryKind
    if keyword == "struct":
        fields = [xdr.SCSpecUDTStructFieldV0(*field) for field in _fields(body)]
        return xdr.SCSpecEntry(
            kinds.SC_SPEC_ENTRY_UDT_STRUCT_V0, udt_struct_v0=xdr.SCSpecUDTStructV0(b"", b"", name, fields)
        )
    if keyword == "union":
        union = xdr.SCSpecUDTUnionV0(b"", b"", name, [_case(item) for item in _items(body)])
        return xdr.SCSpecEntry(kinds.SC_SPEC_ENTRY_UDT_UNION_V0, udt_union_v0=union)
    numbered = [(b"", case.encode(), xdr.Uint32(int(n))) for case, n in (item.split(" = ") for item in _items(body))]
    if keyword == "enum":
        enum = xdr.SCSpecUDTEnumV0(b"", b"", name, [xdr.SCSpecUDTEnumCaseV0(*case) for case in numbered])
        return xdr.SCSpecEntry(kinds.SC_SPEC_ENTRY_UDT_ENUM_V0, udt_enum_v0=enum)
    errors = xdr.SCSpecUDTErrorEnumV0(b"", b"", name, [xdr.SCSpecUDTErrorEnumCaseV0(*case) for case in numbered])
    return xdr.SCSpecEntry(kinds.SC_SPEC_ENTRY_UDT_ERROR_ENUM_V0, udt_error_enum_v0=errors)


def _case(text: str) -> xdr.SCSpecUDTUnionCaseV0:
    """Parses a union's case, such as `Idle` or `Bid(Address, i128)`."""
    name, _, inside = text.partition("(")
    if not inside:
        void = xdr.SCSpecUDTUnionCaseVoidV0(b"", name.encode())
        return xdr.SCSpecUDTUnionCaseV0(xdr.SCSpecUDTUnionCaseV0Kind(0), void_case=void)
    case = xdr.SCSpecUDTUnionCaseTupleV0(b"", name.encode(), [_type(part) for part in _items(inside[:-1])])
    return xdr.SCSpecUDTUnionCaseV0(xdr.SCSpecUDTUnionCaseV0Kind(1), tuple_case=case)
