"""The dbt project's models, as assets. dbt's source `stellar` has the same keys as Lumen ETL's assets."""

import os
from pathlib import Path

import dagster as dg
from dagster_dbt import DbtCliResource, DbtProject, dbt_assets

from lumen_etl.orchestration import LumenResource

project = DbtProject(Path(__file__).with_name("dbt"))
project.prepare_if_dev()  # Outside `dagster dev`, run `dbt parse` when you deploy.
dbt_resource = DbtCliResource(project)


@dbt_assets(manifest=project.manifest_path)
def dbt_models(context: dg.AssetExecutionContext, dbt: DbtCliResource, lumen: LumenResource):
    os.environ.update(lumen.environment())  # profiles.yml reads these variables.
    yield from dbt.cli(["build"], context=context).stream()
