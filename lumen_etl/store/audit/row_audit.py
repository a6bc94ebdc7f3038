"""Finds the ledgers in which the database disagrees with itself."""

from typing import NamedTuple

import polars as pl
from psycopg import sql

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.store.coverage.records import read_coverage, to_ranges
from lumen_etl.store.coverage.scope import EVERY_CONTRACT, Scope
from lumen_etl.store.postgres import wire
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.retention import tombstones
from lumen_etl.store.schema.columns import DIGEST
from lumen_etl.store.schema.ddl import names, physical, sent_columns
from lumen_etl.store.schema.kinds import ColumnKind
from lumen_etl.store.schema.tables import EVENTS, TableSpec

_LEDGER_FIELD = slice(30, 34)  # In a COPY row, after the count of fields, `position` and `ledger_closed_at`.


class Miscounts(NamedTuple):
    changed: Ranges
    """Where rows have come or gone. A summary tells only the contract, so this is all of its ledgers."""
    misstated: dict[str, Ranges]
    """By contract, where the summary itself is wrong: it is missing, has other bounds, or is of ledgers not held."""


def has_checkable_digests(spec: TableSpec) -> bool:
    """PostgreSQL respells JSON and amounts, so rows that have them do not come back as they were hashed."""
    return all(column.traits.keeps_bytes for column in spec.columns)


def altered(connection: Connection, spec: TableSpec, span: Span) -> Ranges:
    """The ledgers with rows that no longer have their digest, in a table whose digests can be checked."""
    query = sql.SQL("select {} from {} where {}").format(
        names(sent_columns(spec)), physical(spec.name), Scope(span).condition
    )
    return Ranges.of({int.from_bytes(row[_LEDGER_FIELD]) for row in wire.altered_rows(connection, query)})


def sound_rows(connection: Connection, raw: TableSpec, condition: sql.Composable) -> pl.DataFrame:
    """The rows of a raw table that meet the condition and still have their digest."""
    columns = raw.stored_columns
    lists = [
        sql.SQL("{} is not null").format(sql.Identifier(c.name)) for c in columns if c.kind == ColumnKind.BYTES_LIST
    ]
    rows = sql.SQL("select * from {} where {}").format(physical(raw.name), sql.SQL(" and ").join([condition, *lists]))
    frame = wire.read_frame(connection, [*columns, DIGEST], rows)
    return frame.filter(frame["digest"] == pl.Series(wire.encode_rows(frame, columns)[1])) if len(frame) else frame


def miscounted(connection: Connection, spec: TableSpec, segment: Span) -> Miscounts:
    query = sql.SQL(
        """select contract_id, least(first_ledger, min), greatest(last_ledger, max),
                  row_count is not null and (row_count, digest) is distinct from (count, bit_xor) from
           (select * from lumen.summaries where table_name = {} and segment = {}) as recorded full join
           (select contract_id, min(ledger), max(ledger), count(*), bit_xor(digest) from {} where {} group by 1) as held
           using (contract_id)
           where (first_ledger, last_ledger, row_count, digest) is distinct from (min, max, count, bit_xor)"""
    ).format(spec.name, segment.first, physical(spec.name), Scope(segment).condition)
    rows = connection.execute(query).fetchall()
    coverage, changed, misstated = read_coverage(connection, spec.name, segment), Ranges(), {}
    for contract, first, last, rows_differ in rows:
        ledgers = Ranges([(first, last)]) & Ranges([segment]) or Ranges([segment])
        if rows_differ and (held := ledgers & coverage.held(contract)):
            changed |= held
        else:
            misstated[contract] = ledgers
    return Miscounts(changed, misstated)


def uncovered(connection: Connection, spec: TableSpec, segment: Span) -> dict[str, Ranges]:
    """By contract, the ledgers that have rows but no coverage. Those that retention has given up do not count."""
    rest = Ranges([segment]) - read_coverage(connection, spec.name, segment).held(EVERY_CONTRACT)
    query = sql.SQL(
        """select contract_id, range_agg(int4range(ledger, ledger + 1)) - coalesce(
               (select range_agg(ledgers) from
                (select table_name, contract_id, ledgers from lumen.coverage
                 union all select table_name, contract_id, ledgers from lumen.pruned) as known
                where table_name = {} and known.contract_id in ({}, stored.contract_id)), '{{}}')
           from (select distinct contract_id, ledger from {} where {}) as stored group by 1"""
    )
    found: dict[str, Ranges] = {}
    for span in rest:
        statement = query.format(spec.name, EVERY_CONTRACT, physical(spec.name), Scope(span).condition)
        for contract, ledgers in connection.execute(statement):
            if ledgers:
                found[contract] = found.get(contract, Ranges()) | to_ranges(ledgers)
    return found


def mistimed(connection: Connection, span: Span) -> Ranges:
    """The ledgers whose header is missing, or has another close time than their events. Filters by time use it."""
    query = sql.SQL(
        """select ledger from (select distinct ledger, ledger_closed_at from {} where {}) as told
           left join lumen.ledgers on sequence = ledger where closed_at is distinct from ledger_closed_at"""
    )
    rows = connection.execute(query.format(physical(EVENTS.name), Scope(span).condition))
    return Ranges.of(ledger for (ledger,) in rows)


def restore_times(connection: Connection, ledgers: Ranges) -> None:
    statement = sql.SQL(
        """insert into lumen.ledgers (sequence, closed_at)
           select ledger, min(ledger_closed_at) from {} where {} group by 1
           on conflict (sequence) do update set closed_at = excluded.closed_at"""
    )
    for span in ledgers:
        connection.execute(statement.format(physical(EVENTS.name), Scope(span).condition))


def before_protocol(connection: Connection, span: Span, protocol: int) -> Span | None:
    """The start of the span, for as long as its stored headers are of earlier protocols."""
    query = "select max(sequence) from lumen.ledgers where sequence between %s and %s and protocol < %s"
    last = scalar(connection, query, [*span, protocol])
    return Span(span.first, last) if last else None


def beyond_last_ledger(connection: Connection, latest: TableSpec) -> Ranges:
    query = sql.SQL("select distinct ledger from {} where ledger > (select last_ledger from lumen.progress)")
    return Ranges.of(ledger for (ledger,) in connection.execute(query.format(physical(latest.name))))


def not_newest(connection: Connection, latest: TableSpec, scope: Scope) -> Ranges:
    """Where a latest table has a row that its append table lacks, or lacks a newer one that is there."""
    assert latest.latest_of

    def of(alias: str, columns: list[str] | tuple[str, ...]) -> sql.Composed:
        return sql.SQL(", ").join(sql.Identifier(alias, column) for column in columns)

    order = "ledger", "position", "digest"
    query = sql.SQL(
        """with history as not materialized (select * from {history} where {scope})
           (select ledger from (select {columns} from {latest} where {scope}
                                except select {columns} from history where (ledger, position) in
                                    (select ledger, position from {latest} where {scope})) as strays)
           union
           select max(ledger) from history where ({key}) is not null and {is_current} and not exists
               (select from {latest} as kept where ({kept_key}) = ({history_key}) and ({kept}) >= ({offered}))
           group by {key}"""
    ).format(
        history=physical(latest.latest_of),
        latest=physical(latest.name),
        scope=scope.condition,
        columns=names(sent_columns(latest)),
        key=names(latest.key),
        is_current=tombstones.is_current(connection, latest, "history") or sql.SQL("true"),
        kept_key=of("kept", latest.key),
        history_key=of("history", latest.key),
        kept=of("kept", order),
        offered=of("history", order),
    )
    return Ranges.of(ledger for (ledger,) in connection.execute(query))
