"""Lets a plugin's author test a table without a database."""

from collections.abc import Iterable
from typing import Any

import polars as pl
from stellar_sdk import xdr

from lumen_etl.config.settings import Settings
from lumen_etl.errors import PluginError
from lumen_etl.pipeline.batch import Batch
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.pipeline.plugins.discovery import load_plugins
from lumen_etl.pipeline.raw_inputs import DETAIL_INPUTS
from lumen_etl.pipeline.transform.boundaries import BOUNDARY_ADVICE
from lumen_etl.pipeline.transform.detached import json_rows
from lumen_etl.pipeline.transform.rollups import totals_as_json, totals_of_batch
from lumen_etl.pipeline.transform.runner import Constants, newest_rows, run_plugins
from lumen_etl.plugin.rollups import Rollup
from lumen_etl.plugin.tables import AppendTable, Extension, LatestTable
from lumen_etl.plugin.views import View
from lumen_etl.store.schema.kinds import ColumnKind
from lumen_etl.store.schema.tables import DETAIL_TABLES, TableSpec
from lumen_etl.testing.chain import Chain, Ledgers
from lumen_etl.testing.transactions import Action, Transaction
from lumen_etl.testing.view_rows import rows_of_view
from lumen_etl.xdr.scan import Scanner

Declaration = AppendTable | LatestTable | Rollup | View | Extension
Row = dict[str, Any]


def rows_of(
    table: Declaration | str, *given: Transaction | Action | xdr.LedgerKey | Ledgers, also: Iterable[Declaration] = ()
) -> list[Row]:
    """Returns the rows that a table gets from a chain, or from events and transactions, each in a ledger of its own.

    `table` can also name a detail table, such as `calls`. A row has `contract_id` and the table's stored columns, with
    amounts as ints. Installed plugins are loaded too, and `also` adds what is not installed. Raises AssertionError if
    the rows differ between two runs, or depend on how ledgers are grouped into batches.

    A view is computed by a temporary PostgreSQL server, which takes a few seconds.
    """
    chain = _as_chain(given)
    uninstalled = [*also, *([] if isinstance(table, str) else [table])]
    for item in uninstalled:  # The list grows as this goes, which also brings in the sources of views under a view.
        uninstalled += item.declared_sources if isinstance(item, View) else ()
    uninstalled += [item.of for item in uninstalled if isinstance(item, LatestTable)]
    uninstalled += [item.of for item in uninstalled if isinstance(item, Rollup) and not isinstance(item.of, str)]
    installed = [item for plugin in load_plugins() for item in plugin.declarations]
    catalog = Catalog(
        {
            (item.of if isinstance(item, Extension) else "", item.name): item for item in (*installed, *uninstalled)
        }.values()
    )
    name = table if isinstance(table, str) else table.of if isinstance(table, Extension) else table.name
    if name not in DETAIL_INPUTS:
        catalog.select([name])  # This refuses an unknown name.
    if name in catalog.views:
        return _as_written(catalog.views[name], rows_of_view(catalog, name, chain))
    spec = next(spec for spec in catalog.specs if spec.name == name)
    constants = Constants(chain.network, Settings.model_construct())
    ledgers = list(map(Scanner(network=chain.network).scan_one, map(chain.meta, range(chain.first, chain.latest + 1))))

    def totals(batch_size: int) -> list[Row]:
        batches = (Batch.of(ledgers[start : start + batch_size]) for start in range(0, len(ledgers), batch_size))
        return totals_as_json(
            catalog.rollups[name], [totals_of_batch(catalog, name, each, constants) for each in batches]
        )

    def rows(batch_size: int) -> list[Row]:
        if spec.rollup:
            return totals(batch_size)
        frames = []
        result: pl.DataFrame | PluginError
        for start in range(0, len(ledgers), batch_size):
            batch, base = Batch.of(ledgers[start : start + batch_size]), spec.latest_of or name
            if spec in DETAIL_TABLES:
                result = batch.details[name].with_columns(pl.lit(None).alias(spec.id_column))
            else:
                result = run_plugins(catalog.needed_for([base]), batch, constants)[base]
            if isinstance(result, PluginError):
                raise result
            frames.append(result)
        frame = pl.concat(frames, how="diagonal_relaxed")
        return json_rows(spec, newest_rows(frame, spec.key) if spec.latest_of else frame, spec.id_column)

    expected = rows(len(ledgers))
    _require_same(expected, rows(len(ledgers)), f"{name} is not deterministic: a second run gave other rows")
    for size in sorted({1, 2} & set(range(len(ledgers)))):
        _require_same(expected, rows(size), f"{name} depends on batch boundaries. {BOUNDARY_ADVICE}")
    return _as_written(spec, expected)


def _as_written(spec: TableSpec, rows: list[Row]) -> list[Row]:
    """Returns the rows as a test would write them: without their ids, and with amounts as ints."""
    amounts = {column.name for column in spec.columns if column.kind == ColumnKind.AMOUNT}
    return [{k: int(v) if v and k in amounts else v for k, v in row.items() if k != spec.id_column} for row in rows]


def _as_chain(given: tuple[Any, ...]) -> Ledgers:
    """Returns the chain that was given, or else makes one with a ledger for each item."""
    if len(given) == 1 and hasattr(given[0], "latest"):
        return given[0]  # type: ignore[no-any-return]
    chain = Chain()
    for item in given:
        chain.close(item)
    chain.close_empty(not given)
    return chain


def _require_same(expected: list[Row], found: list[Row], problem: str) -> None:
    """Raises AssertionError with the problem and the first pair of rows that differ, if there is one."""
    if repr(expected) != repr(found):  # Unlike ==, this takes NaN for NaN.
        pairs = zip([*expected, None], [*found, None], strict=False)
        raise AssertionError("{}\n  {}\n  {}".format(problem, *next(p for p in pairs if repr(p[0]) != repr(p[1]))))
