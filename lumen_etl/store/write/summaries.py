"""Maintains `lumen.summaries`, and the totals in `lumen.contracts` that are built from it.

A *summary* describes one contract's rows in one segment of one table: their first and last ledger, their number, and
the XOR of their digests. A segment is a PostgreSQL partition, and is identified here by its first ledger.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl
from psycopg import sql

from lumen_etl.chain.ranges import FIRST_LEDGER, Span
from lumen_etl.native.jit import Ints, kernel
from lumen_etl.native.matching import first_equal
from lumen_etl.native.slices import Slices, integers, scratch
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import Connection, Database, scalar
from lumen_etl.store.schema.ddl import physical

_ADD_TO_EXISTING = """
on conflict (table_name, contract_id, segment) do update set
    first_ledger = least(stored.first_ledger, excluded.first_ledger),
    last_ledger = greatest(stored.last_ledger, excluded.last_ledger),
    row_count = stored.row_count + excluded.row_count,
    digest = stored.digest # excluded.digest"""


class ContractSummary(NamedTuple):
    """The summary of one contract's rows. A frame of summaries has the same columns."""

    contract_id: str
    first: int
    last: int
    rows: int
    digest: int


def summarize(frame: pl.DataFrame, digests: Ints) -> pl.DataFrame:
    """Returns a frame with a summary for each contract, given some rows and each row's digest."""
    contracts = Slices.of(frame["contract_id"])
    firsts = first_equal(contracts, contracts)
    totals = scratch(len(ContractSummary._fields) * len(frame)).reshape(-1, len(ContractSummary._fields))
    count = _add_up(firsts, integers(frame["ledger"]), digests, totals)
    rows, first, last, counts, xors = np.ascontiguousarray(totals[:count].T)
    names = frame["contract_id"][pl.Series(rows.astype(np.uint32))]
    columns = names, first.astype(np.int32), last.astype(np.int32), counts, xors
    return pl.DataFrame([pl.Series(*each) for each in zip(ContractSummary._fields, columns, strict=True)])


@kernel
def _add_up(firsts: Ints, ledgers: Ints, digests: Ints, totals: Ints) -> int:
    """Writes a row of `totals` for each contract, and returns their number.

    `firsts` has the first row of each row's contract, which stands for the contract in `totals`. It is overwritten.
    """
    count = 0
    for row in range(len(firsts)):
        if firsts[row] == row:
            firsts[row], total = count, totals[count]
            total[0], total[1], total[2], total[3], total[4] = row, ledgers[row], ledgers[row], 1, digests[row]
            count += 1
        else:
            total = totals[firsts[firsts[row]]]
            total[1], total[2] = min(total[1], ledgers[row]), max(total[2], ledgers[row])
            total[3], total[4] = total[3] + 1, total[4] ^ digests[row]
    return count


def combine(summaries: list[pl.DataFrame]) -> pl.DataFrame:
    """Adds frames of summaries together, into one summary for each contract."""
    totals = pl.min("first"), pl.max("last"), pl.sum("rows"), pl.col("digest").bitwise_xor()
    return pl.concat(summaries).group_by("contract_id").agg(totals)


def row_count(connection: Connection, table: str, segment: int) -> int:
    """Returns the number of rows in a segment, according to its summaries."""
    query = "select coalesce(sum(row_count), 0) from lumen.summaries where table_name = %s and segment = %s"
    return int(scalar(connection, query, [table, segment]))


def estimate_rows(connection: Connection, table: str, segment: int, span: Span) -> int:
    """Returns about how many of a segment's rows are in the span, as if each contract's were spread evenly."""
    query = """select coalesce(sum(row_count * (least(last_ledger, %(last)s) - greatest(first_ledger, %(first)s) + 1)
                                   / (last_ledger - first_ledger + 1)), 0)
               from lumen.summaries where table_name = %(table)s and segment = %(segment)s
                 and last_ledger >= %(first)s and first_ledger <= %(last)s"""
    return int(scalar(connection, query, {"table": table, "segment": segment, **span._asdict()}))


def segments_in(connection: Connection, span: Span) -> list[int]:
    """Returns the segments that have rows of any table in the span."""
    query = "select distinct segment from lumen.summaries where last_ledger >= %s and first_ledger <= %s"
    return [segment for (segment,) in connection.execute(query, span)]


def of_scope(connection: Connection, table: str, segment: int, scope: Scope) -> list[ContractSummary] | None:
    """Returns the summaries of the scope's contracts, or None if one of them includes rows outside its ledgers."""
    query = sql.SQL(
        """select contract_id, first_ledger, last_ledger, row_count, digest from lumen.summaries
           where table_name = {} and segment = {} and {}"""
    ).format(table, segment, scope.contract_condition)
    found = [ContractSummary(*row) for row in connection.execute(query)]
    is_within_scope = all(scope.span.first <= summary.first and summary.last <= scope.span.last for summary in found)
    return found if is_within_scope else None


def rows_in(connection: Connection, table: str, span: Span, database: Database) -> int:
    """Returns the number of a table's rows in the span. It scans only the segments that lie partly outside it."""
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


def add(connection: Connection, segment: int, by_table: Mapping[str, pl.DataFrame]) -> None:
    """Adds the summaries of rows that replaced no others."""
    if by_table:
        rows = pl.concat(by_table.values())
        tables = pl.Series("name", [name for name, summary in by_table.items() for _ in range(len(summary))])
        connection.execute(
            """insert into lumen.summaries as stored select name, contract_id, %s, first, last, rows, digest
               from json_to_recordset(%s::json)
                    as new (name text, contract_id text, first int4, last int4, rows int8, digest int8)"""
            + _ADD_TO_EXISTING,
            [segment, rows.hstack([tables]).write_json()],
        )


def recount(connection: Connection, table: str, segment: int, scope: Scope, source: str | None) -> dict[str, int]:
    """Rebuilds the summaries of the scope's contracts, and returns each contract's gain in rows (negative for a loss).

    `source` names the physical table that holds the segment's rows, and is None if the segment has none left.
    """
    parts = {
        "table": table,
        "segment": segment,
        "contracts": scope.contract_condition,
        "rows": physical(source or table),
    }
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
    for statement in (lost, gained) if source else (lost,):
        for contract, count in connection.execute(statement.format(**parts)):
            gains[contract] = gains.get(contract, 0) + count
    return gains


def update_contracts(connection: Connection, gains: dict[str, int]) -> None:
    """Updates `lumen.contracts` by the number of events that each contract gained or lost.

    Call it under the publish lock, after updating the summaries, which give each contract's first and last ledger.
    """
    connection.execute(
        """insert into lumen.contracts as stored
           select contract, gain, coalesce(oldest.first_ledger, 0), coalesce(newest.last_ledger, 0)
           from unnest(%b::text[], %b::int8[]) as change (contract, gain)
           left join lateral (select first_ledger from lumen.summaries where table_name = 'events'
                              and contract_id = contract order by segment limit 1) as oldest on true
           left join lateral (select last_ledger from lumen.summaries where table_name = 'events'
                              and contract_id = contract order by segment desc limit 1) as newest on true
           where contract <> ''
           on conflict (contract_id) do update set event_count = stored.event_count + excluded.event_count,
               first_seen_ledger = excluded.first_seen_ledger, last_seen_ledger = excluded.last_seen_ledger""",
        [list(gains), list(gains.values())],
    )
    if shrunk := [contract for contract, gain in gains.items() if gain < 0]:
        connection.execute("delete from lumen.contracts where contract_id = any(%s) and event_count = 0", [shrunk])
