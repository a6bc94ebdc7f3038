"""Works out what a plugin function's rows depend on besides the ledgers: its code, and the settings that it reads.

Together these are the function's fingerprint, which goes into its table's version. Stored rows become stale, and so
are rebuilt, when that version changes. A rule is such a function with the event names and contracts that it asks for.
"""

import ast
import copy
import hashlib
import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any

from lumen_etl.config.settings import Settings
from lumen_etl.errors import PluginError
from lumen_etl.pipeline.plugins.reachable_code import (
    Module,
    ReachableCode,
    canonical_text,
    module_at,
    read_source,
    walk,
)
from lumen_etl.pipeline.plugins.snapshots import FILE_MODULE_PREFIX, is_installed
from lumen_etl.plugin.tables import Rule

# The network is no part of a version, because a database has only one, whether or not the setting names it.
_FIXED_SETTINGS = {"network"}
# Code that uses one of these may read a setting whose name it holds as a string.
_READS_BY_NAME = {"getattr", "vars", "model_dump", "as_environment"}


@dataclass(frozen=True)
class Fingerprint:
    """What one plugin function's rows depend on, besides the ledgers."""

    code: str
    """A digest of the function and of all that it uses from its own package."""
    is_released: bool
    """True if the function is in an installed package, or its author has pinned this digest.

    The author then raises the version when rows change, so a change of `code` alone makes nothing stale.
    """
    settings: frozenset[str]
    """The fields of `Settings` that it reads."""
    variables: frozenset[str]
    """The environment variables that it reads."""

    def values(self, settings: Settings) -> Iterator[tuple[str, str]]:
        """Yields the name and value of each setting that is not at its default, and of each variable that is set.

        A value that is long or may be a secret is replaced by its digest.
        """
        for name in self.settings:
            field, value = Settings.model_fields[name], getattr(settings, name)
            if value != field.default:
                text = ",".join(sorted(value)) if isinstance(value, frozenset) else str(value)
                yield name.upper(), text if field.repr and len(text) <= 60 else f"#{_digest(text)}"
        for name in self.variables & os.environ.keys():
            yield name, f"#{_digest(os.environ[name])}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]


@lru_cache(maxsize=4096)
def fingerprint_of(rule: Rule) -> Fingerprint:
    """Returns the rule's fingerprint, from the source of its function and of all that the function uses."""
    functions, captured = _captured_by(rule.transform)
    roots = [
        root for function in functions for root in _defining_statements(function, is_declared=function is functions[0])
    ]
    packages = {(module.name.partition(".")[0], module.path.parent) for module, _ in roots[:1]}

    def is_in_package(name: str, path: Path) -> bool:
        """Returns whether the module is in the function's package, or is a helper beside the function's file."""
        top_level = name.partition(".")[0]
        return any(
            top_level == package
            or path.parent == folder
            or (package.startswith(FILE_MODULE_PREFIX) and folder / top_level in path.parents)
            for package, folder in packages
        )

    def may_read_settings(name: str, path: Path) -> bool:
        """Returns whether to search the module for settings. That includes other packages that mention settings."""
        is_library = name.partition(".")[0] in {"lumen_etl", "polars", *sys.stdlib_module_names}
        return is_in_package(name, path) or (not is_library and b"settings" in read_source(path))

    package_code, settings_code = ReachableCode(is_in_package), ReachableCode(may_read_settings)
    for module, statement in roots:
        package_code.add(module, statement)
        if "settings" in rule.inputs:
            settings_code.add(module, statement)
    parts = sorted(map(canonical_text, package_code.statements))
    parts += sorted(f"{item.module}:{item.name}" for item in package_code.external_imports)
    code = _digest(ascii([parts, captured, sorted(rule.event_names), sorted(rule.contracts)]))
    # A function's bytecode lists the names that it uses, even when its source is missing.
    bytecode_names = {
        name for function in functions for name in function.__code__.co_names if "settings" in rule.inputs
    }
    return Fingerprint(
        code=code,
        is_released=not roots or is_installed(roots[0][0].path) or rule.fingerprint == code,
        settings=_settings_read(settings_code, bytecode_names),
        variables=_variables_read(package_code),
    )


