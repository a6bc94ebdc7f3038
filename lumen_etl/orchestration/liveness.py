"""Fails the runs whose process was killed. Dagster would count them as running for ever, and queue others behind them.

Each process that executes runs holds an advisory lock with a random key, and tags its runs with that key. PostgreSQL
frees the lock when the process ends, however it ends.
"""

import secrets
from functools import cache

import dagster as dg
import psycopg

from lumen_etl.orchestration import internals
from lumen_etl.orchestration.process import process_database
from lumen_etl.store.postgres.database import Connection, Lock, lock_holders

_STATUS = dg.DagsterRunStatus
_UNFINISHED = [_STATUS.QUEUED, _STATUS.NOT_STARTED, _STATUS.STARTING, _STATUS.STARTED, _STATUS.CANCELING]

_PROCESS_TAG = ".dagster/lumen_process"  # The UI hides tags with this prefix.


@cache
def _take_process_lock() -> tuple[int, Connection]:
    """Returns the key of this process's lock, and the connection that holds it."""
    key, connection = secrets.randbits(31), process_database().connect()
    connection.execute("select pg_advisory_lock(%s, %s)", [Lock.RUN_PROCESS.value, key])
    return key, connection


def liveness_tag(run_id: str) -> dict[str, str]:
    """Returns the tag that ties a run to this process. It includes the run's id, because a retry inherits tags."""
    key, connection = _take_process_lock()
    try:
        connection.execute("")
    except psycopg.OperationalError:  # A worker can outlive a restart of the database.
        _take_process_lock.cache_clear()
        key, _ = _take_process_lock()
    return {_PROCESS_TAG: f"{run_id} {key}"}


def restore_liveness_tag(instance: dg.DagsterInstance, run: dg.DagsterRun) -> None:
    """Gives a run back the tag that it had before this process tied the run to itself, which is usually none.

    Under a team's executor, the process of our step exits while the run goes on with the team's steps.
    """
    internals.add_run_tags(instance, run.run_id, {_PROCESS_TAG: run.tags.get(_PROCESS_TAG, "")})


def unfinished_runs(instance: dg.DagsterInstance) -> list[dg.DagsterRun]:
    return [record.dagster_run for record in instance.get_run_records(dg.RunsFilter(statuses=_UNFINISHED))]


def fail_abandoned_runs(instance: dg.DagsterInstance, connection: Connection) -> None:
    """Ends each unfinished run whose process no longer holds its lock. It fails, unless it was being canceled."""
    runs = unfinished_runs(instance)
    live_keys = lock_holders(connection, Lock.RUN_PROCESS)
    for run in runs:
        tagged_run_id, _, key = run.tags.get(_PROCESS_TAG, "").partition(" ")
        if tagged_run_id != run.run_id or int(key) in live_keys:
            continue
        # The process may have finished the run and exited since the runs were listed.
        current = instance.get_run_by_id(run.run_id)
        if current and current.status == _STATUS.CANCELING:
            internals.cancel_run(instance, run.run_id)
        elif current and not current.is_finished:
            internals.fail_run(instance, current, "The process of this run was killed.")
