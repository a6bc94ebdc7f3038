"""Reads and writes `lumen.deliveries`, the queue of webhook messages.

A dispatcher *claims* a delivery by moving its due time into the future. If the dispatcher is killed, the delivery
simply falls due again, so none is lost.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

from psycopg.rows import dict_row

from lumen_api.http.replies import Row
from lumen_etl.config.settings import Settings
from lumen_etl.store.access import api_keys
from lumen_etl.store.coverage import progress
from lumen_etl.store.postgres.database import Connection

DELIVERIES_CHANNEL = "lumen_deliveries"
DELIVERED, FAILED = "webhook_delivered", "webhook_failed"  # These name counters in the database.
_ENDPOINT = (
    "subscription.id, terms ->> 'url', secret, case when previous_secret_valid_until > now() then previous_secret end"
)
_MAX_DELAY_SECS = 3600
MAX_PENDING = 20_000  # A subscription with more pending deliveries waits, so a dead endpoint cannot fill the disk.
REST_SECS = 30  # A subscription whose rows could not be read is left alone for this long.


class Endpoint(NamedTuple):
    """Where a subscription's deliveries go, and its secrets, which are still encrypted."""

    subscription: UUID
    url: str
    secret: bytes
    previous_secret: bytes | None
    """The secret from before a rotation, or None once its grace period is over."""


class Delivery(NamedTuple):
    """A message that a dispatcher has claimed. `attempt` counts from 1."""

    id: int
    attempt: int
    event: str
    body: bytes
    endpoint: Endpoint


class Attempt(NamedTuple):
    """What became of a claimed delivery. If it was not sent, the claim is released and no attempt is counted."""

    delivery: Delivery
    was_sent: bool
    error: str | None = None


def endpoint_of(connection: Connection, subscription: UUID) -> Endpoint:
    query = f"select {_ENDPOINT} from lumen.subscriptions as subscription where id = %s"
    return Endpoint(*connection.execute(query, [subscription]).fetchall()[0])


def add(connection: Connection, new: Sequence[tuple[UUID, str, bytes]]) -> None:
    """Queues deliveries, each given as (subscription id, event header, body), and wakes the dispatchers."""
    if new:
        with connection.cursor().copy(
            "copy lumen.deliveries (subscription_id, event, body) from stdin (format binary)"
        ) as copy:
            copy.set_types(["uuid", "text", "bytea"])
            for row in new:
                copy.write_row(row)
        connection.execute(f"notify {DELIVERIES_CHANNEL}")


def backlogged(connection: Connection, size: int) -> set[UUID]:
    """Returns the subscriptions that have more than `size` pending deliveries."""
    query = """select id from lumen.subscriptions as subscription, lateral
               (select from lumen.deliveries where subscription_id = subscription.id and status = 'pending'
                order by due_at offset %s limit 1) as beyond"""
    return {subscription for (subscription,) in connection.execute(query, [size])}


def claim(connection: Connection, quotas: Mapping[UUID, int], default_quota: int, lease_secs: float) -> list[Delivery]:
    """Claims the due deliveries of each active subscription for `lease_secs`, and returns them.

    Each subscription gets at most its entry in `quotas`, or `default_quota` if it has none.
    """
    rows = connection.execute(
        f"""with due as materialized (
                select next.id as delivery, {_ENDPOINT} from lumen.subscriptions as subscription
                left join unnest(%b::uuid[], %b::int4[]) as quota (id, size) using (id),
                lateral (select id from lumen.deliveries
                         where subscription_id = subscription.id and status = 'pending' and due_at <= now()
                         order by due_at, id limit coalesce(size, %s) for no key update skip locked) as next
                where active and {api_keys.HAS_A_KEY}),
            claimed as (update lumen.deliveries set attempts = attempts + 1, due_at = now() + %s * interval '1s'
                        where id = any(array(select delivery from due)) returning id, attempts, event, body)
            select attempts, event, body, due.* from claimed join due on claimed.id = delivery order by delivery""",
        [list(quotas), list(quotas.values()), default_quota, lease_secs],
        binary=True,
    )
    return [Delivery(row[3], *row[:3], Endpoint(*row[4:])) for row in rows]  # type: ignore[call-arg]


