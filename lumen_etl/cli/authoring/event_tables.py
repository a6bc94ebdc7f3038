"""Generates the source of a plugin, and of its tests, with a table for each event that a contract's interface declares.

A declared event has prefix topics, which are fixed words, and parameters. Each parameter is a further topic or a part
of the data, which is a single value, a vec or a map. The interface's text comes from the chain, so it appears in the
generated code only inside string literals, or reduced to a plain identifier.
"""

import json
import keyword
import re
from collections.abc import Collection
from typing import NamedTuple

from lumen_etl.contracts.spec import INTEGER_BITS, Enum, Event, Field, Interface, Type
from lumen_etl.contracts.value_types import tags_of
from lumen_etl.pipeline.plugins.validation import MAX_NAME_CHARS, RESERVED_COLUMNS
from lumen_etl.xdr import tags


class _TypeMapping(NamedTuple):
    """The pieces of source code that store, read and test a parameter of one contract type."""

    column: str
    """The column's class in `lumen_etl.plugin`."""
    accessor: str
    """The method that reads the value from a topic or from the data."""
    given: str
    """A sample value, for the event in the generated test."""
    expected: str
    """What the column should hold for that sample."""


_NUMBERS = {
    kind: _TypeMapping(
        "Integer" if kind in ("u32", "i32", "i64") else "Amount",
        kind.lower(),
        f"scval.to_{re.sub('^u(?=[0-9])', 'uint', re.sub('^i(?=[0-9])', 'int', kind.lower()))}(7)",
        "7",
    )
    for kind in INTEGER_BITS
}
_MAPPINGS = {
    **_NUMBERS,
    "bool": _TypeMapping("Boolean", "boolean", "True", "True"),
    "Symbol": _TypeMapping("Text", "symbol", '"word"', '"word"'),
    "String": _TypeMapping("Text", "string", '"two words"', '"two words"'),
    **dict.fromkeys(("Address", "MuxedAddress"), _TypeMapping("Address", "address", "ALICE", "ALICE")),
    **dict.fromkeys(("Bytes", "BytesN"), _TypeMapping("Text", "text", 'b"\\x01"', '"0x01"')),
}
_AS_JSON = _TypeMapping("Json", "json", '["any"]', '["any"]')
_MAP_AS_JSON = _TypeMapping("Json", "json", '{"any": True}', '{"any": True}')
_VOID_AS_JSON = _TypeMapping("Json", "json", "None", "None")
_TYPE_TESTS = {tags.VEC: "is_vec", tags.MAP: "is_map", tags.VOID: "is_void"}
_MAX_INDEXES = 3


def from_events(
    interface: Interface, contract: str | None, name: str, module: str, taken: Collection[str]
) -> tuple[str, str, list[str]]:
    """Returns the plugin's source, the source of its tests, and the names of its tables.

    The tables read only `contract`'s events, or with None any contract's. Their names start with the plugin's `name`
    and avoid those that are `taken`. The tests import the plugin as `module`.
    """
    used = set(taken)
    by_shape: dict[tuple[str, ...], _EventTable] = {}
    for entry in interface.events:
        table = _EventTable(interface, entry, _claim_identifier(f"{name}_{entry.name}", set(used)))
        # Declarations that match exactly the same events share the first one's table.
        if by_shape.setdefault(tuple(sorted(table.conditions(is_exact=True))), table) is table:
            used.add(table.name)
    tables = list(by_shape.values())
    ranked = sorted(tables, key=lambda table: table.precedence)
    shapes = "".join(table.shape([other for other in tables if table.competes_with(other)]) for table in tables)
    declarations = "".join(
        table.declaration([other for other in ranked[: ranked.index(table)] if table.competes_with(other)])
        for table in tables
    )
    imports = {"hookimpl", "table", "topic_count", "value"}
    imports.update(re.findall(r"^ +(?:\w+=)?(topic|[A-Z][a-z]+)\(", shapes + declarations, re.M))
    source = (
        '"""A table for each event in the spec of a contract."""\n\n'
        f"import polars as pl\n\nfrom lumen_etl.plugin import {', '.join(sorted(imports))}\n\n"
        "# Empty, every contract whose events have these shapes.\n"
        f"CONTRACTS = {json.dumps([contract] if contract else [])}\n{shapes}{declarations}\n\n"
        f"@hookimpl\ndef register_tables():\n    return [{', '.join(table.name for table in tables)}]\n"
    )
    tests = "".join(table.test() for table in tables)
    test = (
        "from lumen_etl.testing import account, contract, event, rows_of\n"
        + "from stellar_sdk import scval\n" * ("scval." in tests)
        + f"\nimport {module} as plugin\n\n"
        + f'EMITTER = plugin.CONTRACTS[0] if plugin.CONTRACTS else contract("any")\nALICE = account("alice")\n{tests}'
    )
    return source, test, [table.name for table in tables]


