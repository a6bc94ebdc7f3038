"""The code location that Dagster loads."""

import dagster as dg

from lumen_etl.orchestration.assets import build_assets
from lumen_etl.orchestration.resources import pipeline_resource
from lumen_etl.orchestration.sensors import ALL_TABLES, fill_gaps
from lumen_etl.pipeline.catalog import load_catalog
from lumen_etl.settings import load_settings

defs = dg.Definitions(
    assets=[build_assets(load_catalog(load_settings().plugins_dir))],
    jobs=[ALL_TABLES],
    sensors=[fill_gaps],
    resources={"pipeline": pipeline_resource},
    executor=dg.in_process_executor,
)