def record_attempts(connection: Connection, attempts: Sequence[Attempt], settings: Settings) -> None:
    """Marks each delivery as delivered, failed or due again after a random backoff, and updates the counters.

    A failure is recorded only if no other dispatcher has claimed the delivery since.
    """
    with connection.transaction():
        updated = connection.execute(
            f"""update lumen.deliveries as stored set
                    status = case when not was_sent then 'pending' when error is null then 'delivered'
                                  when attempt >= %s then 'failed' else 'pending' end,
                    attempts = attempts - (not was_sent)::int4,
                    last_error = coalesce(error, last_error),
                    delivered_at = case when was_sent and error is null then now() end,
                    due_at = case when not was_sent then created_at when error is null then now()
                             else now() + random() * least(2 ^ least(attempt, 12), {_MAX_DELAY_SECS}) * interval '1s'
                             end
                from unnest(%b::int8[], %b::int4[], %b::bool[], %b::text[]) as made (id, attempt, was_sent, error)
                where stored.id = made.id and status = 'pending' and (attempts = attempt or was_sent and error is null)
                returning subscription_id, status""",
            [
                settings.webhook_max_attempts,
                *map(list, zip(*((d.id, d.attempt, *r) for d, *r in attempts), strict=True)),
            ],
        ).fetchall()
        failed = Counter(subscription for subscription, status in updated if status == "failed")
        delivered = Counter(subscription for subscription, status in updated if status == "delivered")
        connection.execute(
            "update lumen.subscriptions set failures = 0 where failures > 0 and id = any(%b::uuid[])", [list(delivered)]
        )
        for subscription in sorted(failed):
            _count_failures(connection, subscription, failed[subscription], settings.webhook_failure_threshold)
        progress.add_counts(connection, {DELIVERED: delivered.total(), FAILED: failed.total()})


def _count_failures(connection: Connection, subscription: UUID, count: int, threshold: int) -> None:
    """Adds to a subscription's run of failed deliveries, and disables it once the run reaches `threshold`."""
    connection.execute("update lumen.subscriptions set failures = failures + %s where id = %s", [count, subscription])
    connection.execute(
        """update lumen.subscriptions set active = false, auto_disabled_at = now(),
               auto_disabled_reason = failures || ' deliveries in a row have failed'
           where id = %s and active and failures >= %s""",
        [subscription, threshold],
    )


def prune(connection: Connection, days: float) -> bool:
    """Deletes one batch of the deliveries that finished over `days` ago. Returns whether there may be more."""
    deleted = connection.execute(
        """delete from lumen.deliveries where id = any(array(select id from lumen.deliveries
           where status <> 'pending' and due_at < now() - %s * interval '1 day' limit 10000 for update skip locked))""",
        [days],
    )
    return deleted.rowcount > 0


def redrive(connection: Connection, subscription: UUID, since: datetime | None) -> int:
    """Makes a subscription's failed deliveries pending again, and returns how many there were.

    With `since`, it takes only those that were created at or after that time.
    """
    changed = connection.execute(
        """update lumen.deliveries set status = 'pending', attempts = 0, due_at = now()
           where subscription_id = %s and status = 'failed' and created_at >= coalesce(%s::timestamptz, '-infinity')""",
        [subscription, since],
    )
    connection.execute(f"notify {DELIVERIES_CHANNEL}")
    return changed.rowcount


def list_page(connection: Connection, subscription: UUID, status: str | None, limit: int, offset: int) -> Row:
    """Returns a page of a subscription's deliveries, newest first, with the number that have each status."""
    query = "select status, count(*) from lumen.deliveries where subscription_id = %s group by 1"
    summary = {"delivered": 0, "failed": 0, "pending": 0} | dict(connection.execute(query, [subscription]).fetchall())
    rows = connection.cursor(row_factory=dict_row).execute(
        """select id, event, status, attempts, last_error, delivered_at, created_at from lumen.deliveries
           where subscription_id = %s and status = coalesce(%s, status) order by id desc limit %s offset %s""",
        [subscription, status, limit, offset],
    )
    total = summary[status] if status else sum(summary.values())
    page = {"total_count": total, "limit": limit, "offset": offset, "has_more": offset + limit < total}
    return {"deliveries": rows.fetchall(), **page, "summary": summary}


def backlog(connection: Connection) -> tuple[int, float]:
    """Returns the number of pending deliveries, and the age of the oldest in seconds."""
    query = """select count(*), coalesce(extract(epoch from now() - min(created_at)), 0)::float8
               from lumen.deliveries where status = 'pending'"""
    return connection.execute(query).fetchall()[0]
