"""Executes the planned writes of `backfill` or `rebuild` as Dagster runs, and prints their outcome.

Each partition (a fixed range of ledgers) gets a run. If only some contracts or tables are stored, a run takes many.
"""

import math
import os
import time
from collections.abc import Generator
from contextlib import closing, suppress

import psycopg
import typer

from lumen_etl.chain.ranges import Span
from lumen_etl.cli.progress import console, showing_progress
from lumen_etl.errors import LumenError
from lumen_etl.orchestration import partitions
from lumen_etl.orchestration.assets import IngestConfig
from lumen_etl.orchestration.command_instance import open_command_instance
from lumen_etl.orchestration.graph import asset_tables, job_table
from lumen_etl.orchestration.liveness import fail_abandoned_runs
from lumen_etl.orchestration.mirror import mirror
from lumen_etl.orchestration.runs import run_partitions
from lumen_etl.orchestration.worker_runs import RunOutcome, run_on_workers
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plan import Job, WriteStep
from lumen_etl.store.locators.directory_upkeep import update_directory
from lumen_etl.store.postgres.database import Connection

_RUNS_PER_WORKER = 4


def execute_steps(
    pipeline: Pipeline,
    lock_connection: Connection,
    job: Job,
    steps: list[WriteStep],
    config: IngestConfig,
    nothing_to_do: str,
) -> None:
    """Executes the steps as Dagster runs, here or on workers, and prints the outcome. Exits with 1 if a table failed.

    `lock_connection` is the one that `backfilling` yields. `nothing_to_do` is the message for when there are no steps.
    """
    os.nice(10)  # The follower and the API get the CPU first.
    database, started = pipeline.database, time.monotonic()
    keys = partitions.keys_of((step.scope.span for step in steps), database.partition_ledgers)
    if keys and (job.scope.contracts or job.chosen):
        count = _partitions_per_run(len(keys), pipeline.settings.worker_runs)
        keys = partitions.first_keys(keys, count, database.partition_ledgers)
        config = config.model_copy(update={"partitions": count})
    table_of = (lambda spec: spec.latest_of or spec.name) if job.chosen else job_table
    assets = [spec.name for spec in asset_tables(pipeline.catalog) if table_of(spec) in job.tables]
    dagster = open_command_instance(pipeline.settings, for_workers=bool(pipeline.settings.worker_runs))
    names = dagster.read_names()
    with dagster.instance as instance:
        fail_abandoned_runs(instance, lock_connection)
        try:
            if keys:
                partitions.register(instance, names, database, [step.scope.span for step in steps])
                mirror(instance, names, pipeline, time_limit_secs=0)  # What is stale must not look green meanwhile.
                if at_once := pipeline.settings.worker_runs:
                    outcomes = run_on_workers(instance, lock_connection, keys, assets, config, at_once)
                    _wait_for_workers(outcomes, len(keys), at_once)
                else:
                    with showing_progress(pipeline, sum(step.scope.span.size for step in steps)):
                        run_partitions(instance, names, pipeline, keys, assets, config)
            else:
                pipeline.run(job)  # This writes nothing, but it reports a table that the database refuses.
            pipeline.finish_latest_tables(job.tables, pipeline.totals)
        except LumenError:
            if config.partitions > 1:  # The run that failed may have completed other partitions than its own.
                with suppress(LumenError, psycopg.Error):
                    mirror(instance, names, pipeline)
            raise
        finally:
            _print_summary(pipeline, started)
        mirror(instance, names, pipeline)
    if steps:
        _update_directory(pipeline, Span(min(s.scope.span.first for s in steps), max(s.scope.span.last for s in steps)))
    if not keys and not pipeline.totals.problems:
        print(nothing_to_do)
    for problem in pipeline.totals.problems:
        console.print(f"error: {problem}")
    if pipeline.totals.problems:
        raise typer.Exit(1)


def _update_directory(pipeline: Pipeline, written: Span) -> None:
    for number, _ in enumerate(update_directory(pipeline.connect(), pipeline.database.segment_ledgers, written)):
        if not number:
            console.print("Indexing the locators, which makes searches of all history quick. The rows are stored.")


def _partitions_per_run(total: int, worker_runs: int) -> int:
    """Returns how many of a sparse backfill's partitions one run stores. Each worker gets several runs, to even out."""
    runs = _RUNS_PER_WORKER * worker_runs or 1
    return min(math.ceil(total / runs), partitions.SPARSE_PARTITIONS_PER_RUN)


def _wait_for_workers(outcomes: Generator[RunOutcome], total: int, at_once: int) -> None:
    """Prints a line as each run ends, and exits with status 1 unless all `total` partitions succeed."""
    done = 0
    console.print(f"Runs to send to `lumen-etl worker` processes: {total:,}, at most {at_once} at a time.")
    with closing(outcomes):
        for outcome in outcomes:
            if outcome.problem is None:
                done, text = done + 1, "done"
            else:
                text = f"{outcome.problem}; sending it again" if outcome.is_retried else f"error: {outcome.problem}"
            console.print(f"{done:,}/{total:,} {outcome.partition}: {text}")
    if done < total:
        raise typer.Exit(1)


def _print_summary(pipeline: Pipeline, started: float) -> None:
    """Prints the rows written to each public table, and the time taken since `started`."""
    tables = pipeline.totals.tables
    shown = [spec.name for spec in pipeline.catalog.specs if spec.public and spec.name in tables]
    for name in (name for name in shown if tables[name].rows or tables[name].redone):
        print(f"{name}: {tables[name].rows:,} rows, {tables[name].comparison}")
    if any(table.rows for table in tables.values()):
        print(f"Took {time.monotonic() - started:.1f} s.")
