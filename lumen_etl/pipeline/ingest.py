"""Runs jobs, each of which takes a range of ledgers to committed rows. Backfills and the follower all write this way.

The raw tables store events and storage changes as the chain has them. Plugins build append tables from those, and a
latest table keeps the newest row for each key of an append table. To declare a table is to create or alter it so that
it matches its table spec. The follower is the process that stores new ledgers as they close.
"""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import psycopg

from lumen_etl.chain.ranges import Span
from lumen_etl.config.settings import Settings
from lumen_etl.errors import LumenError, PluginError, StoreError, UnavailableError
from lumen_etl.pipeline.chunk_writer import ChunkWriter
from lumen_etl.pipeline.declarations import Declarations
from lumen_etl.pipeline.follow.chain_guard import ChainGuard
from lumen_etl.pipeline.plan import Job, WriteStep, plan
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.pipeline.report import Report
from lumen_etl.pipeline.transform.runner import Constants
from lumen_etl.sources.choice import Sources
from lumen_etl.sources.rpc import RpcClient, TooOldError
from lumen_etl.store.coverage import progress
from lumen_etl.store.coverage.groups import groups_in
from lumen_etl.store.coverage.members import expand_again
from lumen_etl.store.coverage.records import ALL_LEDGERS, read_coverage
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.interfaces import contract_versions
from lumen_etl.store.postgres.database import Connection, Database, Lock, lock_holders
from lumen_etl.store.postgres.table_locks import TableBusyError
from lumen_etl.store.rollups import recounting
from lumen_etl.store.schema import latest_indexes, segments, time_indexes
from lumen_etl.store.schema.tables import CHANGES
from lumen_etl.store.write import merging
from lumen_etl.store.write.loading import RejectedRowsError
from lumen_etl.store.write.writer import InputsChangedError

if TYPE_CHECKING:
    from lumen_etl.pipeline.interfaces.fetcher import InterfaceFetcher
    from lumen_etl.pipeline.selection.surveyor import Surveyor

# A job waits this long for the readers of a table that it must alter, and then goes on without that table.
_READER_WAIT_SECS = 5.0
_MAX_TOO_OLD_RETRIES = 5


