"""How complete the database is, for `status`, `/health` and metrics."""

from dataclasses import dataclass

from lumen_etl.ranges import Ranges
from lumen_etl.store.database import Connection
from lumen_etl.store.gaps import Standing
from lumen_etl.store.schema import declared_tables


@dataclass(frozen=True)
class Completeness:
    gaps_by_table: dict[str, Ranges]
    gaps: Ranges


def standings(connection: Connection) -> list[Standing]:
    """Of every public table, from one snapshot."""
    with connection.transaction():
        connection.execute("set transaction isolation level repeatable read")
        return [Standing.read(connection, spec) for spec in declared_tables(connection).values() if spec.public]


def completeness(connection: Connection) -> Completeness:
    by_table = {standing.spec.name: standing.gaps for standing in standings(connection)}
    return Completeness(by_table, Ranges.union(by_table.values()))
