"""Runs the plugins' functions on a batch of ledgers, and checks the rows that they return.

A rule is one such function with the filters on its input. A table's rules are its own function and its extensions,
which other plugins add. Every row that a rule returns carries the id of an input row, and takes that row's origin: its
ledger, position, close time, contract and transaction.
"""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import polars as pl

from lumen_etl.chain.networks import Network
from lumen_etl.chain.positions import format_id
from lumen_etl.chain.ranges import Span
from lumen_etl.config.settings import Settings
from lumen_etl.errors import PluginError
from lumen_etl.native.matching import first_equal
from lumen_etl.native.slices import Slices
from lumen_etl.pipeline.batch import Batch
from lumen_etl.pipeline.plugins.catalog import PluginTable
from lumen_etl.pipeline.plugins.fingerprints import settings_for
from lumen_etl.pipeline.raw_inputs import DETAIL_INPUTS, OPERATION_INPUTS
from lumen_etl.pipeline.transform.boundaries import BoundaryCheck
from lumen_etl.pipeline.transform.casting import cast_to_column
from lumen_etl.pipeline.transform.inputs import InputRows, Inputs
from lumen_etl.plugin.tables import Extension, Rule
from lumen_etl.store.postgres.wire import polars_type
from lumen_etl.store.schema.columns import Column
from lumen_etl.store.schema.tables import CHANGES, EVENTS, PLACEHOLDER_MARK, SHARED_COLUMN_NAMES, TableSpec


@dataclass(frozen=True)
class Constants:
    """The arguments that a plugin's function can take beside its frames. They are the same for every batch."""

    network: Network
    settings: Settings


def run_plugins(
    tables: Sequence[PluginTable], batch: Batch, constants: Constants, boundaries: BoundaryCheck | None = None
) -> dict[str, pl.DataFrame | PluginError]:
    """Returns each table's rows for the batch, or the error that stopped it, by table name.

    Each of `tables` must come after those that it is built from. A table fails if one of those has failed.
    With `boundaries`, it also fails if its rows are seen to depend on where batches start and end.
    """
    return dict(run_each(tables, batch, constants, boundaries))


def run_each(
    tables: Sequence[PluginTable], batch: Batch, constants: Constants, boundaries: BoundaryCheck | None = None
) -> Iterator[tuple[str, pl.DataFrame | PluginError]]:
    """Yields the entries that `run_plugins` returns, each as soon as it is made."""
    results: dict[str, pl.DataFrame | PluginError] = {}
    inputs, specs = Inputs(batch), {table.spec.name: table.spec for table in tables}
    for table in tables:
        name = table.spec.name
        upstream = {
            parent: InputRows.of(without_placeholders(specs[parent], rows), specs[parent].id_column)
            for parent in table.upstream
            if isinstance(rows := results[parent], pl.DataFrame)
        }
        try:
            if failed := [parent for parent in table.upstream if parent not in upstream]:
                raise PluginError(f"{name} is held back by the failure of {', '.join(failed)}")
            parts = [
                _RuleRun(table, rule, inputs, input_rows, constants).run(boundaries)
                for rule in table.rules
                for input_rows in inputs.for_calls(table.spec, rule, upstream)
            ]
            results[name] = _combine(table, parts)
        except PluginError as error:
            results[name] = error
        yield name, results[name]


def without_placeholders(spec: TableSpec, rows: pl.DataFrame) -> pl.DataFrame:
    """Returns a table's rows with a null for each placeholder, which only a reader of the database can fill in."""
    if not (names := spec.filled_columns):
        return rows
    return rows.with_columns(pl.when(~pl.col(name).str.starts_with(PLACEHOLDER_MARK)).then(name) for name in names)


def newest_rows(rows: pl.DataFrame, key: Sequence[str]) -> pl.DataFrame:
    """Returns the last row of each key, from rows that are in chain order. A row with a null in its key is dropped."""
    return rows.drop_nulls(key).unique(key, keep="last", maintain_order=True)


