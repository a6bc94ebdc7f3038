"""Finds the ledgers whose rows disagree with their digests, summaries, coverage, headers or latest tables.

A *digest* is a hash of a row's content, stored with the row. A *summary* holds one contract's row count, ledger bounds
and combined digest in one segment. *Coverage* records which ledgers a table stores.
"""

from typing import NamedTuple

import polars as pl
from psycopg import sql

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.store.coverage.records import read_coverage, read_pruned, to_ranges
from lumen_etl.store.coverage.scope import EVERY_CONTRACT, Scope
from lumen_etl.store.postgres import wire
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.retention import tombstones
from lumen_etl.store.schema.columns import DIGEST
from lumen_etl.store.schema.ddl import names, physical, sent_columns
from lumen_etl.store.schema.kinds import ColumnKind
from lumen_etl.store.schema.tables import EVENTS, TableSpec
from lumen_etl.store.snapshots.records import read_snapshots
from lumen_etl.store.snapshots.seeds import is_seed
from lumen_etl.store.snapshots.superseded import Superseded
from lumen_etl.store.write.latest import RANK, qualified

_LEDGERS_PER_READ = 250
_LEDGER_FIELD = slice(30, 34)  # In a COPY row, `ledger` follows the field count, `position` and `ledger_closed_at`.


class Miscounts(NamedTuple):
    """The ledgers in which a table's rows and its summaries disagree."""

    changed: Ranges
    """The ledgers in which rows may have been added or removed. A summary shows only which contract is affected, so
    this has all of that contract's ledgers in the segment."""
    misstated: dict[str, Ranges]
    """By contract, the ledgers whose summary is itself wrong: it is missing, has other bounds, or has no coverage."""


def has_checkable_digests(spec: TableSpec) -> bool:
    """Returns whether a table's rows come back from PostgreSQL exactly as they were hashed.

    Rows with JSON or amounts do not, because PostgreSQL normalizes those values.
    """
    return all(column.traits.keeps_bytes and not column.is_optional for column in spec.columns)


def altered_ledgers(connection: Connection, spec: TableSpec, span: Span) -> Ranges:
    """Returns the ledgers with rows that no longer match their digest. Only a raw table's can all be checked."""
    if not has_checkable_digests(spec):
        # Amounts are encoded again from their digits, since PostgreSQL keeps them in another form than it was sent.
        parts = (checked_rows(connection, spec, Scope(part).condition) for part in span.split(_LEDGERS_PER_READ))
        return Ranges.of({ledger for rows in parts for ledger in rows.filter(~pl.col("is_intact"))["ledger"]})
    query = sql.SQL("select {} from {} where {}").format(
        names(sent_columns(spec)), physical(spec.name), Scope(span).condition
    )
    return Ranges.of({int.from_bytes(row[_LEDGER_FIELD]) for row in wire.altered_rows(connection, query)})


def intact_rows(connection: Connection, raw: TableSpec, condition: sql.Composable) -> pl.DataFrame:
    """Returns the rows of a raw table that meet the condition and still match their digest."""
    return checked_rows(connection, raw, condition).filter("is_intact").drop("is_intact")


def checked_rows(connection: Connection, raw: TableSpec, condition: sql.Composable) -> pl.DataFrame:
    """Returns the rows of a raw table that meet the condition, with a column `is_intact` for a matching digest."""
    columns = raw.stored_columns
    lists = [
        sql.SQL("{} is not null").format(sql.Identifier(c.name)) for c in columns if c.kind == ColumnKind.BYTES_LIST
    ]
    rows = sql.SQL("select * from {} where {}").format(physical(raw.name), sql.SQL(" and ").join([condition, *lists]))
    frame = wire.read_frame(connection, [*columns, DIGEST], rows)
    digests = pl.Series(wire.encode_rows(frame, columns)[1]) if len(frame) else frame["digest"]
    return frame.with_columns(is_intact=frame["digest"] == digests)


def find_miscounts(connection: Connection, spec: TableSpec, segment: Span) -> Miscounts:
    """Compares a segment's rows with its summaries, and returns the ledgers in which they disagree."""
    query = sql.SQL(
        """select contract_id, least(first_ledger, min), greatest(last_ledger, max),
                  row_count is not null and (row_count, digest) is distinct from (count, bit_xor) from
           (select * from lumen.summaries where table_name = {} and segment = {}) as recorded full join
           (select contract_id, min(ledger), max(ledger), count(*), bit_xor(digest) from {} where {}
            group by 1) as counted
           using (contract_id)
           where (first_ledger, last_ledger, row_count, digest) is distinct from (min, max, count, bit_xor)"""
    ).format(spec.name, segment.first, physical(spec.name), Scope(segment).condition)
    rows = connection.execute(query).fetchall()
    coverage, changed, misstated = read_coverage(connection, spec.name, segment), Ranges(), {}
    for contract, first, last, rows_differ in rows:
        ledgers = Ranges([(first, last)]) & Ranges([segment]) or Ranges([segment])
        stored = coverage.stored_for_any if spec.spans_contracts else coverage.stored_for(contract)
        if rows_differ and (covered := ledgers & stored):
            changed |= covered
        else:
            misstated[contract] = ledgers
    return Miscounts(changed, misstated)


