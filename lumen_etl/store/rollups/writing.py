"""Adds the rows of one write to the rollups of the tables that it writes.

The rows were counted into parts while they were in memory, so they are not read again. A few parts are added in the
write's own transaction. Many are added just after it, in short transactions that do not hold up other writers, and the
scope stays queued meanwhile in case of a crash. If the write changes stored rows, its scope is only queued.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress

import polars as pl
import psycopg

from lumen_etl.chain.ranges import Span
from lumen_etl.errors import PluginError
from lumen_etl.store.coverage.records import read_coverage, to_multirange
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.publishing import publishing
from lumen_etl.store.rollups import locking, queue, statements
from lumen_etl.store.rollups.aggregation import Aggregator, as_json
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.store.write.comparison import WriteOutcome

PARTS_PER_STEP = 2_500

CountedParts = Mapping[str, pl.DataFrame | PluginError]
"""By rollup, the parts of one batch, or the error that kept them from being counted."""

REFUSALS = (psycopg.DataError, psycopg.IntegrityError, psycopg.errors.ProgramLimitExceeded)
"""The errors with which PostgreSQL refuses values that a plugin made."""

_STORED = """
select declaration, exists (select from lumen.pruned where table_name = name and ledgers && %s)
from lumen.tables where name = any(%s)"""


def count_batch(aggregators: Sequence[Aggregator], frames: Mapping[str, object]) -> CountedParts:
    """Counts a batch for each rollup whose source has rows in `frames`. It needs no connection."""
    counted: dict[str, pl.DataFrame | PluginError] = {}
    tables = {name: frame for name, frame in frames.items() if isinstance(frame, pl.DataFrame)}
    for aggregator in aggregators:
        if (source := aggregator.source.name) in tables and not tables[source].is_empty():
            try:
                counted[aggregator.spec.name] = aggregator.count(tables)
            except PluginError as error:
                counted[aggregator.spec.name] = error
    return counted


class RollupWrite:
    """The rollups' share of one write to a segment.

    Call `add` for each batch. Then, under the segment's lock, the writer calls `plan`, then `apply` and `record` in the
    transaction that publishes the rows, and `finish` once that has committed. Without `plan`, every rollup is queued.
    """

    def __init__(self, connection: Connection, segment: Span) -> None:
        self.aggregators: Sequence[Aggregator] = ()
        """The rollups for which every batch is counted. Any others are queued."""
        self._connection, self._segment = connection, segment
        self._batches: dict[str, list[pl.DataFrame]] = defaultdict(list)
        self._failed: set[str] = set()
        self._unchanged: list[TableSpec] = []
        """The rollups in which this write changes nothing."""
        self._new_parts: dict[TableSpec, pl.DataFrame] = {}
        """The parts of each rollup whose source only gains rows."""
        self._settled: list[TableSpec] = []
        """The rollups that will be up to date when the write commits."""
        self._postponed: dict[TableSpec, pl.DataFrame] = {}
        """The parts that are added after the commit."""
        self._entry_ids: dict[TableSpec, int] = {}
        """The entry in the queue for each rollup with postponed parts."""

    def add(self, counted: CountedParts) -> None:
        for name, parts in counted.items():
            if isinstance(parts, PluginError):
                self._failed.add(name)  # The recount meets the error again, and reports it.
            elif not parts.is_empty():
                self._batches[name].append(parts)

    def plan(self, outcomes: Mapping[str, WriteOutcome], overlapping: Collection[str]) -> None:
        """Finds the rollups that the write leaves as they are, and those to which it only adds.

        `overlapping` names the tables that may have had rows in the write's ledgers, for any contract.
        """
        for each in self.aggregators:
            if (outcome := outcomes.get(each.source.name)) is None or each.spec.name in self._failed:
                continue
            if each.source.name not in overlapping or not (outcome.redone or each.source.spans_contracts):
                if batches := self._batches.pop(each.spec.name, None):
                    self._new_parts[each.spec] = each.merge(batches)
                else:
                    self._unchanged.append(each.spec)
            elif not (outcome.rewind or _has_changed_input(each, outcomes)):
                self._unchanged.append(each.spec)

    def apply(self, scope: Scope) -> None:
        """Adds the new parts of each rollup that has only a few, and postpones the others."""
        self._settled, self._postponed = list(self._unchanged), {}
        # A rollup was counted wrongly if a table that this write leaves out is stored after all.
        miscounted = [each.spec for each in self.aggregators if self._stores_any(each.absent, scope)]
        if not (parts := {spec: parts for spec, parts in self._new_parts.items() if spec not in miscounted}):
            return
        connection = self._connection
        # A refusal costs only this savepoint. The rollups are then queued, and their recount names the one at fault.
        with suppress(*REFUSALS), connection.transaction():
            addable = self._lock_addable(list(parts), scope.span)
            few = [spec for spec in addable if len(parts[spec]) <= PARTS_PER_STEP]
            for spec in few:
                self._add_parts(spec, parts[spec])
            self._settled += few
            self._postponed = {spec: parts[spec] for spec in addable if spec not in few}

    def _stores_any(self, tables: Iterable[str], scope: Scope) -> bool:
        """Returns whether one of the tables stores any of the scope's ledgers."""
        return any(read_coverage(self._connection, table, scope.span).entries for table in tables)

    def _lock_addable(self, specs: list[TableSpec], span: Span) -> list[TableSpec]:
        """Locks the rollups, and returns those that are declared as we have them and have not frozen the span."""
        locking.lock_rows(self._connection, specs)
        rows = self._connection.execute(_STORED, [to_multirange(span), [spec.name for spec in specs]])
        stored = {row["name"]: locking.as_spec(row) for row, has_frozen in rows if not has_frozen}
        return [spec for spec in specs if locking.counts_alike(spec, stored.get(spec.name))]

    def _add_parts(self, spec: TableSpec, parts: pl.DataFrame) -> None:
        has_unique_keys = "contract_id" in spec.key or parts["contract_id"].n_unique() == 1
        statement = statements.add_parts(spec, statements.sent_parts(spec), has_unique_keys=has_unique_keys)
        self._connection.execute(statement, {"parts": as_json(parts), "segment": self._segment.first})

    def record(self, scope: Scope, written: Collection[str], declared: Mapping[str, TableSpec]) -> None:
        """Queues the scope for each unsettled rollup that reads a `written` table. Hold the publish lock."""
        settled, postponed = ({spec.name: spec for spec in specs} for specs in (self._settled, self._postponed))
        self._entry_ids = {}
        for spec in queue.rollups_among(declared.values()):
            source, joined = spec.latest_of or "", statements.definition_of(spec).joined
            is_affected = source in written or (set(joined) & set(written) and self._stores_any([source], scope))
            if not is_affected or locking.counts_alike(spec, settled.get(spec.name)):
                continue
            rows = scope.of_rows_in(spec)
            if locking.counts_alike(spec, postponed.get(spec.name)):
                self._entry_ids[postponed[spec.name]] = queue.enqueue(self._connection, spec, rows)
            else:
                queue.extend(self._connection, spec, rows, self._segment)

    def finish(self) -> None:
        """Adds the postponed parts, and takes their scope off the queue. After a failure it is left there."""
        done = []
        for spec, entry_id in self._entry_ids.items():
            with suppress(locking.RedeclaredError, *REFUSALS):
                # In the order of the key, each step touches few pages of the indexes and few coarse totals.
                for parts in self._postponed[spec].sort(spec.key).iter_slices(PARTS_PER_STEP):
                    with locking.step(self._connection, spec):
                        self._add_parts(spec, parts)
                done.append(entry_id)
        if done:
            with publishing(self._connection):
                queue.dequeue(self._connection, done)


def _has_changed_input(aggregator: Aggregator, outcomes: Mapping[str, WriteOutcome]) -> bool:
    """Returns whether the write changes stored rows, or stores further ledgers, of any table that a rollup reads."""
    written = [outcomes[each.spec.name] for each in aggregator.inputs if each.spec.name in outcomes]
    return any(outcome.changed_at or outcome.is_partly_new for outcome in written)
