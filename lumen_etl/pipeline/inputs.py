"""Cuts a batch to the frames that a plugin's function takes."""

from collections.abc import Iterable
from functools import cached_property

import polars as pl

from lumen_etl.pipeline.batch import OP_INDEX, OPERATION_ID, TX_INDEX, Batch
from lumen_etl.plugin.tables import Rule
from lumen_etl.store.tables import CHANGES, EVENTS
from lumen_etl.xdr.identifiers import row_ids


class Inputs:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    @cached_property
    def _by_name(self) -> dict[str | None, pl.Series]:
        """Most functions want a few rare events, and should not each pay for a pass over them all."""
        numbered = self._batch.events.with_row_index().filter("wanted").group_by("event_name").agg("index")
        return dict(zip(numbered["event_name"], numbered["index"], strict=True))

    @cached_property
    def _changes(self) -> pl.DataFrame:
        return _with_ids(self._batch.changes.filter("wanted"), CHANGES.id_column)

    def anchor(self, name: str, rule: Rule) -> pl.DataFrame:
        if name == "changes":
            frame = self._changes
        elif rule.event_names:
            rows = [self._by_name[name] for name in set(rule.event_names) if name in self._by_name]
            frame = _with_ids(self._batch.events[pl.concat(rows).sort()], "event_id") if rows else self._no_events
        else:
            frame = _with_ids(self._batch.events.filter("wanted"), EVENTS.id_column)
        return frame.filter(pl.col("contract_id").is_in(rule.contracts)) if rule.contracts else frame

    @cached_property
    def _no_events(self) -> pl.DataFrame:
        return _with_ids(self._batch.events.clear(), EVENTS.id_column)

    @cached_property
    def _operations(self) -> dict[str, tuple[pl.DataFrame, pl.Series, str]]:
        raw = {"operation_events": (self._batch.events, EVENTS), "operation_changes": (self._batch.changes, CHANGES)}
        return {
            name: (rows, rows.select(OPERATION_ID).to_series(), spec.id_column) for name, (rows, spec) in raw.items()
        }

    def in_operations(self, name: str, anchors: Iterable[pl.DataFrame]) -> pl.DataFrame:
        matched = pl.concat(frame.select(operation=OPERATION_ID) for frame in anchors)["operation"]
        rows, operations, id_column = self._operations[name]
        return _with_ids(rows.filter(operations.is_in(matched.implode())), id_column)


def _with_ids(frame: pl.DataFrame, id_column: str) -> pl.DataFrame:
    return frame.drop("wanted").with_columns(row_ids(frame["ledger"], frame["position"]).alias(id_column))


def for_authors(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(
        pl.col("tx_hash").bin.encode("hex"), tx_index=TX_INDEX, op_index=OP_INDEX, operation_id=OPERATION_ID
    )
