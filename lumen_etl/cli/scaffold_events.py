"""Writes a plugin with a table for each event of a spec. The spec's text appears only inside string literals."""

import json
import keyword
import re
from collections.abc import Collection
from typing import NamedTuple

from lumen_etl.contracts.spec import INTEGER_BITS, Enum, Event, Field, Interface, Type
from lumen_etl.pipeline.catalog import MAX_NAME_CHARS, RESERVED_COLUMNS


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
_MAX_INDEXES = 3


def from_events(
    interface: Interface, contract: str | None, name: str, module: str, taken: Collection[str]
) -> tuple[str, str, list[str]]:
    """The plugin's source, its test's, and the names of its tables."""
    used, tables = set(taken), []
    for entry in dict.fromkeys(interface.events):
        tables.append(_Table(interface, entry, _identifier(f"{name}_{entry.name}", used)))
    declarations = "".join(table.declaration() for table in tables)
    imports = {
        "hookimpl",
        "table",
        "topic_count",
        *re.findall(r"^ +(?:\w+=)?(topic|value|[A-Z][a-z]+)\(", declarations, re.M),
    }
    imports |= {"topic"} if any(table.entry.prefix_topics[1:] for table in tables) else set()
    source = (
        '"""A table for each event in the spec of a contract. Raise a `version` whenever its rows would differ."""\n\n'
        f"import polars as pl\n\nfrom lumen_etl.plugin import {', '.join(sorted(imports))}\n\n"
        "# Empty, every contract whose events have these shapes.\n"
        f"CONTRACTS = {json.dumps([contract] if contract else [])}\n{declarations}\n\n"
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
        definition = self._interface.types.get(declared.name)
        if declared.kind == "Named" and isinstance(definition, Enum) and definition.cases and not definition.is_error:
            names = ", ".join(
                f"{number}: {_literal(case)}" for number, case in {n: c for c, n in definition.cases[::-1]}.items()
            )
            case, number = definition.cases[0]
            accessor = f"u32().replace_strict({{{names}}}, default=None).cast"
            return _Reading("Text", accessor, f"scval.to_uint32({number})", _literal(case))
        return _READINGS.get(declared.kind, _AS_JSON)

    def _expression(self, index: int, param: Field) -> str:
        places = {"single": "", "vec": f".item({index - len(self._topics)})", "map": f".field({_literal(param.name)})"}
        start = (
            f"topic({len(self.entry.prefix_topics) + index})"
            if param.is_topic
            else f"value(){places[self.entry.data_format]}"
        )
        accessor = self._reading(param.type).accessor
        return f"{start}.{accessor}({'pl.String' * accessor.endswith('.cast')})"

    def declaration(self) -> str:
        prefix, readings = self.entry.prefix_topics, [self._reading(param.type) for _, param in self._columns]
        tests = [f"topic_count() == {len(prefix) + len(self._topics)}"]
        tests += [f"topic({index}).text() == {_literal(text)}" for index, text in enumerate(prefix) if index]
        required = [name for name, param in self._columns if param.type.kind not in ("Option", "void", "Val")]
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
            f'    rows = events.filter({", ".join(tests)}).select(\n        "event_id",',
            *(f"        {name}={self._expression(index, param)}," for index, (name, param) in enumerate(self._columns)),
            f"    )\n    return rows{f'.drop_nulls({json.dumps(required)})' * bool(required)}\n",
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
