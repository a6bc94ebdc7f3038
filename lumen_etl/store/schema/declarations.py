"""Makes the database's tables and views match their table specs, while other tables are read and written.

To *declare* a table is to create or alter it and store its table spec in `lumen.tables`. A *family* is an append table
followed by its latest tables, or else one rollup. A change touches only PostgreSQL's catalog. What takes longer is
done afterwards, by `store.write.merging`, `store.rollups.recounting` and `store.schema.latest_indexes`.
"""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import msgspec
import psycopg
from psycopg import errors

from lumen_etl.errors import PluginError, StoreError
from lumen_etl.store.coverage.records import ALL_LEDGERS, mark_outdated, read_coverage
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.interfaces.instance_rows import takes_instances
from lumen_etl.store.interfaces.specs import reread_instances
from lumen_etl.store.postgres.database import Connection, Lock, lock_for_transaction
from lumen_etl.store.postgres.table_locks import SHORT_LOCK_TIMEOUT, try_change
from lumen_etl.store.publishing import publishing
from lumen_etl.store.rollups import locking as rollup_locking
from lumen_etl.store.rollups import queue as rollup_queue
from lumen_etl.store.rollups.schema import has_new_measures, hidden_tables
from lumen_etl.store.rollups.statements import unmeasured_name
from lumen_etl.store.schema import alterations, segments
from lumen_etl.store.schema.compatibility import (
    check_replacement,
    keep_coverage_current,
    outdate_reshaped_rows,
    stale_notice,
    stale_reason,
)
from lumen_etl.store.schema.tables import DETAIL_TABLES, EVENTS, RAW_TABLES, TableSpec, counts_raw_table
from lumen_etl.store.schema.view_queries import remaking_views_of, views_reading
from lumen_etl.store.schema.view_specs import declared_views
from lumen_etl.store.schema.views import with_free_view
from lumen_etl.store.snapshots import records as snapshot_records
from lumen_etl.store.write import latest

_log = logging.getLogger(__name__)


def declared_tables(connection: Connection) -> dict[str, TableSpec]:
    """Returns the table specs that the database has, by name."""
    rows = connection.execute("select name, declaration::text from lumen.tables order by name")
    return {name: _parse_spec(declaration) for name, declaration in rows}


@lru_cache(maxsize=1024)
def _parse_spec(declaration: str) -> TableSpec:
    return msgspec.json.decode(declaration, type=TableSpec)


def raw_tables_in(connection: Connection) -> list[TableSpec]:
    """Returns the raw tables that the database has. It lacks a detail table if a plugin's table had the name first."""
    query = "select name from lumen.tables where declaration->'details' ? name"
    details = {name for (name,) in connection.execute(query)}
    return [spec for spec in RAW_TABLES if not spec.details or spec.name in details]


def declare_tables(
    connection: Connection, specs: Sequence[TableSpec], claimed: Collection[str] = (), drafts: Collection[str] = ()
) -> dict[str, PluginError]:
    """Declares the tables, and returns an error for each append table or rollup that cannot be declared now.

    Tables that are not in `specs` are left alone. An append table and its latest tables change together or not at all.
    For the append tables named in `claimed`, this process's settings and edited code replace the database's. For the
    others, such a difference is an error. Those in `drafts` are being edited, so their columns, key and indexes may
    change without a new version. Their rows then become stale.
    """
    declared = declared_tables(connection)
    refused: dict[str, PluginError] = {}
    for family in _families(specs):
        append = family[0]
        may_override, is_draft = append.name in claimed, append.name in drafts
        if append.rollup:
            if append.latest_of in refused or append.latest_of not in declared:
                continue
            may_override |= (EVENTS.name if counts_raw_table(append) else append.latest_of) in claimed
        if append in DETAIL_TABLES and not _is_detail_table(declared.get(append.name, append)):
            continue  # A plugin's table had the name first, and keeps it.
        try:
            # This check is repeated under the locks. It comes first so that a refusal need not wait for them.
            if _changed_specs(connection, family, declared, may_override=may_override, is_draft=is_draft):
                relations = segments.with_segments(connection, [spec.name for spec in family])
                relations += hidden_tables(append)
                relations += [view.name for view in views_reading(connection, relations)]
                change = partial(_declare, connection, family, may_override=may_override, is_draft=is_draft)
                try_change(connection, append.name, relations, change)
                declared = declared_tables(connection)
        except PluginError as error:
            refused[append.name] = error
        except (psycopg.ProgrammingError, psycopg.NotSupportedError, errors.DependentObjectsStillExist) as error:
            if append in RAW_TABLES:
                raise StoreError(setup_error_message(append, error)) from error
            refused[append.name] = PluginError(setup_error_message(append, error))
    return refused


