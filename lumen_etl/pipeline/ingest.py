"""The one way that ledgers become committed rows."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from functools import cached_property
from typing import TYPE_CHECKING

import psycopg

from lumen_etl.chain.ranges import Span
from lumen_etl.config.settings import Settings
from lumen_etl.errors import ChainError, LumenError, PluginError, SourceError, StoreError, UnavailableError
from lumen_etl.pipeline import disk
from lumen_etl.pipeline.declarations import Declarations
from lumen_etl.pipeline.encoding import EncodedBatch, Encoder
from lumen_etl.pipeline.follow.continuity import ChainGuard
from lumen_etl.pipeline.plan import Job, WriteStep, plan
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.pipeline.reconciliation import Reconciler
from lumen_etl.pipeline.report import Report
from lumen_etl.pipeline.transform.runner import Constants
from lumen_etl.sources.base import Source, check_ledgers
from lumen_etl.sources.choice import Sources
from lumen_etl.sources.rpc import RpcClient, TooOldError
from lumen_etl.store.coverage import progress
from lumen_etl.store.coverage.records import read_coverage
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.interfaces import contract_versions
from lumen_etl.store.postgres.database import Connection, Database, Lock, lock_holders
from lumen_etl.store.postgres.table_locks import TableBusyError
from lumen_etl.store.schema import latest_indexes, segments
from lumen_etl.store.schema.tables import CHANGES, EVENTS, RAW_TABLES
from lumen_etl.store.write import merging
from lumen_etl.store.write.loading import RejectedRowsError
from lumen_etl.store.write.writer import InputsChangedError, SegmentWriter

if TYPE_CHECKING:
    from lumen_etl.pipeline.interfaces.fetcher import InterfaceFetcher

# With a slow source, this bounds the work that a crash can lose.
_COMMIT_EVERY_SECS = 120
# A write holds its segment while it publishes, so one in the follower's segment goes in pieces of about this size.
_ROWS_BESIDE_FOLLOWER = 8_000
# How long a job waits for the readers of a table that it must change, before it goes on without that table.
_PATIENCE_SECS = 5.0


class Pipeline:
    def __init__(self, settings: Settings, database: Database, catalog: Catalog, sources: Sources) -> None:
        self.settings, self.database, self.sources = settings, database, sources
        self.catalog = catalog.configured(settings)
        self.is_read_only = False
        """It leaves the database's declarations as they are."""
        self.may_claim_tables = True
        self.is_following = False
        """It never waits for a reader, and leaves long work on latest tables to the follower's other threads."""
        self._claims_made: set[str] = set()
        self.on_progress: Callable[[int, int], None] = lambda ledgers, events: None
        self.totals = Report()
        """Of every job so far, including one that ended in an error."""
        self.guard = ChainGuard(database, sources)
        self._connection: Connection | None = None
        self._declarations = Declarations(self.catalog.specs)
        self._patience = _PATIENCE_SECS
        self._ledgers_beside_follower = 10

    @property
    def connection(self) -> Connection:
        """Kept between jobs, and made again after a failure."""
        if self._connection is None or self._connection.closed:
            self._connection = self.database.connect()
            if not self.is_read_only:
                self._declarations.update(self._connection)
                segments.drop_abandoned(self._connection)
                contract_versions.settle(self._connection)
        return self._connection

    @property
    def constants(self) -> Constants:
        assert self.database.network
        return Constants(self.database.network, self.settings)

    @cached_property
    def learner(self) -> "InterfaceFetcher | None":
        """None without an RPC server."""
        if rpc := RpcClient.of(self.settings, self.sources.rpc_urls, self.database.network, patient=False):
            from lumen_etl.pipeline.interfaces.fetcher import (
                InterfaceFetcher,  # It brings stellar-sdk, which a lake does without.
            )

            return InterfaceFetcher(self.settings, self.database, self.catalog, rpc)
        return None

    def learning(self) -> AbstractContextManager[None]:
        """Fetches contract interfaces for as long as the block runs."""
        return self.learner.in_background() if self.learner else nullcontext()

    def claim_tables(self, tables: frozenset[str], *, insist: bool = False) -> None:
        """Makes this process's settings and plugin code the database's for these tables, which may make them stale.

        Unless it insists, it gives way to a follower or a backfill that is running. A process has one turn for each
        table, so two that differ never take it back and forth.
        """
        if self.may_claim_tables and (new := tables - self._claims_made):
            if insist or not any(lock_holders(self.connection, lock) for lock in (Lock.FOLLOWER, Lock.BACKFILL)):
                self._declarations.update(self.connection, claimed=new)
            self._claims_made |= new

    def wait_for_readers(self, tables: frozenset[str]) -> None:
        """Waits for as long as it takes to change these tables. From now on, so does a write that meets a reader."""
        self._patience = float("inf")
        self._declarations.wait_for(self.connection, tables, self._patience)

    def finish_latest_tables(self, tables: frozenset[str], report: Report) -> None:
        """Merges all that is queued for the latest tables of these append tables, and builds missing indexes."""
        try:
            failures = merging.merge(self.connection, tables, wait=True)
            failures = latest_indexes.build(self.connection) | failures
        except psycopg.Error as error:
            raise StoreError(f"the database failed, and keeps what was committed before: {error}") from error
        for name, failure in failures.items():
            report.tables[name].fail(failure)

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def run(self, job: Job) -> Report:
        """Writes what is missing of the job. An error is raised after the ledgers before it are stored."""
        report = Report()
        try:
            if not job.distrust:  # A repair puts back the rows that the database declares.
                self.claim_tables(job.tables)
            self._retry_refused(job)
            while not self._attempt(job, report):
                pass
            if not self.is_following:
                self._finish(job, report)
            failures = {progress.TABLE_FAILURES + name: 1 for name, table in report.tables.items() if table.error}
            progress.add_counts(self.connection, {**self.sources.take_counts(), **failures})
        except (LumenError, psycopg.Error) as error:
            self.close()
            self._count_error()
            if isinstance(error, LumenError):
                raise
            raise StoreError(f"the database failed, and keeps what was committed before: {error}") from error
        finally:
            self.totals.add(report)
        if report.problems:
            self._count_error()
        return report

    def _retry_refused(self, job: Job) -> None:
        """What held a table back may have gone: a reader, a user's view, or another process's claim."""
        connection, declarations = self.connection, self._declarations
        if declarations.refused or declarations.dropped:
            declarations.update(connection)
            if not self.is_following:
                declarations.wait_for(connection, job.tables, time.monotonic() + self._patience)
                self._spend_patience(job.tables)

    def _spend_patience(self, tables: frozenset[str]) -> None:
        """A reader that outlasted one wait is not waited for again in each partition."""
        if any(isinstance(self._declarations.refused.get(name), TableBusyError) for name in tables):
            self._patience = 0

    def _finish(self, job: Job, report: Report) -> None:
        """A follower or a backfill that is running sees to the rest of what is queued, and to the indexes."""
        if not any(lock_holders(self.connection, lock) for lock in (Lock.FOLLOWER, Lock.BACKFILL)):
            return self.finish_latest_tables(job.tables, report)
        for name, error in merging.merge(self.connection, job.tables, job.scope.span, wait=True).items():
            report.tables[name].fail(error)
        return None

    def _attempt(self, job: Job, report: Report) -> bool:
        """False if stored events changed under a rebuild, so that it must be planned again."""
        steps = plan(self.connection, self.catalog, job)
        for name in job.tables & self._declarations.refused.keys():
            report.tables[name].error = self._declarations.refused[name]
        try:
            for step in steps:
                self._complete(step, job, report)
        except InputsChangedError:
            return False
        return True

    def _count_error(self) -> None:
        with suppress(StoreError, psycopg.Error), self.database.connect() as connection:
            progress.record_error(connection)
            progress.add_counts(connection, self.sources.take_counts())

    def _complete(self, step: WriteStep, job: Job, report: Report) -> None:
        first, last = step.scope.span
        refusals = 0
        while first <= last:
            plugins = self._still_working(step.plugins, report)
            if not plugins and not step.from_source:
                return
            try:
                span, source = Span(first, last), None
                if step.from_source:
                    with_state = job.with_state or self._has_state(Scope(span, step.scope.contracts))
                    source, span = self.sources.pick(span, with_state=with_state)
                piece = Scope(self._next_piece(span), step.scope.contracts)
                first = self._write(piece, plugins, source, report, distrust=job.distrust) + 1
                refusals = 0
            except UnavailableError as error:
                report.unavailable[error.through] = error
                first = error.through + 1
            except TooOldError:
                # Retention has moved on since the source was picked. Nodes that disagree about it get a few tries.
                if (refusals := refusals + 1) > 5:
                    raise
                self.sources.poll()
            except RejectedRowsError as error:
                self._declarations.update(self.connection)  # Another process may have taken or dropped the table.
                if error.table not in self._declarations.dropped:
                    report.tables[error.table].error = PluginError(f"{error} (in ledgers {Span(first, last)})")
            except TableBusyError as error:
                if self.is_following or not error.wait(self.connection, time.monotonic() + self._patience):
                    report.tables[error.table].error = self._declarations.refused[error.table] = error
                    self._spend_patience(job.tables)
            except psycopg.ProgrammingError:
                # A table or a column is missing, which is to be expected only if another process has changed them.
                known = self._declarations.stored
                self._declarations.update(self.connection)
                if self._declarations.stored == known:
                    raise
                for name in job.tables & self._declarations.refused.keys():
                    report.tables[name].fail(self._declarations.refused[name])

    def _has_state(self, scope: Scope) -> bool:
        """Rows that came from whole ledgers are redone from whole ledgers, since `getEvents` tells less."""
        return any(read_coverage(self.connection, CHANGES.name, scope.span).scopes(scope))

    def _still_working(self, plugins: frozenset[str], report: Report) -> list[str]:
        plugins -= self._declarations.dropped
        for name in plugins:
            needed = [table.spec.name for table in self.catalog.needed_for([name])]
            if failed := [other for other in needed if report.tables[other].error]:
                report.tables[name].fail(PluginError(f"{name} is held back by the failure of {failed[0]}"))
        return sorted(name for name in plugins if not report.tables[name].error)

    def _next_piece(self, span: Span) -> Span:
        segment = self.database.segment_of(span.first)
        last = min(span.last, segment.last)
        if last - span.first >= self._ledgers_beside_follower:
            following = progress.read_progress(self.connection).follower_next or 0
            if last < following <= segment.last and lock_holders(self.connection, Lock.FOLLOWER):
                last = span.first + self._ledgers_beside_follower - 1
        return Span(span.first, last)

    def _write(self, scope: Scope, plugins: list[str], source: Source | None, report: Report, *, distrust: bool) -> int:
        """Commits the start of a scope, which usually is all of it. Returns the last ledger committed."""
        specs = [self.catalog.appends[name].spec for name in plugins]
        if source:
            specs = [spec for spec in (*RAW_TABLES, *specs) if source.has_state or not spec.needs_state]
        encoder = Encoder(self.database, self.constants, specs, self.catalog.needed_for(spec.name for spec in specs))
        with ExitStack() as stack:
            if source:
                ledgers = stack.enter_context(closing(source.read(scope)))
                reconciler = Reconciler.of(self.database, self.connection, scope, has_state=source.has_state)
                batches = encoder.from_source(
                    check_ledgers(ledgers, self.settings.max_protocol), reconciler.for_writing
                )
            else:
                batches = encoder.from_database(scope)
            stack.enter_context(closing(batches))
            writer = stack.enter_context(SegmentWriter(self.database, self.connection, specs, scope.span.first))
            last, interruption = self._load(batches, writer, report)
            if last:
                if source and source.is_live:
                    self.guard.vouch(last, has_hashes=source.has_state)
                written = Scope(Span(scope.span.first, last), scope.contracts)
                outcomes = writer.publish(written, source.kind if source else None, distrust=distrust)
                for name, outcome in outcomes.items():
                    report.tables[name].add(outcome)
                rows = max((outcome.rows for outcome in outcomes.values()), default=0)
                self._ledgers_beside_follower = max(
                    min(_ROWS_BESIDE_FOLLOWER // max(rows // written.span.size, 1), 1000), 1
                )
        if last and plugins:
            # What another session is in the way of is merged at the end of the job, which also reports any failure.
            merging.merge(self.connection, plugins, Span(scope.span.first, last), wait=False)
        if interruption and not (last and isinstance(interruption, TooOldError)):
            raise interruption
        return last

    def _load(
        self, batches: Iterator[EncodedBatch], writer: SegmentWriter, report: Report
    ) -> tuple[int, LumenError | None]:
        """Returns the last ledger loaded, or 0, and the source's error if that is what ended the load."""
        deadline, last = time.monotonic() + _COMMIT_EVERY_SECS, 0
        while time.monotonic() < deadline or not last:
            if self.database.cluster:
                disk.wait_for_room(self.database.cluster.folder, self.settings.min_free_disk_mb)
            try:
                batch = next(batches)
            except StopIteration:
                break
            except (SourceError, ChainError) as error:
                return last, error
            for name, failure in batch.failures.items():
                report.tables[name].fail(failure)
                writer.withdraw(name)
            writer.add(batch.headers, batch.rows)
            writer.add_code(batch.observations, batch.codes)
            last, events = batch.span.last, batch.rows.get(EVENTS.name)
            self.on_progress(batch.span.size, events.count if events else 0)
        return last, None
