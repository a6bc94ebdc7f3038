"""The one way that ledgers become committed rows."""

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace

import psycopg

from lumen_etl.concurrency import CORES, ordered_map
from lumen_etl.errors import ChainError, LumenError, PluginError, SourceError, StoreError
from lumen_etl.headers import Header
from lumen_etl.pipeline import disk, stored
from lumen_etl.pipeline.batch import Batch, in_batches
from lumen_etl.pipeline.catalog import Catalog, PluginTable
from lumen_etl.pipeline.plan import Job, Step, by_segment, plan
from lumen_etl.pipeline.transform import run_plugins
from lumen_etl.ranges import Span
from lumen_etl.sources.base import Source
from lumen_etl.store import progress, segments
from lumen_etl.store.coverage import record_wanted
from lumen_etl.store.database import Database
from lumen_etl.store.schema import declare_tables
from lumen_etl.store.scope import Scope
from lumen_etl.store.staging import EncodedRows, Outcome, RejectedRowsError
from lumen_etl.store.tables import EVENTS, RAW_TABLES, TableSpec
from lumen_etl.store.writer import InputsChangedError, SegmentWriter

# Each thread has a batch in memory, and more of them would only wait for the one connection.
_THREADS = min(CORES, 8)
# With a slow source, this bounds the work that a crash can lose.
_COMMIT_EVERY_SECS = 120


@dataclass
class TableReport:
    rows: int = 0
    redone: bool = False
    changed_at: int | None = None
    error: PluginError | None = None

    def add(self, outcome: Outcome) -> None:
        self.rows += outcome.rows
        self.redone |= outcome.redone
        self.changed_at = min(filter(None, (self.changed_at, outcome.changed_at)), default=None)

    @property
    def comparison(self) -> str:
        """How the rows compare with those that were there before."""
        return f"changed at ledger {self.changed_at}" if self.changed_at else "identical" if self.redone else "new"


@dataclass(frozen=True)
class _Encoded:
    span: Span
    headers: Sequence[Header]
    rows: dict[str, EncodedRows]
    failures: dict[str, PluginError]


@dataclass
class Pipeline:
    database: Database
    catalog: Catalog
    open_source: Callable[[], Source]
    """Called only when a job needs ledgers that the database lacks."""
    min_free_disk_mb: int = 0
    on_progress: Callable[[int, int], None] = field(default=lambda ledgers, events: None)

    def run(self, job: Job) -> dict[str, TableReport]:
        """Writes what is missing of the job. A plugin's failure is in its report; any other is raised, after the
        ledgers before it are stored."""
        reports = {name: TableReport() for name in (*(spec.name for spec in RAW_TABLES), *job.tables)}
        try:
            with self.database.connect() as connection:
                declare_tables(connection, self.catalog.specs)
                segments.drop_abandoned(connection)
                if EVENTS.name in job.tables:
                    record_wanted(connection, job.scope)
                steps = plan(connection, self.catalog, job)
            for step in by_segment(steps, self.database.segment_ledgers):
                self._complete(step, reports)
        except (LumenError, psycopg.Error) as error:
            self._count_error()
            if isinstance(error, LumenError):
                raise
            raise StoreError(f"the database failed, and keeps what was committed before: {error}") from error
        if any(report.error for report in reports.values()):
            self._count_error()
        return reports

    def _count_error(self) -> None:
        with suppress(StoreError, psycopg.Error), self.database.connect() as connection:
            progress.record_error(connection)

    def _complete(self, step: Step, reports: dict[str, TableReport]) -> None:
        first, last = step.scope.span
        while first <= last:
            failed = {name for name, report in reports.items() if report.error}
            plugins = {name for name in step.plugins if not failed & {t.spec.name for t in self.catalog.needed_for([name])}}
            for name in step.plugins - plugins - failed:
                reports[name].error = PluginError(f"{name} is held back by the failure of a table it is built from")
            if not plugins and not step.from_source:
                return
            scope = replace(step.scope, span=Span(first, last))
            try:
                first = self._write(Step(scope, frozenset(plugins), step.from_source), reports) + 1
            except RejectedRowsError as error:
                reports[error.table].error = PluginError(f"{error} (ledgers {scope.span})")
            except InputsChangedError:
                continue

    def _write(self, step: Step, reports: dict[str, TableReport]) -> int:
        """Commits the start of a step, which usually is all of it. Returns the last ledger committed."""
        specs = [*(RAW_TABLES if step.from_source else ()), *(self.catalog.appends[name].spec for name in step.plugins)]
        source = self.open_source() if step.from_source else None
        deadline, last, interruption = time.monotonic() + _COMMIT_EVERY_SECS, None, None
        with SegmentWriter(self.database, specs, step.scope.span.first) as writer:
            with closing(self._encoded_batches(step, source, specs, writer.segment.first)) as batches:
                while time.monotonic() < deadline or last is None:
                    disk.wait_for_room(self.database.private_folder, self.min_free_disk_mb)
                    try:
                        batch = next(batches)
                    except StopIteration:
                        break
                    except (SourceError, ChainError) as error:
                        interruption = error
                        break
                    for name, failure in batch.failures.items():
                        reports[name].error = reports[name].error or failure
                        writer.withdraw(name)
                    writer.add(batch.headers, batch.rows)
                    last = batch.span.last
                    events = batch.rows.get(EVENTS.name)
                    self.on_progress(batch.span.size, events.count if events else 0)
            if last is not None:
                written = Scope(Span(step.scope.span.first, last), step.scope.contracts)
                for name, outcome in writer.publish(written, source.kind if source else None).items():
                    reports[name].add(outcome)
        if interruption:
            raise interruption
        assert last is not None
        return last

    def _encoded_batches(
        self, step: Step, source: Source | None, specs: Sequence[TableSpec], segment: int
    ) -> Generator[_Encoded]:
        tables = self.catalog.needed_for(step.plugins)

        def encode(batch: Batch) -> _Encoded:
            return self._encode(batch, tables, specs, segment)

        if source:
            with closing(source.read(step.scope)) as ledgers:
                groups = in_batches(ledgers)
                yield from ordered_map(lambda group: encode(Batch.of(group)), groups, threads=_THREADS, ahead=_THREADS + 1)
            return

        def encode_stored(span: Span) -> _Encoded:
            with self.database.connect() as connection:
                return encode(stored.read_batch(connection, Scope(span, step.scope.contracts), tables))

        with self.database.connect() as connection:
            spans = list(stored.batch_spans(connection, step.scope.span))
        yield from ordered_map(encode_stored, spans, threads=_THREADS, ahead=_THREADS + 1)

    def _encode(self, batch: Batch, tables: Sequence[PluginTable], specs: Sequence[TableSpec], segment: int) -> _Encoded:
        assert self.database.network
        results = {**(batch.raw_rows() if batch.headers else {}), **run_plugins(tables, batch, self.database.network)}
        rows, failures = {}, {}
        for spec in specs:
            result = results.get(spec.name)
            if isinstance(result, PluginError):
                failures[spec.name] = result
            elif result is not None and not result.is_empty():
                rows[spec.name] = EncodedRows.of(spec, result, segment)
        return _Encoded(batch.span, batch.headers, rows, failures)
