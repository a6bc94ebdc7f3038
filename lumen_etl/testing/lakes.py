"""Writes ledgers as a SEP-54 lake, and replays a lake as if it were a live network."""

import json
import struct
from collections.abc import Sequence
from pathlib import Path

import zstandard

from lumen_etl.chain.networks import Network
from lumen_etl.chain.ranges import Span
from lumen_etl.errors import SourceError
from lumen_etl.sources.lake import Lake
from lumen_etl.sources.lake_layout import CONFIG_KEY, SUFFIXES, LakeLayout
from lumen_etl.testing.chain import Ledgers
from lumen_etl.testing.node_order import in_node_order


class LakeWriter:
    def __init__(
        self, folder: Path, network: Network, layout: LakeLayout | None = None, suffix: str = SUFFIXES[0]
    ) -> None:
        self._folder, self._layout, self._suffix = folder, layout or LakeLayout(), suffix
        config = {
            "networkPassphrase": network.passphrase,
            "version": "1.0",
            "compression": "zstd",
            "ledgersPerBatch": self._layout.ledgers_per_batch,
            "batchesPerPartition": self._layout.batches_per_partition,
        }
        self._put(CONFIG_KEY, json.dumps(config).encode())

    def write(self, first: int, metas: Sequence[bytes]) -> None:
        batch = struct.pack(">III", first, first + len(metas) - 1, len(metas)) + b"".join(metas)
        self._put(self._layout.key(first, self._suffix), zstandard.compress(batch))

    def _put(self, key: str, data: bytes) -> None:
        path = self._folder / key
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".part")  # The rename keeps a reader from seeing half an object.
        draft.write_bytes(data)
        draft.replace(path)


def write_lake(
    ledgers: Ledgers,
    folder: Path,
    *,
    ledgers_per_batch: int = 1,
    batches_per_partition: int = 64_000,
    suffix: str = SUFFIXES[0],
    node_seed: int | None = 0,
) -> Path:
    """Writes the ledgers as a lake in a folder, and returns the folder.

    `node_seed` decides the order of each operation's storage changes. None keeps the order in which they were given.
    """
    writer = LakeWriter(folder, ledgers.network, LakeLayout(ledgers_per_batch, batches_per_partition), suffix)
    for batch in Span(ledgers.first, ledgers.latest).split(ledgers_per_batch):
        metas = map(ledgers.meta, range(batch.first, batch.last + 1))
        writer.write(batch.first, [in_node_order(meta, node_seed) for meta in metas])
    return folder


class LakeReplay:
    """Replays a lake's ledgers, one more at each `close`. It starts with `closed` of them, or by default with all."""

    def __init__(self, url: str | Path, *, closed: int | None = None) -> None:
        self._lake = Lake(str(url))
        if (extent := self._lake.extent()) is None:
            raise SourceError(f"the lake {self._lake} cannot be listed, or is empty")
        self.network, self.first, self._last = self._lake.network, extent.first, extent.last
        self.latest = min(extent.first + (closed or extent.size) - 1, extent.last)

    def close(self) -> int:
        self.latest = min(self.latest + 1, self._last)
        return self.latest

    def meta(self, sequence: int) -> bytes:
        return self._lake.meta(sequence)
