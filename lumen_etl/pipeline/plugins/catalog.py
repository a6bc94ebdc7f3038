"""The installed plugins' tables, checked and put in building order."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from lumen_etl.chain.addresses import is_contract
from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError, PluginError
from lumen_etl.pipeline.plugins.discovery import load_plugins
from lumen_etl.pipeline.plugins.fingerprints import fingerprint_of
from lumen_etl.plugin.tables import AppendTable, Extension, LatestTable, Rule
from lumen_etl.store.schema.columns import ORIGIN, Column
from lumen_etl.store.schema.tables import CHANGES, EVENTS, RAW_TABLES, SHARED_COLUMN_NAMES, TableSpec

INPUTS = ("events", "changes", "operation_events", "operation_changes", "network", "settings")

MAX_NAME_CHARS = 36
_NAME = re.compile(f"[a-z][a-z0-9_]{{0,{MAX_NAME_CHARS - 1}}}")
_ORIGIN_COLUMNS = {column.name for column in ORIGIN}
RESERVED_COLUMNS = SHARED_COLUMN_NAMES
RESERVED_COLUMNS |= {"tableoid", "xmin", "xmax", "cmin", "cmax", "ctid"}  # PostgreSQL's own.
_RESERVED_TABLES = {*INPUTS[:-1], *(spec.name for spec in RAW_TABLES)}


@dataclass(frozen=True)
class PluginTable:
    declared: AppendTable
    spec: TableSpec
    upstream: tuple[str, ...]
    rules: tuple[Rule, ...]
    """Its own function and its extensions. Where several make rows of one event, the first wins."""


class Catalog:
    def __init__(
        self, declarations: Iterable[AppendTable | LatestTable | Extension], settings: Settings | None = None
    ) -> None:
        """Without `settings`, the tables have the versions that go with the defaults."""
        self._declarations = declarations = list(declarations)
        self._settings = settings
        tables = [item for item in declarations if not isinstance(item, Extension)]
        extensions = sorted((item for item in declarations if isinstance(item, Extension)), key=lambda e: e.name)
        for (of, name), count in Counter((extension.of, extension.name) for extension in extensions).items():
            _require(count == 1, of, f"two of its extensions are named {name}; rename one")
        for name, count in Counter(table.name for table in tables).items():
            _require(count == 1, name, "two plugins declare it; rename one")
            _require(_NAME.fullmatch(name), name, "a name is up to 36 of a-z, 0-9 and _, and starts with a letter")
            _require(name not in _RESERVED_TABLES, name, "that name is reserved")
        appends = {table.name: table for table in tables if isinstance(table, AppendTable)}
        for table in appends.values():
            _check_append(table, appends)
        for extension in extensions:
            _check_extension(extension, appends)
        upstream = {name: [given for given in table.inputs if given in appends] for name, table in appends.items()}
        try:
            order = list(TopologicalSorter(dict(sorted(upstream.items()))).static_order())
        except CycleError as cycle:
            raise PluginError(f"tables depend on each other in a cycle: {' -> '.join(cycle.args[1])}") from None
        self.appends: dict[str, PluginTable] = {}
        for name in order:
            self.appends[name] = self._resolve(appends[name], upstream[name], [e for e in extensions if e.of == name])
        self.latests = {table.name: self._resolve_latest(table) for table in tables if isinstance(table, LatestTable)}
        for table in appends.values():
            for lookup in table.lookups:
                within = self.latests.get(lookup.within)
                problem = f"{lookup.name} needs {lookup.within} to be a registered latest table with a one-column key"
                _require(within and len(within.key) == 1 and not within.lookups, table.name, problem)

    def configured(self, settings: Settings) -> "Catalog":
        """The same tables, at the versions that these settings give them."""
        return Catalog(self._declarations, settings)

    @property
    def specs(self) -> list[TableSpec]:
        """Each after those that its definition in the database refers to."""
        specs = [*RAW_TABLES, *(table.spec for table in self.appends.values()), *self.latests.values()]
        return sorted(specs, key=lambda spec: bool(spec.lookups))

    @property
    def everything(self) -> frozenset[str]:
        """The tables of a job that writes them all."""
        return frozenset({EVENTS.name, *self.appends})

    def select(self, names: Iterable[str]) -> frozenset[str]:
        """The tables to write in order to get these. A latest table comes with its append table."""
        known = {EVENTS.name: EVENTS.name} | {name: name for name in self.appends}
        known |= {name: spec.latest_of for name, spec in self.latests.items() if spec.latest_of}
        if unknown := set(names) - known.keys():
            raise ConfigError(f"there is no table {', '.join(sorted(unknown))}; the tables are {', '.join(known)}")
        return frozenset(known[name] for name in names)

    def needed_for(self, names: Iterable[str]) -> list[PluginTable]:
        """These append tables and all that they are built from, in building order."""
        needed = set(names)
        for name, table in reversed(self.appends.items()):
            if name in needed:
                needed.update(table.upstream)
        return [table for name, table in self.appends.items() if name in needed]

    def dependants(self, names: Iterable[str]) -> frozenset[str]:
        """These append tables and all that are built from them."""
        names = set(names)
        return frozenset(name for name in self.appends if names & {t.spec.name for t in self.needed_for([name])})

    def _resolve(self, table: AppendTable, upstream: list[str], extensions: list[Extension]) -> PluginTable:
        parents = [self.appends[name].spec for name in upstream]
        anchors = {"events": EVENTS, "changes": CHANGES} | {parent.name: parent for parent in parents}
        anchor = next((anchors[name] for name in table.inputs if name in anchors), None if table.inputs else EVENTS)
        rules = (*([table] if table.inputs else []), *extensions)
        inputs = {name for rule in rules for name in rule.inputs}
        uses_operations = table.needs_state and any(name.startswith("operation_") for name in inputs)
        _require(anchor != CHANGES or not extensions, table.name, "only a table of events can be extended")
        versions = {(f"{table.name}.{e.name}", e.version) for e in extensions}.union(*(p.extensions for p in parents))
        if anchor is None:
            raise PluginError(f"table {table.name}: its function must take events, changes or another table")
        code = {
            f"{table.name}.{rule.name}" if isinstance(rule, Extension) else table.name: fingerprint_of(rule)
            for rule in rules
        }
        settings = {pair for own in code.values() for pair in own.values(self._settings)} if self._settings else set()
        fingerprints = {(name, own.code) for name, own in code.items()}
        unreleased = {(name, own.code) for name, own in code.items() if not own.is_released}
        spec = TableSpec(
            name=table.name,
            description=table.description,
            columns=table.columns,
            version=table.version,
            upstream_versions=tuple(v for parent in parents for v in (parent.version, *parent.upstream_versions)),
            id_column=anchor.id_column,
            key=table.key,
            indexes=table.indexes,
            needs_state="changes" in inputs or uses_operations or any(p.needs_state for p in parents),
            public=not table.newest_per,
            lookups=table.lookups,
            extensions=tuple(sorted(versions)),
            settings=tuple(sorted(settings.union(*(parent.settings for parent in parents)))),
            unreleased=tuple(sorted(unreleased.union(*(parent.unreleased for parent in parents)))),
            fingerprints=tuple(sorted(fingerprints.union(*(parent.fingerprints for parent in parents)))),
        )
        return PluginTable(table, spec, tuple(upstream), rules)

    def _resolve_latest(self, table: LatestTable) -> TableSpec:
        _require(table.of.name in self.appends, table.name, f"{table.of.name} is not registered")
        _require(table.key, table.name, "a latest table needs a key")
        _check_references(table, table.of.columns)
        thinned_by = table.of.newest_per
        _require(thinned_by in ((), table.key), table.name, f"its key must be the `newest_per` of {table.of.name}")
        base = self.appends[table.of.name].spec
        return replace(
            base,
            name=table.name,
            description=table.description,
            key=table.key,
            indexes=table.indexes,
            latest_of=base.name,
            public=True,
        )


def _require(condition: object, table: str, problem: str) -> None:
    if not condition:
        raise PluginError(f"table {table}: {problem}")


def _check_append(table: AppendTable, appends: dict[str, AppendTable]) -> None:
    _require(all(isinstance(c, Column) for c in table.columns), table.name, 'columns are written like Text("name")')
    for name, count in Counter([c.name for c in table.columns] + [lookup.name for lookup in table.lookups]).items():
        _require(count == 1, table.name, f"the column {name} is declared twice")
        _require(_NAME.fullmatch(name), table.name, f"the column name {name!r} is not up to 36 of a-z, 0-9 and _")
        _require(name not in RESERVED_COLUMNS, table.name, f"the column {name} is added to every table; leave it out")
    _check_rule(table, table.name, [*INPUTS, *(name for name, other in appends.items() if not other.newest_per)])
    _check_references(table, table.columns)


def _check_references(table: AppendTable | LatestTable, columns: Iterable[Column]) -> None:
    known = _ORIGIN_COLUMNS | {column.name for column in columns}
    others = [*table.newest_per, *(lookup.by for lookup in table.lookups)] if isinstance(table, AppendTable) else []
    for name in (*table.key, *others, *(name for index in table.indexes for name in index)):
        _require(name in known, table.name, f"its key or an index names {name}, which is not one of its columns")
    _require(all(table.indexes), table.name, "an index needs a column")


def _check_extension(extension: Extension, appends: dict[str, AppendTable]) -> None:
    label = f"{extension.of}, extension {extension.name}"
    _require(extension.of in appends, label, f"there is no such append table; the tables are {', '.join(appends)}")
    _require("events" in extension.inputs, label, "its function must take events")
    _check_rule(extension, label, [name for name in INPUTS if name != "changes"])


def _check_rule(rule: Rule, label: str, inputs: list[str]) -> None:
    _require(isinstance(rule.version, int) and rule.version > 0, label, "a version is a whole number from 1")
    for contract in rule.contracts:
        _require(is_contract(contract), label, f"{contract!r} is not a contract address")
    for name in rule.inputs:
        _require(name in inputs, label, f"there is no input {name}; the inputs are {', '.join(inputs)}")


def load_catalog(folder: Path | None = None) -> Catalog:
    """`folder` is PLUGINS_DIR."""
    return Catalog(item for plugin in load_plugins(folder) for item in plugin.declarations)
