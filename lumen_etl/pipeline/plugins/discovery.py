"""Finds and imports plugins, which are installed packages with our entry point and the Python files in PLUGINS_DIR.

A declaration is an append table, a latest table or an extension, as a plugin's hooks return it.
"""

import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import pluggy

from lumen_etl import hookspecs
from lumen_etl.errors import PluginError
from lumen_etl.pipeline.plugins.handover import current_handover
from lumen_etl.pipeline.plugins.snapshots import (
    FILE_MODULE_PREFIX,
    SourceLoader,
    activate,
    active_snapshot,
    is_installed,
    require_folder,
)
from lumen_etl.pipeline.raw_inputs import DETAIL_INPUTS, optional_details
from lumen_etl.plugin.rollups import Rollup
from lumen_etl.plugin.tables import AppendTable, Extension, LatestTable
from lumen_etl.plugin.views import View

Declaration = AppendTable | LatestTable | Rollup | View | Extension

# For each hook that returns declarations: the types that it may return, and how an error message describes them.
_DECLARATION_HOOKS = {
    "register_tables": ((AppendTable, LatestTable, Rollup, View), "@table, latest(), rollup() and view() make"),
    "extend_tables": ((Extension,), "@extends makes"),
}
_LIBRARIES = ("<", f"{sysconfig.get_path('stdlib')}/", f"{Path(hookspecs.__file__).parent}/")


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
    """Returns the plugins that load, and an error for each one that does not. `folder` is PLUGINS_DIR.

    A service of `up` or `dev` loads the code that its supervisor has published, and not the files as they are now.
    """
    if not active_snapshot() and (handover := current_handover()):
        activate(handover.published())
    plugins: dict[str, Plugin] = {}
    problems = []
    for name, origin, load in _find_plugins(folder):
        try:
            if name in plugins:
                raise PluginError(f"two plugins are named {name}: {plugins[name].origin} and {origin}; rename one")
            plugins[name] = _load(name, origin, load)
        except PluginError as problem:
            problems.append(problem)
    return _yield_taken_names(list(plugins.values())), problems


def _yield_taken_names(plugins: list[Plugin]) -> list[Plugin]:
    """Leaves out each built-in table that release 0.3.0 did not have, if another plugin's table has its name.

    Those are the rollups, the views, `pool_reserves` and the tables that are built from a detail table.
    """
    built_in = [plugin for plugin in plugins if plugin.origin.startswith("lumen-etl ")]
    others = (item for plugin in plugins if plugin not in built_in for item in plugin.declarations)
    taken = {item.name for item in others if not isinstance(item, Extension)}

    def yields(item: Declaration) -> bool:
        if isinstance(item, View):
            sources = (each for plugin in built_in for each in plugin.declarations if each.name in item.of)
            return item.name in taken or any(map(yields, sources))
        if isinstance(item, Rollup):
            return bool(taken & {item.name, *DETAIL_INPUTS.intersection([item.source, *item.joined])})
        if item.name == "pool_reserves":
            return item.name in taken
        append = item.of if isinstance(item, LatestTable) else item
        needs_details = DETAIL_INPUTS.intersection(append.inputs) - optional_details(append)
        return bool(needs_details and taken & {item.name, append.name, *needs_details})

    return [
        replace(plugin, declarations=[item for item in plugin.declarations if not yields(item)])
        if plugin in built_in
        else plugin
        for plugin in plugins
    ]


def _load(name: str, origin: str, load: Callable[[], Any]) -> Plugin:
    """Imports a plugin by calling `load`, and collects its declarations. Any failure is raised as a PluginError."""
    manager = pluggy.PluginManager(hookspecs.PROJECT)
    manager.add_hookspecs(hookspecs)
    try:
        manager.register(load(), name)
        manager.check_pending()
        returned = {hook: [x for items in getattr(manager.hook, hook)() for x in items] for hook in _DECLARATION_HOOKS}
    except (Exception, SystemExit) as error:  # A script that was left in the folder may call sys.exit().
        raise PluginError(f"the plugin {name} ({origin}) did not load: {describe_error(error)}") from error
    for hook, (kinds, makers) in _DECLARATION_HOOKS.items():
        if not all(isinstance(item, kinds) for item in returned[hook]):
            raise PluginError(f"{hook} of the plugin {name} ({origin}) must return a list of what {makers}")
    return Plugin(name, origin, [item for items in returned.values() for item in items], manager.hook)


def _find_plugins(folder: Path | None) -> Iterator[tuple[str, str, Callable[[], Any]]]:
    """Yields each plugin's name, its origin and a function that imports it. Packages come first, and then files."""
    for entry in sorted(entry_points(group=hookspecs.PROJECT), key=lambda entry: entry.name):
        yield entry.name, f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.value, entry.load
    if not folder:
        return
    folder = folder.absolute()
    if snapshot := active_snapshot():
        paths = [path for path in map(Path, snapshot.files) if path.parent == folder]
    else:
        require_folder(folder)
        paths = list(folder.iterdir())
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # Plugins can import helpers from the folder. It comes last, to shadow nothing.
    for path in sorted(path for path in paths if path.match("[!_.]*.py")):
        yield path.stem, str(path), partial(_import_file, path)


def _import_file(path: Path) -> Any:
    """Imports a plugin file under a prefixed module name, unless this process has done so already."""
    name = FILE_MODULE_PREFIX + path.stem
    if name in sys.modules and sys.modules[name].__file__ == str(path):
        return sys.modules[name]
    loader = SourceLoader(name, str(path))
    spec = spec_from_file_location(name, path, loader=loader)
    assert spec
    module = sys.modules[name] = module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def describe_error(error: BaseException) -> str:
    """Returns the error's type and message, with the innermost file and line that are not a library's."""
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return f"{type(error).__name__}: {error.msg} ({error.filename}, line {error.lineno})"
    frames = traceback.extract_tb(error.__traceback__)
    editable = [f for f in frames if not f.filename.startswith(_LIBRARIES) and not is_installed(Path(f.filename))]
    place = "".join(f" ({frame.filename}, line {frame.lineno})" for frame in (editable or frames)[-1:])
    return f"{type(error).__name__}: {error}{place}"
