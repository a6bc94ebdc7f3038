"""Follows a live network, a ledger at a time at the tip and in large steps when behind."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial

import psycopg

from lumen_etl.chain.ranges import FIRST_LEDGER, Span
from lumen_etl.errors import ConfigError, SourceError, StoreError
from lumen_etl.pipeline.follow.chores import BackgroundTask
from lumen_etl.pipeline.follow.pacing import Pacer
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plan import Job
from lumen_etl.sources.rpc import TIP_SKEW, RpcError
from lumen_etl.store.coverage import progress
from lumen_etl.store.coverage.gaps import record_wanted
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import Connection, Lock, scalar
from lumen_etl.store.schema import latest_indexes
from lumen_etl.store.schema.tables import EVENTS
from lumen_etl.store.write import merging

_log = logging.getLogger(__name__)

_RETRY_SECS = (0.2, 1, 2, 5, 10)
_STALLED_SECS = 15
_REPORT_SECS = 30


class Follower:
    """Outlasts failures of RPC and PostgreSQL. A ChainError needs a person, and ends it."""

    def __init__(self, pipeline: Pipeline, stop: threading.Event, on_advance: Callable[[int], None]) -> None:
        self._pipeline, self._sources, self._settings = pipeline, pipeline.sources, pipeline.settings
        self._rpc = pipeline.sources.rpc_to_follow()
        self._stop, self._on_advance = stop, on_advance
        pipeline.is_following = True
        self._chores = [
            BackgroundTask(pipeline.database, merging.has_work, partial(merging.merge, wait=False)),
            BackgroundTask(pipeline.database, latest_indexes.has_work, latest_indexes.build),
        ]
        self._failures = 0
        self._reported_at, self._unreported_events = -float("inf"), 0

    def run(self) -> None:
        try:
            self._outlast_failures()
        finally:
            for chore in self._chores:
                chore.stop()

    def _outlast_failures(self) -> None:
        while not self._stop.is_set():
            try:
                with self._pipeline.database.connect() as connection:
                    if self._take_over(connection):
                        self._follow(connection)
            except (SourceError, StoreError, psycopg.OperationalError) as error:
                delay = _RETRY_SECS[min(self._failures, len(_RETRY_SECS) - 1)]
                _log.warning("%s; going on in %g s", " ".join(str(error).split()), delay)
                self._failures += 1
                self._pipeline.close()
                self._pipeline.guard.distrust()
                self._stop.wait(delay)

    def _take_over(self, connection: Connection) -> bool:
        """The lock lasts as long as this connection, which also moves the cursor, so a deposed follower cannot."""
        connection.execute(
            "set tcp_keepalives_idle = 10; set tcp_keepalives_interval = 5; set tcp_keepalives_count = 3"
        )
        announced = False
        while not scalar(connection, "select pg_try_advisory_lock(%s, 0)", [Lock.FOLLOWER.value]):
            if not announced:
                _log.info("Another follower is writing to this database; standing by")
                announced = True
            if self._stop.wait(0.5):
                return False
        return True

    def _follow(self, connection: Connection) -> None:
        self._pipeline.guard.verify()
        self._pipeline.claim_tables(self._pipeline.catalog.everything, insist=True)
        tip = self._sources.poll().latest_ledger
        following = self._start(connection, tip)
        self._on_advance(following - 1)  # Retention may have to free the disk before anything can be written.
        method = "getLedgers" if self._sources.gives_state else "getEvents"
        _log.info("Following %s from ledger %d, with %s", self._sources.network, following, method)
        pacer, next_poll, advanced_at = Pacer(time.monotonic()), 0.0, time.monotonic()
        while not self._stop.is_set():
            for chore in self._chores:
                chore.start_if_needed(connection)
            if following <= tip:
                progress.record_tip(connection, tip)
                last = min(tip, following + self._settings.max_catchup_ledgers - 1)
                following = self._step(connection, Span(following, last), tip) + 1
                self._failures, advanced_at = 0, time.monotonic()
                continue
            if self._stop.wait(next_poll - time.monotonic()):
                return
            now, known, tip = time.monotonic(), tip, self._sources.poll().latest_ledger
            if tip >= following:
                pacer.ledger_arrived(now, tip - following + 1)
            elif tip < known - 10 or now - advanced_at > _STALLED_SECS:
                # Nodes behind a balancer differ by a few ledgers. More than that, or a standstill, needs a look.
                self._pipeline.guard.verify()
                self._rpc.move_on()
                advanced_at = now
            interval = self._settings.poll_interval_secs
            next_poll = now + interval if interval else pacer.next_poll(now)

    def _start(self, connection: Connection, tip: int) -> int:
        state = progress.read_progress(connection)
        start = max(self._settings.start_ledger, FIRST_LEDGER) if self._settings.start_ledger else None
        following = state.follower_next or start or tip
        if not state.follower_next and following > tip + TIP_SKEW:
            raise ConfigError(f"START_LEDGER {start} has not closed yet; the RPC server is at {tip}")
        floor = state.retention_floor if self._settings.retention_ledgers else 0
        if start and (first := max(start, floor)) < following:
            self._record(connection, Span(first, following - 1))
        progress.record_follower(connection, following)
        progress.record_following(connection, max(following, tip))
        return following

    def _step(self, connection: Connection, span: Span, tip: int) -> int:
        """Returns the last ledger dealt with. What cannot be had stays wanted, so it shows as a gap."""
        tables = self._pipeline.catalog.everything
        try:
            report = self._pipeline.run(
                Job(Scope(span, self._settings.contract_ids), tables, self._sources.gives_state)
            )
        except SourceError as error:
            if isinstance(error, RpcError) or span.first >= (oldest := self._sources.poll().oldest_ledger):
                raise
            # Waiting for the lake would let more ledgers leave the RPC server's retention.
            span = Span(span.first, min(span.last, oldest - 1))
            _log.error("%s. Going on after ledger %d, which leaves a gap", error, span.last)
        else:
            for problem in report.problems:
                _log.error("%s", problem)
            self._report(span, tip, report.tables[EVENTS.name].rows)
        self._record(connection, span)
        progress.record_follower(connection, span.last + 1)
        self._on_advance(span.last)
        return span.last

    def _record(self, connection: Connection, span: Span) -> None:
        record_wanted(connection, Scope(span, self._settings.contract_ids), with_state=self._sources.gives_state)

    def _report(self, span: Span, tip: int, events: int) -> None:
        self._unreported_events += events
        if span.last < tip or time.monotonic() - self._reported_at > _REPORT_SECS:
            place = f"{tip - span.last:,} behind the tip" if span.last < tip else "at the tip"
            _log.info("Ledger %d, %s; %s new events", span.last, place, f"{self._unreported_events:,}")
            self._reported_at, self._unreported_events = time.monotonic(), 0
