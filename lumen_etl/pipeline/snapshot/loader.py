"""Loads one snapshot, from opening the history archive to publishing the latest tables.

A *checkpoint* is a ledger whose whole state the archive has. A *seed* is a latest table's row that is made from it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import polars as pl
import psycopg

from lumen_etl.chain.networks import Network
from lumen_etl.config.settings import Settings
from lumen_etl.contracts.spec import Code
from lumen_etl.contracts.wasm import read_code
from lumen_etl.errors import StoreError
from lumen_etl.pipeline import disk
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.pipeline.snapshot.executables import SCHEMA, executables_in
from lumen_etl.pipeline.snapshot.seeding import SeededBatch, Seeder
from lumen_etl.pipeline.table_choice import with_companions
from lumen_etl.runtime.concurrency import CORES, ordered_map
from lumen_etl.sources.archive import Checkpoint, EntryBatch, HistoryArchive
from lumen_etl.store.coverage import headers
from lumen_etl.store.coverage.fill_rewinds import rewinding_fills
from lumen_etl.store.coverage.groups import NO_SUCH_CONTRACT
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.tables import Seeding, TableSpec
from lumen_etl.store.snapshots import code, staging
from lumen_etl.store.snapshots.following import want_ledgers_since
from lumen_etl.store.snapshots.publication import Publication, SeededTable, check_declarations
from lumen_etl.store.snapshots.records import SeedScope, Snapshot, read_snapshots, scope_to_seed, seed_version
from lumen_etl.store.snapshots.staging import StagedSeeds
from lumen_etl.store.snapshots.superseded import NO_CONTRACT
from lumen_etl.store.write import merging

# Each thread has a batch in memory, and more of them would only wait for PostgreSQL.
_THREADS = min(CORES, 3)

Phase = Literal["finding", "reading", "loading", "indexing", "publishing"]
Progress = Callable[[Phase, float], None]
"""Takes the phase that a snapshot is in, and how much of that phase is done, from 0 to 1."""


@dataclass
class SnapshotReport:
    """What a snapshot loaded."""

    ledger: int
    is_new: bool = True
    """False if every table had this checkpoint or a later one already, so that nothing was loaded."""
    entries: int = 0
    """The number of storage entries, balances and lifetimes that were read."""
    contracts: int = 0
    wasms: int = 0
    not_deployed: list[str] = field(default_factory=list)
    """The selected contracts that had no instance at the checkpoint."""
    rows: dict[str, int] = field(default_factory=dict)
    """The number of seeds, by table."""
    unsuited: list[str] = field(default_factory=list)
    """The tables that were not seeded, because their rows depend on how an entry changed and not only on its value."""


def open_archive(settings: Settings, network: Network | None) -> HistoryArchive:
    """Returns the archive that the settings name, or else the network's public one."""
    cache = settings.lumen_home / "buckets"
    return HistoryArchive(settings.history_archive_url, network, signed=settings.lake_credentials, cache=cache)


def load_snapshot(
    pipeline: Pipeline,
    ledger: int | None = None,
    contracts: frozenset[str] = frozenset(),
    *,
    force: bool = False,
    on_progress: Progress = lambda phase, fraction: None,
) -> SnapshotReport:
    """Seeds the latest tables from the checkpoint at `ledger`, or the newest, for these contracts or else for all.

    A table that has this checkpoint or a later one already is left alone, unless `force` is set.
    """
    archive = open_archive(pipeline.settings, pipeline.database.network)
    checkpoint = archive.checkpoint(ledger)
    try:
        headers.check(pipeline.prepare_database(), [checkpoint.header])
        pipeline.record_table_versions(pipeline.catalog.everything)
        with staging.snapshot_session(pipeline.database) as connection:
            report = _Load(pipeline, connection, checkpoint, contracts, on_progress).run(archive, force=force)
            merging.merge(connection, wait=True)
            return report
    except psycopg.Error as error:
        raise StoreError(f"the database failed during the snapshot; run it again: {error}") from error


def has_snapshot(pipeline: Pipeline, contracts: frozenset[str]) -> bool:
    """Returns whether every table that can be seeded has a current snapshot of these contracts, from any checkpoint."""
    return not any(_plan(pipeline.prepare_database(), pipeline, contracts, 0))


def _plan(
    connection: Connection, pipeline: Pipeline, contracts: frozenset[str], ledger: int, *, force: bool = False
) -> Iterator[tuple[TableSpec, SeedScope]]:
    """Yields each table that needs the checkpoint `ledger`, with the contracts that it needs.

    A table that can no longer be seeded is included if it has seeds, so that it loses them. If the settings choose
    tables, the others are left out.
    """
    catalog = pipeline.catalog
    chosen = {spec.name for spec in with_companions(catalog, pipeline.settings.tables)}
    for spec in catalog.latests.values():
        if chosen and spec.latest_of not in chosen:
            continue
        snapshots = read_snapshots(connection, spec)
        always_read = _seeders_contracts(catalog, spec) | ({NO_CONTRACT} if spec.spans_contracts else set())
        scope = scope_to_seed(spec, {} if force else snapshots, contracts and contracts | always_read, ledger)
        if scope and (spec.seeding or snapshots):
            yield spec, scope


