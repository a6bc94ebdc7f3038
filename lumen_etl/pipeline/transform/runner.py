"""Runs plugins on a batch, and checks what they return."""

import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import polars as pl

from lumen_etl.chain.networks import Network
from lumen_etl.chain.positions import format_id
from lumen_etl.chain.ranges import Span
from lumen_etl.config.settings import Settings
from lumen_etl.errors import PluginError
from lumen_etl.pipeline.batch import Batch
from lumen_etl.pipeline.plugins.catalog import PluginTable
from lumen_etl.pipeline.plugins.fingerprints import settings_for
from lumen_etl.pipeline.transform.inputs import Anchor, Inputs
from lumen_etl.plugin.tables import Extension, Rule
from lumen_etl.store.postgres.wire import polars_type
from lumen_etl.store.schema.columns import ORIGIN, Column
from lumen_etl.store.schema.kinds import ColumnKind, PolarsFamily
from lumen_etl.store.schema.tables import CHANGES, EVENTS, TableSpec

_ORIGIN = [column.name for column in ORIGIN]


@dataclass(frozen=True)
class Constants:
    """The inputs that are not frames."""

    network: Network
    settings: Settings


def run_plugins(
    tables: Sequence[PluginTable], batch: Batch, constants: Constants
) -> dict[str, pl.DataFrame | PluginError]:
    """Each table's rows, or why it has none. `tables` is in building order."""
    results: dict[str, pl.DataFrame | PluginError] = {}
    inputs = Inputs(batch)
    for table in tables:
        name = table.spec.name
        upstream = {parent: rows for parent in table.upstream if isinstance(rows := results[parent], pl.DataFrame)}
        if failed := [parent for parent in table.upstream if parent not in upstream]:
            results[name] = PluginError(f"{name} is held back by the failure of {', '.join(failed)}")
            continue
        try:
            runs = (_Run(table.spec, rule, inputs, upstream, constants) for rule in table.rules)
            results[name] = _combined(table, [run.rows() for run in runs if run.has_input])
        except PluginError as error:
            results[name] = error
    return results


def newest_rows(rows: pl.DataFrame, key: Sequence[str]) -> pl.DataFrame:
    """Of rows in chain order."""
    return rows.drop_nulls(key).unique(key, keep="last", maintain_order=True)


def _combined(table: PluginTable, parts: list[pl.DataFrame]) -> pl.DataFrame:
    spec = table.spec
    if not parts:
        return _no_rows(spec)
    rows = parts[0]
    for part in parts[1:]:
        # Anyone can emit an event that fits two protocols, so that must not be an error.
        rows = pl.concat([rows, part.join(rows, on=spec.id_column, how="anti")], how="vertical_relaxed")
    rows = rows.sort("ledger", "position", *spec.key, maintain_order=True)
    return newest_rows(rows, table.declared.newest_per) if table.declared.newest_per else rows


@lru_cache(maxsize=1024)
def _no_rows(spec: TableSpec) -> pl.DataFrame:
    return pl.DataFrame(
        schema={spec.id_column: pl.String()} | {c.name: polars_type(c.kind) for c in spec.stored_columns}
    )


