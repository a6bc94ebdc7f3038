"""The asset `dumps`."""

from typing import Any

import dagster as dg
from pydantic import Field

from lumen_etl.chain.ranges import Ranges
from lumen_etl.errors import LumenError
from lumen_etl.orchestration.assets import asset_tables
from lumen_etl.orchestration.partitions import LEDGER_RANGES, span_of
from lumen_etl.pipeline.export.dumps import dump_table, dumpable
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plugins.catalog import Catalog


class DumpConfig(dg.Config):
    tables: list[str] | None = Field(default=None, description="Unset, every table of history.")


def build_dumps(catalog: Catalog) -> dg.AssetsDefinition:
    @dg.asset(
        description="Parquet files and manifests in DUMP_URL. A partition brings all earlier ones up to date too.",
        deps=dumpable(asset_tables(catalog)),
        group_name="exports",
        kinds={"parquet"},
        partitions_def=LEDGER_RANGES,
    )
    def dumps(
        context: dg.AssetExecutionContext, config: DumpConfig, pipeline: dg.ResourceParam[Pipeline]
    ) -> dg.MaterializeResult[None]:
        partition, problems = span_of(context.partition_key), []
        metadata: dict[str, Any] = {}
        for table in config.tables or dumpable(catalog.specs):
            try:
                dumped = dump_table(pipeline.database, pipeline.settings, table, partition.last)
            except LumenError as error:
                problems.append(str(error))
                continue
            summary = f"ledgers {dumped.ledgers}, {dumped.rows_written:,} rows written"
            metadata[table] = "; ".join([summary, *dumped.omissions()])
            gaps = (dumped.states.stale | dumped.states.filling) & Ranges([partition])
            if gaps or not dumped.ledgers.span_of(partition.last):
                problem = f"{table}: not every ledger up to {partition.last} is indexed"
                problems.append("; ".join([problem, *dumped.omissions(partition)]))
        if problems:
            raise dg.Failure("\n".join(problems), metadata)
        return dg.MaterializeResult(metadata=metadata)

    return dumps
