"""Decides whether one declaration of a table may replace another, and what that means for the rows that it holds."""

from dataclasses import replace

from lumen_etl.errors import PluginError
from lumen_etl.store.coverage.records import OUTDATED, Coverage
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.tables import TableSpec


def check_succession(spec: TableSpec, old: TableSpec, *, is_claimed: bool) -> None:
    """Versions only rise, so that a process still running old code cannot undo the work of a new one.

    Settings and edits have no such order. So they replace the database's only where the process claims the table.
    """
    if old.is_dropped:
        raise PluginError(f"{spec.name} is being dropped; if that was interrupted, run `lumen-etl plugins drop` again")
    if old.latest_of != spec.latest_of:
        raise PluginError(f"the database has another kind of table named {spec.name}; choose a new name")
    remedy = f"restart with the current plugin, or raise its version to {old.version + 1}"
    if spec.versions < old.versions:
        raise PluginError(f"the database has a newer version of {spec.name}; {remedy}")
    if spec.latest_of:
        return
    installed = dict(spec.extensions)
    for name, version in old.extensions:
        if installed.get(name, 0) < version:
            raise PluginError(
                f"{spec.name} has rows from version {version} of the extension {name}, which is not loaded; install it "
                f"and restart, or drop its rows with `lumen-etl rebuild {name.partition('.')[0]} --force`"
            )
    if spec.layout != old.layout and spec.version == old.version:
        raise PluginError(f"the columns, key or indexes of {spec.name} differ from the database's; {remedy}")
    is_newer = (spec.versions, spec.extensions) != (old.versions, old.extensions)
    # A table from before fingerprints were kept takes the first that it is shown.
    is_same = spec.settings == old.settings and (spec.unreleased == old.unreleased or not old.fingerprints)
    if not (is_claimed or is_newer or is_same):
        found = [f"{name} is {new} here and {was} in the database" for name, was, new in _other_settings(spec, old)]
        found += [f"the code of {name} is not the database's" for name in _other_code(spec, old)]
        raise PluginError(
            f"{spec.name} is left alone, so that its rows are not mixed: {'; '.join(found)}. Restart this process "
            f"with the database's settings and code, or run `lumen-etl rebuild {spec.name}` with the ones that you want"
        )


def _other_settings(spec: TableSpec, old: TableSpec) -> list[tuple[str, str, str]]:
    """Each name, with its old value and its new one."""
    before, after = dict(old.settings), dict(spec.settings)
    names = sorted({name for name, _ in set(old.settings) ^ set(spec.settings)})
    return [(name, before.get(name, "the default"), after.get(name, "the default")) for name in names]


def _other_code(spec: TableSpec, old: TableSpec) -> list[str]:
    return sorted({name for name, _ in set(old.unreleased) ^ set(spec.unreleased)})


def _edited(spec: TableSpec, old: TableSpec) -> list[str]:
    """Leaves out code that is the same as before, and has only been released or installed in another way."""
    before, after = dict(old.fingerprints), dict(spec.fingerprints)
    return [name for name in _other_code(spec, old) if name in before and before[name] != after.get(name)]


def what_changed(spec: TableSpec, old: TableSpec) -> str:
    """Why rows built under `old` are stale. Empty if they are not."""
    reasons = [f"{name} changed from {was} to {new}" for name, was, new in _other_settings(spec, old)]
    if spec.version != old.version:
        reasons.append(f"its version rose from {old.version} to {spec.version}")
    elif spec.upstream_versions != old.upstream_versions:
        reasons.append("a table that it is built from has a new version")
    elif spec.extensions != old.extensions:
        reasons.append("its extensions changed")
    else:
        reasons += [f"the code of {name} was edited" for name in _edited(spec, old)]
    return "; ".join(reasons)


def stale_notice(spec: TableSpec, coverage: Coverage) -> str | None:
    """What is stale, why, and what to run. `spec` is the stored declaration."""
    if not (others := {entry.version for entry in coverage.entries} - {spec.code_version}):
        return None
    why = "the events that it was built from were rewritten" if others == {OUTDATED} else spec.last_change
    reason = f": {why}" if why else ""
    return f"{spec.name} is stale{reason}. Its rows stay readable until `lumen-etl rebuild`, or `up`, replaces them."


def carry_coverage(connection: Connection, spec: TableSpec, old: TableSpec) -> None:
    """Keeps rows current if only the name of their version changes. Call it under the publish lock."""
    renamed = replace(old, unreleased=spec.unreleased).code_version
    if renamed != old.code_version and not _edited(spec, old):
        _rename_version(connection, spec.name, renamed, OUTDATED)  # Any rows under that name are of other code.
        _rename_version(connection, spec.name, old.code_version, renamed)


def _rename_version(connection: Connection, table: str, old: str, new: str) -> None:
    connection.execute(
        """with moved as (delete from lumen.coverage where table_name = %s and version = %s returning *)
           insert into lumen.coverage as held select table_name, contract_id, %s, source, ledgers from moved
           on conflict (table_name, contract_id, version, source)
           do update set ledgers = held.ledgers + excluded.ledgers""",
        [table, old, new],
    )
