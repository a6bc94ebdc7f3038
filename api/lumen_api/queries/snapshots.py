"""Tells what a latest table knows from its snapshots, which gave it the chain's whole state at a *checkpoint*.

A *seed* is a row from a snapshot. An append table's row is *superseded* if it is from before the checkpoint and ledgers
are missing between the two. Such a row is not in the latest table, and neither is a key that was gone by then.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from psycopg import sql

from lumen_api.queries.layouts import Layout
from lumen_api.reader import Reader
from lumen_etl.chain.ranges import Ranges
from lumen_etl.plugin.api import Row
from lumen_etl.store.coverage.scope import EVERY_CONTRACT
from lumen_etl.store.schema.ddl import physical
from lumen_etl.store.schema.tables import Seeding, TableSpec
from lumen_etl.store.snapshots import seeds
from lumen_etl.store.snapshots.records import Snapshots, read_snapshots, snapshot_for
from lumen_etl.store.snapshots.superseded import Superseded

SNAPSHOT_HINT = "Keys that last changed before the indexed ledgers are missing; `lumen-etl snapshot` loads them."


@dataclass(frozen=True)
class TableSnapshots:
    """One latest table's snapshots. A method's `contract` may be EVERY_CONTRACT."""

    _reader: Reader
    _spec: TableSpec

    @property
    def _snapshots(self) -> Snapshots:
        reader, spec = self._reader, self._spec
        return reader.cached(("snapshots", spec.name), lambda: read_snapshots(reader.connection, spec))

    def checkpoint(self, contract: str) -> int | None:
        """Returns the ledger at which the table got all of the contract's keys, or None if it never did."""
        snapshot = snapshot_for(self._snapshots, contract)
        return snapshot.ledger if snapshot and snapshot.has_every_key(self._spec) else None

    def checkpoints(self) -> list[int]:
        """Returns each ledger at which the table got all of some contract's keys."""
        return [snapshot.ledger for snapshot in self._snapshots.values() if snapshot.has_every_key(self._spec)]

    def forgets_until(self, contract: str) -> int:
        """Returns the ledger up to which a deleted key is missing unless coverage is unbroken to there, or 0."""
        own = self._snapshots.values() if contract == EVERY_CONTRACT else [snapshot_for(self._snapshots, contract)]
        return max((snapshot.ledger for snapshot in own if snapshot and snapshot.seeding == Seeding.WHOLE), default=0)

    def ledgers_needed(self, contract: str, first: int, last: int, *, may_skip: bool) -> Ranges:
        """Returns the ledgers that the table needs in order to have every key that changed from `first` to `last`.

        If it `may_skip`, a snapshot stands for the ledgers up to its checkpoint.
        """
        if first > last:
            return Ranges()
        if may_skip and (checkpoint := self.checkpoint(contract)) and checkpoint <= last:
            first = max(first, checkpoint + 1)
        return Ranges([(first, max(last, self.forgets_until(contract)))])

    def would_help(self, contract: str) -> bool:
        """Returns whether the table can get all of the contract's keys from a snapshot, and has no current one."""
        snapshot = snapshot_for(self._snapshots, contract)
        return self._spec.seeding == Seeding.WHOLE and not (snapshot and snapshot.is_current(self._spec))

    def is_superseded(self, contract: str, ledger: int) -> bool:
        reader, spec = self._reader, self._spec
        key = "superseded", spec.name
        superseded = reader.cached(key, lambda: Superseded.read(reader.connection, spec, self._snapshots))
        return superseded.of(contract).span_of(ledger) is not None

    def displaced_seeds(self, layout: Layout, key: Mapping[str, Any]) -> list[Row]:
        """Returns the seeds that a key had before its present row. `key` has column values that identify it."""
        is_key = sql.SQL(" and ").join(sql.SQL("{} = %s").format(sql.Identifier(column)) for column in key)
        present = sql.SQL("select * from {} where {}").format(physical(self._spec.name), is_key)
        query = sql.SQL("select ledger, position, {} from ({}) as {}").format(
            sql.SQL(layout.sql), seeds.displaced_of(self._spec, present), sql.Identifier(self._spec.name)
        )
        return layout.rows(self._reader.connection.execute(query, list(key.values())).fetchall())
