"""Makes the database's tables and views match their declarations."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import replace

import msgspec
from psycopg import errors, sql

from lumen_etl.errors import PluginError, StoreError
from lumen_etl.positions import INDEX_BITS, LAST_INDEX
from lumen_etl.store import latest, progress
from lumen_etl.store.coverage import read_coverage
from lumen_etl.store.database import Connection, Lock, lock_for_transaction
from lumen_etl.store.ddl import (
    column_definition,
    column_value,
    definitions,
    index_name,
    index_statements,
    names,
    physical,
)
from lumen_etl.store.replication import set_replica_identity
from lumen_etl.store.specs import reread_instances
from lumen_etl.store.succession import carry_coverage, check_succession, stale_notice, what_changed
from lumen_etl.store.tables import ORIGIN, Column, Kind, TableSpec
from lumen_etl.store.views import view_name

_log = logging.getLogger(__name__)

_ROW_ID = sql.SQL(
    f"lpad(((ledger::int8 << 32) | (position >> {INDEX_BITS}))::text, 19, '0')"
    f" || '-' || lpad((position & {LAST_INDEX})::text, 10, '0')"
)


def declared_tables(connection: Connection) -> dict[str, TableSpec]:
    rows = connection.execute("select name, declaration from lumen.tables order by name")
    return {name: msgspec.convert(declaration, TableSpec) for name, declaration in rows}


def shown_columns(spec: TableSpec) -> list[Column]:
    """The columns of a table's view."""
    position, closed_at, ledger, contract, tx_hash = ORIGIN
    row_id = Column(spec.id_column, Kind.TEXT, "Sorts in chain order. An event's id is the one Stellar RPC gives it.")
    created_at = Column("created_at", Kind.TIMESTAMP, "When the row was stored.")
    return [row_id, contract, ledger, closed_at, tx_hash, *spec.own_columns, position, created_at]


def declare_tables(
    connection: Connection, specs: Iterable[TableSpec], claimed: Collection[str] = ()
) -> dict[str, PluginError]:
    """Returns the tables that conflict with the database's, and why. Tables that are not named are left alone.

    `specs` lists each latest table after its append table. For the append tables in `claimed`, this process's
    settings and code replace the database's.
    """
    declared = declared_tables(connection)
    refused: dict[str, PluginError] = {}
    for spec in specs:
        old, is_claimed = declared.get(spec.name), spec.name in claimed
        if spec.latest_of in refused or (old and old == spec and not _learns_code(spec, old, is_claimed=is_claimed)):
            continue
        if absent := [lookup.within for lookup in spec.lookups if lookup.within not in declared_tables(connection)]:
            refused[spec.latest_of or spec.name] = PluginError(f"{spec.name} needs the table {absent[0]}")
            continue
        try:
            if old:  # A refusal need not wait for the lock.
                check_succession(spec, old, is_claimed=is_claimed)
            with connection.transaction():
                lock_for_transaction(connection, Lock.PUBLISH)
                if old := declared_tables(connection).get(spec.name):
                    check_succession(spec, old, is_claimed=is_claimed)
                    spec = _succeed(connection, spec, old)
                _declare(connection, spec, old)
        except PluginError as error:
            refused[spec.latest_of or spec.name] = error
        except (errors.DuplicateTable, errors.InsufficientPrivilege) as error:
            raise StoreError(
                f"cannot set up the table {spec.name}: {error.diag.message_primary}. "
                "Set DATABASE_SCHEMA to put the views in a schema of their own."
            ) from error
        except errors.DependentObjectsStillExist as error:
            raise StoreError(f"cannot set up the table {spec.name}: {error}") from error
    return refused


def _learns_code(spec: TableSpec, old: TableSpec, *, is_claimed: bool) -> bool:
    """Released code is no part of the version, but a later edit is recognized by comparing with it."""
    return is_claimed and spec.fingerprints != old.fingerprints


