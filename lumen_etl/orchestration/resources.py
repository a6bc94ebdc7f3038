"""The Dagster resource that gives runs and sensors their `Pipeline`."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial

import dagster as dg

from lumen_etl.config.settings import Settings
from lumen_etl.orchestration import internals
from lumen_etl.orchestration.key_prefixes import record_names
from lumen_etl.orchestration.liveness import liveness_tag, restore_liveness_tag
from lumen_etl.orchestration.names import Names
from lumen_etl.orchestration.process import process_database
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plugins.installation import Installation
from lumen_etl.sources.choice import Sources


def build_pipeline_resource(names: Names, settings: Settings, installation: Installation) -> dg.ResourceDefinition:
    """Returns the resource. It uses the plugins that the assets were made from, so it builds no other table."""

    @dg.resource(description="The database, the sources and the plugins, as Lumen ETL's settings name them.")
    def pipeline_resource(context: dg.InitResourceContext) -> Iterator[Pipeline]:
        instance, run = context.instance, context.run  # A sensor has no run.
        if instance and run:
            internals.add_run_tags(instance, run.run_id, liveness_tag(run.run_id))
        if run and context.log:
            for problem in installation.problems:
                context.log.warning(f"{problem}. Only the tables that need it are held back.")
        database = process_database()
        if instance:
            with database.connect() as connection:
                record_names(connection, instance, names)
        sources = Sources(settings, database.network)
        with closing(Pipeline(settings, database, installation.catalog, sources)) as pipeline:
            # A run has the settings that Dagster was started with, which may be older than the database's.
            pipeline.may_record_versions = False
            if instance and run:
                pipeline.on_progress = partial(_stop_if_canceled, instance, run.run_id)
            try:
                yield pipeline
            finally:
                if instance and run:
                    restore_liveness_tag(instance, run)

    return pipeline_resource


def pipeline_of(context: dg.AssetExecutionContext | dg.SensorEvaluationContext, names: Names) -> Pipeline:
    pipeline: Pipeline = getattr(context.resources, names.pipeline_resource)
    return pipeline


def _stop_if_canceled(instance: dg.DagsterInstance, run_id: str, *_progress: int) -> None:
    """Interrupts a run that has been canceled. Dagster does that with a signal, which cannot reach a worker."""
    if (run := instance.get_run_by_id(run_id)) and run.status == dg.DagsterRunStatus.CANCELING:
        raise dg.DagsterExecutionInterruptedError
