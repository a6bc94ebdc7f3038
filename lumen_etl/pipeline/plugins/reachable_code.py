"""Finds the source code that a function depends on: its own definition, and each definition that it names."""

import ast
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_sources: dict[Path, bytes] = {}


def read_source(path: Path) -> bytes:
    """The file as this process first read it, since a process goes on running the code that it loaded."""
    if path not in _sources:
        _sources[path] = path.read_bytes()
    return _sources[path]


@dataclass(frozen=True)
class Import:
    module: str
    name: str | None
    """None if the module itself is imported."""


class Module:
    """A module's top-level statements, by the names that they define or change."""

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path = name, path
        self.body = ast.parse(read_source(path)).body
        self.definitions: dict[str, list[ast.stmt]] = defaultdict(list)
        self.imports: dict[str, list[Import]] = defaultdict(list)
        for statement in self.body:
            for defined in _defined_names(statement):
                self.definitions[defined].append(statement)
        # An import inside a function counts too. One that is never named does no harm.
        for node in (node for statement in self.body for node in ast.walk(statement)):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    bound = alias.asname or alias.name.partition(".")[0]
                    self.imports[bound].append(Import(alias.name if alias.asname else bound, None))
            elif isinstance(node, ast.ImportFrom):
                package = name if path.stem == "__init__" else name.rpartition(".")[0]
                with suppress(ImportError):  # A relative import outside a package, which cannot work.
                    source = resolve_name("." * node.level + (node.module or ""), package)
                    for alias in node.names:
                        self.imports[alias.asname or alias.name].append(Import(source, alias.name))

    def statement_at(self, line: int) -> ast.stmt | None:
        return next((statement for statement in self.body if line <= (statement.end_lineno or 0)), None)


def _defined_names(statement: ast.stmt) -> set[str]:
    """`X[key] = 1` and `X.update(more)` are part of X's definition, and so is a loop or a condition around them."""
    if isinstance(statement, _SCOPES):
        # A decorator such as `@registry.add` changes the registry.
        return {statement.name, *filter(None, map(_changed_name, statement.decorator_list))}
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, _SCOPES):
            names.add(node.name)
        elif isinstance(node, ast.Expr):
            names.add(_changed_name(node.value))
        elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            names.add(_root_name(node))
    # A comprehension's variables are its own.
    loops = [node.target for node in ast.walk(statement) if isinstance(node, ast.comprehension)]
    return names - {node.id for loop in loops for node in ast.walk(loop) if isinstance(node, ast.Name)} - {""}


def _changed_name(call: ast.expr) -> str:
    """The object whose method this calls, if any."""
    method = call.func if isinstance(call, ast.Call) else call
    return _root_name(method) if isinstance(method, ast.Attribute) else ""


def _root_name(node: ast.expr) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


@cache
def module_at(name: str, path: Path) -> Module | None:
    """None if its source is not at hand."""
    try:
        return Module(name, path)
    except (OSError, SyntaxError, ValueError):
        return None


def file_of(module: str) -> Path | None:
    """Imports nothing, so a module that a function imports when it is called stays unloaded."""
    if module in sys.modules:
        found = getattr(sys.modules[module], "__file__", None)
    else:
        parent = module.rpartition(".")[0]
        beside = file_of(parent) if parent else None
        if parent and not (beside and beside.stem == "__init__"):
            return None
        spec = PathFinder.find_spec(module, [str(beside.parent)] if beside else None)
        found = spec.origin if spec else None
    return Path(found) if found and found.endswith(".py") else None


class Reach:
    """The statements that some code can come to by name, within the modules that `follows` accepts."""

    def __init__(self, follows: Callable[[str, Path], bool]) -> None:
        self._follows = follows
        self._seen: set[tuple[Module, str, frozenset[str]]] = set()
        self.statements: list[ast.stmt] = []
        self.outside: set[Import] = set()
        """What the statements take from other modules."""

    def add(self, module: Module, statement: ast.stmt) -> None:
        if statement in self.statements:
            return
        self.statements.append(statement)
        nodes = list(walk(statement))
        attributes = frozenset(node.attr for node in nodes if isinstance(node, ast.Attribute))
        for name in {node.id for node in nodes if isinstance(node, ast.Name)} - _local_names(statement):
            self._add_name(module, name, attributes)

    def _add_name(self, module: Module, name: str, attributes: frozenset[str]) -> None:
        if (module, name, attributes) in self._seen:
            return
        self._seen.add((module, name, attributes))
        for statement in module.definitions.get(name, ()):
            self.add(module, statement)
        for imported in module.imports.get(name, ()):
            if not self._add_import(imported, attributes):
                self.outside.add(imported)
        for everything in module.imports.get("*", ()):
            self._add_import(Import(everything.module, name), attributes)

    def _add_import(self, imported: Import, attributes: frozenset[str]) -> bool:
        """Whether it was followed. Of a whole module, only the names that are used as attributes count."""
        path = file_of(imported.module)
        if not (path and self._follows(imported.module, path) and (module := module_at(imported.module, path))):
            return False
        for name in [imported.name] if imported.name else attributes:
            self._add_name(module, name, attributes)
            self._add_import(Import(f"{imported.module}.{name}", None), attributes)
        return True


def _local_names(statement: ast.stmt) -> set[str]:
    """A function's parameters hide the module's names. Its other variables are not worth telling apart."""
    if not isinstance(statement, ast.FunctionDef):
        return set()
    outer = [*statement.decorator_list, statement.args]
    used_outside = {node.id for part in outer for node in walk(part) if isinstance(node, ast.Name)}
    return {node.arg for node in ast.walk(statement.args) if isinstance(node, ast.arg)} - used_outside


def _parts(node: ast.AST) -> Iterator[tuple[str, object]]:
    """A node's fields, less those that cannot change a result and those that differ between versions of Python."""
    for field, value in ast.iter_fields(node):
        if field in ("ctx", "kind", "type_comment", "annotation", "returns", "type_params"):
            continue
        if isinstance(value, list):
            value = [item for item in value if not _is_idle(node, item)]
        if value is not None and value != []:
            yield field, value


def _is_idle(parent: ast.AST, node: object) -> bool:
    """A docstring, or the empty text that some versions of Python put into an f-string."""
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    return isinstance(parent, ast.JoinedStr) and isinstance(node, ast.Constant) and node.value == ""


def walk(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, without annotations and docstrings."""
    yield node
    for _, value in _parts(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST):
                yield from walk(child)


def canonical(node: object) -> str:
    """The same text for the same code, whatever its layout and comments. `ast.dump` varies with Python's version."""
    if isinstance(node, ast.AST):
        return f"{type(node).__name__}({','.join(f'{field}={canonical(value)}' for field, value in _parts(node))})"
    return f"[{','.join(map(canonical, node))}]" if isinstance(node, list) else ascii(node)
