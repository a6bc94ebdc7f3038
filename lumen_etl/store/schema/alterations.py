"""The DDL that takes one table and its view from one declaration to the next. None of it reads the table's rows."""

from psycopg import sql

from lumen_etl.errors import PluginError
from lumen_etl.store.interfaces.instance_rows import takes_instances
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema import segments
from lumen_etl.store.schema.ddl import column_definition, definitions, index_statements, own_indexes, physical
from lumen_etl.store.schema.replication import set_replica_identity
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.store.schema.user_objects import dependents
from lumen_etl.store.schema.view_definitions import changing_view, create_view, describe_view


def latest_index_columns(spec: TableSpec) -> list[tuple[str, ...]]:
    """The first index is the unique key."""
    indexes = (spec.key, ("ledger",), *spec.indexes)
    return list(dict.fromkeys(tuple(dict.fromkeys(columns)) for columns in indexes))


def changes_key(spec: TableSpec, old: TableSpec) -> bool:
    """Whether a latest table's rows have lost their keys. It is then emptied, and filled again."""
    return bool(spec.latest_of) and (spec.key != old.key or not _removed_columns(spec, old).isdisjoint(spec.key))


def locks_out_readers(spec: TableSpec, old: TableSpec) -> bool:
    """Whether the change needs an exclusive lock on the view or the table. A change of indexes alone does not."""
    before, after = ((own.shape, own.lookups, own.id_column, own.public) for own in (old, spec))
    # Replacing such a view gives the instances fetched over RPC to one that was made without them.
    return before != after or changes_key(spec, old) or takes_instances(spec)


def check_dependents(connection: Connection, spec: TableSpec, old: TableSpec) -> None:
    """Raises PluginError rather than break or drop something that a user has built on a column."""
    if not (removed := _removed_columns(spec, old)):
        return
    relations = segments.with_segments(connection, [spec.name])
    found = {name: users for name in sorted(removed) if (users := dependents(connection, relations, [name]))}
    if found:
        uses = "; ".join(f"{name} is used by {', '.join(users)}" for name, users in found.items())
        raise PluginError(
            f"{spec.name} is held back, because its new version removes or retypes a column: {uses}. "
            "Drop that, or redefine it without the column, and the table resumes"
        )


def _removed_columns(spec: TableSpec, old: TableSpec) -> set[str]:
    """Those of the table or its view that go, or come back with another type."""
    shown_before, shown_after = ({(column.name, column.kind) for column in own.view_columns} for own in (old, spec))
    return {name for name, _ in (old.shape - spec.shape) | (shown_before - shown_after)}


def reshape(connection: Connection, spec: TableSpec, old: TableSpec | None) -> None:
    if old is None:
        _create(connection, spec)
    elif locks_out_readers(spec, old):
        with changing_view(connection, spec, old, _removed_columns(spec, old)):
            _alter(connection, spec, old)
    if spec.public:
        describe_view(connection, spec)


def _create(connection: Connection, spec: TableSpec) -> None:
    table, partitioning = physical(spec.name), sql.SQL("" if spec.latest_of else "partition by range (ledger)")
    connection.execute(sql.SQL("create table {} ({}) {}").format(table, definitions(spec), partitioning))
    set_replica_identity(connection, table)
    if spec.latest_of:
        _index_empty_table(connection, spec)
    if spec.public:
        create_view(connection, spec)


def _alter(connection: Connection, spec: TableSpec, old: TableSpec) -> None:
    """Old rows stay readable, with nulls in the new columns, until their ledgers are rebuilt. In a latest table they
    may be all that retention has left of a key."""
    table, kept = physical(spec.name), old.shape & spec.shape
    changes = [sql.SQL("drop {}").format(sql.Identifier(c.name)) for c in old.columns if (c.name, c.kind) not in kept]
    changes += [sql.SQL("add {}").format(column_definition(c)) for c in spec.columns if (c.name, c.kind) not in kept]
    if changes:
        connection.execute(sql.SQL("alter table {} {}").format(table, sql.SQL(", ").join(changes)))
    if changes_key(spec, old):
        # Dropping the table would take users' indexes and grants with it.
        connection.execute(sql.SQL("truncate {}").format(table))
        for index in own_indexes(connection, spec.name):
            connection.execute(sql.SQL("drop index {}").format(physical(index.name)))
        _index_empty_table(connection, spec)


def _index_empty_table(connection: Connection, spec: TableSpec) -> None:
    for statement in index_statements(spec.name, latest_index_columns(spec)):
        connection.execute(statement)
