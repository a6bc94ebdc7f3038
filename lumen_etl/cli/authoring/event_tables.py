"""Writes a plugin with a table for each event of a spec. The spec's text appears only inside string literals."""

import json
import keyword
import re
from collections.abc import Collection
from typing import NamedTuple

from lumen_etl.contracts.spec import INTEGER_BITS, Enum, Event, Field, Interface, Type
from lumen_etl.contracts.value_types import tags_of
from lumen_etl.pipeline.plugins.catalog import MAX_NAME_CHARS, RESERVED_COLUMNS
from lumen_etl.xdr import tags


class _Reading(NamedTuple):
    """How one type is stored, read and tested."""

    column: str
    accessor: str
    given: str
    expected: str


_NUMBERS = {
    kind: _Reading(
        "Integer" if kind in ("u32", "i32", "i64") else "Amount",
        kind.lower(),
        f"scval.to_{re.sub('^u(?=[0-9])', 'uint', re.sub('^i(?=[0-9])', 'int', kind.lower()))}(7)",
        "7",
    )
    for kind in INTEGER_BITS
}
_READINGS = {
    **_NUMBERS,
    "bool": _Reading("Boolean", "boolean", "True", "True"),
    "Symbol": _Reading("Text", "symbol", '"word"', '"word"'),
    "String": _Reading("Text", "string", '"two words"', '"two words"'),
    **dict.fromkeys(("Address", "MuxedAddress"), _Reading("Address", "address", "ALICE", "ALICE")),
    **dict.fromkeys(("Bytes", "BytesN"), _Reading("Text", "text", 'b"\\x01"', '"0x01"')),
}
_AS_JSON = _Reading("Json", "json", '["any"]', '["any"]')
_MAP_AS_JSON = _Reading("Json", "json", '{"any": True}', '{"any": True}')
_VOID_AS_JSON = _Reading("Json", "json", "None", "None")
_TYPE_TESTS = {tags.VEC: "is_vec", tags.MAP: "is_map", tags.VOID: "is_void"}
_MAX_INDEXES = 3


def from_events(
    interface: Interface, contract: str | None, name: str, module: str, taken: Collection[str]
) -> tuple[str, str, list[str]]:
    """The plugin's source, its test's, and the names of its tables."""
    used = set(taken)
    by_shape: dict[tuple[str, ...], _Table] = {}
    for entry in interface.events:
        table = _Table(interface, entry, _identifier(f"{name}_{entry.name}", set(used)))
        # Entries that no event can tell apart share the first one's table.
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


