"""Counts frames of a source's rows into a rollup's parts, with Polars.

A *part* has a rollup's measures for one key, bucket and contract, and the origin columns of the newest row counted.
A *rank* is a row's ledger and position in one number, which orders the candidates for a first or last value.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from lumen_etl.errors import PluginError
from lumen_etl.store.postgres.wire import polars_type
from lumen_etl.store.schema.columns import LEDGER_CLOSED_AT, ORIGIN, Column
from lumen_etl.store.schema.kinds import ColumnKind
from lumen_etl.store.schema.rollup_specs import BUCKET, GRAINS, Conditions, Measure, RollupSpec
from lumen_etl.store.schema.tables import PLACEHOLDER_MARK, TableSpec

MAX_KEY_BYTES = 2_000  # PostgreSQL's indexes take about 2,700.

_ORIGIN = [column.name for column in ORIGIN]
_RANK = pl.col("ledger").cast(pl.Int128) * pl.lit(1 << 64, pl.Int128) + pl.col("position")
_AS_TEXT = ("\\x" + pl.col(pl.Binary).bin.encode("hex")).name.keep(), pl.col(pl.Float64).cast(pl.String)
_EXACT_FUNCTIONS: dict[str, Callable[[list[int]], int | None]] = {
    "sum": sum,
    "min": lambda values: min(values, default=None),
    "max": lambda values: max(values, default=None),
}


@dataclass(frozen=True)
class Input:
    """A table that a rollup reads."""

    spec: TableSpec
    columns: tuple[Column, ...]
    """The columns that are needed, besides the origin columns."""

    @property
    def no_rows(self) -> pl.DataFrame:
        return pl.DataFrame(schema={column.name: polars_type(column.kind) for column in (*ORIGIN, *self.columns)})


@dataclass(frozen=True)
class Aggregator:
    """A rollup's table spec together with the code that counts rows for it."""

    spec: TableSpec
    inputs: tuple[Input, ...]
    """The source, and then any detail tables that `prepare` takes beside it."""
    prepare: Callable[..., pl.DataFrame] | None = None
    """Takes a frame for each input, and returns the rows to count. It raises PluginError if it fails."""
    absent: frozenset[str] = frozenset()
    """The names of the inputs that are taken to have no rows, because the write that is counted leaves them out."""

    @property
    def source(self) -> TableSpec:
        return self.inputs[0].spec

    @property
    def definition(self) -> RollupSpec:
        assert self.spec.rollup
        return self.spec.rollup

    def count(self, frames: Mapping[str, pl.DataFrame], *, by_contract: bool = True) -> pl.DataFrame:
        """Returns the parts of the rows in `frames`, which has each input's rows of some ledgers by table name.

        Without `by_contract`, the contracts are merged unless they are in the key. Raises PluginError if the plugin's
        function fails, or if a key cannot be stored.
        """
        rows, *joined = (
            self._typed(each, each.no_rows if each.spec.name in self.absent else frames[each.spec.name])
            for each in self.inputs
        )
        if self.source.key:  # One event can have several rows, and the key orders those.
            rows = rows.sort("ledger", "position", *self.source.key)
        if self.prepare:
            rows = self.prepare(rows, *joined)
        rows, too_large = _with_narrowed(rows, {measure: measure.of for measure in self._exact_measures})
        counted = rows.lazy().drop_nulls(list(self.definition.by))
        if self.definition.where:
            counted = counted.filter(_meets(self.definition.where))
        parts = self._merge(counted.select(self._part_columns), too_large, by_contract=by_contract)
        self._check_keys(parts)
        return parts

    def merge(self, parts: Sequence[pl.DataFrame], *, by_contract: bool = True) -> pl.DataFrame:
        """Merges the results of several calls of `count`, whose spans of ledgers must not overlap for any contract."""
        if len(parts) == 1:
            return parts[0]
        together = pl.concat(parts, how="vertical_relaxed")
        together, too_large = _with_narrowed(together, {measure: measure.name for measure in self._exact_measures})
        return self._merge(together.lazy(), too_large, by_contract=by_contract)

    def _typed(self, table: Input, rows: pl.DataFrame) -> pl.DataFrame:
        """Returns an input's columns in the same form, whether the rows come from a batch or from the database."""
        columns = {name: rows[name] for name in _ORIGIN}
        for column in table.columns:
            values = rows[column.name]
            if column.kind == ColumnKind.AMOUNT:
                values = _narrowed(values)
            elif column.name in table.spec.filled_columns and not self.definition.keeps_placeholders:
                values = values.set(values.str.starts_with(PLACEHOLDER_MARK).fill_null(False), None)
            columns[column.name] = values
        return pl.DataFrame(columns)

    @cached_property
    def _exact_measures(self) -> list[Measure]:
        """The measures that add or compare amounts, which can be too large for Polars."""
        amounts = {column.name for column in self.spec.columns if column.kind == ColumnKind.AMOUNT}
        return [each for each in self.definition.measures if each.name in amounts and each.function in _EXACT_FUNCTIONS]

    @cached_property
    def _part_columns(self) -> list[pl.Expr]:
        """The expressions that make a part of one row, as if it were the only one."""
        definition = self.definition
        kinds = {column.name: column.kind for column in self.spec.columns}
        columns = [pl.col(name) for name in dict.fromkeys([*_ORIGIN, *definition.by])]
        if definition.every:
            columns.append(pl.col(LEDGER_CLOSED_AT.name).dt.truncate(GRAINS[definition.every]).alias(BUCKET.name))
        for measure in definition.measures:
            value = pl.col(measure.of) if measure.of else pl.repeat(1, pl.len(), dtype=pl.Int64)
            if kinds[measure.name] == ColumnKind.FLOAT:
                value = value.fill_nan(None)  # Polars and PostgreSQL order NaN differently.
            if measure.where:
                value = pl.when(_meets(measure.where)).then(value)
            columns.append(value.alias(measure.name))
            if measure.rank:
                columns.append(pl.when(value.is_not_null()).then(_RANK).alias(measure.rank))
        return columns

    def _merge(self, parts: pl.LazyFrame, too_large: Sequence[Measure], *, by_contract: bool) -> pl.DataFrame:
        """Merges the parts that have the same key. Measures that are `too_large` for Polars are merged in Python."""
        key = list(dict.fromkeys([*self.spec.key, *(["contract_id"] if by_contract else [])]))
        merged = [pl.col(name).last() for name in _ORIGIN if name not in key]
        for measure in self.definition.measures:
            merged += [pl.col(measure.name).cast(pl.String).drop_nulls()] if measure in too_large else _merged(measure)
        in_order = parts.sort("ledger", "position", maintain_order=True)
        result = in_order.group_by(key).agg(merged).collect(engine="in-memory")
        if too_large:
            result = result.with_columns(_merge_exactly(measure, result[measure.name]) for measure in too_large)
        return result

    def _check_keys(self, parts: pl.DataFrame) -> None:
        """Raises PluginError if a key is too long for an index."""
        columns = [parts[name] for name in self.definition.by]
        sizes = [c.str.len_bytes() for c in columns if c.dtype == pl.String]
        sizes += [c.bin.size() for c in columns if c.dtype == pl.Binary]
        if sizes and (is_long := sum(sizes[1:], sizes[0]) > MAX_KEY_BYTES).any():
            raise PluginError(
                f"{self.spec.name} failed at ledger {parts['ledger'].filter(is_long)[0]}: a key is longer than "
                f"{MAX_KEY_BYTES:,} bytes; shorten it or leave its row out, with `prepare`"
            )


