"""Sends runs to workers and executes them there, through dagster-celery with the database as the broker.

A worker is a `lumen-etl worker` process, usually on another machine.
"""

import logging
import threading
import warnings
from typing import Any

import dagster as dg
from celery import Celery, signals
from celery.worker import state
from dagster_celery.launcher import CeleryRunLauncher
from dagster_celery.tasks import create_execute_job_task

from lumen_etl.errors import StoreError
from lumen_etl.orchestration import internals
from lumen_etl.orchestration.engines import DRIVER, engine_options
from lumen_etl.orchestration.liveness import liveness_tag
from lumen_etl.orchestration.locks import DagsterLock, locked_connection
from lumen_etl.orchestration.process import process_database

_QUEUE = "dagster"

warnings.filterwarnings("ignore", "Task name .execute_job. is already")  # The launcher declares it for each run.


class WorkerLauncher(CeleryRunLauncher):  # type: ignore[misc]
    """The run launcher that dagster.yaml names when WORKER_RUNS is set."""

    # `liveness` finds dead workers. Celery's own check would need a result backend, and would miss a killed worker.
    supports_check_run_worker_health = supports_resume_run = False

    def __init__(self, inst_data: Any = None) -> None:
        super().__init__(_QUEUE, broker=f"sqla+{DRIVER}://", inst_data=inst_data)

    @classmethod
    def config_type(cls) -> Any:
        return {}

    def launch_run(self, context: Any) -> None:
        _connect_to_broker(self.celery)
        super().launch_run(context)

    def terminate(self, run_id: str) -> bool:
        """Marks the run as canceling. This broker cannot signal a worker, so each run watches its own status."""
        return internals.cancel_run(internals.instance_of_launcher(self), run_id)

    def get_run_worker_debug_info(self, run: dg.DagsterRun, include_container_logs: bool | None = True) -> None:
        """Returns nothing, since there is no result backend to ask."""


def _connect_to_broker(app: Celery) -> None:
    """Points a Celery application at the database, and creates the broker's tables if they are missing."""
    database = process_database()
    app.conf.update(
        broker_transport_options=engine_options(database),
        worker_prefetch_multiplier=1,
        worker_cancel_long_running_tasks_on_connection_loss=True,
    )
    # Celery creates the tables on first use, and takes no lock for that.
    with locked_connection(database, DagsterLock.TABLES), app.pool.acquire(block=True) as broker:
        broker.default_channel.queue_declare(_QUEUE)


class _WithoutTraceback(logging.Formatter):
    def formatException(self, ei: Any) -> str:
        return " ".join(str(ei[1]).split())


def _log_without_tracebacks(**_: object) -> None:
    """Shortens Celery's errors to a line, since it logs a traceback for each attempt while the database restarts."""
    handler = logging.StreamHandler()
    handler.setFormatter(_WithoutTraceback())
    logging.getLogger("celery").addHandler(handler)


def work(instance: dg.DagsterInstance, name: str) -> None:
    """Executes runs until SIGTERM or Ctrl-C. It takes one at a time, since a run uses every core."""
    app = WorkerLauncher().celery
    _connect_to_broker(app)
    create_execute_job_task(app)
    stopping = threading.Event()

    def tie_run_to_this_process(kwargs: dict[str, Any], **_: object) -> None:
        run_id = internals.run_id_of_task(kwargs)
        internals.add_run_tags(instance, run_id, liveness_tag(run_id))

    def stop_if_interrupted(kwargs: dict[str, Any], **_: object) -> None:
        """Stops the worker after Ctrl-C during a step, which Dagster catches and uses to end only the run."""
        run = instance.get_run_by_id(internals.run_id_of_task(kwargs))
        if run and run.is_failure and any(error.is_interruption for error in internals.run_errors(instance, run)):
            state.should_stop = 0  # Celery takes this for the exit status.
            stopping.set()
        if stopping.is_set():  # Celery would otherwise take one more run while it shuts down.
            worker.consumer.task_consumer.cancel()

    signals.task_prerun.connect(tie_run_to_this_process)
    signals.task_postrun.connect(stop_if_interrupted)
    signals.setup_logging.connect(_log_without_tracebacks)
    signals.worker_shutting_down.connect(lambda **_: stopping.set(), weak=False)
    no_broadcasts = {"without_gossip": True, "without_mingle": True, "without_heartbeat": True}
    worker = app.Worker(hostname=name, pool="solo", concurrency=1, quiet=True, redirect_stdouts=False, **no_broadcasts)
    worker.start()
    if not stopping.is_set():
        raise StoreError("the worker has lost the database; start it again")
