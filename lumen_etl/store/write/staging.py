"""How one table's new rows take the place of the old ones: as the segment itself, or merged into it."""

import secrets
from typing import Any

import psycopg
from psycopg import sql

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.store.audit import locator_audit
from lumen_etl.store.coverage.records import read_coverage
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema import segments
from lumen_etl.store.schema.ddl import all_columns, index_statements, physical
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.store.schema.user_objects import user_indexes
from lumen_etl.store.write import summaries
from lumen_etl.store.write.comparison import WriteOutcome, differences
from lumen_etl.store.write.loading import NewRows, blaming

# Changing a row of an indexed table costs about as much as copying and indexing this many in bulk.
_BULK_ADVANTAGE = 4
_MIN_ROWS_TO_SWAP = 20_000


class Replacement:
    """Making one compares the rows and chooses between a swap and a merge, which needs the segment's lock.

    With `distrust`, the old rows may be damaged, so neither their digests nor their summaries are believed.
    """

    def __init__(
        self, connection: Connection, spec: TableSpec, segment: Span, scope: Scope, new: NewRows, *, distrust: bool
    ) -> None:
        self.spec, self._distrust = spec, distrust
        self._connection, self._segment, self._scope, self._new = new.connection, segment, scope, new
        self._place = connection, spec.name, segment.first
        self._old = next(iter(segments.attached(*self._place)), None)
        has_key, self._is_indexed = (
            segments.compare_indexes(connection, self._old, spec) if self._old else (False, False)
        )

        coverage = read_coverage(connection, spec.name, scope.span)
        overlaps = bool(self._old and (coverage.entries or distrust))  # Sound rows are only where there is coverage.
        self.overlaps = overlaps
        # A segment from before an index gains it when its rows are rebuilt. Copying it for the sake of a few new
        # ledgers would hold up the follower.
        self.can_merge = has_key and (self._is_indexed or not overlaps)
        old_summary = summaries.enclosed(*self._place, scope) if overlaps and not distrust else None
        self._replaced = sum(row[3] for row in old_summary) if old_summary else self._count() if overlaps else 0
        changes = new.count + self._replaced
        self._survivors = 0
        if self._old and (self._replaced or changes >= _MIN_ROWS_TO_SWAP or not self.can_merge):
            total = self._count("true") if distrust else summaries.row_count(*self._place)
            self._survivors = total - self._replaced
        worth_swapping = changes >= _MIN_ROWS_TO_SWAP and changes * _BULK_ADVANTAGE >= self._survivors
        self.swap = worth_swapping if self.can_merge else changes > 0
        # Other rows go straight into their segment: staging them would double the follower's work.
        if self.swap or new.is_staged or ((coverage.entries or distrust) and changes):
            new.stage_all()

        # A context table holds what the scope leaves out, so it differs between scopes when nothing has changed.
        comparable = bool(coverage.entries and changes and spec.public)
        self._sums_agree = comparable and bool(new.count) and set(new.summary.rows()) == set(old_summary or ())
        differing = self._differences(distrust) if comparable and not self._sums_agree else {}
        self.outcome = WriteOutcome.of(spec.name, new.count, scope, coverage, differing)
        is_current = all(entry.version == spec.code_version for entry in coverage.entries)
        self._identical = comparable and self.outcome.redone and is_current and not differing

        if self.replaces_segment:
            self._run("insert into {new} ({columns}) select {columns} from {old} where not {scope}")
            if not self._is_indexed:
                # The rows that stay may be from before an index, and a segment of this layout must have its locators.
                staying = sql.SQL("not {}").format(scope.condition)
                for entries in locator_audit.entries_of_rows(self._connection, spec, new.table, staying, segment.first):
                    new.entries.add(entries)
        # A damaged summary must not cost the surviving rows their locators, so the table has the last word.
        self._replaces_all = bool(self._replaced) and self._survivors <= 0 and not self._has_survivors()
        if self.swap:
            self._run("analyze {new}")
        found = user_indexes(connection, spec.name, self._old) if self.swap else []
        self._user_indexes = {f"{spec.name}$copy${secrets.token_hex(8)}": index for index in found}
        self._connection = connection  # What follows is published together.

    def _run(self, statement: str) -> psycopg.Cursor[tuple[Any, ...]]:
        return self._connection.execute(
            sql.SQL(statement).format(
                parent=physical(self.spec.name),
                new=physical(self._new.table),
                old=physical(self._old or self.spec.name),
                columns=all_columns(self.spec),
                scope=self._scope.condition,
                first=self._segment.first,
                end=self._segment.last + 1,
            )
        )

    def _count(self, condition: str = "{scope}") -> int:
        return int(self._run("select count(*) from {old} where " + condition).fetchall()[0][0])

    def _has_survivors(self) -> bool:
        return bool(self._run("select from {old} where not {scope} limit 1").rowcount)

    def _differences(self, by_content: bool) -> dict[str, Ranges]:
        old, new = physical(self._old or self.spec.name), physical(self._new.table)
        return differences(self._connection, self.spec, self._scope.condition, old, new, by_content=by_content)

    @property
    def rows_to_index(self) -> int:
        return self._new.count + max(self._survivors, 0) if self.swap else 0

    def index_statements(self) -> list[sql.Composed]:
        indexes = segments.indexes(self.spec) if self.swap else []
        # A large write mostly completes its segment, so room for later rows would be wasted.
        ours = index_statements(self._new.table, indexes, packed=self.rows_to_index >= _MIN_ROWS_TO_SWAP)
        # ATTACH would otherwise build users' indexes itself, under the publish lock.
        return ours + [
            sql.SQL("create {} {} on {} {}").format(
                sql.SQL("unique index" if index.is_unique else "index"),
                sql.Identifier(name),
                physical(self._new.table),
                sql.SQL(index.definition),
            )
            for name, index in self._user_indexes.items()
        ]

    @property
    def current_rows(self) -> str | None:
        """The table that holds the segment's rows once `apply` has run."""
        return self._new.table if self.swap else self._old

    @property
    def replaces_segment(self) -> bool:
        return self.swap and self._old is not None

    @property
    def locked_by_swap(self) -> list[str]:
        """The tables that replacing the segment locks exclusively."""
        return [self.spec.name, self._old] if self.swap and self._old else []

    def apply(self) -> dict[str, int]:
        """The part of publishing that blocks nobody. Returns each contract's gain in rows."""
        new = self._new
        if self._old:
            new.send_held(self._old)
        if new.is_staged and not self.swap:
            if self._replaced:
                self._run("delete from {old} where {scope}")
            with blaming(self.spec):
                self._run("insert into {old} ({columns}) select {columns} from {new} where {scope}")
            self._run("drop table {new}")
        if not self._identical or not self._is_indexed:
            new.entries.store(self._connection, replace=self._replaces_all)
        if self._sums_agree:
            return dict.fromkeys(new.summary["contract_id"], 0)
        if self.outcome.redone or self._distrust:
            return summaries.recount(*self._place, self._scope, self.current_rows)
        return summaries.add(*self._place, new.summary) if new.count else {}

    def attach(self) -> None:
        if self.replaces_segment:
            self._run("drop table {old}")
        if self.swap:
            self._run("alter table {parent} attach partition {new} for values from ({first}) to ({end})")
            for name, index in self._user_indexes.items():
                if not index.is_partitioned:
                    rename = sql.SQL("alter index {} rename to {}").format(physical(name), sql.Identifier(index.name))
                    self._connection.execute(rename)
