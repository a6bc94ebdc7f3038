"""Works out what a plugin function's rows depend on besides the ledgers: its code, and the settings that it reads."""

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
from lumen_etl.pipeline.plugins.reachable_code import Module, Reach, canonical, module_at, read_source, walk
from lumen_etl.plugin.tables import Rule

# A database has one network, however a command came to know it.
_FIXED_SETTINGS = {"network"}
_READS_BY_NAME = {"getattr", "vars", "model_dump", "as_environment"}
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}


@dataclass(frozen=True)
class Fingerprint:
    code: str
    """A digest of the function and of all that it uses from its own package."""
    is_released: bool
    """Its author answers for its rows by its version, so a change of `code` alone makes nothing stale."""
    settings: frozenset[str]
    """The fields of `Settings` that it reads."""
    variables: frozenset[str]
    """The environment variables that it reads."""

    def values(self, settings: Settings) -> Iterator[tuple[str, str]]:
        """The name and value of each that is not at its default. One that may be a secret is given as a digest."""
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
    functions, captured = _captured_by(rule.transform)
    roots = [root for function in functions for root in _roots(function, is_declared=function is functions[0])]
    homes = {(module.name.partition(".")[0], module.path.parent) for module, _ in roots[:1]}

    def is_own(name: str, path: Path) -> bool:
        """In the function's package, or a file beside it."""
        return any(name.partition(".")[0] == package or path.parent == folder for package, folder in homes)

    def may_read_settings(name: str, path: Path) -> bool:
        is_library = name.partition(".")[0] in {"lumen_etl", "polars", *sys.stdlib_module_names}
        return is_own(name, path) or (not is_library and b"settings" in read_source(path))

    own, wider = Reach(is_own), Reach(may_read_settings)
    for module, statement in roots:
        own.add(module, statement)
        if "settings" in rule.inputs:
            wider.add(module, statement)
    parts = sorted(map(canonical, own.statements)) + sorted(f"{item.module}:{item.name}" for item in own.outside)
    code = _digest(ascii([parts, captured, sorted(rule.event_names), sorted(rule.contracts)]))
    is_installed = not roots or bool(_INSTALL_FOLDERS.intersection(roots[0][0].path.parts))
    # Without its source, a function still tells which names it uses.
    compiled = {name for function in functions for name in function.__code__.co_names if "settings" in rule.inputs}
    return Fingerprint(
        code, is_installed or rule.fingerprint == code, _settings_read(wider, compiled), _variables_read(own)
    )


def _captured_by(transform: object) -> tuple[list[FunctionType], list[str]]:
    """The function and those that it holds on to, and the plain values that a factory gave them."""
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
        if isinstance(item, FunctionType):
            if inspect.unwrap(item) is not item:
                yield inspect.unwrap(item)
            functions.append(item)
            if "<locals>" in item.__qualname__ or item.__name__ == "<lambda>":
                yield from (*(item.__defaults__ or ()), *(item.__kwdefaults__ or {}).values())
            for cell in item.__closure__ or ():
                with suppress(ValueError):  # It is not assigned yet.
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


def _roots(function: FunctionType, *, is_declared: bool) -> list[tuple[Module, ast.stmt]]:
    """The top-level statements that make a function."""
    module = module_at(function.__globals__.get("__name__", ""), Path(function.__code__.co_filename))
    if not module or not (statement := module.statement_at(function.__code__.co_firstlineno)):
        return []
    if "<locals>" in function.__code__.co_qualname and isinstance(statement, ast.FunctionDef):
        # A factory makes it, so the calls of the factory count too.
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


def _settings_read(code: Reach, more_names: set[str]) -> frozenset[str]:
    nodes = [node for statement in code.statements for node in walk(statement)]
    names = more_names | {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    if _READS_BY_NAME & (names | {node.id for node in nodes if isinstance(node, ast.Name)}):
        names |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    for name in names & vars(Settings).keys():
        if isinstance(derived := vars(Settings)[name], property) and derived.fget:
            names |= set(derived.fget.__code__.co_names)
    return frozenset(names & Settings.model_fields.keys() - _FIXED_SETTINGS)


def _variables_read(code: Reach) -> frozenset[str]:
    """The names in `os.environ["NAME"]`, `os.environ.get("NAME")` and `os.getenv("NAME")`."""
    names = set()
    for node in (node for statement in code.statements for node in walk(statement)):
        match node:
            case ast.Subscript(source, ast.Constant(str(name))) | ast.Call(source, [ast.Constant(str(name)), *_]):
                if ast.unparse(source).removeprefix("os.") in ("environ", "environ.get", "getenv"):
                    names.add(name)
    return frozenset(names)


class _VisibleSettings(Settings):
    """Has only the settings that are part of the table's version, so that no other can change its rows."""

    def __getattr__(self, name: str) -> Any:
        if name in Settings.model_fields:
            raise PluginError(
                f"it reads the setting {name.upper()} in a way that cannot be seen in its source; "
                f"write `settings.{name}` in the function, so that the setting becomes part of the table's version"
            )
        raise AttributeError(f"there is no setting {name}")


def settings_for(rule: Rule, settings: Settings) -> Settings:
    visible = _VisibleSettings.model_construct()
    vars(visible).clear()
    vars(visible).update({name: getattr(settings, name) for name in fingerprint_of(rule).settings | _FIXED_SETTINGS})
    return visible
