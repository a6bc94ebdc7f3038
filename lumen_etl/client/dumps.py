"""Replays a table from its dump, a folder of Parquet files with a manifest, and then continues with the feed."""

import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import repeat
from typing import TYPE_CHECKING, Any

import msgspec

from lumen_etl.chain.ranges import LAST_LEDGER, Ranges
from lumen_etl.client.consumer import Consumer, Consuming, Handler, Progress
from lumen_etl.client.errors import HoleError, IntegrityError, TransportError, UsageError
from lumen_etl.client.feed import Feed
from lumen_etl.client.transport import decoded
from lumen_etl.errors import ConfigError, SourceError
from lumen_etl.formats.cursors import Cursor, row_ids
from lumen_etl.formats.feed import Page, Row
from lumen_etl.formats.manifests import FORMAT, DumpedFile, Manifest, SignedManifest, manifest_path, spans
from lumen_etl.net.object_store import ObjectStore

if TYPE_CHECKING:
    import pyarrow

_ROWS_PER_BATCH = 20_000
_PARSERS: dict[str, Callable[[str], Any]] = {"amount": int, "json": msgspec.json.decode, "decoded": msgspec.json.decode}


@dataclass(frozen=True)
class DumpFile:
    """One file of a dump, as `on_file` gets it. `start` is the cursor from which the replay began."""

    arrow: "pyarrow.Table"
    """The whole file, whose first rows may be behind `start`."""
    start: str | None
    entry: DumpedFile
    manifest: Manifest
    transaction: Any = None
    """The sink's connection, or None without a sink."""

    def trim(self) -> "pyarrow.Table":
        """Returns the file's rows that come after `start`."""
        import pyarrow.compute as pc

        if self.start is None or (start := Cursor.parse(self.start)).last_entered < self.entry.from_ledger:
            return self.arrow
        positions = self.arrow.filter(pc.field("ledger") == start.ledger)["position"].to_pylist()
        behind = sum(position < start.position for position in positions) + min(
            positions.count(start.position), start.served
        )
        return self.arrow.slice(pc.sum(pc.less(self.arrow["ledger"], start.ledger)).as_py() + behind)

    def batches(self) -> Iterator[list[Row]]:
        """Yields the rows after `start` as the feed would give them, with its types, `row_id` and `event_type`."""
        kinds, table = self.manifest.columns, self.manifest.table
        names = [name for name in kinds if name != "position"]
        for batch in self.trim().to_batches(_ROWS_PER_BATCH):
            columns = {name: _values(batch[name], kinds[name]) for name in names}
            key = [batch[name].to_pylist() if kinds[name] == "amount" else columns[name] for name in self.manifest.key]
            ids = row_ids(table, columns[names[0]], key)
            columns = {"event_type": [table] * len(ids), **columns, "row_id": ids}
            yield list(map(dict, map(zip, repeat(tuple(columns)), zip(*columns.values(), strict=True))))


def _values(column: "pyarrow.Array", kind: str) -> list[Any]:
    """Converts an Arrow column to the Python values that the feed gives for this kind of column."""
    if kind == "timestamp":  # Making a datetime is slow, and a ledger's rows share theirs.
        encoded = column.dictionary_encode(null_encoding="encode")
        times = encoded.dictionary.to_pylist()
        return [times[index] for index in encoded.indices.to_numpy().tolist()]
    is_plain = kind in ("text", "address", "hash", "bytes", *_PARSERS) or (
        kind != "bytes_list" and not column.null_count
    )
    values: list[Any] = column.to_numpy(zero_copy_only=False).tolist() if is_plain else column.to_pylist()
    return [value and parse(value) for value in values] if (parse := _PARSERS.get(kind)) else values


@contextmanager
def _store_errors() -> Iterator[None]:
    """Turns the object store's errors into the client's own."""
    try:
        yield
    except ConfigError as error:
        raise UsageError(str(error)) from error
    except SourceError as error:
        raise TransportError(str(error)) from error