def _combine(table: PluginTable, parts: list[pl.DataFrame]) -> pl.DataFrame:
    """Joins the rules' results in chain order. If several rules make rows of one event, the first rule's are kept."""
    spec = table.spec
    if not (parts := [part for part in parts if len(part)]):
        return _no_rows(spec)
    rows = parts[0]
    for part in parts[1:]:
        # Anyone can emit an event that fits two protocols, so that must not be an error.
        rows = pl.concat([rows, part.join(rows, on=spec.id_column, how="anti")], how="vertical_relaxed")
    if not _ascends(rows):
        rows = rows.sort("ledger", "position", *spec.key, maintain_order=True)
    return newest_rows(rows, table.declared.newest_per) if table.declared.newest_per else rows


def _ascends(rows: pl.DataFrame) -> bool:
    """Returns whether each row comes later in the chain than the one before. Most functions keep their rows so."""
    ledger_steps, position_steps = (np.diff(rows[name].to_numpy()) for name in ("ledger", "position"))
    return bool(((ledger_steps > 0) | (ledger_steps == 0) & (position_steps > 0)).all())


@lru_cache(maxsize=1024)
def _no_rows(spec: TableSpec) -> pl.DataFrame:
    """Returns an empty frame with the table's columns."""
    return pl.DataFrame(
        schema={spec.id_column: pl.String()} | {c.name: polars_type(c.kind) for c in spec.stored_columns}
    )


@lru_cache(maxsize=1024)
def _nulls(column: Column) -> pl.Series:
    """Returns one null of the type that a column has when a function leaves it out."""
    return cast_to_column(pl.Series(column.name, [None]), column)


