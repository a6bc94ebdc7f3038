"""The code location that Dagster loads."""

import dagster as dg

from lumen_etl.orchestration.assets import build_assets
from lumen_etl.orchestration.dumps import build_dumps
from lumen_etl.orchestration.resources import pipeline_resource
from lumen_etl.orchestration.sensors import ALL_TABLES, fill_gaps
from lumen_etl.pipeline.catalog import load_catalog
from lumen_etl.settings import load_settings

_settings = load_settings()
_catalog = load_catalog(_settings.plugins_dir).configured(_settings)

defs = dg.Definitions(
    assets=[build_assets(_catalog), *([build_dumps(_catalog)] if _settings.dump_url else [])],
    jobs=[ALL_TABLES],
    sensors=[fill_gaps],
    resources={"pipeline": pipeline_resource},
    executor=dg.in_process_executor,
)
