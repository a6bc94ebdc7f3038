"""Finds and imports plugins, which are installed packages with our entry point and the Python files in PLUGINS_DIR.

A declaration is an append table, a latest table or an extension, as a plugin's hooks return it.
"""

import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import pluggy

from lumen_etl import hookspecs
from lumen_etl.errors import ConfigError, PluginError
from lumen_etl.pipeline.plugins.reachable_code import read_source
from lumen_etl.plugin.tables import AppendTable, Extension, LatestTable

Declaration = AppendTable | LatestTable | Extension

# For each hook that returns declarations: the types that it may return, and how an error message describes them.
_DECLARATION_HOOKS = {
    "register_tables": ((AppendTable, LatestTable), "@table and latest() make"),
    "extend_tables": ((Extension,), "@extends makes"),
}


@dataclass(frozen=True)
class Plugin:
    """A plugin that has been imported, with the tables that it declares."""

    name: str
    origin: str
    """The plugin's package and version, or the path of its file."""
    declarations: list[Declaration]
    hooks: pluggy.HookRelay
    """Calling a hook on this runs only this plugin's implementation."""

    @property
    def has_routes(self) -> bool:
        return bool(self.hooks.register_routes.get_hookimpls())


def load_plugins(folder: Path | None = None) -> list[Plugin]:
    """Returns the installed plugins and those in `folder` (PLUGINS_DIR). Raises if any fails to load."""
    plugins, problems = try_plugins(folder)
    if problems:
        raise problems[0]
    return plugins


def try_plugins(folder: Path | None) -> tuple[list[Plugin], list[PluginError]]:
    """Returns the plugins that load, and an error for each one that does not. `folder` is PLUGINS_DIR."""
    plugins: dict[str, Plugin] = {}
    problems = []
    for name, origin, load in _find_plugins(folder):
        try:
            if name in plugins:
                raise PluginError(f"two plugins are named {name}: {plugins[name].origin} and {origin}; rename one")
            plugins[name] = _load(name, origin, load)
        except PluginError as problem:
            problems.append(problem)
    return list(plugins.values()), problems


def _load(name: str, origin: str, load: Callable[[], Any]) -> Plugin:
    """Imports a plugin by calling `load`, and collects its declarations. Any failure is raised as a PluginError."""
    manager = pluggy.PluginManager(hookspecs.PROJECT)
    manager.add_hookspecs(hookspecs)
    try:
        manager.register(load(), name)
        manager.check_pending()
        returned = {hook: [x for items in getattr(manager.hook, hook)() for x in items] for hook in _DECLARATION_HOOKS}
    except (Exception, SystemExit) as error:  # A script that was left in the folder may call sys.exit().
        last = traceback.extract_tb(error.__traceback__)[-1]
        place = "" if isinstance(error, SyntaxError) else f" ({last.filename}, line {last.lineno})"
        raise PluginError(
            f"the plugin {name} ({origin}) did not load: {type(error).__name__}: {error}{place}"
        ) from error
    for hook, (kinds, makers) in _DECLARATION_HOOKS.items():
        if not all(isinstance(item, kinds) for item in returned[hook]):
            raise PluginError(f"{hook} of the plugin {name} ({origin}) must return a list of what {makers}")
    return Plugin(name, origin, [item for items in returned.values() for item in items], manager.hook)


def _find_plugins(folder: Path | None) -> Iterator[tuple[str, str, Callable[[], Any]]]:
    """Yields each plugin's name, its origin and a function that imports it. Packages come first, and then files."""
    for entry in sorted(entry_points(group=hookspecs.PROJECT), key=lambda entry: entry.name):
        yield entry.name, f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.value, entry.load
    if folder and not folder.is_dir():
        raise ConfigError(f"PLUGINS_DIR: {folder} is not a folder")
    for path in sorted(folder.glob("[!_.]*.py")) if folder else ():
        yield path.stem, str(path), partial(_import_file, path)


@cache
def _import_file(path: Path) -> Any:
    """Imports a plugin file under a prefixed module name, so that a file called `json.py` shadows no other module."""
    spec = spec_from_file_location(f"lumen_plugin_file_{path.stem}", path)
    assert spec
    module = sys.modules[spec.name] = module_from_spec(spec)
    # The source is compiled here, because the loader's cached bytecode can miss an edit made within the same second.
    exec(compile(read_source(path), path, "exec"), vars(module))
    return module
