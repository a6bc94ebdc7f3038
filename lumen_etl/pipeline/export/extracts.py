"""Adds ledgers from a source to an extract: a folder of Parquet files with every raw input. It needs no database.

An extract is made of *parts*, each the files of some consecutive ledgers. A part counts only once the manifest names
it, which is done last. So a process can be stopped at any time, and several can write to one extract at once.
"""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby, pairwise

from msgspec.structs import replace

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.config.settings import Settings
from lumen_etl.errors import ChainError, SourceError
from lumen_etl.formats.manifests import EXTRACT_MANIFEST, FORMAT, ExtractManifest, Part, spans
from lumen_etl.net.object_store import ObjectStore
from lumen_etl.pipeline.batch import in_batches
from lumen_etl.pipeline.export import part_merging, parts
from lumen_etl.runtime.concurrency import CORES, ordered_map
from lumen_etl.sources.base import DecodedLedgers, Source, SourceItem, check_ledgers, headers_of
from lumen_etl.sources.choice import Sources
from lumen_etl.sources.extract import files, layout
from lumen_etl.sources.lake import Lake
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.xdr.scan import ScannedLedger

PART_LEDGERS = 1_000
"""A part ends before each multiple of this."""
# A part is sorted in memory, so one of very busy ledgers ends early.
_MAX_PART_BYTES = 512 << 20
_THREADS = min(CORES, 8)


def sources_to_extract(settings: Settings, url: str) -> Sources:
    """Returns the sources from which to fill the extract at `url`: those in the settings, or else its network's."""
    settings = settings.model_copy(update={"extract_url": None})
    if not settings.network and not settings.names_a_source:
        manifest = files.read_manifest(open_folder(url), EXTRACT_MANIFEST, ExtractManifest)
        settings = settings.model_copy(update={"network": manifest and manifest.network})
    return Sources(settings)


def open_folder(url: str) -> ObjectStore:
    return ObjectStore(url, signed=True, noun="extract", create=True)


