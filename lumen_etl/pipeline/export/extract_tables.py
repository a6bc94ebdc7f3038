"""Builds plugin tables from an extract's raw inputs, and keeps them in it as Parquet, for use without PostgreSQL.

Each table has a manifest of its own, as in a dump. An append table has a file for each *part* of the extract (the
files of some consecutive ledgers). A latest table has one file, with the newest row of its append table for each key.
"""

import logging
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial

import polars as pl

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.errors import ConfigError
from lumen_etl.formats.manifests import DumpedFile, DumpedRange, Manifest, latest_path, manifest_path, spans
from lumen_etl.pipeline.batch import Batch
from lumen_etl.pipeline.export import parquet
from lumen_etl.pipeline.export.extracts import ExtractWriter, delete_unlisted
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.pipeline.reading import plugin_rows
from lumen_etl.pipeline.transform.runner import Constants, newest_rows
from lumen_etl.runtime.concurrency import CORES, ordered_map
from lumen_etl.sources.base import DecodedLedgers
from lumen_etl.sources.extract import files, layout
from lumen_etl.sources.extract.reader import Extract
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.schema.tables import TableSpec, feed_name

_log = logging.getLogger(__name__)

_ROWS_PER_GROUP = 100_000
_THREADS = min(CORES, 8)
_TWIN_SUFFIX = "text"


def plugin_tables(catalog: Catalog, names: Collection[str]) -> list[str]:
    """Returns those of the names that are plugins' tables. Raises if one is neither that nor a raw input."""
    known = [spec.name for spec in catalog.specs if spec.name in catalog.latests or spec.name in catalog.appends]
    if unknown := set(names) - set(known) - layout.SCHEMAS.keys():
        raise ConfigError(f"there is no table {', '.join(sorted(unknown))}; the plugins have {', '.join(known)}")
    chosen = [name for name in known if name in names]
    if taken := catalog.select(chosen).union(chosen) & {*layout.SCHEMAS, layout.INDEX_FOLDER}:
        raise ConfigError(f"an extract has a folder {min(taken)} of its own, so the plugin's table needs another name")
    return chosen


