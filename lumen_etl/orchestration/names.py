"""Every name that Lumen ETL gives to a Dagster definition.

A key prefix changes them all, so that the definitions can share a code location with a team's own.
"""

from dataclasses import dataclass

import dagster as dg

# The module whose `defs` is Lumen ETL's own code location, and the name of that location.
DEFINITIONS_MODULE = "lumen_etl.orchestration.definitions"
LOCATION = "lumen_etl"


@dataclass(frozen=True)
class Names:
    """The names of one set of definitions."""

    key_prefix: tuple[str, ...] = ()
    """The parts that come before a table's name in its asset key."""

    def asset_key(self, table: str) -> dg.AssetKey:
        return dg.AssetKey([*self.key_prefix, table])

    def check_key(self, table: str, check: str) -> dg.AssetCheckKey:
        return dg.AssetCheckKey(self.asset_key(table), check)

    @property
    def partitions(self) -> str:
        return self._prefixed("ledgers")

    @property
    def partitions_def(self) -> dg.DynamicPartitionsDefinition:
        return dg.DynamicPartitionsDefinition(name=self.partitions)

    @property
    def pipeline_resource(self) -> str:
        return self._prefixed("lumen_pipeline")

    @property
    def ingest_op(self) -> str:
        return self._prefixed("ingest")

    @property
    def tables_group(self) -> str:
        return self._prefixed("stellar")

    @property
    def exports_group(self) -> str:
        return self._prefixed("exports")

    @property
    def tables_job(self) -> str:
        return self._prefixed("fill_gaps_job")

    @property
    def command_job(self) -> str:
        return self._prefixed("command_line")

    @property
    def gap_sensor(self) -> str:
        return self._prefixed("fill_gaps")

    def _prefixed(self, name: str) -> str:
        return "_".join([*self.key_prefix, name])


NO_PREFIX = Names()
