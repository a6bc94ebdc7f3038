"""Updates latest tables, which hold the newest row for each key of an append table, in whatever order ledgers arrive.

A small write of new ledgers updates them in its own transaction. Any other write queues its ledgers in
`lumen.unmerged`, and `store.write.merging` works through the queue. A latest table's coverage leaves out the ledgers
that are queued.
"""

from collections.abc import Iterable

from psycopg import sql

from lumen_etl.chain.ranges import Span
from lumen_etl.store.coverage.records import ALL_LEDGERS, read_coverage
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import MAX_SEGMENT_LEDGERS, Connection, Lock, identity, scalar
from lumen_etl.store.retention import tombstones
from lumen_etl.store.schema.ddl import all_columns, column_names, names, physical
from lumen_etl.store.schema.tables import TableSpec

RANK = ("ledger", "position", "digest")
"""Orders the rows of one key. The digest settles a tie between rows of one event, the same way in every load order."""


def latest_tables_of(declared: Iterable[TableSpec], append: TableSpec) -> list[TableSpec]:
    """Returns the latest tables that are built from an append table.

    It leaves out any whose columns are out of date. Such a table catches up when its plugin next loads.
    """
    return [s for s in declared if s.latest_of == append.name and s.shape == append.shape and not s.is_dropped]


def all_latest_tables(declared: Iterable[TableSpec]) -> list[TableSpec]:
    """Returns the latest tables of every append table, except those that are dropped or out of date."""
    declared = list(declared)
    return [latest for spec in declared for latest in latest_tables_of(declared, spec)]


def qualified(alias: str, columns: Iterable[str]) -> sql.Composed:
    """Returns the SQL list `alias.a, alias.b, ...`."""
    return sql.SQL(", ").join(sql.Identifier(alias, column) for column in columns)


def newest_rows(spec: TableSpec, segment: str, condition: sql.Composable) -> sql.Composed:
    """Returns a query for each key's newest row among those of a segment that meet the condition."""
    return sql.SQL(
        """select distinct on ({key}) {columns} from {segment} where {condition} and ({key}) is not null
           order by {key}, ledger desc, position desc, digest desc"""
    ).format(key=names(spec.key), columns=all_columns(spec), segment=physical(segment), condition=condition)


def lock_rows(connection: Connection, spec: TableSpec) -> None:
    """Takes the lock for changing a latest table's rows, until the transaction ends. Keep that transaction short.

    Without the lock, two writers could deadlock on each other's rows.
    """
    connection.execute("select pg_advisory_xact_lock(%s, hashtext(%s))", [Lock.LATEST_ROWS.value, spec.name])


def upsert_newest(
    connection: Connection, spec: TableSpec, rows: sql.Composable, *, are_fallbacks: bool = False
) -> None:
    """Stores each row of a query, unless its key has a newer one. The order of the calls does not affect the result.

    A key that retention has dropped stays dropped, unless the rows `are_fallbacks`: older rows that take the place of
    rows which a rewrite removed.
    """
    if not are_fallbacks and (is_current := tombstones.not_dropped_condition(connection, spec, "candidate")):
        rows = sql.SQL("select * from ({}) as candidate where {}").format(rows, is_current)
    connection.execute(
        sql.SQL(
            """insert into {table} as stored ({columns}) {rows}
               on conflict ({key}) do update set ({columns}) = ({new})
               where ({stored_rank}) <= ({new_rank}) and ({stored}) is distinct from ({new})"""
        ).format(
            table=physical(spec.name),
            columns=all_columns(spec),
            rows=rows,
            key=names(spec.key),
            stored=qualified("stored", column_names(spec)),
            new=qualified("excluded", column_names(spec)),
            stored_rank=qualified("stored", RANK),
            new_rank=qualified("excluded", RANK),
        )
    )


def has_rows(connection: Connection, spec: TableSpec, scope: Scope) -> bool:
    query = sql.SQL("select exists (select from {} where {})").format(
        physical(spec.name), scope.of_rows_in(spec).condition
    )
    return bool(scalar(connection, query))


def enqueue(connection: Connection, spec: TableSpec, scopes: Iterable[Scope], *, rewinds_lookups: bool) -> None:
    """Queues scopes for a latest table to merge.

    Call it under the publish lock, in the transaction that changes the append table's rows. With `rewinds_lookups`,
    the merge will rewind the readers that filter on whether a contract is listed in this table.
    """
    connection.cursor().executemany(
        """insert into lumen.unmerged (table_name, first_ledger, last_ledger, contract_ids, rewinds_lookups)
           values (%s, %s, %s, %s, %s)""",
        [(spec.name, *scope.span, sorted(scope.of_rows_in(spec).contracts), rewinds_lookups) for scope in scopes],
    )


def enqueue_history(connection: Connection, spec: TableSpec) -> None:
    """Queues all that the append table holds, a segment at a time, in place of what was queued."""
    assert spec.latest_of
    connection.execute("delete from lumen.unmerged where table_name = %s", [spec.name])
    if network_and_size := identity(connection):
        size = min(network_and_size[1], MAX_SEGMENT_LEDGERS)
        stored = read_coverage(connection, spec.latest_of).scopes(Scope(ALL_LEDGERS))
        pieces = [Scope(piece, scope.contracts) for scope in stored for piece in scope.span.split(size)]
        enqueue(connection, spec, pieces, rewinds_lookups=True)


def is_queued(connection: Connection, specs: Iterable[TableSpec], span: Span = ALL_LEDGERS) -> bool:
    """Returns whether one of these latest tables has yet to merge some ledger of the span."""
    query = """select exists (select from lumen.unmerged
                              where table_name = any(%s) and last_ledger >= %s and first_ledger <= %s)"""
    return bool(scalar(connection, query, [[spec.name for spec in specs], *span]))
