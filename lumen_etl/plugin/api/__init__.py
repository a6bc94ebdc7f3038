"""What a plugin needs to add routes, MCP tools, GraphQL fields and explorer pages. See docs/plugin-routes.md.

A plugin returns its extensions from the hook `extend_api`. Nothing here imports Flask.
"""

from lumen_etl.plugin.api.display import Chart, format_time, token_decimals, token_symbol
from lumen_etl.plugin.api.errors import BadRequestError, NotFoundError, NotIndexedError
from lumen_etl.plugin.api.extensions import (
    AccountSection,
    ApiExtension,
    ContractTab,
    Creation,
    CreationSource,
    ExpirySource,
    ExpiryWindow,
    FilterRules,
    GraphQLField,
    GraphQLRowType,
    OptionalRows,
    PanelRequest,
    Reply,
    Route,
    TableRoute,
    TableTool,
    TextFormat,
    TokenSource,
    Tool,
    route,
    tool,
)
from lumen_etl.plugin.api.listings import ListCoverage, Listing, Paged, Row, plain
from lumen_etl.plugin.api.merging import merge_pages
from lumen_etl.plugin.api.parameters import Address, AsOf, AsOfPaging, ContractId, Paging, Parameters, clamped
from lumen_etl.plugin.api.reading import FetchedInstance, History, KeyRules, Party, RowFinder, TableReader

__all__ = [
    "AccountSection",
    "Address",
    "ApiExtension",
    "AsOf",
    "AsOfPaging",
    "BadRequestError",
    "Chart",
    "ContractId",
    "ContractTab",
    "Creation",
    "CreationSource",
    "ExpirySource",
    "ExpiryWindow",
    "FetchedInstance",
    "FilterRules",
    "GraphQLField",
    "GraphQLRowType",
    "History",
    "KeyRules",
    "ListCoverage",
    "Listing",
    "NotFoundError",
    "NotIndexedError",
    "OptionalRows",
    "Paged",
    "Paging",
    "PanelRequest",
    "Parameters",
    "Party",
    "Reply",
    "Route",
    "Row",
    "RowFinder",
    "TableReader",
    "TableRoute",
    "TableTool",
    "TextFormat",
    "TokenSource",
    "Tool",
    "clamped",
    "format_time",
    "merge_pages",
    "plain",
    "route",
    "token_decimals",
    "token_symbol",
    "tool",
]
