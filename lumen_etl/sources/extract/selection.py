"""Picks from an extract's rows those that the scanner would have kept of a lake, and groups them into batches."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import polars as pl

from lumen_etl.chain.headers import Header
from lumen_etl.sources.base import DecodedLedgers
from lumen_etl.sources.extract import layout
from lumen_etl.sources.extract.layout import CHANGES, EVENTS, LEDGERS, TOUCHED, TRANSACTIONS, WASM
from lumen_etl.sources.operations import OPERATION_ID

BATCH_ROWS = 150_000
"""About this many rows of all tables make a batch."""


def select_contracts(frames: Mapping[str, pl.DataFrame], contracts: frozenset[str]) -> dict[str, pl.DataFrame]:
    """Returns the rows that a filter for these contracts keeps, by table. An empty set keeps all of them.

    Events and storage changes get the column `wanted`, which is false for other contracts' rows in the same operations.
    """
    kept, wanted = dict(frames), pl.Series(list(contracts), dtype=pl.String).implode()
    is_wanted = pl.col("contract_id").is_in(wanted) if contracts else pl.lit(True)
    for table in (EVENTS, CHANGES):
        kept[table] = kept[table].with_columns(wanted=is_wanted)
    if contracts:
        operations = pl.concat(kept[table].filter("wanted").select(id=OPERATION_ID) for table in (EVENTS, CHANGES))
        conditions = {
            **dict.fromkeys((EVENTS, CHANGES), pl.col("wanted") | OPERATION_ID.is_in(operations["id"].implode())),
            TRANSACTIONS: pl.col(TOUCHED).list.eval(pl.element().is_in(wanted)).list.any(),
            layout.LIFETIME_CHANGES: is_wanted | (pl.col("contract_id") == ""),  # Any contract may run any WASM.
        }
        for table in kept.keys() - {LEDGERS, WASM}:
            is_about = pl.any_horizontal(pl.col(name).is_in(wanted) for name in layout.contract_columns(table))
            kept[table] = kept[table].filter(conditions.get(table, is_about))
    fee_account = pl.coalesce("fee_account", "source_account")  # A file has it only where the two differ.
    kept[TRANSACTIONS] = kept[TRANSACTIONS].drop(TOUCHED).with_columns(fee_account)
    return kept


def in_batches(headers: Sequence[Header], frames: Mapping[str, pl.DataFrame]) -> Iterator[DecodedLedgers]:
    """Yields these consecutive ledgers in batches, each with its rows in chain order."""
    first = headers[0].sequence
    offsets = np.concatenate([frame["ledger"].to_numpy() for frame in frames.values()]) - first
    rows = np.bincount(offsets, minlength=len(headers))
    _, starts = np.unique((np.cumsum(rows) - rows) // BATCH_ROWS, return_index=True)
    for start, end in zip(starts.tolist(), [*starts[1:].tolist(), len(headers)], strict=True):
        is_inside = pl.col("ledger").is_between(first + start, first + end - 1)
        inside = {table: frame.filter(is_inside) if len(starts) > 1 else frame for table, frame in frames.items()}
        wasms = inside.pop(WASM)["code"].to_list()
        ordered = {table: frame.sort("ledger", "position") for table, frame in inside.items()}
        yield DecodedLedgers(headers[start:end], ordered, wasms)
