"""The classes that describe a contract's interface (SEP-48).

They are stored as JSON, so a new field needs a default.
"""

from functools import cached_property
from typing import Any, Literal

from msgspec import Struct

INTEGER_BITS = {
    **{f"{sign}{bits}": bits for bits in (32, 64, 128, 256) for sign in "ui"},
    "Timepoint": 64,
    "Duration": 64,
}


class Type(Struct, frozen=True, omit_defaults=True):
    """A declared type. `parts` has a container's element types, `name` a named type's name, and `size` a BytesN's
    length.
    """

    kind: str
    """A built-in type's name, `Tuple`, or `Named` for one of the contract's own."""
    parts: tuple["Type", ...] = ()
    name: str = ""
    size: int = 0

    def __str__(self) -> str:
        parts = ", ".join(map(str, self.parts))
        spellings = {"Named": self.name, "Tuple": f"({parts})", "BytesN": f"BytesN<{self.size}>"}
        return spellings.get(self.kind, f"{self.kind}<{parts}>" if parts else self.kind)


VOID = Type("void")


class Field(Struct, frozen=True, omit_defaults=True):
    """A function's input, a struct's field or an event's parameter."""

    name: str
    type: Type
    doc: str = ""
    is_topic: bool = False

    @property
    def location(self) -> str:
        return "topic" if self.is_topic else "data"


class Function(Struct, frozen=True):
    name: str
    doc: str
    inputs: tuple[Field, ...]
    outputs: tuple[Type, ...]

    @property
    def result(self) -> Type:
        return self.outputs[0] if self.outputs else VOID


class Event(Struct, frozen=True):
    name: str
    doc: str
    prefix_topics: tuple[str, ...]
    data_format: Literal["single", "vec", "map"]
    params: tuple[Field, ...]


class Record(Struct, frozen=True, tag="struct"):
    """A struct that the contract defines."""

    name: str
    doc: str
    fields: tuple[Field, ...]

    @property
    def is_tuple(self) -> bool:
        """Whether this is a tuple struct, whose fields are named by numbers and stored as a Vec."""
        return bool(self.fields) and all(field.name.isascii() and field.name.isdecimal() for field in self.fields)

    @property
    def positional_types(self) -> list[Type]:
        return [field.type for field in sorted(self.fields, key=lambda field: int(field.name))]


class Case(Struct, frozen=True):
    name: str
    types: tuple[Type, ...]


class Union(Struct, frozen=True, tag="union"):
    name: str
    doc: str
    cases: tuple[Case, ...]


class Enum(Struct, frozen=True, tag="enum"):
    name: str
    doc: str
    cases: tuple[tuple[str, int], ...]
    is_error: bool = False


Definition = Record | Union | Enum


class Interface(Struct, dict=True, eq=False):
    """All that a contract declares: its functions, its events and its own types."""

    functions: tuple[Function, ...] = ()
    events: tuple[Event, ...] = ()
    definitions: tuple[Definition, ...] = ()

    @cached_property
    def types(self) -> dict[str, list[Definition]]:
        """The contract's own types by name.

        A name can have several definitions, since each library that a contract links can declare it, and the interface
        does not say which is meant.
        """
        found: dict[str, list[Definition]] = {}
        for definition in dict.fromkeys(self.definitions):
            found.setdefault(definition.name, []).append(definition)
        return found

    def meanings(self, declared: Type) -> list[Definition]:
        """Returns the definitions that a type can refer to, in declaration order. A built-in type has none."""
        return self.types.get(declared.name, []) if declared.kind == "Named" else []

    def function(self, name: str) -> Function | None:
        return next((function for function in self.functions if function.name == name), None)

    def error_name(self, code: int) -> str | None:
        """Returns the name of an error code.

        If the contract's error enums disagree on it, all their names are joined.
        """
        errors = [d for d in self.definitions if isinstance(d, Enum) and d.is_error]
        return " or ".join(dict.fromkeys(name for e in errors for name, number in e.cases if number == code)) or None

    def shown(self) -> dict[str, Any]:
        """Returns the interface in the JSON shape that the API gives."""
        return {
            "functions": [
                {"name": f.name, "doc": f.doc, "inputs": shown_fields(f.inputs), "outputs": list(map(str, f.outputs))}
                for f in self.functions
            ],
            "events": [
                {
                    "name": e.name,
                    "doc": e.doc,
                    "prefix_topics": list(e.prefix_topics),
                    "data_format": e.data_format,
                    "params": [{"name": p.name, "type": str(p.type), "location": p.location} for p in e.params],
                }
                for e in self.events
            ],
            "structs": [
                {"name": d.name, "fields": shown_fields(d.fields)} for d in self.definitions if isinstance(d, Record)
            ],
            "unions": [
                {"name": d.name, "cases": [{"name": c.name, "types": list(map(str, c.types))} for c in d.cases]}
                for d in self.definitions
                if isinstance(d, Union)
            ],
            "enums": [
                {"name": d.name, "cases": [list(case) for case in d.cases]}
                for d in self.definitions
                if isinstance(d, Enum) and not d.is_error
            ],
        }


def shown_fields(fields: tuple[Field, ...]) -> list[dict[str, str]]:
    return [{"name": field.name, "type": str(field.type)} for field in fields]


class Code(Struct, frozen=True):
    """What one WASM module declares: the bytes of its spec section and their interface, or why it has none."""

    wasm_hash: str
    section: bytes
    interface: Interface | None
    problem: str | None = None
