"""The hooks that a plugin can implement. A plugin is a module in the `lumen_etl` entry-point group."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from lumen_etl.plugin.tables import AppendTable, LatestTable

PROJECT = "lumen_etl"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def register_tables() -> "Sequence[AppendTable | LatestTable]":
    """Returns the plugin's tables."""
    raise NotImplementedError
