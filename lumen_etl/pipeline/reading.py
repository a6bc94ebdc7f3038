"""Implements `lumen_etl.read`, which gives the tables of a range of ledgers as Polars frames, with no database."""

import os
from collections.abc import Collection, Generator, Iterable
from contextlib import closing

import polars as pl

from lumen_etl.chain.ranges import Span
from lumen_etl.config.settings import Settings, load_settings
from lumen_etl.errors import ConfigError, PluginError
from lumen_etl.formats.manifests import EXTRACT_MANIFEST
from lumen_etl.net.object_store import ObjectStore
from lumen_etl.pipeline.batch import Batch, in_batches
from lumen_etl.pipeline.plugins.catalog import Catalog, load_catalog
from lumen_etl.pipeline.selection.scanning import expand_without_database
from lumen_etl.pipeline.transform.rollups import totals_of_batch
from lumen_etl.pipeline.transform.runner import Constants, newest_rows, run_plugins
from lumen_etl.runtime.concurrency import CORES, ordered_map
from lumen_etl.sources.base import DecodedLedgers, Source, check_ledgers
from lumen_etl.sources.choice import Sources
from lumen_etl.sources.dates import parse_bound, resolve_span
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.schema.columns import POSITION, SHOWN_ORIGIN
from lumen_etl.store.schema.kinds import ColumnKind
from lumen_etl.store.schema.tables import CHANGE_CONTEXT, CHANGES, EVENT_CONTEXT, EVENTS, RAW_TABLES, TableSpec
from lumen_etl.xdr.identifiers import row_ids
from lumen_etl.xdr.scan import ScannedLedger

_THREADS = min(CORES, 8)


def read(
    source: str | os.PathLike[str],
    first: int | str,
    last: int | str,
    *,
    tables: str | Iterable[str] | None = None,
    contracts: str | Iterable[str] = (),
    factories: str | Iterable[str] = (),
    wasm: str | Iterable[str] = (),
    rpc: bool = False,
) -> Generator[dict[str, pl.DataFrame]]:
    """Yields a dict of Polars frames by table name, for each batch of the ledgers from `first` to `last`, in order.

    `source` is the path or URL of an extract or a lake, or with `rpc` the URL of an RPC server. A bound is a ledger, or
    a date or time as text. `tables` are any raw or plugin tables, and by default the public append tables. A latest
    table gives each key's newest row within the batch, and a rollup the batch's totals. `contracts`, `factories` and
    `wasm` choose contracts, as `--contract`, `--factory` and `--wasm` do. With the last two, the ledgers are read once
    more first, to find them.

    Raises a `LumenError` if an argument is wrong, the source lacks a ledger or is damaged, or a plugin fails.
    """
    url, bounds = os.fspath(source), (parse_bound(str(first), is_end=False), parse_bound(str(last), is_end=True))
    chosen = {"contract_ids": contracts, "factory_ids": factories, "wasm_hashes": wasm}
    settings = _settings_for(url, {name: ",".join(_names(given)) for name, given in chosen.items()}, is_rpc=rpc)
    catalog = load_catalog(settings.plugins_dir).configured(settings)
    known = {spec.name: spec for spec in catalog.specs if spec not in (EVENT_CONTEXT, CHANGE_CONTEXT)}
    public = [name for name, spec in known.items() if spec.public and not spec.latest_of]
    names = public if tables is None else _names(tables)
    if unknown := set(names) - known.keys():
        raise ConfigError(f"there is no table {', '.join(sorted(unknown))}; the tables are {', '.join(known)}")
    sources = Sources(settings)
    span = resolve_span(sources, *bounds)
    scope = Scope(span, expand_without_database(sources, span, settings.selection))
    return _read_batches(sources, scope, [known[name] for name in names], catalog, Constants(sources.network, settings))


def _names(given: str | Iterable[str]) -> list[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    if wrong := [name for name in names if not isinstance(name, str)]:
        raise ConfigError(f"tables, contracts and hashes must be given as text, not as {type(wrong[0]).__name__}")
    return names


def _settings_for(url: str, chosen: dict[str, str], *, is_rpc: bool) -> Settings:
    """Loads the settings, with this source and the `chosen` values in place of any that the environment names."""
    others = {"extract_url": "", "lake_url": "", "rpc_url": "", "rpc_method": "ledgers"}
    settings = load_settings(**others | chosen | {"rpc_url": url if is_rpc else ""})
    if is_rpc:
        return settings
    is_extract = ObjectStore(url, signed=settings.lake_credentials, noun="source").size(EXTRACT_MANIFEST) is not None
    return settings.model_copy(update={"extract_url" if is_extract else "lake_url": url})


def _read_batches(
    sources: Sources, scope: Scope, specs: list[TableSpec], catalog: Catalog, constants: Constants
) -> Generator[dict[str, pl.DataFrame]]:
    def build(ledgers: list[ScannedLedger] | DecodedLedgers) -> dict[str, pl.DataFrame]:
        batch = Batch.of(ledgers, scope.contracts)
        rows = batch.raw_rows() if EVENTS in specs or CHANGES in specs else dict(batch.details)
        names = [spec.latest_of or spec.name for spec in specs if spec not in RAW_TABLES and not spec.rollup]
        rows |= plugin_rows(catalog, names, batch, constants)
        rows |= {s.name: totals_of_batch(catalog, s.name, batch, constants) for s in specs if s.rollup}
        return {s.name: _shown(s, rows[s.name if s.rollup else s.latest_of or s.name]) for s in specs}

    first, last = scope.span
    while first <= last:
        # An extract is read alone. Otherwise the public lake would quietly stand in for it, at a hundredth of the rate.
        source: Source
        source, span = (
            (sources.extract, scope.span) if sources.extract else sources.pick(Span(first, last), with_state=True)
        )
        with closing(source.read(Scope(span, scope.contracts))) as ledgers:
            groups = in_batches(check_ledgers(ledgers, constants.settings.max_protocol))
            yield from ordered_map(build, groups, threads=_THREADS, ahead=_THREADS + 1)
        first = span.last + 1


def plugin_rows(
    catalog: Catalog, names: Collection[str], batch: Batch, constants: Constants
) -> dict[str, pl.DataFrame]:
    """Returns the batch's rows of these append tables and of those that they are built from. Raises if one fails."""
    rows = {}
    for name, result in run_plugins(catalog.needed_for(names), batch, constants).items():
        if isinstance(result, PluginError):
            raise result
        rows[name] = result
    return rows


def _shown(spec: TableSpec, rows: pl.DataFrame) -> pl.DataFrame:
    """Returns a table's rows with the columns of its view, and its amounts as 128-bit integers if they all fit."""
    rows = newest_rows(rows, spec.key) if spec.latest_of else rows
    for name in (column.name for column in spec.columns if column.kind == ColumnKind.AMOUNT):
        numbers = rows[name].cast(pl.Int128, strict=False)
        rows = rows.with_columns(
            numbers if numbers.null_count() == rows[name].null_count() else rows[name].cast(pl.String)
        )
    ids = row_ids(rows["ledger"], rows["position"]).alias(spec.id_column)
    names = [column.name for column in (*SHOWN_ORIGIN, *spec.columns, POSITION)]
    return rows.select(ids, *names).with_columns(pl.col("tx_hash").bin.encode("hex"))
