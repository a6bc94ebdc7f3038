"""Turns the tables that `--table` names into a job. Such a job reads those tables' inputs, and does not store them.

An append table gets rows from ledgers, and a latest table keeps the newest of those rows for each key.
"""

from collections.abc import Collection

from lumen_etl.errors import ConfigError
from lumen_etl.pipeline.plan import Job
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.sources.choice import Sources
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.schema.tables import CHANGE_CONTEXT, CHANGES, EVENT_CONTEXT, EVENTS, TableSpec


def with_companions(catalog: Catalog, names: Collection[str]) -> list[TableSpec]:
    """Returns the append tables to store for these public tables. Raises ConfigError for an unknown name.

    A latest table stands for its append table, and a view for the tables that it reads.
    The tables that reading one of them looks up come along, as `pools`
    does for the column `verified` of `swaps`.
    """
    names, specs = catalog.without_views(names), {spec.name: spec for spec in catalog.specs}
    public = [name for name, spec in specs.items() if spec.public]
    if unknown := set(names).difference(public):
        raise ConfigError(f"there is no table {', '.join(sorted(unknown))}; the tables are {', '.join(sorted(public))}")
    stored: dict[str, TableSpec] = {}
    pending = list(names)
    if {EVENTS.name, CHANGES.name} <= set(names):  # With these, plugins that read whole operations can be rebuilt.
        pending += EVENT_CONTEXT.name, CHANGE_CONTEXT.name
    while pending:
        spec = specs[pending.pop()]
        pending += spec.rollup.joined if spec.rollup else ()
        if (append := specs[spec.latest_of or spec.name]).name not in stored:
            stored[append.name] = append
            pending += append.looked_up_tables
    return list(stored.values())


def job_for(catalog: Catalog, sources: Sources, scope: Scope, names: Collection[str], *, force: bool = False) -> Job:
    """Returns the job that stores the scope in the named tables, or in every table if none is named."""
    if not names:
        return Job(scope, catalog.everything, sources.gives_state, force)
    specs, names = with_companions(catalog, names), catalog.without_views(names)
    # Naming a table that `getEvents` cannot fill is asking for whole ledgers.
    with_state = sources.gives_state or any(spec.needs_state for spec in catalog.specs if spec.name in names)
    tables = frozenset(spec.name for spec in specs if with_state or not spec.needs_state)
    return Job(scope, tables, with_state, force, with_inputs=False)
