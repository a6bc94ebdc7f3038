"""Lists the raw inputs: the frames that a plugin's function can name as parameters, each stored in one raw table.

Plugins' validation, their input frames and rebuilds from the database all work from `RAW_INPUTS`.
"""

from collections.abc import Collection
from dataclasses import dataclass

import polars as pl

from lumen_etl.plugin.tables import Rule
from lumen_etl.store.postgres.wire import polars_type
from lumen_etl.store.schema import tables
from lumen_etl.store.schema.columns import ORIGIN, Column
from lumen_etl.store.schema.kinds import ColumnKind
from lumen_etl.store.schema.tables import TableSpec


@dataclass(frozen=True)
class RawInput:
    """One frame that plugins can take, and where it is stored."""

    name: str
    """The parameter's name."""
    table: TableSpec
    columns: tuple[Column, ...]
    """The frame's stored columns, after those that every table has."""
    context: TableSpec | None = None
    """The table of what other contracts did in the same operations. With one, there is an input `operation_<name>`."""
    contract_columns: tuple[str, ...] = ("contract_id",)
    """The columns that say which contracts a row is about."""

    @property
    def empty_frame(self) -> pl.DataFrame:
        return self.typed(pl.DataFrame(schema={c.name: polars_type(c.kind) for c in (*ORIGIN, *self.columns)}))

    def typed(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Returns the input's columns of these rows, in order, and with amounts as the ledger's 64-bit integers."""
        amounts = {column.name: pl.Int64() for column in self.columns if column.kind == ColumnKind.AMOUNT}
        rows = rows[[column.name for column in (*ORIGIN, *self.columns)]]
        return rows.cast(amounts) if amounts else rows  # type: ignore[arg-type]

    def is_about(self, contracts: Collection[str]) -> pl.Expr:
        """Returns an expression that is true for the rows that concern any of these contracts."""
        keeps_unowned = self.table in (tables.LEDGERS, tables.LIFETIME_CHANGES)  # A ledger, or WASM, concerns them all.
        values = [*contracts, ""] if keeps_unowned else list(contracts)
        return pl.any_horizontal(pl.col(name).is_in(values) for name in self.contract_columns)


def _detail(table: TableSpec, *contract_columns: str) -> RawInput:
    return RawInput(table.name, table, table.columns, contract_columns=contract_columns or ("contract_id",))


RAW_INPUTS = {
    raw.name: raw
    for raw in (
        RawInput("events", tables.EVENTS, tables.RAW_EVENT_COLUMNS, tables.EVENT_CONTEXT),
        RawInput("changes", tables.CHANGES, tables.RAW_CHANGE_COLUMNS, tables.CHANGE_CONTEXT),
        _detail(tables.TRANSACTIONS),
        _detail(tables.CALLS),
        _detail(tables.TRADES, "sell_token", "buy_token"),
        _detail(tables.LEDGERS),
        _detail(tables.ACCOUNT_CHANGES),
        _detail(tables.LIFETIME_CHANGES),
    )
}
DETAIL_INPUTS = frozenset(table.name for table in tables.DETAIL_TABLES)
OPERATION_INPUTS = {f"operation_{name}": raw for name, raw in RAW_INPUTS.items() if raw.context}
"""The inputs that give whole operations, each with the raw input that its rows are from."""


def optional_details(rule: Rule) -> frozenset[str]:
    """Returns the inputs that a plugin's function can do without. Only a detail table can be one."""
    return DETAIL_INPUTS.intersection(rule.optional_inputs)
