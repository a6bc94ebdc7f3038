"""Defines `view`, with which a plugin declares a table that is a SQL query over other tables.

A view stores nothing, so its rows can join ledgers and use what was learned later. PostgreSQL computes them when read.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from lumen_etl.plugin.rollups import Rollup
from lumen_etl.plugin.tables import AppendTable, LatestTable, Names, as_names
from lumen_etl.store.schema.columns import Column


@dataclass(frozen=True)
class View:
    """A view as a plugin declared it. `view` makes one, and explains its fields."""

    name: str
    sql: str
    of: tuple[str, ...]
    columns: tuple[Column, ...]
    key: tuple[str, ...]
    description: str
    version: int
    declared_sources: "tuple[AppendTable | LatestTable | Rollup | View, ...]"
    """Those tables of `of` that were given as declarations, and not by name."""


Source = AppendTable | LatestTable | Rollup | View | str


def view(
    name: str,
    sql: str,
    *,
    of: Source | Sequence[Source],
    columns: Sequence[Column],
    key: Names = ("ledger", "position"),
    description: str = "",
    version: int = 1,
) -> View:
    """Declares a table whose rows are those of `sql`, which is one SELECT over the tables that `of` gives or names.

    The query must select the `columns` and `ledger`. It may also select `position`, `ledger_closed_at`, `contract_id`
    and `tx_hash`, and any other column is ignored. `key` names the columns that tell the rows apart, in the order in
    which the API lists them. Rows with a null in the key are left out.

    A row's id is of the same kind as those of the first table in `of`. A process cannot replace a view that has a
    higher `version` than its own.
    """
    sources = of if isinstance(of, Sequence) and not isinstance(of, str) else [of]
    names = tuple(dict.fromkeys(source if isinstance(source, str) else source.name for source in sources))
    declared = tuple(source for source in sources if not isinstance(source, str))
    described = description or f"A view of {', '.join(names)}."
    return View(name, sql, names, tuple(columns), as_names(key), described, version, declared)
