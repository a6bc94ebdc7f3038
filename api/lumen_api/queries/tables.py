"""Pages of any table, from its declaration alone."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Annotated, Any

import msgspec
from pydantic import Field, create_model

from lumen_api.parameters import Paging, Time, format_cursor
from lumen_api.reader import Reader
from lumen_api.replies import Extent, Listing, Row
from lumen_etl.positions import format_id
from lumen_etl.ranges import Ranges, Span
from lumen_etl.store import chain
from lumen_etl.store.ddl import column_value
from lumen_etl.store.paging import Page, Selection
from lumen_etl.store.schema import shown_columns
from lumen_etl.store.scope import EVERY_CONTRACT
from lumen_etl.store.tables import Kind, TableSpec

NOTHING = Listing([], None, Extent(None, is_complete=False))
FILTER_TYPES: dict[Kind, Any] = {
    Kind.TEXT: str,
    Kind.ADDRESS: str,
    Kind.AMOUNT: Annotated[int, Field(gt=-(10**200), lt=10**200)],
    Kind.INTEGER: Annotated[int, Field(ge=-(2**63), lt=2**63)],
    Kind.BOOLEAN: bool,
    Kind.TIMESTAMP: Time,
}
_AS_TEXT = (Kind.AMOUNT, Kind.JSON, Kind.DECODED)


@lru_cache(maxsize=256)
def filters_of(spec: TableSpec) -> type[Paging]:
    """Paging, and a filter for each column that can be compared."""
    fields: dict[str, Any] = {
        f"by_{column.name}": (FILTER_TYPES[column.kind] | None, Field(None, alias=column.name))
        for column in spec.own_columns
        if column.kind in FILTER_TYPES and column.name not in Paging.model_fields
    }
    return create_model(f"{title_of(spec)}Filters", __base__=Paging, **fields)


def title_of(spec: TableSpec) -> str:
    return spec.name.title().replace("_", "")


class Layout:
    """How a table's rows are selected and spelled."""

    def __init__(self, spec: TableSpec, *extra: str) -> None:
        columns = spec.own_columns
        self.sql = ", ".join(
            ["contract_id, ledger_closed_at, encode(tx_hash, 'hex')", *extra]
            + [column_value(spec, c.name).as_string() + "::text" * (c.kind in _AS_TEXT) for c in columns]
        )
        self._id = spec.id_column
        self._names = (
            "ledger",
            self._id,
            "contract_id",
            "ledger_closed_at",
            "tx_hash",
            *extra,
            *(c.name for c in columns),
        )
        self._json = [column.name for column in columns if column.kind in (Kind.JSON, Kind.DECODED)]

    def rows(self, found: Sequence[tuple[Any, ...]]) -> list[Row]:
        rows: list[Row] = list(map(dict, map(zip, repeat(self._names), found)))
        for row, values in zip(rows, found, strict=True):
            row[self._id] = format_id(values[0], values[1])
        for name in self._json:
            for row in rows:
                row[name] = row[name] and msgspec.Raw(row[name])
        return rows


def layout_of(reader: Reader, spec: TableSpec, *extra: str) -> Layout:
    return reader.remembered(("layout", spec.name, extra), lambda: Layout(spec, *extra))


def select(reader: Reader, spec: TableSpec, contract: str | None, filters: Paging) -> Selection:
    selection = Selection(spec, contract)
    selection.narrow(filters.from_ledger, filters.to_ledger)
    if filters.since or filters.until:
        selection.narrow(*chain.ledgers_between(reader.connection, filters.since, filters.until))
    for name in filters.model_fields_set:
        if name.startswith("by_") and (value := getattr(filters, name)) is not None:
            if any(lookup.name == name[3:] for lookup in spec.lookups):
                selection.require(f"{column_value(spec, name[3:]).as_string()} = %s", value)
            else:
                selection.require_equal([name[3:]], value)
    return selection


def listed(
    reader: Reader,
    selection: Selection,
    filters: Paging,
    columns: str,
    spell: Callable[[list[Any]], list[Row]],
    *,
    may_stop_early: bool = True,
) -> Listing:
    name, contract = selection.spec.name, selection.contract
    reader.covered(
        selection.spec, contract
    )  # Coverage is read before the rows, so that it never claims more than they hold.
    page: Page = reader.pager.page(
        selection,
        columns,
        limit=filters.limit,
        offset=filters.offset,
        before=filters.after,
        may_stop_early=may_stop_early,
    )
    span = Span(
        page.resume_at.ledger if page.resume_at else selection.span.first,
        min(selection.span.last, filters.after.ledger) if filters.after else selection.span.last,
    )
    bounded = bool(page.resume_at or filters.since) or filters.from_ledger is not None
    extent = reader.extent(name, contract, span, bounded_below=bounded)
    return Listing(spell(page.rows), format_cursor(page.resume_at), extent)


def rows(
    reader: Reader,
    table: str,
    contract: str | None,
    filters: Paging,
    *,
    party: tuple[Sequence[str], str] | None = None,
    may_stop_early: bool = True,
) -> Listing:
    """`party` is some columns, and an address that one of them must hold."""
    if (spec := reader.tables.get(table)) is None:  # Nothing has been indexed yet.
        return NOTHING
    selection, layout = select(reader, spec, contract, filters), layout_of(reader, spec)
    if party:
        selection.require_equal(*party)
    return listed(reader, selection, filters, layout.sql, layout.rows, may_stop_early=may_stop_early)


def described(reader: Reader) -> list[Row]:
    """Each table's columns, version and coverage."""
    return [_described(reader, spec) for spec in reader.tables.values()]


def _described(reader: Reader, spec: TableSpec) -> Row:
    standing = reader.standing(spec)
    current = [entry for entry in standing.coverage.entries if entry.version == spec.code_version]
    contracts = dict.fromkeys(entry.contract for entry in current)
    return {
        "name": spec.name,
        "description": spec.description,
        "kind": "latest" if spec.latest_of else "append",
        "version": spec.code_version,
        "key": spec.key,
        "columns": [
            {"name": column.name, "type": column.kind, "description": column.description}
            for column in shown_columns(spec)
            if column.name not in ("position", "created_at")
        ],
        "coverage": [
            {
                "contract_id": None if contract == EVERY_CONTRACT else contract,
                "ranges": shown_ranges(Ranges.union(e.ledgers for e in current if e.contract == contract)),
            }
            for contract in contracts
        ],
        "gaps": shown_ranges(standing.gaps),
        "skipped": shown_ranges(standing.states.skipped),
        "holes": shown_ranges(standing.holes),
    }


def shown_ranges(ranges: Iterable[Span]) -> list[Row]:
    return [{"from_ledger": span.first, "to_ledger": span.last} for span in ranges]
