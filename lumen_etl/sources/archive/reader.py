"""Finds a checkpoint in a history archive, and reads its entries with every hash checked."""

from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
import platformdirs

from lumen_etl.chain.networks import Network
from lumen_etl.errors import ChainError, ConfigError, MissingLedgerError, SourceError, XdrError
from lumen_etl.net.object_store import ObjectStore
from lumen_etl.sources.archive import checkpoints
from lumen_etl.sources.archive.batches import EntryBatch, EntryCollector
from lumen_etl.sources.archive.checkpoints import Checkpoint, StateFile
from lumen_etl.sources.archive.downloads import BucketFiles
from lumen_etl.sources.archive.unpacking import GzipStream
from lumen_etl.xdr.buckets.headers import find_header
from lumen_etl.xdr.buckets.scanner import BucketScanner

PUBLIC_ARCHIVES = {
    "mainnet": "https://history.stellar.org/prd/core-live/core_live_001",
    "testnet": "https://history.stellar.org/prd/core-testnet/core_testnet_001",
    "futurenet": "https://history-futurenet.stellar.org",
}
_MAX_HEADERS_BYTES = 1 << 20  # The 64 headers of a checkpoint take about 30 kB.

Progress = Callable[[int, int], None]
"""Takes the number of gzipped bytes that have been read, and the number in all the checkpoint's buckets."""


class _DamagedCacheError(Exception):
    """An earlier read left a damaged download, which has now been removed. The read must start again."""


def archive_url(url: str | None, network: Network | None) -> str:
    """Returns `url`, or else that of the network's public archive. Raises ConfigError if there is neither."""
    if not (url := url or PUBLIC_ARCHIVES.get(network.name if network else "")):
        name = network or "an unnamed network"
        raise ConfigError(f"{name} has no public history archive; give the URL of one with --archive")
    return url


