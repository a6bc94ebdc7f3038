"""Selects from a batch the frames that a plugin's function takes as arguments.

A rule is one such function, with the event names and contracts that it asks for. A batch's column `wanted` is false for
rows of contracts outside the contract filter, which a function sees only in `operation_events` and `operation_changes`.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

import polars as pl

from lumen_etl.pipeline.batch import Batch
from lumen_etl.pipeline.raw_inputs import OPERATION_INPUTS, RAW_INPUTS, optional_details
from lumen_etl.plugin.tables import Rule
from lumen_etl.sources.operations import OP_INDEX, OPERATION_ID, TX_INDEX
from lumen_etl.store.schema.tables import TRANSACTIONS, TableSpec
from lumen_etl.xdr.identifiers import row_ids


class InputRows:
    """The raw or upstream rows that a function is given. Each row that it returns names one by id."""

    def __init__(self, rows: pl.DataFrame, id_column: str, *, has_unique_ids: bool = True) -> None:
        """Ids are unique among raw rows, but an upstream table can have several rows for one."""
        self.rows, self.id_column, self.has_unique_ids = rows, id_column, has_unique_ids

    def filter(self, condition: pl.Expr) -> "InputRows":
        return InputRows(self.rows.filter(condition), self.id_column, has_unique_ids=self.has_unique_ids)

    @cached_property
    def plugin_frame(self) -> pl.DataFrame:
        """The rows in the form that the function receives."""
        return _to_plugin_frame(self.rows)


class Inputs:
    """Makes the input frames of one batch, and caches them for all the rules that run on it."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self._cache: dict[object, InputRows] = {}

    @cached_property
    def _rows_by_event_name(self) -> dict[str | None, pl.Series]:
        """The row numbers of the wanted events, by event name.

        Most functions want a few rare events, and with this they do not each pay for a pass over all of them.
        """
        numbered = self.batch.events.with_row_index().filter("wanted").group_by("event_name").agg("index")
        return dict(zip(numbered["event_name"], numbered["index"], strict=True))

    def for_calls(
        self, spec: TableSpec, rule: Rule, upstream: Mapping[str, InputRows]
    ) -> Iterator[dict[str, InputRows]]:
        """Yields the inputs, by name, for each call that the rule's function needs on this batch.

        There is no call if there are no rows. There are two if its optional inputs are held for only some of the rows.
        `upstream` has the rows of the plugin tables that the table `spec` is built from.
        """
        optional = optional_details(rule)
        given = {name: rows for name, rows in upstream.items() if name in rule.inputs}
        raw = [name for name in rule.inputs if name in RAW_INPUTS and name not in given]
        raw = [name for name in raw if name not in optional or name in self.batch.details]
        beside = [name for name in raw if RAW_INPUTS[name].table.spans_contracts and not spec.spans_contracts]
        given |= {name: self.select(name, rule) for name in raw if name not in beside}
        if not spec.details and (partly_held := optional & self.batch.partly_held.keys()):
            has_details = pl.all_horizontal(self.batch.partly_held[name] for name in partly_held)
            without = {name: rows.filter(~has_details) for name, rows in given.items() if name not in optional}
            if _has_rows(without):
                yield without
            given = {name: rows.filter(has_details) for name, rows in given.items()}
        if _has_rows(given):
            yield given | {name: self.select_beside(name, rule, given.values()) for name in beside}

    def select(self, name: str, rule: Rule) -> InputRows:
        """Returns the rows that pass the rule's filters, for the raw input `name`. One that was not read has none.

        Rules whose filters select the same rows of this batch share one result.
        """
        present = None  # These are the rule's event names that occur in the batch. None means no filter by name.
        if name == "events" and rule.event_names:
            present = frozenset(self._rows_by_event_name.keys() & rule.event_names)
        if (key := (name, present, rule.contracts)) not in self._cache:
            raw, rows = RAW_INPUTS[name], self.batch.frame(name)
            if rows is None:
                rows = raw.empty_frame
            elif present is None:
                rows = rows.filter("wanted") if raw.context else rows
            elif present:
                rows = rows[pl.concat(self._rows_by_event_name[event_name] for event_name in present).sort()]
            else:
                rows = rows.clear()
            if rule.contracts:
                rows = rows.filter(raw.is_about(rule.contracts))
            self._cache[key] = InputRows(_with_ids(rows, raw.table.id_column), raw.table.id_column)
        return self._cache[key]

    def select_beside(self, name: str, rule: Rule, others: Iterable[InputRows]) -> InputRows:
        """Returns an input whose rows span contracts, for a function whose own rows each belong to one contract.

        It is narrowed so that it does not depend on which other contracts are stored: `transactions` to those of the
        function's `others` inputs, and the rest to the contract filter.
        """
        raw, contracts = RAW_INPUTS[name], self.batch.contracts
        if raw.table != TRANSACTIONS:
            return self.select(name, rule).filter(raw.is_about(contracts) if contracts else pl.lit(True))
        rows, hashes = self.batch.frame(name), pl.concat(part.rows["tx_hash"] for part in others)
        rows = raw.empty_frame if rows is None else rows.filter(pl.col("tx_hash").is_in(hashes.implode()))
        return InputRows(_with_ids(rows, raw.table.id_column), raw.table.id_column)

    @cached_property
    def _operations(self) -> dict[str, tuple[pl.DataFrame, pl.Series, str]]:
        """For each input that gives whole operations: the batch's rows, their operation ids and their id column."""
        return {
            name: (rows, rows.select(OPERATION_ID).to_series(), raw.table.id_column)
            for name, raw in OPERATION_INPUTS.items()
            if (rows := self.batch.frame(raw.name)) is not None
        }

    def in_operations(self, name: str, selected: Iterable[InputRows]) -> pl.DataFrame:
        """Returns the input `name`, "operation_events" or "operation_changes", for the operations of these rows."""
        matched = pl.concat(part.rows.select(operation=OPERATION_ID) for part in selected)["operation"]
        rows, operations, id_column = self._operations[name]
        return _to_plugin_frame(_with_ids(rows.filter(operations.is_in(matched.implode())), id_column))


def _has_rows(inputs: Mapping[str, InputRows]) -> bool:
    return any(len(part.rows) for part in inputs.values())


def _with_ids(frame: pl.DataFrame, id_column: str) -> pl.DataFrame:
    """Returns the frame with each row's id added, and without the column `wanted`."""
    kept = [column for column in frame.get_columns() if column.name not in ("wanted", id_column)]
    return pl.DataFrame([*kept, row_ids(frame["ledger"], frame["position"]).alias(id_column)])


def _to_plugin_frame(frame: pl.DataFrame) -> pl.DataFrame:
    """Returns the frame as plugins see it: with the hash in hex, and the transaction and operation of each row."""
    return frame.with_columns(
        pl.col("tx_hash").bin.encode("hex"), tx_index=TX_INDEX, op_index=OP_INDEX, operation_id=OPERATION_ID
    )
