"""Checks a plugin's rollup, and turns it into a table spec and the code that counts rows for it.

A rollup has measures, such as counts and sums, for each key and time bucket of the rows of its source table.
"""

import traceback
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import polars as pl

from lumen_etl.errors import PluginError
from lumen_etl.pipeline.plugins.fingerprints import fingerprint_of
from lumen_etl.pipeline.plugins.validation import check_column_names, require
from lumen_etl.pipeline.transform.casting import cast_to_column
from lumen_etl.plugin.rollups import DescribedMeasure, Rollup
from lumen_etl.store.rollups.aggregation import Aggregator, Input
from lumen_etl.store.schema.columns import CONTRACT_ID, ORIGIN, Column
from lumen_etl.store.schema.kinds import ColumnKind
from lumen_etl.store.schema.rollup_specs import BUCKET, GRAINS, Conditions, RollupSpec
from lumen_etl.store.schema.tables import DETAIL_TABLES, TableSpec

_WHOLE_NUMBERS = {ColumnKind.AMOUNT, ColumnKind.INTEGER, ColumnKind.LEDGER}
_ORDERED = {*_WHOLE_NUMBERS, ColumnKind.FLOAT, ColumnKind.TIMESTAMP}
_KEY_KINDS = {
    ColumnKind.TEXT,
    ColumnKind.ADDRESS,
    ColumnKind.INTEGER,
    ColumnKind.BOOLEAN,
    ColumnKind.TIMESTAMP,
    ColumnKind.BYTES,
}
# A sum of floats would depend on the order in which ledgers were loaded.
_MEASURED_KINDS = {
    "sum": _WHOLE_NUMBERS,
    "min": _ORDERED,
    "max": _ORDERED,
    "first": _ORDERED | _KEY_KINDS,
    "last": _ORDERED | _KEY_KINDS,
}
_CONDITION_TYPES = {ColumnKind.TEXT: str, ColumnKind.ADDRESS: str, ColumnKind.INTEGER: int, ColumnKind.BOOLEAN: bool}


def resolve_rollup(table: Rollup, sources: Mapping[str, TableSpec]) -> Aggregator:
    """Returns a rollup's aggregator, or raises PluginError. `sources` has the tables that can be counted, by name."""
    _check_inputs(table, sources)
    source = sources[table.source]
    known = {column.name: column for column in (*source.stored_columns, *table.adds)}
    _check_key(table, known)
    for conditions in (table.where, *(each.measure.where for each in table.measures)):
        _check_conditions(table, conditions, known)
    by = [replace(known[name], is_optional=False) for name in table.by if name != CONTRACT_ID.name]
    bucket = [BUCKET] if table.every else []
    columns = (*by, *bucket, *(_measure_column(table, each, known) for each in table.measures))
    check_column_names(table.name, [column.name for column in columns])
    require(source.id_column not in {c.name for c in columns}, table.name, f"the name {source.id_column} is taken")
    for index in table.indexes:
        names = {column.name for column in (*ORIGIN, *columns)}
        require(index and names.issuperset(index), table.name, f"the index {index} must name some of its columns")
    code = fingerprint_of(table.prepare) if table.prepare else None
    definition = RollupSpec(
        by=table.by,
        every=table.every,
        measures=tuple(each.measure for each in table.measures),
        where=table.where,
        joined=table.joined,
        keeps_placeholders=table.keep_placeholders,
        version=table.version,
        fingerprint=code.code if code and not code.is_released else "",
    )
    spec = replace(
        source,
        name=table.name,
        description=table.description,
        columns=columns,
        key=(*table.by, *(column.name for column in bucket)),
        indexes=table.indexes,
        latest_of=source.name,
        rollup=definition,
        lookups=(),
        fills=(),
        locators=(),
    )
    inputs = tuple(Input(sources[name], _columns_read(table, sources[name])) for name in (source.name, *table.joined))
    return Aggregator(spec, inputs, partial(_prepare, table) if table.prepare else None)


def _check_inputs(table: Rollup, sources: Mapping[str, TableSpec]) -> None:
    """Checks the rollup's source, the other tables that its function takes, and the columns that it reads and adds."""
    name = table.name
    require(table.source in sources, name, f"there is no append table {table.source}; there are {', '.join(sources)}")
    require(isinstance(table.version, int) and table.version > 0, name, "a version is a whole number from 1")
    for other in table.joined:
        are_details = all(sources.get(each) in DETAIL_TABLES for each in (table.source, other))
        problem = f"`prepare` cannot take {other}; only a rollup of a detail table can take other detail tables"
        require(are_details and other != table.source, name, problem)
    require(table.prepare or not table.adds, name, "`adds` needs a `prepare` function that adds those columns")
    require(all(isinstance(c, Column) for c in table.adds), name, 'the columns in `adds` are written like Text("name")')
    readable = {c.name for each in (table.source, *table.joined) for c in sources[each].stored_columns}
    for column in table.reads or ():
        require(column in readable, name, f"`reads` names {column}, which {table.source} does not store")
    for column in {c.name for c in table.adds} & {c.name for c in ORIGIN}:
        require(False, name, f"`prepare` cannot change {column}")
    is_declared = table.measures and all(isinstance(each, DescribedMeasure) for each in table.measures)
    require(is_declared, name, 'it needs measures, which are written like Count("rows") or Sum("volume", "amount")')


