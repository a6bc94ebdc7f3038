"""Tells what the follower, the process that stores each new ledger, is doing.

A running follower holds an advisory lock, and holds a second one while its source fails. PostgreSQL frees both when the
process ends, so neither can outlive it.
"""

from enum import StrEnum

from lumen_etl.store.coverage.progress import IndexerProgress
from lumen_etl.store.postgres.database import Connection, Lock, lock_holders, scalar

# A network closes a ledger about every five seconds. A follower that is behind takes larger, slower steps.
_MAX_IDLE_SECS_AT_TIP, _MAX_IDLE_SECS_BEHIND = 30, 120


class FollowerState(StrEnum):
    """The values of the field `follower` in `/health` and in `status --json`."""

    FOLLOWING = "following"
    RETRYING = "retrying"
    """Its source, such as the RPC server, is failing."""
    STALLED = "stalled"
    """It runs without an error, and has stored nothing for a while."""
    STOPPED = "stopped"
    NONE = "none"
    """No follower has ever run on this database."""
    UNKNOWN = "unknown"
    """The database is a replica, which cannot see the follower's locks."""


def read_follower_state(connection: Connection, progress: IndexerProgress) -> FollowerState:
    if scalar(connection, "select pg_is_in_recovery()"):
        return FollowerState.UNKNOWN
    if lock_holders(connection, Lock.OUTAGE):
        return FollowerState.RETRYING
    if not lock_holders(connection, Lock.FOLLOWER):
        return FollowerState.STOPPED if progress.follower_next else FollowerState.NONE
    max_idle_secs = _MAX_IDLE_SECS_BEHIND if progress.lag else _MAX_IDLE_SECS_AT_TIP
    return FollowerState.STALLED if (progress.seconds_since_advance or 0) > max_idle_secs else FollowerState.FOLLOWING


def follower_notice(state: FollowerState, progress: IndexerProgress) -> str | None:
    """Returns what is wrong with the follower and how to mend it, or None if nothing is known to be."""
    idle_secs = progress.seconds_since_advance or 0
    remedy = "See its log, or restart it on another server with `lumen-etl up --rpc URL`."
    return {
        FollowerState.STOPPED: "The follower has stopped. Start it again with `lumen-etl up`.",
        FollowerState.RETRYING: f"The follower cannot read from its RPC server or lake, and keeps trying. {remedy}",
        FollowerState.STALLED: f"The follower has stored nothing for {idle_secs:,} s. {remedy}",
    }.get(state)
