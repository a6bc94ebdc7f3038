"""Names the parts of a decoded value by its declared type. What does not fit is left as decoded."""

from collections.abc import Sequence
from typing import Any

from lumen_etl.contracts.spec import Definition, Enum, Interface, Record, Type, Union


def name_parts(interface: Interface, declared: Type, value: Any) -> Any:
    """Returns a decoded value with its enum cases, union cases and contract errors named as its type declares them."""
    try:
        return _name_parts(interface, declared, value)
    except RecursionError:  # A type that refers to itself, and a value nested to the limit.
        return value


def _name_parts(interface: Interface, declared: Type, value: Any) -> Any:
    """Names the parts of a value, recursively. A part that does not fit its type is returned unchanged."""
    match declared.kind, value:
        case (("Result" | "Error" | "Named"), {"error": {"type": "Contract", "code": int(code)} as error}):
            name = interface.error_name(code)
            return {"error": error | {"name": name}} if name else value
        case (("Option" | "Result"), _):
            return _name_parts(interface, declared.parts[0], value)
        case "Vec", list():
            return [_name_parts(interface, declared.parts[0], item) for item in value]
        case "Tuple", list():
            return _each(interface, declared.parts, value)
        case "Map", dict():
            return {key: _name_parts(interface, declared.parts[1], item) for key, item in value.items()}
        case "Map", list() if all(isinstance(pair, dict) and pair.keys() == {"key", "val"} for pair in value):
            return [pair | {"val": _name_parts(interface, declared.parts[1], pair["val"])} for pair in value]
        case "Named", _:
            closest = max(interface.meanings(declared), key=lambda one: resemblance(one, value), default=None)
            return _by_definition(interface, closest, value)
    return value


def resemblance(definition: Definition, value: Any) -> float:
    """Scores from 0 to 1 how well the outermost level of a value fits a definition.

    The value is either decoded from XDR or written by a caller as an argument.
    """
    match definition, value:
        case Record(is_tuple=True, fields=fields), list():
            return len(fields) == len(value)
        case Record(is_tuple=False, fields=fields), dict():
            names = {field.name for field in fields if field.name in value or field.type.kind not in ("Option", "void")}
            return (len(names & value.keys()) + 1) / (len(names | value.keys()) + 1)
        case Union(cases=cases), [str(tag), *items]:
            return max((1 if len(case.types) == len(items) else 0.5 for case in cases if case.name == tag), default=0)
        case Union(cases=cases), str() | dict():
            return any(case.name in ([value] if isinstance(value, str) else value) for case in cases)
        case Enum(cases=numbered, is_error=False), int() | str():
            return any(value in case for case in numbered)
    return 0


def _by_definition(interface: Interface, definition: Definition | None, value: Any) -> Any:
    """Names a value by one of the contract's own enums, unions or structs."""
    match definition, value:
        case Enum(cases=cases), int() if not isinstance(value, bool):
            return next((case for case, number in cases if number == value), value)
        case Union(cases=cases), [str(tag), *items]:
            for case in cases:
                if case.name == tag and len(case.types) == len(items):
                    return {tag: _each(interface, case.types, items)} if items else tag
        case Record() as record, list() if record.is_tuple:
            return _each(interface, record.positional_types, value)
        case Record(fields=fields), dict():
            # From protocol 28, a void field is left out of its map.
            absent = {field.name: None for field in fields if field.type.kind in ("Option", "void")}
            present = {f.name: _name_parts(interface, f.type, value[f.name]) for f in fields if f.name in value}
            return absent | value | present
    return value


def _each(interface: Interface, types: Sequence[Type], items: list[Any]) -> list[Any]:
    """Names each item by the type at the same index, unless their numbers differ."""
    if len(types) != len(items):
        return items
    return [_name_parts(interface, declared, item) for declared, item in zip(types, items, strict=True)]
