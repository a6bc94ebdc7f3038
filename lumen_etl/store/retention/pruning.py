"""Removes ledgers from the database: the old ones for retention, or all of them to start over.

The *floor* is the oldest ledger to keep. A *segment* is a PostgreSQL partition, and is identified by its first ledger.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

from psycopg import Rollback, sql

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.store.coverage import rewinds
from lumen_etl.store.coverage.groups import name_of
from lumen_etl.store.coverage.records import to_multirange
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.locators import locator_index
from lumen_etl.store.postgres.database import Connection, Lock, scalar
from lumen_etl.store.publishing import publishing
from lumen_etl.store.retention import tombstones
from lumen_etl.store.rollups.aggregation import Aggregator
from lumen_etl.store.rollups.freezing import Freeze, freezing, record_frozen
from lumen_etl.store.rollups.schema import hidden_tables
from lumen_etl.store.schema import segments
from lumen_etl.store.schema.ddl import physical
from lumen_etl.store.schema.declarations import declared_tables, raw_tables_in
from lumen_etl.store.schema.key_lifecycle import KeyLifecycle
from lumen_etl.store.schema.tables import CHANGES, EVENTS, RAW_TABLES, TableSpec
from lumen_etl.store.schema.user_objects import dependents
from lumen_etl.store.write import latest, summaries


def prune(
    connection: Connection,
    floor: int,
    segment_ledgers: int,
    tables: Collection[str] = (),
    as_of: int | None = None,
    lifetimes: Mapping[str, KeyLifecycle] | None = None,
    rollups: Sequence[Aggregator] = (),
) -> None:
    """Drops the ledgers below `floor`, oldest first.

    Gaps stay wanted, both those of the raw tables and those of the plugins' `tables`. Latest tables keep their rows,
    except that the tables in `lifetimes` lose their deleted keys. Pruning stops at rows that came with a rewind later
    than generation `as_of`, since no subscription has had a chance to read those. It leaves a segment that one of
    the `rollups` has yet to count.

    Raises LockNotAvailable if a long query is reading a table. What was dropped by then stays dropped.
    """
    latest_tables = latest.all_latest_tables(declared_tables(connection).values())
    with_tombstones = {spec: lifecycle for spec in latest_tables if (lifecycle := (lifetimes or {}).get(spec.name))}
    rows = connection.execute(
        "select distinct segment from lumen.summaries where segment < %s and first_ledger < %s order by 1",
        [floor, floor],
    )
    for (segment,) in rows.fetchall():
        end = segment + segment_ledgers
        with (
            freezing(connection, rollups, Span(segment, end - 1), min(floor, end)) as freeze,
            _locked_segment(connection, segment),
        ):
            if as_of is not None and rewinds.any_below(connection, as_of, min(floor, end)):
                return
            if freeze is None or freeze.must_wait():
                continue
            # This commits separately, so that a drop which has to be tried again does not repeat it.
            for spec, lifecycle in with_tombstones.items():
                tombstones.note_first_rows(connection, spec, lifecycle, segment, floor)
            _prune_segment(connection, segment, min(floor, end), tables, freeze, whole=end <= floor)
    with publishing(connection) as publication:
        publication.has_changes = floor > 0
        # This covers the ledgers that have no rows. Rows that a backfill has committed meanwhile must keep their
        # coverage until the next round.
        oldest = connection.execute("select min(first_ledger) from lumen.summaries where segment < %s", [floor])
        _record_pruned(connection, min(floor, oldest.fetchall()[0][0] or floor), tables)
    for spec in with_tombstones:
        while _drop_tombstones(connection, spec):
            pass


@contextmanager
def _locked_segment(connection: Connection, segment: int) -> Iterator[None]:
    connection.execute("select pg_advisory_lock(%s, %s)", [Lock.SEGMENT.value, segment])
    try:
        yield
    finally:
        if not connection.closed:
            connection.execute("select pg_advisory_unlock(%s, %s)", [Lock.SEGMENT.value, segment])


def _drop_tombstones(connection: Connection, spec: TableSpec) -> bool:
    """Drops one batch of a latest table's deleted keys. Returns False once none is left."""
    with connection.transaction():
        latest.lock_rows(connection, spec)
        return tombstones.drop_batch(connection, spec)


