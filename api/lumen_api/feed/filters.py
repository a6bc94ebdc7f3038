"""What a reader of the feed asks for. A filter's tests decide; its search only spares them most rows."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import msgspec
from pydantic import TypeAdapter, ValidationError

from lumen_api.errors import BadRequestError, NotFoundError, explained
from lumen_api.parameters import checked_contract
from lumen_api.queries import events
from lumen_api.queries.tables import FILTER_TYPES
from lumen_api.replies import Row
from lumen_etl.store import locators, rewinds
from lumen_etl.store.paging import is_storable
from lumen_etl.store.scanning import Search
from lumen_etl.store.tables import EVENTS, Column, Kind, TableSpec, feed_name

MAX_LABELS, MAX_TABLES, MAX_VALUES = 8, 16, 100
ALWAYS_SHOWN = ("cursor", "ledger", "event_type")
Tables = Mapping[str, TableSpec]

_LABEL = re.compile(r"[\w.:-]{1,64}")
_TOPICS = {f"topic{index}": index for index in range(locators.LOCATED_TOPICS)}


@cache
def _adapter(kind: Kind) -> TypeAdapter[Any]:
    return TypeAdapter(FILTER_TYPES[kind])


class Filter:
    """Every key must match. A list of values matches any one of them."""

    def __init__(self, spec: TableSpec, wanted: Mapping[str, Any], label: str | None = None) -> None:
        self.spec, self.label = spec, label
        self.tests: list[Callable[[Row], bool]] = []
        self.rewound_names = {spec.name}
        """The names under which rewinds that can change its rows are logged."""
        columns = {feed_name(spec, c.name): c for c in spec.own_columns if c.kind in FILTER_TYPES}
        known = ["contract_id", *columns, *([*_TOPICS, "param"] if spec == EVENTS else [])]
        if unknown := [key for key in wanted if key not in known]:
            raise BadRequestError(f"{spec.name} has no filter {unknown[0][:40]}; it has {', '.join(known)}")
        named = _listed("contract_id", wanted["contract_id"]) if "contract_id" in wanted else []
        contracts = frozenset(checked_contract(str(contract)) for contract in named)
        self.search = Search(contracts)
        if contracts:
            self.tests.append(lambda row: row["contract_id"] in contracts)
        for key, given in wanted.items():
            if key in columns:
                self._require_column(key, columns[key], _listed(key, given))
            elif key in _TOPICS:
                self._require_topic(_TOPICS[key], _listed(key, given))
            elif key == "param":
                self._require_param(given)

    def matches(self, row: Row) -> bool:
        return all(test(row) for test in self.tests)

    def _require_column(self, key: str, column: Column, given: list[Any]) -> None:
        try:
            values = [_adapter(column.kind).validate_python(value) for value in given]
        except ValidationError as error:
            raise BadRequestError(f"{key}: {explained(error)}") from None
        spelled = set(map(str, values) if column.kind == Kind.AMOUNT else values)
        self.tests.append(lambda row: row[key] in spelled)
        if column in self.spec.columns:
            self.search.conditions.append(f'"{column.name}" = any(%s)')
            self.search.parameters.append(values)
        else:
            self.rewound_names.add(rewinds.of_column(self.spec.name, column.name))
        if column.name in self.spec.located_columns:
            self.search.terms.append([locators.column_key(self.spec.name, column.name, v, None) for v in values])
        elif self.spec == EVENTS and key == "event_name":
            self._locate_topic(0, events.only_spellings(values) or [])

    def _require_topic(self, index: int, given: list[Any]) -> None:
        texts = [value if isinstance(value, str) else msgspec.json.encode(value).decode() for value in given]
        meanings = [meaning for text in texts for meaning in events.topic_meanings(text)]

        def test(row: Row) -> bool:
            found = msgspec.json.decode(row["decoded_topics"])[index : index + 1]
            return any(events.is_same(topic, meaning) for topic in found for meaning in meanings)

        self.tests.append(test)
        if spellings := events.only_spellings(meanings):
            self.search.conditions.append("(" + " or ".join(["strpos(decoded_topics, %s) > 0"] * len(spellings)) + ")")
            self.search.parameters += spellings
            self._locate_topic(index, spellings)

    def _locate_topic(self, index: int, spellings: list[str]) -> None:
        if keys := [locators.topic_key(c, index, text) for c in self.search.contracts for text in spellings]:
            self.search.terms.append(keys)

    def _require_param(self, wanted: Any) -> None:
        if not isinstance(wanted, dict):
            raise BadRequestError("param: expected a JSON object")
        self.require_any_param([wanted])

    def require_any_param(self, alternatives: Sequence[dict[str, Any]]) -> None:
        self.rewound_names.add(rewinds.ENRICHMENT)
        self.tests.append(lambda row: any(events.has_param(row["enriched"], wanted) for wanted in alternatives))


def _listed(key: str, given: Any) -> list[Any]:
    values = given if isinstance(given, list) else [given]
    if not 0 < len(values) <= MAX_VALUES or None in values:
        raise BadRequestError(f"{key}: expected a value, or a list of 1 to {MAX_VALUES}")
    if not all(is_storable(value) for value in values if isinstance(value, str)):
        raise BadRequestError(f"{key}: holds a NUL or is not valid text")
    return values


def field_names(spec: TableSpec) -> list[str]:
    if spec == EVENTS:
        return ["cursor", "row_id", *events.EventRow.__struct_fields__]
    shared = [*ALWAYS_SHOWN, "row_id", spec.id_column, "contract_id", "ledger_closed_at", "tx_hash"]
    return [*shared, *(feed_name(spec, column.name) for column in spec.own_columns)]


@dataclass(frozen=True)
class Query:
    filters: Sequence[Filter]
    fields: frozenset[str] = frozenset()
    """None means all."""

    @cached_property
    def by_table(self) -> dict[str, list[Filter]]:
        """In the order that the tables' rows take within one event."""
        names = sorted({own.spec.name for own in self.filters})
        return {name: [own for own in self.filters if own.spec.name == name] for name in names}

    @cached_property
    def by_rewound_name(self) -> dict[str, list[Filter]]:
        names = sorted({name for own in self.filters for name in own.rewound_names})
        return {name: [own for own in self.filters if name in own.rewound_names] for name in names}

    @classmethod
    def of(
        cls,
        declared: Tables,
        tables: Sequence[str],
        where: Mapping[str, Any],
        labelled: Mapping[str, Mapping[str, Any]] | None = None,
        fields: Sequence[str] = (),
    ) -> "Query":
        """`where` binds every label too. A label is for its own `table`, or else for all of `tables`."""
        if labelled is not None and not (0 < len(labelled) <= MAX_LABELS and all(map(_LABEL.fullmatch, labelled))):
            raise BadRequestError(f"filters: expected 1 to {MAX_LABELS} labels, of up to 64 letters, digits and _.:-")
        filters = []
        for label, own in labelled.items() if labelled else [(None, dict[str, Any]())]:
            if twice := own.keys() & where.keys():
                raise BadRequestError(f"{min(twice)[:40]} is given both for the label {label} and for every row")
            names = dict.fromkeys(map(str, _listed("table", own["table"])) if "table" in own else tables)
            if not 0 < len(names) <= MAX_TABLES:
                raise BadRequestError(f"name 1 to {MAX_TABLES} tables, with `table`")
            wanted = {**where, **{key: value for key, value in own.items() if key != "table"}}
            filters += [Filter(_fed(declared, name), wanted, label) for name in names]
        known = {name for own in filters for name in field_names(own.spec)}
        if unknown := [name for name in fields if name not in known]:
            raise BadRequestError(f"fields: there is no column {unknown[0][:40]}")
        return cls(filters, frozenset([*fields, *ALWAYS_SHOWN, "labels"] if fields else ()))


def _fed(declared: Tables, name: str) -> TableSpec:
    if name == EVENTS.name:
        return EVENTS
    if name not in declared:
        raise NotFoundError(f"there is no table {name[:40]}; /v1/tables lists them")
    if base := declared[name].latest_of:
        instead = f"; read {base}, which it is kept from" if base in declared else ""
        raise BadRequestError(f"{name} holds only the newest row of each key, so it has no feed{instead}")
    return declared[name]
