"""Counts a rollup's parts from the rows that its source has stored in one segment (a PostgreSQL partition).

A scope is a span of ledgers and a set of contracts. *Frozen* ledgers are those that retention has dropped, and that the
rollup's frozen parts count. They are left out, in case a backfill has stored them again.
"""

import math
import operator
from collections.abc import Iterator
from functools import reduce

import polars as pl
from psycopg import sql

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.store.coverage.records import Coverage, read_coverage, read_pruned
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres import wire
from lumen_etl.store.postgres.database import MAX_SEGMENT_LEDGERS, Connection, scalar
from lumen_etl.store.rollups.aggregation import Aggregator, Input
from lumen_etl.store.schema.columns import ORIGIN
from lumen_etl.store.schema.ddl import names, physical
from lumen_etl.store.schema.tables import TRADES

_ROWS_PER_READ = 100_000


class StoredCount:
    """The parts of the stored rows in a scope.

    Reading takes long, so `update` is first called with no lock held, and then again under the segment's lock for the
    ledgers that were added meanwhile. A write that changes rows meanwhile queues its own recount.
    """

    def __init__(self, connection: Connection, aggregator: Aggregator, scope: Scope) -> None:
        self._connection, self._aggregator, self._scope = connection, aggregator, scope.of_rows_in(aggregator.source)
        self._counted = Coverage([])
        self._frames: list[pl.DataFrame] = []

    def update(self) -> None:
        """Counts the ledgers that have been stored since the last call. Raises PluginError if the plugin fails."""
        connection, aggregator = self._connection, self._aggregator
        coverage = read_coverage(connection, aggregator.source.name, self._scope.span)
        frozen = read_pruned(connection, aggregator.spec.name)
        for stored in self._row_scopes(coverage, self._scope):
            for span in Ranges([stored.span]) - self._counted_for_all(stored):
                counted = [scope.condition for scope in self._row_scopes(self._counted, Scope(span))]
                is_left_out = sql.SQL(" or ").join([sql.SQL("false"), *counted, *self._are_frozen(frozen, span)])
                is_wanted = sql.SQL("not ({})").format(is_left_out)
                for frames in read_inputs(connection, aggregator, Scope(span, stored.contracts), is_wanted):
                    self._frames.append(aggregator.count(frames))
        self._counted = coverage

    def _are_frozen(self, frozen: Coverage, span: Span) -> Iterator[sql.Composable]:
        """Yields conditions, of which one holds for each of the span's rows that the frozen parts count.

        A contract filter keeps a trade if it has either token. So a wider backfill of pruned ledgers adds the others.
        """
        if self._aggregator.source != TRADES:
            yield from (scope.condition for scope in self._row_scopes(frozen, Scope(span)))
            return
        for scope in frozen.scopes(Scope(span)):
            was_kept = sql.SQL(" or ").join(map(scope.contract_condition_on, ("sell_token", "buy_token")))
            yield sql.SQL("({} and ({}))").format(Scope(scope.span).condition, was_kept)

    def _row_scopes(self, coverage: Coverage, within: Scope) -> Iterator[Scope]:
        """Returns the scopes of the rows that a coverage stands for.

        The rows of a table that spans contracts do not say for which contract they were stored, so only ledgers count.
        """
        if self._aggregator.source.spans_contracts:
            return map(Scope, coverage.stored_for_any & Ranges([within.span]))
        return coverage.scopes(within)

    def _counted_for_all(self, scope: Scope) -> Ranges:
        """Returns the ledgers in which all of a scope's rows have been counted."""
        if self._aggregator.source.spans_contracts:
            return self._counted.stored_for_any
        return reduce(operator.and_, map(self._counted.stored_for, scope.coverage_keys))

    def slices(self, size: int) -> Iterator[pl.DataFrame]:
        """Yields the parts, at most `size` at a time."""
        if self._frames:
            self._frames = [self._aggregator.merge(self._frames)]
            yield from self._frames[0].iter_slices(size)


def read_inputs(
    connection: Connection, aggregator: Aggregator, scope: Scope, is_wanted: sql.Composable
) -> Iterator[dict[str, pl.DataFrame]]:
    """Yields the stored rows of a rollup's inputs in the scope, by table name, for a few ledgers at a time.

    `is_wanted` is a further condition on the rows of the source.
    """
    source, *joined = aggregator.inputs
    for span in _short_spans(connection, source.spec.name, scope):
        part = Scope(span, scope.contracts)
        rows = _read(connection, source, sql.SQL("{} and {}").format(part.condition, is_wanted))
        if not rows.is_empty():
            others = {each.spec.name: _read(connection, each, part.of_rows_in(each.spec).condition) for each in joined}
            yield {source.spec.name: rows, **others}


def _short_spans(connection: Connection, table: str, scope: Scope) -> Iterator[Span]:
    """Splits a scope's span into pieces that have about _ROWS_PER_READ rows, going by the table's summaries."""
    query = sql.SQL(
        """select sum(row_count) / (max(last_ledger) - min(first_ledger) + 1.0) from lumen.summaries
           where table_name = {} and segment between {} and {} and last_ledger >= {} and {}"""
    ).format(table, scope.span.first - MAX_SEGMENT_LEDGERS, scope.span.last, scope.span.first, scope.contract_condition)
    rows_per_ledger = scalar(connection, query) or 1
    return iter(scope.span.split(math.ceil(_ROWS_PER_READ / rows_per_ledger)))


def _read(connection: Connection, table: Input, condition: sql.Composable) -> pl.DataFrame:
    columns = [*ORIGIN, *table.columns]
    query = sql.SQL("select {} from {} where {}")
    selected = names(column.name for column in columns)
    return wire.read_frame(connection, columns, query.format(selected, physical(table.spec.name), condition))
