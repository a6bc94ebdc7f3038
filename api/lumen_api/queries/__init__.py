"""The reads that REST, GraphQL, MCP and the explorer share. Each gives rows in the API's shape."""

from typing import TYPE_CHECKING

from lumen_etl.runtime.lazy import lazy_module

if TYPE_CHECKING:
    from lumen_api.queries import simulation as calls
else:
    calls = lazy_module("lumen_api.queries.simulation")

__all__ = ["calls"]
