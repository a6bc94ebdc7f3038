"""Reads ledgers from a SEP-54 data lake: compressed batches of ledger meta in a folder or an object store."""

import struct
import threading
from collections.abc import Generator
from functools import cached_property
from typing import Annotated

import msgspec
import zstandard

from lumen_etl.chain.headers import Header
from lumen_etl.chain.networks import Network
from lumen_etl.chain.ranges import FIRST_LEDGER, Span
from lumen_etl.errors import ChainError, ConfigError, MissingLedgerError, SourceError, XdrError
from lumen_etl.net.object_store import ObjectStore
from lumen_etl.runtime.concurrency import CORES, ordered_flat_map, ordered_map
from lumen_etl.sources.lake_layout import CONFIG_KEY, SUFFIXES, LakeLayout, span_of
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.xdr.details.scanner import EVERY_DETAIL
from lumen_etl.xdr.scan import ScannedLedger, Scanner, split_ledgers

_LEDGERS_AHEAD = 256
_LEDGERS_PER_TASK = 16
_REMOTE_REQUESTS = 64
_BATCH_HEADER = struct.Struct(">III")


class _Config(msgspec.Struct, rename="camel"):
    ledgers_per_batch: Annotated[int, msgspec.Meta(ge=1)]
    batches_per_partition: Annotated[int, msgspec.Meta(ge=1)]
    network_passphrase: str = ""
    compression: str = "zstd"


