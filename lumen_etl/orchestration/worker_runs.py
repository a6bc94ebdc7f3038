"""Executes a command's runs on workers, and waits for them.

Runs wait for a worker in the broker's queue, and the `run_retries` setting of dagster.yaml decides which are retried.
The command launches them itself, because only Dagster's daemon would otherwise do so. There may be no daemon, and that
of an `up` without WORKER_RUNS would execute the runs on its own machine.
"""

import time
from collections.abc import Generator, Iterable
from itertools import islice
from typing import NamedTuple

import dagster as dg

from lumen_etl.orchestration import internals
from lumen_etl.orchestration.assets import IngestConfig
from lumen_etl.orchestration.cancellation import RunCanceledError
from lumen_etl.orchestration.home import WORKER_START_SECS
from lumen_etl.orchestration.liveness import fail_abandoned_runs
from lumen_etl.orchestration.names import DEFINITIONS_MODULE, NO_PREFIX
from lumen_etl.orchestration.runs import run_config
from lumen_etl.store.postgres.database import Connection

_POLL_SECS = 0.5


class RunOutcome(NamedTuple):
    """How one run on a worker ended."""

    partition: str
    problem: str | None = None
    """None if the run succeeded."""
    is_retried: bool = False
    is_fatal: bool = False
    """True if the other partitions would meet the same problem, so that no more of them are launched."""


def run_on_workers(
    instance: dg.DagsterInstance,
    connection: Connection,
    keys: Iterable[str],
    tables: Iterable[str],
    config: IngestConfig,
    at_once: int,
) -> Generator[RunOutcome]:
    """Launches a run for each partition, `at_once` at a time, and yields their outcomes as they end.

    If one run is canceled, or the generator is closed, the runs that have not ended are canceled.
    """
    assets, ingest_config = frozenset(map(NO_PREFIX.asset_key, tables)), run_config(NO_PREFIX, config, "INFO")
    remaining_keys, active_ids = iter(keys), set[str]()

    def launch(key: str, retry_of: dg.DagsterRun | None = None) -> None:
        job = NO_PREFIX.tables_job
        active_ids.add(internals.launch_run(instance, DEFINITIONS_MODULE, job, assets, ingest_config, key, retry_of))

    try:
        while True:
            for key in islice(remaining_keys, at_once - len(active_ids)):
                launch(key)
            if not active_ids:
                return
            for run in _wait_for_any(instance, connection, active_ids):
                active_ids.remove(run.run_id)
                outcome = _outcome_of(instance, run)
                if outcome.is_retried:
                    launch(outcome.partition, retry_of=run)
                if outcome.is_fatal:
                    remaining_keys = iter(())
                yield outcome
    finally:
        for run_id in active_ids:
            internals.cancel_run(instance, run_id)


def _wait_for_any(instance: dg.DagsterInstance, connection: Connection, run_ids: set[str]) -> list[dg.DagsterRun]:
    """Returns those of the runs that have ended, as soon as there is one. Meanwhile it fails the runs that are lost."""
    seen_failed: set[str] = set()
    while True:
        time.sleep(_POLL_SECS)
        fail_abandoned_runs(instance, connection)
        ended = []
        for record in instance.get_run_records(dg.RunsFilter(run_ids=list(run_ids))):
            run, waited_secs = record.dagster_run, time.time() - record.create_timestamp.timestamp()
            if run.status == dg.DagsterRunStatus.STARTING and waited_secs > WORKER_START_SECS:
                internals.fail_run(instance, run, "No worker started this run.")
            elif run.is_failure and run.run_id not in seen_failed:
                seen_failed.add(run.run_id)  # Dagster decides on a retry just after it marks the run as failed.
            elif run.is_finished:
                ended.append(run)
        if ended:
            return ended


def _outcome_of(instance: dg.DagsterInstance, run: dg.DagsterRun) -> RunOutcome:
    partition = run.tags[internals.PARTITION_NAME_TAG]
    if run.is_success:
        return RunOutcome(partition)
    if run.status == dg.DagsterRunStatus.CANCELED:
        raise RunCanceledError(f"the run of the partition {partition} was canceled, and so is this command")
    for error in internals.run_errors(instance, run):
        if not error.is_interruption:
            # The step gives a cause only for an error that stopped all of its tables, such as a source's.
            return RunOutcome(partition, error.message, is_fatal=error.has_cause)
    is_retried = internals.will_retry(run)
    return RunOutcome(partition, "its worker was lost, or none started it", is_retried, is_fatal=not is_retried)
