"""Loads one table's new rows into PostgreSQL with binary COPY.

To *stage* rows is to copy them into a new, unindexed table that no reader sees. `store.write.staging` later makes that
table a segment, or merges it into one.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

import polars as pl
import psycopg
from psycopg import sql

from lumen_etl.chain.ranges import Span
from lumen_etl.errors import PluginError
from lumen_etl.native.jit import Buffer, Ints
from lumen_etl.store.locators.locator_entries import PendingEntries, entries_of
from lumen_etl.store.postgres import wire
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema import segments
from lumen_etl.store.schema.ddl import CREATED_AT, physical, sent_columns, sent_definitions
from lumen_etl.store.schema.replication import set_replica_identity
from lumen_etl.store.schema.tables import RAW_TABLES, TableSpec
from lumen_etl.store.write import summaries

_BYTES_WORTH_A_CONNECTION = 24 << 20
_SUMMARIES_KEPT = 50


class RejectedRowsError(PluginError):
    """One plugin's rows cannot be stored. The write can be made again without them."""

    def __init__(self, table: str, reason: str) -> None:
        super().__init__(f"PostgreSQL refused the rows of {table}: {reason[:500]}")
        self.table = table


@contextmanager
def rejecting_bad_rows(spec: TableSpec) -> Iterator[None]:
    """Raises RejectedRowsError if PostgreSQL refuses a plugin's rows in the block, so that only that table fails.

    An error in a raw table's rows is no plugin's fault, and passes through unchanged.
    """
    try:
        yield
    except (psycopg.DataError, psycopg.IntegrityError, psycopg.errors.ProgramLimitExceeded) as error:
        if spec in RAW_TABLES:
            raise
        reason = " ".join(filter(None, (error.diag.message_primary, error.diag.message_detail)))
        raise RejectedRowsError(spec.name, reason) from error


@dataclass(frozen=True)
class EncodedRows:
    """A batch of rows that is ready for COPY. Encoding needs no connection, so any thread can do it."""

    count: int
    data: Buffer
    """The rows in COPY's binary format."""
    summary: pl.DataFrame
    """Each contract's ledger bounds, row count and digest."""
    entries: dict[str, Ints]
    """The rows' locator entries, by the name of the lookup."""

    @classmethod
    def of(cls, spec: TableSpec, frame: pl.DataFrame, segment: int) -> "EncodedRows":
        """Encodes a frame of rows for the segment that starts at ledger `segment`."""
        data, digests = wire.encode_rows(frame, spec.stored_columns)
        return cls(len(frame), data, summaries.summarize(frame, digests), entries_of(spec, frame, segment))


class NewRows:
    """Collects the rows that one write adds to one table.

    The rows are buffered in memory while they are few. Once they are many, they are staged through a separate
    connection. That connection stays in a single COPY, because each COPY leaves up to half a megabyte of empty pages.
    """

    def __init__(
        self, connection: Connection, connect: Callable[[], Connection], spec: TableSpec, segment: Span
    ) -> None:
        self.spec, self.count = spec, 0
        self.is_staged = False
        self.entries = PendingEntries(segment.first)
        self.connection = self._shared = connection
        """The connection that sees the staged table until it is committed."""
        self._connect, self._segment = connect, segment
        self._buffered: list[Buffer] = []
        self._summaries: list[pl.DataFrame] = []
        self._copy: psycopg.Copy | None = None
        self._copying = ExitStack()

    @cached_property
    def table(self) -> str:
        """The name of the staged table, which exists only once `is_staged` is true."""
        return segments.new_name(self.spec, self._segment.first)

    def add(self, rows: EncodedRows) -> None:
        """Adds a batch of rows.

        Once there are enough, they start to go to a staging table over a separate connection.
        """
        self.count += rows.count
        self._buffered.append(rows.data)
        if not self.is_staged and sum(map(len, self._buffered)) >= _BYTES_WORTH_A_CONNECTION:
            self.connection = self._connect()
            self.connection.execute("begin")
            self._start_staging()
        self._flush()
        self._summaries.append(rows.summary)
        if len(self._summaries) > _SUMMARIES_KEPT:
            self._summaries = [self.summary]
        self.entries.add(rows.entries)

    @property
    def summary(self) -> pl.DataFrame:
        """Each contract's ledger bounds, row count and digest, over all the rows added so far."""
        return summaries.combine(self._summaries) if len(self._summaries) > 1 else self._summaries[0]

    def end_copy(self) -> None:
        """Finishes the COPY, if one is open. Call it after the last rows, since `connection` is busy until then."""
        with rejecting_bad_rows(self.spec), self._copying:
            self._flush()

    def stage_all(self) -> None:
        """Stages the rows, however few they are, and gives the staged table its `created_at` column."""
        if not self.is_staged:
            self._start_staging()
            self.end_copy()
        # The column is added after the rows, so that PostgreSQL keeps its value once and not in each row.
        self.connection.execute(sql.SQL("alter table {} add {}").format(physical(self.table), CREATED_AT))

    def _start_staging(self) -> None:
        """Creates the staged table, and opens a COPY into it."""
        table, (first, last) = physical(self.table), self._segment
        # The check spares ATTACH a scan of the rows.
        statement = sql.SQL("create table {} ({}, check (ledger >= {} and ledger < {}))")
        self.connection.execute(statement.format(table, sent_definitions(self.spec), first, last + 1))
        set_replica_identity(self.connection, table)
        self.is_staged = True
        self._copy = self._copying.enter_context(
            wire.copying(self.connection, table, sent_columns(self.spec), freeze=True)
        )

    def _flush(self) -> None:
        """Sends the buffered rows to the staged table, if a COPY is open."""
        while self._copy and self._buffered:
            self._copy.write(self._buffered.pop(0).data)

    def copy_buffered_to(self, table: str) -> None:
        """Copies the rows that were never staged straight into a segment's table."""
        if self._buffered:
            with (
                rejecting_bad_rows(self.spec),
                wire.copying(self._shared, physical(table), sent_columns(self.spec)) as copy,
            ):
                for data in self._buffered:
                    copy.write(data.data)

    def close(self) -> None:
        """Frees the locator entries and any separate connection, which rolls back what that has not committed."""
        self.entries.close()
        with suppress(psycopg.Error):
            self._copying.close()
        if self.connection is not self._shared:
            self.connection.close()
