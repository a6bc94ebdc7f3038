"""Reads pages of any table, and describes the tables. Both need only the table spec that the database holds."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from lumen_api.filters import Filter, fields_of
from lumen_api.filters.fields import FilterField, Operator
from lumen_api.http.errors import BadRequestError
from lumen_api.http.parameters import Paging
from lumen_api.http.replies import ListCoverage, Listing, Row
from lumen_api.queries import call_names, events, latest, views
from lumen_api.queries.completeness import append_coverage, latest_coverage, rollup_coverage
from lumen_api.queries.layouts import layout_of
from lumen_api.reader import Reader
from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.plugin.api import Party
from lumen_etl.plugin.api.page_cursors import KeyCursor, format_cursor
from lumen_etl.store.coverage.scope import EVERY_CONTRACT
from lumen_etl.store.read.paging import RowPage, RowPosition
from lumen_etl.store.read.scanning import Scan, oldest_first
from lumen_etl.store.read.selection import Selection
from lumen_etl.store.schema.tables import CALLS, EVENTS, TableSpec
from lumen_etl.store.schema.view_specs import ViewSpec

_PLAIN_PARAMETERS = frozenset(["limit", "after"])
_FILTER_BYTES = 3_000
_NO_ROWS = Listing([], None, ListCoverage(None, is_complete=False))


def title_of(spec: TableSpec) -> str:
    """Returns the table's name as a class would have it, such as `StorageChanges`."""
    return spec.name.title().replace("_", "")


def filter_of(spec: TableSpec, contract: str | None, paging: Paging, party: Party | None = None) -> Filter:
    """Returns one filter for all that the request asks of the rows: its filters, bounds, contract and party."""
    row_filter = Filter(
        spec,
        paging.column_filters,
        contract=contract,
        other_names=type(paging).model_fields if paging.column_filters else (),
    )
    for column, operator, bound in (
        ("ledger", Operator.AT_LEAST, paging.from_ledger),
        ("ledger", Operator.AT_MOST, paging.to_ledger),
        ("ledger_closed_at", Operator.AT_LEAST, paging.since),
        ("ledger_closed_at", Operator.AT_MOST, paging.until),
    ):
        if bound is not None:
            row_filter.require_bound(FilterField(operator, fields_of(spec)[column].column), bound)
    if party:
        row_filter.require_party(*party)
    return row_filter


def is_plain(paging: Paging) -> bool:
    """Returns whether the request is for a page in the default order and without filters."""
    return paging.model_fields_set <= _PLAIN_PARAMETERS


def _plain_filter(reader: Reader, spec: TableSpec, contract: str | None) -> Filter:
    reader.add_cached_bytes(_FILTER_BYTES)
    return Filter(spec, contract=contract)


def rows(
    reader: Reader,
    table: str,
    contract: str | None,
    paging: Paging,
    *,
    party: Party | None = None,
    may_stop_early: bool = True,
) -> Listing:
    """Returns a page of a table, for one contract or for all. A table that is not created yet has no rows.

    With `may_stop_early`, a search that takes long returns a short page and a cursor to go on from.
    """
    if (spec := reader.tables().get(table)) is None:
        return _NO_ROWS
    if is_plain(paging) and not (party or spec.latest_of or isinstance(spec, ViewSpec)):
        row_filter = reader.cached(("plain filter", table, contract), lambda: _plain_filter(reader, spec, contract))
        selection = row_filter.search  # The pager does not change it, so it needs no copy.
    else:
        row_filter = filter_of(spec, contract, paging, party)
        selection = selection_of(reader, row_filter)
    # Coverage is read before the rows, so that it never claims more than they hold.
    if isinstance(spec, ViewSpec):
        return views.page(reader, row_filter, selection, paging)
    if spec.rollup:
        return latest.page(reader, selection, paging, layout_of(reader, spec), rollup_coverage(reader, row_filter))
    if spec.latest_of:
        coverage = latest_coverage(reader, row_filter, since=selection.span.first)
        return latest.page(reader, selection, paging, layout_of(reader, spec), coverage)
    reader.status(spec)  # This caches the coverage.
    if isinstance(after := paging.after, KeyCursor):
        raise BadRequestError("after: not a cursor of this list")
    if paging.sort not in (None, "ledger"):
        raise BadRequestError(f"sort: {table} is sorted by ledger; only a latest table can be sorted otherwise")
    page, span = _append_page(reader, selection, paging, after, may_stop_early=may_stop_early)
    coverage = append_coverage(reader, row_filter, span)
    return Listing(
        events.serialize(reader, page.rows) if table == EVENTS.name else serialize(reader, spec, page.rows),
        page.resume_at and format_cursor(page.resume_at),
        coverage,
        cursors=partial(_cursors, page, after),
    )


