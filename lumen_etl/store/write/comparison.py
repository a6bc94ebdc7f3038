"""How new rows differ from the stored ones, and what readers must be told of it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from psycopg import sql

from lumen_etl.chain.ranges import Ranges
from lumen_etl.native.jit import Buffer
from lumen_etl.store.coverage.records import Coverage
from lumen_etl.store.coverage.rewinds import Rewind
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres import wire
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.ddl import names, physical, sent_columns, sent_definitions
from lumen_etl.store.schema.tables import CHANGE_CONTEXT, EVENT_CONTEXT, TableSpec


@dataclass(frozen=True)
class WriteOutcome:
    rows: int
    redone: bool
    """Some of these ledgers were covered already."""
    changed_at: int | None
    """The first of those ledgers whose rows are now different."""
    rewind: Rewind | None = None
    """That, and new contracts' rows in ledgers that a reader of every contract may have passed."""
    is_partly_new: bool = False
    """Some of these ledgers were not covered for all of the scope's contracts."""

    @classmethod
    def of(
        cls, table: str, rows: int, scope: Scope, coverage: Coverage, differing: Mapping[str, Ranges]
    ) -> "WriteOutcome":
        changed = Ranges.union(ledgers & coverage.held(contract) for contract, ledgers in differing.items())
        passed = list(Ranges.union(differing.values()) & coverage.held_for_any)
        rewind = Rewind(table, passed[0].first, passed[-1].last, sorted(differing)) if passed else None
        is_partly_new = any(Ranges([scope.span]) - coverage.held(contract) for contract in scope.coverage_keys)
        changed_at = next((span.first for span in changed), None)
        return cls(rows, any(coverage.scopes(scope)), changed_at, rewind, is_partly_new)


@contextmanager
def _loaded(connection: Connection, spec: TableSpec, rows: Buffer | None) -> Iterator[sql.Identifier]:
    """A temporary table of encoded rows."""
    table = sql.Identifier("expected")
    with connection.transaction(force_rollback=True):
        connection.execute(sql.SQL("create temporary table {} ({})").format(table, sent_definitions(spec)))
        if rows is not None:
            with wire.copying(connection, table, sent_columns(spec)) as copy:
                copy.write(rows.data)
        yield table


def unlike(connection: Connection, spec: TableSpec, scope: Scope, expected: Buffer | None) -> Ranges:
    """The ledgers whose stored rows are not these encoded ones."""
    condition = scope.condition
    if spec in (EVENT_CONTEXT, CHANGE_CONTEXT):
        # Whether one indexed contract is in another's context depends on whether they were read together.
        condition += sql.SQL(" and actual_contract_id <> all({}::text[])").format(sorted(scope.contracts))
    with _loaded(connection, spec, expected) as table:
        return Ranges.union(
            differences(connection, spec, condition, physical(spec.name), table, by_content=True).values()
        )


def not_among(connection: Connection, spec: TableSpec, scope: Scope, offered: Buffer | None) -> Ranges:
    """The ledgers with a stored row that is none of these encoded ones, either by its digest or by its content."""
    query = sql.SQL(
        """select distinct ledger from
           ((select {columns} from {stored} as stored where {scope}
             and not exists (select from {offered} as offered where offered.digest = stored.digest))
            except select {columns} from {offered}) as strangers"""
    )
    with _loaded(connection, spec, offered) as table:
        columns = names(column.name for column in spec.stored_columns)
        statement = query.format(columns=columns, stored=physical(spec.name), scope=scope.condition, offered=table)
        return Ranges.of(ledger for (ledger,) in connection.execute(statement))


def differences(
    connection: Connection,
    spec: TableSpec,
    condition: sql.Composed,
    old: sql.Identifier,
    new: sql.Identifier,
    *,
    by_content: bool,
) -> dict[str, Ranges]:
    """For each contract, the ledgers in which the two tables differ. Unless `by_content`, digests are believed."""
    content = sql.SQL("hash_record_extended(row({}), 0)").format(names(sent_columns(spec)))
    totals = sql.SQL("select ledger, contract_id, count(*), bit_xor({}) from {} where {} group by 1, 2")
    sides = (totals.format(content if by_content else sql.SQL("digest"), side, condition) for side in (old, new))
    query = sql.SQL(
        """select contract_id, array_agg(ledger) from ({}) as old full join ({}) as new using (ledger, contract_id)
           where (old.count, old.bit_xor) is distinct from (new.count, new.bit_xor) group by 1"""
    )
    return {contract: Ranges.of(ledgers) for contract, ledgers in connection.execute(query.format(*sides))}