class _Run:
    """One function on one batch."""

    def __init__(
        self, spec: TableSpec, rule: Rule, inputs: Inputs, upstream: Mapping[str, pl.DataFrame], constants: Constants
    ) -> None:
        self._spec, self._rule, self._inputs, self._constants = spec, rule, inputs, constants
        self._names = rule.inputs
        self._anchors = {name: Anchor(rows) for name, rows in upstream.items() if name in self._names}
        self._anchors |= {name: inputs.anchor(name, rule) for name in ("events", "changes") if name in self._names}
        self.has_input = any(len(anchor.rows) for anchor in self._anchors.values())

    def rows(self) -> pl.DataFrame:
        outcome = self._attempt(self._anchors)
        if isinstance(outcome, BaseException):
            raise self._diagnose(outcome)
        return outcome

    def _attempt(self, anchors: Mapping[str, Anchor]) -> pl.DataFrame | BaseException:
        def given(name: str) -> object:
            if name in anchors:
                return anchors[name].for_authors.clone()  # A function may change its frame in place.
            if name.startswith("operation_"):
                return self._inputs.in_operations(name, anchors.values())
            return settings_for(self._rule, self._constants.settings) if name == "settings" else self._constants.network

        try:
            return self._checked(self._rule.transform(**{name: given(name) for name in self._names}), anchors)
        except (Exception, SystemExit, pl.exceptions.PanicException) as error:
            return error

    def _diagnose(self, error: BaseException) -> PluginError:
        """Halves the input for as long as one half fails."""
        places = pl.concat(anchor.rows.select("ledger", "position") for anchor in self._anchors.values()).unique()
        places = places.sort("ledger", "position")
        while len(places) > 1:
            for half in (places[: len(places) // 2], places[len(places) // 2 :]):
                rows = {
                    name: Anchor(anchor.rows.join(half, on=half.columns, how="semi", maintain_order="left"))
                    for name, anchor in self._anchors.items()
                }
                if isinstance(outcome := self._attempt(rows), BaseException):
                    places, error = half, outcome
                    break
            else:
                break
        first, last = places.row(0), places.row(-1)
        ids = " to ".join(dict.fromkeys(format_id(*place) for place in (first, last)))
        reason = str(error) if isinstance(error, PluginError) else f"{type(error).__name__}: {str(error)[:1000]}"
        own_file = self._rule.transform.__code__.co_filename
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == own_file]
        source = f" ({own_file}, line {lines[-1]})" if lines else ""
        who = self._spec.name + (f" (extension {self._rule.name})" if isinstance(self._rule, Extension) else "")
        row = self._spec.id_column.removesuffix("_id")
        return PluginError(f"{who} failed at ledger {Span(first[0], last[0])}, {row} {ids}{source}: {reason}")

    def _checked(self, result: object, anchors: Mapping[str, Anchor]) -> pl.DataFrame:
        spec = self._spec
        frame = result.collect() if isinstance(result, pl.LazyFrame) else result
        if not isinstance(frame, pl.DataFrame):
            raise PluginError(f"it returned {type(result).__name__}, not a Polars frame")
        if isinstance(self._rule, Extension):
            frame = frame.with_columns(pl.lit(None).alias(c.name) for c in spec.columns if c.name not in frame.columns)
        if missing := [name for name in (spec.id_column, *(c.name for c in spec.columns)) if name not in frame.columns]:
            raise PluginError(f"its result has no column {', '.join(missing)}; it has {', '.join(frame.columns)}")

        other_id = EVENTS.id_column if spec.id_column == CHANGES.id_column else CHANGES.id_column
        if other_id in frame.columns and frame[spec.id_column].null_count():
            by_other = frame[spec.id_column].is_null()
            parts = [(frame.filter(~by_other), spec.id_column), (frame.filter(by_other), other_id)]
            rows = pl.concat(self._placed(part, id_column, anchors) for part, id_column in parts)
        else:
            rows = self._placed(frame, spec.id_column, anchors)
        key = rows.select("ledger", "position", *(name for name in spec.key if name not in ("ledger", "position")))
        if spec.public and key.n_unique() < len(rows):
            repeated = rows.filter(key.is_duplicated()).select(spec.id_column, *spec.key).row(0, named=True)
            raise PluginError(f"it returned several rows for {repeated}; declare a `key` that tells them apart")
        return rows

    def _placed(self, frame: pl.DataFrame, id_column: str, anchors: Mapping[str, Anchor]) -> pl.DataFrame:
        """The table's columns, and where each row came from."""
        origins = [a.rows.select(id_column, *_ORIGIN) for a in anchors.values() if id_column in a.rows.columns]
        if not origins:
            raise PluginError(f"it returned a null {self._spec.id_column}")
        is_raw = len(anchors) == 1 and anchors.keys() <= {"events", "changes"}
        own = [frame[id_column].cast(pl.String), *(_conform(frame[c.name], c) for c in self._spec.columns)]
        known = origins[0] if is_raw else pl.concat(origins).unique(id_column)
        rows = pl.DataFrame(own).join(known, on=id_column, how="left", maintain_order="left")
        if rows["ledger"].null_count():
            stray = rows.filter(pl.col("ledger").is_null())[id_column][0]
            raise PluginError(f"it returned the {id_column} {stray}, which is not in its input")
        return rows.rename({id_column: self._spec.id_column})


def _conform(series: pl.Series, column: Column) -> pl.Series:
    """Casts only where nothing can be lost."""
    dtype, target = series.dtype, polars_type(column.kind)
    if column.kind == ColumnKind.AMOUNT:
        if dtype.is_integer():
            return series
        target = pl.String()  # An amount of any size fits in text.
        if dtype == pl.String and not (whole := series.str.contains(r"^-?[0-9]{1,200}$")).all():
            raise PluginError(
                f"the amount column {column.name} holds {series.filter(~whole)[0][:100]!r}, not an integer"
            )
    is_in_family: dict[PolarsFamily | None, bool] = {
        "integers": dtype.is_integer(),
        "numbers": dtype.is_numeric(),
        "datetimes": isinstance(dtype, pl.Datetime),
        "categories": isinstance(dtype, pl.Enum | pl.Categorical),
    }
    if dtype not in (target, pl.Null) and not is_in_family.get(column.traits.cast_from):
        raise PluginError(f"the {column.kind} column {column.name} cannot take {dtype}")
    return series.cast(target)
