"""Turns the plugins' declarations into table specs, and answers which tables are built from which.

A declaration is an append table, a latest table, a rollup or an extension. An append table gets rows from
events or storage changes, a latest table keeps the newest of those rows for each key, and an extension adds rows to
another plugin's append table. Building order puts each table after those that it is built from.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError, PluginError
from lumen_etl.pipeline.plugins import validation
from lumen_etl.pipeline.plugins.discovery import load_plugins
from lumen_etl.pipeline.plugins.fingerprints import fingerprint_of
from lumen_etl.pipeline.plugins.rollups import resolve_rollup
from lumen_etl.pipeline.plugins.view_catalog import resolve_views
from lumen_etl.pipeline.raw_inputs import DETAIL_INPUTS, OPERATION_INPUTS, RAW_INPUTS, optional_details
from lumen_etl.plugin.rollups import Rollup
from lumen_etl.plugin.tables import AppendTable, Extension, LatestTable, Rule, SeedRule
from lumen_etl.plugin.views import View
from lumen_etl.store.rollups.aggregation import Aggregator
from lumen_etl.store.rollups.event_counts import EVENT_COUNTER
from lumen_etl.store.schema.tables import ENTRY_DETAILS, EVENTS, RAW_TABLES, Seeding, TableSpec


@dataclass(frozen=True)
class PluginTable:
    """An append table with everything that is needed to build it."""

    declared: AppendTable
    spec: TableSpec
    upstream: tuple[str, ...]
    """The names of the plugin tables that its function takes as input."""
    rules: tuple[Rule, ...]
    """Its own function, if that takes input, and its extensions. If several make rows of an event, the first wins."""
    raw_inputs: frozenset[str]
    """The names of the raw inputs that it is built from, directly or through other tables."""

    @property
    def mixes_contracts(self) -> bool:
        """Whether its rows are shared between contract filters, and yet depend on rows that only one filter keeps.

        Such a table must be built for all of a ledger's stored contracts at once.
        """
        return self.spec.spans_contracts and not all(RAW_INPUTS[name].table.spans_contracts for name in self.raw_inputs)


class Catalog:
    """A valid set of plugin tables."""

    def __init__(
        self,
        declarations: Iterable[AppendTable | LatestTable | Rollup | View | Extension],
        settings: Settings | None = None,
    ) -> None:
        """Checks the declarations, and raises PluginError if one is invalid or two conflict.

        A table's version includes the settings that its code reads. Without `settings`, the defaults are assumed.
        """
        self._declarations = declarations = list(declarations)
        self._settings = settings
        tables = [item for item in declarations if not isinstance(item, Extension)]
        extensions = sorted((item for item in declarations if isinstance(item, Extension)), key=lambda e: e.name)
        validation.check_names(tables, extensions)
        seed_rules = [rule for rule in extensions if isinstance(rule, SeedRule)]
        extensions = [rule for rule in extensions if not isinstance(rule, SeedRule)]
        appends = {table.name: table for table in tables if isinstance(table, AppendTable)}
        validation.check_appends(appends, extensions)
        upstream = {
            name: [other for other in table.inputs if other in appends and other not in optional_details(table)]
            for name, table in appends.items()
        }
        try:
            order = list(TopologicalSorter(dict(sorted(upstream.items()))).static_order())
        except CycleError as cycle:
            raise PluginError(f"tables depend on each other in a cycle: {' -> '.join(cycle.args[1])}") from None
        self.appends: dict[str, PluginTable] = {}
        """The append tables by name, in building order."""
        for name in order:
            self.appends[name] = self._resolve(appends[name], upstream[name], [e for e in extensions if e.of == name])
        latests = {table.name: table for table in tables if isinstance(table, LatestTable)}
        for table in latests.values():
            validation.check_latest(table, self.appends)
        validation.check_seed_rules(seed_rules, latests)
        self.seeders = {name: tuple(rule for rule in seed_rules if rule.of == name) for name in latests}
        """The `seeds` functions of each latest table, by its name."""
        self.unconfirmed_seeding = {n for n, t in latests.items() if t.snapshot is None and self._is_of_entries(t)}
        """The latest tables that a snapshot seeds only if their functions turn out to suit it."""
        self.self_seeding = self.unconfirmed_seeding | {name for name, table in latests.items() if table.snapshot}
        """The latest tables that a snapshot seeds by running their append tables' functions."""
        self.latests = {name: self._resolve_latest(table) for name, table in latests.items()}
        """The table specs of the latest tables, by name."""
        validation.check_lookups(appends.values(), self.latests)
        sources = {spec.name: spec for spec in (*RAW_TABLES, *(t.spec for t in self.appends.values())) if spec.public}
        rollups = [resolve_rollup(table, sources) for table in tables if isinstance(table, Rollup)]
        self.rollups: dict[str, Aggregator] = {each.spec.name: each for each in (EVENT_COUNTER, *rollups)}
        """The rollups by name, including the hidden one behind the API's `stats`."""
        self.views = resolve_views((table for table in tables if isinstance(table, View)), self.specs)
        """The table specs of the views by name, each after those that it reads. They are not among `specs`."""

    def configured(self, settings: Settings) -> "Catalog":
        """Returns a catalog of the same tables, at the versions that these settings give them."""
        return Catalog(self._declarations, settings)

    @property
    def specs(self) -> list[TableSpec]:
        """The table specs of all tables, the raw ones included, in an order in which they can be created.

        A table with lookup columns comes last, because its view refers to the latest tables that it looks up.
        """
        # A plugin's table keeps its name if a detail table has the same one.
        taken = {*self.appends, *self.latests, *self.rollups}
        raw = [spec for spec in RAW_TABLES if spec.name not in taken]
        specs = [*raw, *(table.spec for table in self.appends.values()), *self.latests.values()]
        specs += [each.spec for each in self.rollups.values()]
        return sorted(specs, key=lambda spec: bool(spec.looked_up_tables))

    @property
    def everything(self) -> frozenset[str]:
        """The names for a job that writes every table: the append tables, and `events` for the raw tables."""
        return frozenset({EVENTS.name, *self.appends})

    def select(self, names: Iterable[str]) -> frozenset[str]:
        """Returns the names for a job that writes these tables, with a latest table or rollup replaced by its source.

        Raises ConfigError for an unknown name.
        """
        known = {spec.name: EVENTS.name for spec in RAW_TABLES if spec.public} | {name: name for name in self.appends}
        known |= {name: spec.latest_of for name, spec in self.latests.items() if spec.latest_of}
        known |= {name: known[each.source.name] for name, each in self.rollups.items() if each.spec.public}
        names = self.without_views(names)
        if unknown := set(names) - known.keys():
            listed = ", ".join([*known, *self.views])
            raise ConfigError(f"there is no table {', '.join(sorted(unknown))}; the tables are {listed}")
        return frozenset(known[name] for name in names)

    def without_views(self, names: Iterable[str]) -> list[str]:
        """Returns the names, with each view replaced by the stored tables that it reads."""
        expanded = (self.without_views(self.views[name].sources) if name in self.views else [name] for name in names)
        return list(dict.fromkeys(name for group in expanded for name in group))

    def needed_for(self, names: Iterable[str]) -> list[PluginTable]:
        """Returns these append tables and all that they are built from, in building order. Other names are ignored."""
        needed = set(names)
        for name, table in reversed(self.appends.items()):
            if name in needed:
                needed.update(table.upstream)
        return [table for name, table in self.appends.items() if name in needed]

    def stored_inputs(self, name: str) -> list[TableSpec]:
        """Returns the raw tables from which a rebuild of this append table gives the same rows as a source does."""
        inputs = {used for table in self.needed_for([name]) for rule in table.rules for used in rule.inputs}
        contexts = [raw.context for used, raw in OPERATION_INPUTS.items() if used in inputs and raw.context]
        return [EVENTS, *(RAW_INPUTS[used].table for used in self.appends[name].raw_inputs), *contexts]

    def rollups_of(self, specs: Sequence[TableSpec]) -> list[Aggregator]:
        """Returns the rollups for a write of these tables: those whose sources are among them."""
        rollups = [each for each in self.rollups.values() if each.source in specs]
        absent = [frozenset(table.spec.name for table in each.inputs if table.spec not in specs) for each in rollups]
        return [replace(each, absent=names) if names else each for each, names in zip(rollups, absent, strict=True)]

    def dependants(self, names: Iterable[str]) -> frozenset[str]:
        """Returns the names of these append tables and of all that are built from them."""
        names = set(names)
        return frozenset(name for name in self.appends if names & {t.spec.name for t in self.needed_for([name])})

    def _resolve(self, table: AppendTable, upstream: list[str], extensions: list[Extension]) -> PluginTable:
        """Builds an append table's table spec. Its upstream tables must have been resolved already.

        The table inherits their versions, settings and fingerprints, so that a change to one makes it stale too.
        """
        parents = [self.appends[name].spec for name in upstream]
        row_inputs = {name: raw.table for name, raw in RAW_INPUTS.items()} | {p.name: p for p in parents}
        # The first required input that has rows decides which id this table's rows carry. A table whose function takes
        # no input gets all its rows from extensions, which take events.
        required = [name for name in table.inputs if name in row_inputs and name not in optional_details(table)]
        main_input = next((row_inputs[name] for name in required), None if table.inputs else EVENTS)
        rules = (*([table] if table.inputs else []), *extensions)
        inputs = {name for rule in rules for name in rule.inputs}
        uses_operations = table.needs_state and any(name in OPERATION_INPUTS for name in inputs)
        is_extensible = main_input == EVENTS or (main_input in parents and not (main_input and main_input.details))
        validation.require(is_extensible or not extensions, table.name, "only a table of events can be extended")
        needed = {name for rule in rules for name in rule.inputs if name not in optional_details(rule)} - set(upstream)
        details = (needed & DETAIL_INPUTS).union(*(parent.details for parent in parents))
        optional = set().union(*map(optional_details, rules), *(parent.optional_details for parent in parents))
        raw_inputs = frozenset(inputs & RAW_INPUTS.keys() - set(upstream)).union(
            (OPERATION_INPUTS[name].name for name in inputs & OPERATION_INPUTS.keys()),
            *(self.appends[name].raw_inputs for name in upstream),
        )
        versions = {(f"{table.name}.{e.name}", e.version) for e in extensions}.union(*(p.extensions for p in parents))
        if main_input is None:
            raise PluginError(f"table {table.name}: its function must take events, changes or another input of rows")
        by_function = {
            f"{table.name}.{rule.name}" if isinstance(rule, Extension) else table.name: fingerprint_of(rule)
            for rule in rules
        }
        settings = (
            {pair for fingerprint in by_function.values() for pair in fingerprint.values(self._settings)}
            if self._settings
            else set()
        )
        fingerprints = {(name, fingerprint.code) for name, fingerprint in by_function.items()}
        unreleased = {
            (name, fingerprint.code) for name, fingerprint in by_function.items() if not fingerprint.is_released
        }
        spec = TableSpec(
            name=table.name,
            description=table.description,
            columns=table.columns,
            version=table.version,
            upstream_versions=tuple(v for parent in parents for v in (parent.version, *parent.upstream_versions)),
            id_column=main_input.id_column,
            key=table.key,
            indexes=table.indexes,
            needs_state="changes" in inputs or bool(details) or uses_operations or any(p.needs_state for p in parents),
            public=not table.newest_per,
            lookups=table.lookups,
            fills=table.fills,
            extensions=tuple(sorted(versions)),
            settings=tuple(sorted(settings.union(*(parent.settings for parent in parents)))),
            unreleased=tuple(sorted(unreleased.union(*(parent.unreleased for parent in parents)))),
            fingerprints=tuple(sorted(fingerprints.union(*(parent.fingerprints for parent in parents)))),
            details=tuple(sorted(details)),
            optional_details=tuple(sorted(optional - details)),
        )
        validation.check_resolved(spec)
        return PluginTable(table, spec, tuple(upstream), rules, raw_inputs)

    def _is_of_entries(self, table: LatestTable) -> bool:
        """Returns whether a latest table needs nothing but changes to entries, which a snapshot can stand for."""
        append = self.appends[table.of.name]
        inputs = {name for needed in self.needed_for([table.of.name]) for rule in needed.rules for name in rule.inputs}
        required = append.raw_inputs.difference(append.spec.optional_details)
        return bool(required) and required <= {"changes", *ENTRY_DETAILS} and inputs.isdisjoint(OPERATION_INPUTS)

    def _resolve_latest(self, table: LatestTable) -> TableSpec:
        """Returns a latest table's table spec, which has the columns and version of its append table."""
        seeding = Seeding.PARTIAL if self.seeders[table.name] or table.name in self.self_seeding else Seeding.NONE
        if table.name in self.self_seeding and self._is_of_entries(table):
            seeding = Seeding.WHOLE
        base = self.appends[table.of.name].spec
        return replace(
            base,
            name=table.name,
            description=table.description,
            key=table.key,
            indexes=table.indexes,
            latest_of=base.name,
            public=True,
            total_of=table.total_of,
            seeding=seeding,
            seeders=tuple((rule.name, rule.version) for rule in self.seeders[table.name]),
        )


def load_catalog(folder: Path | None = None) -> Catalog:
    """Returns the catalog of the installed plugins and those in `folder` (PLUGINS_DIR). Raises if any is broken."""
    return Catalog(item for plugin in load_plugins(folder) for item in plugin.declarations)
