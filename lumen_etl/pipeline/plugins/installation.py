"""Loads the installed plugins, and leaves out whatever is broken so that the rest can still run.

A declaration is an append table, a latest table or an extension, as a plugin defines it. A broken plugin stops only its
own tables and those that are built from them.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lumen_etl.errors import PluginError
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.pipeline.plugins.discovery import Declaration, Plugin, try_plugins
from lumen_etl.plugin.tables import LatestTable
from lumen_etl.store.schema.key_lifecycle import KeyLifecycle

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Installation:
    """The plugins that loaded, the catalog of their valid tables, and the errors of all that was left out."""

    plugins: list[Plugin]
    declarations: list[Declaration]
    """The declarations that make a valid catalog together."""
    catalog: Catalog
    problems: list[PluginError]
    """An error for each plugin or declaration that is left out."""

    @property
    def lifetimes(self) -> dict[str, KeyLifecycle]:
        """The rules for when a key is created and deleted, by name, for the latest tables that declare them."""
        return {t.name: t.lifetime for t in self.declarations if isinstance(t, LatestTable) and t.lifetime}

    def log_problems(self) -> None:
        for problem in self.problems:
            _log.error("%s", problem)
        if self.problems:
            _log.error("The tables that need it are held back, and the others go on. Mend it, and load it again.")


def load_installation(folder: Path | None) -> Installation:
    """Loads the installed plugins and those in `folder` (PLUGINS_DIR). A broken one is listed, and not raised."""
    plugins, problems = try_plugins(folder)
    declarations = [item for plugin in plugins for item in plugin.declarations]
    if not isinstance(catalog := _catalog_or_error(declarations), Catalog):
        declarations, refusals = _valid_declarations(plugins)
        catalog, problems = Catalog(declarations), problems + refusals
    return Installation(plugins, declarations, catalog, problems)


def _catalog_or_error(declarations: Sequence[Declaration]) -> Catalog | PluginError:
    try:
        return Catalog(declarations)
    except PluginError as error:
        return error


def _valid_declarations(plugins: Sequence[Plugin]) -> tuple[list[Declaration], list[PluginError]]:
    """Returns declarations that make a valid catalog together, and an error for each of the others.

    It accepts one at a time, for as long as any fits with those accepted so far. Each search starts again from the
    first plugin, so that if two tables have one name, the earlier plugin's is kept.
    """
    accepted: list[Declaration] = []
    waiting = [(plugin, item) for plugin in plugins for item in plugin.declarations]
    while True:
        refusals = []
        for index, (plugin, item) in enumerate(waiting):
            if isinstance(outcome := _catalog_or_error([*accepted, item]), Catalog):
                accepted.append(waiting.pop(index)[1])
                break
            refusals.append(PluginError(f"the plugin {plugin.name} ({plugin.origin}) did not load: {outcome}"))
        else:
            return accepted, refusals
