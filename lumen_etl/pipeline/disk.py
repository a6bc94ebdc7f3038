"""Keeps the private server's disk from filling."""

import logging
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lumen_etl.chain.ranges import Span
from lumen_etl.errors import SourceError
from lumen_etl.sources.choice import Sources
from lumen_etl.store.coverage.scope import Scope

_log = logging.getLogger(__name__)

_SAMPLES = 5
# Measured on mainnet ledgers, with every table and index.
_STORED_PER_SCANNED_BYTE = 3.55
_BYTES_PER_LEDGER = 200


def estimate_bytes(sources: Sources, scopes: Sequence[Scope]) -> int:
    """What storing these ledgers would take, judged by a few of them."""
    if not scopes:
        return 0
    ledgers = sum(scope.span.size for scope in scopes)
    longest = max(scopes, key=lambda scope: scope.span.size)
    sizes: list[int] = []
    for ledger in {longest.span.first + longest.span.size * n // _SAMPLES for n in range(_SAMPLES)}:
        with suppress(SourceError):  # The load reports it, after storing all that comes before.
            source, span = sources.pick(Span(ledger, ledger), with_state=False)
            sizes += [len(scanned.payload) for scanned in source.read(Scope(span, longest.contracts))]
    return int(ledgers * (_BYTES_PER_LEDGER + _STORED_PER_SCANNED_BYTE * sum(sizes) / max(len(sizes), 1)))


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(folder).free


def wait_for_room(folder: Path | None, floor_mb: int) -> None:
    if folder and free_bytes(folder) < floor_mb << 20:
        advice = "Free some space, restart with a lower RETENTION_LEDGERS, or lower MIN_FREE_DISK_MB."
        _log.warning("Paused: under %d MB is free in %s. %s", floor_mb, folder, advice)
        while free_bytes(folder) < floor_mb << 20:
            time.sleep(1)
        _log.warning("Resumed: there is room again.")
