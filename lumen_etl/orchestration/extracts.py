"""Builds the asset `extract`, which writes each partition's raw inputs to EXTRACT_OUT_URL as Parquet files."""

from typing import Any

import dagster as dg
from pydantic import Field

from lumen_etl.chain.ranges import Ranges
from lumen_etl.errors import LumenError
from lumen_etl.orchestration.names import Names
from lumen_etl.orchestration.partitions import span_of
from lumen_etl.orchestration.resources import pipeline_of
from lumen_etl.pipeline.export.extract_tables import TableWriter, plugin_tables
from lumen_etl.pipeline.export.extracts import ExtractWriter
from lumen_etl.sources.choice import Sources


class ExtractConfig(dg.Config):
    tables: list[str] = Field(default=[], description="Plugin tables to keep in the extract from now on.")


def build_extract(names: Names) -> dg.AssetsDefinition:
    @dg.asset(
        key=names.asset_key("extract"),
        description="Every raw input as Parquet in EXTRACT_OUT_URL, read from the source. Partitions can run at once.",
        group_name=names.exports_group,
        kinds={"parquet"},
        partitions_def=names.partitions_def,
        required_resource_keys={names.pipeline_resource},
    )
    def extract(context: dg.AssetExecutionContext, config: ExtractConfig) -> dg.MaterializeResult[None]:
        pipeline, partition = pipeline_of(context, names), span_of(context.partition_key)
        settings = pipeline.settings
        assert settings.extract_out_url
        sources = Sources(settings.model_copy(update={"extract_url": None}), pipeline.database.network)
        try:
            writer = ExtractWriter(settings.extract_out_url, sources, settings.max_protocol)
            writer.on_progress = pipeline.on_progress  # This is how a run on a worker finds that it was canceled.
            writer.keep_tables(plugin_tables(pipeline.catalog, config.tables))
            written = writer.extend(sources.clip(partition)) if Ranges([partition]) - writer.ledgers else 0
            if writer.manifest.tables:
                TableWriter(writer, pipeline.catalog, pipeline.constants).update(partition)
        except LumenError as error:
            raise dg.Failure(str(error)) from None
        held = writer.ledgers & Ranges([partition])
        metadata: dict[str, Any] = {
            "ledgers": str(held),
            "ledgers written": written,
            "tables": ", ".join(writer.manifest.tables),
        }
        if lacking := Ranges([partition]) - held:
            raise dg.Failure(f"the source does not have ledgers {lacking}; the extract has the others", metadata)
        return dg.MaterializeResult(metadata=metadata)

    return extract
