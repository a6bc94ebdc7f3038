"""The code location that Dagster loads."""

import dagster as dg

from lumen_etl.config.settings import load_settings
from lumen_etl.orchestration.assets import HeldBack, build_assets
from lumen_etl.orchestration.dumps import build_dumps
from lumen_etl.orchestration.resources import pipeline_resource
from lumen_etl.orchestration.sensors import ALL_TABLES, fill_gaps
from lumen_etl.orchestration.storage import process_database
from lumen_etl.pipeline.plugins.installation import load_installation
from lumen_etl.store.schema.declarations import declared_tables

_settings = load_settings()
_installation = load_installation(_settings.plugins_dir)
_catalog = _installation.catalog.configured(_settings)


def _held_back() -> HeldBack | None:
    """A run loads the plugins again, and could not even start if an asset that it was launched with had gone."""
    if not _installation.problems:
        return None
    with process_database().connect() as connection:
        declared, loaded = declared_tables(connection), {spec.name for spec in _catalog.specs}
    missing = [spec for name, spec in declared.items() if spec.public and name not in loaded]
    return HeldBack(missing, "; ".join(map(str, _installation.problems)))


defs = dg.Definitions(
    assets=[build_assets(_catalog, _held_back()), *([build_dumps(_catalog)] if _settings.dump_url else [])],
    jobs=[ALL_TABLES],
    sensors=[fill_gaps],
    resources={"pipeline": pipeline_resource},
    executor=dg.in_process_executor,
)
