"""Builds and parses the names of the objects in a SEP-54 data lake."""

import re
from dataclasses import dataclass

from lumen_etl.chain.ranges import Span

CONFIG_KEY = ".config.json"
SUFFIXES = (".xdr.zst", ".xdr.zstd")  # Galexie wrote the second before version 23.

_NAME = re.compile(r"(?:^|/)[0-9A-F]{8}--(\d+)(?:-(\d+))?(?:\.xdr\.zstd?|/)?$")


@dataclass(frozen=True)
class LakeLayout:
    """How a lake groups ledgers into batches, and batches into folders.

    The defaults are those of Galexie, its exporter.
    """

    ledgers_per_batch: int = 1
    batches_per_partition: int = 64_000

    def key(self, ledger: int, suffix: str = SUFFIXES[0]) -> str:
        """Returns the name of the batch that holds a ledger."""
        batch = _name(ledger, self.ledgers_per_batch) + suffix
        if self.batches_per_partition == 1:
            return batch
        return f"{_name(ledger, self.ledgers_per_batch * self.batches_per_partition)}/{batch}"


def _name(ledger: int, size: int) -> str:
    """Names the group of `size` ledgers that holds this one. The inverted hex prefix makes newer groups sort first."""
    start = ledger - ledger % size
    return f"{0xFFFFFFFF - start:08X}--{start}" + (f"-{start + size - 1}" if size > 1 else "")


def span_of(key: str) -> Span | None:
    """Returns the ledgers that a batch or a folder is named for, or None for any other name."""
    match = _NAME.search(key)
    return Span(int(match[1]), int(match[2] or match[1])) if match else None