class HistoryArchive:
    """A history archive at a path, or at an `https://`, `s3://` or `gs://` URL."""

    def __init__(
        self, url: str | None = None, network: Network | None = None, *, signed: bool = False, cache: Path | None = None
    ) -> None:
        """Opens the archive at `url`, or the network's public archive if that is None.

        Without a `network`, the archive's own word is taken. `signed` uses the cloud's usual credentials. `cache` is
        the folder for downloads and temporary files, by default `buckets` in the user's cache folder for Lumen ETL.
        """
        self._store = ObjectStore(archive_url(url, network), signed=signed, noun="history archive")
        self._network = network
        self._cache = cache or platformdirs.user_cache_path("lumen-etl") / "buckets"

    def __str__(self) -> str:
        return self._store.name

    def checkpoint(self, ledger: int | None = None) -> Checkpoint:
        """Returns the checkpoint at this ledger, or the archive's newest one.

        Raises ConfigError if the ledger is no checkpoint, MissingLedgerError if the archive lacks it, ChainError if the
        archive is another network's, and SourceError if a file is missing or damaged.
        """
        if ledger is not None and (ledger < 0 or checkpoints.checkpoint_at_or_before(ledger) != ledger):
            before = checkpoints.checkpoint_at_or_before(max(ledger, 0))
            nearest = " and ".join(str(one) for one in (before, before + checkpoints.CHECKPOINT_INTERVAL) if one > 0)
            raise ConfigError(f"ledger {ledger} is not a checkpoint; the nearest: {nearest}")
        state_key = checkpoints.NEWEST_STATE_KEY if ledger is None else checkpoints.state_key(ledger)
        state = self._read_state(state_key, ledger)
        network = self._network_of(state, state_key)
        headers_key = checkpoints.headers_key(state.current_ledger)
        if (packed := self._store.get(headers_key)) is None:
            raise self._missing(headers_key)
        with self._naming_damage(headers_key):
            headers = GzipStream(iter([bytes(packed)])).read(_MAX_HEADERS_BYTES)
            header, bucket_list_hash = find_header(headers, state.current_ledger)
        with self._naming_damage(state_key):
            if state.bucket_list_hash != bucket_list_hash:
                raise XdrError(f"its buckets do not have the hash that the header of ledger {header.sequence} gives")
        return Checkpoint(network, header, state.live_buckets, state.hot_buckets)

    def entries(
        self, checkpoint: Checkpoint, contracts: Collection[str] = (), progress: Progress | None = None
    ) -> Generator[EntryBatch, None, None]:
        """Yields the checkpoint's entries of some contracts, or of all if `contracts` is empty.

        An asset's contract brings that asset's accounts or trustlines. All buckets are read, with calls to `progress`,
        before the first batch. So a missing or damaged one raises a SourceError that names it, and yields nothing.

        Memory is bounded: the wanted records wait in nameless temporary files in the cache folder, which take about
        twice the room of the gzipped buckets when everything is wanted. A remote archive's buckets are saved in that
        folder too. They are removed once the generator is exhausted, and otherwise stay for the next read to resume
        from. A read stops with a SourceError rather than leave less than 256 MiB of the disk free.
        """
        sizes = {bucket: self._size_of(bucket) for bucket in checkpoint.live_buckets + checkpoint.hot_buckets}
        files = BucketFiles(self._store, sizes, self._cache)
        with files.reserve():
            while True:
                with closing(EntryCollector(checkpoint.header, self._cache)) as collector:
                    try:
                        self._collect(checkpoint, contracts, files, collector, progress)
                    except _DamagedCacheError:
                        continue
                    yield from collector.batches()
                    return

    def _collect(
        self,
        checkpoint: Checkpoint,
        contracts: Collection[str],
        files: BucketFiles,
        collector: EntryCollector,
        progress: Progress | None,
    ) -> None:
        """Reads every bucket of the checkpoint, and gives its wanted records to the collector."""
        scanner = BucketScanner(checkpoint.network, contracts)
        buckets = [(bucket, False) for bucket in checkpoint.live_buckets]
        buckets += [(bucket, True) for bucket in checkpoint.hot_buckets]
        done, total = 0, sum(files.sizes[bucket] for bucket, _ in buckets)
        for bucket, is_hot_archive in buckets:
            with self._open_bucket(files, bucket) as stream, closing(stream.pieces()) as pieces:
                for records in scanner.scan(pieces, is_hot_archive=is_hot_archive):
                    collector.add(records)
                    if progress:
                        progress(min(done + stream.packed_bytes_read, total), total)
            done += files.sizes[bucket]

    @contextmanager
    def _open_bucket(self, files: BucketFiles, bucket: str) -> Iterator[GzipStream]:
        """Lends a bucket's stream to a block that scans it, and then checks the bucket's hash.

        The hash is checked even if the scan fails, since that tells a damaged file from one of a newer protocol.
        """
        with self._naming_damage(checkpoints.bucket_key(bucket)), closing(files.read(bucket)) as packed:
            stream, scan_error = GzipStream(packed), None
            try:
                yield stream
            except XdrError as error:
                scan_error = error
            try:
                stream.check_hash(bucket)
            except XdrError:
                if files.discard(bucket):
                    raise _DamagedCacheError from None
                raise
            if scan_error:
                raise scan_error

    def _read_state(self, key: str, ledger: int | None) -> StateFile:
        """Returns the state file at `key`, which must be that of `ledger` unless that is None."""
        if (text := self._store.get(key)) is None:
            if ledger is None:
                raise self._missing(key)
            newest = self._read_state(checkpoints.NEWEST_STATE_KEY, None).current_ledger
            raise MissingLedgerError(f"{self._missing(key)}, for checkpoint {ledger}; its newest is {newest}")
        with self._naming_damage(key):
            state = msgspec.json.decode(text, type=StateFile)
            if ledger not in (None, state.current_ledger):
                raise XdrError(f"it describes ledger {state.current_ledger}")
        return state

    def _network_of(self, state: StateFile, key: str) -> Network:
        """Returns the archive's network, after checking it against the one that the caller expects."""
        named = Network(state.network_passphrase) if state.network_passphrase else None
        if named and self._network and named != self._network:
            raise ChainError(f"the history archive {self} is of {named}, not {self._network}, as its {key} says")
        if (network := named or self._network) is None:
            raise ConfigError(f"{key} in the history archive {self} names no network, so one must be given")
        return network

    def _size_of(self, bucket: str) -> int:
        if (size := self._store.size(checkpoints.bucket_key(bucket))) is None:
            raise self._missing(checkpoints.bucket_key(bucket))
        return size

    def _missing(self, key: str) -> SourceError:
        return SourceError(f"the history archive {self} has no {key}")

    @contextmanager
    def _naming_damage(self, key: str) -> Iterator[None]:
        """Turns the block's complaint about a file's content into a SourceError that names the file."""
        try:
            yield
        except (XdrError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise SourceError(f"cannot use {key} of the history archive {self}: {error}") from None
