"""Implements `snapshot`, which fills the latest tables with the chain's whole state from a history archive."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as ProgressBar

from lumen_etl.chain.ranges import LAST_LEDGER, Span
from lumen_etl.cli.pipelines import find_sources, open_pipeline
from lumen_etl.cli.progress import console
from lumen_etl.config.settings import Settings
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.snapshot.loader import Phase, Progress, load_snapshot, open_archive
from lumen_etl.pipeline.snapshot.selection import contracts_to_load, has_snapshot_of_selection
from lumen_etl.sources.choice import Sources
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.postgres.database import Lock, lock_holders
from lumen_etl.store.schema.tables import CHANGES

_LINE_EVERY_SECS = 10
_LABELS: dict[Phase, str] = {
    "finding": "Looking for the chosen contracts in the archive",
    "reading": "Reading and checking the archive",
    "loading": "Loading entries",
    "indexing": "Building indexes",
    "publishing": "Storing interfaces and publishing",
}


def run_snapshot(settings: Settings, ledger: int | None, *, force: bool, if_missing: bool) -> None:
    with open_pipeline(settings, _find_sources(settings, ledger)) as pipeline:
        if if_missing and has_snapshot_of_selection(pipeline):
            print("The latest tables have a snapshot already.")
            return
        started = time.monotonic()
        with _showing_progress() as on_progress:
            contracts = contracts_to_load(pipeline, ledger, on_progress)
            report = load_snapshot(pipeline, ledger, contracts, force=force, on_progress=on_progress)
        if not report.is_new:
            print(f"The latest tables have ledger {report.ledger}'s snapshot, or a later one; --force loads it again.")
            return
        print(
            f"Loaded the state of ledger {report.ledger} in {time.monotonic() - started:,.0f} s. "
            f"Entries: {report.entries:,}. Contracts: {report.contracts:,}. WASM modules: {report.wasms:,}."
        )
        for contract in report.not_deployed:
            print(f"{contract} was not deployed at that ledger. If it should have been, check the id and the network.")
        for table, count in report.rows.items():
            print(f"  {table}: {count:,} rows")
        for table in report.unsuited:
            print(
                f"  {table}: not seeded, since its rows depend on how entries changed, which a snapshot does not tell"
            )
        for advice in _advise(pipeline, report.ledger):
            print(advice)


def _find_sources(settings: Settings, ledger: int | None) -> Sources:
    """Returns the sources of the network that the settings name, or else of the archive's network."""
    if settings.history_archive_url and not (settings.network or settings.lake_url or settings.rpc_url):
        return Sources(settings, open_archive(settings, None).checkpoint(ledger).network)
    return find_sources(settings)


def _advise(pipeline: Pipeline, checkpoint: int) -> Iterator[str]:
    """Yields what the operator must do so that the tables go on from the checkpoint."""
    connection = pipeline.connection
    if not pipeline.settings.reads_whole_ledgers:
        yield "With a contract filter, the follower keeps these rows up to date only if STATE_INDEXING=true."
    if gaps := TableStatus.read(connection, CHANGES, Span(checkpoint + 1, LAST_LEDGER)).gaps:
        yield f"Ledgers {gaps} are still to be read. `lumen-etl up` fills them, and so does `lumen-etl backfill`."
    elif not lock_holders(connection, Lock.FOLLOWER):
        yield "`lumen-etl up` goes on from there."


@contextmanager
def _showing_progress() -> Iterator[Progress]:
    """Yields a callback that shows a bar for each phase on a terminal, or else a line every 10 s."""
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    tasks: dict[Phase, TaskID] = {}
    last_line = 0.0
    with ProgressBar(*columns, console=console, refresh_per_second=4, disable=not console.is_terminal) as bar:

        def fill_bars() -> None:
            for task in tasks.values():
                bar.update(task, completed=1, total=1)

        def show(phase: Phase, fraction: float) -> None:
            nonlocal last_line
            if is_new := phase not in tasks:
                fill_bars()
                tasks[phase] = bar.add_task(_LABELS[phase], total=None)
            if fraction:
                bar.update(tasks[phase], completed=fraction, total=1)
            if bar.disable and (is_new or time.monotonic() - last_line > _LINE_EVERY_SECS):
                console.print(_LABELS[phase] + ("" if is_new else f", {fraction:.0%}"))
                last_line = time.monotonic()

        yield show
        fill_bars()
