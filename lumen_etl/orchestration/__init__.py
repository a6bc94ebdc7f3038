"""Runs the pipeline under Dagster, and shows in Dagster's UI what the database holds.

The names in `__all__` are for a team's own Dagster project. Each is imported when it is first used, because importing
Dagster and the pipeline takes seconds, and some commands need only a small module of this package.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lumen_etl.orchestration.changes import LedgerChanges, LumenResource, build_changes_sensor
    from lumen_etl.orchestration.team_definitions import build_definitions, ledger_partitions, partition_span

__all__ = [
    "LedgerChanges",
    "LumenResource",
    "build_changes_sensor",
    "build_definitions",
    "ledger_partitions",
    "partition_span",
]

_IN_CHANGES = {"LedgerChanges", "LumenResource", "build_changes_sensor"}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "changes" if name in _IN_CHANGES else "team_definitions"
    return getattr(import_module(f"{__name__}.{module}"), name)
