"""Checks the views that plugins declare, and turns them into table specs. A view is a SQL query over other tables.

Whether a query is valid is known only to PostgreSQL, so `store.schema.view_queries` checks that.
"""

from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter

from lumen_etl.errors import PluginError
from lumen_etl.pipeline.plugins.validation import check_column_names, require
from lumen_etl.plugin.views import View
from lumen_etl.store.schema.columns import Column
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.store.schema.view_specs import ViewSpec


def resolve_views(views: Iterable[View], tables: Iterable[TableSpec]) -> dict[str, ViewSpec]:
    """Returns the views' table specs by name, each after those that it reads. Raises PluginError for an invalid one."""
    by_name, resolved = {view.name: view for view in views}, dict[str, ViewSpec]()
    readable = {spec.name: spec for spec in tables if spec.public}
    try:
        order = list(TopologicalSorter({name: by_name[name].of for name in sorted(by_name)}).static_order())
    except CycleError as cycle:
        raise PluginError(f"views read each other in a cycle: {' -> '.join(cycle.args[1])}") from None
    for name in (name for name in order if name in by_name):
        readable[name] = resolved[name] = _resolve(by_name[name], readable)
    return resolved


def _resolve(view: View, readable: Mapping[str, TableSpec]) -> ViewSpec:
    """Returns a view's table spec. It needs all that its sources need, so that it is wanted only where they are."""
    require(isinstance(view.sql, str) and view.sql.strip(), view.name, "a view needs a SQL query")
    require(isinstance(view.version, int) and view.version > 0, view.name, "a version is a whole number from 1")
    require(view.of, view.name, "`of` must name the tables that its query reads")
    for name in view.of:
        require(
            name in readable, view.name, f"it reads {name}, which is no table; the tables are {', '.join(readable)}"
        )
    require(all(isinstance(c, Column) for c in view.columns), view.name, 'columns are written like Text("name")')
    require(view.name not in readable, view.name, "that name is reserved")
    check_column_names(view.name, [column.name for column in view.columns])
    sources = [readable[name] for name in view.of]
    spec = ViewSpec(
        name=view.name,
        description=view.description,
        columns=view.columns,
        version=view.version,
        id_column=sources[0].id_column,
        key=view.key,
        latest_of=sources[0].latest_of or sources[0].name,
        needs_state=any(source.needs_state for source in sources),
        details=tuple(sorted({name for source in sources for name in source.details})),
        query=view.sql,
        sources=view.of,
    )
    known = {column.name for column in spec.stored_columns}
    require(view.key and known.issuperset(view.key), view.name, f"its key must be some of {', '.join(sorted(known))}")
    problem = f"the column {spec.id_column} is added to it; leave it out"
    require(spec.id_column not in known, view.name, problem)
    return spec
