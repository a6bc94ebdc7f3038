"""Turns a call's JSON arguments into ScVals, and checks them against the contract's interface."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from stellar_sdk import scval, xdr

from lumen_etl.contracts.naming import resemblance
from lumen_etl.contracts.spec import INTEGER_BITS, Definition, Enum, Function, Interface, Record, Type, Union
from lumen_etl.errors import ArgumentError

MAX_DEPTH = 64
_SYMBOL = re.compile(r"[A-Za-z0-9_]{0,32}")
_DECIMAL = re.compile(r"-?[0-9]{1,80}")
_HEX = re.compile(r"(?:0[xX])?((?:[0-9a-fA-F]{2})*)")
_INTEGERS: dict[str, Callable[[int], xdr.SCVal]] = {
    **{f"u{bits}": getattr(scval, f"to_uint{bits}") for bits in (32, 64, 128, 256)},
    **{f"i{bits}": getattr(scval, f"to_int{bits}") for bits in (32, 64, 128, 256)},
    "Timepoint": scval.to_timepoint,
    "Duration": scval.to_duration,
}
_ADDRESS_PREFIXES = {"Address": ("G", "C"), "MuxedAddress": ("G", "C", "M", "W")}
# For a type's name and a path in the argument, this holds the value last tried there and its ScVal or error.
_Attempts = dict[tuple[str, tuple[str, ...]], tuple[Any, xdr.SCVal | ArgumentError]]


def encode_arguments(interface: Interface, function: Function, given: Any) -> list[xdr.SCVal]:
    """Returns a function's arguments as ScVals, or raises ArgumentError naming the one that does not fit.

    `given` is an object with the arguments by name, an array with them by position, or None.
    """
    names = [field.name for field in function.inputs]
    if isinstance(given, list):
        if len(given) > len(names):
            raise ArgumentError(f"{function.name} takes {len(names)} arguments, and {len(given)} were given")
        given = dict(zip(names, given, strict=False))
    if not isinstance(given := {} if given is None else given, dict):
        raise ArgumentError("args must be an object, an array or null")
    if missing := [name for name in names if name not in given]:
        raise ArgumentError(f'missing argument "{missing[0]}"')
    if surplus := [name for name in given if name not in names]:
        raise ArgumentError(f'unexpected argument "{surplus[0][:100]}"')
    return [_Encoder(interface, field.name).encode(field.type, given[field.name]) for field in function.inputs]


class _HashableValue(xdr.SCVal):
    """An ScVal that can be a dict's key. `scval.to_map` takes a dict, and stellar-sdk cannot hash a Vec or Map."""

    def __hash__(self) -> int:
        return hash(self.to_xdr_bytes())