def uncovered_ledgers(connection: Connection, spec: TableSpec, segment: Span) -> dict[str, Ranges]:
    """Returns, by contract, the ledgers that have rows but no coverage. Pruned ledgers do not count."""
    coverage = read_coverage(connection, spec.name, segment)
    if spec.spans_contracts:
        rest = Ranges([segment]) - coverage.stored_for_any - read_pruned(connection, spec.name).stored_for_any
    else:
        rest = Ranges([segment]) - coverage.stored_for(EVERY_CONTRACT)
    query = sql.SQL(
        """select contract_id, range_agg(int4range(ledger, ledger + 1)) - coalesce(
               (select range_agg(ledgers) from
                (select table_name, contract_id, ledgers from lumen.coverage
                 union all select table_name, contract_id, ledgers from lumen.pruned) as known
                where table_name = {} and lumen.covers(known.contract_id, stored.contract_id)), '{{}}')
           from (select distinct contract_id, ledger from {} where {}) as stored group by 1"""
    )
    found: dict[str, Ranges] = {}
    for span in rest:
        statement = query.format(spec.name, physical(spec.name), Scope(span).condition)
        for contract, ledgers in connection.execute(statement):
            if ledgers:
                found[contract] = found.get(contract, Ranges()) | to_ranges(ledgers)
    return found


def mistimed_ledgers(connection: Connection, span: Span) -> Ranges:
    """Returns the ledgers whose header is missing, or has another close time than their events.

    That matters because filters by time go by the headers.
    """
    query = sql.SQL(
        """select ledger from (select distinct ledger, ledger_closed_at from {} where {}) as of_events
           left join lumen.ledgers on sequence = ledger where closed_at is distinct from ledger_closed_at"""
    )
    rows = connection.execute(query.format(physical(EVENTS.name), Scope(span).condition))
    return Ranges.of(ledger for (ledger,) in rows)


def restore_times(connection: Connection, ledgers: Ranges) -> None:
    """Sets the close times in these ledgers' headers from their events, adding any header that is missing."""
    statement = sql.SQL(
        """insert into lumen.ledgers (sequence, closed_at)
           select ledger, min(ledger_closed_at) from {} where {} group by 1
           on conflict (sequence) do update set closed_at = excluded.closed_at"""
    )
    for span in ledgers:
        connection.execute(statement.format(physical(EVENTS.name), Scope(span).condition))


def before_protocol(connection: Connection, span: Span, protocol: int) -> Span | None:
    """Returns the start of the span, up to the last stored header with a protocol below `protocol`, or None."""
    query = "select max(sequence) from lumen.ledgers where sequence between %s and %s and protocol < %s"
    last = scalar(connection, query, [*span, protocol])
    return Span(span.first, last) if last else None


def beyond_last_ledger(connection: Connection, latest: TableSpec) -> Ranges:
    """Returns the ledgers of a latest table's rows that are newer than any ledger that was ever written."""
    query = sql.SQL(
        "select distinct ledger from {} where ledger > (select last_ledger from lumen.progress) and not {}"
    ).format(physical(latest.name), is_seed())
    return Ranges.of(ledger for (ledger,) in connection.execute(query))


def wrong_latest_ledgers(connection: Connection, latest: TableSpec, scope: Scope) -> Ranges:
    """Returns the ledgers where a latest table has a row that its append table lacks, or lacks a key's newest row.

    A snapshot's rows are in no append table, and the rows that it supersedes are rightly lacking.
    """
    assert latest.latest_of

    query = sql.SQL(
        """with history as not materialized (select * from {history} where {scope})
           (select ledger from (select {columns} from {latest} where {scope} and not {is_seed}
                                except select {columns} from history where (ledger, position) in
                                    (select ledger, position from {latest} where {scope})) as strays)
           union
           select max(ledger) from history where ({key}) is not null and {is_current} and not {superseded}
           and not exists
               (select from {latest} as kept where ({kept_key}) = ({history_key}) and ({kept_rank}) >= ({history_rank}))
           group by {key}"""
    ).format(
        history=physical(latest.latest_of),
        latest=physical(latest.name),
        scope=scope.of_rows_in(latest).condition,
        columns=names(sent_columns(latest)),
        key=names(latest.key),
        is_current=tombstones.not_dropped_condition(connection, latest, "history") or sql.SQL("true"),
        is_seed=is_seed(),
        superseded=Superseded.read(connection, latest, read_snapshots(connection, latest)).condition,
        kept_key=qualified("kept", latest.key),
        history_key=qualified("history", latest.key),
        kept_rank=qualified("kept", RANK),
        history_rank=qualified("history", RANK),
    )
    return Ranges.of(ledger for (ledger,) in connection.execute(query))
