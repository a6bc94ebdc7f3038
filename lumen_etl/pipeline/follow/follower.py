"""Follows a live network: stores each ledger as it closes, and catches up in large steps when it is behind.

The tip is the newest ledger that the RPC server has. The follower records each ledger that it passes as wanted, which
means that the database should hold it. A wanted ledger that could not be stored is a gap, which is filled later.
"""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial

import psycopg

from lumen_etl.chain.ranges import FIRST_LEDGER, Ranges, Span
from lumen_etl.errors import ConfigError, SourceError, StoreError
from lumen_etl.pipeline.follow.background import BackgroundTask
from lumen_etl.pipeline.follow.outage import OutageSignal
from lumen_etl.pipeline.follow.pacing import Pacer
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plan import Job, gap_jobs
from lumen_etl.pipeline.table_choice import job_for
from lumen_etl.sources.rpc import TIP_SKEW, RpcError
from lumen_etl.store.coverage import progress
from lumen_etl.store.coverage.followed import record_followed_contracts
from lumen_etl.store.coverage.gaps import record_wanted
from lumen_etl.store.coverage.groups import Group, groups_in
from lumen_etl.store.coverage.members import expand
from lumen_etl.store.coverage.records import highest_floor
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.postgres.database import Connection, Lock, scalar
from lumen_etl.store.publishing import publishing
from lumen_etl.store.rollups import recounting
from lumen_etl.store.schema import latest_indexes, time_indexes
from lumen_etl.store.schema.tables import CHANGES, EVENTS
from lumen_etl.store.snapshots.following import want_ledgers_before
from lumen_etl.store.write import merging

_log = logging.getLogger(__name__)

_TIME_INDEX_SECS = 300
_RETRY_SECS = (0.2, 1, 2, 5, 10)
_STALLED_SECS = 15
_LOG_EVERY_SECS = 30
_RECENT_LEDGERS = 200


