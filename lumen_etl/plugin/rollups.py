"""Defines the functions with which a plugin declares a rollup, and the declaration that they return.

A *rollup* has one row for each key, or for each key and time bucket, of the rows of an append table, its *source*. Its
other columns are *measures*, such as a count or a sum. See docs/aggregates.md.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lumen_etl.plugin.tables import AppendTable, Names, Rule, Transform, as_indexes, as_names
from lumen_etl.store.schema.columns import Column
from lumen_etl.store.schema.rollup_specs import Conditions, Function, Grain, Measure

Scalar = str | int | bool
Where = Mapping[str, Scalar | Sequence[Scalar]]


def _conditions(where: Where | None) -> Conditions:
    """Returns a dict of columns and their values as pairs, in which a single value becomes a tuple of one."""
    if not isinstance(where, Mapping | None):
        raise TypeError('`where` is a dict, such as {"kind": "mint"}; for any other condition, filter in `prepare`')
    pairs = sorted((where or {}).items())
    return tuple((name, tuple(values) if isinstance(values, list | tuple) else (values,)) for name, values in pairs)


@dataclass(frozen=True)
class DescribedMeasure:
    """A measure as a plugin declared it, with the description of its column."""

    measure: Measure
    description: str


@dataclass(frozen=True)
class MeasureType:
    """Makes measures of one function when it is called: `Sum("volume", "amount", where={"kind": "transfer"})`."""

    function: Function

    def __call__(self, name: str, of: str, description: str = "", *, where: Where | None = None) -> DescribedMeasure:
        return DescribedMeasure(Measure(name, self.function, of, _conditions(where)), description)


def Count(name: str, description: str = "", *, where: Where | None = None) -> DescribedMeasure:
    """Declares a measure that is the number of rows, or of those that match `where`."""
    return DescribedMeasure(Measure(name, "count", where=_conditions(where)), description)


Sum = MeasureType("sum")
Min = MeasureType("min")
Max = MeasureType("max")
First = MeasureType("first")
Last = MeasureType("last")


@dataclass(frozen=True)
class Rollup:
    """A rollup as a plugin declared it. `rollup` makes one, and explains its fields."""

    name: str
    description: str
    of: AppendTable | str
    by: tuple[str, ...]
    every: Grain | None
    measures: tuple[DescribedMeasure, ...]
    where: Conditions
    prepare: Rule | None
    adds: tuple[Column, ...]
    reads: tuple[str, ...] | None
    keep_placeholders: bool
    indexes: tuple[tuple[str, ...], ...]
    version: int

    @property
    def source(self) -> str:
        """The name of the table whose rows are counted."""
        return self.of if isinstance(self.of, str) else self.of.name

    @property
    def joined(self) -> tuple[str, ...]:
        """The names of the detail tables that `prepare` takes beside the source."""
        return self.prepare.inputs[1:] if self.prepare else ()


def rollup(
    name: str,
    *,
    of: AppendTable | str,
    by: Names = (),
    every: Grain | None = None,
    measures: DescribedMeasure | Sequence[DescribedMeasure],
    where: Where | None = None,
    prepare: Transform | None = None,
    adds: Sequence[Column] = (),
    reads: Names | None = None,
    keep_placeholders: bool = False,
    indexes: Sequence[Names] | str = (),
    description: str = "",
    version: int = 1,
    fingerprint: str | None = None,
) -> Rollup:
    """Declares a table of `measures` over the rows of `of`, for each value of the columns `by`.

    `of` is an append table, or the name of one or of a raw table such as `calls`. With `every`, there is a row for each
    UTC minute, hour or day, whose start is in the column `bucket`. Rows with a null in `by` are left out, and so are
    those that do not match `where`, which gives one or several allowed values for each of some columns.

    `prepare` is a function that takes the source's rows, and may filter them and add the columns in `adds`. Each row
    may depend only on its own ledger. If the source is a detail table, further parameters can name others. `reads`
    names the only columns that it needs. `version` and `fingerprint` are as for `table`, and concern that function.

    A `placeholder` counts as null, unless `keep_placeholders` is set.
    """
    if not isinstance(of, AppendTable | str):
        raise TypeError(f"{name}: `of` must be an append table, or a table's name")
    if prepare is not None and not (inspect.isfunction(prepare) and inspect.signature(prepare).parameters):
        raise TypeError(f"{name}: `prepare` must be a function that takes the source's rows")
    source, key = of if isinstance(of, str) else of.name, [*as_names(by), *([every] if every else [])]
    return Rollup(
        name=name,
        description=description or f"Totals of {source} by {' and '.join(key)}.",
        of=of,
        by=as_names(by),
        every=every,
        measures=(measures,) if isinstance(measures, DescribedMeasure) else tuple(measures),
        where=_conditions(where),
        prepare=prepare and Rule(name, version, (), (), prepare, fingerprint),
        adds=tuple(adds),
        reads=None if reads is None else as_names(reads),
        keep_placeholders=keep_placeholders,
        indexes=as_indexes(indexes),
        version=version,
    )
