"""Runs the DDL that creates a table and its view, or takes them from one table spec to the next.

Throughout, `spec` is the new table spec and `old` is the one in the database. Nothing here reads the table's rows.
"""

from psycopg import sql

from lumen_etl.errors import PluginError
from lumen_etl.store.interfaces.instance_rows import takes_instances
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.rollups import schema as rollup_schema
from lumen_etl.store.schema import segments
from lumen_etl.store.schema.contract_totals import forget_totals
from lumen_etl.store.schema.ddl import column_definition, definitions, index_statements, managed_indexes, physical
from lumen_etl.store.schema.replication import set_replica_identity
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.store.schema.user_objects import dependents
from lumen_etl.store.schema.view_definitions import changing_view, create_view, describe_view


def latest_index_columns(spec: TableSpec) -> list[tuple[str, ...]]:
    """Returns the columns of each index of a latest table, without repeats. The first is the unique key."""
    indexes = (spec.key, ("ledger",), *spec.indexes)
    return list(dict.fromkeys(tuple(dict.fromkeys(columns)) for columns in indexes))


def changes_key(spec: TableSpec, old: TableSpec) -> bool:
    """Returns whether a latest table's key is changed, or loses a column. It is then emptied and filled again.

    The length of a rollup's buckets counts as part of its key.
    """
    if spec.rollup and old.rollup and spec.rollup.every != old.rollup.every:
        return True
    return bool(spec.latest_of) and (spec.key != old.key or not removed_columns(spec, old).isdisjoint(spec.key))


def locks_out_readers(spec: TableSpec, old: TableSpec) -> bool:
    """Returns whether the change needs an exclusive lock on the view or the table.

    A change of indexes alone does not.
    """
    before, after = ((each.shape, each.lookups, each.fills, each.id_column, each.public) for each in (old, spec))
    # A view that adds the instances fetched over RPC is always replaced, since 0.3.0 created it without them.
    return before != after or changes_key(spec, old) or takes_instances(spec) or bool(removed_columns(spec, old))


def check_dependents(connection: Connection, spec: TableSpec, old: TableSpec) -> None:
    """Raises PluginError if the change would break or drop something that a user has built on a column."""
    if not (removed := removed_columns(spec, old)):
        return
    relations = segments.with_segments(connection, [spec.name])
    found = {name: users for name in sorted(removed) if (users := dependents(connection, relations, [name]))}
    if found:
        uses = "; ".join(f"{name} is used by {', '.join(users)}" for name, users in found.items())
        raise PluginError(
            f"{spec.name} is held back, because its new version removes or retypes a column: {uses}. "
            "Drop that, or redefine it without the column, and the table resumes"
        )


def removed_columns(spec: TableSpec, old: TableSpec) -> set[str]:
    """Returns the names of the columns that the table or its view loses, or gets back with another type."""
    in_old_view = {(column.name, column.kind) for column in old.view_columns}
    in_new_view = {(column.name, column.kind) for column in spec.view_columns}
    retyped = {name for name, _ in (old.shape - spec.shape) | (in_old_view - in_new_view)}
    return retyped | rollup_schema.redefined_measures(spec, old)


def create_or_alter(connection: Connection, spec: TableSpec, old: TableSpec | None) -> None:
    """Makes the table and its view match `spec`. `old` is None if the table does not exist yet."""
    if old is None:
        _create(connection, spec)
    elif locks_out_readers(spec, old):
        with changing_view(connection, spec, old, removed_columns(spec, old)):
            _alter(connection, spec, old)
    if old and old.total_of and old.total_of != spec.total_of:
        forget_totals(connection, spec.name)
    if spec.public:
        describe_view(connection, spec)


def _create(connection: Connection, spec: TableSpec) -> None:
    table, partitioning = physical(spec.name), sql.SQL("" if spec.latest_of else "partition by range (ledger)")
    connection.execute(sql.SQL("create table {} ({}) {}").format(table, definitions(spec), partitioning))
    set_replica_identity(connection, table)
    if spec.latest_of:
        _index_empty_table(connection, spec)
    if spec.rollup:
        rollup_schema.create(connection, spec)
    if spec.public:
        create_view(connection, spec)


def _alter(connection: Connection, spec: TableSpec, old: TableSpec) -> None:
    """Drops and adds the table's columns, and empties a latest table whose key has changed.

    Otherwise old rows stay readable, with nulls in the new columns, until their ledgers are rebuilt. In a latest table
    they may be all that retention has left of a key.
    """
    table, redefined = physical(spec.name), rollup_schema.redefined_measures(spec, old)
    kept = {(name, kind) for name, kind in old.shape & spec.shape if name not in redefined}
    changes = [sql.SQL("drop {}").format(sql.Identifier(c.name)) for c in old.columns if (c.name, c.kind) not in kept]
    changes += [sql.SQL("add {}").format(column_definition(c)) for c in spec.columns if (c.name, c.kind) not in kept]
    if changes:
        connection.execute(sql.SQL("alter table {} {}").format(table, sql.SQL(", ").join(changes)))
    if changes_key(spec, old):
        # The table is emptied, because dropping it would take users' indexes and grants with it.
        connection.execute(sql.SQL("truncate {}").format(table))
        for index in managed_indexes(connection, spec.name):
            connection.execute(sql.SQL("drop index {}").format(physical(index.name)))
        _index_empty_table(connection, spec)
    if spec.rollup:
        rollup_schema.alter(connection, spec, old, changes_key=changes_key(spec, old))


def _index_empty_table(connection: Connection, spec: TableSpec) -> None:
    for statement in index_statements(spec.name, latest_index_columns(spec)):
        connection.execute(statement)
