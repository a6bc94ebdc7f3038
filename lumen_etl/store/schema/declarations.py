"""Makes the database's tables and views match their declarations, while other tables are read and written.

A change touches only PostgreSQL's catalog. What takes longer is done afterwards by `store.merging` and
`store.latest_indexes`.
"""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import msgspec
import psycopg
from psycopg import errors

from lumen_etl.errors import PluginError, StoreError
from lumen_etl.store.coverage import progress
from lumen_etl.store.coverage.records import read_coverage
from lumen_etl.store.interfaces.instance_rows import takes_instances
from lumen_etl.store.interfaces.specs import reread_instances
from lumen_etl.store.postgres.database import Connection, Lock, lock_for_transaction
from lumen_etl.store.postgres.table_locks import SHORT_LOCK_TIMEOUT, try_change
from lumen_etl.store.schema import alterations, segments
from lumen_etl.store.schema.columns import Column
from lumen_etl.store.schema.compatibility import carry_coverage, check_succession, stale_notice, what_changed
from lumen_etl.store.schema.tables import RAW_TABLES, TableSpec
from lumen_etl.store.write import latest

_log = logging.getLogger(__name__)


def shown_columns(spec: TableSpec) -> Sequence[Column]:
    return spec.view_columns


def declared_tables(connection: Connection) -> dict[str, TableSpec]:
    rows = connection.execute("select name, declaration from lumen.tables order by name")
    return {name: msgspec.convert(declaration, TableSpec) for name, declaration in rows}


def declare_tables(
    connection: Connection, specs: Sequence[TableSpec], claimed: Collection[str] = ()
) -> dict[str, PluginError]:
    """Returns the append tables that cannot be declared now, and why. Tables that are not named are left alone.

    An append table and its latest tables change together or not at all. For the append tables in `claimed`, this
    process's settings and code replace the database's.
    """
    declared = declared_tables(connection)
    refused: dict[str, PluginError] = {}
    for append in (spec for spec in specs if not spec.latest_of):
        family = [append, *(spec for spec in specs if spec.latest_of == append.name)]
        is_claimed = append.name in claimed
        try:
            if _changed(connection, family, declared, is_claimed=is_claimed):  # A refusal need not wait for a lock.
                relations = segments.with_segments(connection, [spec.name for spec in family])
                try_change(connection, append.name, relations, partial(_declare, connection, family, is_claimed))
                declared = declared_tables(connection)
        except PluginError as error:
            refused[append.name] = error
        except (psycopg.ProgrammingError, psycopg.NotSupportedError, errors.DependentObjectsStillExist) as error:
            if append in RAW_TABLES:
                raise StoreError(_explain(append, error)) from error
            refused[append.name] = PluginError(_explain(append, error))
    return refused


def _explain(spec: TableSpec, error: psycopg.Error) -> str:
    reason = ": ".join(filter(None, (error.diag.message_primary, error.diag.message_detail)))
    is_about_schema = isinstance(error, errors.DuplicateTable | errors.InsufficientPrivilege)
    advice = ". Set DATABASE_SCHEMA to put the views in a schema of their own." if is_about_schema else ""
    return f"cannot set up the table {spec.name}: {reason}{advice}"


def _changed(
    connection: Connection, family: Sequence[TableSpec], declared: Mapping[str, TableSpec], *, is_claimed: bool
) -> list[TableSpec]:
    """The tables whose declarations differ from the database's. Raises PluginError if one may not replace it."""
    changed = []
    for spec in family:
        old = declared.get(spec.name)
        # Released code is no part of the version, but a later edit is recognized by comparing with it.
        learns_code = old and is_claimed and not spec.latest_of and spec.fingerprints != old.fingerprints
        if old == spec and not learns_code:
            continue
        if absent := [lookup.within for lookup in spec.lookups if lookup.within not in declared]:
            raise PluginError(f"{spec.name} needs the table {absent[0]}")
        if old:
            check_succession(spec, old, is_claimed=is_claimed)
            alterations.check_dependents(connection, spec, old)
        changed.append(spec)
    return changed


def _declare(connection: Connection, family: Sequence[TableSpec], is_claimed: bool) -> None:
    """The publish lock comes last, so that no writer of another table waits while this waits for a reader."""
    _wait_for(connection, Lock.SCHEMA)
    declared = declared_tables(connection)
    changed = _changed(connection, family, declared, is_claimed=is_claimed)
    for spec in changed:
        alterations.reshape(connection, spec, declared.get(spec.name))
    if any(alterations.locks_out_readers(spec, declared[spec.name]) for spec in changed if spec.name in declared):
        lock_for_transaction(connection, Lock.PUBLISH)
    else:
        _wait_for(connection, Lock.PUBLISH)
    for spec in changed:
        old = declared.get(spec.name)
        store_declaration(connection, _succeed(connection, spec, old) if old else spec)
        if spec.latest_of and _needs_history(spec, old, declared.get(spec.latest_of)):
            latest.enqueue_history(connection, spec)


def _wait_for(connection: Connection, lock: Lock) -> None:
    """Waits without the short timeout, which is safe for as long as nobody is locked out of a table."""
    connection.execute("set local lock_timeout = 0")
    lock_for_transaction(connection, lock)
    connection.execute(SHORT_LOCK_TIMEOUT)


def _needs_history(spec: TableSpec, old: TableSpec | None, old_append: TableSpec | None) -> bool:
    """Whether a latest table is new or emptied, or missed writes while its append table changed without it."""
    if old is None or old_append is None or alterations.changes_key(spec, old):
        return True
    return (old.versions, old.shape) != (old_append.versions, old_append.shape)


def _succeed(connection: Connection, spec: TableSpec, old: TableSpec) -> TableSpec:
    """Returns the declaration to store, which says why older rows are stale."""
    if spec.latest_of:
        base = declared_tables(connection)[spec.latest_of]
        if takes_instances(spec) and what_changed(spec, old):
            reread_instances(connection)  # Those fetched over RPC stand in for this table's rows.
        return replace(spec, last_change=base.last_change)
    carry_coverage(connection, spec, old)
    reason = what_changed(spec, old)
    spec = replace(spec, last_change=reason or old.last_change)
    if reason and (notice := stale_notice(spec, read_coverage(connection, spec.name))):
        _log.warning("%s", notice)
    return spec


def forget_extensions(connection: Connection, tables: Iterable[str]) -> None:
    """Lets these tables be declared again with fewer extensions."""
    with connection.transaction():
        lock_for_transaction(connection, Lock.PUBLISH)
        declared = declared_tables(connection)
        for name in declared.keys() & set(tables):
            store_declaration(connection, replace(declared[name], extensions=()))


def store_declaration(connection: Connection, spec: TableSpec) -> None:
    """Call it under the publish lock."""
    progress.record_change(connection)
    connection.execute(
        "insert into lumen.tables values (%s, %s) on conflict (name) do update set declaration = excluded.declaration",
        [spec.name, msgspec.json.encode(spec).decode()],
    )
