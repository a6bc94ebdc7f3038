"""Runs plugins on a batch, and checks what they return."""

import traceback
from collections.abc import Mapping, Sequence

import polars as pl

from lumen_etl.errors import PluginError
from lumen_etl.networks import Network
from lumen_etl.pipeline.batch import OP_INDEX, OPERATION_ID, TX_INDEX, Batch
from lumen_etl.pipeline.catalog import PluginTable
from lumen_etl.ranges import Span
from lumen_etl.store.tables import CHANGES, EVENTS, ORIGIN, Column, Kind
from lumen_etl.store.wire import TIMESTAMP
from lumen_etl.xdr.identifiers import row_ids

_ORIGIN = [column.name for column in ORIGIN]
_DTYPES: dict[Kind, pl.DataType] = {
    Kind.INTEGER: pl.Int64(),
    Kind.FLOAT: pl.Float64(),
    Kind.BOOLEAN: pl.Boolean(),
    Kind.TIMESTAMP: TIMESTAMP,
    Kind.BYTES: pl.Binary(),
}


def run_plugins(tables: Sequence[PluginTable], batch: Batch, network: Network) -> dict[str, pl.DataFrame | PluginError]:
    """Each table's rows, or why it has none. `tables` is in building order."""
    results: dict[str, pl.DataFrame | PluginError] = {}
    for table in tables:
        name = table.spec.name
        upstream = {parent: rows for parent in table.upstream if isinstance(rows := results[parent], pl.DataFrame)}
        if failed := [parent for parent in table.upstream if parent not in upstream]:
            results[name] = PluginError(f"{name} is held back by the failure of {', '.join(failed)}")
            continue
        outcome = _attempt(table, batch, upstream, network)
        results[name] = (
            outcome if isinstance(outcome, pl.DataFrame) else _diagnose(table, batch, upstream, network, outcome)
        )
    return results


def _attempt(
    table: PluginTable, batch: Batch, upstream: Mapping[str, pl.DataFrame], network: Network
) -> pl.DataFrame | BaseException:
    try:
        return _run(table, batch, upstream, network)
    except (Exception, SystemExit, pl.exceptions.PanicException) as error:
        return error


def _diagnose(
    table: PluginTable, batch: Batch, upstream: Mapping[str, pl.DataFrame], network: Network, error: BaseException
) -> PluginError:
    """Halves the batch until one ledger fails."""
    span = batch.span
    while span.size > 1:
        middle = (span.first + span.last) // 2
        for half in (Span(span.first, middle), Span(middle + 1, span.last)):
            rows = {name: frame.filter(pl.col("ledger").is_between(*half)) for name, frame in upstream.items()}
            outcome = _attempt(table, batch.within(half), rows, network)
            if isinstance(outcome, BaseException):
                span, error = half, outcome
                break
        else:
            break
    reason = str(error) if isinstance(error, PluginError) else f"{type(error).__name__}: {str(error)[:1000]}"
    own_file = table.declared.transform.__code__.co_filename
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == own_file]
    place = f" ({own_file}, line {lines[-1]})" if lines else ""
    return PluginError(f"{table.spec.name} failed at ledger {span}{place}: {reason}")


def _run(table: PluginTable, batch: Batch, upstream: Mapping[str, pl.DataFrame], network: Network) -> pl.DataFrame:
    plugin, id_column = table.declared, table.spec.id_column
    names = plugin.inputs
    chosen = pl.col("wanted") & (pl.col("contract_id").is_in(plugin.contracts) if plugin.contracts else True)
    frames = dict(upstream)
    if "events" in names:
        named = pl.col("event_name").is_in(plugin.event_names) if plugin.event_names else True
        frames["events"] = _with_ids(batch.events.filter(chosen & named), EVENTS.id_column)
    if "changes" in names:
        frames["changes"] = _with_ids(batch.changes.filter(chosen), CHANGES.id_column)
    anchors = [frame.select(id_column, *_ORIGIN) for frame in frames.values() if id_column in frame.columns]
    if all(frame.is_empty() for frame in anchors):
        return anchors[0].with_columns(
            _conform(pl.Series(column.name, [], pl.Null), column) for column in plugin.columns
        )

    matched = pl.concat(frame.select(operation=OPERATION_ID) for frame in frames.values())["operation"].implode()
    for name, spec, rows in (("operation_events", EVENTS, batch.events), ("operation_changes", CHANGES, batch.changes)):
        if name in names:
            frames[name] = _with_ids(rows.filter(OPERATION_ID.is_in(matched)), spec.id_column)
    arguments = {name: network if name == "network" else _for_authors(frames[name]) for name in names}
    origins = pl.concat(anchors).unique(id_column) if len(anchors) > 1 or upstream else anchors[0]
    return _checked(table, plugin.transform(**arguments), origins)


def _with_ids(frame: pl.DataFrame, id_column: str) -> pl.DataFrame:
    return frame.drop("wanted").with_columns(row_ids(frame["ledger"], frame["position"]).alias(id_column))


def _for_authors(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(
        pl.col("tx_hash").bin.encode("hex"), tx_index=TX_INDEX, op_index=OP_INDEX, operation_id=OPERATION_ID
    )


def _checked(table: PluginTable, result: object, origins: pl.DataFrame) -> pl.DataFrame:
    spec = table.spec
    frame = result.collect() if isinstance(result, pl.LazyFrame) else result
    if not isinstance(frame, pl.DataFrame):
        raise PluginError(f"it returned {type(result).__name__}, not a Polars frame")
    if missing := [name for name in (spec.id_column, *(c.name for c in spec.columns)) if name not in frame.columns]:
        raise PluginError(f"its result has no column {', '.join(missing)}; it has {', '.join(frame.columns)}")
    own = pl.DataFrame([frame[spec.id_column].cast(pl.String), *(_conform(frame[c.name], c) for c in spec.columns)])
    rows = own.join(origins, on=spec.id_column, how="left")
    if rows["ledger"].null_count():
        stray = rows.filter(pl.col("ledger").is_null())[spec.id_column][0]
        raise PluginError(f"it returned the {spec.id_column} {stray}, which is not in its input")
    key = rows.select(spec.id_column, *spec.key)
    if key.n_unique() < len(rows):
        repeated = key.filter(key.is_duplicated()).row(0, named=True)
        raise PluginError(f"it returned several rows for {repeated}; declare a `key` that tells them apart")
    return rows.sort("ledger", "position", *spec.key)


def _conform(series: pl.Series, column: Column) -> pl.Series:
    """Casts only where nothing can be lost."""
    dtype, target = series.dtype, _DTYPES.get(column.kind, pl.String())
    if column.kind == Kind.AMOUNT:
        if dtype.is_integer():
            return series
        if dtype == pl.String and not (whole := series.str.contains(r"^-?[0-9]{1,200}$")).all():
            raise PluginError(
                f"the amount column {column.name} holds {series.filter(~whole)[0][:100]!r}, not an integer"
            )
    accepted = {
        Kind.INTEGER: dtype.is_integer(),
        Kind.FLOAT: dtype.is_numeric(),
        Kind.TIMESTAMP: isinstance(dtype, pl.Datetime),
        Kind.TEXT: isinstance(dtype, pl.Enum | pl.Categorical),
    }
    if dtype not in (target, pl.Null) and not accepted.get(column.kind):
        raise PluginError(f"the {column.kind} column {column.name} cannot take {dtype}")
    return series.cast(target)