class Pipeline:
    """Writes ledgers from the sources, and the rows that the plugins make of them, to one database.

    Making a pipeline does not touch the database. The methods that write call `prepare_database` themselves.
    """

    def __init__(self, settings: Settings, database: Database, catalog: Catalog, sources: Sources) -> None:
        self.settings, self.database, self.sources = settings, database, sources
        self.catalog = catalog.configured(settings)
        self.may_record_versions = True
        """False makes `record_table_versions` do nothing, since this process's settings may be out of date."""
        self.is_following = False
        """If True, a job never waits for a reader, and leaves long work on latest tables to the follower's threads."""
        self._claimed_tables: set[str] = set()
        self.on_progress: Callable[[int, int], None] = lambda ledgers, events: None
        """This is called with the numbers of ledgers and of events in each batch that is loaded."""
        self.totals = Report()
        """The sum of the reports of every job so far, including any that ended in an error."""
        self.guard = ChainGuard(database, sources)
        self._connection: Connection | None = None
        self._is_prepared = False
        self._declarations = Declarations(self.catalog.specs, list(self.catalog.views.values()))
        self._reader_wait_secs = _READER_WAIT_SECS
        # Callers replace `on_progress`, so it is looked up at each call.
        self._writer = ChunkWriter(database, self.catalog, self.guard, lambda *counts: self.on_progress(*counts))

    @property
    def connection(self) -> Connection:
        """The connection that `connect` or `prepare_database` last opened. A job that raises leaves it closed."""
        assert self._connection is not None, "call connect() or prepare_database() first"
        return self._connection

    def connect(self) -> Connection:
        """Returns the pipeline's connection, and opens a new one if it is closed. Changes nothing in the database."""
        if self._connection is None or self._connection.closed:
            self._connection = self.database.connect()
            self._is_prepared = False
        return self._connection

    def prepare_database(self) -> Connection:
        """Connects, creates or alters this process's tables, and cleans up after writers that died.

        Returns the connection. The work is done once for each connection, so a repeated call costs nothing.
        """
        connection = self.connect()
        if not self._is_prepared:
            self._declarations.update(connection)
            segments.drop_abandoned(connection)
            contract_versions.version_migrated_observations(connection)
            self._is_prepared = True
        return connection

    @property
    def constants(self) -> Constants:
        """The network and the settings, which a plugin's function can take beside its frames."""
        assert self.database.network
        return Constants(self.database.network, self.settings)

    @cached_property
    def interface_fetcher(self) -> "InterfaceFetcher | None":
        """The fetcher of contract interfaces, or None if there is no RPC server to ask."""
        if rpc := RpcClient.of(self.settings, self.sources.rpc_urls, self.database.network, patient=False):
            # The import is late because it loads stellar-sdk, which is slow and which reading a lake does not need.
            from lumen_etl.pipeline.interfaces.fetcher import InterfaceFetcher

            return InterfaceFetcher(self.settings, self.database, self.catalog, rpc)
        return None

    @cached_property
    def surveyor(self) -> "Surveyor":
        """The finder of the contracts that selectors such as `--factory` match."""
        # The import is late because it loads PyArrow, which a job without selectors does not need.
        from lumen_etl.pipeline.selection.surveyor import Surveyor

        return Surveyor(self.settings, self.sources)

    def fetching_interfaces(self) -> AbstractContextManager[None]:
        """Returns a context manager that fetches contract interfaces in the background while its block runs."""
        return self.interface_fetcher.in_background() if self.interface_fetcher else nullcontext()

    def record_table_versions(self, tables: frozenset[str], *, insist: bool = False) -> None:
        """Records this process's settings and plugin code as the ones that these tables are built with.

        Rows that were built with others then become stale. Unless `insist` is set, nothing is recorded while a
        follower or a backfill is running. A process tries only once for each table, so two processes that differ
        never take a table back and forth.
        """
        if self.may_record_versions and (unclaimed := tables - self._claimed_tables):
            self.prepare_database()
            if insist or not self._is_follower_or_backfill_running():
                self._declarations.update(self.connection, claimed=unclaimed)
            self._claimed_tables |= unclaimed

    def _is_follower_or_backfill_running(self) -> bool:
        return any(lock_holders(self.connection, lock) for lock in (Lock.FOLLOWER, Lock.BACKFILL))

    def wait_for_readers(self, tables: frozenset[str]) -> None:
        """Waits, with no time limit, until no reader blocks altering these tables. Later jobs have no limit either."""
        self._reader_wait_secs = float("inf")
        self._declarations.wait_for_readers(self.prepare_database(), tables, self._reader_wait_secs)

    def finish_latest_tables(self, tables: frozenset[str], report: Report) -> None:
        """Merges the queued ledgers into the latest tables of these append tables, and builds missing indexes.

        It also recounts what is queued for any rollup.

        A failure that concerns only one table is put in the report.
        """
        try:
            failures = merging.merge(self.prepare_database(), tables, wait=True, connect=self.database.connect)
            failures |= self.recount_rollups(self.connection, wait=True)
            failures = latest_indexes.build(self.connection) | failures
        except psycopg.Error as error:
            raise StoreError(f"the database failed, and keeps what was committed before: {error}") from error
        for name, failure in failures.items():
            report.tables[name].fail(failure)

    def recount_rollups(
        self, connection: Connection, span: Span = ALL_LEDGERS, *, wait: bool, only_quick: bool = False
    ) -> dict[str, PluginError]:
        """Recounts the span's queued ledgers for this process's rollups, and returns an error for each that fails."""
        rollups = list(self.catalog.rollups.values())
        return recounting.recount(connection, self.database, rollups, span, wait=wait, only_quick=only_quick)

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def run(self, job: Job) -> Report:
        """Writes the part of the job that the database lacks, and returns a report of what was written.

        A table that fails, or ledgers that no source has, are listed in the report and do not stop the rest. Any
        other error is raised, after the ledgers before it are stored.
        """
        report = Report()
        try:
            self.prepare_database()
            if not job.is_repair:  # A repair restores rows at the version that the database already has.
                self.record_table_versions(job.tables)
            self._retry_declarations(job)
            self._write_until_stable(job, report)
            if not self.is_following:
                self._merge_after_job(job, report)
                first, last = job.scope.span
                time_indexes.build(self.connection, Span(self.database.segment_of(first).first, last))
            elif any(table.redone for table in report.tables.values()):
                # The follower's own thread recounts the rest, and reports any failure.
                self.recount_rollups(self.connection, job.scope.span, wait=False, only_quick=True)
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

    def _retry_declarations(self, job: Job) -> None:
        """Tries again to declare the tables that were refused or dropped.

        The obstacle, which was a reader, a user's view or another process's claim, may have gone since the last job.
        """
        connection, declarations = self.connection, self._declarations
        if declarations.refused or declarations.dropped:
            declarations.update(connection)
            if not self.is_following:
                declarations.wait_for_readers(connection, job.tables, time.monotonic() + self._reader_wait_secs)
                self._stop_waiting_if_blocked(job.tables)

    def _stop_waiting_if_blocked(self, tables: frozenset[str]) -> None:
        """Stops later jobs from waiting if a reader still blocks one of these tables, as each would wait in vain."""
        if any(isinstance(self._declarations.refused.get(name), TableBusyError) for name in tables):
            self._reader_wait_secs = 0

    def _merge_after_job(self, job: Job, report: Report) -> None:
        """Brings the latest tables up to date after a job.

        If a follower or a backfill is running, only the job's own ledgers are merged, because that process merges
        the rest of the queue and builds the indexes.
        """
        if not self._is_follower_or_backfill_running():
            self.finish_latest_tables(job.tables, report)
            return
        for name, error in merging.merge(self.connection, job.tables, job.scope.span, wait=True).items():
            report.tables[name].fail(error)
        for name, error in self.recount_rollups(self.connection, job.scope.span, wait=True).items():
            report.tables[name].fail(error)

    def _write_until_stable(self, job: Job, report: Report) -> None:
        """Writes the job, and then what it lacks of any contracts that its selectors matched meanwhile."""
        while True:
            while not self._plan_and_write(job, report):
                pass
            # A write that failed has closed the connection.
            contracts = expand_again(self.prepare_database(), job.scope.contracts)
            if contracts == job.scope.contracts or job.is_repair:
                return
            job = replace(job, scope=Scope(job.scope.span, contracts), force=False)

    def _plan_and_write(self, job: Job, report: Report) -> bool:
        """Plans the job and runs its steps. Returns False if it needs a new plan, because its stored input changed."""
        steps = plan(self.prepare_database(), self.catalog, job)
        for name in job.tables.union(self.catalog.rollups, self.catalog.views) & self._declarations.refused.keys():
            report.tables[name].error = self._declarations.refused[name]
        try:
            for step in steps:
                self._write_step(step, job, report)
        except InputsChangedError:
            return False
        return True

    def _count_error(self) -> None:
        """Adds an error to the database's counters if it can. It connects anew, as the job's connection may be lost."""
        with suppress(StoreError, psycopg.Error), self.database.connect() as connection:
            progress.record_error(connection)
            progress.add_counts(connection, self.sources.take_counts())

    def _write_step(self, step: WriteStep, job: Job, report: Report) -> None:
        """Writes a step one chunk at a time, and carries on past missing ledgers and tables that fail."""
        first, last = step.scope.span
        selectors = [group.selector for group in groups_in(step.scope.contracts)]
        too_old_count = 0
        while first <= last:
            plugins = self._writable_plugins(step.plugins, report)
            if not plugins and (not step.from_source or step.raw_tables == frozenset()):
                return
            try:
                self.prepare_database()  # A write that failed has closed the connection.
                span, source = Span(first, last), None
                if step.from_source:
                    with_state = (
                        job.with_state or bool(selectors) or self._has_stored_changes(Scope(span, step.scope.contracts))
                    )
                    source, span = self.sources.pick(span, with_state=with_state)
                chunk = Scope(self._writer.first_chunk(self.connection, span), step.scope.contracts)
                if source and selectors and not job.is_repair:
                    surveyed = self.surveyor.survey(self.connection, source, chunk.span, selectors)
                    chunk = Scope(surveyed, expand_again(self.connection, chunk.contracts))
                chunk_step = replace(step, scope=chunk, plugins=frozenset(plugins))
                committed = self._writer.write(
                    self.connection, self.constants, chunk_step, source, report, job, is_following=self.is_following
                )
                first = committed + 1
                too_old_count = 0
            except UnavailableError as error:
                report.unavailable[error.through] = error
                first = error.through + 1
            except TooOldError:
                # The RPC server has dropped these ledgers since it was picked. Nodes behind one address can disagree
                # about their oldest ledger, so the source is picked again a few times.
                if (too_old_count := too_old_count + 1) > _MAX_TOO_OLD_RETRIES:
                    raise
                self.sources.poll()
            except RejectedRowsError as error:
                # Another process may have taken or dropped the table.
                self._declarations.update(self.prepare_database())
                if error.table not in self._declarations.dropped:
                    report.tables[error.table].error = PluginError(f"{error} (in ledgers {Span(first, last)})")
            except TableBusyError as error:
                if self.is_following or not error.wait(
                    self.prepare_database(), time.monotonic() + self._reader_wait_secs
                ):
                    report.tables[error.table].error = self._declarations.refused[error.table] = error
                    self._stop_waiting_if_blocked(job.tables)
            except psycopg.ProgrammingError:
                # A table or a column is missing, which is to be expected only if another process has changed them.
                specs_before = self._declarations.stored
                self._declarations.update(self.prepare_database())
                if self._declarations.stored == specs_before:
                    raise
                for name in job.tables & self._declarations.refused.keys():
                    report.tables[name].fail(self._declarations.refused[name])

    def _has_stored_changes(self, scope: Scope) -> bool:
        """Returns whether storage changes are stored for any of the scope.

        Such ledgers must be read again in whole, because `getEvents` gives less than is stored.
        """
        return any(read_coverage(self.connection, CHANGES.name, scope.span).scopes(scope))

    def _writable_plugins(self, plugins: frozenset[str], report: Report) -> list[str]:
        """Returns the plugin tables that can still be written, and fails in the report those built on a failed one."""
        plugins -= self._declarations.dropped
        for name in plugins:
            needed = [table.spec.name for table in self.catalog.needed_for([name])]
            if failed := [other for other in needed if report.tables[other].error]:
                report.tables[name].fail(PluginError(f"{name} is held back by the failure of {failed[0]}"))
        return sorted(name for name in plugins if not report.tables[name].error)
