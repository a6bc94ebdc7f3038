"""Says what a table holds in a partition, for the colour and the metadata that Dagster shows.

A partition is *complete*, and green, if the table holds all of its ledgers for every followed contract and has no gap
in it. "Held" means stored at the table's current version.
"""

from dataclasses import dataclass
from typing import Any

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.store.coverage.followed import read_followed_contracts
from lumen_etl.store.coverage.groups import keys_of, label_of
from lumen_etl.store.coverage.scope import EVERY_CONTRACT
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.postgres.database import Connection, Database
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.store.write import summaries

_CONTRACTS_NAMED = 5


def complete_ledgers(status: TableStatus, followed: frozenset[str]) -> Ranges:
    """Returns the ledgers that are held for all the followed contracts, and are not a gap for any other contract."""
    return status.coverage.current(status.spec.code_version, followed) - status.gaps


@dataclass(frozen=True)
class PartitionContents:
    """What one table holds in one partition."""

    status: TableStatus
    """The table's status within the partition."""
    partition: Span
    followed: frozenset[str]
    """The followed contracts. Empty means every contract."""

    @classmethod
    def read(cls, connection: Connection, spec: TableSpec, partition: Span) -> "PartitionContents":
        return cls(TableStatus.read(connection, spec, partition), partition, read_followed_contracts(connection))

    @property
    def is_complete(self) -> bool:
        return complete_ledgers(self.status, self.followed) == Ranges([self.partition])

    @property
    def summary(self) -> str:
        """A phrase such as "ledgers 20-29 for every contract; ledgers 30-39 for CABC…"."""
        version, coverage = self.status.spec.code_version, self.status.coverage
        for_all = coverage.current(version)
        contracts_by_ledgers: dict[str, list[str]] = {}
        for contract in sorted({entry.contract for entry in coverage.entries} - {EVERY_CONTRACT}):
            if ledgers := coverage.current(version, [contract]) - for_all:
                contracts_by_ledgers.setdefault(str(ledgers), []).append(label_of(contract))
        parts = [f"ledgers {for_all} for every contract"] if for_all else []
        parts += [f"ledgers {ledgers} for {_list(contracts)}" for ledgers, contracts in contracts_by_ledgers.items()]
        return _list(parts, "; ") or "no ledgers"

    def metadata(self, connection: Connection, database: Database) -> dict[str, Any]:
        """Returns the metadata of a materialization or an observation."""
        spec, complete = self.status.spec, complete_ledgers(self.status, self.followed)
        metadata: dict[str, Any] = {"ledgers": str(complete), "holds": self.summary, "version": spec.code_version}
        if lacking := Ranges([self.partition]) - complete:
            # Dagster labels any partition with a materialization "Materialized", so the first row corrects that.
            metadata = {"state": "Partly filled" if self.status.coverage.entries else "Empty"} | metadata
            metadata["incomplete ledgers"] = str(lacking)
            metadata["followed contracts"] = _list(sorted(map(label_of, keys_of(self.followed)))) or "every contract"
        if not spec.latest_of:  # A latest table's rows do not belong to a partition.
            metadata["dagster/partition_row_count"] = summaries.rows_in(connection, spec.name, self.partition, database)
        return metadata


def _list(items: list[str], separator: str = ", ") -> str:
    shown, more = separator.join(items[:_CONTRACTS_NAMED]), len(items) - _CONTRACTS_NAMED
    return f"{shown} and {more} more" if more > 0 else shown
