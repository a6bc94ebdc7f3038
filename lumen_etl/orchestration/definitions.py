"""Lumen ETL's own code location, which Dagster loads by this module's name."""

# ruff: noqa: E402
from lumen_etl.runtime.startup import tune_process

tune_process()  # Dagster starts a new process for each run, which begins by importing this module.

import dagster as dg

from lumen_etl.orchestration.building import definitions_for
from lumen_etl.orchestration.names import NO_PREFIX
from lumen_etl.orchestration.process import process_settings

defs = dg.Definitions.merge(
    definitions_for(NO_PREFIX, process_settings()),
    dg.Definitions(executor=dg.in_process_executor),
)
