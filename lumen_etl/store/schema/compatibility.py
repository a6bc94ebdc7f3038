"""Decides whether one table spec may replace another, and whether the table's rows become stale if it does.

Throughout, `spec` is the new table spec and `old` is the one in the database. Rows are *stale* when they were built by
another version of the table's code or settings. A *fingerprint* is a digest of a plugin function's code.
"""

from collections.abc import Iterable
from dataclasses import replace

from lumen_etl.errors import PluginError
from lumen_etl.store.coverage.records import OUTDATED, Coverage
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.tables import TableSpec

_RESHAPED = "reshaped"  # The version of rows that were built before their table's columns, key or indexes changed.


def check_replacement(spec: TableSpec, old: TableSpec, *, may_override: bool, is_draft: bool = False) -> None:
    """Raises PluginError if `spec` may not replace `old`.

    Versions only rise, so that a process still running old code cannot undo the work of a new one. Settings and edited
    code have no such order, so they replace the database's only if `may_override` is set. With
    `is_draft`, the columns, key and indexes may change without a new version.
    """
    if old.is_dropped:
        raise PluginError(f"{spec.name} is being dropped; if that was interrupted, run `lumen-etl plugins drop` again")
    if old.latest_of != spec.latest_of or bool(old.rollup) != bool(spec.rollup):
        raise PluginError(f"the database has another kind of table named {spec.name}; choose a new name")
    remedy = f"restart with the current plugin, or raise its version to {old.version + 1}"
    if spec.versions < old.versions:
        raise PluginError(f"the database has a newer version of {spec.name}; {remedy}")
    if spec.rollup and old.rollup:
        _check_rollup(spec, old, spec.rollup.version - old.rollup.version, may_override=may_override)
    if spec.latest_of:
        return
    installed = dict(spec.extensions)
    for name, version in old.extensions:
        if installed.get(name, 0) < version:
            raise PluginError(
                f"{spec.name} has rows from version {version} of the extension {name}, which is not loaded; install it "
                f"and restart, or drop its rows with `lumen-etl rebuild {name.partition('.')[0]} --force`"
            )
    if _is_reshaped(spec, old) and not is_draft:
        raise PluginError(f"the columns, key or indexes of {spec.name} differ from the database's; {remedy}")
    is_newer = (spec.versions, spec.extensions) != (old.versions, old.extensions)
    # Release 0.3.0 stored no fingerprints, so a table without any accepts whatever code is declared first.
    is_same = spec.settings == old.settings and (spec.unreleased == old.unreleased or not old.fingerprints)
    if not (may_override or is_newer or is_same):
        found = [f"{name} is {new} here and {was} in the database" for name, was, new in _differing_settings(spec, old)]
        found += [f"the code of {name} is not the database's" for name in _differing_functions(spec, old)]
        raise PluginError(
            f"{spec.name} is left alone, so that its rows are not mixed: {'; '.join(found)}. Restart this process "
            f"with the database's settings and code, or run `lumen-etl rebuild {spec.name}` with the ones that you want"
        )


def _check_rollup(spec: TableSpec, old: TableSpec, versions_ahead: int, *, may_override: bool) -> None:
    """Raises PluginError if a rollup is older than the database's, or differs from it and may not override it."""
    if versions_ahead < 0:
        raise PluginError(f"the database has a newer version of {spec.name}; restart with the current plugin")
    if (spec.rollup, spec.shape) != (old.rollup, old.shape) and not (versions_ahead or may_override):
        raise PluginError(
            f"{spec.name} is left alone, because the database has another definition of it. Restart this process with "
            f"the database's code, or run `lumen-etl rebuild {spec.name}` with the code that you want"
        )


def _is_reshaped(spec: TableSpec, old: TableSpec) -> bool:
    """Returns whether an append table's columns, key or indexes have changed although its version has not.

    A new optional column does not count.
    """
    old_names = {column.name for column in old.columns}
    without_added = replace(spec, columns=tuple(c for c in spec.columns if c.name in old_names or not c.is_optional))
    return not spec.latest_of and without_added.layout != old.layout and spec.version == old.version


def _differing_settings(spec: TableSpec, old: TableSpec) -> list[tuple[str, str, str]]:
    """Returns the name, the old value and the new value of each setting that differs."""
    before, after = dict(old.settings), dict(spec.settings)
    names = sorted({name for name, _ in set(old.settings) ^ set(spec.settings)})
    return [(name, before.get(name, "the default"), after.get(name, "the default")) for name in names]


