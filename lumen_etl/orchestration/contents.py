"""Says what a table holds in a partition, for the colour and the metadata that Dagster shows.

A partition is *complete*, and green, if the table holds all of its ledgers for every followed contract and has no gap
in it. "Held" means stored at the table's current version.
"""

from collections import defaultdict
from collections.abc import Sequence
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
_ROW_COUNT = "dagster/partition_row_count"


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
        return summary_of(self.status, self.partition)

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
            metadata[_ROW_COUNT] = summaries.rows_in(connection, spec.name, self.partition, database)
        return metadata


def summary_of(status: TableStatus, partition: Span) -> str:
    """Words what a table holds in a partition. Its status may be of any span that includes the partition."""
    return _describe(_holdings(status), partition)


def metadata_of_complete(
    connection: Connection, database: Database, status: TableStatus, partitions: Sequence[Span]
) -> list[dict[str, Any]]:
    """Returns what `PartitionContents.metadata` does for each of these complete partitions, in few queries."""
    spec, holdings = status.spec, _holdings(status)
    found: list[dict[str, Any]] = [
        {"ledgers": str(Ranges([span])), "holds": _describe(holdings, span), "version": spec.code_version}
        for span in partitions
    ]
    if not spec.latest_of:
        query = """select segment, sum(row_count) from lumen.summaries
                   where table_name = %s and segment between %s and %s group by 1"""
        bounds = database.segment_of(min(partitions).first).first, max(partitions).last
        counts = dict[int, int](connection.execute(query, [spec.name, *bounds]).fetchall())
        for span, metadata in zip(partitions, found, strict=True):
            if database.partition_ledgers % database.segment_ledgers:
                rows = summaries.rows_in(connection, spec.name, span, database)
            else:
                rows = sum(
                    counts.get(database.segment_of(part.first).first, 0)
                    for part in span.split(database.segment_ledgers)
                )
            metadata[_ROW_COUNT] = int(rows)
    return found


def _holdings(status: TableStatus) -> list[tuple[Ranges, list[str]]]:
    """Returns each set of held ledgers with its contracts. The first has an empty list, for every contract."""
    version, coverage = status.spec.code_version, status.coverage
    for_all = coverage.current(version)
    contracts_by_ledgers: dict[tuple[Span, ...], list[str]] = defaultdict(list)
    for contract in sorted({entry.contract for entry in coverage.entries} - {EVERY_CONTRACT}):
        contracts_by_ledgers[tuple(coverage.current(version, [contract]) - for_all)].append(label_of(contract))
    return [(for_all, []), *((Ranges(spans), contracts) for spans, contracts in contracts_by_ledgers.items())]


def _describe(holdings: list[tuple[Ranges, list[str]]], partition: Span) -> str:
    """Words the part of a table's `_holdings` that lies in the partition."""
    contracts_by_ledgers: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for ledgers, contracts in holdings:
        if inside := ledgers & Ranges([partition]):
            contracts_by_ledgers[str(inside), not contracts] += contracts
    parts = [
        f"ledgers {ledgers} for {_list(sorted(contracts)) or 'every contract'}"
        for (ledgers, _), contracts in contracts_by_ledgers.items()
    ]
    return _list(parts, "; ") or "no ledgers"


def _list(items: list[str], separator: str = ", ") -> str:
    shown, more = separator.join(items[:_CONTRACTS_NAMED]), len(items) - _CONTRACTS_NAMED
    return f"{shown} and {more} more" if more > 0 else shown
