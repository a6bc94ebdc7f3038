"""Creates, alters, empties and drops what a rollup has besides the columns and view of a latest table.

That is its parts, its coarse totals, and the ranks in its totals. Throughout, `spec` is the new table spec and `old` is
the one in the database.
"""

from psycopg import sql

from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.rollups.statements import (
    GRAIN,
    IS_FROZEN,
    SEGMENT,
    coarse_name,
    definition_of,
    part_key,
    parts_name,
    rank_columns,
    value_columns,
)
from lumen_etl.store.schema.columns import Column
from lumen_etl.store.schema.ddl import column_definition, index_statements, physical
from lumen_etl.store.schema.replication import set_replica_identity
from lumen_etl.store.schema.tables import TableSpec


def hidden_tables(spec: TableSpec) -> list[str]:
    """Returns the names of a rollup's tables of parts and of coarse totals. Any other table has none."""
    if not spec.rollup:
        return []
    return [parts_name(spec), *([coarse_name(spec)] if spec.rollup.coarser_grains else [])]


def redefined_measures(spec: TableSpec, old: TableSpec) -> set[str]:
    """Returns the names of the measures whose function has changed, so that their stored values cannot be merged."""
    if not (spec.rollup and old.rollup):
        return set()
    before = {measure.name: measure.function for measure in old.rollup.measures}
    return {each.name for each in spec.rollup.measures if before.get(each.name, each.function) != each.function}


def has_new_measures(spec: TableSpec, old: TableSpec) -> bool:
    """Returns whether a measure is new, or takes other rows or another column, so that frozen parts are wrong in it."""
    new, before = spec.rollup, old.rollup
    return bool(new and before and (new.where != before.where or set(new.measures) - set(before.measures)))


def create(connection: Connection, spec: TableSpec) -> None:
    """Completes a rollup whose table of totals has just been created."""
    _change_columns(connection, spec.name, dropped=[], added=rank_columns(spec))
    _create_hidden_tables(connection, spec)


def alter(connection: Connection, spec: TableSpec, old: TableSpec, *, changes_key: bool) -> None:
    """Completes a change to a rollup's table of totals.

    If the key stays, so do the parts, and a new measure is null in them until they are recounted.
    """
    redefined = redefined_measures(spec, old)
    kept = {(c.name, c.kind) for c in value_columns(old)} & {(c.name, c.kind) for c in value_columns(spec)}
    kept = {(name, kind) for name, kind in kept if name not in redefined}
    # A rank goes with its measure.
    kept_names = {name for name, _ in kept}
    kept = {(name, kind) for name, kind in kept if name.partition("$")[0] in kept_names}
    dropped, added = ([c for c in value_columns(each) if (c.name, c.kind) not in kept] for each in (old, spec))
    dropped_ranks, added_ranks = ([c for c in columns if "$" in c.name] for columns in (dropped, added))
    _change_columns(connection, spec.name, dropped_ranks, added_ranks)
    if changes_key:
        drop(connection, old)
        _create_hidden_tables(connection, spec)
    else:
        for table in hidden_tables(spec):
            _change_columns(connection, table, dropped, added)


def drop(connection: Connection, spec: TableSpec) -> None:
    """Drops a rollup's parts and coarse totals. It does nothing for any other table."""
    for table in hidden_tables(spec):
        connection.execute(sql.SQL("drop table if exists {}").format(physical(table)))


def _create_hidden_tables(connection: Connection, spec: TableSpec) -> None:
    key = [*part_key(spec), SEGMENT.name, IS_FROZEN.name]
    _create_table(connection, parts_name(spec), [SEGMENT, IS_FROZEN, *value_columns(spec)], [key, [SEGMENT.name]])
    if definition_of(spec).coarser_grains:
        indexes = [[GRAIN.name, *columns] for columns in (spec.key, *spec.indexes)]
        _create_table(connection, coarse_name(spec), [GRAIN, *value_columns(spec)], indexes)


def _create_table(connection: Connection, name: str, columns: list[Column], indexes: list[list[str]]) -> None:
    """Creates a table whose first index is its unique key."""
    definitions = sql.SQL(", ").join(map(column_definition, columns))
    create_table = sql.SQL("create table {} ({})").format(physical(name), definitions)
    connection.execute(sql.SQL("; ").join([create_table, *index_statements(name, indexes)]))
    set_replica_identity(connection, physical(name))


def _change_columns(connection: Connection, table: str, dropped: list[Column], added: list[Column]) -> None:
    changes = [sql.SQL("drop {}").format(sql.Identifier(column.name)) for column in dropped]
    changes += [sql.SQL("add {}").format(column_definition(column)) for column in added]
    if changes:
        connection.execute(sql.SQL("alter table {} {}").format(physical(table), sql.SQL(", ").join(changes)))
