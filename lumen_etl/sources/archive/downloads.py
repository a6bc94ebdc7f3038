"""Keeps downloaded buckets on disk, so that an interrupted read of an archive goes on where it stopped."""

import fcntl
import os
from collections.abc import Collection, Generator, Iterator, Mapping
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

from lumen_etl.errors import SourceError
from lumen_etl.net.object_store import ObjectStore
from lumen_etl.sources.archive.checkpoints import bucket_key
from lumen_etl.sources.archive.disk import explain_disk_errors, require_room

_PIECE_BYTES = 1 << 20


class BucketFiles:
    """The gzipped buckets of one checkpoint. Those of a remote archive are saved in a cache as they are read."""

    def __init__(self, store: ObjectStore, sizes: Mapping[str, int], cache: Path) -> None:
        """`sizes` has the size of each bucket's file by its hash, or 0 where the server does not tell."""
        self._store, self.sizes = store, sizes
        # Two archives can compress one bucket differently, so neither can finish the other's download.
        self._folder = cache / sha256(store.name.encode()).hexdigest()[:16]
        self._resumed: set[str] = set()

    @contextmanager
    def reserve(self) -> Iterator[None]:
        """Takes the cache for this reader, checks that the downloads will fit, and empties it if the block succeeds.

        Buckets that an earlier read left, and that this checkpoint lacks, are removed first.
        """
        if self._store.is_local:
            yield
            return
        with explain_disk_errors(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            lock = os.open(self._folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SourceError(f"another process is already downloading {self._store.name}") from None
            self._remove_all_but(self.sizes)
            self._resumed = set(filter(self._cached_size, self.sizes))
            missing = sum(max(size - self._cached_size(bucket), 0) for bucket, size in self.sizes.items())
            require_room(self._folder, missing)
            yield
            self._remove_all_but(())
        finally:
            os.close(lock)

    def read(self, bucket: str) -> Generator[bytes, None, None]:
        """Yields a bucket's file in pieces: first what the cache has of it, and then the rest from the archive."""
        if self._store.is_local:
            yield from self._store.stream(bucket_key(bucket))
            return
        with explain_disk_errors(self._folder), self._path(bucket).open("a+b") as file:
            file.seek(0)
            while piece := file.read(_PIECE_BYTES):
                yield piece
            if not 0 < self.sizes[bucket] <= file.tell():
                for piece in self._store.stream(bucket_key(bucket), file.tell()):
                    require_room(self._folder, len(piece))
                    file.write(piece)
                    yield piece

    def discard(self, bucket: str) -> bool:
        """Removes a damaged download. Returns True if an earlier read began it, so the archive's copy may be sound."""
        if not self._store.is_local:
            self._path(bucket).unlink(missing_ok=True)
        was_resumed = bucket in self._resumed
        self._resumed.discard(bucket)
        return was_resumed

    def _path(self, bucket: str) -> Path:
        return self._folder / f"{bucket}.xdr.gz"

    def _cached_size(self, bucket: str) -> int:
        return self._path(bucket).stat().st_size if self._path(bucket).exists() else 0

    def _remove_all_but(self, buckets: Collection[str]) -> None:
        with explain_disk_errors(self._folder):
            for path in set(self._folder.glob("*.xdr.gz")) - set(map(self._path, buckets)):
                path.unlink()