def _prune_segment(
    connection: Connection, segment: int, floor: int, tables: Collection[str], freeze: Freeze, *, whole: bool
) -> None:
    """Removes a segment's ledgers below `floor` from every table, in one transaction.

    If that is the `whole` segment, its tables are dropped. Otherwise the rows are deleted.
    """
    with connection.transaction():
        _roll_back_if_unmerged(connection, Span(segment, floor - 1))
        freeze.apply()
        to_drop, losses = [], {}
        for spec in declared_tables(connection).values():
            for name in segments.attached(connection, spec.name, segment):
                if whole:
                    to_drop.append(name)
                    for lookup in locator_index.lookups_of(spec):
                        locator_index.delete(connection, lookup, segment)
                else:
                    connection.execute(sql.SQL("delete from {} where ledger < {}").format(physical(name), floor))
                everything = Scope(Span(segment, floor))
                losses[spec.name] = summaries.recount(
                    connection, spec.name, segment, everything, None if whole else name
                )
        # A segment that a user's view selects from cannot be dropped, so it is truncated.
        in_use = [name for name in to_drop if dependents(connection, [name])]
        with publishing(connection):
            _roll_back_if_unmerged(
                connection, Span(segment, floor - 1)
            )  # A latest table may have been declared meanwhile.
            if freeze.must_wait():
                raise Rollback
            lost = losses.get(EVENTS.name, {})
            summaries.update_contracts(connection, lost)
            connection.execute("update lumen.progress set events_stored = events_stored + %s", [sum(lost.values())])
            _record_pruned(connection, floor, tables, since=segment)
        connection.execute(segments.BRIEF_LOCK_WAIT)
        if unused := [physical(name) for name in to_drop if name not in in_use]:
            connection.execute(sql.SQL("drop table {}").format(sql.SQL(", ").join(unused)))
        for name in in_use:
            connection.execute(sql.SQL("truncate {}").format(physical(name)))


def _roll_back_if_unmerged(connection: Connection, span: Span) -> None:
    """Rolls the transaction back if a latest table has yet to merge any of the span, leaving it for a later round."""
    if latest.is_queued(connection, latest.all_latest_tables(declared_tables(connection).values()), span):
        raise Rollback


def _record_pruned(connection: Connection, floor: int, tables: Collection[str], since: int = 0) -> None:
    """Updates the bookkeeping for dropped ledgers, from `since` to just below `floor`. Call it under the publish lock.

    Their coverage moves to `lumen.pruned`, and their headers and skips are deleted. They stop being wanted, except for
    the gaps of the raw tables and of the plugins' `tables`.
    """
    if floor <= since:
        return
    span = Span(since, floor - 1)
    gone, unfilled = to_multirange(span), _unfilled_gaps(connection, span, tables)
    record_frozen(connection, span)
    connection.execute(
        """insert into lumen.pruned as stored
           select table_name, contract_id, range_agg(ledgers * %s) from lumen.coverage where ledgers && %s group by 1, 2
           on conflict (table_name, contract_id) do update set ledgers = stored.ledgers + excluded.ledgers""",
        [gone, gone],
    )
    for name in (sql.Identifier("lumen", table) for table in ("coverage", "wanted", "skipped")):
        connection.execute(
            sql.SQL("update {} set ledgers = ledgers - %s where ledgers && %s").format(name), [gone, gone]
        )
        connection.execute(sql.SQL("delete from {} where isempty(ledgers)").format(name))
    connection.cursor().executemany(
        """insert into lumen.wanted as asked values (%s, %s, %s)
           on conflict (table_name, contract_id) do update set ledgers = asked.ledgers + excluded.ledgers""",
        [(raw, name_of(contract), to_multirange(*ledgers)) for (raw, contract), ledgers in unfilled.items() if ledgers],
    )
    connection.execute("delete from lumen.ledgers where sequence >= %s and sequence < %s", [since, floor])
    connection.execute(
        "update lumen.progress set retention_floor = greatest(retention_floor, %s), prunings = prunings + 1", [floor]
    )


