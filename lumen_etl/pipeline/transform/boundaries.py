"""Catches a plugin whose rows depend on batch boundaries, as those of a `cum_sum` over the whole batch do.

A row may depend only on its own ledger, because a batch's size and start vary from run to run. A *rule* is a plugin's
function with the filters on its input. The check calls a rule again on a *sample*, which is some of the batch's
ledgers, and compares the rows that it makes of those.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import polars as pl

from lumen_etl.errors import PluginError
from lumen_etl.pipeline.plugins.catalog import PluginTable
from lumen_etl.pipeline.plugins.fingerprints import fingerprint_of
from lumen_etl.pipeline.transform.inputs import InputRows
from lumen_etl.plugin.tables import Extension, Rule
from lumen_etl.store.schema.kinds import ColumnKind

BOUNDARY_ADVICE = (
    "A row may use only its own ledger, so group by `ledger` too. For a running total, a position or a volume, "
    "keep a row for each event and declare a `rollup` of the table (docs/aggregates.md)"
)

# A rule is checked until this many batches, or this many of its rows, have shown no difference.
_ENOUGH_BATCHES, _ENOUGH_ROWS = 3, 1_000
_MAX_SAMPLED_INPUT_ROWS = 5_000

RuleCall = Callable[[Mapping[str, InputRows]], pl.DataFrame | BaseException]
"""Calls a rule on the given inputs, and returns its rows or what it raised."""


class BoundaryCheck:
    """Checks each rule on the first few batches that have several ledgers for it, and remembers the outcome."""

    def __init__(self) -> None:
        self._batches: Counter[tuple[str, str]] = Counter()
        self._rows: Counter[tuple[str, str]] = Counter()
        self._errors: dict[tuple[str, str], str] = {}

    def check(
        self, table: PluginTable, rule: Rule, call: RuleCall, inputs: Mapping[str, InputRows], rows: pl.DataFrame
    ) -> None:
        """Raises PluginError if the rule has been seen to depend on batch boundaries, on this batch or an earlier one.

        `rows` are those that `call(inputs)` returned.
        """
        name = table.spec.name, rule.name
        is_checked = self._batches[name] >= _ENOUGH_BATCHES or self._rows[name] >= _ENOUGH_ROWS
        if len(rows) and not (is_checked or name in self._errors or _is_pinned(rule)):
            samples = _samples(inputs)
            if difference := _find_difference(table, call, inputs, rows, samples):
                label = table.spec.name + (f" (extension {rule.name})" if isinstance(rule, Extension) else "")
                self._errors[name] = f"{label} depends on batch boundaries: {difference}. {BOUNDARY_ADVICE}"
            elif samples:
                self._batches[name] += 1
                self._rows[name] += len(rows)
        if name in self._errors:
            raise PluginError(self._errors[name])


def _is_pinned(rule: Rule) -> bool:
    """Returns whether the rule declares its code's fingerprint. Its author has then built this very code before."""
    return rule.fingerprint is not None and rule.fingerprint == fingerprint_of(rule).code


def _samples(inputs: Mapping[str, InputRows]) -> list[list[int]]:
    """Returns two samples that take turns among the last ledgers with input, or none if only one ledger has any.

    Each ledger thus loses the ledgers on both sides of it, which catches a rule that looks in either direction.
    """
    ledgers = pl.concat(part.frame["ledger"] for part in inputs.values())
    counts = ledgers.value_counts().sort("ledger", descending=True)
    fitting = int((counts["count"].cum_sum() <= _MAX_SAMPLED_INPUT_ROWS).sum())
    chosen = counts["ledger"].head(max(fitting, 2)).to_list()
    return [chosen[::2], chosen[1::2]] if len(chosen) > 1 else []


def _find_difference(
    table: PluginTable,
    call: RuleCall,
    inputs: Mapping[str, InputRows],
    rows: pl.DataFrame,
    samples: Sequence[Sequence[int]],
) -> str | None:
    """Describes a row that the rule makes differently of a sample than of the whole batch, or returns None."""
    for sample in samples:
        is_sampled = pl.col("ledger").is_in(sample)
        alone = call({name: part.filter(is_sampled) for name, part in inputs.items()})
        if isinstance(alone, BaseException):  # The rule has a fault of another kind, which shows if it ever matters.
            continue
        expected, found = _comparable(table, rows).filter(is_sampled), _comparable(table, alone)
        if newest_per := table.declared.newest_per:
            # Such a table keeps only each key's newest row, so its rule may leave out the older ones.
            found = found.join(expected, on=newest_per, how="semi", maintain_order="left")
        if difference := _first_difference(table.spec.id_column, expected, found):
            # A rule that reads a clock or draws random numbers differs between any two calls, whatever the batch.
            again = call(inputs)
            is_repeatable = isinstance(again, pl.DataFrame) and _comparable(table, again).equals(
                _comparable(table, rows)
            )
            return difference if is_repeatable else None
    return None


def _comparable(table: PluginTable, rows: pl.DataFrame) -> pl.DataFrame:
    """Returns the rows that the table would keep, in chain order, and with amounts as text whatever their type was."""
    spec, newest_per = table.spec, table.declared.newest_per
    rows = rows.cast({column.name: pl.String for column in spec.columns if column.kind == ColumnKind.AMOUNT})
    rows = rows.sort(list(dict.fromkeys(["ledger", "position", *spec.key])), maintain_order=True)
    return rows.drop_nulls(newest_per).unique(newest_per, keep="last", maintain_order=True) if newest_per else rows


def _first_difference(id_column: str, in_batch: pl.DataFrame, in_sample: pl.DataFrame) -> str | None:
    """Describes the first place where the rows made of the whole batch differ from those made of a sample."""
    if in_batch.equals(in_sample):
        return None
    if lone_ids := set(in_batch[id_column]) ^ set(in_sample[id_column]):
        return f"whether {id_column} {min(lone_ids)} gets a row depends on the other ledgers in its batch"
    if len(in_batch) != len(in_sample):
        return "its number of rows depends on which ledgers share a batch"
    for one, other in zip(in_batch.iter_rows(named=True), in_sample.iter_rows(named=True), strict=True):
        for column, value in one.items():
            if not _is_same(value, other[column]):
                values = f"{str(value)[:100]} in one batch and {str(other[column])[:100]} in another"
                return f"for {id_column} {one[id_column]}, {column} is {values}"
    return None


def _is_same(one: Any, other: Any) -> bool:
    """Returns whether two values are equal. Floats need only be close, since a sum's rounding depends on its order."""
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-6, abs_tol=1e-9) or (math.isnan(one) and math.isnan(other))
    return bool(one == other)
