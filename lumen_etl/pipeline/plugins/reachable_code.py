"""Finds the source code that a function depends on: its own definition, and each definition that it names."""

import ast
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_sources: dict[Path, bytes] = {}


def read_source(path: Path) -> bytes:
    """Returns the file as this process first read it, because a process goes on running the code that it loaded."""
    if path not in _sources:
        _sources[path] = path.read_bytes()
    return _sources[path]


def replace_sources(sources: Mapping[Path, bytes]) -> None:
    """Forgets every file that has been read, and makes `read_source` return these contents for these paths."""
    _sources.clear()
    _sources.update(sources)
    for cached in (module_at, walk, canonical_text):
        cached.cache_clear()


@dataclass(frozen=True)
class Import:
    """One name that an import statement takes from a module."""

    module: str
    name: str | None
    """None if the module itself is imported."""


class Module:
    """A parsed module, with its imports and its top-level statements indexed by the names they define or change."""

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path = name, path
        self.body = ast.parse(read_source(path)).body
        self.definitions: dict[str, list[ast.stmt]] = defaultdict(list)
        self.imports: dict[str, list[Import]] = defaultdict(list)
        for statement in self.body:
            for defined in _defined_names(statement):
                self.definitions[defined].append(statement)
        # An import inside a function counts too. It has no effect unless reachable code uses its name.
        for node in (node for statement in self.body for node in _nested_statements(statement)):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    bound = alias.asname or alias.name.partition(".")[0]
                    self.imports[bound].append(Import(alias.name if alias.asname else bound, None))
            elif isinstance(node, ast.ImportFrom):
                package = name if path.stem == "__init__" else name.rpartition(".")[0]
                with suppress(ImportError):  # A relative import outside a package cannot work, so it is skipped.
                    source = resolve_name("." * node.level + (node.module or ""), package)
                    for alias in node.names:
                        self.imports[alias.asname or alias.name].append(Import(source, alias.name))

    def statement_at(self, line: int) -> ast.stmt | None:
        """Returns the top-level statement that contains the line, or the next one if it lies between statements."""
        return next((statement for statement in self.body if line <= (statement.end_lineno or 0)), None)


def _nested_statements(node: ast.AST) -> Iterator[ast.AST]:
    """Yields the node and every statement inside it. Expressions hold no statements, so it does not enter them."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from _nested_statements(child)


def _defined_names(statement: ast.stmt) -> set[str]:
    """Returns the module-level names that a top-level statement defines or changes.

    `X[key] = 1` and `X.update(more)` are part of X's definition, and so is a loop or a condition around them.
    """
    if isinstance(statement, _DEFINITIONS):
        # A decorator such as `@registry.add` changes the registry.
        return {statement.name, *filter(None, map(_changed_name, statement.decorator_list))}
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, _DEFINITIONS):
            names.add(node.name)
        elif isinstance(node, ast.Expr):
            names.add(_changed_name(node.value))
        elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            names.add(_root_name(node))
    # A comprehension's variables are local to it, so they define nothing in the module.
    loops = [node.target for node in ast.walk(statement) if isinstance(node, ast.comprehension)]
    return names - {node.id for loop in loops for node in ast.walk(loop) if isinstance(node, ast.Name)} - {""}


def _changed_name(call: ast.expr) -> str:
    """Returns the name of the object whose method the expression calls, or "" if it is not a method call."""
    method = call.func if isinstance(call, ast.Call) else call
    return _root_name(method) if isinstance(method, ast.Attribute) else ""


def _root_name(node: ast.expr) -> str:
    """Returns "a" for an expression such as `a.b[0].c`, or "" if the expression does not start with a name."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


@cache
def module_at(name: str, path: Path) -> Module | None:
    """Returns the parsed module, or None if its source cannot be read or parsed."""
    try:
        return Module(name, path)
    except (OSError, SyntaxError, ValueError):
        return None


def file_of(module: str) -> Path | None:
    """Returns the path of the module's Python source, or None if it has none.

    It imports nothing, so a module that a function imports only when it is called stays unloaded.
    """
    if module in sys.modules:
        found = getattr(sys.modules[module], "__file__", None)
    else:
        parent = module.rpartition(".")[0]
        parent_file = file_of(parent) if parent else None
        if parent and not (parent_file and parent_file.stem == "__init__"):
            return None
        spec = PathFinder.find_spec(module, [str(parent_file.parent)] if parent_file else None)
        found = spec.origin if spec else None
    return Path(found) if found and found.endswith(".py") else None


