"""Puts one table's new rows in the place of the old rows of the same scope, within one segment.

There are two ways to do that. A *swap* copies the segment's *survivors*, its rows outside the scope, into the staged
table of new rows, indexes that table and attaches it in the segment's place. A *merge* deletes the old rows from the
segment and inserts the new ones. A swap is faster for many rows, but locks readers out for a moment.
"""

import secrets
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import polars as pl
import psycopg
from psycopg import sql

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.store.audit import locator_audit
from lumen_etl.store.coverage.records import Coverage, read_coverages
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema import segments, time_indexes
from lumen_etl.store.schema.ddl import all_columns, index_statements, physical
from lumen_etl.store.schema.tables import DETAIL_TABLES, TableSpec
from lumen_etl.store.schema.user_objects import UserIndex, user_indexes
from lumen_etl.store.write import summaries
from lumen_etl.store.write.comparison import WriteOutcome, differences
from lumen_etl.store.write.loading import NewRows, rejecting_bad_rows
from lumen_etl.store.write.summaries import ContractSummary

# Changing a row of an indexed table costs about as much as copying and indexing this many in bulk.
_BULK_ADVANTAGE = 4
_MIN_ROWS_TO_SWAP = 20_000


@dataclass(frozen=True)
class _Target:
    """Names the tables and the scope of one replacement, and fills them into SQL."""

    spec: TableSpec
    segment: Span
    scope: Scope
    new: NewRows
    old_table: str | None
    """The attached table that holds the segment's rows now, or None if the segment does not exist yet."""

    def execute(self, connection: Connection, template: str) -> psycopg.Cursor[tuple[Any, ...]]:
        """Runs an SQL template in which `{parent}`, `{new}`, `{old}`, `{scope}` and the like describe this write."""
        return connection.execute(
            sql.SQL(template).format(
                parent=physical(self.spec.name),
                new=physical(self.new.table),
                old=physical(self.old_table or self.spec.name),
                columns=all_columns(self.spec),
                scope=self.scope.condition,
                first=self.segment.first,
                end=self.segment.last + 1,
            )
        )

    def count_old_rows(self, condition: str) -> int:
        return int(self.execute(self.new.connection, "select count(*) from {old} where " + condition).fetchall()[0][0])

    def has_survivors(self) -> bool:
        return bool(self.execute(self.new.connection, "select from {old} where not {scope} limit 1").rowcount)


@dataclass(frozen=True)
class _Plan:
    """What the segment holds now, and whether a swap or a merge is the better way to change it."""

    distrust: bool
    """Whether the old rows may be damaged, so that neither their digests nor their summaries can be believed."""
    overlaps: bool
    """Whether the segment may already have rows in the scope's ledgers."""
    has_current_indexes: bool
    can_merge: bool
    should_swap: bool
    old_summaries: list[ContractSummary] | None
    """The summaries of the rows to be replaced, if there are trusted ones that describe exactly those rows."""
    replaced_rows: int
    surviving_rows: int
    """Left at 0 when the write replaces nothing and is too small for a swap to be considered."""


@dataclass(frozen=True)
class _Comparison:
    """How the new rows compare with those that they replace."""

    outcome: WriteOutcome
    summaries_agree: bool
    """Whether the stored summaries already describe the new rows."""
    is_identical: bool
    """Whether the same rows were already stored, at the table's current version."""


