"""Reads ledgers from an extract, and fetches only the row groups that the wanted contracts need.

An extract is made of *parts*, each the files of some consecutive ledgers. A part's index says which row groups each
contract needs.
"""

import logging
import time
from bisect import bisect_left
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import polars as pl

from lumen_etl.chain.headers import Header
from lumen_etl.chain.networks import Network
from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.errors import ChainError, ConfigError, MissingLedgerError, SourceError
from lumen_etl.formats.manifests import EXTRACT_MANIFEST, ExtractManifest, Part, PartIndex, spans
from lumen_etl.net.object_store import ObjectStore
from lumen_etl.runtime.concurrency import CORES, ordered_map
from lumen_etl.sources.base import DecodedLedgers
from lumen_etl.sources.extract import files, layout, selection
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.xdr.details.scanner import EVERY_DETAIL

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

_REFRESH_SECS = 60
_MAX_BATCH_LEDGERS = 10_000
_REMOTE_REQUESTS = _PARTS_AHEAD = 16
# Parts from which less than this is needed are fetched many at a time. A larger one is fetched when its turn comes.
_SMALL_FETCH_BYTES = 2 << 20
_EMPTY = {table: pl.DataFrame(schema=schema) for table, schema in layout.SCHEMAS.items()}


@dataclass(frozen=True)
class _Rows:
    """The ledgers that were fetched from one part, with at least the wanted contracts' rows of each table."""

    headers: list[Header]
    frames: dict[str, pl.DataFrame]

    def within(self, span: Span) -> "_Rows":
        first = self.headers[0].sequence
        if span.first <= first and self.headers[-1].sequence <= span.last:
            return self
        frames = {table: frame.filter(pl.col("ledger").is_between(*span)) for table, frame in self.frames.items()}
        return _Rows(self.headers[max(span.first - first, 0) : span.last - first + 1], frames)


class _Prefetched(NamedTuple):
    part_index: PartIndex
    needed: dict[str, set[int]]
    """The numbers of the row groups that the read needs, by table."""
    rows: _Rows | None
    """None if they are too large to be fetched before their turn."""


class _Leftovers(NamedTuple):
    """Where the last read ended, and the parts from there on that it fetched or began to fetch."""

    next_ledger: int
    contracts: frozenset[str]
    fetches: dict[Part, Future[_Prefetched]]


def _has_failed(fetch: Future[_Prefetched]) -> bool:
    return fetch.done() and fetch.exception() is not None