class Replayer(Consumer):
    """A consumer that reads what it can from a dump before it follows the feed."""

    def __init__(
        self,
        feed: Feed,
        url: str,
        on_file: Callable[[DumpFile], object] | None,
        on_batch: Handler | None,
        options: Consuming,
        *,
        signed: bool,
        verify: bool,
    ) -> None:
        super().__init__(feed, on_batch, options)
        self._on_file, self._table, self._verify = on_file, feed.parameters["table"], verify
        if "," in self._table or any("table" in labelled for labelled in options.get("filters", {}).values()):
            raise UsageError("a dump is of one table")
        if not on_file and any(options.get(name) for name in ("where", "filters", "on")):
            raise UsageError("filters narrow only the live part, so give `on_file` for the files")
        with _store_errors():
            self._objects = ObjectStore(url, signed=signed, noun="dump folder")

    def run(self) -> Progress:
        with self._running():
            manifest = self._manifest()
            if self.progress.cursor and (page := self._check_for_rewind(self.progress.cursor)).rewind:
                self._roll_back(page.rewind, page.next_cursor)
                self._report_page(page, 0)
            if manifest.end_cursor:
                self._read_files(manifest, Cursor.parse(manifest.end_cursor))
            self._follow()
        return self.progress

    def _get(self, path: str) -> memoryview:
        with _store_errors():
            if (content := self._objects.get(path)) is None:
                raise UsageError(f"there is no {path} in {self._objects.name}")
        return content

    def _manifest(self) -> Manifest:
        """Downloads the table's manifest, and checks its signature and format."""
        envelope = decoded(bytes(self._get(manifest_path(self._table))), SignedManifest)
        if self._verify:
            self._feed.trust.check(envelope.signature, "manifest", self._table, bytes(envelope.manifest), required=True)
        if (manifest := decoded(bytes(envelope.manifest), Manifest)).format != FORMAT:
            raise UsageError("the dump is from a newer lumen-etl; upgrade this one")
        return manifest

    def _check_for_rewind(self, cursor: str | None) -> Page:
        """Returns a page without rows, whose `rewind` tells whether any row before the cursor has changed."""
        feed = replace(self._feed, parameters={"table": self._table, "to_ledger": 0})
        return self._feed.transport.retried(lambda: feed.page(cursor), self._options.get("on_error"))

    def _usable(self, manifest: Manifest) -> Ranges:
        """Returns the dump's ledgers, without the ranges that lack a contract which the reader names."""
        named = self._options.get("where", {}).get("contract_id", [])
        contracts = {named} if isinstance(named, str) else set(named)
        return manifest.ledgers - spans(
            part for part in manifest.ranges if part.contracts and contracts - {*part.contracts}
        )

    def _read_files(self, manifest: Manifest, issued: Cursor) -> None:
        """Hands over the files of the unbroken range in which the reader starts, and moves the cursor past them.

        `issued` is the server's cursor for the dump's end. Files that were rewound since then, or that lie beyond
        `to_ledger`, are left for the feed to supply. The next file downloads while one is handled.
        """
        given, dumped = self.progress.cursor or self._cursor_after_full_rewind, next(iter(manifest.ledgers)).first
        begins = (
            None if given else self._check_for_rewind(None).next_cursor
        )  # Retention can put the feed's start after the dump's.
        start = (
            Cursor.parse(given)
            if given
            else Cursor.before(min(dumped, Cursor.parse(begins).ledger if begins else dumped))
        )
        if start.ledger < dumped:
            raise HoleError(start.ledger, dumped - 1, "are not in the dump; dump again, or start later")
        if (readable := self._usable(manifest).span_of(start.ledger)) is None:
            return
        first, end = readable.first, issued._replace(origin=readable.first).moved_to(readable.last + 1)
        if (
            page := self._check_for_rewind(str(end))
        ).rewind:  # The feed has what takes the place of the files from there on.
            end = end.moved_to(max(page.rewind.ledger, first))
        end = end.moved_to(min(end.ledger, self._options.get("to_ledger", LAST_LEDGER) + 1))
        if cut := next((file for file in manifest.files if file.from_ledger < end.ledger <= file.to_ledger), None):
            end = end.moved_to(cut.from_ledger)
        if start.ledger >= end.ledger or end.ledger == first:
            return
        end = end._replace(origin=start.origin)
        files = [file for file in manifest.files if start.ledger <= file.to_ledger < end.ledger]
        with ThreadPoolExecutor(1) as pool:
            ahead = [pool.submit(self._download, file, manifest) for file in files[:1]]
            for number, entry in enumerate(files, 1):
                if self._stop.is_set():
                    return
                file = DumpFile(ahead.pop().result(), given, entry, manifest)
                ahead += [pool.submit(self._download, later, manifest) for later in files[number : number + 1]]
                self._hand_over_file(file, end.moved_to(entry.to_ledger + 1))
        self.progress = replace(self.progress, cursor=str(end))

    def _download(self, entry: DumpedFile, manifest: Manifest) -> "pyarrow.Table":
        import pyarrow.parquet as pq
        from pyarrow import BufferReader

        content = self._get(entry.path)
        if hashlib.sha256(content).hexdigest() != entry.sha256:
            raise IntegrityError(f"{entry.path} does not have the hash that the manifest gives")
        return pq.ParquetFile(BufferReader(content)).read(list(manifest.columns))

    def _hand_over_file(self, file: DumpFile, after: Cursor) -> None:
        """Gives one file's rows to the handlers in one transaction, which commits with the cursor `after`."""
        with self._committing(str(after)) as transaction:
            if self._on_file:
                self._on_file(replace(file, transaction=transaction))
            else:
                for rows in file.batches():
                    self._hand_over(rows, str(after), transaction)
        rows, skipped = self.progress.rows + file.trim().num_rows, file.manifest.skipped
        passed = (
            one
            for one in skipped
            if one.from_ledger < after.ledger and one.to_ledger > (self.progress.scanned_ledger or 0)
        )
        self._report(Progress(str(after), rows, after.ledger - 1, skipped=tuple(passed)))
