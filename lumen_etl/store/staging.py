"""One table's share of a write: its new rows, loaded aside, and how they take the place of the old ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import polars as pl
import psycopg
from psycopg import sql

from lumen_etl.errors import PluginError
from lumen_etl.native.jit import Buffer, Ints
from lumen_etl.ranges import Ranges, Span
from lumen_etl.store import segments, summaries, wire
from lumen_etl.store.coverage import Coverage, read_coverage
from lumen_etl.store.database import Connection
from lumen_etl.store.ddl import all_columns, definitions, index_statements, physical
from lumen_etl.store.locator_entries import PendingEntries, entries_of
from lumen_etl.store.rewinds import Rewind
from lumen_etl.store.scope import Scope
from lumen_etl.store.tables import RAW_TABLES, TableSpec

# Changing a row of an indexed table costs about as much as copying and indexing this many in bulk.
_BULK_ADVANTAGE = 4
_MIN_ROWS_TO_SWAP = 20_000
_SUMMARIES_KEPT = 50
# So few rows, in new ledgers, go straight into their segment: staging them would double the follower's work.
_MAX_UNSTAGED_ROWS = 5_000


class RejectedRowsError(PluginError):
    """One plugin's rows cannot be stored. The write can be made again without them."""

    def __init__(self, table: str, reason: str) -> None:
        super().__init__(f"PostgreSQL refused the rows of {table}: {reason[:500]}")
        self.table = table


@contextmanager
def blaming(spec: TableSpec) -> Iterator[None]:
    """Lays errors that come of the rows themselves at their plugin's door."""
    try:
        yield
    except (psycopg.DataError, psycopg.IntegrityError, psycopg.errors.ProgramLimitExceeded) as error:
        if spec in RAW_TABLES:
            raise
        reason = " ".join(filter(None, (error.diag.message_primary, error.diag.message_detail)))
        raise RejectedRowsError(spec.name, reason) from error


@dataclass(frozen=True)
class EncodedRows:
    """Rows ready to be sent. Making them needs no connection, so any thread can."""

    count: int
    data: Buffer
    summary: pl.DataFrame
    entries: dict[str, Ints]

    @classmethod
    def of(cls, spec: TableSpec, frame: pl.DataFrame, segment: int) -> "EncodedRows":
        data, digests = wire.encode_rows(frame, spec.stored_columns)
        return cls(len(frame), data, summaries.summarize(frame, digests), entries_of(spec, frame, segment))


@dataclass(frozen=True)
class Outcome:
    rows: int
    redone: bool
    """Some of these ledgers were covered already."""
    changed_at: int | None
    """The first of those ledgers whose rows are now different."""
    rewind: Rewind | None = None
    """That, and new contracts' rows in ledgers that a reader of every contract may have passed."""