def as_json(parts: pl.DataFrame) -> str:
    """Returns a frame of parts as a JSON array. Bytes and floats become text, since JSON lacks bytes and infinity."""
    return parts.with_columns(_AS_TEXT).write_json()


def _narrowed(amounts: pl.Series) -> pl.Series:
    """Returns amounts as 128-bit integers if they all fit, and otherwise as text."""
    if amounts.dtype == pl.Int128:
        return amounts
    numbers = amounts.cast(pl.Int128, strict=False)
    return numbers if numbers.null_count() == amounts.null_count() else amounts.cast(pl.String)


def _with_narrowed(frame: pl.DataFrame, columns: Mapping[Measure, str]) -> tuple[pl.DataFrame, list[Measure]]:
    """Returns the frame with each measure's column narrowed, and the measures whose sums could overflow 128 bits."""
    amounts = {name: _narrowed(frame[name]) for name in set(columns.values())}
    unsafe = {name for name, values in amounts.items() if not _can_sum(values)}
    if changed := [values for name, values in amounts.items() if values.dtype != frame.schema[name]]:
        frame = frame.with_columns(changed)
    return frame, [measure for measure, name in columns.items() if name in unsafe]


def _can_sum(amounts: pl.Series) -> bool:
    """Returns whether the amounts are integers, and so small that no sum of them can overflow."""
    if amounts.dtype != pl.Int128:
        return False
    largest = max(abs(bound) for bound in (0, amounts.min(), amounts.max()) if isinstance(bound, int))
    return largest * len(amounts) < 1 << 127


def _merged(measure: Measure) -> Iterable[pl.Expr]:
    """Returns the aggregations for a measure and its rank, over a group of parts that are in chain order."""
    values = pl.col(measure.name)
    if not measure.rank:
        return [
            values.min() if measure.function == "min" else values.max() if measure.function == "max" else values.sum()
        ]
    columns = values, pl.col(measure.rank)
    if measure.function == "first":
        return [column.first(ignore_nulls=True) for column in columns]
    return [column.last(ignore_nulls=True) for column in columns]


def _merge_exactly(measure: Measure, groups: pl.Series) -> pl.Series:
    """Returns the measure of each list of amounts. Both the amounts and the results are text."""
    results = (_EXACT_FUNCTIONS[measure.function](list(map(int, group))) for group in groups.to_list())
    return pl.Series(measure.name, [None if result is None else str(result) for result in results], pl.String)


def _meets(conditions: Conditions) -> pl.Expr:
    """Returns an expression that is true for the rows that meet all the conditions, of which there is at least one."""
    return pl.all_horizontal(pl.col(name).is_in(list(values)) for name, values in conditions)
