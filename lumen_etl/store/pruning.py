"""Removes ledgers: the old ones for retention, or all of them to start over."""

from psycopg import sql

from lumen_etl.ranges import Span
from lumen_etl.store import locators, progress, rewinds, segments, summaries
from lumen_etl.store.coverage import to_multirange
from lumen_etl.store.database import Connection, Lock, lock_for_transaction
from lumen_etl.store.ddl import physical
from lumen_etl.store.schema import declared_tables
from lumen_etl.store.scope import Scope
from lumen_etl.store.tables import EVENTS, TableSpec


def retention_floor(newest: int, retention: int, segment_ledgers: int) -> int:
    """The oldest ledger to keep. It moves a segment at a time, which costs no row deletes, unless that would keep
    over twice what was asked."""
    step = segment_ledgers if retention >= segment_ledgers else max(retention // 10, 1)
    return max(newest + 1 - retention, 0) // step * step


def prune(connection: Connection, floor: int, segment_ledgers: int) -> None:
    """Drops the ledgers below `floor`, oldest first. Latest tables keep their rows.

    Raises LockNotAvailable if a long query is reading a table; what was done by then stays done.
    """
    rows = connection.execute(
        "select distinct segment from lumen.summaries where segment < %s and first_ledger < %s order by 1",
        [floor, floor],
    )
    for (segment,) in rows.fetchall():
        _prune_segment(connection, segment, min(floor, segment + segment_ledgers), segment + segment_ledgers <= floor)
    with connection.transaction():
        lock_for_transaction(connection, Lock.PUBLISH)
        # Rows that a backfill committed meanwhile must keep their coverage until the next round.
        oldest = connection.execute("select min(first_ledger) from lumen.summaries where segment < %s", [floor])
        _forget(connection, min(floor, oldest.fetchall()[0][0] or floor))


def _prune_segment(connection: Connection, segment: int, floor: int, whole: bool) -> None:
    with connection.transaction():
        connection.execute("select pg_advisory_xact_lock(%s, %s)", [Lock.SEGMENT.value, segment])
        doomed, losses = [], {}
        for spec in declared_tables(connection).values():
            for name in segments.attached(connection, spec.name, segment):
                if whole:
                    doomed.append(physical(name))
                    for lookup in locators.lookups_of(spec):
                        locators.delete(connection, lookup, segment)
                else:
                    connection.execute(sql.SQL("delete from {} where ledger < {}").format(physical(name), floor))
                everything = Scope(Span(segment, floor))
                losses[spec.name] = summaries.recount(
                    connection, spec.name, segment, everything, None if whole else name
                )
        lock_for_transaction(connection, Lock.PUBLISH)
        lost = losses.get(EVENTS.name, {})
        summaries.update_contracts(connection, lost)
        connection.execute("update lumen.progress set events_stored = events_stored + %s", [sum(lost.values())])
        _forget(connection, floor, since=segment)
        if doomed:
            connection.execute(segments.BRIEF_LOCK_WAIT)
            connection.execute(sql.SQL("drop table {}").format(sql.SQL(", ").join(doomed)))


def _forget(connection: Connection, floor: int, since: int = 0) -> None:
    gone = to_multirange(Span(since, floor - 1))
    connection.execute(
        """insert into lumen.pruned as held
           select table_name, contract_id, range_agg(ledgers * %s) from lumen.coverage where ledgers && %s group by 1, 2
           on conflict (table_name, contract_id) do update set ledgers = held.ledgers + excluded.ledgers""",
        [gone, gone],
    )
    for name in (sql.Identifier("lumen", table) for table in ("coverage", "wanted", "skipped")):
        connection.execute(
            sql.SQL("update {} set ledgers = ledgers - %s where ledgers && %s").format(name), [gone, gone]
        )
        connection.execute(sql.SQL("delete from {} where isempty(ledgers)").format(name))
    connection.execute("delete from lumen.ledgers where sequence >= %s and sequence < %s", [since, floor])
    connection.execute("update lumen.progress set retention_floor = greatest(retention_floor, %s)", [floor])
    progress.record_change(connection)


def erase(connection: Connection) -> None:
    """Empties every table, and announces a rewind of each to the start. Safe to run again after a crash."""
    declared = declared_tables(connection).values()
    with connection.transaction():
        lock_for_transaction(connection, Lock.PUBLISH)
        connection.execute(
            """truncate lumen.coverage, lumen.wanted, lumen.skipped, lumen.pruned, lumen.summaries, lumen.contracts,
               lumen.locators, lumen.sightings, lumen.versions, lumen.instances"""
        )
        for spec in declared:
            rewinds.record(connection, rewinds.Rewind(spec.name))
        connection.execute("update lumen.progress set followed_from = null, retention_floor = 0")
        progress.record_change(connection)
    for spec in declared:
        if spec.latest_of:
            connection.execute(sql.SQL("truncate {}").format(physical(spec.name)))
        _drop_segments(connection, spec)
    # Last, because until the old hashes go, no writer can add the new chain to what is left of the old.
    with connection.transaction():
        connection.execute("truncate lumen.ledgers")
        connection.execute(
            """update lumen.progress set last_ledger = null, chain_tip = null, advanced_at = null, follower_next = null,
               events_stored = 0"""
        )


def drop_table(connection: Connection, spec: TableSpec) -> None:
    """Removes a plugin's table and all record of it. Safe to run again after a crash."""
    with connection.transaction():
        lock_for_transaction(connection, Lock.PUBLISH)
        connection.execute(sql.SQL("drop view if exists {}").format(sql.Identifier("public", spec.name)))
        for table in ("coverage", "skipped", "pruned", "summaries"):
            statement = sql.SQL("delete from {} where table_name = %s").format(sql.Identifier("lumen", table))
            connection.execute(statement, [spec.name])
        connection.execute("delete from lumen.locators where lookup = any(%s)", [locators.lookups_of(spec)])
        rewinds.record(connection, rewinds.Rewind(spec.name))
        progress.record_change(connection)
    _drop_segments(connection, spec)
    with connection.transaction():
        connection.execute(sql.SQL("drop table {}").format(physical(spec.name)))
        connection.execute("delete from lumen.tables where name = %s", [spec.name])
        progress.record_change(connection)


def _drop_segments(connection: Connection, spec: TableSpec) -> None:
    for name in segments.attached(connection, spec.name):  # One at a time, to stay within the lock table.
        connection.execute(sql.SQL("drop table {}").format(physical(name)))