def _unfilled_gaps(connection: Connection, span: Span, tables: Collection[str]) -> dict[tuple[str, str], Ranges]:
    """Returns the wanted ledgers that some table has never stored, and that must therefore be read again.

    The keys are a name in `lumen.wanted` and a contract. A plugin's table does not need the ledgers from before it was
    first built, and ledgers that are stored but stale do not count as missing.
    """
    unfilled: dict[tuple[str, str], Ranges] = defaultdict(Ranges)
    plugins = [spec for name, spec in declared_tables(connection).items() if name in tables and spec not in RAW_TABLES]
    for spec in (*(raw for raw in raw_tables_in(connection) if raw.public), *plugins):
        status, needed = TableStatus.read(connection, spec, span), Ranges([span])
        if spec in plugins and status.gaps:
            query = """select min(lower(ledgers)) from (select table_name, ledgers from lumen.coverage union all
                       select table_name, ledgers from lumen.pruned) as built where table_name = %s"""
            needed &= Ranges([(scalar(connection, query, [spec.name]) or span.last + 1, span.last)])
        for contract, gaps in status.gaps_where(is_chosen=True).items():
            unfilled[spec.chosen_as, contract] |= gaps - status.coverage.stored_for(contract)
        for contract, gaps in status.gaps_where(is_chosen=False).items():
            for raw in {EVENTS.name, spec.wanted_as, *([CHANGES.name] if spec.needs_state else [])}:
                unfilled[raw, contract] |= needed & gaps - status.coverage.stored_for(contract)
    return unfilled


def erase(connection: Connection) -> None:
    """Empties every table, and records a rewind of each to the start. It is safe to run again after a crash."""
    declared = declared_tables(connection).values()
    with publishing(connection):
        connection.execute(
            """truncate lumen.coverage, lumen.wanted, lumen.skipped, lumen.pruned, lumen.summaries, lumen.contracts,
               lumen.locators, lumen.sightings, lumen.versions, lumen.instances, lumen.unsorted_changes,
               lumen.locator_checksums, lumen.unmerged, lumen.tombstone_sweeps, lumen.first_rows, lumen.requests,
               lumen.snapshots, lumen.displaced_seeds, lumen.selectors, lumen.members, lumen.activity,
               lumen.code_references"""
        )
        for spec in declared:
            rewinds.record(connection, rewinds.Rewind(rewinds.RewindTarget(spec.name)))
        connection.execute(
            "update lumen.progress set followed_from = null, followed_contracts = null, retention_floor = 0"
        )
    for spec in declared:
        if spec.latest_of:
            tables = map(physical, [spec.name, *hidden_tables(spec)])
            connection.execute(sql.SQL("truncate {}").format(sql.SQL(", ").join(tables)))
        _drop_segments(connection, spec)
    # The headers go last. While they remain, no writer can add the new chain to what is left of the old one.
    with connection.transaction():
        connection.execute("truncate lumen.ledgers")
        connection.execute(
            """update lumen.progress set last_ledger = null, chain_tip = null, advanced_at = null, follower_next = null,
               events_stored = 0"""
        )


def _drop_segments(connection: Connection, spec: TableSpec) -> None:
    for name in segments.attached(connection, spec.name):  # One transaction each, so that locks do not run out.
        connection.execute(sql.SQL("drop table {}").format(physical(name)))
