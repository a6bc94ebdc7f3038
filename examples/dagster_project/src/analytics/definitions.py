"""The project's definitions: its own assets, resources and executor, merged with Lumen ETL's."""

import dagster as dg

from analytics.dbt_models import dbt_models, dbt_resource
from analytics.events import Warehouse, events
from lumen_etl.orchestration import LumenResource, build_changes_sensor, build_definitions

defs = dg.Definitions.merge(
    build_definitions(key_prefix="stellar"),
    dg.Definitions(
        assets=[events, dbt_models],
        sensors=[build_changes_sensor("transfers_changed", tables=["transfers"], target=[events, dbt_models])],
        resources={"lumen": LumenResource(), "warehouse": Warehouse(path="warehouse.sqlite"), "dbt": dbt_resource},
        executor=dg.multiprocess_executor,
    ),
)
