"""Defines `Filter`, the one way to select a table's rows that REST, GraphQL, MCP, the feed and webhooks share."""

from lumen_api.filters.fields import FilterField, Operator, fields_of, json_schemas
from lumen_api.filters.filter import Filter
from lumen_api.filters.values import MAX_VALUES, listed

__all__ = ["MAX_VALUES", "Filter", "FilterField", "Operator", "fields_of", "json_schemas", "listed"]