class Extract:
    """A source that reads an extract. Making one fetches the manifest."""

    kind = "extract"
    has_state = True
    is_live = False

    def __init__(self, url: str, network: Network | None = None, *, signed: bool = False) -> None:
        self._objects = ObjectStore(url, signed=signed, noun="extract")
        self._expected_network = network
        self._left = _Leftovers(0, frozenset(), {})
        self._load_manifest()

    def __str__(self) -> str:
        return self._objects.name

    def _load_manifest(self) -> None:
        self._refresh_at = time.monotonic() + _REFRESH_SECS
        if (manifest := files.read_manifest(self._objects, EXTRACT_MANIFEST, ExtractManifest)) is None:
            raise ConfigError(f"{self} is not an extract: it has no {EXTRACT_MANIFEST}. `lumen-etl extract` makes one")
        network = Network(manifest.network)
        if self._expected_network not in (None, network):
            raise ChainError(f"the extract {self} holds {network}, not {self._expected_network}")
        self.network = self._expected_network = network
        self._parts, self.ledgers = manifest.parts, spans(manifest.parts)

    def _read_through_merges(self, span: Span, read: Callable[[Span], Generator[tuple[int, _T]]]) -> Generator[_T]:
        """Yields what `read` yields for each part of the span. It gives each result after the last ledger in it.

        A writer may merge short parts and delete their files meanwhile. The rest is then read by the new manifest.
        """
        while span.first <= span.last:
            parts = self.parts_in(span)
            try:
                with closing(read(span)) as results:
                    for last, result in results:
                        span = Span(last + 1, span.last)
                        yield result
            except files.DamagedFileError:
                self._load_manifest()
                if set(parts) <= set(self._parts):
                    raise

    def refresh_if_due(self) -> None:
        """Fetches the manifest again, at most once a minute, since the extract may have grown."""
        if time.monotonic() >= self._refresh_at:
            try:
                self._load_manifest()
            except SourceError as error:
                _log.warning("%s; going on with the ledgers that it had", error)

    def parts_in(self, span: Span) -> list[Part]:
        """Returns the parts that have the span's ledgers. Raises if the extract lacks any."""
        if missing := Ranges([span]) - self.ledgers:
            raise MissingLedgerError(f"ledgers {missing} are not in the extract {self}, which holds {self.ledgers}")
        first, last = (bisect_left(self._parts, ledger, key=lambda part: part.to_ledger) for ledger in span)
        return self._parts[first : last + 1]

    def header(self, sequence: int) -> Header:
        def read(span: Span) -> Generator[tuple[int, Header]]:
            (part,) = self.parts_in(span)
            rows = self._fetch(part, files.read_index(self._objects, part), {layout.LEDGERS: {0}})
            yield sequence, rows.headers[sequence - part.from_ledger]

        (header,) = self._read_through_merges(Span(sequence, sequence), read)
        return header

    def code_changes(self, span: Span) -> Iterator[Scope]:
        """Yields scopes that have every deployment and upgrade in the span, from the parts' indexes alone."""
        return filter(None, self._read_through_merges(span, self._code_changes_by_part))

    def _code_changes_by_part(self, span: Span) -> Generator[tuple[int, Scope | None]]:
        parts = self.parts_in(span)
        indexes = ordered_map(
            lambda part: files.read_index(self._objects, part), parts, threads=_REMOTE_REQUESTS, ahead=_REMOTE_REQUESTS
        )
        for part, index in zip(parts, indexes, strict=True):
            inside = Span(max(span.first, part.from_ledger), min(span.last, part.to_ledger))
            yield inside.last, Scope(inside, frozenset(index.code_changes)) if index.code_changes else None

    def read(self, scope: Scope, details: frozenset[str] = EVERY_DETAIL) -> Generator[DecodedLedgers]:
        """Yields the scope's ledgers in batches. Parts with few wanted rows share one, since each batch has a cost."""
        pending: list[_Rows] = []
        with closing(self._fetch_parts(scope)) as fetched:
            try:
                for rows in fetched:
                    pending.append(rows)
                    row_count = sum(len(frame) for part in pending for frame in part.frames.values())
                    ledger_count = sum(len(part.headers) for part in pending)
                    if row_count >= selection.BATCH_ROWS or ledger_count >= _MAX_BATCH_LEDGERS:
                        yield from _batches(pending, scope.contracts)
                        pending = []
            except SourceError:
                yield from _batches(pending, scope.contracts)  # The ledgers before the damage can still be stored.
                raise
        yield from _batches(pending, scope.contracts)

    def frames(self, scope: Scope) -> Iterator[tuple[Span, dict[str, pl.DataFrame]]]:
        """Yields each part's ledgers and its rows as they are in the files: unsorted, and at least the scope's."""
        for rows in self._fetch_parts(scope):
            yield Span(rows.headers[0].sequence, rows.headers[-1].sequence), rows.frames

    def _fetch_parts(self, scope: Scope) -> Generator[_Rows]:
        """Yields what the scope needs of each part, in order."""
        return self._read_through_merges(scope.span, lambda span: self._fetch_ahead(Scope(span, scope.contracts)))

    def _fetch_ahead(self, scope: Scope) -> Generator[tuple[int, _Rows]]:
        """Yields each part's last ledger and what the scope needs of that part, while threads fetch ahead.

        A writer reads one segment at a time. So once a read goes on from where the last one ended, the parts after
        its end are fetched too, while the writer commits.
        """
        parts, threads = self.parts_in(scope.span), CORES if self._objects.is_local else _REMOTE_REQUESTS
        earlier, self._left = self._left, _Leftovers(scope.span.last + 1, scope.contracts, {})
        same_filter = earlier.contracts == scope.contracts
        fetches = {part: one for part, one in earlier.fetches.items() if same_filter and not _has_failed(one)}
        is_continued = same_filter and earlier.next_ledger == scope.span.first
        after = bisect_left(self._parts, parts[-1].to_ledger + 1, key=lambda part: part.to_ledger)
        upcoming = parts + self._parts[after : after + len(parts) * is_continued]
        pool = ThreadPoolExecutor(threads)
        try:
            for number, part in enumerate(parts):
                for ahead in upcoming[number : number + _PARTS_AHEAD]:
                    if ahead not in fetches:
                        fetches[ahead] = pool.submit(self._prefetch, ahead, scope.contracts)
                fetched = fetches.pop(part).result()
                rows = fetched.rows or self._fetch(part, fetched.part_index, fetched.needed, threads)
                if scope.span.last < part.to_ledger:
                    fetches[part] = Future()
                    fetches[part].set_result(fetched._replace(rows=rows))
                yield part.to_ledger, rows.within(scope.span)
            self._left.fetches.update((part, one) for part, one in fetches.items() if part in upcoming)
        finally:
            pool.shutdown(wait=False, cancel_futures=not self._left.fetches)

    def _prefetch(self, part: Part, contracts: frozenset[str]) -> _Prefetched:
        """Fetches a part's index, and the row groups that these contracts need if they are small."""
        keys = [layout.SHARED, *(contract[-layout.KEY_CHARS :] for contract in contracts)]
        index, needed, size = files.read_index(self._objects, part), {}, 0
        for table in layout.SCHEMAS:
            pieces, by_key = index.tables[table].files[0].pieces, index.row_groups[table]
            if contracts:
                needed[table] = {number for key in keys for number in by_key.get(key, ())}
            else:
                needed[table] = set(range(len(pieces) - 1))
            size += sum(pieces[number].length for number in needed[table])
        rows = self._fetch(part, index, needed) if size < _SMALL_FETCH_BYTES else None
        return _Prefetched(index, needed, rows)

    def _fetch(self, part: Part, index: PartIndex, needed: dict[str, set[int]], threads: int = 1) -> _Rows:
        """Returns the rows in the `needed` row groups of each table of one part."""

        def read(table: str) -> pl.DataFrame:
            if not needed[table]:
                return _EMPTY[table]
            file = index.tables[table].files[0]
            frame = files.read_row_groups(self._objects, file, needed[table])
            if frame.schema != _EMPTY[table].schema:
                raise files.DamagedFileError(self._objects, file.path, f"does not have the columns of {table}")
            return frame

        fetched = ordered_map(read, needed, threads=threads, ahead=len(needed)) if threads > 1 else map(read, needed)
        frames = dict(zip(needed, fetched, strict=True))
        headers = _headers(frames[layout.LEDGERS], bytes.fromhex(part.previous_hash))
        found = headers[0].sequence, headers[-1].sequence, (headers[-1].hash or b"").hex()
        if found != (part.from_ledger, part.to_ledger, part.hash):
            raise files.DamagedFileError(self._objects, EXTRACT_MANIFEST, f"misstates the ledgers of {part.name}")
        return _Rows(headers, frames)


def _headers(ledgers: pl.DataFrame, previous_hash: bytes) -> list[Header]:
    """Returns the headers of a part's rows of `ledgers`. `previous_hash` is that of the ledger before the first."""
    hashes = ledgers["hash"].str.decode("hex").to_list()
    sequences, times = ledgers["ledger"].to_list(), ledgers["closed_at"].dt.epoch("s").to_list()
    return list(map(Header, sequences, times, hashes, [previous_hash, *hashes], ledgers["protocol"].to_list()))


def _batches(parts: Sequence[_Rows], contracts: frozenset[str]) -> Iterator[DecodedLedgers]:
    if parts:
        frames = {table: pl.concat(part.frames[table] for part in parts) for table in layout.SCHEMAS}
        headers = [header for part in parts for header in part.headers]
        yield from selection.in_batches(headers, selection.select_contracts(frames, contracts))
