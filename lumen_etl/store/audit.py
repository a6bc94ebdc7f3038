"""Finds the ledgers in which the database disagrees with itself. Each check is one statement, so one snapshot."""

from psycopg import sql

from lumen_etl.ranges import Ranges, Span
from lumen_etl.store import wire
from lumen_etl.store.database import Connection
from lumen_etl.store.ddl import names, physical, sent_columns
from lumen_etl.store.scope import Scope
from lumen_etl.store.tables import TableSpec

_LEDGER_FIELD = slice(30, 34)  # In a COPY row, after the count of fields, `position` and `ledger_closed_at`.


def altered(connection: Connection, raw: TableSpec, span: Span) -> Ranges:
    """Rows that no longer have their digest. Only for a raw table: PostgreSQL respells JSON and amounts."""
    query = sql.SQL("select {} from {} where {}").format(
        names(sent_columns(raw)), physical(raw.name), Scope(span).condition
    )
    return Ranges.of({int.from_bytes(row[_LEDGER_FIELD]) for row in wire.altered_rows(connection, query)})


def miscounted(connection: Connection, spec: TableSpec, segment: Span) -> Ranges:
    """Where rows have come or gone. A summary tells only the contract, so this is all of its ledgers."""
    query = sql.SQL(
        """select least(first_ledger, min), greatest(last_ledger, max) from
           (select * from lumen.summaries where table_name = {} and segment = {}) as recorded full join
           (select contract_id, min(ledger), max(ledger), count(*), bit_xor(digest) from {} where {} group by 1) as held
           using (contract_id) where (row_count, digest) is distinct from (count, bit_xor)"""
    )
    return Ranges(
        connection.execute(query.format(spec.name, segment.first, physical(spec.name), Scope(segment).condition))
    )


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
           select max(ledger) from history where ({key}) is not null and not exists
               (select from {latest} as kept where ({kept_key}) = ({history_key}) and ({kept}) >= ({offered}))
           group by {key}"""
    ).format(
        history=physical(latest.latest_of),
        latest=physical(latest.name),
        scope=scope.condition,
        columns=names(sent_columns(latest)),
        key=names(latest.key),
        kept_key=of("kept", latest.key),
        history_key=of("history", latest.key),
        kept=of("kept", order),
        offered=of("history", order),
    )
    return Ranges.of(ledger for (ledger,) in connection.execute(query))
