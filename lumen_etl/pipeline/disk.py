"""Estimates the disk space that a load needs, and pauses writing when too little is free.

Free space is known only for the private server, which is the PostgreSQL that lumen-etl runs itself on this machine.
"""

import logging
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import polars as pl

from lumen_etl.chain.ranges import Span
from lumen_etl.config.settings import Settings
from lumen_etl.errors import SourceError
from lumen_etl.pipeline.batch import Batch
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.pipeline.table_choice import with_companions
from lumen_etl.pipeline.transform.runner import Constants, run_plugins
from lumen_etl.sources.base import DecodedLedgers, Source, SourceItem
from lumen_etl.sources.choice import Sources
from lumen_etl.store.coverage.groups import groups_in
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.schema.tables import CHANGES, EVENTS

_log = logging.getLogger(__name__)

_SAMPLES = 5
# These were measured on mainnet ledgers, with every table and index.
_STORED_PER_SCANNED_BYTE = 3.55
_STORED_PER_DETAIL_BYTE = 3.5
_BYTES_PER_LEDGER = 500
_STORED_PER_FRAME_BYTE = 1.5


def estimate_bytes(sources: Sources, scopes: Sequence[Scope], settings: Settings, catalog: Catalog | None) -> int:
    """Estimates the stored size of these ranges of ledgers and their contracts, by sampling the longest range.

    If the settings choose tables, only those count, and the catalog is needed.
    """
    if not scopes:
        return 0
    ledgers = sum(scope.span.size for scope in scopes)
    longest = max(scopes, key=lambda scope: scope.span.size)
    sizes: list[float] = []
    size_of: Callable[[SourceItem], float] = _stored_bytes
    if settings.tables and catalog:
        size_of = partial(_chosen_bytes, catalog, Constants(sources.network, settings))
    for ledger in {longest.span.first + longest.span.size * n // _SAMPLES for n in range(_SAMPLES)}:
        with suppress(SourceError):  # The load itself reports the error, after storing the earlier ledgers.
            source, span = sources.pick(Span(ledger, ledger), with_state=bool(groups_in(longest.contracts)))
            sizes += map(size_of, source.read(Scope(span, _contracts_in_sample(sources, source, span, longest))))
    mean_size = sum(sizes) / max(len(sizes), 1)
    is_sparse = longest.contracts or settings.tables  # A ledger with no rows then has no header either.
    return int(ledgers * (mean_size + (min(mean_size, _BYTES_PER_LEDGER) if is_sparse else _BYTES_PER_LEDGER)))


def _contracts_in_sample(sources: Sources, source: Source, sample: Span, scope: Scope) -> frozenset[str]:
    """Returns the scope's contracts, with those that its selectors match in the sample, which may not be known yet."""
    if not (selectors := [group.selector for group in groups_in(scope.contracts)]):
        return scope.contracts
    from lumen_etl.pipeline.selection.scanning import survey  # It loads PyArrow, which most writers do not need.

    parts = survey(sources, source, sample, selectors)
    return scope.contracts.union(*(findings.matches(selector) for _, findings in parts for selector in selectors))


def _chosen_bytes(catalog: Catalog, constants: Constants, ledger: SourceItem) -> float:
    """Estimates the size of a ledger's rows in the tables that the settings choose, by making those rows."""
    names = [spec.name for spec in with_companions(catalog, constants.settings.tables)]
    batch = Batch.of(ledger if isinstance(ledger, DecodedLedgers) else [ledger])
    frames = {**batch.raw_rows(), **run_plugins(catalog.needed_for(names), batch, constants)}
    stored = [rows for name in names if isinstance(rows := frames.get(name), pl.DataFrame)]
    return _STORED_PER_FRAME_BYTE * sum(rows.estimated_size() for rows in stored)


def _stored_bytes(ledger: SourceItem) -> float:
    """Estimates the size of a ledger's rows, including those that the built-in plugins make of them."""
    if isinstance(ledger, DecodedLedgers):
        sizes = {table: frame.estimated_size() for table, frame in ledger.frames.items()}
        records = sizes.pop(EVENTS.name) + sizes.pop(CHANGES.name)
        return _STORED_PER_SCANNED_BYTE * records + _STORED_PER_DETAIL_BYTE * sum(sizes.values())
    details = len(ledger.details.payload) if ledger.details else 0
    return _STORED_PER_SCANNED_BYTE * len(ledger.payload) + _STORED_PER_DETAIL_BYTE * details


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(folder).free


def wait_for_room(folder: Path | None, min_free_mb: int) -> None:
    """Blocks until the folder's disk has at least `min_free_mb` megabytes free. With no folder, it returns at once."""
    if folder and free_bytes(folder) < min_free_mb << 20:
        advice = "Free some space, restart with a lower RETENTION_LEDGERS, or lower MIN_FREE_DISK_MB."
        _log.warning("Paused: under %d MB is free in %s. %s", min_free_mb, folder, advice)
        while free_bytes(folder) < min_free_mb << 20:
            time.sleep(1)
        _log.warning("Resumed: there is room again.")
