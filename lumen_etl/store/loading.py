"""One table's new rows on their way into PostgreSQL."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import polars as pl
import psycopg
from psycopg import sql

from lumen_etl.errors import PluginError
from lumen_etl.native.jit import Buffer, Ints
from lumen_etl.ranges import Span
from lumen_etl.store import segments, summaries, wire
from lumen_etl.store.database import Connection
from lumen_etl.store.ddl import CREATED_AT, physical, sent_columns, sent_definitions
from lumen_etl.store.locator_entries import PendingEntries, entries_of
from lumen_etl.store.tables import RAW_TABLES, TableSpec

# Each COPY leaves up to half a megabyte of empty pages behind it, so it should be far larger than that.
_BYTES_PER_COPY = 96 << 20
_SUMMARIES_KEPT = 50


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


class NewRows:
    """Held in memory while they are few, and staged in an unindexed table of their own when they are many."""

    def __init__(self, connection: Connection, spec: TableSpec, segment: Span) -> None:
        self.count = 0
        self.table = segments.new_name(spec, segment.first)
        self.is_staged = False
        self.entries = PendingEntries(segment.first)
        self._connection, self._spec, self._segment = connection, spec, segment
        self._held: list[Buffer] = []
        self._summaries: list[pl.DataFrame] = []

    def add(self, rows: EncodedRows) -> None:
        self.count += rows.count
        self._held.append(rows.data)
        if sum(map(len, self._held)) >= _BYTES_PER_COPY:
            self._stage_held()
        self._summaries.append(rows.summary)
        if len(self._summaries) > _SUMMARIES_KEPT:
            self._summaries = [self.summary]
        self.entries.add(rows.entries)

    @property
    def summary(self) -> pl.DataFrame:
        return summaries.combine(self._summaries) if len(self._summaries) > 1 else self._summaries[0]

    def stage_all(self) -> None:
        """Once, after the last rows."""
        self._stage_held()
        # Added after the rows, its value is kept once in the catalog and not in each of them.
        self._connection.execute(sql.SQL("alter table {} add {}").format(physical(self.table), CREATED_AT))

    def _stage_held(self) -> None:
        if not self.is_staged:
            # The check spares ATTACH a scan of the rows.
            self._connection.execute(
                sql.SQL("create table {} ({}, check (ledger >= {} and ledger < {}))").format(
                    physical(self.table), sent_definitions(self._spec), self._segment.first, self._segment.last + 1
                )
            )
            self.is_staged = True
        self.send_held(self.table, freeze=True)
        self._held = []

    def send_held(self, table: str, *, freeze: bool = False) -> None:
        if self._held:
            with blaming(self._spec):
                wire.copy_in(self._connection, physical(table), sent_columns(self._spec), self._held, freeze=freeze)

    def drop(self) -> None:
        if self.is_staged:
            self._connection.execute(sql.SQL("drop table {}").format(physical(self.table)))
