"""Withdraws the request of a run or a command that is canceled, so that the sensor does not fill its ledgers after all.

A *request* is the ledgers that a run or a command made wanted, and that were not wanted before. One that fails or is
killed keeps its request, which leaves a gap for the sensor. The sensor's own runs make no request.
"""

import logging
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import dagster as dg

from lumen_etl.errors import LumenError
from lumen_etl.orchestration import internals
from lumen_etl.pipeline.plan import Job
from lumen_etl.store.coverage.requests import (
    make_request,
    runs_with_requests,
    save_request,
    take_request,
    withdraw_request,
)
from lumen_etl.store.postgres.database import Connection, Database
from lumen_etl.store.schema.tables import EVENTS

_log = logging.getLogger(__name__)

_CANCELED = (dg.DagsterRunStatus.CANCELING, dg.DagsterRunStatus.CANCELED)


class RunCanceledError(LumenError):
    """Someone canceled one of a command's runs in the UI."""


@contextmanager
def request_of_run(context: dg.AssetExecutionContext, database: Database, job: Job) -> Iterator[None]:
    """Makes the job's ledgers wanted, and withdraws those that it has not stored if the run is canceled meanwhile."""
    if (
        EVENTS.name not in job.tables and not job.chosen
    ):  # The job builds from stored rows, whose ledgers are wanted already.
        yield
        return
    run = context.run
    with database.connect() as connection, connection.transaction():
        request = make_request(connection, job.scope, with_state=job.with_state, only=job.chosen)
        if run.parent_run_id:  # A retry takes over the request of the run that it repeats.
            request += take_request(connection, run.parent_run_id)
        save_request(connection, run.run_id, request)
    # If the job raises, `settle_requests` deals with the request once it is known whether the run will be retried.
    try:
        yield
    except (KeyboardInterrupt, dg.DagsterExecutionInterruptedError):
        if request:
            with database.connect() as connection:
                settle_requests(context.instance, connection)
        raise
    if request:
        with database.connect() as connection:
            take_request(connection, run.run_id)


def settle_requests(instance: dg.DagsterInstance, connection: Connection) -> None:
    """Withdraws the requests of canceled runs, and forgets those of runs that have ended for good in another way."""
    for run_id in runs_with_requests(connection):
        run = instance.get_run_by_id(run_id)
        if run and run.status in _CANCELED:
            with connection.transaction():
                withdraw_request(connection, take_request(connection, run_id))
        elif run is None or (run.is_finished and not internals.will_retry(run)):
            take_request(connection, run_id)


@contextmanager
def request_of_command(database: Database, job: Job) -> Iterator[None]:
    """Makes the job's ledgers wanted, and withdraws those that are not stored if Ctrl-C or the UI cancels the command.

    SIGTERM stops the command too, but keeps the request, because it usually means that the machine is shutting down.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with database.connect() as connection:
        request = make_request(connection, job.scope, with_state=job.with_state, only=job.chosen)
    with _recording_signals() as received_signals:
        try:
            yield
        except (KeyboardInterrupt, RunCanceledError):
            if signal.SIGTERM not in received_signals():
                with database.connect() as connection:
                    if withdrawn := withdraw_request(connection, request):
                        _log.warning("Canceled. Ledgers %s are no longer wanted; the same command resumes.", withdrawn)
            raise


@contextmanager
def _recording_signals() -> Iterator[Callable[[], bytes]]:
    """Yields a function that returns the numbers of the signals received so far.

    A handler of ours could not record them, because Dagster installs its own for the length of each step.
    """
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    os.set_blocking(writer, False)
    previous = signal.set_wakeup_fd(writer)
    try:
        with os.fdopen(reader, "rb", buffering=0) as pipe:
            yield lambda: pipe.read() or b""
    finally:
        signal.set_wakeup_fd(previous)
        os.close(writer)
