"""What a reader of the feed asks for: filters of several tables, perhaps labelled, and the fields to show."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lumen_api.filters import Filter, listed
from lumen_api.http.errors import BadRequestError, NotFoundError
from lumen_api.queries import events
from lumen_etl.store.schema.columns import SHOWN_ORIGIN
from lumen_etl.store.schema.tables import EVENTS, TableSpec, feed_name

MAX_LABELS, MAX_TABLES = 8, 16
ALWAYS_SHOWN = ("cursor", "ledger", "event_type")
Tables = Mapping[str, TableSpec]

_LABEL = re.compile(r"[\w.:-]{1,64}")


def field_names(spec: TableSpec) -> list[str]:
    if spec == EVENTS:
        return ["cursor", "row_id", *events.EventRow.__struct_fields__]
    shared = [*ALWAYS_SHOWN, "row_id", spec.id_column, *(c.name for c in SHOWN_ORIGIN if c.name not in ALWAYS_SHOWN)]
    return [*shared, *(feed_name(spec, column.name) for column in spec.declared_columns)]


@dataclass(frozen=True)
class FeedQuery:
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
        other_names: Collection[str] = (),
    ) -> "FeedQuery":
        """`where` binds every label too. A label is for its own `table`, or else for all of `tables`."""
        if labelled is not None and not (0 < len(labelled) <= MAX_LABELS and all(map(_LABEL.fullmatch, labelled))):
            raise BadRequestError(f"filters: expected 1 to {MAX_LABELS} labels, of up to 64 letters, digits and _.:-")
        filters = []
        for label, own in labelled.items() if labelled else [(None, dict[str, Any]())]:
            if twice := own.keys() & where.keys():
                raise BadRequestError(f"{min(twice)[:40]} is given both for the label {label} and for every row")
            names = dict.fromkeys(map(str, listed("table", own["table"])) if "table" in own else tables)
            if not 0 < len(names) <= MAX_TABLES:
                raise BadRequestError(f"name 1 to {MAX_TABLES} tables, with `table`")
            wanted = {**where, **{key: value for key, value in own.items() if key != "table"}}
            filters += [
                Filter(fed_table(declared, name), wanted, label=label, other_names=other_names) for name in names
            ]
        known = {name for own in filters for name in field_names(own.spec)}
        if unknown := [name for name in fields if name not in known]:
            raise BadRequestError(f"fields: there is no column {unknown[0][:40]}")
        return cls(filters, frozenset([*fields, *ALWAYS_SHOWN, "labels"] if fields else ()))


def fed_table(declared: Tables, name: str) -> TableSpec:
    if name == EVENTS.name:
        return EVENTS
    if name not in declared:
        raise NotFoundError(f"there is no table {name[:40]}; /v1/tables lists them")
    if base := declared[name].latest_of:
        instead = f"; read {base}, which it is kept from" if base in declared else ""
        raise BadRequestError(f"{name} holds only the newest row of each key, so it has no feed{instead}")
    return declared[name]
