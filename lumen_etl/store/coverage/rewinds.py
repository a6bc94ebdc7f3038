"""The log of changes to rows that a reader may have passed. Its newest id is the feed's generation."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from psycopg import sql

from lumen_etl.chain.ranges import FIRST_LEDGER, LAST_LEDGER, Span
from lumen_etl.store.coverage.records import UNVERSIONED, read_pruned, to_multirange, to_ranges
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.schema.ddl import physical
from lumen_etl.store.schema.tables import TableSpec

_MAX_CONTRACTS_NAMED = 100


def of_column(table: str, column: str) -> str:
    """The name under which to log that a column worked out on reading has changed. Only a reader that filters on
    the column has missed rows, so only such a reader is rewound."""
    return f"{table}.{column}"


def of_pruned(table: str) -> str:
    """The name under which to log new contracts' rows in ledgers that retention has dropped for other contracts. A
    rollback there would delete rows that cannot be read again, so only webhooks, which just add them, hear of it."""
    return f"{table}:pruned"


ENRICHMENT = of_column("events", "enriched")


class Rewind(NamedTuple):
    table: str
    first: int = FIRST_LEDGER
    last: int = LAST_LEDGER
    contracts: list[str] | None = None
    """Those whose rows differ, if that is known."""

    @property
    def is_reset(self) -> bool:
        return (self.first, self.last) == (FIRST_LEDGER, LAST_LEDGER)

    def concerns(self, contracts: frozenset[str]) -> bool:
        """Whether it can affect a reader of these contracts. None means every contract."""
        return self.contracts is None or not contracts or not contracts.isdisjoint(self.contracts)


def record(connection: Connection, rewind: Rewind) -> None:
    """Call it under the publish lock, so that ids rise in the order of commits."""
    connection.execute(
        "insert into lumen.rewinds (table_name, ledger, last_ledger, contract_ids) values (%s, %s, %s, %s)", rewind
    )


def record_late_rows(
    connection: Connection, spec: TableSpec, scope: Scope, span: Span, contracts: Collection[str]
) -> None:
    """Rewinds the readers that passed these ledgers while the table had none of them.

    A reader passes missing ledgers only if they were given up on, or if later ones are held. Call it under the
    publish lock, before recording the scope's coverage. The new rows lie in `span`, and are of `contracts`.
    """
    query = """with held as (select coalesce(range_agg(ledgers), '{}') as ledgers
                             from lumen.coverage where table_name = %(table)s),
               passable as (select ledgers from lumen.skipped where table_name in (%(table)s, %(raw)s) union all
                            select int4multirange(int4range(0, coalesce(upper(ledgers), 0))) from held)
               select %(span)s * range_agg(ledgers) - (select ledgers from held) from passable"""
    names = {"span": to_multirange(span), "table": spec.name, "raw": spec.raw_table}
    if late := to_ranges(scalar(connection, query, names)):
        pruned = read_pruned(connection, spec.name)
        added = (late & pruned.held_for_any) - pruned.current(UNVERSIONED, scope.contracts)
        for name, ledgers in ((spec.name, late - pruned.held_for_any), (of_pruned(spec.name), added)):
            for first, last in ledgers:
                record(connection, Rewind(name, first, last, _named(contracts)))


def record_listing(connection: Connection, listing: TableSpec, scope: Scope, declared: Iterable[TableSpec]) -> None:
    """Rewinds the readers that filter on whether a row's contract is in the latest table `listing`, for the
    contracts that a write of this scope has listed there."""
    for spec in declared:
        for lookup in spec.lookups:
            if lookup.within == listing.name and lookup.by == "contract_id" and not spec.latest_of:
                query = sql.SQL(
                    """select min(first_ledger), max(last_ledger), array_agg(distinct contract_id) from lumen.summaries
                       where table_name = {} and contract_id in (select {} from {} where {})"""
                ).format(spec.name, sql.Identifier(lookup.key), physical(listing.name), scope.condition)
                first, last, contracts = connection.execute(query).fetchall()[0]
                if first:
                    record(connection, Rewind(of_column(spec.name, lookup.name), first, last, _named(contracts)))


def _named(contracts: Collection[str]) -> list[str] | None:
    return sorted(contracts) if len(contracts) <= _MAX_CONTRACTS_NAMED else None


def generation(connection: Connection) -> int:
    return int(scalar(connection, "select coalesce(max(id), 0) from lumen.rewinds"))


def any_below(connection: Connection, after: int, ledger: int) -> bool:
    query = "select exists (select from lumen.rewinds where id > %s and ledger < %s)"
    return bool(scalar(connection, query, [after, ledger]))


def between(connection: Connection, after: int, through: int, tables: Collection[str]) -> list[Rewind]:
    query = """select table_name, ledger, last_ledger, contract_ids from lumen.rewinds
               where id > %s and id <= %s and table_name = any(%s)"""
    return [Rewind(*row) for row in connection.execute(query, [after, through, list(tables)])]