class StagedTable:
    def __init__(self, connection: Connection, spec: TableSpec, segment: Span) -> None:
        self.spec = spec
        self.rows = 0
        self.swap = False
        self._connection = connection
        self._segment = segment
        self._name = segments.new_name(spec, segment.first)
        self._created = False
        self._old: str | None = None
        self._replaced = self._survivors = 0
        self._redone = self._identical = self._sums_agree = False
        self._unsent: list[Buffer] = []
        self._summaries: list[pl.DataFrame] = []
        self._old_summary: list[tuple[Any, ...]] | None = None
        self.entries = PendingEntries(segment.first)

    def _run(self, statement: str, scope: Scope | None = None) -> psycopg.Cursor[tuple[Any, ...]]:
        return self._connection.execute(
            sql.SQL(statement).format(
                parent=physical(self.spec.name),
                new=physical(self._name),
                old=physical(self._old or self._name),
                columns=all_columns(self.spec),
                definitions=definitions(self.spec),
                scope=scope.condition if scope else None,
                first=self._segment.first,
                end=self._segment.last + 1,
            )
        )

    def _create(self) -> None:
        if not self._created:
            # The check spares ATTACH a scan of the rows.
            self._run("create table {new} ({definitions}, check (ledger >= {first} and ledger < {end}))")
            self._created = True

    def add(self, rows: EncodedRows) -> None:
        self.rows += rows.count
        self._unsent.append(rows.data)
        if self.rows > _MAX_UNSTAGED_ROWS:
            self._stage()
        self._summaries.append(rows.summary)
        if len(self._summaries) > _SUMMARIES_KEPT:
            self._summaries = [self._summary]
        self.entries.add(rows.entries)

    def _stage(self) -> None:
        if self._unsent:
            self._create()
            self._send(self._name, freeze=True)
            self._unsent = []

    def _send(self, table: str, *, freeze: bool) -> None:
        columns = [*(column.name for column in self.spec.stored_columns), "digest"]
        with blaming(self.spec):
            for data in self._unsent:
                wire.copy_in(self._connection, physical(table), columns, data, freeze=freeze)

    @property
    def _summary(self) -> pl.DataFrame:
        return summaries.combine(self._summaries) if len(self._summaries) > 1 else self._summaries[0]

    def prepare(self, scope: Scope) -> Outcome:
        """Compares the new rows with the old, and chooses between a swap and a merge. Needs the segment's lock."""
        coverage = read_coverage(self._connection, self.spec.name, scope.span)
        place = self._connection, self.spec.name, self._segment.first
        self._old = next(iter(segments.attached(*place)), None)
        if coverage.entries or not self.can_merge or self.rows >= _MIN_ROWS_TO_SWAP:
            self._stage()
        if self._old and coverage.entries:  # Rows are only where there is coverage.
            if summary := summaries.enclosed(*place, scope):
                self._old_summary, self._replaced = summary, sum(row[3] for row in summary)
            else:
                (self._replaced,) = self._run("select count(*) from {old} where {scope}", scope).fetchall()[0]
        if self._old and (self._created or self._replaced):
            self._survivors = summaries.row_count(*place) - self._replaced
        if self._replaced:
            self._create()
        outcome = self._compare(scope, coverage)
        changes = self.rows + self._replaced
        worth_swapping = changes >= _MIN_ROWS_TO_SWAP and changes * _BULK_ADVANTAGE >= self._survivors
        self.swap = worth_swapping if self.can_merge else self._created
        if self.replaces_segment:
            self._run("insert into {new} ({columns}) select {columns} from {old} where not {scope}", scope)
        if self.swap:
            self._run("analyze {new}")
        return outcome

    @property
    def can_merge(self) -> bool:
        return self._old is not None and segments.has_layout(self._old, self.spec)

    @property
    def rows_to_index(self) -> int:
        return self.rows + max(self._survivors, 0) if self.swap else 0

    def index_statements(self) -> list[sql.Composed]:
        by_ledger = [(*index, "ledger") for index in (("contract_id",), *self.spec.indexes)]
        return index_statements(self._name, [("ledger", "position", *self.spec.key), *by_ledger]) if self.swap else []

    def _compare(self, scope: Scope, coverage: Coverage) -> Outcome:
        self._redone = any(coverage.scopes(scope))
        # A context table holds what the scope leaves out, so it differs between scopes when nothing has changed.
        if not coverage.entries or not self._created or not self.spec.public:
            return Outcome(self.rows, self._redone, None)
        self._sums_agree = bool(self.rows) and set(self._summary.rows()) == set(self._old_summary or ())
        differing = {} if self._sums_agree else self._differences(scope)
        is_current = all(entry.version == self.spec.code_version for entry in coverage.entries)
        self._identical = self._redone and is_current and not differing
        changed = Ranges.union(ledgers & coverage.held(contract) for contract, ledgers in differing.items())
        passed = list(Ranges.union(differing.values()) & Ranges.union(entry.ledgers for entry in coverage.entries))
        rewind = Rewind(self.spec.name, passed[0].first, passed[-1].last, sorted(differing)) if passed else None
        return Outcome(self.rows, self._redone, next((span.first for span in changed), None), rewind)

    def _differences(self, scope: Scope) -> dict[str, Ranges]:
        """For each contract, the ledgers whose new rows are not the old ones."""
        digests = "select ledger, contract_id, count(*), bit_xor(digest) from {%s} where {scope} group by 1, 2"
        old = digests % "old" + (" having false" if not self._old else "")
        rows = self._run(
            f"""select contract_id, array_agg(ledger)
                from ({old}) as old full join ({digests % "new"}) as new using (ledger, contract_id)
                where (old.count, old.bit_xor) is distinct from (new.count, new.bit_xor) group by 1""",
            scope,
        )
        return {contract: Ranges((ledger, ledger) for ledger in ledgers) for contract, ledgers in rows}

    @property
    def current_rows(self) -> str | None:
        """The table that holds the segment's rows once `apply` has run."""
        return self._name if self.swap else self._old

    @property
    def replaces_segment(self) -> bool:
        return self.swap and self._old is not None

    def apply(self, scope: Scope) -> dict[str, int]:
        """The part of publishing that blocks nobody. Returns each contract's gain in rows."""
        if self._old:
            self._send(self._old, freeze=False)
        if self._created and not self.swap:
            if self._replaced:
                self._run("delete from {old} where {scope}", scope)
            with blaming(self.spec):
                self._run("insert into {old} ({columns}) select {columns} from {new} where {scope}", scope)
            self._run("drop table {new}")
        if not self._identical:
            self.entries.store(self._connection, replace=bool(self._replaced) and not self._survivors)
        place = self._connection, self.spec.name, self._segment.first
        if self._sums_agree:
            return dict.fromkeys(self._summary["contract_id"], 0)
        if self.current_rows and self._redone:
            return summaries.recount(*place, scope, self.current_rows)
        return summaries.add(*place, self._summary) if self.rows else {}

    def attach(self) -> None:
        if self.replaces_segment:
            self._run("drop table {old}")
        if self.swap:
            self._run("alter table {parent} attach partition {new} for values from ({first}) to ({end})")

    def discard(self) -> None:
        if self._created:
            self._run("drop table {new}")
