"""Finds plugins that fail to load, and tables whose plugins have changed since the database last recorded them.

Importing this module imports Polars, which doubles the time that `status` takes.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout

from lumen_etl.cli.status.text import list_with_reasons, name_some
from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError, PluginError
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.pipeline.plugins.installation import load_installation
from lumen_etl.store.schema.compatibility import check_replacement, stale_reason
from lumen_etl.store.schema.tables import TableSpec

_DEV_ADVICE = "`lumen-etl dev` is running and has not applied that; see its output."


def check_plugins(
    settings: Settings, declared: Mapping[str, TableSpec], *, is_following: bool, is_dev_running: bool
) -> Iterator[str]:
    """Loads the plugins, and reports those that fail and the tables that differ from the `declared` ones."""
    try:
        with redirect_stdout(sys.stderr):  # A plugin that prints when it is imported must not spoil --json.
            installation = load_installation(settings.plugins_dir)
    except ConfigError as error:
        yield f"{error}. Correct it, and check it with `lumen-etl plugins list`."
        return
    for problem in installation.problems:
        yield f"Plugin error: {problem}. Mend it, and check it with `lumen-etl plugins list`."
    if not declared:
        return
    catalog = installation.catalog.configured(settings)
    yield from _changed_tables(catalog, declared, is_following=is_following, is_dev_running=is_dev_running)
    loaded = {spec.name for spec in catalog.specs} | catalog.views.keys()
    orphans = [name for name, spec in declared.items() if spec.public and name not in loaded]
    if orphans and not installation.problems:
        yield (
            f"No loaded plugin declares {name_some(orphans)}. Install the plugin or set PLUGINS_DIR, "
            f"or else run `lumen-etl plugins drop {orphans[0]}`."
        )


def _changed_tables(
    catalog: Catalog, declared: Mapping[str, TableSpec], *, is_following: bool, is_dev_running: bool
) -> Iterator[str]:
    """Reports the tables that are new, or whose code or settings here are not the ones that the database has."""
    names_by_change: dict[str, list[str]] = defaultdict(list)
    for spec in catalog.specs:
        if spec.name not in declared:
            if spec.public:
                names_by_change["new"].append(spec.name)
        elif not spec.latest_of:  # A latest table changes with its append table.
            try:
                check_replacement(spec, declared[spec.name], may_override=True, is_draft=is_dev_running)
            except PluginError as refusal:
                yield f"{spec.name} cannot be written: {refusal}."
                continue
            if change := stale_reason(spec, declared[spec.name]):
                names_by_change[change].append(spec.name)
    for name, view in catalog.views.items():
        if declared.get(name) != view:
            names_by_change["its query or columns changed" if name in declared else "new"].append(name)
    if names_by_change:
        restart = ", and restart the follower" if is_following else ""
        # `rebuild` would apply a save that `dev` has refused, and so stop the last good code from writing.
        advice = _DEV_ADVICE if is_dev_running else f"Apply that with `lumen-etl rebuild`{restart}."
        yield f"The plugins here differ from the database's: {list_with_reasons(names_by_change)}. {advice}"