class Lake:
    """A source that reads a lake. Making one fetches the lake's config, to learn its layout and network."""

    kind = "lake"
    has_state = True
    is_live = False

    def __init__(self, url: str, network: Network | None = None, *, signed: bool = False) -> None:
        self._objects = ObjectStore(url, signed=signed)
        self._suffixes = SUFFIXES
        config = self._read_config()
        self._layout = (
            LakeLayout(config.ledgers_per_batch, config.batches_per_partition) if config else self._infer_layout()
        )
        found = Network(config.network_passphrase) if config and config.network_passphrase else network
        if found is None:
            raise ConfigError(f"the lake {self} has no {CONFIG_KEY} to name its network; name it with --network")
        if network and network != found:
            raise ChainError(f"the lake {self} holds {found}, not {network}")
        self.network = found

    def __str__(self) -> str:
        return self._objects.name

    def _read_config(self) -> _Config | None:
        if (data := self._objects.get(CONFIG_KEY)) is None:
            return None
        try:
            config = msgspec.json.decode(bytes(data).decode("utf-8-sig"), type=_Config)
        except (msgspec.MsgspecError, UnicodeError) as error:
            raise SourceError(f"{self}/{CONFIG_KEY} is not a SEP-54 config: {error}") from None
        if config.compression.lower() != "zstd":
            raise SourceError(f"the lake {self} is compressed with {config.compression}; only zstd is supported")
        return config

    def _infer_layout(self) -> LakeLayout:
        """Works out the layout of a lake without a config from its objects' names, if they can be listed."""
        if not self._objects.can_list:
            return LakeLayout()
        if not self._top_level:
            raise SourceError(f"{self} is not a SEP-54 lake: it has no {CONFIG_KEY} and no ledgers")
        top, batch = self._top_level[0][0], self._edge_batch(newest=False)
        return LakeLayout(batch.size, top.size // batch.size) if batch else LakeLayout()

    @cached_property
    def _top_level(self) -> list[tuple[Span, str]]:
        return self._listing(None)

    def _listing(self, folder: str | None) -> list[tuple[Span, str]]:
        """Returns the ledgers and key of each batch in a folder, in order.

        None lists the top level, with its folders.
        """
        # A folder's listing can include an empty object that marks the folder and has its name.
        keys = [key for key in self._objects.list(folder) if folder is None or key.endswith(SUFFIXES)]
        return sorted((span, key) for key in keys if (span := span_of(key)))

    def _edge_batch(self, *, newest: bool) -> Span | None:
        """Returns the ledgers of the lake's oldest or newest batch."""
        for span, key in reversed(self._top_level) if newest else self._top_level:
            if batches := [(span, key)] if key.endswith(SUFFIXES) else self._listing(key):
                return batches[-1 if newest else 0][0]
        return None

    def extent(self) -> Span | None:
        """Returns the span from the lake's oldest ledger to its newest, or None if it is empty or cannot be listed."""
        if not self._objects.can_list:
            return None
        self.__dict__.pop("_top_level", None)  # The lake may have grown.
        oldest, newest = self._edge_batch(newest=False), self._edge_batch(newest=True)
        return Span(max(oldest.first, FIRST_LEDGER), newest.last) if oldest and newest else None

    def read(self, scope: Scope, details: frozenset[str] = EVERY_DETAIL) -> Generator[ScannedLedger]:
        """Yields the scope's ledgers in order, while threads fetch and scan those ahead."""
        batch_size = self._layout.ledgers_per_batch
        ahead = max(_LEDGERS_AHEAD // batch_size, 2)
        local = threading.local()

        def scan(span: Span, download: tuple[str, memoryview] | None = None) -> list[ScannedLedger]:
            if not hasattr(local, "scanner"):
                local.scanner = Scanner(scope.contracts, self.network, details)
                local.zstd = zstandard.ZstdDecompressor()
            return self._scan(span, *(download or self._fetch(span)), local.scanner, local.zstd)

        if self._objects.is_local:
            # A task takes several objects, since handing one between threads costs a tenth of scanning it.
            group = batch_size * max(_LEDGERS_PER_TASK // batch_size, 1)
            return ordered_flat_map(
                lambda spans: (ledger for span in spans.split(batch_size) for ledger in scan(span)),
                scope.span.split(group),
                threads=CORES,
                ahead=max(_LEDGERS_AHEAD // group, 2),
            )
        spans = scope.span.split(batch_size)
        downloads = ordered_map(lambda span: (span, self._fetch(span)), spans, threads=_REMOTE_REQUESTS, ahead=ahead)
        return ordered_flat_map(lambda item: scan(*item), downloads, threads=CORES, ahead=min(ahead, 2 * CORES))

    def header(self, sequence: int) -> Header:
        span = Span(sequence, sequence)
        return self._scan(span, *self._fetch(span), Scanner(), zstandard.ZstdDecompressor())[0].header

    def meta(self, sequence: int) -> bytes:
        """Returns one ledger's LedgerCloseMeta as XDR."""
        _, data = self._fetch(Span(sequence, sequence))
        with zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True) as stream:
            first, _, count = _BATCH_HEADER.unpack(stream.read(_BATCH_HEADER.size))
            return stream.readall() if count == 1 else split_ledgers(stream.readall())[sequence - first]

    def _fetch(self, span: Span) -> tuple[str, memoryview]:
        """Returns the key and bytes of the batch that holds the span.

        The suffix that worked is tried first next time.
        """
        suffixes = self._suffixes
        for suffix in suffixes:
            key = self._layout.key(span.first, suffix)
            if (data := self._objects.get(key)) is not None:
                self._suffixes = suffixes if suffix == suffixes[0] else suffixes[::-1]
                return key, data
        key = self._layout.key(span.first, suffixes[0])
        raise MissingLedgerError(f"ledger {span.first} is not in the lake: there is no {self}/{key}")

    def _scan(
        self, span: Span, key: str, data: memoryview, scanner: Scanner, zstd: zstandard.ZstdDecompressor
    ) -> list[ScannedLedger]:
        """Scans one downloaded batch and returns the span's ledgers.

        It checks that the batch holds what its name says.
        """
        ledgers = []
        try:
            # Streamed, since a frame need not state its size, and a large batch need not fit in memory.
            with zstd.stream_reader(data, read_across_frames=True) as stream:
                first, last, count = _BATCH_HEADER.unpack(stream.read(_BATCH_HEADER.size))
                if count != last - first + 1 or {self._layout.key(first), self._layout.key(last)} != {
                    self._layout.key(span.first)
                }:
                    raise XdrError(f"it holds {count} ledgers, numbered {first} to {last}")
                for expected, ledger in enumerate(scanner.scan(stream.readinto, count), first):
                    if ledger.header.sequence != expected:
                        raise XdrError(f"it holds ledger {ledger.header.sequence} in the place of {expected}")
                    if span.first <= expected <= span.last:
                        ledgers.append(ledger)
        except struct.error:
            raise SourceError(f"cannot use {self}/{key}: the data is cut short") from None
        except (XdrError, zstandard.ZstdError) as error:
            raise SourceError(f"cannot use {self}/{key}: {error}") from None
        if len(ledgers) != span.size:
            missing = span.first if span.first < first else max(last + 1, span.first)
            raise MissingLedgerError(f"ledger {missing} is not in the lake: {self}/{key} holds only {first} to {last}")
        return ledgers
