"""Runs the plugins on events and storage changes that belong to no stored ledger, and writes nothing.

The input is, for example, the result of a simulated transaction, or a contract instance that was fetched from RPC.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
import polars as pl

from lumen_etl.chain.headers import Header
from lumen_etl.errors import PluginError
from lumen_etl.pipeline.batch import Batch
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.pipeline.transform.runner import Constants, newest_rows, run_plugins, without_placeholders
from lumen_etl.store.schema.columns import Column
from lumen_etl.store.schema.kinds import JsonForm
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.xdr.compose import LooseRecord, compose

Row = dict[str, Any]


@dataclass(frozen=True)
class DetachedResult:
    """The input as a batch, with each public table's rows or its plugin's error, by table name."""

    batch: Batch
    tables: dict[str, list[Row]]
    failures: dict[str, PluginError]


def run_detached(catalog: Catalog, constants: Constants, ledger: int, items: Iterable[LooseRecord]) -> DetachedResult:
    """Runs every plugin on the items, as if they were all that is in a ledger of this number that closed just now."""
    batch = Batch.of([compose(Header(ledger, int(time.time())), items)])
    results = run_plugins(list(catalog.appends.values()), batch, constants)
    tables, failures = {}, {}
    for spec in (spec for spec in catalog.specs if not spec.rollup):
        result = results.get(spec.latest_of or spec.name)
        if isinstance(result, PluginError):
            failures[spec.name] = result
        elif result is not None and spec.public:
            tables[spec.name] = json_rows(spec, newest_rows(result, spec.key) if spec.latest_of else result)
    return DetachedResult(batch, tables, failures)


def json_rows(spec: TableSpec, frame: pl.DataFrame, *leading: str) -> list[Row]:
    """Returns the frame's rows in the API's JSON form: the `leading` columns, the contract and the table's columns."""
    rows = (
        without_placeholders(spec, frame).select(*leading, "contract_id", *map(_in_json_form, spec.columns)).to_dicts()
    )
    for name in (column.name for column in spec.columns if column.traits.is_json):
        for row in rows:
            row[name] = row[name] and msgspec.json.decode(row[name])
    return rows


def _in_json_form(column: Column) -> pl.Expr:
    """Returns an expression for the column with amounts as decimal text and bytes as base64."""
    values = pl.col(column.name)
    forms = {JsonForm.DECIMAL: values.cast(pl.String), JsonForm.BASE64: values.bin.encode("base64")}
    return forms.get(column.traits.json_form, values)