class Follower:
    """Stores new ledgers until it is stopped. Only one follower writes to a database, and any others stand by.

    It retries after failures of RPC and PostgreSQL. A ChainError ends it, because an operator has to act on that.
    """

    def __init__(self, pipeline: Pipeline, stop: threading.Event, on_advance: Callable[[int], None]) -> None:
        """`on_advance` is called with the last ledger passed: once when following starts, and after each step."""
        self._pipeline, self._sources, self._settings = pipeline, pipeline.sources, pipeline.settings
        self._rpc = pipeline.sources.rpc_to_follow()
        self._stop, self._on_advance = stop, on_advance
        pipeline.is_following = True
        self._background_tasks = [
            BackgroundTask(pipeline.database, merging.has_work, partial(merging.merge, wait=False)),
            BackgroundTask(
                pipeline.database,
                partial(recounting.has_work, aggregators=list(pipeline.catalog.rollups.values())),
                partial(pipeline.recount_rollups, wait=False),
            ),
            BackgroundTask(pipeline.database, latest_indexes.has_work, latest_indexes.build),
            # Looking for this work is too slow for the follower's own thread.
            BackgroundTask(pipeline.database, lambda _: True, time_indexes.build, _TIME_INDEX_SECS),
        ]
        self._failures, self._outage = 0, OutageSignal(pipeline.database)
        self._logged_at, self._unlogged_events = -float("inf"), 0
        self._groups: list[Group] = []
        """The selectors' members, as they were after the last step."""

    def run(self) -> None:
        try:
            self._follow_with_retries()
        finally:
            self._outage.end()
            for task in self._background_tasks:
                task.stop()

    def _follow_with_retries(self) -> None:
        """Takes the follower's lock and follows. After a failure it starts again, with pauses that grow longer."""
        while not self._stop.is_set():
            try:
                with self._pipeline.database.connect() as connection:
                    if self._acquire_lock(connection):
                        self._follow(connection)
            except (SourceError, StoreError, psycopg.OperationalError) as error:
                delay = _RETRY_SECS[min(self._failures, len(_RETRY_SECS) - 1)]
                _log.warning("%s; going on in %g s", " ".join(str(error).split()), delay)
                self._failures += 1
                if isinstance(error, SourceError):
                    self._outage.begin()
                self._pipeline.close()
                self._pipeline.guard.expire()
                self._stop.wait(delay)

    def _acquire_lock(self, connection: Connection) -> bool:
        """Waits for the lock that only one follower can hold. Returns False if the follower is stopped first.

        The lock lasts as long as the connection. The follower's position is saved over that same connection, so a
        follower that has lost the lock cannot move it.
        """
        # With keepalives, PostgreSQL soon frees the lock of a follower whose machine has gone away.
        connection.execute(
            "set tcp_keepalives_idle = 10; set tcp_keepalives_interval = 5; set tcp_keepalives_count = 3"
        )
        announced = False
        while not scalar(connection, "select pg_try_advisory_lock(%s, 0)", [Lock.FOLLOWER.value]):
            if not announced:
                _log.info("Another follower is writing to this database; standing by")
                announced = True
                self._outage.end()
            if self._stop.wait(0.5):
                return False
        return True

    def _follow(self, connection: Connection) -> None:
        """Stores ledgers up to the tip and polls for new ones, until it is stopped. The connection holds the lock."""
        self._pipeline.guard.check()
        self._pipeline.record_table_versions(self._pipeline.catalog.everything, insist=True)
        tip = self._sources.poll().latest_ledger
        next_ledger = self._choose_start(connection, tip)
        self._on_advance(next_ledger - 1)  # Retention may have to free the disk before anything can be written.
        method = "getLedgers" if self._sources.gives_state else "getEvents"
        _log.info("Following %s from ledger %d, with %s", self._sources.network, next_ledger, method)
        pacer, next_poll, advanced_at = Pacer(time.monotonic()), 0.0, time.monotonic()
        while not self._stop.is_set():
            if next_ledger <= tip:
                progress.record_tip(connection, tip)
                last = min(tip, next_ledger + self._settings.max_catchup_ledgers - 1)
                next_ledger = self._advance(connection, Span(next_ledger, last), tip) + 1
                self._failures, advanced_at = 0, time.monotonic()
                self._outage.end()
            # This comes after the step, so that it never lies between a poll and the ledger that the poll found.
            for task in self._background_tasks:
                task.start_if_needed(connection)
            if next_ledger <= tip:
                continue
            if self._stop.wait(next_poll - time.monotonic()):
                return
            now, previous_tip = time.monotonic(), tip
            tip = self._sources.poll().latest_ledger
            self._outage.end()
            if tip >= next_ledger:
                pacer.ledger_arrived(now, tip - next_ledger + 1)
            elif tip < previous_tip - 10 or now - advanced_at > _STALLED_SECS:
                # Nodes behind a load balancer differ by a few ledgers. A larger step back, or a tip that stands still,
                # may mean that the network was reset or that this server is stuck.
                self._pipeline.guard.check()
                self._rpc.move_on()
                advanced_at = now
            interval = self._settings.poll_interval_secs
            next_poll = now + interval if interval else pacer.next_poll(now)

    def _choose_start(self, connection: Connection, tip: int) -> int:
        """Records and returns the first ledger to follow: the saved position, else START_LEDGER, else the tip.

        If START_LEDGER lies before the saved position, the ledgers between are recorded as wanted.
        """
        state = progress.read_progress(connection)
        start = max(self._settings.start_ledger, FIRST_LEDGER) if self._settings.start_ledger else None
        next_ledger = state.follower_next or start or tip
        if not state.follower_next and next_ledger > tip + TIP_SKEW:
            raise ConfigError(f"START_LEDGER {start} has not closed yet; the RPC server is at {tip}")
        if start and start < next_ledger:
            self._want_history(connection, Span(start, next_ledger - 1))
        if not state.follower_next:
            job = self._job(Span(next_ledger, next_ledger))
            want_ledgers_before(
                connection, next_ledger, job.scope.contracts, with_state=job.with_state, only=job.chosen
            )
        progress.record_follower(connection, next_ledger)
        record_followed_contracts(connection, self._settings.selection)
        progress.record_following(connection, max(next_ledger, tip))
        return next_ledger

    def _advance(self, connection: Connection, span: Span, tip: int) -> int:
        """Stores the span, saves the follower's position, and returns the last ledger passed.

        Ledgers that no source can give are passed too. They stay wanted, so they show as a gap.
        """
        try:
            report = self._pipeline.run(self._job(span))
        except SourceError as error:
            if isinstance(error, RpcError) or span.first >= (oldest := self._sources.poll().oldest_ledger):
                raise
            # The lake failed on ledgers that are too old for the RPC server. They are passed over, because the server
            # would drop more ledgers while the follower waited for the lake.
            span = Span(span.first, min(span.last, oldest - 1))
            _log.error("%s. Going on after ledger %d, which leaves a gap", error, span.last)
        else:
            for problem in report.problems:
                _log.error("%s", problem)
            self._log_progress(span, tip, report.tables[EVENTS.name].rows)
        self._record_wanted(connection, span)
        progress.record_follower(connection, span.last + 1)
        self._on_advance(span.last)
        self._fill_recent_gaps(connection, span.last)
        return span.last

    def _fill_recent_gaps(self, connection: Connection, last: int) -> None:
        """Stores the rows that a selector's new members had just before they were found, since readers wait there.

        It tries once each time that the members change, whichever process found them.
        """
        groups, self._groups = self._groups, groups_in(expand(connection, self._settings.selection))
        if groups == self._groups:
            return
        recent = Span(max(last - _RECENT_LEDGERS, FIRST_LEDGER), last)
        for job in gap_jobs(connection, recent, self._pipeline.catalog.everything):
            if groups_in(job.scope.contracts):
                self._pipeline.run(job)

    def _job(self, span: Span) -> Job:
        """Returns the job that stores the span for the contracts and in the tables that the settings name."""
        scope = Scope(span, expand(self._pipeline.connect(), self._settings.selection))
        return job_for(self._pipeline.catalog, self._sources, scope, self._settings.tables)

    def _record_wanted(self, connection: Connection, span: Span) -> None:
        job = self._job(span)
        record_wanted(connection, job.scope, with_state=job.with_state, only=job.chosen)

    def _want_history(self, connection: Connection, span: Span) -> None:
        """Records ledgers before the follower's position as wanted, except for those that retention has dropped.

        Where storage changes are wanted already, the detail tables are not added. A database from before those tables
        would otherwise read its whole history again.
        """
        job = self._job(span)
        with publishing(connection):  # Retention cannot raise the floor meanwhile.
            floor = highest_floor(connection) if self._settings.retention_ledgers else 0
            if floor > span.last:
                return
            kept = Scope(Span(max(span.first, floor), span.last), job.scope.contracts)
            want = partial(record_wanted, connection, with_state=job.with_state, only=job.chosen)
            known = TableStatus.read(connection, CHANGES, kept.span).wanted_for(kept.coverage_keys)
            for part in Ranges([kept.span]) - known:
                want(Scope(part, kept.contracts))
            want(kept, with_details=False)

    def _log_progress(self, span: Span, tip: int, events: int) -> None:
        """Logs every step while the follower is behind, and only now and then while it is at the tip."""
        self._unlogged_events += events
        if span.last < tip or time.monotonic() - self._logged_at > _LOG_EVERY_SECS:
            place = f"{tip - span.last:,} behind the tip" if span.last < tip else "at the tip"
            _log.info("Ledger %d, %s; %s new events", span.last, place, f"{self._unlogged_events:,}")
            self._logged_at, self._unlogged_events = time.monotonic(), 0
