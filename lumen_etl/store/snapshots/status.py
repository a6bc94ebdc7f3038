"""Describes the snapshots that a database has, and finds the latest tables that need one again."""

from collections import defaultdict
from typing import NamedTuple

from lumen_etl.store.coverage.scope import EVERY_CONTRACT
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.store.schema.tables import Seeding
from lumen_etl.store.snapshots.records import read_snapshots
from lumen_etl.store.write.latest import all_latest_tables


class LoadedSnapshot(NamedTuple):
    """A checkpoint, with the contracts and the tables that have it. No contracts means every contract."""

    ledger: int
    contracts: list[str]
    tables: list[str]

    def __str__(self) -> str:
        count = len(self.contracts)
        whose = "every contract" if not count else self.contracts[0] if count == 1 else f"{count:,} contracts"
        return f"ledger {self.ledger}, of {whose}"


class SnapshotStatus(NamedTuple):
    loaded: list[LoadedSnapshot]
    """The snapshots that are current in some table, newest first."""
    lacking: list[str]
    """The tables that are new or have changed since a snapshot, or in which one was interrupted."""

    @property
    def notice(self) -> str | None:
        """A message that says what to run for the `lacking` tables, or None if there are none."""
        if not self.lacking:
            return None
        return (
            f"The snapshot is missing or out of date in {', '.join(self.lacking)}: a table is new or has changed, or a "
            "load was interrupted. Stored ledgers cannot rebuild those rows. Load them with `lumen-etl snapshot`."
        )


def read_snapshot_status(connection: Connection) -> SnapshotStatus:
    by_table = {
        spec: read_snapshots(connection, spec) for spec in all_latest_tables(declared_tables(connection).values())
    }
    contracts: dict[int, set[str]] = defaultdict(set)
    tables: dict[int, set[str]] = defaultdict(set)
    lacking = []
    for spec, snapshots in by_table.items():
        is_new = spec.seeding and not snapshots and any(by_table.values())
        if is_new or not all(snapshot.is_current(spec) for snapshot in snapshots.values()):
            lacking.append(spec.name)
        for contract, snapshot in snapshots.items():
            if snapshot.seeding and snapshot.is_current(spec):
                tables[snapshot.ledger].add(spec.name)
                # A table that is seeded in part also names the contracts that are read for it under any filter.
                if contract and (snapshot.seeding == Seeding.WHOLE or not spec.seeders):
                    contracts[snapshot.ledger].add(contract)
    loaded = [
        LoadedSnapshot(ledger, [] if EVERY_CONTRACT in named else sorted(named), sorted(tables[ledger]))
        for ledger, named in sorted(contracts.items(), reverse=True)
    ]
    return SnapshotStatus(loaded, lacking)
