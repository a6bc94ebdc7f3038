"""Keeps the rollups' entries in `lumen.unmerged`, each of which is a scope whose live parts must be recounted.

A scope is a span of ledgers and a set of contracts, and here it lies within one segment (a PostgreSQL partition). A
rollup's coverage is that of its source, less the queued ledgers.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from lumen_etl.chain.ranges import Span
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import MAX_SEGMENT_LEDGERS, Connection, identity, scalar
from lumen_etl.store.schema.tables import TableSpec


class Entry(NamedTuple):
    id: int
    table: str
    scope: Scope


def rollups_among(declared: Iterable[TableSpec]) -> list[TableSpec]:
    return [spec for spec in declared if spec.rollup and not spec.is_dropped]


def enqueue(connection: Connection, spec: TableSpec, scope: Scope) -> int:
    """Queues a scope, and returns the entry's id. Call it in the transaction that changes the source."""
    statement = """insert into lumen.unmerged (table_name, first_ledger, last_ledger, contract_ids, rewinds_lookups)
                   values (%s, %s, %s, %s, false) returning id"""
    return int(scalar(connection, statement, [spec.name, *scope.span, sorted(scope.contracts)]))


def extend(connection: Connection, spec: TableSpec, scope: Scope, segment: Span) -> None:
    """Queues a scope, joined with the segment's entry that ends just before it, if there is one.

    The queue of a rollup that nobody counts, because its plugin is gone, then does not grow with every ledger.
    """
    statement = """delete from lumen.unmerged
                   where table_name = %s and last_ledger = %s and first_ledger >= %s and contract_ids = %s
                   returning first_ledger"""
    joined = connection.execute(statement, [spec.name, scope.span.first - 1, segment.first, sorted(scope.contracts)])
    first = min((ledger for (ledger,) in joined), default=scope.span.first)
    enqueue(connection, spec, Scope(Span(first, scope.span.last), scope.contracts))


def enqueue_history(connection: Connection, spec: TableSpec) -> None:
    """Queues all that the source stores, a segment at a time. Call it under the publish lock."""
    if not (network_and_size := identity(connection)):
        return
    connection.execute(
        """insert into lumen.unmerged (table_name, first_ledger, last_ledger, contract_ids, rewinds_lookups)
           select %(table)s, greatest(lower(span), segment), least(upper(span), segment + %(size)s) - 1, '{}', false
           from unnest((select range_agg(ledgers) from lumen.coverage where table_name = %(source)s)) as span,
                generate_series(lower(span) / %(size)s * %(size)s, upper(span) - 1, %(size)s) as segment""",
        {"table": spec.name, "source": spec.latest_of, "size": min(network_and_size[1], MAX_SEGMENT_LEDGERS)},
    )


def entries(connection: Connection, tables: Collection[str], span: Span) -> list[Entry]:
    """Returns the entries of these rollups that have a ledger in the span, those with the newest ledgers first."""
    rows = connection.execute(
        """select id, table_name, first_ledger, last_ledger, contract_ids from lumen.unmerged
           where table_name = any(%s) and last_ledger >= %s and first_ledger <= %s order by last_ledger desc, id""",
        [list(tables), *span],
    )
    return [Entry(row[0], row[1], Scope(Span(row[2], row[3]), frozenset(row[4]))) for row in rows]


def dequeue(connection: Connection, ids: Iterable[int]) -> None:
    """Deletes entries. Call it inside `publishing`, because that changes the rollups' coverage."""
    connection.execute("delete from lumen.unmerged where id = any(%s)", [list(ids)])
