"""Ends the runs of killed processes, which Dagster would count as running for ever, and queue others behind."""

import secrets
from functools import cache

import dagster as dg
import psycopg

from lumen_etl.orchestration.storage import process_database
from lumen_etl.store.postgres.database import Connection, Lock, lock_holders

_STATUS = dg.DagsterRunStatus
UNFINISHED = [_STATUS.QUEUED, _STATUS.NOT_STARTED, _STATUS.STARTING, _STATUS.STARTED, _STATUS.CANCELING]

_TAG = ".dagster/lumen_process"  # The prefix hides it in the UI.


@cache
def _process_lock() -> tuple[int, Connection]:
    """A lock that PostgreSQL frees when this process ends."""
    key, connection = secrets.randbits(31), process_database().connect()
    connection.execute("select pg_advisory_lock(%s, %s)", [Lock.RUN_PROCESS.value, key])
    return key, connection


def liveness_tag(run_id: str) -> dict[str, str]:
    """Ties a run to this process. It names the run, because a re-execution inherits its tags."""
    try:
        _process_lock()[1].execute("")
    except psycopg.OperationalError:  # A worker outlives its connections.
        _process_lock.cache_clear()
    return {_TAG: f"{run_id} {_process_lock()[0]}"}


def fail_abandoned_runs(instance: dg.DagsterInstance, connection: Connection) -> None:
    unfinished = instance.get_runs(dg.RunsFilter(statuses=UNFINISHED))
    alive = lock_holders(connection, Lock.RUN_PROCESS)
    for run in unfinished:
        run_id, _, key = run.tags.get(_TAG, "").partition(" ")
        # Read again, since its process may have finished it and left in the meantime.
        if (
            run_id == run.run_id
            and int(key) not in alive
            and (now := instance.get_run_by_id(run_id))
            and not now.is_finished
        ):
            instance.report_run_failed(now, "The process of this run was killed.")
