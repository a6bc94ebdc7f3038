"""Reads a page of the feed as columns, which spares the server and the client an object for each row."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec

from lumen_api.feed.filters import FeedQuery
from lumen_api.queries import events, tables
from lumen_api.queries.layouts import layout_of
from lumen_api.reader import Reader
from lumen_etl.formats.cursors import row_ids
from lumen_etl.formats.feed import Columns
from lumen_etl.store.read.selection import Row as StoredRow
from lumen_etl.store.schema.tables import CALLS, EVENTS, TableSpec, feed_name

_ROWS_AT_ONCE = 250


def can_be_columns(query: FeedQuery) -> bool:
    """Returns whether all of the query's rows have the same fields, and SQL alone decides which ones match."""
    first, *others = query.filters
    return not others and first.label is None and not first.params


def encode(reader: Reader, query: FeedQuery, found: list[StoredRow], cursors: list[str]) -> Columns:
    """Returns the JSON array of each of the query's fields, for stored rows and their cursors. It empties `found`.

    It finishes a few rows at a time, while they are in the processor's cache. That takes half as long.
    """
    pieces: dict[str, list[bytes]] = defaultdict(list)
    for start in range(0, len(found), _ROWS_AT_ONCE):
        shown = serialize(reader, query.filters[0].spec, found[:_ROWS_AT_ONCE])
        del found[:_ROWS_AT_ONCE]
        shown["cursor"] = cursors[start : start + _ROWS_AT_ONCE]
        for name, values in shown.items():
            if name in query.fields or not query.fields:
                pieces[name].append(msgspec.json.encode(values)[1:-1])
    return {name: msgspec.Raw(b"[%b]" % b",".join(items)) for name, items in pieces.items()}


def serialize(reader: Reader, spec: TableSpec, found: Sequence[StoredRow]) -> dict[str, Sequence[Any]]:
    """Turns one or more stored rows into the feed's fields. They are REST's, with `row_id` and `event_type` added."""
    shown: dict[str, Sequence[Any]]
    if spec == EVENTS:
        values = zip(*map(msgspec.structs.astuple, events.serialize(reader, found)), strict=True)
        shown = dict(zip(events.EventRow.__struct_fields__, values, strict=True))
    elif spec == CALLS:
        rows = tables.serialize(reader, spec, found)
        shown = {name: [row[name] for row in rows] for name in rows[0]}
    else:
        shown = layout_of(reader, spec).columns(found)
    for name in (column.name for column in spec.declared_columns if feed_name(spec, column.name) != column.name):
        shown[feed_name(spec, name)] = shown.pop(name)
    shown["row_id"] = row_ids(spec.name, shown[spec.id_column], [shown[feed_name(spec, name)] for name in spec.key])
    shown.setdefault("event_type", [spec.name] * len(found))
    return shown
