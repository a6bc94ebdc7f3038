"""Lets a rollup's totals outlive retention, by turning the live parts of the ledgers that it drops into frozen ones.

The package's docstring defines those terms. Neither freezing nor thawing changes a total. The *floor* is the oldest
ledger that retention keeps.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from psycopg import sql

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.errors import PluginError
from lumen_etl.store.coverage.records import read_coverage, read_pruned, to_multirange
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import Connection, Lock
from lumen_etl.store.publishing import publishing
from lumen_etl.store.rollups import locking, queue, statements
from lumen_etl.store.rollups.aggregation import Aggregator, as_json
from lumen_etl.store.rollups.counting import StoredCount
from lumen_etl.store.schema.ddl import physical
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.store.schema.tables import TableSpec

_PARTS_PER_INSERT = 20_000

_RECORD_FROZEN = """
insert into lumen.pruned as stored
select %(table)s, contract_id, ledgers from (
    select contract_id, range_agg(ledgers * %(gone)s) - (
        select coalesce(range_agg(int4range(first_ledger, last_ledger + 1)), '{}') from lumen.unmerged
        where table_name = %(table)s) as ledgers
    from lumen.coverage where table_name = %(source)s and ledgers && %(gone)s group by 1) as counted
where not isempty(ledgers)
on conflict (table_name, contract_id) do update set ledgers = stored.ledgers + excluded.ledgers"""


class Freeze:
    """The rollups' share in dropping a segment's ledgers below the floor. `freezing` makes one.

    Retention waits for the rollups that this process can count. It does not wait for the others, whose plugins are
    gone or have changed, or the disk would fill. Where those cannot be frozen, they lose the dropped ledgers.
    """

    def __init__(self, connection: Connection, segment: Span, floor: int, aggregators: Sequence[Aggregator]) -> None:
        self._connection, self._segment, self._floor = connection, segment, floor
        self._specs = {each.spec.name: each.spec for each in aggregators}
        self._frozen: list[str] | None = None
        """The names of the rollups that `apply` has frozen, or None before that."""
        self._counts: dict[str, tuple[StoredCount, StoredCount]] = {}
        """By rollup, the counts below the floor and from it on, if the floor lies within the segment."""
        if floor <= segment.last:
            spans = Scope(Span(segment.first, floor - 1)), Scope(Span(floor, segment.last))
            for each in aggregators:
                self._counts[each.spec.name] = (
                    StoredCount(connection, each, spans[0]),
                    StoredCount(connection, each, spans[1]),
                )

    def must_wait(self) -> bool:
        """Returns whether a rollup that is or will be frozen has yet to recount any of the segment.

        After `apply`, ask again under the publish lock, since a rollup may have been redeclared meanwhile.
        """
        tables = self._specs if self._frozen is None else self._frozen
        return bool(queue.entries(self._connection, tables, self._segment))

    def count(self) -> None:
        """Counts the rows on both sides of the floor, as far as that has not been done."""
        for name, counts in list(self._counts.items()):
            try:
                for count in counts:
                    count.update()
            except PluginError:
                del self._counts[name]  # `apply` queues the segment, and the recount reports the error.

    def apply(self) -> None:
        """Freezes the parts. Call it under the segment's lock, in the transaction that then drops the rows."""
        connection, segment = self._connection, self._segment
        self.count()
        self._frozen = []
        for spec in queue.rollups_among(declared_tables(connection).values()):
            if self._floor > segment.last and not queue.entries(connection, [spec.name], segment):
                _move_parts(connection, spec, segment, to_frozen=True)
            elif spec.name in self._counts and locking.counts_alike(spec, self._specs[spec.name]):
                self._split_parts(spec, *self._counts[spec.name])
            else:
                connection.execute(
                    "delete from lumen.unmerged where table_name = %s and last_ledger between %s and %s",
                    [spec.name, *segment],
                )
                queue.enqueue(connection, spec, Scope(segment))
                continue
            self._frozen.append(spec.name)

    def _split_parts(self, spec: TableSpec, dropped: StoredCount, kept: StoredCount) -> None:
        """Replaces the segment's live parts with frozen ones for the dropped rows, and live ones for the kept rows."""
        delete = sql.SQL('delete from {} where "$segment" = {} and not "$is_frozen"')
        self._connection.execute(delete.format(physical(statements.parts_name(spec)), self._segment.first))
        for count in (dropped, kept):
            insert = statements.upsert_parts(spec, sql.SQL(statements.sent_parts(spec)), are_frozen=count is dropped)
            for parts in count.slices(_PARTS_PER_INSERT):
                self._connection.execute(insert, {"parts": as_json(parts), "segment": self._segment.first})


@contextmanager
def freezing(
    connection: Connection, aggregators: Sequence[Aggregator], segment: Span, floor: int
) -> Iterator[Freeze | None]:
    """Yields a Freeze that has done its slow counting, or None if retention must leave the segment for a later round.

    Enter it before taking the segment's lock. No recount of these rollups runs during the block.
    """
    declared = declared_tables(connection)
    current = [each for each in aggregators if locking.counts_alike(each.spec, declared.get(each.spec.name))]
    freeze = Freeze(connection, segment, floor, current)
    with ExitStack() as locks:
        taken = (locking.session_lock(connection, Lock.MERGE, each.spec.name, wait=False) for each in current)
        if not all(map(locks.enter_context, taken)) or freeze.must_wait():
            yield None
        else:
            freeze.count()
            yield freeze


def record_frozen(connection: Connection, span: Span) -> None:
    """Records that the rollups' frozen parts count what their sources store of the span, except what is queued.

    Call it under the publish lock, before the sources' coverage of the span is deleted.
    """
    parameters = [
        {"table": spec.name, "source": spec.latest_of, "gone": to_multirange(span)}
        for spec in queue.rollups_among(declared_tables(connection).values())
    ]
    connection.cursor().executemany(_RECORD_FROZEN, parameters)


def thaw(connection: Connection, spec: TableSpec, segment: Span) -> bool:
    """Makes a segment's frozen parts live again if a backfill has stored all of their rows. Returns whether it did.

    The caller must then recount every contract, so that the totals follow a corrected plugin. Hold the merge lock.
    """
    assert spec.latest_of
    within = Ranges([segment])
    frozen = {entry.contract: entry.ledgers & within for entry in read_pruned(connection, spec.name).entries}
    if not any(frozen.values()):
        return False
    stored = read_coverage(connection, spec.latest_of, segment)
    if any(ledgers - stored.stored_for(contract) for contract, ledgers in frozen.items()):
        return False
    with locking.session_lock(connection, Lock.SEGMENT, segment.first), locking.step(connection, spec):
        _move_parts(connection, spec, segment, to_frozen=False)
        with publishing(connection):
            forget = "update lumen.pruned set ledgers = ledgers - %s where table_name in (%s, %s)"
            connection.execute(forget, [to_multirange(segment), spec.name, statements.unmeasured_name(spec)])
    return True


def _move_parts(connection: Connection, spec: TableSpec, segment: Span, *, to_frozen: bool) -> None:
    """Merges all of a segment's live parts into its frozen ones, or the other way round."""
    statement = sql.SQL(
        'with moved as (delete from {} where "$segment" = %(segment)s and "$is_frozen" = {} returning *) {}'
    ).format(
        physical(statements.parts_name(spec)),
        not to_frozen,
        statements.upsert_parts(spec, sql.Identifier("moved"), are_frozen=to_frozen),
    )
    connection.execute(statement, {"segment": segment.first})
