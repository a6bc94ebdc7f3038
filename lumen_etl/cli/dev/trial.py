"""Tries a snapshot of the plugins before anything runs it: loads it, builds its API, and shows its row diff.

A trial writes nothing. It returns its errors as text, and each names a file and a line where it can.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from types import CodeType

from psycopg import sql

from lumen_api.app import create_app
from lumen_api.extensions import extensions_of
from lumen_etl.chain.ranges import FIRST_LEDGER, Ranges, Span
from lumen_etl.cli.row_diffs import format_preview
from lumen_etl.cli.supervisor import log
from lumen_etl.errors import PluginError
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plugins.discovery import describe_error
from lumen_etl.pipeline.plugins.installation import Installation
from lumen_etl.pipeline.transform.preview import preview
from lumen_etl.pipeline.transform.view_preview import preview_view
from lumen_etl.plugin.tables import Rule
from lumen_etl.store.coverage.records import read_coverage
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.schema.alterations import check_dependents
from lumen_etl.store.schema.compatibility import check_replacement
from lumen_etl.store.schema.ddl import physical
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.store.schema.tables import EVENTS, TableSpec
from lumen_etl.store.schema.view_declarations import declared_with_views

_RECENT_EVENTS, _MAX_RECENT_LEDGERS = 20_000, 10_000
_EXAMPLES = 3
_HOOKS = ("register_tables", "extend_tables", "extend_api", "register_routes")


def recent_ledgers(connection: Connection) -> Span | None:
    """Returns the newest stored ledgers, as many as can be rebuilt in a moment, or None if none are stored."""
    if not (stored := list(read_coverage(connection, EVENTS.name).stored_for_any)):
        return None
    last = stored[-1].last
    first = max(last - _MAX_RECENT_LEDGERS + 1, FIRST_LEDGER)
    query = sql.SQL("select ledger from {} where ledger between %s and %s order by ledger desc offset %s limit 1")
    return Span(scalar(connection, query.format(physical(EVENTS.name)), [first, last, _RECENT_EVENTS]) or first, last)


def syntax_errors(files: Mapping[str, bytes]) -> Iterator[str]:
    """Yields an error for each Python file that does not compile. A plugin may import a helper only when it runs."""
    for path, source in files.items():
        try:
            if path.endswith(".py"):
                compile(source, path, "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            line = getattr(error, "lineno", None) or source[: source.find(b"\0")].count(b"\n") + 1
            yield f"{type(error).__name__}: {getattr(error, 'msg', error)} ({path}, line {line})"


def removed_extensions(spec: TableSpec, stored: TableSpec, running: Mapping[str, TableSpec]) -> bool:
    """Returns whether the table has lost extensions, all of which were loaded before this save.

    `stored` is the table spec in the database, and `running` has those of the code before this save. An extension that
    `dev` has never seen may only be missing from PLUGINS_DIR, so its rows are not given up.
    """
    missing = dict(stored.extensions).keys() - dict(spec.extensions).keys()
    return bool(missing) and spec.name in running and missing <= dict(running[spec.name].extensions).keys()


def is_draft(spec: TableSpec, stored: TableSpec) -> bool:
    """Returns whether the table has code that is being edited, so that its columns may change without a version."""
    return bool(spec.unreleased or stored.unreleased)


@dataclass(frozen=True)
class Trial:
    """The checks of a snapshot whose plugins have been loaded into the pipeline."""

    pipeline: Pipeline
    installation: Installation
    running: Mapping[str, TableSpec]
    """The table specs of the code that the services run, by name. It is empty when `dev` starts."""

    def api_errors(self) -> list[str]:
        """Builds the API as a worker would, and returns what is wrong with the plugins' routes and pages."""
        try:
            for plugin in self.installation.plugins:
                extensions_of(plugin)  # The API itself would only log this failure, and go on without the routes.
        except (Exception, SystemExit) as error:
            return [self.with_place(f"extend_api of the plugin {plugin.name} failed: {describe_error(error)}")]
        try:
            app = create_app(self.pipeline.settings, self.pipeline.database, self.installation.catalog)
        except PluginError as error:
            cause = f"; {describe_error(error.__cause__)}" if error.__cause__ else ""
            return [self.with_place(f"{error}{cause}")]
        with closing(app.extensions["lumen"]):
            return []

    def table_errors(self, recent: Span | None) -> list[str]:
        """Shows how each edited table's rows change in the recent ledgers, and returns the errors of any that fail."""
        connection, catalog = self.pipeline.connect(), self.pipeline.catalog
        declared, errors = declared_tables(connection), []
        for spec in catalog.specs:
            stored = declared.get(spec.name)
            if (
                spec == (self.running or declared).get(spec.name)
                or (spec.latest_of or spec.name) not in catalog.appends
            ):
                continue
            try:
                if stored and self.running:  # At the start, a table that cannot change is only held back.
                    self._check_change(spec, stored)
                if recent and not spec.latest_of:
                    self._show_diff(spec, recent)
            except PluginError as error:
                errors.append(self.with_place(str(error)))
        return list(dict.fromkeys(errors))

    def view_errors(self, recent: Span | None) -> list[str]:
        """Shows how each edited view's rows change in the recent ledgers, and returns the errors of any that fail.

        A view can be tried only if the database has its sources as they are now. The others report when they are made.
        """
        connection, catalog = self.pipeline.connect(), self.pipeline.catalog
        declared, errors = declared_with_views(connection), []
        unchanged = {spec.name for spec in (*catalog.specs, *catalog.views.values()) if declared.get(spec.name) == spec}
        for view in catalog.views.values():
            if recent and view.name not in unchanged and unchanged.issuperset(view.sources):
                try:
                    for line in format_preview(view.name, preview_view(connection, view, recent, _EXAMPLES)):
                        log("dev", line)
                except PluginError as error:
                    errors.append(self.with_place(str(error)))
        return errors

    def _check_change(self, spec: TableSpec, stored: TableSpec) -> None:
        """Raises PluginError if the database would refuse to change the table from `stored` to `spec`."""
        if removed_extensions(spec, stored, self.running):
            stored = replace(stored, extensions=())
        check_replacement(spec, stored, may_override=True, is_draft=is_draft(spec, stored))
        check_dependents(self.pipeline.connection, spec, stored)

    def _show_diff(self, spec: TableSpec, recent: Span) -> None:
        pipeline = self.pipeline
        if read_coverage(pipeline.connection, spec.raw_table).stored_for_any & Ranges([recent]):
            found = preview(pipeline.database, pipeline.constants, pipeline.catalog, spec.name, recent, _EXAMPLES)
            # A hidden table keeps only some of its rows, so a comparison would mislead.
            for line in format_preview(spec.name, found) if spec.public else ():
                log("dev", line)

    def with_place(self, error: str) -> str:
        """Returns the error with a file and a line. If it has none, they are those of the first thing that it names."""
        if re.search(r", line \d+\)", error):
            return error
        named = [
            (found.start(), code)
            for name, code in self._named_code()
            if (found := re.search(rf"(?<![^\W_]){re.escape(name)}\b", error))
        ]
        if not named:
            return error
        code = min(named, key=lambda pair: pair[0])[1]
        return f"{error} ({code.co_filename}, line {code.co_firstlineno})"

    def _named_code(self) -> Iterator[tuple[str, CodeType]]:
        """Yields the name and code of each table's function, and each plugin's name with the code of its hooks."""
        for plugin in reversed(self.installation.plugins):
            for item in plugin.declarations:
                if isinstance(item, Rule) and hasattr(item.transform, "__code__"):
                    yield item.name, item.transform.__code__
            for hook in _HOOKS:
                for implementation in getattr(plugin.hooks, hook).get_hookimpls():
                    yield plugin.name, implementation.function.__code__