def _check_key(table: Rollup, known: Mapping[str, Column]) -> None:
    """Checks the columns and the bucket that the rows are grouped by."""
    require(table.every in (None, *GRAINS), table.name, f"`every` is {', '.join(GRAINS)} or None")
    require(table.by or table.every, table.name, "it needs `by`, `every` or both")
    for name, count in Counter(table.by).items():
        require(count == 1, table.name, f"`by` names {name} twice")
        column = _column(table, name, known)
        is_suitable = column == CONTRACT_ID or (column.kind in _KEY_KINDS and column not in ORIGIN)
        require(is_suitable, table.name, f"it cannot be grouped by the {column.kind} column {name}")


def _check_conditions(table: Rollup, conditions: Conditions, known: Mapping[str, Column]) -> None:
    for name, values in conditions:
        column = _column(table, name, known)
        is_suitable = values and all(type(value) is _CONDITION_TYPES.get(column.kind) for value in values)
        problem = f"`where` cannot compare the {column.kind} column {name} with {list(values)}; filter in `prepare`"
        require(is_suitable, table.name, problem)


def _column(table: Rollup, name: str, known: Mapping[str, Column]) -> Column:
    require(name in known, table.name, f"there is no stored column {name}; the columns are {', '.join(known)}")
    return known[name]


def _measure_column(table: Rollup, declared: DescribedMeasure, known: Mapping[str, Column]) -> Column:
    """Returns the column that holds a measure. Raises PluginError if the measure does not suit what it measures."""
    measure = declared.measure
    if measure.function == "count":
        return Column(measure.name, ColumnKind.INTEGER, declared.description or "The number of rows.")
    kind = _column(table, measure.of, known).kind
    problem = f"{measure.name} cannot be the {measure.function} of the {kind} column {measure.of}"
    require(kind in _MEASURED_KINDS[measure.function], table.name, problem)
    if measure.function == "sum":
        kind = ColumnKind.AMOUNT
    description = declared.description or f"The {measure.function} of `{measure.of}`."
    return Column(measure.name, ColumnKind.INTEGER if kind == ColumnKind.LEDGER else kind, description)


def _columns_counted(table: Rollup) -> set[str]:
    """Returns the names of the columns that the key, the conditions and the measures use."""
    measures = [each.measure for each in table.measures]
    conditions = [*table.where, *(condition for measure in measures for condition in measure.where)]
    return {*table.by, *(name for name, _ in conditions), *(measure.of for measure in measures if measure.of)}


def _columns_read(table: Rollup, spec: TableSpec) -> tuple[Column, ...]:
    """Returns the columns that the rollup needs of one of its inputs, besides the origin columns."""
    if table.prepare and table.reads is None:
        return spec.columns
    needed = {*(table.reads or ()), *(_columns_counted(table) if spec.name == table.source else ()), *spec.key}
    return tuple(column for column in spec.columns if column.name in needed)


def _prepare(table: Rollup, *frames: pl.DataFrame) -> pl.DataFrame:
    """Calls the rollup's function, and returns its checked result. Any failure is raised as a PluginError."""
    assert table.prepare
    function, ledgers = table.prepare.transform, frames[0]["ledger"]
    try:
        result = function(*frames)
        rows = result.collect() if isinstance(result, pl.LazyFrame) else result
        if not isinstance(rows, pl.DataFrame):
            raise PluginError(f"it returned {type(result).__name__}, not a Polars frame")
        counted = _columns_counted(table)
        if missing := sorted({*counted, *(column.name for column in ORIGIN)} - set(rows.columns)):
            raise PluginError(f"its result has no column {', '.join(missing)}; add to the rows with `with_columns`")
        return rows.with_columns(cast_to_column(rows[c.name], c) for c in table.adds if c.name in counted)
    except (Exception, SystemExit, pl.exceptions.PanicException) as error:
        reason = str(error) if isinstance(error, PluginError) else f"{type(error).__name__}: {str(error)[:1000]}"
        file = function.__code__.co_filename
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        place = f" ({file}, line {lines[-1]})" if lines else ""
        span = f"{ledgers.min()!s} to {ledgers.max()!s}"
        raise PluginError(f"{table.name} failed in ledgers {span}{place}: {reason}") from None