def _succeed(connection: Connection, spec: TableSpec, old: TableSpec) -> TableSpec:
    """Returns the declaration to store, which says why older rows are stale."""
    if spec.latest_of:
        base = declared_tables(connection)[spec.latest_of]
        if spec.needs_state and spec.key == ("contract_id",) and what_changed(spec, old):
            reread_instances(connection)  # Those fetched over RPC stand in for this table's rows.
        return replace(spec, last_change=base.last_change)
    carry_coverage(connection, spec, old)
    reason = what_changed(spec, old)
    spec = replace(spec, last_change=reason or old.last_change)
    if reason and (notice := stale_notice(spec, read_coverage(connection, spec.name))):
        _log.warning("%s", notice)
    return spec


def _declare(connection: Connection, spec: TableSpec, old: TableSpec | None) -> None:
    if old is None or (old.layout, old.lookups, old.public) != (spec.layout, spec.lookups, spec.public):
        view = view_name(connection, spec.name)
        if old and old.public:
            connection.execute(sql.SQL("drop view if exists {}").format(view))
        _shape(connection, spec, old)
        if spec.public:
            columns = sql.SQL(", ").join(_shown(spec, column) for column in shown_columns(spec))
            connection.execute(
                sql.SQL("create view {} as select {} from {}").format(view, columns, physical(spec.name))
            )
    if spec.public:
        _describe(connection, spec)
    _store(connection, spec)


def forget_extensions(connection: Connection, tables: Iterable[str]) -> None:
    """Lets these tables be declared again with fewer extensions."""
    with connection.transaction():
        lock_for_transaction(connection, Lock.PUBLISH)
        declared = declared_tables(connection)
        for name in declared.keys() & set(tables):
            _store(connection, replace(declared[name], extensions=()))


def _store(connection: Connection, spec: TableSpec) -> None:
    progress.record_change(connection)
    connection.execute(
        "insert into lumen.tables values (%s, %s) on conflict (name) do update set declaration = excluded.declaration",
        [spec.name, msgspec.json.encode(spec).decode()],
    )


def _shape(connection: Connection, spec: TableSpec, old: TableSpec | None) -> None:
    table = physical(spec.name)
    if old and spec.latest_of and old.key != spec.key:
        connection.execute(sql.SQL("drop table {}").format(table))
        old = None
    if old is None:
        partitioning = sql.SQL("" if spec.latest_of else "partition by range (ledger)")
        connection.execute(sql.SQL("create table {} ({}) {}").format(table, definitions(spec), partitioning))
        set_replica_identity(connection, table)
    else:
        # Old rows stay readable, with nulls in the new columns, until their ledgers are rebuilt. In a latest
        # table they may be all that retention has left of a key.
        kept = old.shape & spec.shape
        for column in old.columns:
            if (column.name, column.kind) not in kept:
                connection.execute(sql.SQL("alter table {} drop {}").format(table, sql.Identifier(column.name)))
        for column in spec.columns:
            if (column.name, column.kind) not in kept:
                connection.execute(sql.SQL("alter table {} add {}").format(table, column_definition(column)))
    if spec.latest_of:
        for number in range(len(latest.indexes(old)) if old else 0):
            connection.execute(sql.SQL("drop index if exists {}").format(physical(index_name(spec.name, number))))
        connection.execute(sql.SQL("delete from {} where not ({}) is not null").format(table, names(spec.key)))
        for statement in index_statements(spec.name, latest.indexes(spec)):
            connection.execute(statement)
        latest.fill(connection, spec)


def _shown(spec: TableSpec, column: Column) -> sql.Composable:
    name = sql.Identifier(column.name)
    if column.name == spec.id_column:
        return sql.SQL('({}) collate "C" as {}').format(_ROW_ID, name)
    template = {Kind.HASH: "encode({}, 'hex') as {}", Kind.DECODED: "{}::jsonb as {}"}.get(column.kind, "{} as {}")
    return sql.SQL(template).format(column_value(spec, column.name), name)


def _describe(connection: Connection, spec: TableSpec) -> None:
    connection.execute(sql.SQL("comment on view {} is {}").format(view_name(connection, spec.name), spec.description))
    for column in shown_columns(spec):
        name = view_name(connection, spec.name, column.name)
        connection.execute(sql.SQL("comment on column {} is {}").format(name, column.description))
