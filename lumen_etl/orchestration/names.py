"""Every name that Lumen ETL gives to a Dagster definition.

A key prefix changes them all, so that the definitions can share a code location with a team's own.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import dagster as dg

from lumen_etl.errors import ConfigError

# The module whose `defs` is Lumen ETL's own code location, and the name of that location.
DEFINITIONS_MODULE = "lumen_etl.orchestration.definitions"
LOCATION = "lumen_etl"


@dataclass(frozen=True)
class Names:
    """The names of one set of definitions."""

    key_prefix: tuple[str, ...] = ()
    """The parts that come before a table's name in its asset key."""

    @classmethod
    def parse(cls, key_prefix: str | Sequence[str]) -> "Names":
        """Returns the names for a prefix, given as its parts or as text with slashes between them."""
        parts = tuple(filter(None, key_prefix.split("/")) if isinstance(key_prefix, str) else key_prefix)
        if wrong := [part for part in parts if not re.fullmatch(r"\w+", part, re.ASCII)]:
            raise ConfigError(
                f"a key prefix has only letters, digits and underscores in each part, unlike {wrong[0]!r}"
            )
        return cls(parts)

    @property
    def prefix_text(self) -> str:
        """The prefix as DAGSTER_KEY_PREFIX takes it. A lone slash is no prefix."""
        return "/".join(self.key_prefix) or "/"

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
        return self._prefixed("tables") if self.key_prefix else "stellar"

    @property
    def exports_group(self) -> str:
        return self._prefixed("exports")

    @property
    def snapshots_group(self) -> str:
        return self._prefixed("snapshots")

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