class _RuleRun:
    """One run of one rule on one batch."""

    def __init__(
        self, table: PluginTable, rule: Rule, inputs: Inputs, input_rows: Mapping[str, InputRows], constants: Constants
    ) -> None:
        """`input_rows` has the rows of each input by name. An optional input that is not held is left out."""
        self._table, self._spec = table, table.spec
        self._rule, self._inputs, self._constants = rule, inputs, constants
        self._input_names = rule.inputs
        self._input_rows = input_rows

    def run(self, boundaries: BoundaryCheck | None) -> pl.DataFrame:
        """Returns the function's checked rows, or raises a PluginError that names the input that it fails on."""
        outcome = self._call(self._input_rows)
        if isinstance(outcome, BaseException):
            raise self._diagnose(outcome)
        if boundaries:
            boundaries.check(self._table, self._rule, self._call, self._input_rows, outcome)
        return outcome

    def _call(self, input_rows: Mapping[str, InputRows]) -> pl.DataFrame | BaseException:
        """Calls the function on these rows. Returns its checked result, or whatever it or the checks raised."""

        def argument(name: str) -> object:
            if name in input_rows:
                return input_rows[name].frame.clone()  # A function may change its frame in place.
            if name in DETAIL_INPUTS:
                return None
            if name in OPERATION_INPUTS:
                selected = [part for other, part in input_rows.items() if not self._is_beside(other)]
                return self._inputs.in_operations(name, selected)
            return settings_for(self._rule, self._constants.settings) if name == "settings" else self._constants.network

        try:
            return self._check_result(
                self._rule.transform(**{name: argument(name) for name in self._input_names}), input_rows
            )
        except (Exception, SystemExit, pl.exceptions.PanicException) as error:
            return error

    def _is_beside(self, name: str) -> bool:
        """Returns whether an input is a detail table that only adds to the function's events or storage changes."""
        return name in DETAIL_INPUTS and self._input_rows[name].id_column != self._spec.id_column

    def _diagnose(self, error: BaseException) -> PluginError:
        """Returns an error for the plugin's author, which names the failing input and the line in the function's file.

        The input is narrowed down by halving it, for as long as the function still fails on one half.
        """
        halved = {name: part for name, part in self._input_rows.items() if not self._is_beside(name)}
        places = pl.concat(part.frame.select("ledger", "position") for part in halved.values()).unique()
        places = places.sort("ledger", "position")
        while len(places) > 1:
            for half in (places[: len(places) // 2], places[len(places) // 2 :]):
                is_in_half = pl.struct("ledger", "position").is_in(half.to_struct().implode())
                rows = {**self._input_rows, **{name: part.filter(is_in_half) for name, part in halved.items()}}
                if isinstance(outcome := self._call(rows), BaseException):
                    places, error = half, outcome
                    break
            else:
                break
        first, last = places.row(0), places.row(-1)
        ids = " to ".join(dict.fromkeys(format_id(*place) for place in (first, last)))
        reason = str(error) if isinstance(error, PluginError) else f"{type(error).__name__}: {str(error)[:1000]}"
        plugin_file = self._rule.transform.__code__.co_filename
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == plugin_file]
        source = f" ({plugin_file}, line {lines[-1]})" if lines else ""
        label = self._spec.name + (f" (extension {self._rule.name})" if isinstance(self._rule, Extension) else "")
        row_kind = self._spec.id_column.removesuffix("_id")
        return PluginError(f"{label} failed at ledger {Span(first[0], last[0])}, {row_kind} {ids}{source}: {reason}")

    def _check_result(self, result: object, input_rows: Mapping[str, InputRows]) -> pl.DataFrame:
        """Returns the function's result as the table's rows. Raises if a column, an id or the key is wrong."""
        spec = self._spec
        frame = result.collect() if isinstance(result, pl.LazyFrame) else result
        if not isinstance(frame, pl.DataFrame):
            raise PluginError(f"it returned {type(result).__name__}, not a Polars frame")
        given = set(frame.columns)
        required = (c.name for c in spec.columns if not (c.is_optional or isinstance(self._rule, Extension)))
        if missing := [name for name in (spec.id_column, *required) if name not in given]:
            raise PluginError(f"its result has no column {', '.join(missing)}; it has {', '.join(frame.columns)}")

        # A function that takes both events and changes can tie a row to the other kind of input, by that kind's id.
        other_id = EVENTS.id_column if spec.id_column == CHANGES.id_column else CHANGES.id_column
        if spec.id_column in SHARED_COLUMN_NAMES and other_id in frame.columns and frame[spec.id_column].null_count():
            by_other = frame[spec.id_column].is_null()
            parts = [(frame.filter(~by_other), spec.id_column), (frame.filter(by_other), other_id)]
            placed = [self._with_origins(part, id_column, input_rows) for part, id_column in parts]
            rows = pl.concat(part for part in placed if len(part))
        else:
            rows = self._with_origins(frame, spec.id_column, input_rows)
        if not spec.public or _ascends(rows):
            return rows
        key = rows.select("ledger", "position", *(name for name in spec.key if name not in ("ledger", "position")))
        if key.n_unique() < len(rows):
            repeated = rows.filter(key.is_duplicated()).select(spec.id_column, *spec.key).row(0, named=True)
            raise PluginError(f"it returned several rows for {repeated}; declare a `key` that tells them apart")
        return rows

    def _with_origins(self, frame: pl.DataFrame, id_column: str, input_rows: Mapping[str, InputRows]) -> pl.DataFrame:
        """Returns the table's columns at their types, joined with the origin of the input row that each id names."""
        sources = [part for part in input_rows.values() if part.id_column == id_column]
        if not sources:
            raise PluginError(f"it returned a null {self._spec.id_column}")
        ids, given = frame[id_column].cast(pl.String).alias(self._spec.id_column), set(frame.columns)
        columns = [
            cast_to_column(frame[c.name], c) if c.name in given else _nulls(c).new_from_index(0, len(frame))
            for c in self._spec.columns
        ]
        if frame.is_empty():
            return _no_rows(self._spec)
        found = first_equal(Slices.of(ids), Slices.of(pl.concat(part.frame[id_column] for part in sources)))
        if found.min() < 0:
            raise PluginError(f"it returned the {id_column} {ids[int(found.argmin())]}, which is not in its input")
        origins = pl.concat(part.origins for part in sources)[pl.Series(found.astype(np.uint32))]
        return pl.DataFrame([ids, *columns, *origins.get_columns()])
