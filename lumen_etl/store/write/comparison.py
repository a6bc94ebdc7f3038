"""Compares new rows with stored ones, and works out which readers must go back.

A row's *digest* is a 64-bit hash of its content, stored with the row. A *rewind* tells readers that rows have changed
in ledgers that they may have passed.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from psycopg import sql

from lumen_etl.chain.ranges import Ranges
from lumen_etl.native.jit import Buffer
from lumen_etl.store.coverage.records import Coverage
from lumen_etl.store.coverage.rewinds import Rewind, RewindTarget
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres import wire
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.ddl import names, physical, sent_columns, sent_definitions
from lumen_etl.store.schema.tables import CHANGE_CONTEXT, EVENT_CONTEXT, TableSpec


@dataclass(frozen=True)
class WriteOutcome:
    """What a write did to one table."""

    rows: int
    redone: bool
    """Whether some of the scope was stored already."""
    changed_at: int | None
    """The first ledger that was stored already and now has different rows, or None."""
    rewind: Rewind | None = None
    """The rewind to record, if any. It spans the changed ledgers, and also those in which a new contract gained rows,
    since a reader of every contract may have passed them."""
    is_partly_new: bool = False
    """Whether some of the ledgers were not yet stored for all of the scope's contracts."""

    @classmethod
    def of(
        cls, table: str, rows: int, scope: Scope, coverage: Coverage, differing: Mapping[str, Ranges]
    ) -> "WriteOutcome":
        """Works out the outcome from the coverage before the write, and each contract's `differing` ledgers."""
        changed = Ranges.union(ledgers & coverage.stored_for(contract) for contract, ledgers in differing.items())
        passed = list(Ranges.union(differing.values()) & coverage.stored_for_any)
        rewind = Rewind(RewindTarget(table), passed[0].first, passed[-1].last, sorted(differing)) if passed else None
        is_partly_new = any(Ranges([scope.span]) - coverage.stored_for(contract) for contract in scope.coverage_keys)
        changed_at = next((span.first for span in changed), None)
        return cls(rows, any(coverage.scopes(scope)), changed_at, rewind, is_partly_new)


@contextmanager
def _temporary_table(connection: Connection, spec: TableSpec, rows: Buffer | None) -> Iterator[sql.Identifier]:
    """Loads encoded rows into a table that lasts for the block, and yields its name. None loads no rows."""
    table = sql.Identifier("expected")
    with connection.transaction(force_rollback=True):
        connection.execute(sql.SQL("create temporary table {} ({})").format(table, sent_definitions(spec)))
        if rows is not None:
            with wire.copying(connection, table, sent_columns(spec)) as copy:
                copy.write(rows.data)
        yield table


def differing_ledgers(connection: Connection, spec: TableSpec, scope: Scope, expected: Buffer | None) -> Ranges:
    """Returns the ledgers of the scope whose stored rows differ from the `expected` ones, encoded for COPY."""
    condition = scope.of_rows_in(spec).condition
    if spec in (EVENT_CONTEXT, CHANGE_CONTEXT):
        # Whether one indexed contract is in another's context depends on whether they were read together.
        condition += sql.SQL(" and actual_contract_id <> all({}::text[])").format(sorted(scope.contracts))
    with _temporary_table(connection, spec, expected) as table:
        return Ranges.union(
            differences(connection, spec, condition, physical(spec.name), table, by_content=True).values()
        )


def ledgers_with_unexpected_rows(
    connection: Connection, spec: TableSpec, scope: Scope, expected: Buffer | None
) -> Ranges:
    """Returns the ledgers of the scope with a stored row that matches no `expected` row, by digest or by content.

    An expected row that is not stored does not count. `expected` is encoded for COPY.
    """
    query = sql.SQL(
        """select distinct ledger from
           ((select {columns} from {stored} as stored where {scope}
             and not exists (select from {expected} as expected where expected.digest = stored.digest))
            except select {columns} from {expected}) as unexpected"""
    )
    with _temporary_table(connection, spec, expected) as table:
        columns = names(column.name for column in spec.stored_columns)
        statement = query.format(columns=columns, stored=physical(spec.name), scope=scope.condition, expected=table)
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
    """Returns, by contract, the ledgers in which two tables differ among the rows that meet the condition.

    It compares the stored digests, unless `by_content` asks it to hash the rows again.
    """
    content = sql.SQL("hash_record_extended(row({}), 0)").format(names(sent_columns(spec)))
    totals = sql.SQL("select ledger, contract_id, count(*), bit_xor({}) from {} where {} group by 1, 2")
    sides = (totals.format(content if by_content else sql.SQL("digest"), side, condition) for side in (old, new))
    query = sql.SQL(
        """select contract_id, array_agg(ledger) from ({}) as old full join ({}) as new using (ledger, contract_id)
           where (old.count, old.bit_xor) is distinct from (new.count, new.bit_xor) group by 1"""
    )
    return {contract: Ranges.of(ledgers) for contract, ledgers in connection.execute(query.format(*sides))}
