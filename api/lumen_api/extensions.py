"""Collects what the installed plugins add to the API through the hook `extend_api`."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self, TypeVar

from lumen_etl.errors import PluginError
from lumen_etl.pipeline.plugins.discovery import Plugin
from lumen_etl.plugin.api import ApiExtension, FilterRules
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.store.schema.view_specs import ViewSpec

E = TypeVar("E")

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class _SpecWithRules(TableSpec):
    """A table spec that carries its plugin's filter rules to the code that parses filters. It is never stored."""

    filter_rules: FilterRules


def filter_rules_of(spec: TableSpec) -> FilterRules:
    """Returns the rules that `Extensions.with_filter_rules` gave the table spec, which may be empty."""
    return spec.filter_rules if isinstance(spec, _SpecWithRules) else FilterRules(spec.name)


class Extensions:
    """The API extensions of all plugins, in the order in which the plugins were loaded."""

    def __init__(self, extensions: Iterable[tuple[str, ApiExtension]] = ()) -> None:
        """Takes pairs of a plugin's name and one of its extensions."""
        self._by_kind: dict[type, list[tuple[str, Any]]] = defaultdict(list)
        for plugin, extension in extensions:
            self._by_kind[type(extension)].append((plugin, extension))
        self._filter_rules = {rules.table: rules for rules in self.of_kind(FilterRules)}

    @classmethod
    def load(cls, plugins: Sequence[Plugin]) -> Self:
        """Calls each plugin's hook. If one fails, this logs why and leaves that plugin's extensions out."""
        found: list[tuple[str, ApiExtension]] = []
        for plugin in plugins:
            try:
                found += [(plugin.name, extension) for extension in extensions_of(plugin)]
            except Exception as error:
                _log.error("extend_api of the plugin %s failed, so it adds nothing to the API: %r", plugin.name, error)
        return cls(found)

    def with_plugins(self, kind: type[E]) -> list[tuple[str, E]]:
        """Returns the extensions of one class, each after the name of its plugin."""
        return self._by_kind.get(kind, [])

    def of_kind(self, kind: type[E]) -> list[E]:
        return [extension for _, extension in self.with_plugins(kind)]

    def with_filter_rules(self, spec: TableSpec) -> TableSpec:
        """Returns the table spec with its plugin's filter rules attached. A latest table has its append table's."""
        if isinstance(spec, ViewSpec):
            return spec
        if (rules := self._filter_rules.get(spec.name if spec.rollup else spec.latest_of or spec.name)) is None:
            return spec
        return _SpecWithRules(**{field.name: getattr(spec, field.name) for field in fields(spec)}, filter_rules=rules)


def extensions_of(plugin: Plugin) -> list[ApiExtension]:
    """Calls the plugin's hook `extend_api`. Raises whatever that raises, or TypeError if it returns something else."""
    extensions = [extension for returned in plugin.hooks.extend_api() for extension in returned]
    for extension in extensions:
        if not isinstance(extension, ApiExtension):
            raise TypeError(f"it returned {extension!r}, which is not one of the extensions in lumen_etl.plugin.api")
    return extensions


def by_name(
    what: str, extensions: Iterable[tuple[str, E]], name_of: Callable[[E], str], taken: Iterable[str] = ()
) -> dict[str, E]:
    """Returns the extensions by name. Raises PluginError if two share a name, or if one's name is among `taken`.

    `extensions` are pairs of a plugin's name and an extension, and `what` says what they are in the message.
    """
    named: dict[str, E] = {}
    reserved = set(taken)
    for plugin, extension in extensions:
        if (name := name_of(extension)) in named or name in reserved:
            raise PluginError(f"the {what} {name} of the plugin {plugin} is taken already; choose another name")
        named[name] = extension
    return named
