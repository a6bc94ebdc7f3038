"""Gives a team's own Dagster project Lumen ETL's definitions, and the partitions that its assets can share.

A key prefix is what comes before a table's name in its asset key: "stellar" makes the key `stellar/events`.
"""

from collections.abc import Sequence

import dagster as dg

from lumen_etl.chain.ranges import Span
from lumen_etl.errors import ConfigError
from lumen_etl.orchestration.building import definitions_for
from lumen_etl.orchestration.names import Names
from lumen_etl.orchestration.partitions import span_of
from lumen_etl.orchestration.process import process_settings


def build_definitions(*, key_prefix: str | Sequence[str] = ()) -> dg.Definitions:
    """Returns Lumen ETL's assets, checks, job, sensor and resource, to pass to `Definitions.merge`.

    The prefix goes before every asset key, and before the names of the other definitions. No executor is set. The
    settings come from the environment and `.env`, as a command's do.
    """
    names, settings = Names.parse(key_prefix), process_settings()
    if settings.dagster_key_prefix and Names.parse(settings.dagster_key_prefix) != names:
        raise ConfigError(
            f"build_definitions has the key prefix {names.prefix_text}, and DAGSTER_KEY_PREFIX is "
            f"{settings.dagster_key_prefix}; make them the same"
        )
    return definitions_for(names, settings)


def ledger_partitions(*, key_prefix: str | Sequence[str] = ()) -> dg.DynamicPartitionsDefinition:
    """Returns the partitions of the assets that `build_definitions` makes with this prefix."""
    return Names.parse(key_prefix).partitions_def


def partition_span(partition_key: str) -> Span:
    """Returns the first and the last ledger of one of those partitions."""
    return span_of(partition_key)
