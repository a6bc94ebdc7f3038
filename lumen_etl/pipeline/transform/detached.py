"""Runs the plugins on events and changes that belong to no stored ledger. Nothing is written."""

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
from lumen_etl.pipeline.transform.runner import Constants, newest_rows, run_plugins
from lumen_etl.store.schema.columns import Column
from lumen_etl.store.schema.kinds import JsonForm
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.xdr.compose import Loose, compose

Row = dict[str, Any]


@dataclass(frozen=True)
class DetachedResult:
    batch: Batch
    tables: dict[str, list[Row]]
    failures: dict[str, PluginError]


def run_detached(catalog: Catalog, constants: Constants, ledger: int, items: Iterable[Loose]) -> DetachedResult:
    batch = Batch.of([compose(Header(ledger, int(time.time())), items)])
    results = run_plugins(list(catalog.appends.values()), batch, constants)
    tables, failures = {}, {}
    for spec in catalog.specs:
        result = results.get(spec.latest_of or spec.name)
        if isinstance(result, PluginError):
            failures[spec.name] = result
        elif result is not None and spec.public:
            tables[spec.name] = json_rows(spec, newest_rows(result, spec.key) if spec.latest_of else result)
    return DetachedResult(batch, tables, failures)


def json_rows(spec: TableSpec, frame: pl.DataFrame, *leading: str) -> list[Row]:
    """The contract and the table's own columns, spelled as the API spells them."""
    rows = frame.select(*leading, "contract_id", *map(_spelled, spec.columns)).to_dicts()
    for name in (column.name for column in spec.columns if column.traits.is_json):
        for row in rows:
            row[name] = row[name] and msgspec.json.decode(row[name])
    return rows


def _spelled(column: Column) -> pl.Expr:
    values = pl.col(column.name)
    forms = {JsonForm.DECIMAL: values.cast(pl.String), JsonForm.BASE64: values.bin.encode("base64")}
    return forms.get(column.traits.json_form, values)
