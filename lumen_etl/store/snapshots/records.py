"""Reads and writes `lumen.snapshots`, which says from which checkpoint each latest table was seeded, by contract."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from psycopg import sql

from lumen_etl.store.coverage.scope import EVERY_CONTRACT
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.tables import Seeding, TableSpec


def seed_version(spec: TableSpec) -> str:
    """Returns a text that changes with everything that a latest table's seeds depend on, besides the checkpoint."""
    seeders = [f"{name}={version}" for name, version in spec.seeders]
    return " ".join([spec.code_version, spec.seeding, *spec.optional_details, *seeders])


class Snapshot(NamedTuple):
    """One snapshot, as one latest table took it."""

    id: int
    ledger: int
    """The checkpoint."""
    version: str
    """The table's `seed_version` at the time."""
    seeding: Seeding
    """It is NONE if the table turned out not to suit snapshots."""
    is_loaded: bool = True
    """False while seeds are being written into the table in steps, and after that was interrupted."""

    def is_current(self, spec: TableSpec) -> bool:
        """Returns whether it is fully loaded, and was taken with the table's present code."""
        return self.is_loaded and self.version == seed_version(spec)

    def has_every_key(self, spec: TableSpec) -> bool:
        """Returns whether it gave the table, at its present version, every key that existed at the checkpoint."""
        return self.seeding == Seeding.WHOLE and self.is_current(spec)


Snapshots = Mapping[str, Snapshot]
"""One table's snapshots by contract. A contract's own overrides the one under EVERY_CONTRACT."""


def snapshot_for(snapshots: Snapshots, contract: str) -> Snapshot | None:
    return snapshots.get(contract) or snapshots.get(EVERY_CONTRACT)


def read_snapshots(connection: Connection, spec: TableSpec) -> Snapshots:
    query = "select contract_id, id, ledger, version, seeding, is_loaded from lumen.snapshots where table_name = %s"
    return {
        contract: Snapshot(number, ledger, version, Seeding(seeding), is_loaded)
        for contract, number, ledger, version, seeding, is_loaded in connection.execute(query, [spec.name])
    }


@dataclass(frozen=True)
class SeedScope:
    """The contracts whose rows a snapshot replaces in one table."""

    contracts: frozenset[str] = frozenset()
    """An empty set means every contract except those in `excluded`."""
    excluded: frozenset[str] = frozenset()

    @property
    def condition(self) -> sql.Composed:
        """An SQL condition that is true for the rows of these contracts."""
        if self.contracts:
            return sql.SQL("contract_id = any({}::text[])").format(sorted(self.contracts))
        return sql.SQL("contract_id <> all({}::text[])").format(sorted(self.excluded))

    def applied_to(self, snapshots: Snapshots, new: Snapshot) -> Snapshots:
        """Returns a table's snapshots as they are once `new` has been loaded for this scope."""
        if self.contracts:
            return {**snapshots, **dict.fromkeys(self.contracts, new)}
        return {EVERY_CONTRACT: new, **{contract: snapshots[contract] for contract in self.excluded}}


def scope_to_seed(spec: TableSpec, snapshots: Snapshots, contracts: frozenset[str], ledger: int) -> SeedScope | None:
    """Returns which of `contracts` a table needs from the checkpoint `ledger`, or None if it needs none of them.

    An empty set means every contract. A contract is left out if it has a current snapshot that is at least as new.
    """

    def is_done(contract: str) -> bool:
        snapshot = snapshot_for(snapshots, contract)
        return bool(snapshot and snapshot.is_current(spec) and snapshot.ledger >= ledger)

    if not contracts and not is_done(EVERY_CONTRACT):
        return SeedScope(excluded=frozenset(filter(is_done, snapshots)))
    needed = frozenset(contract for contract in contracts or snapshots if not is_done(contract))
    return SeedScope(needed) if needed else None


def write_snapshots(connection: Connection, spec: TableSpec, snapshots: Snapshots) -> None:
    """Replaces all of a table's records. Call it under the publish lock."""
    connection.execute("delete from lumen.snapshots where table_name = %s", [spec.name])
    connection.cursor().executemany(
        "insert into lumen.snapshots values (%s, %s, %s, %s, %s, %s, %s)",
        [(spec.name, contract, *snapshot) for contract, snapshot in snapshots.items()],
    )


def keep_current(connection: Connection, spec: TableSpec, old: TableSpec) -> None:
    """Keeps a table's snapshots current when its `code_version` has changed and its rows have not."""
    connection.execute(
        """update lumen.snapshots set version = %(new)s || substr(version, length(%(old)s) + 1)
           where table_name = %(table)s and starts_with(version, %(old)s || ' ')""",
        {"table": spec.name, "old": old.code_version, "new": spec.code_version},
    )