def _seeders_contracts(catalog: Catalog, spec: TableSpec) -> frozenset[str]:
    """Returns the contracts that a table's `seeds` functions name, which are read under any filter."""
    return frozenset(contract for rule in catalog.seeders[spec.name] for contract in rule.contracts)


class _Load:
    """One run of a snapshot, on the connection of `staging.snapshot_session`."""

    def __init__(
        self,
        pipeline: Pipeline,
        connection: Connection,
        checkpoint: Checkpoint,
        contracts: frozenset[str],
        on_progress: Progress,
    ) -> None:
        self._pipeline, self._connection, self._checkpoint = pipeline, connection, checkpoint
        self._contracts, self._on_progress = contracts, on_progress
        self._report = SnapshotReport(checkpoint.ledger)
        self._codes: list[Code] = []
        self._executables = [pl.DataFrame(schema=SCHEMA)]

    def run(self, archive: HistoryArchive, *, force: bool) -> SnapshotReport:
        pipeline, connection, report = self._pipeline, self._connection, self._report
        scopes = dict(_plan(connection, pipeline, self._contracts, report.ledger, force=force))
        if not scopes and any(spec.seeding for spec in pipeline.catalog.latests.values()):
            return SnapshotReport(report.ledger, is_new=False)
        check_declarations(connection, list(scopes))
        snapshot_id = staging.new_snapshot_id(connection)
        staged = {spec.name: StagedSeeds(pipeline.database, connection, spec, snapshot_id) for spec in scopes}
        self._stage(archive, {spec: scope for spec, scope in scopes.items() if spec.seeding}, staged)
        tables = []
        for spec, scope in scopes.items():
            seeding = Seeding.NONE if spec.name in report.unsuited else spec.seeding
            snapshot = Snapshot(snapshot_id, report.ledger, seed_version(spec), seeding)
            tables.append(SeededTable(staged[spec.name], scope, snapshot))
            if seeding:
                report.rows[spec.name] = staged[spec.name].count
        self._on_progress("indexing", 0)
        publication = Publication(pipeline.database, connection, self._checkpoint.header, tables)
        publication.prepare()
        self._on_progress("publishing", 0)
        executables = pl.concat(self._executables)
        report.contracts, report.wasms = len(executables), len(self._codes)
        report.not_deployed = sorted(self._contracts.difference(executables["subject"], [NO_SUCH_CONTRACT]))
        code.record_codes(connection, self._codes)
        code.record_executables(connection, executables, report.ledger)
        with_state = pipeline.settings.reads_whole_ledgers
        with rewinding_fills(connection):
            publication.publish(
                partial(want_ledgers_since, connection, report.ledger, self._contracts, with_state=with_state)
            )
        return report

    def _stage(
        self, archive: HistoryArchive, scopes: Mapping[TableSpec, SeedScope], staged: Mapping[str, StagedSeeds]
    ) -> None:
        """Reads the checkpoint's entries, and copies their seeds to the staged tables."""
        pipeline, contracts, report = self._pipeline, self._contracts, self._report
        seeder = Seeder(pipeline.catalog, pipeline.constants, report.ledger, contracts, scopes)

        def transform(batch: EntryBatch) -> tuple[EntryBatch, SeededBatch, pl.DataFrame]:
            return batch, seeder.seed(batch), executables_in(batch, contracts)

        to_read = contracts and contracts.union(*(_seeders_contracts(pipeline.catalog, spec) for spec in scopes))
        depend_on_creation: set[str] = set()
        see_only_removals: set[str] = set()
        with ExitStack() as stack:
            for table in staged.values():
                stack.callback(table.abandon)
            entries = archive.entries(
                self._checkpoint, to_read, lambda done, size: self._on_progress("reading", done / size)
            )
            stack.enter_context(closing(entries))
            results = stack.enter_context(closing(ordered_map(transform, entries, threads=_THREADS, ahead=_THREADS)))
            for batch, seeded, executables in results:
                if cluster := pipeline.database.cluster:
                    disk.wait_for_room(cluster.folder, pipeline.settings.min_free_disk_mb)
                depend_on_creation |= seeded.depend_on_creation
                see_only_removals |= seeded.see_only_removals
                for name in seeded.seeds.keys() - depend_on_creation:
                    staged[name].add((seeds := seeded.seeds[name]).rows, seeds.count)
                    if seeds.displaced is not None:
                        staged[name].add_displaced(seeds.displaced)
                self._codes += map(read_code, batch.wasms)
                self._executables.append(executables)
                report.entries += len(batch.changes) + len(batch.account_changes) + len(batch.lifetime_changes)
                self._on_progress("loading", batch.fraction_done)
            report.unsuited = sorted(
                depend_on_creation | {name for name in see_only_removals if not staged[name].count}
            )
            for name in staged.keys() - report.unsuited:
                staged[name].end_copy()
