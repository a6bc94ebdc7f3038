"""Reads a contract's interface out of its WASM module. The code itself is never run."""

import hashlib
from typing import Any, Literal

from stellar_sdk.sep._wasm import CONTRACT_SPEC_SECTION_NAME, get_wasm_custom_sections
from stellar_sdk.sep.contract_spec import ContractSpec

from lumen_etl.contracts.spec import (
    Case,
    Code,
    Definition,
    Enum,
    Event,
    Field,
    Function,
    Interface,
    Record,
    Type,
    Union,
)

MAX_TYPE_DEPTH = 32
_LOWER_CASE = {"bool", "void", *(f"{sign}{bits}" for sign in "ui" for bits in (32, 64, 128, 256))}
_DATA_FORMATS: tuple[Literal["single", "vec", "map"], ...] = ("single", "vec", "map")


class _TooDeepError(Exception):
    pass


def read_code(wasm: bytes) -> Code:
    """Returns a module's hash and interface, or the reason why it has no interface.

    It never raises, since anyone can upload a module with anything in its spec section.
    """
    wasm_hash, section = hashlib.sha256(wasm).hexdigest(), b""
    try:
        # ContractSpec.from_wasm refuses a spec in several sections, which linkers can leave.
        section = b"".join(get_wasm_custom_sections(wasm, CONTRACT_SPEC_SECTION_NAME))
        if section:
            return Code(wasm_hash, section, parse_spec(section))
        problem = "its WASM has no spec"
    except (_TooDeepError, RecursionError):
        problem = f"its spec nests types more than {MAX_TYPE_DEPTH} levels deep"
    except ValueError as error:
        problem = f"its spec is damaged: {str(error)[:200]}"
    return Code(wasm_hash, section, None, problem)


def parse_spec(section: bytes) -> Interface:
    """Parses the XDR entries of a module's `contractspecv0` section."""
    spec = ContractSpec.from_xdr_bytes(section)
    functions = (
        Function(_text(f.name.sc_symbol), _text(f.doc), _fields(f.inputs), tuple(map(_type, f.outputs)))
        for f in spec.functions
    )
    definitions = (definition for entry in spec.entries if (definition := _definition(entry)))
    return Interface(tuple(functions), tuple(map(_event, spec.events)), tuple(definitions))


def _text(raw: bytes) -> str:
    """Decodes a name or doc string into text that PostgreSQL can store."""
    return raw.decode(errors="replace").replace("\0", "\N{REPLACEMENT CHARACTER}")


def _fields(fields: list[Any]) -> tuple[Field, ...]:
    return tuple(Field(_text(field.name), _type(field.type), _text(field.doc)) for field in fields)


def _event(event: Any) -> Event:
    params = (
        Field(_text(p.name), _type(p.type), _text(p.doc), p.location.name.endswith("TOPIC_LIST")) for p in event.params
    )
    prefix = tuple(_text(topic.sc_symbol) for topic in event.prefix_topics)
    return Event(_text(event.name), _text(event.doc), prefix, _DATA_FORMATS[event.data_format], tuple(params))


def _definition(entry: Any) -> Definition | None:
    """Converts stellar-sdk's entry for a struct, union or enum. Returns None for any other entry."""
    if struct := entry.udt_struct_v0:
        return Record(_text(struct.name), _text(struct.doc), _fields(struct.fields))
    if union := entry.udt_union_v0:
        cases = (
            Case(
                _text((c.tuple_case or c.void_case).name), tuple(map(_type, c.tuple_case.type if c.tuple_case else ()))
            )
            for c in union.cases
        )
        return Union(_text(union.name), _text(union.doc), tuple(cases))
    if enum := entry.udt_enum_v0 or entry.udt_error_enum_v0:
        numbered = tuple((_text(case.name), case.value.uint32) for case in enum.cases)
        return Enum(_text(enum.name), _text(enum.doc), numbered, is_error=enum is entry.udt_error_enum_v0)
    return None


def _type(node: Any, depth: int = 1) -> Type:
    """Converts stellar-sdk's SCSpecTypeDef, which lies `depth` levels deep."""
    if depth > MAX_TYPE_DEPTH:
        raise _TooDeepError
    words = node.type.name.removeprefix("SC_SPEC_TYPE_").lower()
    match words:
        case "udt":
            return Type("Named", name=_text(node.udt.name))
        case "bytes_n":
            return Type("BytesN", size=node.bytes_n.n.uint32)
        case "option":
            parts = [node.option.value_type]
        case "result":
            parts = [node.result.ok_type, node.result.error_type]
        case "vec":
            parts = [node.vec.element_type]
        case "map":
            parts = [node.map.key_type, node.map.value_type]
        case "tuple":
            parts = node.tuple.value_types
        case _:
            parts = []
    if words == "tuple" and not parts:
        return Type("void")  # Rust's (), which is Void on the wire.
    kind = words if words in _LOWER_CASE else words.title().replace("_", "")
    return Type(kind, tuple(_type(part, depth + 1) for part in parts))
