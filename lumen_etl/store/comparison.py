"""How new rows differ from the stored ones, and what readers must be told of it."""

from collections.abc import Mapping
from dataclasses import dataclass

from psycopg import sql

from lumen_etl.native.jit import Buffer
from lumen_etl.ranges import Ranges
from lumen_etl.store import wire
from lumen_etl.store.coverage import Coverage
from lumen_etl.store.database import Connection
from lumen_etl.store.ddl import names, physical, sent_columns, sent_definitions
from lumen_etl.store.rewinds import Rewind
from lumen_etl.store.scope import Scope
from lumen_etl.store.tables import TableSpec


@dataclass(frozen=True)
class Outcome:
    rows: int
    redone: bool
    """Some of these ledgers were covered already."""
    changed_at: int | None
    """The first of those ledgers whose rows are now different."""
    rewind: Rewind | None = None
    """That, and new contracts' rows in ledgers that a reader of every contract may have passed."""

    @classmethod
    def of(cls, table: str, rows: int, scope: Scope, coverage: Coverage, differing: Mapping[str, Ranges]) -> "Outcome":
        changed = Ranges.union(ledgers & coverage.held(contract) for contract, ledgers in differing.items())
        passed = list(Ranges.union(differing.values()) & Ranges.union(entry.ledgers for entry in coverage.entries))
        rewind = Rewind(table, passed[0].first, passed[-1].last, sorted(differing)) if passed else None
        return cls(rows, any(coverage.scopes(scope)), next((span.first for span in changed), None), rewind)


def unlike(connection: Connection, spec: TableSpec, scope: Scope, expected: Buffer | None) -> Ranges:
    """The ledgers whose stored rows are not these encoded ones."""
    table = sql.Identifier("expected")
    with connection.transaction(force_rollback=True):
        connection.execute(sql.SQL("create temporary table {} ({})").format(table, sent_definitions(spec)))
        if expected is not None:
            with wire.copying(connection, table, sent_columns(spec)) as copy:
                copy.write(expected.data)
        return Ranges.union(differences(connection, spec, scope, physical(spec.name), table, by_content=True).values())


def differences(
    connection: Connection, spec: TableSpec, scope: Scope, old: sql.Identifier, new: sql.Identifier, *, by_content: bool
) -> dict[str, Ranges]:
    """For each contract, the ledgers in which the two tables differ. Unless `by_content`, digests are believed."""
    content = sql.SQL("hash_record_extended(row({}), 0)").format(names(sent_columns(spec)))
    totals = sql.SQL("select ledger, contract_id, count(*), bit_xor({}) from {} where {} group by 1, 2")
    sides = (totals.format(content if by_content else sql.SQL("digest"), side, scope.condition) for side in (old, new))
    query = sql.SQL(
        """select contract_id, array_agg(ledger) from ({}) as old full join ({}) as new using (ledger, contract_id)
           where (old.count, old.bit_xor) is distinct from (new.count, new.bit_xor) group by 1"""
    )
    return {contract: Ranges.of(ledgers) for contract, ledgers in connection.execute(query.format(*sides))}
