"""Holds the reads that REST, GraphQL, MCP and the explorer share. Each returns rows in the API's shape.

`calls` is the module `simulation`, loaded on first use because its imports are slow.
"""

from typing import TYPE_CHECKING

from lumen_etl.runtime.lazy import lazy_module

if TYPE_CHECKING:
    from lumen_api.queries import simulation as calls
else:
    calls = lazy_module("lumen_api.queries.simulation")

__all__ = ["calls"]