def _families(specs: Sequence[TableSpec]) -> list[list[TableSpec]]:
    """Returns each append table with its latest tables, and then each rollup alone, so that it holds no source back."""
    latests = [spec for spec in specs if spec.latest_of and not spec.rollup]
    appends = [spec for spec in specs if not spec.latest_of]
    families = [[append, *(spec for spec in latests if spec.latest_of == append.name)] for append in appends]
    return families + [[spec] for spec in specs if spec.rollup]


def _is_detail_table(spec: TableSpec) -> bool:
    return spec.name in spec.details


def setup_error_message(spec: TableSpec, error: psycopg.Error) -> str:
    reason = ": ".join(filter(None, (error.diag.message_primary, error.diag.message_detail)))
    is_about_schema = isinstance(error, errors.DuplicateTable | errors.InsufficientPrivilege)
    advice = ". Set DATABASE_SCHEMA to put the views in a schema of their own." if is_about_schema else ""
    return f"cannot set up the table {spec.name}: {reason}{advice}"


def _changed_specs(
    connection: Connection,
    family: Sequence[TableSpec],
    declared: Mapping[str, TableSpec],
    *,
    may_override: bool,
    is_draft: bool,
) -> list[TableSpec]:
    """Returns the family's table specs that differ from those in `declared`, which are the database's.

    Raises PluginError if one of them may not replace the database's.
    """
    changed = []
    for spec in family:
        old = declared.get(spec.name)
        # Equality ignores the fingerprints of released code. They are stored so that a later edit is recognized.
        has_new_fingerprints = old and may_override and not spec.latest_of and spec.fingerprints != old.fingerprints
        if old == spec and not has_new_fingerprints:
            continue
        if absent := [name for name in spec.looked_up_tables if name not in declared]:
            raise PluginError(f"{spec.name} needs the table {absent[0]}")
        if taken := [name for name in spec.details if not _is_detail_table(declared.get(name, spec))]:
            raise PluginError(f"{spec.name} needs the built-in table {taken[0]}, but a plugin's table has that name")
        if old and _is_detail_table(old) and not _is_detail_table(spec):
            raise PluginError(f"the database has a built-in table named {spec.name}; choose another name")
        if old:
            check_replacement(spec, old, may_override=may_override, is_draft=is_draft)
            alterations.check_dependents(connection, spec, old)
        changed.append(spec)
    return changed


def _declare(connection: Connection, family: Sequence[TableSpec], *, may_override: bool, is_draft: bool) -> None:
    """Alters a family's tables and stores their table specs, in the caller's transaction.

    The publish lock is taken last, so that no writer of another table waits while this waits for a reader.
    """
    lock_without_timeout(connection, Lock.SCHEMA)
    declared = declared_tables(connection)
    changed = _changed_specs(connection, family, declared, may_override=may_override, is_draft=is_draft)
    changed = [
        replace(spec, view=declared[spec.name].view) if spec.name in declared else with_free_view(connection, spec)
        for spec in changed
    ]
    if rollups := [spec for spec in changed if spec.rollup]:
        rollup_locking.lock_rows(connection, rollups)
    if taken := {spec.name for spec in changed} & declared_views(connection).keys():
        raise PluginError(f"the database has a view named {min(taken)}; drop it, or give the table another name")
    existing = [spec for spec in changed if spec.name in declared]
    reshaped = [spec.name for spec in existing if alterations.locks_out_readers(spec, declared[spec.name])]
    with remaking_views_of(connection, reshaped):
        for spec in changed:
            alterations.create_or_alter(connection, spec, declared.get(spec.name))
    if not reshaped:
        connection.execute("set local lock_timeout = 0")  # No reader is locked out, so a long wait does no harm.
    with publishing(connection) as publication:
        connection.execute(SHORT_LOCK_TIMEOUT)
        publication.has_changes = bool(changed)
        for spec in changed:
            old = declared.get(spec.name)
            store_declaration(connection, _supersede(connection, spec, old) if old else spec)
            if old is None and takes_instances(spec):
                reread_instances(connection)  # Those that were fetched before have no row for this table.
            if old and alterations.changes_key(spec, old):
                snapshot_records.write_snapshots(connection, spec, {})  # Its seeds went with its other rows.
            if spec.rollup:
                _restart_rollup(connection, spec, old)
            elif spec.latest_of and _needs_history(spec, old, declared.get(spec.latest_of)):
                latest.enqueue_history(connection, spec)