@dataclass(eq=False)
class Replacement:
    """One table's part in a write. `StoredSegment.prepare` makes it.

    The writer runs `index_statements`, and then calls `apply` and `attach` in the transaction that publishes the rows.
    If that transaction fails, the writer may turn `swap` off and try again.
    """

    spec: TableSpec
    outcome: WriteOutcome
    swap: bool
    """True for a swap, and False for a merge."""
    _connection: Connection
    _target: _Target
    _plan: _Plan
    _comparison: _Comparison
    _replaces_all_rows: bool
    _user_indexes: dict[str, UserIndex]
    """The indexes that users made on the table, by the temporary names of their copies on the staged table."""

    @property
    def overlaps(self) -> bool:
        """Whether the segment may already have rows in the scope's ledgers."""
        return self._plan.overlaps

    @property
    def can_merge(self) -> bool:
        """False if the segment is missing, or must be swapped to gain the table's current key or indexes."""
        return self._plan.can_merge

    @property
    def rows_to_index(self) -> int:
        return self._target.new.count + max(self._plan.surviving_rows, 0) if self.swap else 0

    @property
    def current_table(self) -> str | None:
        """The table that holds the segment's rows once it is applied, or None if there is none."""
        return self._target.new.table if self.swap else self._target.old_table

    @property
    def replaces_segment(self) -> bool:
        """Whether `attach` will drop an existing segment."""
        return self.swap and self._target.old_table is not None

    @property
    def locked_by_swap(self) -> list[str]:
        """The parent table and the old segment, which `attach` locks exclusively. Empty if no segment is dropped."""
        return [self.spec.name, self._target.old_table] if self.swap and self._target.old_table else []

    def index_statements(self) -> list[sql.Composed]:
        """Returns the statements that index the staged table for a swap."""
        if not self.swap:
            return []
        staged, indexes = self._target.new.table, segments.indexes(self.spec)
        # A large write mostly completes its segment, so room for later rows would be wasted.
        declared = index_statements(staged, indexes, packed=self.rows_to_index >= _MIN_ROWS_TO_SWAP)
        if self.spec.public and self.rows_to_index >= time_indexes.MIN_ROWS:
            # Large tables' statements are started from the last, and this quick one should fill the time that is left.
            declared.insert(0, time_indexes.statement(staged))
        # ATTACH would otherwise build users' indexes itself, under the publish lock.
        return declared + [
            sql.SQL("create {} {} on {} {}").format(
                sql.SQL("unique index" if index.is_unique else "index"),
                sql.Identifier(name),
                physical(staged),
                sql.SQL(index.definition),
            )
            for name, index in self._user_indexes.items()
        ]

    @property
    def added_summary(self) -> pl.DataFrame | None:
        """The summary of the new rows, if there are some and they only add to the stored summaries."""
        new = self._target.new
        return new.summary if new.count and not (self._comparison.summaries_agree or self._needs_recount) else None

    @property
    def _needs_recount(self) -> bool:
        return bool(self.outcome.redone or self._plan.replaced_rows or self._plan.distrust)

    def apply(self) -> dict[str, int]:
        """Merges the rows, unless this is a swap, and stores their locators and summaries. None of that blocks readers.

        The `added_summary` is left for the writer, which stores those of all tables at once. Returns the number of rows
        that each contract has gained, which is negative for a loss.
        """
        connection, target, new = self._connection, self._target, self._target.new
        if target.old_table:
            new.copy_buffered_to(target.old_table)
        if new.is_staged and not self.swap:
            if self._plan.replaced_rows:
                target.execute(connection, "delete from {old} where {scope}")
            with rejecting_bad_rows(self.spec):
                target.execute(connection, "insert into {old} ({columns}) select {columns} from {new} where {scope}")
            target.execute(connection, "drop table {new}")
        if not self._comparison.is_identical or not self._plan.has_current_indexes:
            new.entries.store(connection, replace=self._replaces_all_rows)
        if self._comparison.summaries_agree:
            return dict.fromkeys(new.summary["contract_id"].to_list(), 0)
        if self._needs_recount:
            return summaries.recount(connection, self.spec.name, target.segment.first, target.scope, self.current_table)
        return dict(new.summary[["contract_id", "rows"]].rows()) if new.count else {}

    def attach(self) -> None:
        """Completes a swap by attaching the staged table as the segment. It does nothing for a merge."""
        connection, target = self._connection, self._target
        if self.replaces_segment:
            target.execute(connection, "drop table {old}")
        if self.swap:
            target.execute(
                connection, "alter table {parent} attach partition {new} for values from ({first}) to ({end})"
            )
            for name, index in self._user_indexes.items():
                if not index.is_partitioned:
                    rename = sql.SQL("alter index {} rename to {}").format(physical(name), sql.Identifier(index.name))
                    connection.execute(rename)


class StoredSegment:
    """What one segment of each of a write's tables holds of its scope. Read it under the segment's lock."""

    def __init__(self, connection: Connection, segment: Span, scope: Scope, tables: Collection[str]) -> None:
        self._connection, self._segment, self._scope = connection, segment, scope
        attached = segments.attached_to_any(connection, tables, segment.first)
        self._old_tables = {name.partition("$")[0]: name for name in attached}
        self._coverages = read_coverages(connection, tables, scope.span)

    def takes_directly(self, new: NewRows) -> bool:
        """Returns whether the rows are of new ledgers, and go into the segment that is there without staging."""
        target, coverage = self._target_of(new), self._coverages[new.spec.name]
        if new.is_staged or coverage.entries or not target.old_table:
            return False
        return not _make_plan(self._connection, target, coverage, distrust=False).should_swap

    def prepare(self, new: NewRows, *, distrust: bool = False) -> Replacement:
        """Chooses between a swap and a merge, compares the new rows with the old ones, and stages what a swap needs.

        With `distrust`, the old rows may be damaged, so neither their digests nor their summaries are believed. Until
        it is committed, the staged table is visible only to `new.connection`.
        """
        coverage = self._coverages[new.spec.name]
        return _prepare(self._connection, self._target_of(new), self._scope, coverage, distrust=distrust)

    def _target_of(self, new: NewRows) -> _Target:
        old_table = self._old_tables.get(new.spec.name)
        return _Target(new.spec, self._segment, self._scope.of_rows_in(new.spec), new, old_table)


