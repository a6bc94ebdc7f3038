"""Row counts, ledger bounds and digests for each contract in each segment, and the totals behind `/contracts`."""

from typing import Any

import polars as pl
from psycopg import sql

from lumen_etl.chain.ranges import FIRST_LEDGER, Span
from lumen_etl.native.jit import Ints
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import Connection, Database, scalar
from lumen_etl.store.schema.ddl import physical

_MERGE = """
on conflict (table_name, contract_id, segment) do update set
    first_ledger = least(held.first_ledger, excluded.first_ledger),
    last_ledger = greatest(held.last_ledger, excluded.last_ledger),
    row_count = held.row_count + excluded.row_count,
    digest = held.digest # excluded.digest"""


def summarize(frame: pl.DataFrame, digests: Ints) -> pl.DataFrame:
    ledger = pl.col("ledger")
    return combine([frame.select("contract_id", first=ledger, last=ledger, rows=pl.lit(1, pl.Int64), digest=digests)])


def combine(summaries: list[pl.DataFrame]) -> pl.DataFrame:
    totals = pl.min("first"), pl.max("last"), pl.sum("rows"), pl.col("digest").bitwise_xor()
    return pl.concat(summaries).group_by("contract_id").agg(totals)


def row_count(connection: Connection, table: str, segment: int) -> int:
    query = "select coalesce(sum(row_count), 0) from lumen.summaries where table_name = %s and segment = %s"
    return int(scalar(connection, query, [table, segment]))


def segments_in(connection: Connection, span: Span) -> list[int]:
    """Those that have rows of any table in the span."""
    query = "select distinct segment from lumen.summaries where last_ledger >= %s and first_ledger <= %s"
    return [segment for (segment,) in connection.execute(query, span)]


def enclosed(connection: Connection, table: str, segment: int, scope: Scope) -> list[tuple[Any, ...]] | None:
    """The summaries of the scope's contracts, as `summarize` has them, unless one has rows beyond its ledgers."""
    query = sql.SQL(
        """select contract_id, first_ledger, last_ledger, row_count, digest from lumen.summaries
           where table_name = {} and segment = {} and {}"""
    ).format(table, segment, scope.contract_condition)
    rows = connection.execute(query).fetchall()
    return rows if all(scope.span.first <= row[1] and row[2] <= scope.span.last for row in rows) else None


def rows_in(connection: Connection, table: str, span: Span, database: Database) -> int:
    """Counts only in the segments that the span cuts through."""
    total = 0
    for piece in span.split(database.segment_ledgers):
        segment = database.segment_of(piece.first)
        if piece.last == segment.last and piece.first <= max(segment.first, FIRST_LEDGER):
            total += row_count(connection, table, segment.first)
        else:
            total += scalar(
                connection, sql.SQL("select count(*) from {} where {}").format(physical(table), Scope(piece).condition)
            )
    return total


def add(connection: Connection, table: str, segment: int, summary: pl.DataFrame) -> dict[str, int]:
    """Accounts for rows that replaced none. Returns each contract's gain."""
    connection.execute(
        """insert into lumen.summaries as held
           select %s, contract, %s, first, last, rows, digest
           from unnest(%b::text[], %b::int4[], %b::int4[], %b::int8[], %b::int8[])
                as new (contract, first, last, rows, digest)"""
        + _MERGE,
        [table, segment, *(column.to_list() for column in summary)],
    )
    return dict(zip(summary["contract_id"], summary["rows"], strict=True))


def recount(connection: Connection, table: str, segment: int, scope: Scope, rows: str | None) -> dict[str, int]:
    """Recounts the scope's contracts from the table `rows`, if one is left. Returns each one's gain or loss."""
    parts = {"table": table, "segment": segment, "contracts": scope.contract_condition, "rows": physical(rows or table)}
    lost = sql.SQL(
        """delete from lumen.summaries where table_name = {table} and segment = {segment} and {contracts}
           returning contract_id, -row_count"""
    )
    gained = sql.SQL(
        """insert into lumen.summaries
           select {table}, contract_id, {segment}, min(ledger), max(ledger), count(*), bit_xor(digest)
           from {rows} where {contracts} group by contract_id returning contract_id, row_count"""
    )
    gains: dict[str, int] = {}
    for statement in (lost, gained) if rows else (lost,):
        for contract, count in connection.execute(statement.format(**parts)):
            gains[contract] = gains.get(contract, 0) + count
    return gains


def update_contracts(connection: Connection, gains: dict[str, int]) -> None:
    """Applies a write's changes in event counts. Call it under the publish lock, after the summaries are in."""
    connection.execute(
        """insert into lumen.contracts as held
           select contract, gain, coalesce(oldest.first_ledger, 0), coalesce(newest.last_ledger, 0)
           from unnest(%b::text[], %b::int8[]) as change (contract, gain)
           left join lateral (select first_ledger from lumen.summaries where table_name = 'events'
                              and contract_id = contract order by segment limit 1) as oldest on true
           left join lateral (select last_ledger from lumen.summaries where table_name = 'events'
                              and contract_id = contract order by segment desc limit 1) as newest on true
           where contract <> ''
           on conflict (contract_id) do update set event_count = held.event_count + excluded.event_count,
               first_seen_ledger = excluded.first_seen_ledger, last_seen_ledger = excluded.last_seen_ledger""",
        [list(gains), list(gains.values())],
    )
    if losers := [contract for contract, gain in gains.items() if gain < 0]:
        connection.execute("delete from lumen.contracts where contract_id = any(%s) and event_count = 0", [losers])
