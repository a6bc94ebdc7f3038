"""Keeps latest tables: the newest row for each key of an append table, whatever order ledgers arrive in."""

from collections.abc import Iterable

from psycopg import sql

from lumen_etl.store import segments
from lumen_etl.store.database import Connection, scalar
from lumen_etl.store.ddl import all_columns, column_names, names, physical
from lumen_etl.store.scope import Scope
from lumen_etl.store.tables import TableSpec


def followers(declared: Iterable[TableSpec], append: TableSpec) -> list[TableSpec]:
    """Leaves out one whose columns are out of date, which is brought up to date when its plugin next loads."""
    return [spec for spec in declared if spec.latest_of == append.name and spec.shape == append.shape]


def indexes(spec: TableSpec) -> list[tuple[str, ...]]:
    return [spec.key, ("ledger",), *spec.indexes]


def fill(connection: Connection, spec: TableSpec) -> None:
    """Brings a latest table up to the rows that its append table has already."""
    assert spec.latest_of
    for name in segments.attached(connection, spec.latest_of):
        _offer(connection, spec, name, sql.SQL("true"))


def update(connection: Connection, spec: TableSpec, scope: Scope, segment: int, rows: str | None) -> None:
    """Follows a write of `scope` to the append table. The table `rows` holds that segment as it now is."""
    assert spec.latest_of
    table, key = physical(spec.name), names(spec.key)
    displaced = scalar(connection, sql.SQL("select exists (select from {} where {})").format(table, scope.condition))
    if displaced:
        connection.execute(
            sql.SQL(
                """create temporary table orphans as
                   with deleted as (delete from {0} where {1} returning {2}) select * from deleted"""
            ).format(table, scope.condition, key)
        )
        connection.execute("analyze orphans")
    if rows:
        _offer(connection, spec, rows, scope.condition)
    if not displaced:
        return

    # A key whose newest row was replaced falls back to its newest surviving one, in this segment or an earlier.
    orphaned = sql.SQL("({0}) in (select {0} from orphans)").format(key)
    earlier = [name for name in segments.attached(connection, spec.latest_of) if segments.first_ledger(name) < segment]
    for name in [rows, *earlier] if rows else earlier:
        with connection.transaction(force_rollback=True):  # Frees the locks of segments with nothing to offer.
            found = scalar(
                connection, sql.SQL("select exists (select from {} where {})").format(physical(name), orphaned)
            )
        if found:
            _offer(connection, spec, name, orphaned)
            connection.execute(sql.SQL("delete from orphans where ({0}) in (select {0} from {1})").format(key, table))
            if not scalar(connection, "select exists (select from orphans)"):
                break
    connection.execute("drop table orphans")


def _offer(connection: Connection, spec: TableSpec, source: str, condition: sql.Composable) -> None:
    """The digest settles a tie between rows of one event, the same way in every load order."""
    connection.execute(
        sql.SQL(
            """insert into {table} as held ({columns})
               select distinct on ({key}) {columns} from {source} where {condition} and ({key}) is not null
               order by {key}, ledger desc, position desc, digest desc
               on conflict ({key}) do update set ({columns}) = ({offered})
               where (held.ledger, held.position, held.digest)
                   < (excluded.ledger, excluded.position, excluded.digest)"""
        ).format(
            table=physical(spec.name),
            columns=all_columns(spec),
            key=names(spec.key),
            source=physical(source),
            condition=condition,
            offered=sql.SQL(", ").join(sql.Identifier("excluded", name) for name in column_names(spec)),
        )
    )
