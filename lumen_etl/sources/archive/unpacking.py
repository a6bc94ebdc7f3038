"""Unpacks a history archive's gzipped files. It uses ISA-L, which is more than twice as fast as zlib."""

import io
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from typing import Any

from isal import igzip
from isal.igzip_lib import IsalError

from lumen_etl.errors import XdrError

_PIECE_BYTES = 8 << 20


class GzipStream:
    """Unpacks a gzipped file that arrives in pieces, and hashes what comes out. Damage is raised as XdrError."""

    def __init__(self, packed: Iterator[bytes]) -> None:
        self._packed = _PieceReader(packed)
        self._file = igzip.IGzipFile(fileobj=self._packed, mode="rb")  # type: ignore[no-untyped-call]
        self._hash = sha256()
        self._damage: str | None = None

    @property
    def packed_bytes_read(self) -> int:
        return self._packed.position

    def read(self, size: int) -> bytes:
        """Returns the next `size` unpacked bytes, or fewer at the end of the file."""
        if self._damage is None:
            try:
                data: bytes = self._file.read(size)
            except EOFError:
                self._damage = "it is cut short"
            except (OSError, IsalError) as error:  # type: ignore[misc]  # Its stub calls the class an instance.
                self._damage = f"it is not valid gzip ({error})"
            else:
                self._hash.update(data)
                return data
        raise XdrError(self._damage)

    def check_hash(self, expected: str) -> None:
        """Reads what is left of the file, and raises unless the whole has this SHA-256 when unpacked."""
        while self.read(_PIECE_BYTES):
            pass
        if self._hash.hexdigest() != expected:
            raise XdrError("its content does not have the hash in its name")

    def pieces(self) -> Generator[bytes, None, None]:
        """Yields the rest of the unpacked file. A thread unpacks each piece while the caller uses the one before."""
        with ThreadPoolExecutor(1, "unpack") as thread:
            upcoming = thread.submit(self.read, _PIECE_BYTES)
            while piece := upcoming.result():
                upcoming = thread.submit(self.read, _PIECE_BYTES)
                yield piece


class _PieceReader(io.RawIOBase):
    """Presents pieces of bytes as a file."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._unread = filter(None, pieces), memoryview(b"")
        self.position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._unread = self._unread or memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(self._unread))
        buffer[:size], self._unread = self._unread[:size], self._unread[size:]
        self.position += size
        return size