class ReachableCode:
    """Collects the top-level statements that some code depends on, by following the names that it uses."""

    def __init__(self, follows: Callable[[str, Path], bool]) -> None:
        """`follows` is given a module's name and path, and says whether to follow imports into that module."""
        self._follows = follows
        self._seen: set[tuple[Module, str, frozenset[str]]] = set()
        self.statements: list[ast.stmt] = []
        self.external_imports: set[Import] = set()
        """The imports that the statements use and that were not followed."""

    def add(self, module: Module, statement: ast.stmt) -> None:
        """Adds the statement, and everything that it depends on."""
        if statement in self.statements:
            return
        self.statements.append(statement)
        nodes = walk(statement)
        attributes = frozenset(node.attr for node in nodes if isinstance(node, ast.Attribute))
        for name in {node.id for node in nodes if isinstance(node, ast.Name)} - _local_names(statement):
            self._add_name(module, name, attributes)

    def _add_name(self, module: Module, name: str, attributes: frozenset[str]) -> None:
        """Adds the definitions and imports that give `name` its value in the module.

        `attributes` has every attribute name in the statement that uses the name, in case it is a whole module.
        """
        if (module, name, attributes) in self._seen:
            return
        self._seen.add((module, name, attributes))
        for statement in module.definitions.get(name, ()):
            self.add(module, statement)
        for imported in module.imports.get(name, ()):
            if not self._add_import(imported, attributes):
                self.external_imports.add(imported)
        for star_import in module.imports.get("*", ()):
            self._add_import(Import(star_import.module, name), attributes)

    def _add_import(self, imported: Import, attributes: frozenset[str]) -> bool:
        """Adds the definition of an imported name. Returns False if the import's module is not followed.

        If a whole module is imported, only its names that are among `attributes` are added.
        """
        path = file_of(imported.module)
        if not (path and self._follows(imported.module, path) and (module := module_at(imported.module, path))):
            return False
        for name in [imported.name] if imported.name else attributes:
            self._add_name(module, name, attributes)
            # The name may also be a submodule.
            self._add_import(Import(f"{imported.module}.{name}", None), attributes)
        return True


def _local_names(statement: ast.stmt) -> set[str]:
    """Returns the parameter names of a function, which hide the module's names inside it.

    Its other local variables are treated as uses of module names, which at worst adds a needless dependency.
    """
    if not isinstance(statement, ast.FunctionDef):
        return set()
    outer = [*statement.decorator_list, statement.args]
    used_outside = {node.id for part in outer for node in walk(part) if isinstance(node, ast.Name)}
    return {node.arg for node in ast.walk(statement.args) if isinstance(node, ast.arg)} - used_outside


def _significant_fields(node: ast.AST) -> Iterator[tuple[str, object]]:
    """Yields a node's fields, without those that cannot change a result or that differ between Python versions."""
    for field, value in ast.iter_fields(node):
        if field in ("ctx", "kind", "type_comment", "annotation", "returns", "type_params"):
            continue
        if isinstance(value, list):
            value = [item for item in value if not _has_no_effect(node, item)]
        if value is not None and value != []:
            yield field, value


def _has_no_effect(parent: ast.AST, node: object) -> bool:
    """Returns whether the node is a docstring, or the empty text that some Python versions put into an f-string."""
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    return isinstance(parent, ast.JoinedStr) and isinstance(node, ast.Constant) and node.value == ""


@cache
def walk(root: ast.AST) -> tuple[ast.AST, ...]:
    """Returns the node and all nodes below it, as `ast.walk` does, but skips annotations and docstrings."""
    nodes, pending = [], [root]
    while pending:
        nodes.append(node := pending.pop())
        values = (value if isinstance(value, list) else [value] for _, value in _significant_fields(node))
        pending += reversed([child for children in values for child in children if isinstance(child, ast.AST)])
    return tuple(nodes)


@cache
def canonical_text(statement: ast.stmt) -> str:
    """Returns the statement as text that does not depend on layout, comments or the version of Python.

    `ast.dump` would not do, because its output varies between versions.
    """
    return _text_of(statement)


def _text_of(node: object) -> str:
    if isinstance(node, ast.AST):
        fields = ",".join(f"{field}={_text_of(value)}" for field, value in _significant_fields(node))
        return f"{type(node).__name__}({fields})"
    return f"[{','.join(map(_text_of, node))}]" if isinstance(node, list) else ascii(node)
