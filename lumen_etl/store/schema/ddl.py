"""Pieces of SQL shared by tables and their segments."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from psycopg import sql

from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.columns import DIGEST, REQUIRED, Column
from lumen_etl.store.schema.tables import TableSpec

CREATED_AT = sql.SQL("created_at timestamptz not null default now()")


def physical(name: str) -> sql.Identifier:
    return sql.Identifier("lumen_rows", name)


def names(columns: Iterable[str]) -> sql.Composed:
    return sql.SQL(", ").join(map(sql.Identifier, columns))


def sent_columns(spec: TableSpec) -> list[str]:
    """The fields of an encoded row."""
    return [column.name for column in (*spec.stored_columns, DIGEST)]


def column_names(spec: TableSpec) -> list[str]:
    return [*sent_columns(spec), "created_at"]


def all_columns(spec: TableSpec) -> sql.Composed:
    return names(column_names(spec))


def column_value(spec: TableSpec, name: str) -> sql.Composable:
    """A stored or looked-up column, in a query of the table under its own name."""
    for lookup in spec.lookups:
        if lookup.name == name:
            return sql.SQL("exists (select from {} as listed where {} = {})").format(
                physical(lookup.within), sql.Identifier("listed", lookup.key), sql.Identifier(spec.name, lookup.by)
            )
    return sql.Identifier(name)


def column_definition(column: Column) -> sql.Composed:
    sql_type = column.traits.sql_type
    collation = ' collate "C"' if sql_type == "text" else ""
    required = " not null" if column in REQUIRED else ""
    return sql.SQL("{} " + sql_type + collation + required).format(sql.Identifier(column.name))


def sent_definitions(spec: TableSpec) -> sql.Composed:
    return sql.SQL(", ").join([sql.SQL("digest int8 not null"), *map(column_definition, spec.stored_columns)])


def definitions(spec: TableSpec) -> sql.Composed:
    return sql.SQL("{}, {}").format(sent_definitions(spec), CREATED_AT)


def index_name(table: str, number: int) -> str:
    return f"{table}${number}"


def index_statements(table: str, indexes: Sequence[Sequence[str]], *, packed: bool = False) -> list[sql.Composed]:
    """The first index is the table's unique key."""
    return [
        sql.SQL(
            ("create index {} on {} ({})" if number else "create unique index {} on {} ({}) nulls not distinct")
            + (" with (fillfactor = 100)" if packed else "")
        ).format(sql.Identifier(index_name(table, number)), physical(table), names(dict.fromkeys(columns)))
        for number, columns in enumerate(indexes)
    ]


class Index(NamedTuple):
    name: str
    columns: tuple[str, ...]
    is_unique: bool
    is_valid: bool


def own_indexes(connection: Connection, table: str) -> list[Index]:
    """The indexes that we have made on a segment or a latest table. Their names start with the table's and a `$`."""
    rows = connection.execute(
        """select relname::text, array(select attname::text from unnest(indkey) with ordinality as key (attnum, place)
                                       join pg_attribute using (attnum) where attrelid = indrelid order by place),
                  indisunique, indisvalid
           from pg_index join pg_class on pg_class.oid = indexrelid
           where indrelid = to_regclass(%s) and starts_with(relname, %s) order by 1""",
        [physical(table).as_string(), f"{table}$"],
    )
    return [Index(name, tuple(columns), is_unique, is_valid) for name, columns, is_unique, is_valid in rows]
