"""Describes what a reader of the feed asks for: filters on one or more tables, and the fields to show.

A reader can give several filters under *labels*. It then gets the rows that match any of them, each with the labels
that it matched.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lumen_api.filters import Filter, listed
from lumen_api.http.errors import BadRequestError, NotFoundError
from lumen_api.queries import events
from lumen_etl.store.coverage.rewinds import RewindTarget
from lumen_etl.store.schema.columns import SHOWN_ORIGIN
from lumen_etl.store.schema.tables import CALLS, EVENTS, TableSpec, feed_name

MAX_LABELS, MAX_TABLES = 8, 16
ALWAYS_SHOWN = ("cursor", "ledger", "event_type")
Tables = Mapping[str, TableSpec]

_LABEL = re.compile(r"[\w.:-]{1,64}")


def field_names(spec: TableSpec) -> list[str]:
    """Returns the names of the fields that the table's rows have in the feed."""
    if spec == EVENTS:
        return ["cursor", "row_id", *events.EventRow.__struct_fields__]
    shared = [*ALWAYS_SHOWN, "row_id", spec.id_column, *(c.name for c in SHOWN_ORIGIN if c.name not in ALWAYS_SHOWN)]
    shared += ["enriched"] if spec == CALLS else []
    return [*shared, *(feed_name(spec, column.name) for column in spec.declared_columns)]


@dataclass(frozen=True)
class FeedQuery:
    """The filters and fields of one reader of the feed. There is one filter for each pair of a label and a table."""

    filters: Sequence[Filter]
    fields: frozenset[str] = frozenset()
    """The fields to keep in each row. An empty set keeps all of them."""
    accepts_columns: bool = False
    """Whether a page may have `columns` in place of `rows`."""

    @cached_property
    def by_table(self) -> dict[str, list[Filter]]:
        """The filters by table name, sorted as the tables' rows are within one event."""
        names = sorted({one.spec.name for one in self.filters})
        return {name: [one for one in self.filters if one.spec.name == name] for name in names}

    @cached_property
    def by_rewind_target(self) -> dict[RewindTarget, list[Filter]]:
        """The filters by each target under which a change to their rows would be recorded in `lumen.rewinds`."""
        targets = sorted({target for one in self.filters for target in one.rewind_targets})
        return {target: [one for one in self.filters if target in one.rewind_targets] for target in targets}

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
        """Builds a query from a request's parameters, and raises an `ApiError` for any that are not valid.

        `where` applies to every row, under every label. A label applies to the `table` that it names, or else to all of
        `tables`. `other_names` are the route's other parameters, which an error suggests for an unknown name.
        """
        if labelled is not None and not (0 < len(labelled) <= MAX_LABELS and all(map(_LABEL.fullmatch, labelled))):
            raise BadRequestError(f"filters: expected 1 to {MAX_LABELS} labels, of up to 64 letters, digits and _.:-")
        filters = []
        for label, label_filters in labelled.items() if labelled else [(None, dict[str, Any]())]:
            if repeated := label_filters.keys() & where.keys():
                raise BadRequestError(f"{min(repeated)[:40]} is given both for the label {label} and for every row")
            names = dict.fromkeys(
                map(str, listed("table", label_filters["table"])) if "table" in label_filters else tables
            )
            if not 0 < len(names) <= MAX_TABLES:
                raise BadRequestError(f"name 1 to {MAX_TABLES} tables, with `table`")
            wanted = {**where, **{key: value for key, value in label_filters.items() if key != "table"}}
            filters += [
                Filter(feed_table(declared, name), wanted, label=label, other_names=other_names) for name in names
            ]
        known = {name for one in filters for name in field_names(one.spec)}
        if unknown := [name for name in fields if name not in known]:
            raise BadRequestError(f"fields: there is no column {unknown[0][:40]}")
        return cls(filters, frozenset([*fields, *ALWAYS_SHOWN, "labels"] if fields else ()))


def feed_table(declared: Tables, name: str) -> TableSpec:
    """Returns the table spec for `name`, or raises if there is no such table or it has no feed.

    `events` is always accepted, so that a reader can wait for it on an empty database.
    """
    if name == EVENTS.name:
        return EVENTS
    if name not in declared:
        raise NotFoundError(f"there is no table {name[:40]}; /v1/tables lists them")
    if base := declared[name].latest_of:
        instead = f"; read {base}, which it is kept from" if base in declared else ""
        holds = "totals" if declared[name].rollup else "only the newest row of each key"
        raise BadRequestError(f"{name} holds {holds}, so it has no feed{instead}")
    return declared[name]
