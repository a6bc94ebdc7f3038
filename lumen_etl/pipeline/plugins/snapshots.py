"""Copies the plugins' editable files into a snapshot, and makes a process import them from it and not from disk.

The editable files are those in PLUGINS_DIR and in plugin packages outside `site-packages`. Processes that share a
snapshot run the same code, whatever is saved meanwhile. That is how they go on running while a file is broken.
"""

import importlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.metadata import entry_points
from importlib.util import find_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Self

from lumen_etl import hookspecs
from lumen_etl.errors import ConfigError
from lumen_etl.pipeline.plugins.reachable_code import read_source, replace_sources

FILE_MODULE_PREFIX = "lumen_plugin_file_"
"""A file in PLUGINS_DIR is loaded under this prefix, so that one called `json.py` shadows no other module."""
# A plugin reads its explorer templates from disk. They are in the snapshot so that a change to one is noticed.
SUFFIXES = (".py", ".html")
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
_SKIPPED_FOLDERS = {"__pycache__", "node_modules", *_INSTALL_FOLDERS}


@dataclass(frozen=True)
class Snapshot:
    """The contents of the plugins' editable files at one moment. All paths are absolute."""

    files: dict[str, bytes]
    folders: tuple[str, ...]
    """The folders that the files were collected from, each with its subfolders."""
    import_path: tuple[str, ...]
    """The folders in which the files' top-level modules and packages lie."""

    def changes_from(self, other: "Snapshot") -> set[str]:
        """Returns the paths of the files that are new, gone or different."""
        return {path for path in self.files.keys() | other.files if self.files.get(path) != other.files.get(path)}

    def with_files(self, files: Mapping[str, bytes | None]) -> Self:
        """Returns a copy in which these files have these contents. None removes a file."""
        merged = {**self.files, **files}
        return replace(self, files={path: source for path, source in merged.items() if source is not None})


def is_installed(path: Path) -> bool:
    """Returns whether the file belongs to a package that was installed, and not as an editable one."""
    return not _INSTALL_FOLDERS.isdisjoint(path.parts)


def require_folder(plugins_dir: Path) -> None:
    if not plugins_dir.is_dir():
        raise ConfigError(f"PLUGINS_DIR: {plugins_dir} is not a folder")


def take_snapshot(plugins_dir: Path | None) -> Snapshot:
    """Reads the editable files from disk. It runs none of the plugins' code."""
    _notice_new_packages()
    folders, import_path = [], []
    for spec in filter(None, map(find_spec, sorted(_plugin_packages()))):
        if spec.submodule_search_locations is not None:
            found = [(Path(folder), Path(folder).parent) for folder in spec.submodule_search_locations]
        else:  # The helpers of a plugin that is a single module lie beside it.
            found = [(Path(spec.origin).parent,) * 2] if spec.origin else []
        for folder, importable_from in found:
            if not is_installed(folder):
                folders.append(str(folder.absolute()))
                import_path.append(str(importable_from.absolute()))
    if plugins_dir:
        require_folder(plugins_dir)
        folders.append(str(plugins_dir.absolute()))
        import_path.append(str(plugins_dir.absolute()))
    files = dict(file for folder in folders for file in _read_files(folder))
    return Snapshot(files, tuple(dict.fromkeys(folders)), tuple(dict.fromkeys(import_path)))


def _plugin_packages() -> set[str]:
    """Returns the names of the top-level packages and modules that the plugins' entry points lie in."""
    return {entry.module.partition(".")[0] for entry in entry_points(group=hookspecs.PROJECT)}


def _notice_new_packages() -> None:
    """Makes packages importable that were installed after this process started, editable ones included."""
    site.addsitedir(sysconfig.get_path("purelib"))
    importlib.invalidate_caches()


def _read_files(folder: str) -> Iterator[tuple[str, bytes]]:
    """Yields the path and contents of each module and template below the folder, except in virtual environments."""
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [name for name in subfolders if _may_have_plugin_code(Path(parent, name))]
        for path in (Path(parent, name) for name in names if name.endswith(SUFFIXES) and not name.startswith(".")):
            try:
                yield str(path), path.read_bytes()
            except OSError:  # An editor is replacing the file, or it is a link to nothing.
                continue


def _may_have_plugin_code(folder: Path) -> bool:
    is_importable = folder.name.isidentifier() and folder.name not in _SKIPPED_FOLDERS
    return is_importable and not os.access(folder / "pyvenv.cfg", os.F_OK) and folder != Path(hookspecs.__file__).parent


class SourceLoader(SourceFileLoader):
    """Compiles a module from the source that its fingerprint is made of.

    It never uses cached bytecode, which can miss an edit that was made within the same second.
    """

    def get_code(self, fullname: str) -> CodeType:
        return compile(read_source(Path(self.path)), self.path, "exec", dont_inherit=True)


class _SnapshotFinder(MetaPathFinder):
    """Finds modules among a snapshot's files, even those that are no longer on disk."""

    snapshot: Snapshot | None = None

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        assert self.snapshot
        files, leaf = self.snapshot.files, name.rpartition(".")[2]
        for folder in self.snapshot.import_path if path is None else path:
            for file in (f"{folder}/{leaf}/__init__.py", f"{folder}/{leaf}.py"):
                if file in files:
                    # A helper must not shadow a module that comes before it on the import path.
                    if (first := PathFinder.find_spec(name, path)) and first.origin and first.origin not in files:
                        return None
                    return spec_from_file_location(name, file, loader=SourceLoader(name, file))
        return None


_finder = _SnapshotFinder()


def active_snapshot() -> Snapshot | None:
    """Returns the snapshot that this process imports plugins from, or None if it imports them from disk."""
    return _finder.snapshot


def activate(snapshot: Snapshot) -> None:
    """Makes this process import plugins from the snapshot, and forgets the plugins that it has imported so far.

    Functions and tables from the earlier import keep working, so requests that are using them can finish.
    """
    _notice_new_packages()
    packages = _plugin_packages()
    earlier_files = _finder.snapshot.files if _finder.snapshot else {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__") or ""  # `getattr` would make a lazy module load.
        # An installed plugin may have been upgraded. Python cannot load its extension modules a second time.
        if file in earlier_files or (name.partition(".")[0] in packages and file.endswith(".py")):
            del sys.modules[name]
    replace_sources({Path(path): source for path, source in snapshot.files.items()})
    _finder.snapshot = snapshot
    if _finder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _finder)
