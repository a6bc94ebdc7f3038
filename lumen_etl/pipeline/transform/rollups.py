"""Computes a rollup's totals for some ledgers alone, without storing them. Tests, previews and `read` use this."""

from collections.abc import Sequence

import polars as pl

from lumen_etl.errors import PluginError
from lumen_etl.pipeline.batch import Batch
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.pipeline.transform.detached import Row, json_rows
from lumen_etl.pipeline.transform.runner import Constants, run_plugins
from lumen_etl.store.rollups.aggregation import Aggregator
from lumen_etl.store.schema.tables import RAW_TABLES


def totals_of_batch(catalog: Catalog, name: str, batch: Batch, constants: Constants) -> pl.DataFrame:
    """Returns a rollup's totals of the batch, in the order of its key. Raises PluginError if a plugin fails."""
    rollup = catalog.rollups[name]
    source = rollup.source.name
    if rollup.source in RAW_TABLES:
        frames = batch.raw_rows()
    elif isinstance(rows := run_plugins(catalog.needed_for([source]), batch, constants)[source], PluginError):
        raise rows
    else:
        frames = {source: rows}
    return rollup.count(frames, by_contract=False).sort(rollup.spec.key)


def totals_as_json(rollup: Aggregator, batches: Sequence[pl.DataFrame]) -> list[Row]:
    """Merges the totals of batches that do not overlap, and returns each one's key and measures in the API's form."""
    if not batches:
        return []
    rows = json_rows(rollup.spec, rollup.merge(batches, by_contract=False).sort(rollup.spec.key))
    hidden = () if "contract_id" in rollup.spec.key else ("contract_id",)
    return [{name: value for name, value in row.items() if name not in hidden} for row in rows]
