"""What runs and sensors work with, found from the same settings as every command."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial

import dagster as dg

from lumen_etl.config.settings import load_settings
from lumen_etl.orchestration.liveness import liveness_tag
from lumen_etl.orchestration.storage import process_database
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plugins.installation import load_installation
from lumen_etl.sources.choice import Sources


@dg.resource(description="The database, the sources and the plugins, as the settings name them.")
def pipeline_resource(context: dg.InitResourceContext) -> Iterator[Pipeline]:
    if context.instance and context.run:
        context.instance.add_run_tags(context.run.run_id, liveness_tag(context.run.run_id))
    settings, database = load_settings(), process_database()
    installation = load_installation(settings.plugins_dir)
    if context.run and context.log:
        for problem in installation.problems:
            context.log.warning(f"{problem}. Only the tables that need it are held back.")
    catalog = installation.catalog
    with closing(Pipeline(settings, database, catalog, Sources(settings, database.network))) as pipeline:
        # A run has the settings that Dagster was started with, which may be older than the database's.
        pipeline.may_claim_tables = False
        if context.instance and context.run:
            pipeline.on_progress = partial(_stop_if_canceled, context.instance, context.run.run_id)
        yield pipeline


def _stop_if_canceled(instance: dg.DagsterInstance, run_id: str, *_: int) -> None:
    """No signal reaches a run on a worker."""
    if (run := instance.get_run_by_id(run_id)) and run.status == dg.DagsterRunStatus.CANCELING:
        raise dg.DagsterExecutionInterruptedError
