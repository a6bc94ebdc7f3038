"""Selects from a batch the frames that a plugin's function takes as arguments.

A rule is one such function, with the event names and contracts that it asks for. A batch's column `wanted` is false for
rows of contracts outside the contract filter, which a function sees only in `operation_events` and `operation_changes`.
"""

from collections.abc import Iterable
from functools import cached_property

import polars as pl

from lumen_etl.pipeline.batch import OP_INDEX, OPERATION_ID, TX_INDEX, Batch
from lumen_etl.plugin.tables import Rule
from lumen_etl.store.schema.tables import CHANGES, EVENTS
from lumen_etl.xdr.identifiers import row_ids


class InputRows:
    """The events, storage changes or upstream rows that a function is given. Each row it returns names one by id."""

    def __init__(self, rows: pl.DataFrame) -> None:
        self.rows = rows

    @cached_property
    def plugin_frame(self) -> pl.DataFrame:
        """The rows in the form that the function receives."""
        return _to_plugin_frame(self.rows)


class Inputs:
    """Makes the input frames of one batch, and caches them for all the rules that run on it."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._cache: dict[object, InputRows] = {}

    @cached_property
    def _rows_by_event_name(self) -> dict[str | None, pl.Series]:
        """The row numbers of the wanted events, by event name.

        Most functions want a few rare events, and with this they do not each pay for a pass over all of them.
        """
        numbered = self._batch.events.with_row_index().filter("wanted").group_by("event_name").agg("index")
        return dict(zip(numbered["event_name"], numbered["index"], strict=True))

    def select(self, name: str, rule: Rule) -> InputRows:
        """Returns the rows that pass the rule's filters, for the input `name`, which is "events" or "changes".

        Rules whose filters select the same rows of this batch share one result.
        """
        present = None  # These are the rule's event names that occur in the batch. None means no filter by name.
        if name == "events" and rule.event_names:
            present = frozenset(self._rows_by_event_name.keys() & rule.event_names)
        if (key := (name, present, rule.contracts)) not in self._cache:
            rows, spec = (self._batch.changes, CHANGES) if name == "changes" else (self._batch.events, EVENTS)
            if present is None:
                rows = rows.filter("wanted")
            elif present:
                rows = rows[pl.concat(self._rows_by_event_name[event_name] for event_name in present).sort()]
            else:
                rows = rows.clear()
            if rule.contracts:
                rows = rows.filter(pl.col("contract_id").is_in(rule.contracts))
            self._cache[key] = InputRows(_with_ids(rows, spec.id_column))
        return self._cache[key]

    @cached_property
    def _operations(self) -> dict[str, tuple[pl.DataFrame, pl.Series, str]]:
        """For each input that gives whole operations: the batch's rows, their operation ids and their id column."""
        raw = {"operation_events": (self._batch.events, EVENTS), "operation_changes": (self._batch.changes, CHANGES)}
        return {
            name: (rows, rows.select(OPERATION_ID).to_series(), spec.id_column) for name, (rows, spec) in raw.items()
        }

    def in_operations(self, name: str, selected: Iterable[InputRows]) -> pl.DataFrame:
        """Returns the input `name`, "operation_events" or "operation_changes", for the operations of these rows."""
        matched = pl.concat(part.rows.select(operation=OPERATION_ID) for part in selected)["operation"]
        rows, operations, id_column = self._operations[name]
        return _to_plugin_frame(_with_ids(rows.filter(operations.is_in(matched.implode())), id_column))


def _with_ids(frame: pl.DataFrame, id_column: str) -> pl.DataFrame:
    """Returns the frame with each row's id added, and without the column `wanted`."""
    return frame.drop("wanted").with_columns(row_ids(frame["ledger"], frame["position"]).alias(id_column))


def _to_plugin_frame(frame: pl.DataFrame) -> pl.DataFrame:
    """Returns the frame as plugins see it: with the hash in hex, and the transaction and operation of each row."""
    return frame.with_columns(
        pl.col("tx_hash").bin.encode("hex"), tx_index=TX_INDEX, op_index=OP_INDEX, operation_id=OPERATION_ID
    )