def serialize(reader: Reader, spec: TableSpec, found: Sequence[tuple[Any, ...]]) -> list[Row]:
    """Turns stored rows of an append table other than `events` into the API's rows."""
    shown = layout_of(reader, spec).rows(found)
    if spec == CALLS:
        call_names.add_names(reader, shown)
    return shown


def selection_of(reader: Reader, row_filter: Filter) -> Selection:
    """Returns the selection of the filter's rows. It must be read with the select list that `columns_of` gives."""
    selection = row_filter.selection(reader.connection)
    if row_filter.params:
        events.filter_by_params(reader, selection, row_filter)
    return selection


def columns_of(reader: Reader, spec: TableSpec) -> str:
    """Returns the SQL select list of the table's rows."""
    return events.COLUMNS if spec.name == EVENTS.name else layout_of(reader, spec).sql


def _append_page(
    reader: Reader, selection: Selection, paging: Paging, after: RowPosition | None, *, may_stop_early: bool
) -> tuple[RowPage, Span]:
    """Returns a page of an append table, and the ledgers that were searched for it."""
    columns, (first, last) = columns_of(reader, selection.spec), selection.span
    limit, offset = paging.limit, paging.offset
    if paging.order == "asc":
        scan = Scan(reader.connection, reader.database.segment_ledgers, selection.spec, columns, [selection])
        page = oldest_first(scan, limit=limit, offset=offset, after=after, may_stop_early=may_stop_early)
        return page, Span(
            max(first, after.ledger) if after else first, page.resume_at.ledger if page.resume_at else last
        )
    page = reader.pager.page(
        selection, columns, limit=limit, offset=offset, before=after, may_stop_early=may_stop_early
    )
    return page, Span(page.resume_at.ledger if page.resume_at else first, min(last, after.ledger) if after else last)


def _cursors(page: RowPage, after: RowPosition | None) -> list[str]:
    """Returns the cursor after each row. One among the rows of a single event also counts those already given."""
    positions = [row[:2] for row in page.rows]
    following = [*positions[1:], page.resume_at[:2] if page.resume_at and page.resume_at.served else None]
    cursors, served = [], after.served if after and positions and positions[0] == after[:2] else 0
    for position, upcoming in zip(positions, following, strict=False):
        served = served + 1 if upcoming == position else 0
        cursors.append(format_cursor(RowPosition(position[0], position[1], served)))
    return cursors


def describe_tables(reader: Reader) -> list[Row]:
    """Returns each table's columns, version and coverage."""
    return [_describe_table(reader, spec) for spec in reader.tables().values()]


def _describe_table(reader: Reader, spec: TableSpec) -> Row:
    """Returns a table's entry in the list of tables: its columns, its version and the ledgers that it holds."""
    status = reader.status(spec)
    current = [entry for entry in status.coverage.entries if entry.version == spec.code_version]
    contracts = dict.fromkeys(entry.contract for entry in current)
    return {
        "name": spec.name,
        "description": spec.description,
        "kind": _kind_of(spec),
        "version": spec.code_version,
        "key": _shown_key(spec),
        "columns": [
            {"name": column.name, "type": column.kind, "description": column.description}
            for column in spec.view_columns
            if column.name not in ("position", "created_at")
        ],
        "coverage": [
            {
                "contract_id": None if contract == EVERY_CONTRACT else str(contract),
                "ranges": shown_ranges(Ranges.union(e.ledgers for e in current if e.contract == contract)),
            }
            for contract in contracts
        ],
        "gaps": shown_ranges(status.gaps),
        "skipped": shown_ranges(status.states.skipped),
        "holes": shown_ranges(status.holes),
    }


def _shown_key(spec: TableSpec) -> list[str]:
    """Returns the key's columns as rows have them. A row has no `position`, but its id holds that and its ledger."""
    if "position" not in spec.key:
        return list(spec.key)
    return [spec.id_column if name == "position" else name for name in spec.key if name != "ledger"]


def _kind_of(spec: TableSpec) -> str:
    if isinstance(spec, ViewSpec):
        return "view"
    return "rollup" if spec.rollup else "latest" if spec.latest_of else "append"


def shown_ranges(ranges: Iterable[Span]) -> list[Row]:
    return [{"from_ledger": span.first, "to_ledger": span.last} for span in ranges]
