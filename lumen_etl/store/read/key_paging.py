"""Reads a page of a latest table, in the order of some columns that end with its key.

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

SortValues = Sequence[str]  # A row's value in each of an order's columns, as PostgreSQL spells it.

BY_KEY, BY_LEDGER = "key", "ledger"
_MAX_ROWS_PER_STEP = 20_000


class SortOrder(NamedTuple):
    sort: str = BY_KEY
    """`key`, `ledger`, or one of `sortable_columns`."""
    is_descending: bool = False

    def columns(self, spec: TableSpec) -> list[str]:
        leading = {BY_KEY: [], BY_LEDGER: ["ledger", "position"]}.get(self.sort, [self.sort])
        return list(dict.fromkeys([*leading, *spec.key]))


def sortable_columns(spec: TableSpec, *, of_one_contract: bool) -> list[str]:
    """The numbers and times that an index gives the order of."""
    indexes = [index[1:] if of_one_contract and index[0] == "contract_id" else index for index in spec.indexes]
    leaders = {index[0] for index in indexes if index}
    return [column.name for column in spec.columns if column.name in leaders and column.traits.is_sortable]


@dataclass(frozen=True)
class KeyPage:
    rows: list[Row]
    """Each ends with its SortValues."""
    resume_after: SortValues | None


@dataclass(frozen=True)
class KeyPager:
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
        """A filter that matches seldom can end the page early, after SCAN_SECS, with a place to resume after."""
        if self.selection.span.size < 1:
            return KeyPage([], None)
        page = RowBuffer(skipped=offset, can_stop=may_stop_early)
        rows, wanted, started = page.rows, offset + limit + 1, time.monotonic()
        step = 2 * wanted
        while True:
            batch = self._read(columns, after, step, wanted - len(rows))
            found = batch.rows
            page.add([row[:-2] for row in found if row[-2]])
            if len(rows) >= wanted or page.is_full:
                end = offset + page.fitting(limit)
                return KeyPage(rows[offset:end], rows[end - 1][-1])
            if not found or (found[-1][-1] < step and not batch.is_full):
                return KeyPage(rows[offset:], None)
            after, step = found[-1][-3], min(4 * step, _MAX_ROWS_PER_STEP)
            if paging.should_stop(started, can_stop=may_stop_early and len(rows) >= offset):
                return KeyPage(rows[offset:], after)

    def _read(self, columns: str, after: SortValues | None, step: int, count: int) -> RowBuffer:
        """Looks at the next `step` rows that the indexes find. It gives those that match, and the last one in any
        case, each followed by its SortValues, whether it matches, and its number in the step."""
        spec = self.selection.spec
        name, sorted_by = f'"{spec.name}"', self.order.columns(spec)
        indexed, others = self._conditions()
        scope, test = all_of([*indexed, *self._beyond(after)]), all_of(others)
        order = ", ".join(f'{name}."{column}"{" desc" * self.order.is_descending}' for column in sorted_by)
        values = ", ".join(f'{name}."{column}"::text' for column in sorted_by)
        source = readable_rows(spec).as_string() if self.with_instances else f"lumen_rows.{name}"
        query = f"""select ledger, position, {columns}, array[{values}], {test.sql}, "row number"
                    from (select *, row_number() over (order by {order} rows unbounded preceding) as "row number"
                          from {source} as {name} where {scope.sql} order by {order} limit {step:d}) as {name}
                    where {test.sql} or "row number" = {step:d} order by {order} limit {count:d}"""
        try:
            found = RowBuffer()
            found.fetch(self.connection, query, [*test.parameters, *scope.parameters, *test.parameters])
            return found
        except DataError:
            if after is None:
                raise
            raise ArgumentError("after: not a cursor of this list") from None

    def _conditions(self) -> tuple[list[Condition], list[Condition]]:
        """Those that an index serves, and the others."""
        selection, spec = self.selection, self.selection.spec
        conditions = list(selection.conditions)
        if selection.contracts:
            conditions.append(selection.equality("contract_id", sorted(selection.contracts))[0])
        compared, served = {condition.column for condition in conditions}, set()
        for index in (spec.key, *spec.indexes):
            served |= {column for place, column in enumerate(index) if compared.issuperset(index[: place + 1])}
        indexed: list[Condition] = []
        others: list[Condition] = []
        for condition in conditions:
            is_indexed = condition.column in served or condition.bounded_column == self.order.columns(spec)[0]
            (indexed if is_indexed else others).append(condition)
        if selection.span != ALL_LEDGERS:
            (indexed if self.order.sort == BY_LEDGER else others).append(
                Condition("ledger between %s and %s", selection.span)
            )
        if self.order.sort not in (BY_KEY, BY_LEDGER):
            indexed.append(Condition(f'"{self.order.sort}" is not null'))
        return indexed, others

    def _beyond(self, after: SortValues | None) -> list[Condition]:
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
