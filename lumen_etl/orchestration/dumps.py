"""The asset `dumps`."""

from typing import Any

import dagster as dg
from pydantic import Field

from lumen_etl.errors import LumenError
from lumen_etl.orchestration.assets import asset_tables
from lumen_etl.orchestration.partitions import LEDGER_RANGES, span_of
from lumen_etl.pipeline.catalog import Catalog
from lumen_etl.pipeline.dumps import dump_table, dumpable
from lumen_etl.pipeline.ingest import Pipeline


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
        last, short = span_of(context.partition_key).last, []
        metadata: dict[str, Any] = {}
        for table in config.tables or dumpable(catalog.specs):
            try:
                dumped = dump_table(pipeline.database, pipeline.settings, table, last)
            except LumenError as error:
                raise dg.Failure(str(error)) from error
            metadata[table] = f"ledgers {dumped.ledgers or 'none'}, {dumped.rows_written:,} rows written"
            if not dumped.ledgers or not dumped.ledgers.first <= last <= dumped.ledgers.last:
                short.append(table)
        if short:
            raise dg.Failure(f"{', '.join(short)}: not every ledger up to {last} is indexed", metadata)
        return dg.MaterializeResult(metadata=metadata)

    return dumps
