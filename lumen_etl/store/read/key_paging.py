"""Reads a page of a latest table, which has one row for each key, in the order of some columns that end with the key.

A row's key never changes. So in the order of the key alone, no write moves a row past a reader.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from psycopg.errors import DataError

from lumen_etl.errors import ArgumentError
from lumen_etl.store.coverage.records import ALL_LEDGERS
from lumen_etl.store.interfaces.instance_rows import readable_rows
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.read import paging
from lumen_etl.store.read.fetching import RowBuffer
from lumen_etl.store.read.selection import Condition, Row, Selection, all_of
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.store.schema.view_specs import ViewSpec

SortValues = Sequence[str]  # A row's value in each of an order's columns, as PostgreSQL writes it in text.

BY_KEY, BY_LEDGER = "key", "ledger"
_MAX_ROWS_PER_STEP = 20_000
_SORT_VALUES, _MATCHES, _NUMBER = -3, -2, -1  # The places of the fields that `_read` puts at the end of a row.


class SortOrder(NamedTuple):
    """The order in which a latest table is paged."""

    sort: str = BY_KEY
    """`key`, `ledger`, or one of `sortable_columns`."""
    is_descending: bool = False

    def columns(self, spec: TableSpec) -> list[str]:
        """Returns the columns to sort by. They end with the key's, so that no two rows tie."""
        leading = {BY_KEY: [], BY_LEDGER: ["ledger", "position"]}.get(self.sort, [self.sort])
        return list(dict.fromkeys([*leading, *spec.key]))


def sortable_columns(spec: TableSpec, *, of_one_contract: bool) -> list[str]:
    """Returns the names of the number and time columns that an index gives the order of.

    With `of_one_contract`, a column that follows `contract_id` in an index counts too.
    """
    indexes = [index[1:] if of_one_contract and index[0] == "contract_id" else index for index in spec.indexes]
    leading = {index[0] for index in indexes if index}
    return [column.name for column in spec.columns if column.name in leading and column.traits.is_sortable]


@dataclass(frozen=True)
class KeyPage:
    rows: list[Row]
    """Each row ends with its SortValues."""
    resume_after: SortValues | None
    """The cursor of the next page, or None if there are no more rows."""


@dataclass(frozen=True)
class KeyPager:
    """Reads pages of the selected rows of a latest table, in one order."""

    connection: Connection
    selection: Selection
    order: SortOrder
    with_instances: bool = True
    """Whether instances that were fetched over RPC count as rows."""

    def page(
        self,
        columns: str,
        *,
        limit: int,
        offset: int = 0,
        after: SortValues | None = None,
        may_stop_early: bool = True,
    ) -> KeyPage:
        """Returns up to `limit` matching rows that follow the cursor `after`, after skipping `offset` of them.

        Each row is its ledger, its position, the SQL expressions in `columns` and its SortValues. If `may_stop_early`,
        a page that is too large, or still short after SCAN_SECS because rows match seldom, ends early with a cursor.
        """
        if self.selection.span.size < 1:
            return KeyPage([], None)
        page = RowBuffer(skipped=offset, can_stop=may_stop_early)
        rows, wanted, started = page.rows, offset + limit + 1, time.monotonic()
        step = 2 * wanted
        while True:
            batch = self._read(columns, after, step, wanted - len(rows))
            found = batch.rows
            page.add([row[:_MATCHES] for row in found if row[_MATCHES]])
            if len(rows) >= wanted or page.is_full:
                end = offset + page.page_length(limit)
                return KeyPage(rows[offset:end], rows[end - 1][-1])
            if not found or (found[-1][_NUMBER] < step and not batch.is_full):
                return KeyPage(rows[offset:], None)
            after, step = found[-1][_SORT_VALUES], min(4 * step, _MAX_ROWS_PER_STEP)
            if paging.should_stop(started, can_stop=may_stop_early and len(rows) >= offset):
                return KeyPage(rows[offset:], after)

    def _read(self, columns: str, after: SortValues | None, step: int, count: int) -> RowBuffer:
        """Examines the next `step` rows that the indexes find, and returns up to `count` of those that match.

        The last row examined is returned even if it does not match, so that the next step can start there. Each row
        ends with its SortValues, whether it matches, and its number in the step.
        """
        spec = self.selection.spec
        name, sorted_by = f'"{spec.name}"', self.order.columns(spec)
        indexed, others = self._split_conditions()
        by_index, test = all_of([*indexed, *self._after_cursor(after)]), all_of(others)
        order = ", ".join(f'{name}."{column}"{" desc" * self.order.is_descending}' for column in sorted_by)
        values = ", ".join(f'{name}."{column}"::text' for column in sorted_by)
        source = readable_rows(spec).as_string() if self.with_instances else f"lumen_rows.{name}"
        query = f"""select ledger, position, {columns}, array[{values}], {test.sql}, "row number"
                    from (select *, row_number() over (order by {order} rows unbounded preceding) as "row number"
                          from {source} as {name} where {by_index.sql} order by {order} limit {step:d}) as {name}
                    where {test.sql} or "row number" = {step:d} order by {order} limit {count:d}"""
        try:
            found = RowBuffer()
            found.fetch(self.connection, query, [*test.parameters, *by_index.parameters, *test.parameters])
            return found
        except DataError:
            if after is None:
                raise
            raise ArgumentError("after: not a cursor of this list") from None

    def _split_conditions(self) -> tuple[list[Condition], list[Condition]]:
        """Returns the selection's conditions in two lists: those that an index serves, and the others."""
        selection, spec = self.selection, self.selection.spec
        conditions = list(selection.conditions)
        if selection.contracts:
            conditions.append(selection.equality("contract_id", sorted(selection.contracts))[0])
        compared = {condition.column for condition in conditions}
        # An index serves a column only if every column before it in the index is compared too.
        indexed_columns: set[str] = set()
        for index in (spec.key, *spec.indexes):
            indexed_columns |= {column for place, column in enumerate(index) if compared.issuperset(index[: place + 1])}
        indexed: list[Condition] = []
        others: list[Condition] = []
        for condition in conditions:
            is_indexed = condition.column in indexed_columns or condition.bounded_column == self.order.columns(spec)[0]
            (indexed if is_indexed else others).append(condition)
        if selection.span != ALL_LEDGERS:
            (indexed if self.order.sort == BY_LEDGER else others).append(
                Condition("ledger between %s and %s", selection.span)
            )
        if isinstance(spec, ViewSpec):  # Only PostgreSQL's planner knows which indexes serve a view.
            return [*indexed, *others], []
        if self.order.sort not in (BY_KEY, BY_LEDGER):
            indexed.append(Condition(f'"{self.order.sort}" is not null'))
        return indexed, others

    def _after_cursor(self, after: SortValues | None) -> list[Condition]:
        """Returns the condition that a row follows the cursor, or no condition if there is no cursor."""
        if after is None:
            return []
        spec = self.selection.spec
        if len(after) != len(sorted_by := self.order.columns(spec)):
            raise ArgumentError("after: not a cursor of this list")
        values = dict(zip(sorted_by, after, strict=True))
        if len(values) > 1 and self.selection.contract and values.get("contract_id") == self.selection.contract:
            del values["contract_id"]  # With it, PostgreSQL would start each page at the contract's first row.
        types = {column.name: column.traits.sql_type for column in spec.stored_columns}
        columns = ", ".join(f'"{column}"' for column in values)
        given = ", ".join(f"%s::{types[column]}" for column in values)
        return [Condition(f"({columns}) {'<' if self.order.is_descending else '>'} ({given})", list(values.values()))]
