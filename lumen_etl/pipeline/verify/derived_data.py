"""Checks and restores the bookkeeping that follows from the rows, and that decides which rows a query finds.

That is locators, summaries, close times, contracts' versions and totals. Restoring them needs no source, and changes
no table's history.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from lumen_etl.chain.ranges import LAST_LEDGER, Ranges, Span
from lumen_etl.pipeline.interfaces import observation_audit
from lumen_etl.store.audit import locator_audit, row_audit, totals
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import Connection, Lock
from lumen_etl.store.publishing import publishing
from lumen_etl.store.schema import segments
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.store.schema.tables import EVENTS, TableSpec
from lumen_etl.store.write import latest, merging, summaries


def check(connection: Connection, spec: TableSpec, segment: Span) -> dict[str, Ranges]:
    """The bad ledgers of each thing that is kept about a table, whose rows must be sound."""
    found = {
        f"summaries of {spec.name}": Ranges.union(row_audit.miscounted(connection, spec, segment).misstated.values())
    }
    damaged = locator_audit.damaged(connection, _as_located(connection, spec, segment), segment)
    found |= {f"locators of {lookup}": ledgers for lookup, ledgers in damaged.items()}
    if spec == EVENTS:
        found["close times"] = row_audit.mistimed(connection, segment)
        found["contract versions"] = observation_audit.ledgers_of(observation_audit.unrecorded(connection, segment))
    return found


def restore(connection: Connection, spec: TableSpec, segment: Span) -> None:
    """For a table whose rows are sound."""
    locator_audit.restore(connection, _as_located(connection, spec, segment), segment)
    if misstated := row_audit.miscounted(connection, spec, segment).misstated:
        with _publishing_afterwards(connection, segment):
            rows = next(iter(segments.attached(connection, spec.name, segment.first)), None)
            summaries.recount(connection, spec.name, segment.first, Scope(segment, frozenset(misstated)), rows)
    if spec == EVENTS:
        renew_checksum(connection, segment)
        if mistimed := row_audit.mistimed(connection, segment):
            with _publishing_afterwards(connection, segment):
                row_audit.restore_times(connection, mistimed)
        if unrecorded := observation_audit.unrecorded(connection, segment):
            with _segment_transaction(connection, segment), publishing(connection):
                observation_audit.restore(connection, unrecorded)


def renew_checksum(connection: Connection, segment: Span) -> None:
    """Lets rebuilds go by the segment's locators, which must be sound."""
    with _segment_transaction(connection, segment):
        locator_audit.renew_checksum(connection, segment.first)


def check_totals(connection: Connection) -> dict[str, str]:
    """What is wrong with each thing that belongs to no one segment."""
    found = {}
    if wrong := totals.wrong_contracts(connection):
        found["lumen.contracts"] = f"for {wrong[0]}" + (f" and {len(wrong) - 1:,} more" if wrong[1:] else "")
    if totals.is_event_count_wrong(connection):
        found["lumen.progress"] = "in its count of events"
    return found | {spec.name: f"in ledgers {ledgers}" for spec, ledgers in _unread(connection)}


def restore_totals(connection: Connection) -> None:
    with publishing(connection):
        totals.restore(connection)
        for spec, ledgers in _unread(connection):
            # These rows give way to the newest that their keys have in any segment.
            unread = Scope(Span(min(next(iter(ledgers)).first, LAST_LEDGER), LAST_LEDGER))
            latest.enqueue(connection, spec, [unread], rewinds_lookups=False)
    for failure in merging.merge(connection, wait=True).values():
        raise failure


def _unread(connection: Connection) -> Iterable[tuple[TableSpec, Ranges]]:
    """A latest table's row from a ledger that was never read would outrank every true row of its key."""
    followers = latest.all_followers(declared_tables(connection).values())
    return [(spec, ledgers) for spec in followers if (ledgers := row_audit.beyond_last_ledger(connection, spec))]


def _as_located(connection: Connection, spec: TableSpec, segment: Span) -> TableSpec:
    """The table without the indexes that are newer than the segment. Readers expect no locators for those."""
    newer = {name for name in spec.located_columns if segments.without_indexes(connection, spec, [name], segment.first)}
    return replace(spec, indexes=tuple(index for index in spec.indexes if index[0] not in newer))


@contextmanager
def _segment_transaction(connection: Connection, segment: Span) -> Iterator[None]:
    """Runs the block in a transaction that holds the segment's lock."""
    with connection.transaction():
        connection.execute("select pg_advisory_xact_lock(%s, %s)", [Lock.SEGMENT.value, segment.first])
        yield


@contextmanager
def _publishing_afterwards(connection: Connection, segment: Span) -> Iterator[None]:
    """The publish lock comes last, so that only the writers of this segment wait for the work."""
    with _segment_transaction(connection, segment):
        yield
        with publishing(connection):
            pass  # The block has made the change, and readers only need to hear of it.
