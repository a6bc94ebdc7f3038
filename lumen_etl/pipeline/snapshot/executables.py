"""Finds which code each contract runs in a checkpoint's entries.

An *executable* names some code, as `contracts.timeline` writes it. Its *subject* is a contract, or a reference: a
storage entry through which one contract chooses the code of others.
"""

import polars as pl

from lumen_etl.contracts.timeline import executable_of
from lumen_etl.pipeline.interfaces.observations import reference_writes
from lumen_etl.plugin.values import key
from lumen_etl.sources.archive import EntryBatch
from lumen_etl.xdr import navigate

SCHEMA = pl.Schema({"subject": pl.String(), "ledger": pl.Int64(), "executable": pl.String()})


def executables_in(batch: EntryBatch, contracts: frozenset[str]) -> pl.DataFrame:
    """Returns each subject's executable, with the last ledger that changed its entry. No contracts means all."""
    entries = batch.changes.drop_nulls("value").vstack(batch.archived)
    if contracts:
        entries = entries.filter(pl.col("contract_id").is_in(contracts))
    instances = entries.filter(key().is_instance_key())
    places = instances.select("contract_id", "ledger").iter_rows()
    executables = navigate.instance_executable(instances["value"])
    rows = [(*place, executable_of(xdr)) for place, xdr in zip(places, executables, strict=True) if xdr]
    rows += [(subject, moment >> 32, change.after) for (subject, moment), change in reference_writes(entries).items()]
    return pl.DataFrame(rows, SCHEMA, orient="row")
