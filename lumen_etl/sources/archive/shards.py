"""Groups more rows than fit in memory by their `shard` column, with the help of a temporary file.

A *shard* is one 256th of all keys. Every record of a key, and its lifetime's too, falls in the same shard, so each
shard can be resolved by itself.
"""

import io
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import IO

import numpy as np
import polars as pl

from lumen_etl.sources.archive.disk import explain_disk_errors, require_room

SHARDS = 256
MAX_BUFFERED_BYTES = 64 << 20


class ShardedRows:
    """Rows that are all added first, and then read back a few shards at a time. A shard keeps its rows in order."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._empty = pl.DataFrame()
        self._buffered: list[pl.DataFrame] = []
        self._buffered_bytes = 0
        self._extents: dict[int, list[tuple[int, int]]] = defaultdict(list)  # Each is an offset and a size in the file.
        self.sizes = np.zeros(SHARDS)
        """Roughly how many bytes of memory each shard's rows take."""

    def add(self, rows: pl.DataFrame) -> None:
        size = int(rows.estimated_size())
        self.sizes += np.bincount(rows["shard"].to_numpy(), minlength=SHARDS) * (size / max(len(rows), 1))
        self._empty = rows.clear()
        self._buffered.append(rows)
        self._buffered_bytes += size
        if self._buffered_bytes > MAX_BUFFERED_BYTES:
            self._write_buffered()

    def read(self, shards: range) -> pl.DataFrame:
        """Returns the rows of these shards. At least one frame must have been added."""
        if self._file is None:
            self._buffered = [pl.concat(self._buffered, rechunk=True)]
            return self._buffered[0].filter(pl.col("shard").is_between(shards[0], shards[-1]))
        self._write_buffered()
        parts = [self._empty]
        with explain_disk_errors(self._folder):
            for offset, size in (extent for shard in shards for extent in self._extents[shard]):
                self._file.seek(offset)
                parts.append(pl.read_ipc_stream(self._file.read(size)))
        return pl.concat(parts, rechunk=True)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _write_buffered(self) -> None:
        """Moves the buffered rows to the file. The file has no name, so it vanishes even if the process is killed."""
        if not self._buffered:
            return
        with explain_disk_errors(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            require_room(self._folder, self._buffered_bytes)
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 (`close` closes it)
            for rows in pl.concat(self._buffered, rechunk=True).partition_by("shard"):
                packed = io.BytesIO()
                rows.write_ipc_stream(packed, compression="lz4", compat_level=pl.CompatLevel.oldest())
                self._extents[rows["shard"][0]].append((self._file.tell(), packed.tell()))
                self._file.write(packed.getbuffer())
        self._buffered, self._buffered_bytes = [], 0
