"""Decides which tables are assets, and describes each with its columns and the assets that it is built from."""

import dagster as dg

from lumen_etl.orchestration.names import Names
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.store.schema.tables import CHANGES, EVENTS, LEDGERS, RAW_TABLES, TableSpec, counts_raw_table
from lumen_etl.store.schema.view_specs import ViewSpec

# The public tables that are read from a source and not built by a plugin. One write stores them all.
RAW_ASSETS = [spec for spec in RAW_TABLES if spec.public]

_CONFIG_TEMPLATE = (
    "ops: {%s: {config: {from_ledger: 0, to_ledger: 0, contract_ids: [CONTRACT_IDS], tables: [TABLES], force: false}}}"
)


def _raw_assets(catalog: Catalog) -> list[TableSpec]:
    """Returns the raw assets, except any whose name a plugin's table has."""
    return [
        spec
        for spec in RAW_ASSETS
        if spec.name not in catalog.appends and spec.name not in catalog.latests and spec.name not in catalog.rollups
    ]


def asset_tables(catalog: Catalog) -> list[TableSpec]:
    """Returns the public tables, each after those that it is built from."""
    specs = [*_raw_assets(catalog), *(table.spec for table in catalog.appends.values()), *catalog.latests.values()]
    specs += [each.spec for each in catalog.rollups.values()]
    return [spec for spec in (*specs, *catalog.views.values()) if spec.public]


def job_table(spec: TableSpec) -> str:
    """Returns the name that a pipeline `Job` must include in order to write this table, or a view's first source."""
    if isinstance(spec, ViewSpec) and spec.latest_of in (EVENTS.name, CHANGES.name, *spec.details):
        return EVENTS.name
    return EVENTS.name if spec in RAW_ASSETS or counts_raw_table(spec) else spec.latest_of or spec.name


def upstream_of(catalog: Catalog, spec: TableSpec) -> list[str]:
    """Returns the names of the assets that a table is built from."""
    if spec in RAW_ASSETS:
        return []
    if isinstance(spec, ViewSpec):
        return list(spec.sources)
    if spec.rollup and spec.latest_of and (counts_raw_table(spec) or spec.name in catalog.rollups):
        return [spec.latest_of, *spec.rollup.joined]
    append_table = catalog.appends.get(spec.latest_of or spec.name)
    if append_table is None:  # Its plugin did not load.
        return [CHANGES.name if spec.needs_state else EVENTS.name]
    if spec.latest_of and append_table.spec.public:
        return [spec.latest_of]
    inputs = {spec.raw_table, *(name for rule in append_table.rules for name in rule.inputs)}
    if spec.details and not any(raw.name in spec.details for raw in RAW_ASSETS):
        inputs.add(LEDGERS.name)  # Its input is hidden, and is stored together with this table.
    return [*(raw.name for raw in _raw_assets(catalog) if raw.name in inputs), *append_table.upstream]


def asset_spec(names: Names, catalog: Catalog, spec: TableSpec) -> dg.AssetSpec:
    columns = [dg.TableColumn(column.name, column.traits.view_type, column.description) for column in spec.view_columns]
    # Dagster's editor for a backfill's config always opens empty, so the asset's page offers something to paste in.
    config = _CONFIG_TEMPLATE % names.ingest_op
    return dg.AssetSpec(
        names.asset_key(spec.name),
        description=spec.description,
        deps=[names.asset_key(table) for table in upstream_of(catalog, spec)],
        group_name=names.tables_group,
        kinds={"postgres", "sql" if isinstance(spec, ViewSpec) else "python" if spec in RAW_ASSETS else "polars"},
        code_version=spec.code_version,
        partitions_def=names.partitions_def,
        skippable=True,
        metadata={
            "dagster/column_schema": dg.TableSchema(columns),
            "dagster/table_name": spec.name,
            "config for a backfill": config,
        },
    )
