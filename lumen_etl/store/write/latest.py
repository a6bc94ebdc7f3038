"""Latest tables: the newest row for each key of an append table, whatever order ledgers arrive in.

A small write of new ledgers reaches them in its own transaction. Any other write queues its ledgers in
`lumen.unmerged`, and `store.merging` works through the queue. A latest table's coverage leaves out what is queued.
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


def followers(declared: Iterable[TableSpec], append: TableSpec) -> list[TableSpec]:
    """Leaves out one whose columns are out of date, which is brought up to date when its plugin next loads."""
    return [s for s in declared if s.latest_of == append.name and s.shape == append.shape and not s.is_dropped]


def all_followers(declared: Iterable[TableSpec]) -> list[TableSpec]:
    declared = list(declared)
    return [follower for spec in declared for follower in followers(declared, spec)]


def qualified(alias: str, columns: Iterable[str]) -> sql.Composed:
    return sql.SQL(", ").join(sql.Identifier(alias, column) for column in columns)


def newest_rows(spec: TableSpec, segment: str, condition: sql.Composable) -> sql.Composed:
    """A query for each key's newest row among those of a segment that meet the condition."""
    return sql.SQL(
        """select distinct on ({key}) {columns} from {segment} where {condition} and ({key}) is not null
           order by {key}, ledger desc, position desc, digest desc"""
    ).format(key=names(spec.key), columns=all_columns(spec), segment=physical(segment), condition=condition)


def lock_rows(connection: Connection, spec: TableSpec) -> None:
    """Transactions take turns to change a latest table, since their row locks could deadlock. Each turn is short."""
    connection.execute("select pg_advisory_xact_lock(%s, hashtext(%s))", [Lock.LATEST_ROWS.value, spec.name])


def offer(connection: Connection, spec: TableSpec, rows: sql.Composable, *, are_fallbacks: bool = False) -> None:
    """Stores each row of a query, unless its key has a newer one. Offers give the same table in any order.

    A key that retention has dropped stays dropped. Fallbacks are exempt, since they replace rows that the table had.
    """
    if not are_fallbacks and (is_current := tombstones.is_current(connection, spec, "candidate")):
        rows = sql.SQL("select * from ({}) as candidate where {}").format(rows, is_current)
    connection.execute(
        sql.SQL(
            """insert into {table} as held ({columns}) {rows}
               on conflict ({key}) do update set ({columns}) = ({offered})
               where ({held_rank}) <= ({offered_rank}) and ({held}) is distinct from ({offered})"""
        ).format(
            table=physical(spec.name),
            columns=all_columns(spec),
            rows=rows,
            key=names(spec.key),
            held=qualified("held", column_names(spec)),
            offered=qualified("excluded", column_names(spec)),
            held_rank=qualified("held", RANK),
            offered_rank=qualified("excluded", RANK),
        )
    )


def has_rows(connection: Connection, spec: TableSpec, scope: Scope) -> bool:
    query = sql.SQL("select exists (select from {} where {})").format(physical(spec.name), scope.condition)
    return bool(scalar(connection, query))


def enqueue(connection: Connection, spec: TableSpec, scopes: Iterable[Scope], *, rewinds_lookups: bool) -> None:
    """Call it under the publish lock, in the transaction that changes the append table's rows in these scopes."""
    connection.cursor().executemany(
        """insert into lumen.unmerged (table_name, first_ledger, last_ledger, contract_ids, rewinds_lookups)
           values (%s, %s, %s, %s, %s)""",
        [(spec.name, *scope.span, sorted(scope.contracts), rewinds_lookups) for scope in scopes],
    )


def enqueue_history(connection: Connection, spec: TableSpec) -> None:
    """Queues all that the append table holds, a segment at a time, in place of what was queued."""
    assert spec.latest_of
    connection.execute("delete from lumen.unmerged where table_name = %s", [spec.name])
    if bound := identity(connection):
        size = min(bound[1], MAX_SEGMENT_LEDGERS)
        held = read_coverage(connection, spec.latest_of).scopes(Scope(ALL_LEDGERS))
        pieces = [Scope(piece, scope.contracts) for scope in held for piece in scope.span.split(size)]
        enqueue(connection, spec, pieces, rewinds_lookups=True)


def is_queued(connection: Connection, specs: Iterable[TableSpec], span: Span = ALL_LEDGERS) -> bool:
    """Whether one of these latest tables has yet to merge some ledger of the span."""
    query = """select exists (select from lumen.unmerged
                              where table_name = any(%s) and last_ledger >= %s and first_ledger <= %s)"""
    return bool(scalar(connection, query, [[spec.name for spec in specs], *span]))
