"""Converts between ledgers and Dagster's partitions, and keeps Dagster's list of partitions.

A partition is PARTITION_LEDGERS ledgers that start at a multiple of that size. Its key names the first and the last,
like `0050450000-0050459999`, so keys sort in the order of their ledgers.
"""

from collections.abc import Iterable, Sequence

import dagster as dg

from lumen_etl.chain.ranges import FIRST_LEDGER, LAST_LEDGER, Ranges, Span
from lumen_etl.errors import ConfigError
from lumen_etl.orchestration import internals
from lumen_etl.orchestration.locks import DagsterLock, locked_connection
from lumen_etl.orchestration.names import Names
from lumen_etl.store.coverage.progress import read_progress
from lumen_etl.store.postgres.database import Database, Lock, lock_holders

MAX_PARTITIONS = 100_000
# The most partitions that are listed without anyone having asked for their ledgers. More would slow the UI.
MAX_OFFERED = 20_000
# A contract filter or a choice of tables stores little of each partition, so one run stores up to this many.
SPARSE_PARTITIONS_PER_RUN = 100


def key_of(ledger: int, size: int) -> str:
    first = ledger - ledger % size
    return f"{first:010d}-{first + size - 1:010d}"


def is_key(text: str, size: int) -> bool:
    """Returns whether the text is the key of a partition of this size. The UI lets anyone add a key of any form."""
    return text[:10].isdecimal() and text == key_of(int(text[:10]), size)


def span_of(key: str) -> Span:
    first, last = map(int, key.split("-"))
    return Span(max(first, FIRST_LEDGER), min(last, LAST_LEDGER))


def span_from(key: str, count: int, size: int) -> Span:
    """Returns the ledgers of `count` partitions of this size, of which the first has this key."""
    first, last = span_of(key)
    return Span(first, min(last + (count - 1) * size, LAST_LEDGER))


def first_keys(keys: Iterable[str], count: int, size: int) -> list[str]:
    """Returns the keys at which runs of `count` partitions must start to store all of these ordered keys."""
    starts: list[str] = []
    for key in keys:
        if not starts or span_of(key).first > span_from(starts[-1], count, size).last:
            starts.append(key)
    return starts


def keys_of(spans: Iterable[Span], size: int) -> list[str]:
    """Returns the keys of the partitions that the spans touch, in order."""
    spans = list(spans)
    if sum(span.size for span in spans) > MAX_PARTITIONS * size:
        raise ConfigError(
            f"that is over the limit of {MAX_PARTITIONS:,} partitions of {size} ledgers (PARTITION_LEDGERS)"
        )
    return sorted({key_of(piece.first, size) for span in spans for piece in span.split(size)})


def keys_within(ledgers: Ranges, size: int) -> set[str]:
    """Returns the keys of the partitions that lie wholly within these ledgers."""
    keys: set[str] = set()
    for span in ledgers:
        first = 0 if span.first <= FIRST_LEDGER else first_whole_partition(span.first, size)
        keys.update(key_of(start, size) for start in range(first, span.last - size + 2, size))
    return keys


def first_whole_partition(ledger: int, size: int) -> int:
    """Returns the first ledger of the first partition that starts at or after this ledger."""
    return -(-ledger // size) * size


def register(instance: dg.DagsterInstance, names: Names, database: Database, spans: Sequence[Span]) -> None:
    """Lists the partitions of the spans. All earlier ones that retention keeps are listed too, unless too many."""
    size = database.partition_ledgers
    with locked_connection(database, DagsterLock.PARTITIONS) as connection:
        first_kept = first_whole_partition(read_progress(connection).retention_floor, size)
        from_start = Span(min(first_kept, min(spans).first), max(span.last for span in spans))
        to_list = [from_start] if from_start.size <= MAX_OFFERED * size else spans
        listed = instance.get_dynamic_partitions(names.partitions)
        if new := set(keys_of(to_list, size)).difference(listed):
            # Dagster orders partitions as they were added, so those that belong after a new one must move.
            first_new = min(new)
            later = {key for key in listed if key > first_new}
            internals.append_partitions(instance, names.partitions, sorted(new | later))


def remove_pruned(instance: dg.DagsterInstance, names: Names, database: Database, keep: Ranges) -> None:
    """Unlists the partitions that retention has cut into, except those with a ledger in `keep`.

    It does nothing while a backfill command is running, because that may be loading ledgers which retention will drop.
    """
    with locked_connection(database, DagsterLock.PARTITIONS) as connection:
        retention_floor = read_progress(connection).retention_floor
        if not retention_floor or lock_holders(connection, Lock.BACKFILL):
            return
        size, first_kept_key = database.partition_ledgers, f"{retention_floor:010d}"
        for key in instance.get_dynamic_partitions(names.partitions):
            if key < first_kept_key and not (is_key(key, size) and keep & Ranges([span_of(key)])):
                instance.delete_dynamic_partition(names.partitions, key)


def forget_everything(instance: dg.DagsterInstance, names: Names, tables: Iterable[str]) -> None:
    """Wipes the tables' assets and unlists every partition, for a database that is about to be emptied."""
    instance.wipe_assets([names.asset_key(table) for table in tables])
    for key in instance.get_dynamic_partitions(names.partitions):
        instance.delete_dynamic_partition(names.partitions, key)
