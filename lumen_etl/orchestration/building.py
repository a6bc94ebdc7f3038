"""Builds Lumen ETL's Dagster definitions. They set no executor, so they can be merged with a team's own."""

from typing import Any

import dagster as dg

from lumen_etl.config.settings import Settings
from lumen_etl.orchestration.assets import UnloadedTables, build_assets
from lumen_etl.orchestration.dumps import build_dumps
from lumen_etl.orchestration.extracts import build_extract
from lumen_etl.orchestration.names import Names
from lumen_etl.orchestration.process import process_database
from lumen_etl.orchestration.resources import build_pipeline_resource
from lumen_etl.orchestration.sensors import build_gap_sensor
from lumen_etl.pipeline.plugins.installation import Installation, load_installation
from lumen_etl.store.schema.view_declarations import declared_with_views


def definitions_for(names: Names, settings: Settings) -> dg.Definitions:
    """Loads the plugins, and returns an asset for each table, the job and sensor that fill gaps, and their resource."""
    installation = load_installation(settings.plugins_dir)
    catalog = installation.catalog.configured(settings)
    assets = [build_assets(names, catalog, _unloaded_tables(installation))]
    if settings.extract_out_url:
        assets.append(build_extract(names))
    if settings.dump_url:
        assets.append(build_dumps(names, catalog))
    if settings.history_archive_url:  # Otherwise materializing every asset would download gigabytes unasked.
        from lumen_etl.orchestration.snapshots import build_snapshot  # It imports stellar-sdk, which is slow.

        assets.append(build_snapshot(names))
    return dg.Definitions(
        assets=assets,
        jobs=[build_tables_job(names)],
        sensors=[build_gap_sensor(names)],
        resources={names.pipeline_resource: build_pipeline_resource(names, settings, installation)},
    )


def build_tables_job(names: Names) -> Any:
    return dg.define_asset_job(
        names.tables_job,
        dg.AssetSelection.groups(names.tables_group),
        description="Every table, for one partition.",
        executor_def=dg.in_process_executor,  # The job has one step, so another process would only be slower.
    )


def _unloaded_tables(installation: Installation) -> UnloadedTables | None:
    """Returns the database's tables that are missing from the catalog, if a plugin failed to load.

    They must stay assets. A run loads the plugins again, and cannot even start if one of its assets has gone.
    """
    if not installation.problems:
        return None
    with process_database().connect() as connection:
        declared = declared_with_views(connection)
    loaded = {spec.name for spec in installation.catalog.specs} | installation.catalog.views.keys()
    missing = [spec for name, spec in declared.items() if spec.public and name not in loaded]
    return UnloadedTables(missing, "; ".join(map(str, installation.problems)))