class TableWriter:
    """Brings the plugin tables that an extract keeps up to date with its raw inputs and with the plugins' code."""

    def __init__(self, writer: ExtractWriter, catalog: Catalog, constants: Constants) -> None:
        self._writer, self._objects = writer, writer.objects
        self._catalog, self._constants = catalog.configured(constants.settings), constants

    def update(self, span: Span) -> dict[str, Ranges]:
        """Builds what the tables lack of the parts that touch the span. Returns the ledgers that each then holds."""
        catalog, kept = self._catalog, self._writer.manifest.tables
        installed = [name for name in kept if name in catalog.appends or name in catalog.latests]
        for name in sorted(set(kept) - set(installed)):
            _log.warning("No installed plugin has the extract's table %s, so it is left as it is.", name)
        specs = [catalog.appends[name].spec for name in sorted(catalog.select(installed))]
        for spec in (*specs, *(catalog.latests[name] for name in installed if name in catalog.latests)):
            self._forget_lost_files(spec)
        file_spans = {spec: _spans_of(self._current_files(spec, self._stored(spec))) for spec in specs}
        built = {spec: Ranges(of_files) for spec, of_files in file_spans.items()}
        extract = Extract(self._writer.url, self._writer.network, signed=True)
        for part in self._writer.manifest.parts:
            whole = Span(part.from_ledger, part.to_ledger)
            is_asked = whole.first <= span.last and span.first <= whole.last
            # A table's files are built again where the parts that they were made of have been merged.
            lacking = [s for s in specs if whole not in file_spans[s] and (is_asked or built[s] & Ranges([whole]))]
            if lacking:
                self._write_part(extract, whole, lacking, is_merged=layout.is_merged(layout.index_path(part.name)))
        held = {}
        for spec in specs:
            found = self._objects.list(spec.name)
            current = self._current_files(spec, self._stored(spec))
            held[spec.name] = spans(current)
            delete_unlisted(self._objects, found, {file.path for file in current})
        for spec in (catalog.latests[name] for name in installed if name in catalog.latests):
            self._objects.update(manifest_path(spec.name), partial(self._merge_latest, spec))
            held[spec.name] = held[spec.latest_of or spec.name]
        return held

    def _forget_lost_files(self, spec: TableSpec) -> None:
        """Takes the files that someone has deleted out of the table's manifest, so that they are built again."""
        listed = {file.path for file in self._current_files(spec, self._stored(spec))}

        def forget(content: bytes | None) -> bytes:
            kept = [file for file in self._current_files(spec, self._decoded(spec, content)) if file.path not in lost]
            return self._encode(spec, kept, spans(kept))

        if lost := listed and listed.difference(self._objects.list(spec.name)):
            self._objects.update(manifest_path(spec.name), forget)

    def _stored(self, spec: TableSpec) -> Manifest | None:
        return files.read_manifest(self._objects, manifest_path(spec.name), Manifest)

    def _decoded(self, spec: TableSpec, content: bytes | None) -> Manifest | None:
        path = manifest_path(spec.name)
        return None if content is None else files.decode_manifest(self._objects, path, content, Manifest)

    @staticmethod
    def _current_files(spec: TableSpec, manifest: Manifest | None) -> list[DumpedFile]:
        """Returns the manifest's files, unless they are of another version of the table or have other columns."""
        if manifest and (manifest.schema_version, manifest.columns) == (spec.code_version, parquet.columns_of(spec)):
            return manifest.files
        return []

    def _write_part(self, extract: Extract, span: Span, specs: list[TableSpec], *, is_merged: bool) -> None:
        """Writes and names one file of each table, with the rows of one part's ledgers."""

        def build(ledgers: DecodedLedgers) -> dict[str, pl.DataFrame]:
            results = plugin_rows(self._catalog, [spec.name for spec in specs], Batch.of(ledgers), self._constants)
            return {
                spec.name: _with_decimals(spec, parquet.to_file_columns(spec, results[spec.name])) for spec in specs
            }

        batches = list(ordered_map(build, extract.read(Scope(span)), threads=_THREADS, ahead=_THREADS + 1))
        for spec in specs:
            path = layout.file_path(spec.name, layout.new_name(span, is_merged=is_merged))
            self._publish(spec, self._write_file(path, span, pl.concat(batch[spec.name] for batch in batches)))

    def _write_file(self, path: str, span: Span, rows: pl.DataFrame) -> DumpedFile:
        groups = (rows.slice(start, _ROWS_PER_GROUP) for start in range(0, len(rows) + 1, _ROWS_PER_GROUP))
        return parquet.write_file(self._objects, path, span, map(parquet.to_arrow, groups))

    def _publish(self, spec: TableSpec, file: DumpedFile) -> None:
        """Names the file in its table's manifest, in place of any shorter ones within its ledgers.

        Files of another version are then deleted, so that none are mixed.
        """
        outdated: list[DumpedFile] = []

        def add(content: bytes | None) -> bytes:
            old = self._decoded(spec, content)
            current = self._current_files(spec, old)
            outdated[:] = old.files if old and not current else []
            others = [
                one for one in current if not file.from_ledger <= one.from_ledger <= one.to_ledger <= file.to_ledger
            ]
            if not spans(others) & spans([file]) and not _spans_of([file]) <= _spans_of(current):
                current = sorted([*others, file], key=lambda one: one.from_ledger)
            return self._encode(spec, current, spans(current))

        self._objects.update(manifest_path(spec.name), add)
        for old_file in outdated:
            self._objects.delete(old_file.path)

    def _encode(self, spec: TableSpec, listed: list[DumpedFile], ledgers: Ranges) -> bytes:
        ranges = [DumpedRange(*span, None, spec.code_version) for span in ledgers]
        return files.encode_manifest(parquet.manifest_of(spec, self._writer.network, listed, ranges, _TWIN_SUFFIX))

    def _merge_latest(self, spec: TableSpec, content: bytes | None) -> bytes:
        """Merges the append table's new files into a latest table's file, and returns its new manifest."""
        assert spec.latest_of
        append = self._catalog.appends[spec.latest_of].spec
        old, sources = self._decoded(spec, content), self._current_files(append, self._stored(append))
        rows, merged = list[pl.DataFrame](), Ranges()
        if old and (current := self._current_files(spec, old)):
            if content and old.ledgers == spans(sources):
                return content
            # If a process stopped between the file and its manifest, the file is made again from the start.
            with suppress(files.DamagedFileError):
                rows, merged = [self._read(current[0])], old.ledgers
        if not sources:
            return self._encode(spec, [], Ranges())
        key = [feed_name(spec, name) for name in spec.key]
        for file in sources:
            if spans([file]) - merged:
                rows.append(_newest([self._read(file)], key))
                if sum(map(len, rows)) > 2 * len(rows[0]):
                    rows = [_newest(rows, key)]
        (hull,) = spans(sources).hull
        return self._encode(spec, [self._write_file(latest_path(spec.name), hull, _newest(rows, key))], spans(sources))

    def _read(self, file: DumpedFile) -> pl.DataFrame:
        return pl.read_parquet(bytes(files.read_whole(self._objects, file.path, file.sha256)))


def _spans_of(listed: Iterable[DumpedFile]) -> set[Span]:
    return {Span(file.from_ledger, file.to_ledger) for file in listed}


def _newest(frames: Iterable[pl.DataFrame], key: list[str]) -> pl.DataFrame:
    return newest_rows(pl.concat(frames).sort("ledger", "position", maintain_order=True), key)


def _with_decimals(spec: TableSpec, rows: pl.DataFrame) -> pl.DataFrame:
    """Returns the rows with each amount as a decimal, and beside it as text where it has too many digits for that."""
    for name, twin in parquet.twin_columns(spec, _TWIN_SUFFIX).items():
        decimals = parquet.as_decimal(rows[name])
        rows = rows.with_columns(decimals, pl.when(decimals.is_null()).then(name).cast(pl.String).alias(twin))
    return rows
