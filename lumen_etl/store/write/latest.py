"""Updates latest tables, which hold the newest row for each key of an append table, in whatever order ledgers arrive.

A small write of new ledgers updates them in its own transaction. Any other write queues its ledgers in
`lumen.unmerged`, and `store.write.merging` works through the queue. A latest table's coverage leaves out the ledgers
that are queued. The package `store.snapshots` defines the *seeds* that a table may also have, and what they supersede.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache

from psycopg import sql

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.store.coverage.records import ALL_LEDGERS, read_coverage
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import MAX_SEGMENT_LEDGERS, Connection, Lock, identity, scalar
from lumen_etl.store.retention import tombstones
from lumen_etl.store.schema.ddl import all_columns, column_names, names, physical
from lumen_etl.store.schema.tables import Seeding, TableSpec
from lumen_etl.store.snapshots import seeds
from lumen_etl.store.snapshots.records import read_snapshots
from lumen_etl.store.snapshots.superseded import Superseded

RANK = ("ledger", "position", "digest")
"""Orders the rows of one key. The digest settles a tie between rows of one event, the same way in every load order."""


def latest_tables_of(declared: Iterable[TableSpec], append: TableSpec) -> list[TableSpec]:
    """Returns the latest tables that are built from an append table.

    It leaves out any whose columns are out of date. Such a table catches up when its plugin next loads.
    """
    built_from_it = [spec for spec in declared if spec.latest_of == append.name and not spec.rollup]
    return [spec for spec in built_from_it if spec.shape == append.shape and not spec.is_dropped]


def all_latest_tables(declared: Iterable[TableSpec]) -> list[TableSpec]:
    """Returns the latest tables of every append table, except those that are dropped or out of date."""
    declared = list(declared)
    return [latest for spec in declared for latest in latest_tables_of(declared, spec)]


def qualified(alias: str, columns: Iterable[str]) -> sql.Composed:
    """Returns the SQL list `alias.a, alias.b, ...`."""
    return sql.Composed([sql.SQL(_qualified_text(alias, tuple(columns)))])


@lru_cache(maxsize=1024)
def _qualified_text(alias: str, columns: tuple[str, ...]) -> str:
    return sql.SQL(", ").join(sql.Identifier(alias, column) for column in columns).as_string()


def newest_rows(spec: TableSpec, segment: str, condition: sql.Composable) -> sql.Composed:
    """Returns a query for each key's newest row among those of a segment that meet the condition.

    The rows come in the order of the table's key, in which its indexes take them most quickly.
    """
    return sql.SQL(
        """select distinct on ({key}) {columns} from {segment} where {condition} and ({key}) is not null
           order by {key}, ledger desc, position desc, digest desc"""
    ).format(key=names(spec.key), columns=all_columns(spec), segment=physical(segment), condition=condition)


def lock_rows(connection: Connection, spec: TableSpec, *, shared: bool = False) -> None:
    """Takes the lock for changing a latest table's rows, until the transaction ends. Keep that transaction short.

    Without the lock, two writers could deadlock on each other's rows. Writers that have no key in common can share it.
    """
    take = "pg_advisory_xact_lock_shared" if shared else "pg_advisory_xact_lock"
    connection.execute(f"select {take}(%s, hashtext(%s))", [Lock.LATEST_ROWS.value, spec.name])


def lock_tables(connection: Connection, specs: Iterable[TableSpec]) -> None:
    """Does what `lock_rows` does for each of these tables, in the order given."""
    statement = "select pg_advisory_xact_lock(%s, hashtext(name)) from unnest(%b::text[]) as name"
    connection.execute(statement, [Lock.LATEST_ROWS.value, [spec.name for spec in specs]])


def upsert_newest(
    connection: Connection, spec: TableSpec, rows: sql.Composable, since: int, *, are_fallbacks: bool = False
) -> None:
    """Stores each row of a query, unless its key has a newer one. The order of the calls does not affect the result.

    No row is from before the ledger `since`. Those that a snapshot supersedes are left out. A key that retention has
    dropped stays dropped, unless the rows `are_fallbacks`: older rows that take the place of rows which a rewrite
    removed.
    """
    if not are_fallbacks and (is_current := tombstones.not_dropped_condition(connection, spec, "candidate")):
        rows = sql.SQL("select * from ({}) as candidate where {}").format(rows, is_current)
    wins = sql.SQL("({}) <= ({})").format(qualified("stored", RANK), qualified("excluded", RANK))
    if snapshots := read_snapshots(connection, spec):
        if any(snapshot.ledger >= since for snapshot in snapshots.values()):
            superseded = Superseded.read(connection, spec, snapshots).condition
            rows = sql.SQL("select * from ({}) as candidate where not {}").format(rows, superseded)
        # A seed's ledger is that of any change to its entry, which may be later than the last change to the row.
        if all(snapshot.seeding == Seeding.WHOLE for snapshot in snapshots.values()):
            wins = sql.SQL("({} or {})").format(seeds.is_seed("stored"), wins)
        displaced = sql.SQL(
            """select stored.* from {} as stored join ({}) as excluded using ({})
               where {} and {} and stored.ledger <> excluded.ledger"""
        ).format(physical(spec.name), rows, names(spec.key), seeds.is_seed("stored"), wins)
        connection.execute(seeds.save_displaced(spec, displaced))
    _upsert(connection, spec, rows, wins)


def restore_seeds(connection: Connection, spec: TableSpec, keys: sql.Composable) -> None:
    """Gives keys their displaced seeds back, after a rewrite has removed their newest rows and fallbacks are stored.

    `keys` is a query for rows that have the table's key and `contract_id`.
    """
    newest = sql.SQL("select distinct on ({key}) {} from ({}) as seed order by {key}, ledger desc").format(
        all_columns(spec), seeds.displaced_of(spec, keys), key=names(spec.key)
    )
    is_newer = sql.SQL("stored.ledger < excluded.ledger")
    _upsert(connection, spec, newest, sql.SQL("false") if spec.seeding == Seeding.WHOLE else is_newer)


def _upsert(connection: Connection, spec: TableSpec, rows: sql.Composable, wins: sql.Composable) -> None:
    """Stores a query's rows. One replaces its key's row if the condition `wins` holds for `excluded` and `stored`."""
    connection.execute(
        sql.SQL(
            """insert into {table} as stored ({columns}) {rows}
               on conflict ({key}) do update set ({columns}) = ({new})
               where {wins} and ({stored}) is distinct from ({new})"""
        ).format(
            table=physical(spec.name),
            columns=all_columns(spec),
            rows=rows,
            key=names(spec.key),
            stored=qualified("stored", column_names(spec)),
            new=qualified("excluded", column_names(spec)),
            wins=wins,
        )
    )


def has_rows(connection: Connection, spec: TableSpec, scope: Scope) -> bool:
    """Returns whether a latest table has a row from its append table in the scope."""
    return spec.name in with_rows(connection, [spec], scope)


def with_rows(connection: Connection, specs: Iterable[TableSpec], scope: Scope) -> set[str]:
    """Returns the names of those latest tables that have a row from their append table in the scope."""
    each = sql.SQL("select {} where exists (select from {} where {} and not {})")
    parts = [each.format(s.name, physical(s.name), scope.of_rows_in(s).condition, seeds.is_seed()) for s in specs]
    return {name for (name,) in connection.execute(sql.SQL(" union all ").join(parts))} if parts else set()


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
    connection.execute("delete from lumen.unmerged where table_name = %s", [spec.name])
    enqueue_stored(connection, spec, Ranges([ALL_LEDGERS]), rewinds_lookups=True)


def enqueue_stored(connection: Connection, spec: TableSpec, ledgers: Ranges, *, rewinds_lookups: bool) -> None:
    """Queues what the append table stores of these ledgers, a segment at a time."""
    assert spec.latest_of
    if ledgers and (network_and_size := identity(connection)):
        size = min(network_and_size[1], MAX_SEGMENT_LEDGERS)
        coverage = read_coverage(connection, spec.latest_of)
        stored = [scope for span in ledgers for scope in coverage.scopes(Scope(span))]
        pieces = [Scope(piece, scope.contracts) for scope in stored for piece in scope.span.split(size)]
        enqueue(connection, spec, pieces, rewinds_lookups=rewinds_lookups)


@contextmanager
def enqueuing_released(connection: Connection, declared: Iterable[TableSpec], since: int) -> Iterator[None]:
    """Queues the ledgers that a snapshot no longer supersedes, once the block has recorded coverage from `since` on.

    That happens when older ledgers come to be stored without a break up to a checkpoint. Hold the publish lock.
    """
    query = "select array_agg(distinct table_name) from lumen.snapshots where ledger >= %s"
    seeded = scalar(connection, query, [since]) or []
    snapshots = {spec: read_snapshots(connection, spec) for spec in all_latest_tables(declared) if spec.name in seeded}
    before = {spec: Superseded.read(connection, spec, each) for spec, each in snapshots.items()}
    yield
    for spec, each in snapshots.items():
        released = Superseded.read(connection, spec, each).released_since(before[spec])
        enqueue_stored(connection, spec, released, rewinds_lookups=False)


def is_queued(connection: Connection, specs: Iterable[TableSpec], span: Span = ALL_LEDGERS) -> bool:
    """Returns whether one of these latest tables has yet to merge some ledger of the span."""
    return not queued_tables(connection, span).isdisjoint(spec.name for spec in specs)


def queued_tables(connection: Connection, span: Span) -> set[str]:
    """Returns the names of the tables that have yet to merge some ledger of the span."""
    query = "select distinct table_name from lumen.unmerged where last_ledger >= %s and first_ledger <= %s"
    return {name for (name,) in connection.execute(query, span)}
