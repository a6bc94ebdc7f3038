"""One table's new rows on their way into PostgreSQL."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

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
    """Held in memory while they are few. Many are staged in an unindexed table, through a connection of their own
    that stays in one COPY: each COPY would leave up to half a megabyte of empty pages behind it."""

    def __init__(
        self, connection: Connection, connect: Callable[[], Connection], spec: TableSpec, segment: Span
    ) -> None:
        self.count = 0
        self.table = segments.new_name(spec, segment.first)
        self.is_staged = False
        self.entries = PendingEntries(segment.first)
        self.connection = self._shared = connection
        """The one that sees the staged table until it is committed."""
        self._connect, self._spec, self._segment = connect, spec, segment
        self._held: list[Buffer] = []
        self._summaries: list[pl.DataFrame] = []
        self._copy: psycopg.Copy | None = None
        self._copying = ExitStack()

    def add(self, rows: EncodedRows) -> None:
        self.count += rows.count
        self._held.append(rows.data)
        if not self.is_staged and sum(map(len, self._held)) >= _BYTES_WORTH_A_CONNECTION:
            self.connection = self._connect()
            self.connection.execute("begin")
            self._create()
        self._pass_on()
        self._summaries.append(rows.summary)
        if len(self._summaries) > _SUMMARIES_KEPT:
            self._summaries = [self.summary]
        self.entries.add(rows.entries)

    @property
    def summary(self) -> pl.DataFrame:
        return summaries.combine(self._summaries) if len(self._summaries) > 1 else self._summaries[0]

    def end_copy(self) -> None:
        """After the last rows. Until then `connection` is busy."""
        with blaming(self._spec), self._copying:
            self._pass_on()

    def stage_all(self) -> None:
        if not self.is_staged:
            self._create()
            self.end_copy()
        # Added after the rows, its value is kept once in the catalog and not in each of them.
        self.connection.execute(sql.SQL("alter table {} add {}").format(physical(self.table), CREATED_AT))

    def _create(self) -> None:
        table, (first, last) = physical(self.table), self._segment
        # The check spares ATTACH a scan of the rows.
        statement = sql.SQL("create table {} ({}, check (ledger >= {} and ledger < {}))")
        self.connection.execute(statement.format(table, sent_definitions(self._spec), first, last + 1))
        set_replica_identity(self.connection, table)
        self.is_staged = True
        self._copy = self._copying.enter_context(
            wire.copying(self.connection, table, sent_columns(self._spec), freeze=True)
        )

    def _pass_on(self) -> None:
        while self._copy and self._held:
            self._copy.write(self._held.pop(0).data)

    def send_held(self, table: str) -> None:
        """Rows that were never staged."""
        if self._held:
            with blaming(self._spec), wire.copying(self._shared, physical(table), sent_columns(self._spec)) as copy:
                for data in self._held:
                    copy.write(data.data)

    def close(self) -> None:
        """Rolls back what a connection of its own has not committed."""
        self.entries.close()
        with suppress(psycopg.Error):
            self._copying.close()
        if self.connection is not self._shared:
            self.connection.close()