class ExtractWriter:
    """Writes the raw inputs of one extract. Making one creates the manifest, if there is none."""

    def __init__(self, url: str, sources: Sources, max_protocol: int | None = None) -> None:
        self.url, self.objects, self.network = url, open_folder(url), sources.network
        self._sources, self._max_protocol = sources, max_protocol
        self.on_progress: Callable[[int, int], None] = lambda ledgers, events: None
        """This is called with the numbers of ledgers and of events in each batch that is read."""
        self.manifest = ExtractManifest(FORMAT, self.network.passphrase, [])
        """The manifest as this process last wrote it."""
        self._update_manifest(lambda manifest: manifest)

    @property
    def ledgers(self) -> Ranges:
        return spans(self.manifest.parts)

    def keep_tables(self, names: Collection[str]) -> None:
        """Records that the extract keeps these plugin tables too, so that later runs bring them up to date."""
        if set(names) - set(self.manifest.tables):
            self._update_manifest(lambda manifest: replace(manifest, tables=sorted({*manifest.tables, *names})))

    def extend(self, span: Span) -> int:
        """Writes the span's ledgers that the extract lacks, and returns their number.

        If the source fails, its error is raised after the ledgers before it are written.
        """
        written = 0
        while missing := Ranges([span]) - self.ledgers:
            source, readable = self._sources.pick(next(iter(missing)), with_state=True)
            with closing(self._write_parts(source, readable)) as new_parts:
                for part in new_parts:
                    if not self.publish(part):
                        break  # Another process has written some of these ledgers.
                    written += part.to_ledger - part.from_ledger + 1
        self._merge_short_parts()
        self._delete_abandoned_files()
        return written

    def _merge_short_parts(self) -> None:
        while run := next(part_merging.mergeable_runs(self.manifest.parts, PART_LEDGERS), None):
            try:
                self._merge(run)
            except files.DamagedFileError:
                self._reload_manifest()
                if set(run) <= set(self.manifest.parts):  # Otherwise another process has merged and deleted them.
                    raise

    def _merge(self, run: list[Part]) -> None:
        """Replaces consecutive parts with one. If they are too large for that, only the first few are replaced."""
        batches: list[DecodedLedgers] = []
        while len(batches) < len(run) and not _fill_a_part(batches):
            batches.append(part_merging.read_part(self.objects, run[len(batches)]))
        merged = parts.write_part(self.objects, self.network, run[0].source, batches, is_merged=True)
        merged, replaced = replace(merged, is_full=_fill_a_part(batches)), set(run[: len(batches)])

        def swap(manifest: ExtractManifest) -> ExtractManifest:
            if not replaced <= set(manifest.parts):
                return manifest
            kept = (part for part in manifest.parts if part not in replaced)
            return replace(manifest, parts=sorted([*kept, merged], key=lambda one: one.from_ledger))

        self._update_manifest(swap)
        if merged not in self.manifest.parts:
            self._delete_part(merged)

    def _write_parts(self, source: Source, span: Span) -> Generator[Part]:
        """Stores the files of the span's parts, and yields each part once its files are complete."""
        # An RPC server's URL can hold a key, and a folder's path is nobody else's concern.
        name = f"{source.kind} {source}" if isinstance(source, Lake) and "://" in str(source) else source.kind
        pending: list[DecodedLedgers] = []
        with closing(source.read(Scope(span))) as ledgers:
            groups = _batches_within_parts(check_ledgers(ledgers, self._max_protocol))
            try:
                for batch in ordered_map(parts.decode, groups, threads=_THREADS, ahead=_THREADS + 1):
                    pending.append(batch)
                    self.on_progress(len(batch.headers), len(batch.frames[layout.EVENTS]))
                    last = batch.headers[-1].sequence
                    if (is_full := _fill_a_part(pending)) or last == span.last or (last + 1) % PART_LEDGERS == 0:
                        finished, pending = pending, []
                        yield replace(parts.write_part(self.objects, self.network, name, finished), is_full=is_full)
                        del finished
            except (SourceError, ChainError):
                if pending:
                    yield parts.write_part(self.objects, self.network, name, pending)
                raise

    def publish(self, part: Part) -> bool:
        """Names the part in the manifest. Returns False if that has any of its ledgers already."""

        def add(manifest: ExtractManifest) -> ExtractManifest:
            if spans(manifest.parts) & spans([part]):
                return manifest
            listed = sorted([*manifest.parts, part], key=lambda one: one.from_ledger)
            for before, after in pairwise(listed):
                if before.to_ledger + 1 == after.from_ledger and before.hash != after.previous_hash:
                    raise ChainError(
                        f"the source is on another chain than the extract {self.objects.name}: ledger "
                        f"{after.from_ledger} does not follow from {before.to_ledger}. Extract to another folder"
                    )
            return replace(manifest, parts=listed)

        try:
            self._update_manifest(add)
        except ChainError:
            self._delete_part(part)
            raise
        return part in self.manifest.parts

    def _delete_part(self, part: Part) -> None:
        for path in _paths_of(part):
            self.objects.delete(path)

    def _reload_manifest(self) -> None:
        self.manifest = files.read_manifest(self.objects, EXTRACT_MANIFEST, ExtractManifest) or self.manifest

    def _update_manifest(self, change: Callable[[ExtractManifest], ExtractManifest]) -> None:
        def rewrite(content: bytes | None) -> bytes:
            manifest = ExtractManifest(FORMAT, self.network.passphrase, [])
            if content is not None:
                manifest = files.decode_manifest(self.objects, EXTRACT_MANIFEST, content, ExtractManifest)
            if manifest.network != self.network.passphrase:
                raise ChainError(f"the extract {self.objects.name} is not of {self.network}; choose another folder")
            self.manifest = change(manifest)
            return files.encode_manifest(self.manifest)

        self.objects.update(EXTRACT_MANIFEST, rewrite)

    def _delete_abandoned_files(self) -> None:
        """Deletes the files of merged or unnamed parts, so that a query of a whole folder sees each row once."""
        found = [path for folder in (*layout.SCHEMAS, layout.INDEX_FOLDER) for path in self.objects.list(folder)]
        self._reload_manifest()
        delete_unlisted(self.objects, found, {path for part in self.manifest.parts for path in _paths_of(part)})


def _paths_of(part: Part) -> list[str]:
    return [*(layout.file_path(table, part.name) for table in layout.SCHEMAS), layout.index_path(part.name)]


def _fill_a_part(batches: Sequence[DecodedLedgers]) -> bool:
    return sum(frame.estimated_size() for batch in batches for frame in batch.frames.values()) >= _MAX_PART_BYTES


def delete_unlisted(objects: ObjectStore, found: Iterable[str], listed: Collection[str]) -> None:
    """Deletes each of the `found` files that is not `listed`, and that no manifest can come to name.

    Another process may be about to name a file of new ledgers, or a merged one that no listed file contains. Read the
    manifest after finding the files, or one that was named in between would be deleted.
    """
    listed_spans = set(filter(None, map(layout.span_of, listed)))
    ledgers = Ranges(listed_spans)
    for path in found:
        if path in listed or not (span := layout.span_of(path)) or not Ranges([span]) & ledgers:
            continue
        if not layout.is_merged(path) or any(one.first <= span.first and span.last <= one.last for one in listed_spans):
            objects.delete(path)


def _batches_within_parts(ledgers: Iterator[SourceItem]) -> Iterator[list[ScannedLedger]]:
    """Yields the ledgers in groups for a batch each, none of which spans the end of a part."""
    for _, of_part in groupby(ledgers, lambda ledger: headers_of(ledger)[0].sequence // PART_LEDGERS):
        for group in in_batches(of_part):
            assert isinstance(group, list), "an extract is not made from another"
            yield group