def _prepare(
    connection: Connection, target: _Target, scope: Scope, coverage: Coverage, *, distrust: bool
) -> Replacement:
    spec, new, old_table = target.spec, target.new, target.old_table
    plan = _make_plan(connection, target, coverage, distrust=distrust)

    # A few rows of new ledgers go straight into their segment, since staging them would double the follower's work.
    is_rewrite = (coverage.entries or distrust) and (new.count or plan.replaced_rows)
    if plan.should_swap or new.is_staged or is_rewrite:
        new.stage_all()
    comparison = _compare(target, plan, coverage, scope)

    if plan.should_swap and old_table:
        _copy_survivors(target, plan)
    # A damaged summary must not cost the survivors their locators, so the table itself is checked for survivors too.
    replaces_all_rows = bool(plan.replaced_rows) and plan.surviving_rows <= 0 and not target.has_survivors()
    index_copies = {}
    if plan.should_swap:
        target.execute(new.connection, "analyze {new}")
        for index in user_indexes(connection, spec.name, old_table):
            index_copies[f"{spec.name}$copy${secrets.token_hex(8)}"] = index
    return Replacement(
        spec,
        comparison.outcome,
        plan.should_swap,
        connection,
        target,
        plan,
        comparison,
        replaces_all_rows,
        index_copies,
    )


def _make_plan(connection: Connection, target: _Target, coverage: Coverage, *, distrust: bool) -> _Plan:
    """Counts the rows that would be replaced and those that would survive, and chooses the cheaper way."""
    spec, old_table, segment = target.spec, target.old_table, target.segment.first
    has_key, has_indexes = segments.compare_indexes(connection, old_table, spec) if old_table else (False, False)
    # Unless the table is damaged, it has rows only where it has coverage.
    overlaps = bool(old_table and (coverage.entries or distrust))
    # A segment from before an index gains it when its rows are rebuilt. Copying it for the sake of a few new
    # ledgers would hold up the follower.
    can_merge = has_key and (has_indexes or not overlaps)

    old_summaries, replaced = None, 0
    if overlaps:
        old_summaries = None if distrust else summaries.of_scope(connection, spec.name, segment, target.scope)
        replaced = sum(summary.rows for summary in old_summaries) if old_summaries else target.count_old_rows("{scope}")
    changes = target.new.count + replaced
    surviving = 0
    if old_table and (replaced or changes >= _MIN_ROWS_TO_SWAP or not can_merge):
        total = target.count_old_rows("true") if distrust else summaries.row_count(connection, spec.name, segment)
        surviving = total - replaced

    is_worth_swapping = changes >= _MIN_ROWS_TO_SWAP and changes * _BULK_ADVANTAGE >= surviving
    should_swap = is_worth_swapping if can_merge else changes > 0
    return _Plan(distrust, overlaps, has_indexes, can_merge, should_swap, old_summaries, replaced, surviving)


def _compare(target: _Target, plan: _Plan, coverage: Coverage, scope: Scope) -> _Comparison:
    """Compares the staged rows with the old ones: by their summaries first, and by ledger if those disagree.

    `scope` is what the write covers, which for a table that spans contracts is narrower than the rows replaced.
    """
    spec, new = target.spec, target.new
    if not coverage.entries:
        return _Comparison(WriteOutcome(new.count, redone=False, changed_at=None, is_partly_new=True), False, False)
    # A context table, which is not public, holds the rows that a scope leaves out. So it differs between scopes even
    # when nothing has changed.
    is_comparable = bool((new.count or plan.replaced_rows) and (spec.public or spec in DETAIL_TABLES))
    summaries_agree = is_comparable and bool(new.count) and set(new.summary.rows()) == set(plan.old_summaries or ())
    differing: dict[str, Ranges] = {}
    if is_comparable and not summaries_agree:
        old, staged = physical(target.old_table or spec.name), physical(new.table)
        differing = differences(new.connection, spec, target.scope.condition, old, staged, by_content=plan.distrust)
    outcome = WriteOutcome.of(spec.name, new.count, scope, coverage, differing)
    is_current = all(entry.version == spec.code_version for entry in coverage.entries)
    was_stored = outcome.redone or spec.spans_contracts
    return _Comparison(outcome, summaries_agree, is_comparable and was_stored and is_current and not differing)


def _copy_survivors(target: _Target, plan: _Plan) -> None:
    """Copies the old segment's rows outside the scope into the staged table."""
    new = target.new
    target.execute(new.connection, "insert into {new} ({columns}) select {columns} from {old} where not {scope}")
    if not plan.has_current_indexes:
        # The survivors may be older than an index, and readers expect a segment with that index to have its locators.
        survivors = sql.SQL("not {}").format(target.scope.condition)
        first = target.segment.first
        for entries in locator_audit.entries_of_rows(new.connection, target.spec, new.table, survivors, first):
            new.entries.add(entries)
