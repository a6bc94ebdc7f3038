"""Everything a plugin needs. See docs/plugins.md."""

from lumen_etl.hookspecs import hookimpl
from lumen_etl.networks import Network
from lumen_etl.plugin.columns import Address, Amount, Boolean, Bytes, Float, Integer, Json, Text, Timestamp
from lumen_etl.plugin.tables import AppendTable, LatestTable, latest, table
from lumen_etl.plugin.values import Value, key, topic, topic_count, value

__all__ = [
    "Address",
    "Amount",
    "AppendTable",
    "Boolean",
    "Bytes",
    "Float",
    "Integer",
    "Json",
    "LatestTable",
    "Network",
    "Text",
    "Timestamp",
    "Value",
    "hookimpl",
    "key",
    "latest",
    "table",
    "topic",
    "topic_count",
    "value",
]
