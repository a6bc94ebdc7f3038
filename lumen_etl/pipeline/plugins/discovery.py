"""Finds and loads plugins: installed packages, and the files of PLUGINS_DIR."""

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

_RETURNS = {
    "register_tables": ((AppendTable, LatestTable), "@table and latest() make"),
    "extend_tables": ((Extension,), "@extends makes"),
}


@dataclass(frozen=True)
class Plugin:
    name: str
    origin: str
    """Its package and version, or its file."""
    declarations: list[Declaration]
    hooks: pluggy.HookRelay

    @property
    def has_routes(self) -> bool:
        return bool(self.hooks.register_routes.get_hookimpls())


def load_plugins(folder: Path | None = None) -> list[Plugin]:
    """Raises if any does not load."""
    plugins, problems = try_plugins(folder)
    if problems:
        raise problems[0]
    return plugins


def try_plugins(folder: Path | None) -> tuple[list[Plugin], list[PluginError]]:
    """The plugins that load, and why each of the others does not."""
    plugins: dict[str, Plugin] = {}
    problems = []
    for name, origin, load in _found(folder):
        try:
            if name in plugins:
                raise PluginError(f"two plugins are named {name}: {plugins[name].origin} and {origin}; rename one")
            plugins[name] = _load(name, origin, load)
        except PluginError as problem:
            problems.append(problem)
    return list(plugins.values()), problems


def _load(name: str, origin: str, load: Callable[[], Any]) -> Plugin:
    manager = pluggy.PluginManager(hookspecs.PROJECT)
    manager.add_hookspecs(hookspecs)
    try:
        manager.register(load(), name)
        manager.check_pending()
        returned = {hook: [x for items in getattr(manager.hook, hook)() for x in items] for hook in _RETURNS}
    except (Exception, SystemExit) as error:  # A script that was left in the folder may call sys.exit().
        last = traceback.extract_tb(error.__traceback__)[-1]
        place = "" if isinstance(error, SyntaxError) else f" ({last.filename}, line {last.lineno})"
        raise PluginError(
            f"the plugin {name} ({origin}) did not load: {type(error).__name__}: {error}{place}"
        ) from error
    for hook, (kinds, makers) in _RETURNS.items():
        if not all(isinstance(item, kinds) for item in returned[hook]):
            raise PluginError(f"{hook} of the plugin {name} ({origin}) must return a list of what {makers}")
    return Plugin(name, origin, [item for items in returned.values() for item in items], manager.hook)


def _found(folder: Path | None) -> Iterator[tuple[str, str, Callable[[], Any]]]:
    for entry in sorted(entry_points(group=hookspecs.PROJECT), key=lambda entry: entry.name):
        yield entry.name, f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.value, entry.load
    if folder and not folder.is_dir():
        raise ConfigError(f"PLUGINS_DIR: {folder} is not a folder")
    for path in sorted(folder.glob("[!_.]*.py")) if folder else ():
        yield path.stem, str(path), partial(_import_file, path)


@cache
def _import_file(path: Path) -> Any:
    """Under a name of its own, so that a file called `json.py` hides nothing."""
    spec = spec_from_file_location(f"lumen_plugin_file_{path.stem}", path)
    assert spec
    module = sys.modules[spec.name] = module_from_spec(spec)
    # Not through the loader, whose cached bytecode can miss an edit made within the same second.
    exec(compile(read_source(path), path, "exec"), vars(module))
    return module
