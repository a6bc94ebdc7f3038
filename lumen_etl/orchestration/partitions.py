"""Dagster's partitions: ranges of ledgers, keyed like `0050450000-0050459999`."""

import re
from collections.abc import Iterable, Sequence

import dagster as dg

from lumen_etl.chain.ranges import FIRST_LEDGER, LAST_LEDGER, Ranges, Span
from lumen_etl.errors import ConfigError
from lumen_etl.store.coverage.progress import read_progress
from lumen_etl.store.postgres.database import Database, Lock

NAME = "ledgers"
LEDGER_RANGES = dg.DynamicPartitionsDefinition(name=NAME)

MAX_PARTITIONS = 100_000
_MAX_UNASKED = 20_000
_KEY = re.compile("[0-9]{10}-[0-9]{10}")


def key_of(ledger: int, size: int) -> str:
    first = ledger - ledger % size
    return f"{first:010d}-{first + size - 1:010d}"


def is_key(text: str, size: int) -> bool:
    """The UI lets anyone add a partition of any name."""
    return text[:10].isdecimal() and text == key_of(int(text[:10]), size)


def span_of(key: str) -> Span:
    first, last = map(int, key.split("-"))
    return Span(max(first, FIRST_LEDGER), min(last, LAST_LEDGER))


def keys_of(spans: Iterable[Span], size: int) -> list[str]:
    spans = list(spans)
    if sum(span.size for span in spans) > MAX_PARTITIONS * size:
        raise ConfigError(
            f"that is over the limit of {MAX_PARTITIONS:,} partitions of {size} ledgers (PARTITION_LEDGERS)"
        )
    return sorted({key_of(piece.first, size) for span in spans for piece in span.split(size)})


def register(instance: dg.DagsterInstance, database: Database, spans: Sequence[Span]) -> None:
    """Adds the partitions of the spans, and all earlier ones unless they are too many for the UI.

    Dagster orders partitions as they were added, so any that should come after a new one are added again.
    """
    size = database.partition_ledgers
    with database.connect() as connection:
        connection.execute("select pg_advisory_lock(%s, 2)", [Lock.SCHEMA.value])
        floor = min(-(-read_progress(connection).retention_floor // size) * size, min(spans).first)
        last = max(span.last for span in spans)
        offered = [Span(floor, last)] if last - floor < _MAX_UNASKED * size else spans
        held = instance.get_dynamic_partitions(NAME)
        if new := sorted(set(keys_of(offered, size)).difference(held)):
            later = [key for key in held if key > new[0]]
            for key in later:
                instance.delete_dynamic_partition(NAME, key)
            instance.add_dynamic_partitions(NAME, sorted(new + later))


def retire(instance: dg.DagsterInstance, floor: int, keeping: Ranges) -> None:
    """Removes the partitions that retention has cut into, since Dagster cannot mark one as no longer materialized.
    Those with ledgers in `keeping` stay, because runs are still needed for them."""
    for key in instance.get_dynamic_partitions(NAME):
        if floor and key < f"{floor:010d}" and not (_KEY.fullmatch(key) and keeping & Ranges([span_of(key)])):
            instance.delete_dynamic_partition(NAME, key)
