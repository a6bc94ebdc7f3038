"""Adds the contract instances that were fetched over RPC to the latest tables that have one row for each contract.

The instances are joined in when a table is read and are never stored in it, so a table's own rows depend on the ledgers
alone.
"""

from psycopg import sql

from lumen_etl.store.schema.columns import Column
from lumen_etl.store.schema.ddl import names, physical
from lumen_etl.store.schema.fills import FETCHED_ROW
from lumen_etl.store.schema.kinds import JsonForm
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.store.schema.view_specs import ViewSpec

_MERGED = """(
select position, ledger_closed_at, ledger, contract_id, tx_hash, created_at {columns}
from {table} as stored where not exists (
    select from lumen.instances as fetched
    where fetched.contract_id = stored.contract_id and fetched.modified_ledger > stored.ledger and {row} is not null)
union all
select 0::int8, (select closed_at from lumen.ledgers where sequence = modified_ledger), modified_ledger, contract_id,
       null::bytea, read_at {values}
from lumen.instances as fetched where {row} is not null and not exists (
    select from {table} as stored
    where stored.contract_id = fetched.contract_id and stored.ledger >= fetched.modified_ledger))"""


def takes_instances(spec: TableSpec) -> bool:
    """Returns whether this is a latest table that is built from storage changes and keyed by contract alone."""
    is_latest = bool(spec.latest_of) and not spec.rollup and not isinstance(spec, ViewSpec)
    return is_latest and spec.needs_state and spec.key == ("contract_id",)


def readable_rows(spec: TableSpec) -> sql.Composable:
    """Returns the FROM item to read a table through. Give it the table's name as its alias.

    If the table takes instances, each contract gets the newer of its stored row and its fetched one.
    """
    if not takes_instances(spec):
        return physical(spec.name)
    row = sql.SQL(FETCHED_ROW).format(spec.name)
    return sql.SQL(_MERGED).format(
        table=physical(spec.name),
        row=row,
        columns=sql.Composed([sql.SQL(", ") + names([column.name]) for column in spec.columns]),
        values=sql.Composed([sql.SQL(", ") + _value(row, column) for column in spec.columns]),
    )


def _value(row: sql.Composable, column: Column) -> sql.Composable:
    """Returns the SQL that reads one column from a fetched row, which is JSON in the form that the API gives."""
    sql_type = column.traits.sql_type
    template = {
        JsonForm.DOCUMENT: "nullif({} -> {}, 'null')",
        JsonForm.BASE64: "decode({} ->> {}, 'base64')",
    }.get(column.traits.json_form, '({} ->> {}) collate "C"' if sql_type == "text" else "({} ->> {})::" + sql_type)
    return sql.SQL(template).format(row, column.name)
