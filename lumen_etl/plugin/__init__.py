"""Everything a plugin needs. See docs/plugins.md."""

from lumen_etl.chain.networks import Network
from lumen_etl.config.settings import Settings
from lumen_etl.hookspecs import Query, hookimpl
from lumen_etl.plugin.columns import Address, Amount, Boolean, Bytes, Float, Integer, Json, Text, Timestamp
from lumen_etl.plugin.rollups import Count, First, Last, Max, Min, Rollup, Sum, rollup
from lumen_etl.plugin.tables import (
    AppendTable,
    Extension,
    LatestTable,
    extends,
    filled_from,
    latest,
    listed_in,
    placeholder,
    seeds,
    table,
)
from lumen_etl.plugin.values import Value, key, topic, topic_count, topics, value
from lumen_etl.plugin.views import View, view

__all__ = [
    "Address",
    "Amount",
    "AppendTable",
    "Boolean",
    "Bytes",
    "Count",
    "Extension",
    "First",
    "Float",
    "Integer",
    "Json",
    "Last",
    "LatestTable",
    "Max",
    "Min",
    "Network",
    "Query",
    "Rollup",
    "Settings",
    "Sum",
    "Text",
    "Timestamp",
    "Value",
    "View",
    "extends",
    "filled_from",
    "hookimpl",
    "key",
    "latest",
    "listed_in",
    "placeholder",
    "rollup",
    "seeds",
    "table",
    "topic",
    "topic_count",
    "topics",
    "value",
    "view",
]
