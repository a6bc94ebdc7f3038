"""Cuts a batch to the frames that a plugin's function takes."""

from collections.abc import Iterable
from functools import cached_property

import polars as pl

from lumen_etl.pipeline.batch import OP_INDEX, OPERATION_ID, TX_INDEX, Batch
from lumen_etl.plugin.tables import Rule
from lumen_etl.store.schema.tables import CHANGES, EVENTS
from lumen_etl.xdr.identifiers import row_ids


class Anchor:
    """Rows from which a function's own rows come."""

    def __init__(self, rows: pl.DataFrame) -> None:
        self.rows = rows

    @cached_property
    def for_authors(self) -> pl.DataFrame:
        return _for_authors(self.rows)


class Inputs:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._anchors: dict[object, Anchor] = {}

    @cached_property
    def _by_name(self) -> dict[str | None, pl.Series]:
        """Most functions want a few rare events, and should not each pay for a pass over them all."""
        numbered = self._batch.events.with_row_index().filter("wanted").group_by("event_name").agg("index")
        return dict(zip(numbered["event_name"], numbered["index"], strict=True))

    def anchor(self, name: str, rule: Rule) -> Anchor:
        """Functions that come to the same rows share them."""
        present = frozenset(self._by_name.keys() & rule.event_names) if name == "events" and rule.event_names else None
        if (key := (name, present, rule.contracts)) not in self._anchors:
            rows, spec = (self._batch.changes, CHANGES) if name == "changes" else (self._batch.events, EVENTS)
            if present is None:
                rows = rows.filter("wanted")
            else:
                rows = rows[pl.concat(self._by_name[own] for own in present).sort()] if present else rows.clear()
            if rule.contracts:
                rows = rows.filter(pl.col("contract_id").is_in(rule.contracts))
            self._anchors[key] = Anchor(_with_ids(rows, spec.id_column))
        return self._anchors[key]

    @cached_property
    def _operations(self) -> dict[str, tuple[pl.DataFrame, pl.Series, str]]:
        raw = {"operation_events": (self._batch.events, EVENTS), "operation_changes": (self._batch.changes, CHANGES)}
        return {
            name: (rows, rows.select(OPERATION_ID).to_series(), spec.id_column) for name, (rows, spec) in raw.items()
        }

    def in_operations(self, name: str, anchors: Iterable[Anchor]) -> pl.DataFrame:
        matched = pl.concat(anchor.rows.select(operation=OPERATION_ID) for anchor in anchors)["operation"]
        rows, operations, id_column = self._operations[name]
        return _for_authors(_with_ids(rows.filter(operations.is_in(matched.implode())), id_column))


def _with_ids(frame: pl.DataFrame, id_column: str) -> pl.DataFrame:
    return frame.drop("wanted").with_columns(row_ids(frame["ledger"], frame["position"]).alias(id_column))


def _for_authors(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(
        pl.col("tx_hash").bin.encode("hex"), tx_index=TX_INDEX, op_index=OP_INDEX, operation_id=OPERATION_ID
    )
