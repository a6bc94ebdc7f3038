"""Sends a command's runs to workers and waits for them. It needs no daemon."""

import time
from collections import Counter, deque
from collections.abc import Generator, Iterable
from typing import NamedTuple

import dagster as dg
from dagster._core.definitions.reconstruct import ReconstructableRepository

from lumen_etl.orchestration.assets import IngestConfig
from lumen_etl.orchestration.home import WORKER_RETRIES, WORKER_START_SECS
from lumen_etl.orchestration.liveness import fail_abandoned_runs
from lumen_etl.orchestration.runs import errors_of, is_interruption, run_config
from lumen_etl.orchestration.sensors import ALL_TABLES
from lumen_etl.store.postgres.database import Connection

_POLL_SECS = 0.5


class Ending(NamedTuple):
    partition: str
    problem: str | None = None
    is_retried: bool = False


class Spreader:
    def __init__(self, instance: dg.DagsterInstance, tables: Iterable[str], config: IngestConfig) -> None:
        self._instance = instance
        self._assets = {dg.AssetKey(table) for table in tables}
        repository = ReconstructableRepository.for_module("lumen_etl.orchestration.definitions", "defs")
        self._job = repository.get_reconstructable_job(ALL_TABLES.name).get_subset(asset_selection=self._assets)
        self._config = run_config(config, "INFO")

    def run(self, connection: Connection, keys: Iterable[str], at_once: int) -> Generator[Ending]:
        """A run whose worker dies is sent again. After an error that would end a job here, no more are sent."""
        waiting, deaths, sent = deque(keys), Counter[str](), dict[str, tuple[str, float]]()
        try:
            while waiting or sent:
                while waiting and len(sent) < at_once:
                    sent[self._launch(waiting[0])] = waiting[0], time.monotonic()
                    waiting.popleft()
                time.sleep(_POLL_SECS)
                fail_abandoned_runs(self._instance, connection)
                for run in self._instance.get_runs(dg.RunsFilter(run_ids=list(sent))):
                    key, sent_at = sent[run.run_id]
                    if run.status == dg.DagsterRunStatus.STARTING and time.monotonic() - sent_at > WORKER_START_SECS:
                        self._instance.report_run_failed(run, "No worker started this run.")
                    if not run.is_finished:
                        continue
                    del sent[run.run_id]
                    problem, is_fatal = self._problem(run)
                    if is_retried := not problem and run.is_failure:
                        problem, deaths[key] = "its worker was lost, or none started it", deaths[key] + 1
                        is_fatal = deaths[key] > WORKER_RETRIES
                        waiting.appendleft(key)
                    if is_fatal:
                        waiting.clear()
                    yield Ending(key, problem, is_retried and not is_fatal)
        finally:
            for run_id in sent:
                self._instance.run_launcher.terminate(run_id)

    def _launch(self, key: str) -> str:
        run = self._instance.create_run_for_job(
            self._job.get_definition(),
            run_config=self._config,
            tags={"dagster/partition": key, "dagster/max_retries": "0"},
            asset_selection=self._assets,
            job_code_origin=self._job.get_python_origin(),
        )
        return self._instance.launch_run(run.run_id, None).run_id  # type: ignore[arg-type]

    def _problem(self, run: dg.DagsterRun) -> tuple[str | None, bool]:
        """What the run itself reported, and whether the other runs would meet it too."""
        if run.status == dg.DagsterRunStatus.CANCELED:
            return "it was canceled", True
        for error in errors_of(self._instance, run):
            if not is_interruption(error):
                return (error.cause or error).message.partition(": ")[2].strip(), bool(error.cause)
        return None, False
