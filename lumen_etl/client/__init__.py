"""The Python client of a Lumen ETL server. See docs/client.md."""

from lumen_etl.client.client import Client
from lumen_etl.client.consumer import Batch, Consumer, Progress
from lumen_etl.client.dumps import DumpFile
from lumen_etl.client.errors import (
    ApiError,
    CancelledError,
    ClientError,
    HoleError,
    IntegrityError,
    RewindError,
    SinkError,
    TransportError,
    UsageError,
)
from lumen_etl.client.pages import Reading
from lumen_etl.client.sinks.base import Sink
from lumen_etl.client.sinks.conformance import check_sink
from lumen_etl.client.sinks.postgres import PostgresSink
from lumen_etl.client.sinks.sqlite import SqliteSink
from lumen_etl.client.webhooks import verify_webhook
from lumen_etl.formats.cursors import Cursor
from lumen_etl.formats.feed import LedgerRange, Page, Rewind, Row

__all__ = [
    "ApiError",
    "Batch",
    "CancelledError",
    "Client",
    "ClientError",
    "Consumer",
    "Cursor",
    "DumpFile",
    "HoleError",
    "IntegrityError",
    "LedgerRange",
    "Page",
    "PostgresSink",
    "Progress",
    "Reading",
    "Rewind",
    "RewindError",
    "Row",
    "Sink",
    "SinkError",
    "SqliteSink",
    "TransportError",
    "UsageError",
    "check_sink",
    "verify_webhook",
]
