"""Builds the SQL that fills in a row's placeholders when it is read.

A *placeholder* such as `@token_a` is stored in place of an address that the ledger did not tell. It stands for that
column of the contract's row in a latest table, which a ledger, a snapshot or an instance fetched over RPC may give
later. Stored rows therefore depend on the ledgers alone. Each expression refers to the table by the table's name.
"""

from psycopg import sql

from lumen_etl.store.schema.tables import PLACEHOLDER_MARK, Fill, TableSpec

# jsonb refuses an escaped NUL, and one contract's metadata must not make the whole table unreadable.
FETCHED_ROW = r"(replace(fetched.plugin_rows, '\u0000', '\ufffd')::jsonb -> {} -> 0)"

_FILLED = """(case when starts_with({stored}, {mark}) then coalesce(
    (select case {stored} {choices} end from {within} as listed where listed.contract_id = {contract}),
    (select {fetched_row} ->> substr({stored}, 2) from lumen.instances as fetched
     where fetched.contract_id = {contract}))
    else {stored} end)"""


def filled_value(spec: TableSpec, fill: Fill, column: str) -> sql.Composed:
    """Returns the expression for a column's address, which is null while its placeholder cannot be filled."""
    choices = [
        sql.SQL("when {} then {} ").format(PLACEHOLDER_MARK + source, sql.Identifier("listed", source))
        for source in fill.sources
    ]
    return sql.SQL(_FILLED).format(
        stored=sql.Identifier(spec.name, column),
        mark=PLACEHOLDER_MARK,
        choices=sql.Composed(choices),
        within=sql.Identifier("lumen_rows", fill.within),
        contract=sql.Identifier(spec.name, "contract_id"),
        fetched_row=sql.SQL(FETCHED_ROW).format(fill.within),
    )


def has_placeholder(spec: TableSpec) -> sql.Composed:
    """Returns the condition that a row has a placeholder, in a form that the columns' indexes can serve."""
    return sql.SQL(" or ").join(
        sql.SQL("{} = any({}::text[])").format(sql.Identifier(column), fill.placeholders)
        for column, fill in spec.filled_columns.items()
    )


def with_filled_rows(spec: TableSpec, source: sql.Composable) -> sql.Composable:
    """Returns a FROM item that has the rows of `source` with their placeholders filled.

    The other rows are read in a branch of their own, where a condition on such a column can still use its index.
    """
    if not (filled := spec.filled_columns):
        return source
    columns = [*(column.name for column in spec.stored_columns), "created_at"]
    values = [filled_value(spec, filled[name], name) if name in filled else sql.Identifier(name) for name in columns]
    return sql.SQL(
        """(select {plain} from {source} as {name} where ({has_placeholder}) is not true
            union all select {values} from {source} as {name} where {has_placeholder})"""
    ).format(
        plain=sql.SQL(", ").join(map(sql.Identifier, columns)),
        values=sql.SQL(", ").join(values),
        source=source,
        name=sql.Identifier(spec.name),
        has_placeholder=has_placeholder(spec),
    )