def _differing_functions(spec: TableSpec, old: TableSpec) -> list[str]:
    """Returns the names of the functions whose fingerprint as unreleased code is new, gone or different."""
    return sorted({name for name, _ in set(old.unreleased) ^ set(spec.unreleased)})


def _edited_functions(spec: TableSpec, old: TableSpec) -> list[str]:
    """Returns the names of the unreleased functions whose code has really changed.

    It leaves out code that is the same as before, and has only been released or installed in another way.
    """
    before, after = dict(old.fingerprints), dict(spec.fingerprints)
    return [name for name in _differing_functions(spec, old) if name in before and before[name] != after.get(name)]


def stale_reason(spec: TableSpec, old: TableSpec) -> str:
    """Returns why the rows built under `old` are stale under `spec`, or an empty string if they are not."""
    reasons = [f"{name} changed from {was} to {new}" for name, was, new in _differing_settings(spec, old)]
    if spec.version != old.version:
        reasons.append(f"its version rose from {old.version} to {spec.version}")
    elif spec.upstream_versions != old.upstream_versions:
        reasons.append("a table that it is built from has a new version")
    elif spec.extensions != old.extensions:
        reasons.append("its extensions changed")
    else:
        reasons += [f"the code of {name} was edited" for name in _edited_functions(spec, old)]
    if _is_reshaped(spec, old):
        reasons.append("its columns, key or indexes changed")
    return "; ".join(reasons)


def stale_notice(spec: TableSpec, coverage: Coverage) -> str | None:
    """Returns a message that says why a table is stale and what to run, or None if none of its rows are stale.

    `spec` is the table spec in the database.
    """
    if not (stale_versions := {entry.version for entry in coverage.entries} - {spec.code_version}):
        return None
    why = "the events that it was built from were rewritten" if stale_versions == {OUTDATED} else spec.last_change
    reason = f": {why}" if why else ""
    return f"{spec.name} is stale{reason}. Its rows stay readable until `lumen-etl rebuild`, or `up`, replaces them."


def keep_coverage_current(connection: Connection, spec: TableSpec, old: TableSpec) -> None:
    """Keeps a table's rows from becoming stale when its code has only been released or reinstalled.

    That changes `code_version` but not the rows, so their coverage moves to the new name. Call it under the publish
    lock.
    """
    renamed = replace(old, unreleased=spec.unreleased).code_version
    if renamed != old.code_version and not _edited_functions(spec, old):
        # Any rows that already have the new name were built by other code.
        _rename_version(connection, spec.name, renamed, OUTDATED)
        _rename_version(connection, spec.name, old.code_version, renamed)


def outdate_reshaped_rows(
    connection: Connection, spec: TableSpec, old: TableSpec, declared: Iterable[TableSpec]
) -> None:
    """Makes all of a table's rows stale if its columns changed without a new version, and those built from them too.

    `code_version` does not show such a change. Rows of an earlier `code_version` are marked as well, since undoing an
    edit would otherwise make them current again, without the values of a column that was dropped in between. Call it
    under the publish lock.
    """
    if not _is_reshaped(spec, old):
        return
    # A table inherits the fingerprints of the tables that it is built from.
    functions = dict(old.fingerprints).keys()
    dependants = [
        t.name for t in declared if not t.latest_of and functions and functions <= dict(t.fingerprints).keys()
    ]
    for table in {spec.name, *dependants}:
        versions = connection.execute("select distinct version from lumen.coverage where table_name = %s", [table])
        for version in {version for (version,) in versions} - {_RESHAPED}:
            _rename_version(connection, table, version, _RESHAPED)


def _rename_version(connection: Connection, table: str, old: str, new: str) -> None:
    """Moves a table's coverage from the version `old` to the version `new`, adding to any that `new` has."""
    connection.execute(
        """with moved as (delete from lumen.coverage where table_name = %s and version = %s returning *)
           insert into lumen.coverage as stored select table_name, contract_id, %s, source, ledgers from moved
           on conflict (table_name, contract_id, version, source)
           do update set ledgers = stored.ledgers + excluded.ledgers""",
        [table, old, new],
    )
