"""Compiles an XDR type into a program for the walker, which steps over a value of that type.

A *place* is a dotted path to a field, such as `ContractEvent.type`. A *mark* is a number that the walker notes, with
the current address, when it reaches a place.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from lumen_etl.native.jit import Ints
from lumen_etl.xdr.definitions import Array, Field, Fixed, Named, Opaque, Struct, Type, Union, definitions
from lumen_etl.xdr.walker import ARRAY, CALL, EITHER, MARK_BITS, NONE, OPAQUE, PASS, REPEAT, RETURN, SWITCH

# These types are recursive, or large and used in many places, so they are called. All others are inlined.
_SUBROUTINES = {"SCVec", "SCMap", "SCContractInstance", "LedgerEntryChanges", "TransactionEnvelope", "OperationResult"}
_SKIP, _MARK, _ZERO, _WIDTH = 1, 5, 6, 7

Marks = Mapping[str, int]


@dataclass(frozen=True)
class Program:
    """The walker's instructions, and the index of the first one."""

    code: Ints
    entry: int


def compile_type(
    name: str, marks: Marks, inside: Mapping[str, Marks] = {}, known_tags: Mapping[str, Collection[int]] = {}
) -> Program:
    """Compiles the XDR type of this name.

    `marks` gives the mark for each place to note: `Type.field` is the field's start, `Type.field[]` the start of each
    item, and `Type.field$` its end. Within a field named in `inside`, the marks given there apply instead. A union
    named in `known_tags` accepts only those tags, whatever others its definition has.
    """
    compiler = _Compiler(inside, known_tags)
    entry = compiler.subroutine(name, marks)
    if unknown := {*marks, *inside, *known_tags}.union(*inside.values()) - compiler.places_seen:
        raise LookupError(f"this stellar-sdk's XDR has no {', '.join(sorted(unknown))}")
    return Program(np.array(compiler.code, np.int64), entry)


@cache
def value_program() -> Program:
    """Returns the program that steps over one ScVal."""
    return compile_type("SCVal", {})


class _Compiler:
    """Compiles a type from back to front, so that each instruction can name its successor.

    Fixed-size fields, marks and unions of one arm then fold into the next instruction. In these methods,
    `following` is the instruction to run afterwards, `marks` are the marks in force, and the result is the first
    instruction of the compiled code.
    """

    def __init__(self, inside: Mapping[str, Marks], known_tags: Mapping[str, Collection[int]]) -> None:
        self.code = [0]  # Address 0 means "no target".
        self.places_seen: set[str] = set()
        self._inside = inside
        self._known_tags = known_tags
        self._subroutines: dict[tuple[str, frozenset[tuple[str, int]]], int] = {}
        self._inlining: list[str] = []

    def subroutine(self, name: str, marks: Marks) -> int:
        """Compiles a named type as code that can be called, once for each set of marks.

        Returns its first instruction.
        """
        if (key := (name, frozenset(marks.items()))) not in self._subroutines:
            entry = self._subroutines[key] = self._emit(RETURN, 0)
            outer, self._inlining = self._inlining, [name]
            body = self._compile(definitions()[name], name, self._emit(RETURN, 0), marks)
            self._inlining = outer
            self._copy(body, entry)
        return self._subroutines[key]

    def _emit(self, operation: int, following: int, a: int = 0, b: int = 0) -> int:
        """Appends one instruction and returns its index."""
        self.code += [operation, 0, following, a, b, NONE, NONE]
        return len(self.code) - _WIDTH

    def _copy(self, instruction: int, slot: int) -> None:
        self.code[slot : slot + _WIDTH] = self.code[instruction : instruction + _WIDTH]

    def _after_skipping(self, size: int, following: int) -> int:
        """Emits a copy of the instruction `following` that first skips `size` more bytes, and returns its index."""
        code, copy = self.code, len(self.code)
        code += code[following : following + _WIDTH]
        code[copy + _SKIP] += size
        if code[copy + _MARK] != NONE:
            code[copy + _MARK] += size << MARK_BITS
        if code[copy + _ZERO] != NONE:
            code[copy + _ZERO] += size
        return copy

    def _mark(self, place: str, following: int, marks: Marks) -> int:
        """Returns an instruction that notes this place's mark and goes on as `following`, if the place has a mark."""
        if place not in marks:
            return following
        self.places_seen.add(place)
        has_room = self.code[following + _MARK] == NONE
        instruction = self._after_skipping(0, following) if has_room else self._emit(PASS, following)
        self.code[instruction + _MARK] = marks[place]
        return instruction

    def _switch(self, targets: Mapping[int, int]) -> int:
        """Emits the instruction that reads a union's tag, and goes on to that tag's target."""
        if list(targets) == [0] and self.code[targets[0] + _ZERO] == NONE:
            instruction = self._after_skipping(4, targets[0])
            self.code[instruction + _ZERO] = 0
            return instruction
        if sorted(targets) == [0, 1]:
            return self._emit(EITHER, targets[0], 1, targets[1])
        table, tags = len(self.code), range(min(targets), max(targets) + 1)
        self.code += [len(tags), *(targets.get(tag, 0) for tag in tags[1:])]
        return self._emit(SWITCH, targets[tags[0]], tags[0], table)

    def _field(self, field: Field, parent: str, following: int, marks: Marks) -> int:
        """Compiles one field of a struct or union, between the marks for its start and its end."""
        if not field.name:
            return self._compile(field.type, parent, following, marks)
        place = f"{parent}.{field.name}"
        self.places_seen.add(place)
        following = self._mark(place + "$", following, marks)
        following = self._compile(field.type, place, following, self._inside.get(place, marks))
        return self._mark(place, following, marks)

    def _with_known_arms(self, node: Type, place: str) -> Union:
        """Returns the union at this place with only the arms that `known_tags` lists."""
        while isinstance(node, Named):
            node = definitions()[node.name]
        if not isinstance(node, Union):
            raise LookupError(f"{place} is not a union in this stellar-sdk's XDR")
        self.places_seen.add(place)
        return Union(tuple((tag, arm) for tag, arm in node.arms if tag in self._known_tags[place]))

    def _compile(self, node: Type, place: str, following: int, marks: Marks) -> int:
        """Compiles the type `node`, which occurs at `place`."""
        if place in self._known_tags and node != Fixed(0):  # A void arm has no name, so it shares its union's place.
            node = self._with_known_arms(node, place)
        match node:
            case Fixed(size):
                return self._after_skipping(size, following) if size else following
            case Opaque(limit):
                return self._emit(OPAQUE, following, limit)
            case Named(name) if name in _SUBROUTINES or name in self._inlining:
                return self._emit(CALL, following, 0, self.subroutine(name, marks))
            case Named(name):
                self._inlining.append(name)
                entry = self._compile(definitions()[name], name, following, marks)
                self._inlining.pop()
                return entry
            case Struct(fields):
                for field in reversed(fields):
                    following = self._field(field, place, following, marks)
                return following
            case Union(arms):
                entries = {arm: self._field(arm, place, following, marks) for arm in dict.fromkeys(dict(arms).values())}
                return self._switch({tag: entries[arm] for tag, arm in arms})
            case Array(item, limit):
                # The item's code is not compiled yet, so its first instruction gets a slot to be copied into.
                body = self._emit(RETURN, 0)
                first = self._compile(item, place, self._emit(REPEAT, following, 0, body), marks)
                self._copy(self._mark(place + "[]", first, marks), body)
                return self._emit(ARRAY, following, limit, body)
