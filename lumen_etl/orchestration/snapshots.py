"""Builds the asset `state_snapshot`, which fills the latest tables from HISTORY_ARCHIVE_URL."""

import dagster as dg
from pydantic import Field

from lumen_etl.errors import LumenError
from lumen_etl.orchestration.names import Names
from lumen_etl.orchestration.resources import pipeline_of
from lumen_etl.pipeline.snapshot.loader import Phase, load_snapshot


class SnapshotConfig(dg.Config):
    ledger: int | None = Field(default=None, description="The checkpoint to load. Unset, the archive's newest.")
    force: bool = Field(default=False, description="Load it even if the tables have it, or a later one.")


def build_snapshot(names: Names) -> dg.AssetsDefinition:
    @dg.asset(
        key=names.asset_key("state_snapshot"),
        description="Every entry of one checkpoint in a history archive, as rows of the latest tables.",
        group_name=names.snapshots_group,
        kinds={"postgres"},
        required_resource_keys={names.pipeline_resource},
    )
    def state_snapshot(context: dg.AssetExecutionContext, config: SnapshotConfig) -> dg.MaterializeResult[None]:
        pipeline, logged = pipeline_of(context, names), set[tuple[Phase, int]]()

        def on_progress(phase: Phase, fraction: float) -> None:
            if (step := (phase, int(fraction * 10) * 10)) not in logged:
                logged.add(step)
                context.log.info(f"{phase}: {step[1]}%")
            pipeline.on_progress(0, 0)  # This raises if the run has been canceled.

        contracts = pipeline.settings.contract_ids
        try:
            report = load_snapshot(pipeline, config.ledger, contracts, force=config.force, on_progress=on_progress)
        except LumenError as error:
            raise dg.Failure(str(error)) from None
        counts = {"entries": report.entries, "dagster/row_count": sum(report.rows.values())}
        by_table = {f"rows of {table}": count for table, count in report.rows.items()}
        return dg.MaterializeResult(metadata={"ledger": report.ledger, "loaded": report.is_new, **counts, **by_table})

    return state_snapshot
