"""The plugins that work. One that does not load holds back only its own tables, and those built from them."""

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
    plugins: list[Plugin]
    declarations: list[Declaration]
    """Those that make a valid catalog together."""
    catalog: Catalog
    problems: list[PluginError]
    """Why each of the other plugins and declarations is left out."""

    @property
    def lifetimes(self) -> dict[str, KeyLifecycle]:
        """Of the latest tables that declare one."""
        return {t.name: t.lifetime for t in self.declarations if isinstance(t, LatestTable) and t.lifetime}

    def log_problems(self) -> None:
        for problem in self.problems:
            _log.error("%s", problem)
        if self.problems:
            _log.error("The tables that need it are held back, and the others go on. Mend it, and start this again.")


def load_installation(folder: Path | None) -> Installation:
    """`folder` is PLUGINS_DIR."""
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
    """Accepts declarations one by one, for as long as another fits with those accepted so far.

    Each search starts again from the first, so that of two tables with one name the earlier plugin's is kept.
    """
    accepted: list[Declaration] = []
    waiting = [(plugin, item) for plugin in plugins for item in plugin.declarations]
    while True:
        refusals = []
        for place, (plugin, item) in enumerate(waiting):
            if isinstance(outcome := _catalog_or_error([*accepted, item]), Catalog):
                accepted.append(waiting.pop(place)[1])
                break
            refusals.append(PluginError(f"the plugin {plugin.name} ({plugin.origin}) did not load: {outcome}"))
        else:
            return accepted, refusals