def _captured_by(transform: object) -> tuple[list[FunctionType], list[str]]:
    """Returns the functions and the plain values that a callable holds in its closures, defaults and wrappers.

    The first function is the one that the plugin declared. The values are as text, and matter because a factory can
    make different functions from the same source.
    """
    functions: list[FunctionType] = []
    values, seen = [], set()

    def visit(item: object) -> None:
        if item is None or isinstance(item, str | bytes | int | float):
            values.append(ascii(item))
        elif id(item) not in seen:
            seen.add(id(item))
            for part in parts_of(item):
                visit(part)

    def parts_of(item: object) -> Iterator[object]:
        """Yields the objects that the item holds, and adds it to `functions` if it is one."""
        if isinstance(item, FunctionType):
            if inspect.unwrap(item) is not item:
                yield inspect.unwrap(item)
            functions.append(item)
            if "<locals>" in item.__qualname__ or item.__name__ == "<lambda>":
                yield from (*(item.__defaults__ or ()), *(item.__kwdefaults__ or {}).values())
            for cell in item.__closure__ or ():
                with suppress(ValueError):  # The closure variable has no value yet.
                    yield cell.cell_contents
        elif isinstance(item, partial):
            yield from (item.func, *item.args, *item.keywords.values())
        elif isinstance(item, dict):
            yield from (*item, *item.values())
        elif isinstance(item, list | tuple):
            yield from item
        elif isinstance(item, set | frozenset):
            yield from sorted(item, key=ascii)
        elif inspect.ismethod(item):
            yield item.__func__

    visit(transform)
    return functions, values


def _defining_statements(function: FunctionType, *, is_declared: bool) -> list[tuple[Module, ast.stmt]]:
    """Returns the top-level statements that create the function, each with its module, or none if it has no source.

    `is_declared` is True for the function that the plugin declared, and False for one that it only holds.
    """
    module = module_at(function.__globals__.get("__name__", ""), Path(function.__code__.co_filename))
    if not module or not (statement := module.statement_at(function.__code__.co_firstlineno)):
        return []
    if "<locals>" in function.__code__.co_qualname and isinstance(statement, ast.FunctionDef):
        # A factory function creates this one, so the statements that call the factory count too.
        callers = [
            other
            for other in module.body
            if other is not statement and any(getattr(node, "id", None) == statement.name for node in walk(other))
        ]
        return [(module, found) for found in (statement, *(callers if is_declared else ()))]
    if isinstance(statement, ast.FunctionDef) and isinstance(function.__globals__.get(statement.name), Rule):
        # The outermost decorator is `@table` or `@extends`, whose descriptions and indexes change no row.
        statement = copy.copy(statement)
        statement.decorator_list = statement.decorator_list[1:]
    return [(module, statement)]


def _settings_read(code: ReachableCode, more_names: set[str]) -> frozenset[str]:
    """Returns the fields of `Settings` that the code may read, judging by its attribute names and `more_names`.

    A property of `Settings` counts as all the fields that it uses.
    """
    nodes = [node for statement in code.statements for node in walk(statement)]
    names = more_names | {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    if _READS_BY_NAME & (names | {node.id for node in nodes if isinstance(node, ast.Name)}):
        names |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    for name in names & vars(Settings).keys():
        if isinstance(derived := vars(Settings)[name], property) and derived.fget:
            names |= set(derived.fget.__code__.co_names)
    return frozenset(names & Settings.model_fields.keys() - _FIXED_SETTINGS)


def _variables_read(code: ReachableCode) -> frozenset[str]:
    """Returns the names in `os.environ["NAME"]`, `os.environ.get("NAME")` and `os.getenv("NAME")`."""
    names = set()
    for node in (node for statement in code.statements for node in walk(statement)):
        match node:
            case ast.Subscript(source, ast.Constant(str(name))) | ast.Call(source, [ast.Constant(str(name)), *_]):
                if ast.unparse(source).removeprefix("os.") in ("environ", "environ.get", "getenv"):
                    names.add(name)
    return frozenset(names)


class _VisibleSettings(Settings):
    """Settings with only the fields that are part of a table's version, so that no other can change its rows."""

    def __getattr__(self, name: str) -> Any:
        if name in Settings.model_fields:
            raise PluginError(
                f"it reads the setting {name.upper()} in a way that cannot be seen in its source; "
                f"write `settings.{name}` in the function, so that the setting becomes part of the table's version"
            )
        raise AttributeError(f"there is no setting {name}")


def settings_for(rule: Rule, settings: Settings) -> Settings:
    """Returns the settings to pass to the rule's function. Reading one that its fingerprint lacks raises an error."""
    visible = _VisibleSettings.model_construct()
    vars(visible).clear()
    vars(visible).update({name: getattr(settings, name) for name in fingerprint_of(rule).settings | _FIXED_SETTINGS})
    return visible
