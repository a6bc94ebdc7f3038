"""Checks and restores the data that is derived from a table's rows, and that decides which rows a query finds.

For each segment (a PostgreSQL partition), that is the locators (an index from hashed values to ledgers), the summaries
(each contract's row count and ledger range), the ledgers' close times and the contracts' versions. For the whole
database, it is the totals. Restoring these needs no source, and changes no table's history.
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
    """Returns the ledgers where each kind of derived data is wrong for the table, by a label to show the user.

    The table's own rows must be undamaged, because they are taken as the truth.
    """
    found = {
        f"summaries of {spec.name}": Ranges.union(
            row_audit.find_miscounts(connection, spec, segment).misstated.values()
        )
    }
    damaged = locator_audit.damaged_ledgers(connection, _without_newer_indexes(connection, spec, segment), segment)
    found |= {f"locators of {lookup}": ledgers for lookup, ledgers in damaged.items()}
    if spec == EVENTS:
        found["close times"] = row_audit.mistimed_ledgers(connection, segment)
        found["contract versions"] = observation_audit.ledgers_of(observation_audit.unrecorded(connection, segment))
    return found


def restore(connection: Connection, spec: TableSpec, segment: Span) -> None:
    """Recomputes the table's derived data in the segment wherever it is wrong. The table's rows must be undamaged."""
    locator_audit.restore(connection, _without_newer_indexes(connection, spec, segment), segment)
    if misstated := row_audit.find_miscounts(connection, spec, segment).misstated:
        with _publishing_afterwards(connection, segment):
            segment_table = next(iter(segments.attached(connection, spec.name, segment.first)), None)
            summaries.recount(connection, spec.name, segment.first, Scope(segment, frozenset(misstated)), segment_table)
    if spec == EVENTS:
        renew_checksum(connection, segment)
        if mistimed := row_audit.mistimed_ledgers(connection, segment):
            with _publishing_afterwards(connection, segment):
                row_audit.restore_times(connection, mistimed)
        if unrecorded := observation_audit.unrecorded(connection, segment):
            with _segment_transaction(connection, segment), publishing(connection):
                observation_audit.restore(connection, unrecorded)


def renew_checksum(connection: Connection, segment: Span) -> None:
    """Records the checksum of the segment's locators, so that rebuilds trust them. They must be undamaged."""
    with _segment_transaction(connection, segment):
        locator_audit.renew_checksum(connection, segment.first)


def check_totals(connection: Connection) -> dict[str, str]:
    """Checks the data that spans all segments: the list of contracts, the count of events and the latest tables.

    Returns a phrase that says where each damaged table is wrong, by its name.
    """
    found = {}
    if wrong := totals.wrong_contracts(connection):
        found["lumen.contracts"] = f"for {wrong[0]}" + (f" and {len(wrong) - 1:,} more" if wrong[1:] else "")
    if totals.is_event_count_wrong(connection):
        found["lumen.progress"] = "in its count of events"
    return found | {spec.name: f"in ledgers {ledgers}" for spec, ledgers in _rows_beyond_last_ledger(connection)}


def restore_totals(connection: Connection) -> None:
    """Recomputes what `check_totals` checks. Raises if a latest table cannot be brought up to date."""
    with publishing(connection):
        totals.restore(connection)
        for spec, ledgers in _rows_beyond_last_ledger(connection):
            # Merging these ledgers replaces each such row with the newest that its key has in any segment.
            beyond = Scope(Span(min(next(iter(ledgers)).first, LAST_LEDGER), LAST_LEDGER))
            latest.enqueue(connection, spec, [beyond], rewinds_lookups=False)
    for failure in merging.merge(connection, wait=True).values():
        raise failure


def _rows_beyond_last_ledger(connection: Connection) -> Iterable[tuple[TableSpec, Ranges]]:
    """Returns each latest table that has rows from beyond the last ledger ever read, with those rows' ledgers.

    Such a row would count as newer than every true row of its key, and so would never be replaced.
    """
    latest_specs = latest.all_latest_tables(declared_tables(connection).values())
    return [(spec, ledgers) for spec in latest_specs if (ledgers := row_audit.beyond_last_ledger(connection, spec))]


def _without_newer_indexes(connection: Connection, spec: TableSpec, segment: Span) -> TableSpec:
    """Returns the table spec without the indexes that were added after the segment was built.

    Readers expect the segment to have no locators for those, so their absence is not damage.
    """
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
    """Runs the block under the segment's lock, and then tells readers of the change in the same transaction.

    The publish lock, which every writer needs, is taken last, so that only this segment's writers wait for the block.
    """
    with _segment_transaction(connection, segment):
        yield
        with publishing(connection):
            pass  # The block has made the change, and readers only need to hear of it.
