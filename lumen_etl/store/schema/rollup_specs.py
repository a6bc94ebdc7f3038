"""Defines `RollupSpec`, the part of a rollup's table spec that says how rows are counted. Its fields are stored.

A *rollup* has one row for each key, or for each key and time bucket, of the rows of an append table, its *source*. Its
other columns are *measures*, such as a count or a sum. `store.rollups` explains how they are kept.
"""

from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from lumen_etl.store.schema.columns import Column
from lumen_etl.store.schema.kinds import ColumnKind

Function = Literal["count", "sum", "min", "max", "first", "last"]
Grain = Literal["minute", "hour", "day"]
Period = Grain | Literal["week", "month", "year"] | timedelta
"""A length of time by which a rollup can be read."""
Conditions = tuple[tuple[str, tuple[str | int | bool, ...]], ...]
"""Pairs of a column and values. A row meets them if each column has one of its values."""

GRAINS: dict[Grain, timedelta] = {"minute": timedelta(minutes=1), "hour": timedelta(hours=1), "day": timedelta(days=1)}
"""The lengths that a rollup's buckets can have, finest first."""

BUCKET = Column("bucket", ColumnKind.TIMESTAMP, "The start of the period, in UTC.")


@dataclass(frozen=True)
class Measure:
    """Says how one column of a rollup is computed from the source's rows."""

    name: str
    function: Function
    of: str = ""
    """The column that is measured. A count has none."""
    where: Conditions = ()

    @property
    def rank(self) -> str | None:
        """The name of the hidden column that says where on the chain a first or last value is from, or else None."""
        return f"{self.name}${self.function}" if self.function in ("first", "last") else None


@dataclass(frozen=True)
class RollupSpec:
    """All that a rollup's rows depend on, besides the rows of its source."""

    by: tuple[str, ...]
    every: Grain | None
    """The length of a bucket, or None for totals of all time."""
    measures: tuple[Measure, ...]
    where: Conditions = ()
    joined: tuple[str, ...] = ()
    """The detail tables that the plugin's function takes beside the source."""
    keeps_placeholders: bool = False
    version: int = 1
    fingerprint: str = ""
    """A digest of the plugin's function, if it has one whose code can change without a new version."""

    @property
    def coarser_grains(self) -> list[Grain]:
        """The longer buckets that are kept as well, so that a long period can be read from few rows."""
        return [grain for grain, length in GRAINS.items() if self.every and length > GRAINS[self.every]]
