"""The installed plugins' tables, checked and put in building order."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from importlib.metadata import entry_points

import pluggy

from lumen_etl import hookspecs
from lumen_etl.addresses import is_contract
from lumen_etl.errors import ConfigError, PluginError
from lumen_etl.plugin.tables import AppendTable, LatestTable
from lumen_etl.store.tables import CHANGES, EVENTS, ORIGIN, RAW_TABLES, Column, TableSpec

INPUTS = ("events", "changes", "operation_events", "operation_changes", "network")

_STATE_INPUTS = {"changes", "operation_events", "operation_changes"}
_NAME = re.compile(r"[a-z][a-z0-9_]{0,35}")
_ORIGIN_COLUMNS = {column.name for column in ORIGIN}
_RESERVED_COLUMNS = _ORIGIN_COLUMNS | {"event_id", "change_id", "digest", "created_at"}
_RESERVED_COLUMNS |= {"tableoid", "xmin", "xmax", "cmin", "cmax", "ctid"}  # PostgreSQL's own.
_RESERVED_TABLES = {*INPUTS, *(spec.name for spec in RAW_TABLES)}


@dataclass(frozen=True)
class PluginTable:
    declared: AppendTable
    spec: TableSpec
    upstream: tuple[str, ...]


class Catalog:
    def __init__(self, tables: Iterable[AppendTable | LatestTable]) -> None:
        tables = list(tables)
        for name, count in Counter(table.name for table in tables).items():
            _require(count == 1, name, "two plugins declare it; rename one")
            _require(_NAME.fullmatch(name), name, "a name is up to 36 of a-z, 0-9 and _, and starts with a letter")
            _require(name not in _RESERVED_TABLES, name, "that name is reserved")
        appends = {table.name: table for table in tables if isinstance(table, AppendTable)}
        for table in appends.values():
            _check_append(table, appends)
        upstream = {name: [given for given in table.inputs if given in appends] for name, table in appends.items()}
        try:
            order = list(TopologicalSorter(dict(sorted(upstream.items()))).static_order())
        except CycleError as cycle:
            raise PluginError(f"tables depend on each other in a cycle: {' -> '.join(cycle.args[1])}") from None
        self.appends: dict[str, PluginTable] = {}
        for name in order:
            self.appends[name] = self._resolve(appends[name], upstream[name])
        self.latests = {table.name: self._resolve_latest(table) for table in tables if isinstance(table, LatestTable)}

    @property
    def specs(self) -> list[TableSpec]:
        return [*RAW_TABLES, *(table.spec for table in self.appends.values()), *self.latests.values()]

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

    def _resolve(self, table: AppendTable, upstream: list[str]) -> PluginTable:
        parents = [self.appends[name].spec for name in upstream]
        anchors = {"events": EVENTS, "changes": CHANGES} | {parent.name: parent for parent in parents}
        anchor = next((anchors[name] for name in table.inputs if name in anchors), None)
        if anchor is None:
            raise PluginError(f"table {table.name}: its function must take events, changes or another table")
        spec = TableSpec(
            name=table.name,
            description=table.description,
            columns=table.columns,
            version=table.version,
            upstream_versions=tuple(v for parent in parents for v in (parent.version, *parent.upstream_versions)),
            id_column=anchor.id_column,
            key=table.key,
            indexes=table.indexes,
            needs_state=bool(_STATE_INPUTS.intersection(table.inputs)) or any(p.needs_state for p in parents),
        )
        return PluginTable(table, spec, tuple(upstream))

    def _resolve_latest(self, table: LatestTable) -> TableSpec:
        _require(table.of.name in self.appends, table.name, f"{table.of.name} is not registered")
        _require(table.key, table.name, "a latest table needs a key")
        _check_references(table, table.of.columns)
        base = self.appends[table.of.name].spec
        return replace(
            base,
            name=table.name,
            description=table.description,
            key=table.key,
            indexes=table.indexes,
            latest_of=base.name,
        )


def _require(condition: object, table: str, problem: str) -> None:
    if not condition:
        raise PluginError(f"table {table}: {problem}")


def _check_append(table: AppendTable, appends: dict[str, AppendTable]) -> None:
    _require(isinstance(table.version, int) and table.version > 0, table.name, "a version is a whole number from 1")
    _require(all(isinstance(c, Column) for c in table.columns), table.name, 'columns are written like Text("name")')
    for name, count in Counter(column.name for column in table.columns).items():
        _require(count == 1, table.name, f"the column {name} is declared twice")
        _require(_NAME.fullmatch(name), table.name, f"the column name {name!r} is not up to 36 of a-z, 0-9 and _")
        _require(name not in _RESERVED_COLUMNS, table.name, f"the column {name} is added to every table; leave it out")
    for contract in table.contracts:
        _require(is_contract(contract), table.name, f"{contract!r} is not a contract address")
    for name in table.inputs:
        known = ", ".join([*INPUTS, *appends])
        _require(name in INPUTS or name in appends, table.name, f"there is no input {name}; the inputs are {known}")
    _check_references(table, table.columns)


def _check_references(table: AppendTable | LatestTable, columns: Iterable[Column]) -> None:
    known = _ORIGIN_COLUMNS | {column.name for column in columns}
    for name in (*table.key, *(name for index in table.indexes for name in index)):
        _require(name in known, table.name, f"its key or an index names {name}, which is not one of its columns")
    _require(all(table.indexes), table.name, "an index needs a column")


def installed_plugins() -> dict[str, list[AppendTable | LatestTable]]:
    """Each plugin's tables, by the plugin's name."""
    manager = pluggy.PluginManager(hookspecs.PROJECT)
    manager.add_hookspecs(hookspecs)
    plugins = {}
    for entry in sorted(entry_points(group=hookspecs.PROJECT), key=lambda entry: entry.name):
        try:
            others = manager.get_plugins()
            manager.register(entry.load(), entry.name)
            manager.check_pending()
            results = manager.subset_hook_caller("register_tables", others)()
            plugins[entry.name] = [table for tables in results for table in tables]
        except Exception as error:
            raise PluginError(f"the plugin {entry.name} ({entry.value}) did not load: {error!r}") from error
        if not all(isinstance(table, AppendTable | LatestTable) for table in plugins[entry.name]):
            raise PluginError(f"register_tables of the plugin {entry.name} must return what @table and latest() make")
    return plugins


def load_catalog() -> Catalog:
    return Catalog(table for tables in installed_plugins().values() for table in tables)
