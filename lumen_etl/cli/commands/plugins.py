"""Implements `plugins list`, `plugins preview` and `plugins drop`.

An append table has rows for each event. A latest table keeps the newest of those rows for each key. An extension is a
function that adds rows to another plugin's table.
"""

import typer

from lumen_etl.chain.ranges import Span
from lumen_etl.cli.row_diffs import format_preview, format_totals
from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError
from lumen_etl.pipeline.plugins.catalog import Catalog, load_catalog
from lumen_etl.pipeline.plugins.discovery import load_plugins
from lumen_etl.pipeline.plugins.fingerprints import fingerprint_of
from lumen_etl.pipeline.transform.preview import preview, preview_rollup
from lumen_etl.pipeline.transform.runner import Constants
from lumen_etl.pipeline.transform.view_preview import preview_view
from lumen_etl.plugin.rollups import Rollup
from lumen_etl.plugin.tables import Extension, Rule, SeedRule
from lumen_etl.store.postgres.database import open_database
from lumen_etl.store.schema.removal import drop_tables
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.store.schema.view_declarations import declared_with_views, drop_view
from lumen_etl.store.schema.view_specs import ViewSpec


def show_plugins(settings: Settings) -> None:
    plugins = load_plugins(settings.plugins_dir)
    catalog = Catalog((item for plugin in plugins for item in plugin.declarations), settings)
    specs = {spec.name: spec for spec in catalog.specs}
    for plugin in plugins:
        print(f"{plugin.name} ({plugin.origin})")
        for item in plugin.declarations:
            if isinstance(item, Extension):
                verb = "seeds" if isinstance(item, SeedRule) else "extends"
                print(f"  {verb} {item.of} ({item.name}, version {item.version}, {_describe_code(item)})")
                continue
            if view := catalog.views.get(item.name):
                summary = view.description.partition("\n")[0]
                print(f"  {view.name} (view of {', '.join(view.sources)}, version {view.code_version}): {summary}")
                continue
            spec = specs[item.name]
            kind = "rollup" if spec.rollup else "latest"
            details = [f"{kind} of {spec.latest_of}" if spec.latest_of else "append" if spec.public else "hidden"]
            details += [
                f"version {spec.code_version}",
                *([_describe_code(item)] if isinstance(item, Rule) and item.inputs else []),
            ]
            details += [_describe_code(item.prepare)] if isinstance(item, Rollup) and item.prepare else []
            print(f"  {spec.name} ({', '.join(details)}): {spec.description.partition(chr(10))[0]}")
        if plugin.has_routes:
            print("  routes of its own")


def _describe_code(rule: Rule) -> str:
    """Returns the fingerprint (a digest of the code) of a table's function, and the settings that it reads."""
    found = fingerprint_of(rule)
    read = sorted({name.upper() for name in found.settings} | found.variables)
    return f"fingerprint {found.code}" + (f", reads {' and '.join(read)}" if read else "")


def show_preview(settings: Settings, name: str, first: int, last: int, examples: int) -> None:
    """Prints how a rebuild would change a plugin's tables, or one table, with `examples` rows for each kind."""
    if first > last:
        raise ConfigError(f"--from {first} is after --to {last}")
    plugins = load_plugins(settings.plugins_dir)
    catalog = Catalog(item for plugin in plugins for item in plugin.declarations)
    declared = [item for plugin in plugins if plugin.name == name for item in plugin.declarations]
    names = {item.of if isinstance(item, Extension) else item.name for item in declared} or {name}
    rollups, views = sorted(names & catalog.rollups.keys()), [view for view in catalog.views if view in names]
    tables = catalog.select(names.difference(rollups, views))
    tables = frozenset(t for t in tables & catalog.appends.keys() if catalog.appends[t].spec.public)
    if not (tables or rollups or views):
        raise ConfigError(f"{name} has no append table, rollup or view to preview")
    with open_database(settings, only_reads=True) as database:
        if database.network is None:
            raise ConfigError("nothing has been indexed yet, so there is nothing to build from")
        constants = Constants(database.network, settings)
        for table in sorted(tables):
            found = preview(database, constants, catalog, table, Span(first, last), examples)
            print("\n".join(format_preview(table, found)))
        for table in rollups:
            ledgers, totals = preview_rollup(database, constants, catalog, table, Span(first, last))
            print("\n".join(format_totals(table, ledgers, totals, examples)))
        for table in views:
            with database.connect() as connection:
                found = preview_view(connection, catalog.views[table], Span(first, last), examples)
            print("\n".join(format_preview(table, found)))


def _is_in_the_way(stored: TableSpec, loaded: TableSpec) -> bool:
    """Returns whether the database's table must be dropped before the loaded one of that name can be made.

    A plugin's table may have had a built-in table's name first, or a table may have become a view, or the reverse.
    """
    return bool(loaded.details and not stored.details) or isinstance(stored, ViewSpec) != isinstance(loaded, ViewSpec)


def drop_table(settings: Settings, name: str, *, confirmed: bool) -> None:
    """Deletes a table that no plugin declares any longer, with its latest tables. It asks first, unless `confirmed`."""
    catalog = load_catalog(settings.plugins_dir)
    loaded = {spec.name: spec for spec in (*catalog.specs, *catalog.views.values())}
    with open_database(settings) as database, database.connect() as connection:
        declared = declared_with_views(connection)
        if name in loaded and not (name in declared and _is_in_the_way(declared[name], loaded[name])):
            raise ConfigError(f"{name} is still loaded, and would be made again; uninstall its plugin first")
        if name not in declared:
            raise ConfigError(f"there is no table {name}; `lumen-etl status` shows them")
        views = [spec for spec in declared.values() if isinstance(spec, ViewSpec)]
        to_drop = [spec for spec in declared.values() if spec.latest_of == name and spec not in views] + [
            declared[name]
        ]
        names = [spec.name for spec in to_drop]
        if dependants := [
            s.name for s in declared.values() if s not in to_drop and set(s.looked_up_tables) & set(names)
        ]:
            raise ConfigError(f"{dependants[0]} looks rows up in it; drop or change that table first")
        if readers := [view.name for view in views if set(view.sources) & set(names)]:
            raise ConfigError(f"the view {readers[0]} reads it; drop or change that view first")
        if not confirmed:
            typer.confirm(f"Delete {' and '.join(names)}?", abort=True)
        if isinstance(spec := declared[name], ViewSpec):
            drop_view(connection, spec)
        else:
            drop_tables(connection, to_drop)
    print(f"Deleted {' and '.join(names)}.")
