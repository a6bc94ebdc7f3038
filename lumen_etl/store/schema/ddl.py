"""Builds the pieces of SQL that tables and their segments (PostgreSQL partitions) share: names, columns and indexes."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from psycopg import sql

from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.columns import DIGEST, REQUIRED, Column
from lumen_etl.store.schema.fills import filled_value
from lumen_etl.store.schema.tables import TableSpec

CREATED_AT = sql.SQL("created_at timestamptz not null default now()")


def physical(name: str) -> sql.Identifier:
    """Returns the qualified name of a stored table, segment or index, as opposed to the view that users query."""
    return sql.Identifier("lumen_rows", name)


def names(columns: Iterable[str]) -> sql.Composed:
    """Returns the column names, quoted and separated by commas."""
    return _quoted_names(tuple(columns))


@lru_cache(maxsize=1024)
def _quoted_names(columns: tuple[str, ...]) -> sql.Composed:
    """Quotes the names once, since the follower would otherwise spend milliseconds on that for each ledger."""
    return sql.Composed([sql.SQL(sql.SQL(", ").join(map(sql.Identifier, columns)).as_string())])


def sent_columns(spec: TableSpec) -> list[str]:
    """Returns the names of the columns that a writer sends with COPY, in the order of an encoded row."""
    return [column.name for column in (*spec.stored_columns, DIGEST)]


def column_names(spec: TableSpec) -> list[str]:
    """Returns the names of all the stored columns: those that are sent, and the one that PostgreSQL fills in."""
    return [*sent_columns(spec), "created_at"]


def all_columns(spec: TableSpec) -> sql.Composed:
    """Returns the names of all the stored columns, quoted and separated by commas."""
    return names(column_names(spec))


def key_digest(spec: TableSpec) -> sql.Composed:
    """Returns the SQL expression for a 16-byte hash of the key of a latest table's row."""
    return sql.SQL("substr(sha256(convert_to(row({})::text, 'UTF8')), 1, 16)").format(names(spec.key))


def column_value(spec: TableSpec, name: str) -> sql.Composable:
    """Returns the SQL expression for a column: its name, or a subquery if it is looked up or filled in.

    The query must refer to the table by the table's name, since the subquery does.
    """
    if fill := spec.filled_columns.get(name):
        return filled_value(spec, fill, name)
    for lookup in spec.lookups:
        if lookup.name == name:
            return sql.SQL("exists (select from {} as listed where {} = {})").format(
                physical(lookup.within), sql.Identifier("listed", lookup.key), sql.Identifier(spec.name, lookup.by)
            )
    return sql.Identifier(name)


def column_definition(column: Column) -> sql.Composed:
    """Returns a column's part of CREATE TABLE. Text is collated by its bytes, whatever the server's locale."""
    sql_type = column.traits.sql_type
    collation = ' collate "C"' if sql_type == "text" else ""
    required = " not null" if column in REQUIRED else ""
    return sql.SQL("{} " + sql_type + collation + required).format(sql.Identifier(column.name))


def sent_definitions(spec: TableSpec) -> sql.Composed:
    """Returns the definitions of the columns that a writer sends, for CREATE TABLE."""
    return sql.SQL(", ").join([sql.SQL("digest int8 not null"), *map(column_definition, spec.stored_columns)])


def definitions(spec: TableSpec) -> sql.Composed:
    """Returns the definitions of all the stored columns, for CREATE TABLE."""
    return sql.SQL("{}, {}").format(sent_definitions(spec), CREATED_AT)


def index_name(table: str, number: int) -> str:
    return f"{table}${number}"


def index_statements(table: str, indexes: Sequence[Sequence[str]], *, packed: bool = False) -> list[sql.Composed]:
    """Returns a CREATE INDEX statement for each list of columns. The first is the table's unique key.

    `packed` leaves no free space in the indexes' pages, for a table that is not expected to gain rows.
    """
    return [
        sql.SQL(
            ("create index {} on {} ({})" if number else "create unique index {} on {} ({}) nulls not distinct")
            + (" with (fillfactor = 100)" if packed else "")
        ).format(sql.Identifier(index_name(table, number)), physical(table), names(dict.fromkeys(columns)))
        for number, columns in enumerate(indexes)
    ]


class Index(NamedTuple):
    """An index as PostgreSQL's catalog describes it. An interrupted concurrent build leaves one that is not valid."""

    name: str
    columns: tuple[str, ...]
    is_unique: bool
    is_valid: bool


def managed_indexes(connection: Connection, table: str) -> list[Index]:
    """Returns the indexes that Lumen ETL, and not a user, has made on a segment or a latest table.

    Their names start with the table's name and a `$`.
    """
    rows = connection.execute(
        """select relname::text, array(select attname::text from unnest(indkey) with ordinality as key (attnum, place)
                                       join pg_attribute using (attnum) where attrelid = indrelid order by place),
                  indisunique, indisvalid
           from pg_index join pg_class on pg_class.oid = indexrelid
           where indrelid = to_regclass(%s) and starts_with(relname, %s) order by 1""",
        [physical(table).as_string(), f"{table}$"],
    )
    return [Index(name, tuple(columns), is_unique, is_valid) for name, columns, is_unique, is_valid in rows]
