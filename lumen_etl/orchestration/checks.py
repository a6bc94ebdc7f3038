"""Asset checks, each judging one partition by the database."""

from collections.abc import Callable
from dataclasses import dataclass

import dagster as dg

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.store.coverage import headers
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.tables import EVENTS, TableSpec


@dataclass(frozen=True)
class Check:
    name: str
    description: str
    find_bad_ledgers: Callable[[Connection, TableSpec, Span], Ranges]

    def result(self, connection: Connection, spec: TableSpec, span: Span) -> dg.AssetCheckResult:
        bad = self.find_bad_ledgers(connection, spec, span)
        return dg.AssetCheckResult(
            passed=not bad, asset_key=spec.name, check_name=self.name, metadata={"ledgers": str(bad)}
        )


_NO_GAPS = Check(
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
    return [_NO_GAPS, _HASHES_LINK] if spec == EVENTS else [_NO_GAPS]
