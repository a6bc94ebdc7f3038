"""Reads a chunk of ledgers, runs the plugins on it, and commits its rows to every table at once.

A chunk is the ledgers that one transaction commits, and it lies inside one segment (a PostgreSQL partition). A scope
is a span of ledgers and a set of contracts. The follower is the process that stores new ledgers as they close.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.errors import ChainError, LumenError, SourceError
from lumen_etl.pipeline import disk
from lumen_etl.pipeline.encoding import EncodedBatch, Encoder
from lumen_etl.pipeline.follow.chain_guard import ChainGuard
from lumen_etl.pipeline.follow.overlap import writing_early
from lumen_etl.pipeline.plan import Job, WriteStep
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.pipeline.reconciliation import Reconciler
from lumen_etl.pipeline.report import Report
from lumen_etl.pipeline.stored_details import StoredDetails
from lumen_etl.pipeline.transform.boundaries import BoundaryCheck
from lumen_etl.pipeline.transform.runner import Constants
from lumen_etl.sources.base import Source, check_ledgers
from lumen_etl.sources.rpc import TooOldError
from lumen_etl.store.coverage import progress
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import Connection, Database, Lock, lock_holders
from lumen_etl.store.schema.declarations import raw_tables_in
from lumen_etl.store.schema.tables import EVENTS
from lumen_etl.store.write import merging
from lumen_etl.store.write.writer import InputsChangedError, SegmentWriter

# With a slow source, this bounds the work that a crash can lose.
_COMMIT_EVERY_SECS = 120
# A commit locks its segment, so in the follower's segment a chunk is kept to about this many rows.
_ROWS_BESIDE_FOLLOWER = 8_000
_MAX_LEDGERS_BESIDE_FOLLOWER = 1_000
_MAX_LEDGERS_WRITTEN_EARLY = 5


class ChunkWriter:
    """Sizes and commits chunks. It retries nothing: the pipeline decides what follows an error."""

    def __init__(
        self,
        database: Database,
        catalog: Catalog,
        guard: ChainGuard,
        on_progress: Callable[[int, int], None],
    ) -> None:
        """`on_progress` is called with the numbers of ledgers and of events in each batch that is loaded."""
        self._database, self._catalog, self._guard, self._on_progress = database, catalog, guard, on_progress
        self._boundaries = BoundaryCheck()
        self._ledgers_beside_follower = 10
        """The length of a chunk in the follower's segment, estimated from the rows in the last chunk."""

    def first_chunk(self, connection: Connection, span: Span) -> Span:
        """Returns the start of the span, as far as one transaction should cover it.

        That is to the end of the segment, or much less if the follower writes to the same segment and would wait.
        """
        segment = self._database.segment_of(span.first)
        last = min(span.last, segment.last)
        if last - span.first >= self._ledgers_beside_follower:
            follower_next = progress.read_progress(connection).follower_next or 0
            if last < follower_next <= segment.last and lock_holders(connection, Lock.FOLLOWER):
                last = span.first + self._ledgers_beside_follower - 1
        return Span(span.first, last)

    def write(
        self,
        connection: Connection,
        constants: Constants,
        step: WriteStep,
        source: Source | None,
        report: Report,
        job: Job,
        *,
        is_following: bool = False,
    ) -> int:
        """Commits the step, or its start if the source is slow, and returns the last ledger committed.

        The step must lie in one segment. With a source, its raw tables are written too. With None, the input is the
        stored raw rows. If the source fails, its error is raised after the ledgers before it are committed. Unless
        something was committed, the connection is left closed.
        """
        scope, plugins, stores_inputs = step.scope, sorted(step.plugins), step.raw_tables is None
        specs = [self._catalog.appends[name].spec for name in plugins]
        raw_tables = raw_tables_in(connection)
        if source:
            written = [spec for spec in raw_tables if step.raw_tables is None or spec.name in step.raw_tables]
            specs = [spec for spec in (*written, *specs) if source.has_state or not spec.needs_state]
            specs = [spec for spec in specs if job.with_details or not spec.details]
        has_details = any(spec.details or (spec.optional_details and not source) for spec in specs)
        details = StoredDetails.read(self._database, connection, scope, raw_tables if has_details else [])
        is_mixing = any(self._catalog.appends[name].mixes_contracts for name in plugins)
        if is_mixing and details.ledgers_of_other_contracts(scope.span):
            raise InputsChangedError(f"ledgers {scope.span} gained contracts after the write was planned")
        computed = self._catalog.needed_for(spec.name for spec in specs)
        rollups = self._catalog.rollups_of(specs)
        encoder = Encoder(self._database, constants, specs, computed, stores_inputs, rollups, self._boundaries)
        with ExitStack() as stack:
            writer = stack.enter_context(SegmentWriter(self._database, connection, specs, scope.span.first))
            writer.stores_inputs, writer.rollups.aggregators = stores_inputs, rollups
            if source:
                ledgers = stack.enter_context(closing(source.read(scope, encoder.details_needed)))
                reconciler = Reconciler.read(self._database, connection, scope, has_state=source.has_state)
                checked_ledgers = check_ledgers(ledgers, constants.settings.max_protocol)
                reconcilers = [reconciler.for_writing, details.for_writing]
                # A check of the chain waits for the network, which must not happen while early rows hold locks.
                is_at_tip = is_following and scope.span.size <= _MAX_LEDGERS_WRITTEN_EARLY and not job.is_repair
                if is_at_tip and source.has_state and self._guard.is_trusted:
                    encode = partial(encoder.encode_ledgers, contracts=scope.contracts, reconcilers=reconcilers)
                    batches = writing_early(writer, scope, checked_ledgers, encode)
                else:
                    batches = encoder.from_source(checked_ledgers, scope.contracts, reconcilers)
            else:
                batches = encoder.from_database(scope)
            stack.enter_context(closing(batches))
            diagnostics: dict[int, bool] = {}
            last, source_error = self._load(batches, writer, report, diagnostics, constants.settings.min_free_disk_mb)
            if last:
                loaded = Scope(Span(scope.span.first, last), scope.contracts)
                writer.undiagnosed = details.undiagnosed(diagnostics, last, source.kind) if source else Ranges()
                # A reading of every contract, with diagnostics, has all that another writer can have stored meanwhile.
                if not source or scope.contracts or writer.undiagnosed:
                    writer.inputs_have_changed = partial(details.has_changed, connection, loaded.span)
                self._commit(writer, loaded, source, report, is_repair=job.is_repair)
        if last and plugins:
            # This skips a latest table that another session is merging. The end of the job merges what is left, and
            # reports any failure.
            merging.merge(connection, plugins, Span(scope.span.first, last), wait=False, connect=self._database.connect)
        # If the server has dropped the next ledger meanwhile, the caller only has to pick a source for it again.
        if source_error and not (last and isinstance(source_error, TooOldError)):
            raise source_error
        return last

    def _load(
        self,
        batches: Iterator[EncodedBatch],
        writer: SegmentWriter,
        report: Report,
        diagnostics: dict[int, bool],
        min_free_disk_mb: int,
    ) -> tuple[int, LumenError | None]:
        """Passes batches to the writer until they end or it is time to commit. A table whose plugin fails is left out.

        Returns the last ledger loaded (0 if none), and the source's error if that is what ended the load.
        `diagnostics` is updated with what each batch shows of them.
        """
        deadline, last = time.monotonic() + _COMMIT_EVERY_SECS, 0
        while time.monotonic() < deadline or not last:
            # Only retention can make room, and it would wait for the locks of early rows.
            if self._database.cluster and not writer.has_locks:
                disk.wait_for_room(self._database.cluster.folder, min_free_disk_mb)
            try:
                batch = next(batches)
            except StopIteration:
                break
            except (SourceError, ChainError) as error:
                return last, error
            for name, failure in batch.failures.items():
                report.tables[name].fail(failure)
                writer.withdraw(name)
            writer.add(batch.headers_to_store, batch.rows)
            writer.rollups.add(batch.rollup_parts)
            diagnostics |= batch.diagnostics
            writer.add_code(batch.observations, batch.codes)
            last, events = batch.span.last, batch.rows.get(EVENTS.name)
            self._on_progress(batch.span.size, events.count if events else 0)
        return last, None

    def _commit(
        self, writer: SegmentWriter, loaded: Scope, source: Source | None, report: Report, *, is_repair: bool
    ) -> None:
        """Publishes the loaded rows, adds the outcome to the report, and sizes the next chunk beside the follower."""
        if source and source.is_live:
            self._guard.check_if_due(loaded.span.last, has_hashes=source.has_state)
        outcomes = writer.publish(loaded, source.kind if source else None, distrust=is_repair)
        for name, outcome in outcomes.items():
            report.tables[name].add(outcome)
        most_rows = max((outcome.rows for outcome in outcomes.values()), default=0)
        rows_per_ledger = max(most_rows // loaded.span.size, 1)
        ledgers = min(_ROWS_BESIDE_FOLLOWER // rows_per_ledger, _MAX_LEDGERS_BESIDE_FOLLOWER)
        self._ledgers_beside_follower = max(ledgers, 1)
