"""Selects from a batch the frames that a plugin's function takes as arguments.

A rule is one such function, with the event names and contracts that it asks for. A batch's column `wanted` is false for
rows of contracts outside the contract filter, which a function sees only in `operation_events` and `operation_changes`.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from lumen_etl.native.matching import first_equal
from lumen_etl.native.slices import Slices
from lumen_etl.pipeline.batch import Batch
from lumen_etl.pipeline.raw_inputs import OPERATION_INPUTS, RAW_INPUTS, optional_details
from lumen_etl.plugin.tables import Rule
from lumen_etl.sources.operations import OP_INDEX, OPERATION_ID, TX_INDEX
from lumen_etl.store.schema.columns import ORIGIN
from lumen_etl.store.schema.tables import TRANSACTIONS, TableSpec
from lumen_etl.xdr.identifiers import row_ids

_FOR_PLUGINS = [
    pl.col("tx_hash").bin.encode("hex"),
    TX_INDEX.alias("tx_index"),
    OP_INDEX.alias("op_index"),
    OPERATION_ID.alias("operation_id"),
]


@dataclass(frozen=True)
class InputRows:
    """The raw or upstream rows that a function is given. Each row that it returns names one by id."""

    frame: pl.DataFrame
    """The rows as the function receives them: with the hash in hex, and the transaction and operation of each."""
    tx_hashes: pl.Series
    """Each row's hash as bytes, which is how it is stored."""
    id_column: str

    @classmethod
    def of(cls, rows: pl.DataFrame, id_column: str) -> "InputRows":
        """Makes an input of rows that have their ids, and are otherwise as they are stored."""
        return cls(rows.with_columns(_FOR_PLUGINS), rows["tx_hash"], id_column)

    def __len__(self) -> int:
        return len(self.frame)

    def filter(self, condition: pl.Expr | pl.Series) -> "InputRows":
        is_kept = self.frame.select(condition).to_series() if isinstance(condition, pl.Expr) else condition
        return self.take(pl.Series(np.flatnonzero(is_kept.fill_null(False).to_numpy()).astype(np.uint32)))

    def take(self, indexes: pl.Series) -> "InputRows":
        """Returns the rows with these numbers, which must ascend."""
        if len(indexes) == len(self):
            return self
        return InputRows(self.frame[indexes], self.tx_hashes[indexes], self.id_column)

    @cached_property
    def origins(self) -> pl.DataFrame:
        """The columns that a row takes from the input row whose id it has."""
        return pl.DataFrame([self.tx_hashes if c.name == "tx_hash" else self.frame[c.name] for c in ORIGIN])


class Inputs:
    """Makes the input frames of one batch, and caches them for all the rules that run on it."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self._cache: dict[object, InputRows] = {}

    def _all_rows(self, name: str) -> InputRows:
        """Returns all the rows of a raw input, wanted or not. Each rule's own rows are taken from these."""
        if name not in self._cache:
            rows, id_column = self.batch.frame(name), RAW_INPUTS[name].table.id_column
            rows = RAW_INPUTS[name].empty_frame if rows is None else rows
            kept = [column for column in rows.get_columns() if column.name not in ("wanted", id_column)]
            ids = row_ids(rows["ledger"], rows["position"]).alias(id_column)
            self._cache[name] = InputRows.of(pl.DataFrame([*kept, ids]), id_column)
        return self._cache[name]

    @cached_property
    def _rows_by_event_name(self) -> dict[str | None, pl.Series]:
        """The row numbers of the wanted events, by event name.

        Most functions want a few rare events, and with this they do not each pay for a pass over all of them.
        """
        numbered = self.batch.events[["event_name", "wanted"]].with_row_index()
        numbered = numbered.filter("wanted").group_by("event_name").agg("index")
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
            raw, stored, rows = RAW_INPUTS[name], self.batch.frame(name), self._all_rows(name)
            if present is not None:
                indexes = [self._rows_by_event_name[event_name] for event_name in present]
                rows = rows.take(pl.concat(indexes).sort() if indexes else pl.Series(dtype=pl.UInt32))
            elif raw.context and stored is not None:
                rows = rows.filter(stored["wanted"])
            self._cache[key] = rows.filter(raw.is_about(rule.contracts)) if rule.contracts and len(rows) else rows
        return self._cache[key]

    def select_beside(self, name: str, rule: Rule, others: Iterable[InputRows]) -> InputRows:
        """Returns an input whose rows span contracts, for a function whose own rows each belong to one contract.

        It is narrowed so that it does not depend on which other contracts are stored: `transactions` to those of the
        function's `others` inputs, and the rest to the contract filter.
        """
        raw, contracts = RAW_INPUTS[name], self.batch.contracts
        if raw.table != TRANSACTIONS:
            rows = self.select(name, rule)
            return rows.filter(raw.is_about(contracts)) if contracts else rows
        rows, hashes = self._all_rows(name), pl.concat(part.tx_hashes for part in others)
        return rows.filter(pl.Series(first_equal(Slices.of(rows.tx_hashes), Slices.of(hashes)) >= 0))

    def in_operations(self, name: str, selected: Iterable[InputRows]) -> pl.DataFrame:
        """Returns the input `name`, "operation_events" or "operation_changes", for the operations of these rows."""
        matched = pl.concat(part.frame["operation_id"] for part in selected)
        rows = self._all_rows(OPERATION_INPUTS[name].name).frame
        return rows.filter(rows["operation_id"].is_in(matched.implode()))


def _has_rows(inputs: Mapping[str, InputRows]) -> bool:
    return any(map(len, inputs.values()))