def _identifier(text: str, used: set[str]) -> str:
    words = re.sub("[^a-z0-9]+", "_", re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", text).lower()).strip("_")
    stem = name = (words if words[:1].isalpha() else f"field_{words}")[:MAX_NAME_CHARS]
    for number in range(2, len(used) + 4):
        if name not in used and not keyword.iskeyword(name):
            break
        name = f"{stem[: MAX_NAME_CHARS - 5]}_{number}"
    used.add(name)
    return name


def _literal(text: str) -> str:
    return json.dumps(text) if text.isascii() else ascii(text)


class _Table:
    def __init__(self, interface: Interface, entry: Event, name: str) -> None:
        self.entry, self.name = entry, name
        self._interface = interface
        self._topics = [param for param in entry.params if param.is_topic]
        self._data = [param for param in entry.params if not param.is_topic][
            : 1 if entry.data_format == "single" else None
        ]
        used = set(RESERVED_COLUMNS)
        self._columns = [(_identifier(self._preferred(p), used), p) for p in (*self._topics, *self._data)]

    def _preferred(self, param: Field) -> str:
        if param.name in ("from", "to") and self._reading(param.type).column == "Address":
            return f"{param.name}_addr"
        return f"{param.name}_value" if keyword.iskeyword(param.name) or param.name in RESERVED_COLUMNS else param.name

    def _reading(self, declared: Type) -> _Reading:
        if declared.kind == "Option":
            return self._reading(declared.parts[0])
        possible = tags_of(self._interface, declared)
        enums = [one for one in self._interface.meanings(declared) if isinstance(one, Enum)]
        if possible == {tags.U32} and (cases := [case for enum in enums for case in enum.cases]):
            names = ", ".join(f"{number}: {_literal(case)}" for number, case in {n: c for c, n in cases[::-1]}.items())
            case, number = cases[0]
            accessor = f"u32().replace_strict({{{names}}}, default=None).cast"
            return _Reading("Text", accessor, f"scval.to_uint32({number})", _literal(case))
        if possible == {tags.VOID}:
            return _VOID_AS_JSON
        return _READINGS.get(declared.kind, _MAP_AS_JSON if possible == {tags.MAP} else _AS_JSON)

    def _place(self, index: int, param: Field) -> str:
        if param.is_topic:
            return f"topic({len(self.entry.prefix_topics) + index})"
        steps = {"single": "", "vec": f".item({index - len(self._topics)})", "map": f".field({_literal(param.name)})"}
        return f"value(){steps[self.entry.data_format]}"

    def _expression(self, index: int, param: Field) -> str:
        accessor = self._reading(param.type).accessor
        return f"{self._place(index, param)}.{accessor}({'pl.String' * accessor.endswith('.cast')})"

    def _condition(self, index: int, param: Field) -> str:
        """That the parameter is of its type."""
        place, possible = self._place(index, param), tags_of(self._interface, param.type)
        reading = self._reading(param.type)
        if reading.column != "Json":
            accessor = "bytes" if tags.BYTES in possible else reading.accessor.partition("(")[0]
            choices = [f"{place}.{accessor}().is_not_null()", *[f"{place}.is_void()"] * (tags.VOID in possible)]
        elif possible <= _TYPE_TESTS.keys():
            choices = [f"{place}.{_TYPE_TESTS[tag]}()" for tag in sorted(possible)]
        else:
            choices = [f"{place}.exists()"]
        # A void field may be left out of its map.
        is_optional = tags.VOID in possible and not param.is_topic and self.entry.data_format == "map"
        return " | ".join(choices + [f"~{place}.exists()"] * is_optional)

    @property
    def _topic_count(self) -> int:
        return len(self.entry.prefix_topics) + len(self._topics)

    def competes_with(self, other: "_Table") -> bool:
        """Whether the same topics can fit both."""
        prefixes = zip(self.entry.prefix_topics, other.entry.prefix_topics, strict=False)
        return other is not self and self._topic_count == other._topic_count and all(a == b for a, b in prefixes)

    @property
    def precedence(self) -> tuple[int, int]:
        """An event that fits several goes to the longest prefix, and then to the entry that leaves least open."""
        choices = sum(len(tags_of(self._interface, param.type)) - 1 for _, param in self._columns)
        return -len(self.entry.prefix_topics), choices

    def conditions(self, *, is_exact: bool) -> list[str]:
        """Unless `is_exact`, a Map may have more fields than the spec names, as it may after an upgrade."""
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

    def shape(self, rivals: Collection["_Table"]) -> str:
        conditions = "".join(f"    {condition},\n" for condition in self.conditions(is_exact=bool(rivals)))
        return f"\nIS_{self.name.upper()} = pl.all_horizontal(\n{conditions}).fill_null(False)\n"

    def declaration(self, preferred: Collection["_Table"]) -> str:
        """`preferred` are the tables that take an event which fits both."""
        prefix, readings = self.entry.prefix_topics, [self._reading(param.type) for _, param in self._columns]
        tests = [f"IS_{self.name.upper()}", *(f"~IS_{other.name.upper()}" for other in preferred)]
        indexes = [name for (name, _), r in zip(self._columns, readings, strict=True) if r.column == "Address"]
        lines = [
            "\n\n@table(\n    version=1,\n    contracts=CONTRACTS,",
            *(f"    events={_literal(text)}," for text in prefix[:1]),
            "    columns=[",
            *(
                f'        {reading.column}("{name}", {_literal(param.doc or str(param.type))}),'
                for (name, param), reading in zip(self._columns, readings, strict=True)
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
        topics = [
            *map(_literal, self.entry.prefix_topics),
            *(self._reading(param.type).given for param in self._topics),
        ]
        given = [self._reading(param.type).given for param in self._data]
        fields = ", ".join(f"{_literal(param.name)}: {text}" for param, text in zip(self._data, given, strict=True))
        data = {"single": "".join(given) or "None", "vec": f"[{', '.join(given)}]", "map": f"{{{fields}}}"}
        expected = "".join(f', "{name}": {self._reading(param.type).expected}' for name, param in self._columns)
        return (
            f"\n\ndef test_{self.name}():\n"
            f"    emitted = event(EMITTER, [{', '.join(topics)}], {data[self.entry.data_format]})\n"
            f'    assert rows_of(plugin.{self.name}, emitted) == [{{"contract_id": EMITTER{expected}}}]\n'
        )
