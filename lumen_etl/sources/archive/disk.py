"""Keeps the reading of an archive from filling the disk."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lumen_etl.errors import SourceError

RESERVED_BYTES = 256 << 20
"""This much of the disk is left free, since the database may be on it too."""


def require_room(folder: Path, size: int) -> None:
    """Raises unless `size` more bytes fit on the folder's disk."""
    free = shutil.disk_usage(folder).free
    if size and free < size + RESERVED_BYTES:
        raise SourceError(
            f"reading the archive needs another {size + RESERVED_BYTES >> 20:,} MiB in {folder}, "
            f"where only {free >> 20:,} MiB are free"
        )


@contextmanager
def explain_disk_errors(folder: Path) -> Iterator[None]:
    """Turns an OSError in the block into a SourceError that names the folder."""
    try:
        yield
    except OSError as error:
        raise SourceError(f"could not use the folder {folder} to read the archive: {error}") from None