class _Encoder:
    """Encodes the value at one path inside one argument. The path makes its errors say where the value is."""

    def __init__(
        self, interface: Interface, argument: str, path: tuple[str, ...] = (), attempts: _Attempts | None = None
    ) -> None:
        self._interface, self._argument, self._path = interface, argument, path
        self._attempts = {} if attempts is None else attempts

    def _at(self, step: str | int) -> "_Encoder":
        """Returns the encoder for a field or an item of the current value."""
        self._require(len(self._path) < MAX_DEPTH, f"nested more than {MAX_DEPTH} levels deep")
        segment = f"[{step}]" if isinstance(step, int) else f".{step[:100]}"
        return _Encoder(self._interface, self._argument, (*self._path, segment), self._attempts)

    def _error(self, reason: str) -> ArgumentError:
        place = f" at {self._argument}{''.join(self._path)}" if self._path else ""
        return ArgumentError(f'argument "{self._argument}": {reason}{place}')

    def _require(self, condition: object, reason: str) -> None:
        if not condition:
            raise self._error(reason)

    def encode(self, declared: Type, value: Any) -> xdr.SCVal:
        """Returns the ScVal of a JSON value of the declared type, or raises ArgumentError."""
        kind = declared.kind
        if kind in INTEGER_BITS:
            return self._integer(kind, value)
        match kind:
            case "bool":
                self._require(isinstance(value, bool), "expected true or false")
                return scval.to_bool(value)
            case "void":
                self._require(value is None, "expected null")
                return scval.to_void()
            case "Option":
                return scval.to_void() if value is None else self.encode(declared.parts[0], value)
            case "String":
                self._require(isinstance(value, str) and not re.search("[\ud800-\udfff]", value), "expected a string")
                return scval.to_string(value)
            case "Symbol":
                return self._symbol(value)
            case "Bytes" | "BytesN":
                return self._bytes(declared, value)
            case "Address" | "MuxedAddress":
                if isinstance(value, str) and value.startswith(_ADDRESS_PREFIXES[kind]):
                    with suppress(ValueError):
                        return scval.to_address(value)
                raise self._error("invalid address strkey")
            case "Vec":
                self._require(isinstance(value, list), "expected an array")
                return scval.to_vec(self._items(declared.parts * len(value), value))
            case "Tuple":
                return scval.to_vec(self._items(declared.parts, value))
            case "Map":
                return self._map(declared, value)
        self._require(self._interface.meanings(declared), f"the type {declared} is not supported as an argument")
        # Attempts are remembered, or names with several definitions would take exponential time when they nest.
        place = declared.name, self._path
        if place not in self._attempts or self._attempts[place][0] is not value:
            self._attempts[place] = value, self._first_fitting(self._interface.meanings(declared), value)
        if isinstance(outcome := self._attempts[place][1], ArgumentError):
            raise outcome
        return outcome

    def _first_fitting(self, definitions: list[Definition], value: Any) -> xdr.SCVal | ArgumentError:
        """Encodes the value by the first definition that fits it, trying the most similar first.

        If none fits, it returns the error of the most similar one.
        """
        errors = []
        for definition in sorted(definitions, key=lambda definition: -resemblance(definition, value)):
            try:
                match definition:
                    case Record():
                        return self._record(definition, value)
                    case Union():
                        return self._union(definition, value)
                    case Enum():
                        return self._enum(definition, value)
            except ArgumentError as error:
                errors.append(error)
        return errors[0]

    def _integer(self, kind: str, value: Any) -> xdr.SCVal:
        is_integer = type(value) is int or (isinstance(value, str) and _DECIMAL.fullmatch(value))
        self._require(is_integer, f"expected {kind}, a whole number; give an amount in its smallest unit")
        bits = INTEGER_BITS[kind]
        lowest = -(1 << bits - 1) if kind.startswith("i") else 0
        self._require(lowest <= int(value) < lowest + (1 << bits), f"out of range for {kind}")
        return _INTEGERS[kind](int(value))

    def _symbol(self, value: Any) -> xdr.SCVal:
        self._require(isinstance(value, str) and _SYMBOL.fullmatch(value), "expected up to 32 of A-Z, a-z, 0-9 and _")
        return scval.to_symbol(value)

    def _bytes(self, declared: Type, value: Any) -> xdr.SCVal:
        if not (match := isinstance(value, str) and _HEX.fullmatch(value)):
            raise self._error("expected hex bytes")
        data = bytes.fromhex(match[1])
        self._require(declared.kind == "Bytes" or len(data) == declared.size, f"expected {declared.size} bytes")
        return scval.to_bytes(data)

    def _items(self, types: Sequence[Type], value: Any) -> list[xdr.SCVal]:
        """Encodes a JSON array that has one item for each of the types."""
        self._require(isinstance(value, list) and len(value) == len(types), f"expected an array of {len(types)}")
        return [self._at(index).encode(declared, value[index]) for index, declared in enumerate(types)]

    def _map(self, declared: Type, value: Any) -> xdr.SCVal:
        """Encodes a Map, given as a JSON object or as an array of `{"key", "val"}` pairs."""
        key_type, value_type = declared.parts
        if isinstance(value, dict):
            boolean_keys = {"true": True, "false": False} if key_type.kind == "bool" else {}
            places = [(self._at(key), boolean_keys.get(key, key), item) for key, item in value.items()]
        else:
            is_pairs = isinstance(value, list) and all(
                isinstance(p, dict) and p.keys() == {"key", "val"} for p in value
            )
            self._require(is_pairs, 'expected an object, or an array of {"key", "val"}')
            places = [(self._at(index), pair["key"], pair["val"]) for index, pair in enumerate(value)]
        entries: dict[xdr.SCVal, xdr.SCVal] = {}
        for place, key, item in places:
            encoded = _HashableValue.from_xdr_bytes(place.encode(key_type, key).to_xdr_bytes())
            place._require(encoded not in entries, "duplicate map key")
            entries[encoded] = place.encode(value_type, item)
        return scval.to_map(entries)

    def _record(self, record: Record, value: Any) -> xdr.SCVal:
        """Encodes a struct: as a Vec if its fields are numbered, and otherwise as a Map by field name."""
        if record.is_tuple:
            return scval.to_vec(self._items(record.positional_types, value))
        self._require(isinstance(value, dict), f"expected an object with the fields of {record.name}")
        types = {field.name: field.type for field in record.fields}
        for name in (*types, *value):
            self._require(name in value, f'missing field "{name}"')
            self._require(name in types, f'{record.name} has no field "{name[:100]}"')
        return scval.to_map({self._symbol(name): self._at(name).encode(t, value[name]) for name, t in types.items()})

    def _union(self, union: Union, value: Any) -> xdr.SCVal:
        """Encodes a union's case, given as `"Name"`, `{"Name": [values]}` or `["Name", values…]`."""
        items: Any
        match value:
            case str():
                tag, items = value, []
            case [str(tag), *items]:  # A map's key is returned in this form, so it is accepted too.
                pass
            case dict() if len(value) == 1:
                ((tag, items),) = value.items()
            case _:
                raise self._error(f'expected a case of {union.name}, as "Name" or {{"Name": [values]}}')
        if (case := next((case for case in union.cases if case.name == tag), None)) is None:
            raise self._error(f'{union.name} has no case "{tag[:100]}"')
        if not isinstance(items, list):
            items = [] if items is None and not case.types else [items]
        return scval.to_vec([self._symbol(tag), *self._at(tag)._items(case.types, items)])

    def _enum(self, enum: Enum, value: Any) -> xdr.SCVal:
        """Encodes an enum's case, given by its name or its number."""
        match value:
            case {"error": {"code": code}} if enum.is_error:
                value = code
        for name, number in enum.cases:
            if type(value) in (str, int) and value in (name, number, str(number)):
                if not enum.is_error:
                    return scval.to_uint32(number)
                error = xdr.SCError(xdr.SCErrorType.SCE_CONTRACT, contract_code=xdr.Uint32(number))
                return xdr.SCVal(xdr.SCValType.SCV_ERROR, error=error)
        raise self._error(f"expected a case of {enum.name}: {', '.join(name for name, _ in enum.cases[:20])}")
