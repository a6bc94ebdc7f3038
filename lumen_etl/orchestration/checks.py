"""The asset checks. Each looks in the database for ledgers that break a rule, in one partition or in all."""

from collections.abc import Callable
from dataclasses import dataclass

import dagster as dg

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.orchestration.names import Names
from lumen_etl.orchestration.partitions import span_of
from lumen_etl.store.coverage import headers
from lumen_etl.store.coverage.records import ALL_LEDGERS
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.tables import EVENTS, TableSpec


@dataclass(frozen=True)
class Check:
    name: str
    description: str
    find_bad_ledgers: Callable[[Connection, TableSpec, Span], Ranges]

    def spec(self, names: Names, table: TableSpec) -> dg.AssetCheckSpec:
        asset = names.asset_key(table.name)
        return dg.AssetCheckSpec(
            self.name, asset=asset, description=self.description, partitions_def=names.partitions_def
        )

    def evaluate(self, connection: Connection, names: Names, table: TableSpec, key: str | None) -> dg.AssetCheckResult:
        """Checks the partition with this key, or the whole table if the key is None."""
        bad = self.find_bad_ledgers(connection, table, span_of(key) if key else ALL_LEDGERS)
        asset = names.asset_key(table.name)
        return dg.AssetCheckResult(
            passed=not bad, asset_key=asset, check_name=self.name, metadata={"ledgers": str(bad)}
        )


NO_GAPS = Check(
    "no_gaps",
    "Every ledger that was asked for is held, at the current version.",
    lambda connection, spec, span: TableStatus.read(connection, spec, span).gaps,
)
_HASHES_LINK = Check(
    "hashes_link",
    "Each stored ledger names the one before it as its parent.",
    lambda connection, spec, span: headers.broken_links(connection, span),
)


def checks_of(spec: TableSpec) -> list[Check]:
    return [NO_GAPS, _HASHES_LINK] if spec == EVENTS else [NO_GAPS]


def without_partition(result: dg.AssetCheckResult) -> dg.AssetCheckEvaluation:
    """Converts the result of a run that has no partition. Dagster's own conversion would ask for the partition."""
    assert result.asset_key
    assert result.check_name
    return dg.AssetCheckEvaluation(result.asset_key, result.check_name, result.passed, result.metadata)
