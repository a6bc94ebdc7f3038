"""Defines the hidden rollup of each contract's events by name and hour, from which the API's `stats` are read."""

import polars as pl

from lumen_etl.store.rollups.aggregation import Aggregator, Input
from lumen_etl.store.schema.tables import EVENT_COUNTS, EVENTS, MAX_COUNTED_NAME_CHARS


def _with_short_names(events: pl.DataFrame) -> pl.DataFrame:
    return events.with_columns(events["event_name"].fill_null("").str.head(MAX_COUNTED_NAME_CHARS))


EVENT_COUNTER = Aggregator(
    EVENT_COUNTS, (Input(EVENTS, tuple(c for c in EVENTS.columns if c.name == "event_name")),), _with_short_names
)
