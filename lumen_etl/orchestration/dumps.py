"""Builds the asset `dumps`, which exports the append tables to DUMP_URL as Parquet files."""

from typing import Any

import dagster as dg
from pydantic import Field

from lumen_etl.chain.ranges import Ranges
from lumen_etl.errors import LumenError
from lumen_etl.orchestration.graph import asset_tables
from lumen_etl.orchestration.names import Names
from lumen_etl.orchestration.partitions import span_of
from lumen_etl.orchestration.resources import pipeline_of
from lumen_etl.pipeline.export.dumps import dump_table, dumpable
from lumen_etl.pipeline.plugins.catalog import Catalog


class DumpConfig(dg.Config):
    tables: list[str] | None = Field(default=None, description="Dump only these tables. Unset, every append table.")


def build_dumps(names: Names, catalog: Catalog) -> dg.AssetsDefinition:
    @dg.asset(
        key=names.asset_key("dumps"),
        description="Parquet files and manifests in DUMP_URL. A partition brings all earlier ones up to date too.",
        deps=[names.asset_key(table) for table in dumpable(asset_tables(catalog))],
        group_name=names.exports_group,
        kinds={"parquet"},
        partitions_def=names.partitions_def,
        required_resource_keys={names.pipeline_resource},
    )
    def dumps(context: dg.AssetExecutionContext, config: DumpConfig) -> dg.MaterializeResult[None]:
        pipeline = pipeline_of(context, names)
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
                lacking = gaps | (Ranges([partition]) - dumped.ledgers)
                problem = f"{table}: not every ledger up to {partition.last} is indexed; it lacks ledgers {lacking}"
                problems.append("; ".join([problem, *dumped.omissions(partition)]))
        if problems:
            raise dg.Failure("\n".join(problems), metadata)
        return dg.MaterializeResult(metadata=metadata)

    return dumps