def _restart_rollup(connection: Connection, spec: TableSpec, old: TableSpec | None) -> None:
    """Queues all of its source's ledgers for a rollup that is new, or that counts differently now."""
    unmeasured = unmeasured_name(spec)
    if old and alterations.changes_key(spec, old):  # Its frozen parts went with its other rows.
        connection.execute("delete from lumen.pruned where table_name in (%s, %s)", [spec.name, unmeasured])
    elif old and has_new_measures(spec, old):
        connection.execute(
            """insert into lumen.pruned select %s, contract_id, ledgers from lumen.pruned where table_name = %s
               on conflict (table_name, contract_id) do update set ledgers = excluded.ledgers""",
            [unmeasured, spec.name],
        )
    if not rollup_locking.counts_alike(spec, old):
        rollup_queue.enqueue_history(connection, spec)


def lock_without_timeout(connection: Connection, lock: Lock) -> None:
    """Takes an advisory lock however long that takes, then restores the short lock timeout.

    The wait is safe only while this transaction has locked nobody out of a table.
    """
    connection.execute("set local lock_timeout = 0")
    lock_for_transaction(connection, lock)
    connection.execute(SHORT_LOCK_TIMEOUT)


def _needs_history(spec: TableSpec, old: TableSpec | None, old_append: TableSpec | None) -> bool:
    """Returns whether a latest table must merge all of its append table's rows again.

    It must if it is new or was emptied, or if it missed writes while its append table changed without it. `old` and
    `old_append` are the database's table specs of the two tables.
    """
    if old is None or old_append is None or alterations.changes_key(spec, old):
        return True
    return (old.versions, old.shape) != (old_append.versions, old_append.shape)


def _supersede(connection: Connection, spec: TableSpec, old: TableSpec) -> TableSpec:
    """Updates what depends on a table's old version, and returns the table spec to store in place of `old`.

    The result's `last_change` says why older rows are stale.
    """
    if spec.latest_of:
        base = declared_tables(connection)[spec.latest_of]
        if takes_instances(spec) and stale_reason(spec, old):
            # Instances that were fetched over RPC appear as rows of this table, so they are stale too.
            reread_instances(connection)
        if not stale_reason(spec, old):
            snapshot_records.keep_current(connection, spec, old)
        return replace(spec, last_change=base.last_change)
    keep_coverage_current(connection, spec, old)
    outdate_reshaped_rows(connection, spec, old, declared_tables(connection).values())
    reason = stale_reason(spec, old)
    if not reason and (spec.optional_details, spec.shape) != (old.optional_details, old.shape):
        # The rows stay the same except in the ledgers that have the optional inputs.
        for name in {*spec.optional_details, *old.optional_details} & {raw.name for raw in raw_tables_in(connection)}:
            for scope in list(read_coverage(connection, name).scopes(Scope(ALL_LEDGERS))):
                mark_outdated(connection, spec.name, scope)
    spec = replace(spec, last_change=reason or old.last_change)
    if reason and (notice := stale_notice(spec, read_coverage(connection, spec.name))):
        _log.warning("%s", notice)
    return spec


def forget_extensions(connection: Connection, tables: Iterable[str]) -> None:
    """Removes the extensions from these tables' stored specs, so that they can be declared with fewer."""
    with publishing(connection) as publication:
        declared = declared_tables(connection)
        names = declared.keys() & set(tables)
        publication.has_changes = bool(names)
        for name in names:
            store_declaration(connection, replace(declared[name], extensions=()))


def store_declaration(connection: Connection, spec: TableSpec) -> None:
    """Saves a table spec in the database. Call it inside `publishing`."""
    connection.execute(
        "insert into lumen.tables values (%s, %s) on conflict (name) do update set declaration = excluded.declaration",
        [spec.name, msgspec.json.encode(spec).decode()],
    )
