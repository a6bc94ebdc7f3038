"""Keeps each contract's total of one column of a latest table, such as the sum of a token's balances.

A *latest table* has the newest row for each key. Triggers add each statement's changes to `lumen.contract_totals`, so
the totals follow every kind of write: new ledgers, merges, rewinds and retention. They are filed under the table's
OID, so a table that a snapshot swaps in starts without any.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from psycopg import sql

from lumen_etl.store.postgres.database import Connection, Lock
from lumen_etl.store.postgres.table_locks import TableBusyError, try_change
from lumen_etl.store.schema.ddl import physical
from lumen_etl.store.schema.tables import TableSpec

_COMPLETE = "*"  # A row with this contract says that the table's totals include its rows from before the triggers.
# The rows that each trigger gets, by its event.
_TRANSITIONS = {
    "insert": "referencing new table as new_rows",
    "update": "referencing old table as old_rows new table as new_rows",
    "delete": "referencing old table as old_rows",
    "truncate": "",
}


class ContractTotal(NamedTuple):
    """The sum of a column over one contract's rows, as decimal text, and the number of rows in which it is not zero."""

    total: str
    nonzero_rows: int


def read_total(connection: Connection, spec: TableSpec, contract: str) -> ContractTotal | None:
    """Returns a contract's total, or None if the table's totals have not been counted yet."""
    query = """select contract_id, total::text, nonzero_rows from lumen.contract_totals
               where relation = to_regclass(%s) and contract_id in (%s, %s)"""
    rows = connection.execute(query, [physical(spec.name).as_string(), _COMPLETE, contract])
    found = {name: ContractTotal(total, count) for name, total, count in rows}
    return found.get(contract, found[_COMPLETE]) if _COMPLETE in found else None


def uncounted(connection: Connection, specs: Iterable[TableSpec]) -> list[TableSpec]:
    """Returns those of the tables that should have totals and do not."""
    wanted = (spec for spec in specs if spec.total_of and not spec.is_dropped)
    return [spec for spec in wanted if read_total(connection, spec, _COMPLETE) is None]


def count_totals(connection: Connection, specs: Iterable[TableSpec]) -> None:
    """Starts the totals of the tables that lack them. It reads each of those in full, while writers go on.

    A table that cannot be locked for a moment is left for the next call.
    """
    for spec in uncounted(connection, specs):
        with suppress(TableBusyError):
            try_change(connection, spec.name, [spec.name], partial(_create_triggers, connection, spec))
            _add_older_rows(connection, spec)


def _create_triggers(connection: Connection, spec: TableSpec) -> None:
    template = """create or replace trigger {} after {} on {} {}
                  for each statement execute function lumen.update_contract_totals({})"""
    for event, transitions in _TRANSITIONS.items():
        parts = _trigger_name(event), sql.SQL(event), physical(spec.name), sql.SQL(transitions), spec.total_of
        connection.execute(sql.SQL(template).format(*parts))


def _trigger_name(event: str) -> sql.Identifier:
    return sql.Identifier(f"totals${event}")


def _add_older_rows(connection: Connection, spec: TableSpec) -> None:
    """Adds to the totals whatever the triggers have not seen, and marks them as complete."""
    table = physical(spec.name)
    parts = {"table": table, "name": table.as_string(), "value": sql.Identifier(spec.total_of), "mark": _COMPLETE}
    # One statement sees the rows and the totals at the same moment. Their difference stays the same afterwards.
    find_missing = """create temporary table missing_totals on commit drop as
        select contract_id, sum(nonzero_rows) as nonzero_rows, sum(total) as total from (
            select contract_id, count(*) as nonzero_rows, sum({value}) as total from {table}
            where {value} <> 0 group by 1
            union all select contract_id, -nonzero_rows, -total from lumen.contract_totals
                      where relation = {name}::regclass) as both_sides group by 1"""
    mark = """insert into lumen.contract_totals select {name}::regclass, {mark}, 0, 0
              where exists (select from pg_trigger where (tgrelid, tgname) = ({name}::regclass, 'totals$insert'))
              on conflict do nothing"""
    add = """insert into lumen.contract_totals as stored select {name}::regclass, * from missing_totals
             on conflict (relation, contract_id) do update
             set nonzero_rows = stored.nonzero_rows + excluded.nonzero_rows, total = stored.total + excluded.total;
             delete from lumen.contract_totals where not exists (select from pg_class where oid = relation)"""
    with connection.transaction():
        connection.execute("set local statement_timeout = 0; set local lock_timeout = 0")
        connection.execute(sql.SQL(find_missing).format(**parts))
        # Writers of the table hold this lock too, so the two never deadlock on rows of the totals.
        connection.execute("select pg_advisory_xact_lock(%s, hashtext(%s))", [Lock.LATEST_ROWS.value, spec.name])
        # Nothing is marked if another session has counted the table meanwhile, or a snapshot has replaced it.
        if connection.execute(sql.SQL(mark).format(**parts)).rowcount:
            connection.execute(sql.SQL(add).format(**parts))


def forget_totals(connection: Connection, table: str) -> None:
    """Drops a table's triggers and totals, in the transaction that changes their column."""
    for event in _TRANSITIONS:
        connection.execute(sql.SQL("drop trigger if exists {} on {}").format(_trigger_name(event), physical(table)))
    connection.execute("delete from lumen.contract_totals where relation = %s::regclass", [physical(table).as_string()])
