"""Both ends of Dagster's Celery run launcher, with the database as the broker."""

import logging
import threading
import warnings
from typing import Any

import dagster as dg
from celery import signals
from celery.worker import state
from dagster._grpc.types import ExecuteRunArgs
from dagster._serdes import ConfigurableClassData, unpack_value
from dagster_celery.launcher import CeleryRunLauncher
from dagster_celery.tasks import create_execute_job_task

from lumen_etl.errors import StoreError
from lumen_etl.orchestration.engines import DRIVER, engine_options
from lumen_etl.orchestration.liveness import liveness_tag
from lumen_etl.orchestration.runs import errors_of, is_interruption
from lumen_etl.orchestration.storage import process_database
from lumen_etl.store.postgres.database import Lock

_QUEUE = "dagster"

warnings.filterwarnings("ignore", "Task name .execute_job. is already")  # The launcher declares it for each run.


class WorkerLauncher(CeleryRunLauncher):  # type: ignore[misc]
    # A worker's lock in PostgreSQL tells that it is alive. Celery would need a result backend, and miss a kill.
    supports_check_run_worker_health = supports_resume_run = False

    def __init__(self, inst_data: ConfigurableClassData | None = None) -> None:
        super().__init__(_QUEUE, broker=f"sqla+{DRIVER}://", inst_data=inst_data)
        database = process_database()
        self.celery.conf.update(
            broker_transport_options=engine_options(database),
            worker_prefetch_multiplier=1,
            worker_cancel_long_running_tasks_on_connection_loss=True,
        )
        with database.connect() as connection, self.celery.connection() as broker:
            connection.execute("select pg_advisory_lock(%s, 1)", [Lock.SCHEMA.value])
            broker.default_channel.queue_declare(_QUEUE)  # Its tables are made on first use, with no lock.

    @classmethod
    def config_type(cls) -> Any:
        return {}

    def terminate(self, run_id: str) -> bool:
        """This broker cannot broadcast, so a run watches its own status."""
        if (run := self._instance.get_run_by_id(run_id)) is None or run.is_finished:
            return False
        self._instance.report_run_canceling(run)
        if run.status != dg.DagsterRunStatus.STARTED:
            self._instance.report_run_canceled(run)
        return True


class _WithoutTraceback(logging.Formatter):
    def formatException(self, ei: Any) -> str:
        return " ".join(str(ei[1]).split())


def _log_briefly(**_: object) -> None:
    """Celery prints a traceback for each try while the database restarts."""
    handler = logging.StreamHandler()
    handler.setFormatter(_WithoutTraceback())
    logging.getLogger("celery").addHandler(handler)


def work(instance: dg.DagsterInstance, name: str) -> None:
    """Takes one run at a time, since a run uses every core, until SIGTERM or Ctrl-C."""
    app = WorkerLauncher().celery
    create_execute_job_task(app)
    stopped = threading.Event()

    def run_of(kwargs: dict[str, Any]) -> str:
        return unpack_value(kwargs["execute_job_args_packed"], ExecuteRunArgs).run_id

    def claim(kwargs: dict[str, Any], **_: object) -> None:
        instance.add_run_tags(run_of(kwargs), liveness_tag(run_of(kwargs)))

    def heed_signal(kwargs: dict[str, Any], **_: object) -> None:
        """During a step, Dagster takes the signal and ends only the run."""
        run = instance.get_run_by_id(run_of(kwargs))
        if run and run.is_failure and any(map(is_interruption, errors_of(instance, run))):
            state.should_stop = 0
            stopped.set()
        if stopped.is_set():  # Celery would take one more run on its way out.
            worker.consumer.task_consumer.cancel()

    signals.task_prerun.connect(claim)
    signals.task_postrun.connect(heed_signal)
    signals.setup_logging.connect(_log_briefly)
    alone = {"without_gossip": True, "without_mingle": True, "without_heartbeat": True}
    signals.worker_shutting_down.connect(lambda **_: stopped.set(), weak=False)
    worker = app.Worker(hostname=name, pool="solo", concurrency=1, quiet=True, redirect_stdouts=False, **alone)
    worker.start()
    if not stopped.is_set():
        raise StoreError("the worker has lost the database; start it again")