def _claim_identifier(text: str, used: set[str]) -> str:
    """Returns the text as a snake_case identifier that is not in `used`, and adds it to `used`."""
    words = re.sub("[^a-z0-9]+", "_", re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", text).lower()).strip("_")
    stem = name = (words if words[:1].isalpha() else f"field_{words}")[:MAX_NAME_CHARS]
    for number in range(2, len(used) + 4):
        if name not in used and not keyword.iskeyword(name):
            break
        name = f"{stem[: MAX_NAME_CHARS - 5]}_{number}"
    used.add(name)
    return name


def _literal(text: str) -> str:
    """Returns a Python string literal for the text."""
    return json.dumps(text) if text.isascii() else ascii(text)


class _EventTable:
    """Generates the code for the table of one declared event."""

    def __init__(self, interface: Interface, entry: Event, name: str) -> None:
        self.entry, self.name = entry, name
        self._interface = interface
        self._topics = [param for param in entry.params if param.is_topic]
        data = [param for param in entry.params if not param.is_topic]
        self._data = data[:1] if entry.data_format == "single" else data
        used = set(RESERVED_COLUMNS)
        self._columns = [(_claim_identifier(self._column_name(p), used), p) for p in (*self._topics, *self._data)]

    def _column_name(self, param: Field) -> str:
        """Returns the parameter's name, with a suffix if it is a keyword or a column that every table has."""
        if param.name in ("from", "to") and self._mapping(param.type).column == "Address":
            return f"{param.name}_addr"
        return f"{param.name}_value" if keyword.iskeyword(param.name) or param.name in RESERVED_COLUMNS else param.name

    def _mapping(self, declared: Type) -> _TypeMapping:
        """Returns how to store the type. An integer enum becomes its case's name, and a compound type becomes JSON."""
        if declared.kind == "Option":
            return self._mapping(declared.parts[0])
        possible = tags_of(self._interface, declared)
        enums = [one for one in self._interface.meanings(declared) if isinstance(one, Enum)]
        if possible == {tags.U32} and (cases := [case for enum in enums for case in enum.cases]):
            case_of = {number: case for case, number in reversed(cases)}  # Of two with one number, the first wins.
            names = ", ".join(f"{number}: {_literal(case)}" for number, case in case_of.items())
            case, number = cases[0]
            accessor = f"u32().replace_strict({{{names}}}, default=None).cast"
            return _TypeMapping("Text", accessor, f"scval.to_uint32({number})", _literal(case))
        if possible == {tags.VOID}:
            return _VOID_AS_JSON
        return _MAPPINGS.get(declared.kind, _MAP_AS_JSON if possible == {tags.MAP} else _AS_JSON)

    def _location(self, index: int, param: Field) -> str:
        """Returns the expression that finds the parameter in an event. `index` is its place among the columns."""
        if param.is_topic:
            return f"topic({len(self.entry.prefix_topics) + index})"
        steps = {"single": "", "vec": f".item({index - len(self._topics)})", "map": f".field({_literal(param.name)})"}
        return f"value(){steps[self.entry.data_format]}"

    def _expression(self, index: int, param: Field) -> str:
        """Returns the expression that computes the parameter's column."""
        accessor = self._mapping(param.type).accessor
        return f"{self._location(index, param)}.{accessor}({'pl.String' * accessor.endswith('.cast')})"

    def _condition(self, index: int, param: Field) -> str:
        """Returns an expression that is true for events in which the parameter has its declared type."""
        location, possible = self._location(index, param), tags_of(self._interface, param.type)
        mapping = self._mapping(param.type)
        if mapping.column != "Json":
            accessor = "bytes" if tags.BYTES in possible else mapping.accessor.partition("(")[0]
            choices = [f"{location}.{accessor}().is_not_null()", *[f"{location}.is_void()"] * (tags.VOID in possible)]
        elif possible <= _TYPE_TESTS.keys():
            choices = [f"{location}.{_TYPE_TESTS[tag]}()" for tag in sorted(possible)]
        else:
            choices = [f"{location}.exists()"]
        # A void field may be left out of its map.
        is_optional = tags.VOID in possible and not param.is_topic and self.entry.data_format == "map"
        return " | ".join(choices + [f"~{location}.exists()"] * is_optional)

    @property
    def _topic_count(self) -> int:
        return len(self.entry.prefix_topics) + len(self._topics)

    def competes_with(self, other: "_EventTable") -> bool:
        """Returns whether one event's topics could match both this table and the other."""
        prefixes = zip(self.entry.prefix_topics, other.entry.prefix_topics, strict=False)
        return other is not self and self._topic_count == other._topic_count and all(a == b for a, b in prefixes)

    @property
    def precedence(self) -> tuple[int, int]:
        """A sort key. Of the tables that match an event, the longest prefix wins, and then the narrowest types."""
        choices = sum(len(tags_of(self._interface, param.type)) - 1 for _, param in self._columns)
        return -len(self.entry.prefix_topics), choices

    def conditions(self, *, is_exact: bool) -> list[str]:
        """Returns the expressions that must all be true for an event to match the declaration.

        Unless `is_exact`, a map may have more fields than are declared, as it may after the contract is upgraded.
        """
        found = [f"topic_count() == {self._topic_count}"]
        found += [f"topic({index}).text() == {_literal(text)}" for index, text in enumerate(self.entry.prefix_topics)]
        container = f"value().is_{self.entry.data_format}()"
        if self.entry.data_format == "single":
            found += ["value().is_void()"] * (not self._data)
        elif self.entry.data_format == "map" and not is_exact:
            found.append(container + " | value().is_void()" * (not self._data))
        elif not self._data:
            found.append(f"value().is_void() | ({container} & (value().length() == 0))")
        elif self.entry.data_format == "vec":
            found += [container, f"value().length() == {len(self._data)}"]
        else:
            present = ", ".join(sorted({f"value().field({_literal(param.name)}).exists()" for param in self._data}))
            found += [container, f"value().length() == pl.sum_horizontal({present})"]
        return found + [self._condition(index, param) for index, (_, param) in enumerate(self._columns)]

    def shape(self, rivals: Collection["_EventTable"]) -> str:
        """Returns the source of the `IS_...` constant that matches the events. It is exact if other tables compete."""
        conditions = "".join(f"    {condition},\n" for condition in self.conditions(is_exact=bool(rivals)))
        return f"\nIS_{self.name.upper()} = pl.all_horizontal(\n{conditions}).fill_null(False)\n"

    def declaration(self, preferred: Collection["_EventTable"]) -> str:
        """Returns the source of the `@table` function. It leaves out events that match a `preferred` table."""
        prefix, mappings = self.entry.prefix_topics, [self._mapping(param.type) for _, param in self._columns]
        tests = [f"IS_{self.name.upper()}", *(f"~IS_{other.name.upper()}" for other in preferred)]
        indexes = [name for (name, _), r in zip(self._columns, mappings, strict=True) if r.column == "Address"]
        lines = [
            "\n\n@table(\n    version=1,\n    contracts=CONTRACTS,",
            *(f"    events={_literal(text)}," for text in prefix[:1]),
            "    columns=[",
            *(
                f'        {mapping.column}("{name}", {_literal(param.doc or str(param.type))}),'
                for (name, param), mapping in zip(self._columns, mappings, strict=True)
            ),
            f"    ],\n    indexes={json.dumps(indexes[:_MAX_INDEXES])},\n)",
            f"def {self.name}(events: pl.DataFrame) -> pl.DataFrame:",
            f"    {_literal(f'One row for each {self.entry.name} event. {self.entry.doc}'.strip())}",
            f'    return events.filter({", ".join(tests)}).select(\n        "event_id",',
            *(f"        {name}={self._expression(index, param)}," for index, (name, param) in enumerate(self._columns)),
            "    )\n",
        ]
        return "\n".join(lines)

    def test(self) -> str:
        """Returns the source of a test that emits one sample event and checks its row."""
        topics = [
            *map(_literal, self.entry.prefix_topics),
            *(self._mapping(param.type).given for param in self._topics),
        ]
        given = [self._mapping(param.type).given for param in self._data]
        fields = ", ".join(f"{_literal(param.name)}: {text}" for param, text in zip(self._data, given, strict=True))
        data = {"single": "".join(given) or "None", "vec": f"[{', '.join(given)}]", "map": f"{{{fields}}}"}
        expected = "".join(f', "{name}": {self._mapping(param.type).expected}' for name, param in self._columns)
        return (
            f"\n\ndef test_{self.name}():\n"
            f"    emitted = event(EMITTER, [{', '.join(topics)}], {data[self.entry.data_format]})\n"
            f'    assert rows_of(plugin.{self.name}, emitted) == [{{"contract_id": EMITTER{expected}}}]\n'
        )
