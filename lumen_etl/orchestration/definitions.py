"""Lumen ETL's own code location, which Dagster loads by this module's name."""

import dagster as dg

from lumen_etl.orchestration.building import definitions_for
from lumen_etl.orchestration.names import NO_PREFIX
from lumen_etl.orchestration.process import process_settings

defs = dg.Definitions.merge(
    definitions_for(NO_PREFIX, process_settings()),
    dg.Definitions(executor=dg.in_process_executor),
)
