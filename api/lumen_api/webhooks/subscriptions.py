"""Reads and writes webhook subscriptions. Each belongs to the API key that made it, and no other key can find it.

A subscription's *terms* say what it receives. It has one live cursor in the feed, and one more for each *replay*, which
sends a range of ledgers again and ends at that range's last ledger.
"""

import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from uuid import UUID

from nacl.secret import SecretBox
from psycopg.rows import dict_row
from pydantic import TypeAdapter, ValidationError

from lumen_api.feed import pages
from lumen_api.feed.filters import FeedQuery
from lumen_api.filters import Filter
from lumen_api.http.errors import ApiError, BadRequestError, NotFoundError
from lumen_api.http.parameters import Time
from lumen_api.http.replies import Row
from lumen_api.queries import tables
from lumen_api.queries.completeness import WHOLE_LEDGERS_HINT
from lumen_api.reader import Reader
from lumen_api.webhooks import expiries
from lumen_api.webhooks.deliveries import DELIVERIES_CHANNEL
from lumen_api.webhooks.terms import Terms
from lumen_etl.chain.ranges import Span
from lumen_etl.formats.cursors import Cursor
from lumen_etl.formats.feed import LedgerRange
from lumen_etl.store.coverage import headers
from lumen_etl.store.coverage.frontier import GapPolicy
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.read.paging import RowPosition, SearchTimeoutError
from lumen_etl.store.schema.tables import EVENTS, TableSpec

SUBSCRIPTIONS_CHANNEL = "lumen_subscriptions"
MAX_SUBSCRIPTIONS, MAX_REPLAYS, MAX_LAST_ROWS = 5_000, 20, 10_000
_SELECT = """select id, terms, active, created_at, auto_disabled_at, auto_disabled_reason,
            (select cursor from lumen.subscription_cursors
             where subscription_id = subscription.id and to_ledger is null),
            (select checked_ledger from lumen.expiry_checks where subscription_id = subscription.id)
            from lumen.subscriptions as subscription where owner = %s"""
_NOTIFY = f"notify {SUBSCRIPTIONS_CHANNEL}; notify {DELIVERIES_CHANNEL}"


def _to_reply(row: Row) -> Row:
    """Turns a row of `_SELECT` into a subscription as the API shows it."""
    cursor, checked = row.pop("cursor"), row.pop("checked_ledger")
    next_ledger = Cursor.parse(cursor).ledger if cursor else checked and checked + 1
    return {"id": row["id"], "ledgers_ahead": None, **row.pop("terms"), **row, "next_ledger": next_ledger}


def list_for_owner(connection: Connection, owner: UUID) -> list[Row]:
    """Returns the subscriptions of one API key, newest first."""
    rows = connection.cursor(row_factory=dict_row).execute(f"{_SELECT} order by created_at desc", [owner])
    return list(map(_to_reply, rows))


def starting_cursor(reader: Reader, terms: Terms, since: str | None) -> Cursor | None:
    """Returns the cursor at which a new subscription starts. `since` is a ledger, a time, `last N` or None.

    Without `since` it starts at the tip. The result is None if no follower has run yet, because what backfills load
    before then is history. The dispatcher then sets the cursor once a follower starts.
    """
    if terms.kind == "expiry":
        if since is not None:
            raise BadRequestError("since does not go with the kind `expiry`, which warns only of what is still to come")
        newest = expiries.newest_ledger(reader)
        return Cursor.before(newest) if newest else None
    query = terms.query(reader.tables())
    frontier = pages.frontier_of(reader, query)
    if since is None:
        tip = scalar(
            reader.connection,
            "select greatest(chain_tip, follower_next - 1) from lumen.progress where follower_next is not null",
        )
        return frontier.issue(Cursor.before(max(tip, frontier.newest) + 1)) if tip else None
    if re.fullmatch("[0-9]{1,10}", since := since.strip().lower()):
        # The cursor may be at a ledger that is not indexed yet. Its rows are sent once it is.
        return frontier.issue(Cursor.before(max(int(since), frontier.retention_floor)))
    start = max(pages.readable(frontier, query).start or 0, frontier.retention_floor)
    ledger, position, served = max(_position_since(reader, query, since), RowPosition(start, 0))
    return frontier.issue(Cursor.before(ledger)._replace(position=position, served=served)) if ledger else None


def with_indexing_status(reader: Reader, subscription: Row) -> Row:
    """Adds the fields that explain why rows may not arrive: `not_indexed`, `waiting_for` and `hint`."""
    try:
        if subscription["kind"] == "expiry":
            return subscription | _expiry_status(reader, _terms_of(subscription), subscription["next_ledger"])
        query = _terms_of(subscription).query(reader.tables())
    except ApiError:  # Its table or column has been dropped.
        return subscription | {"not_indexed": [], "waiting_for": None, "hint": None}
    frontier, (row_filter,) = pages.frontier_of(reader, query), query.filters
    status, ledgers = frontier.statuses[row_filter.spec.name], pages.readable(frontier, query, GapPolicy.PASS_HOLES)
    states = {contract: status.states_of(contract).state_of(frontier.newest) for contract in row_filter.contracts}
    next_ledger = subscription["next_ledger"]
    missing = next_ledger and not ledgers.passable_at(next_ledger) and ledgers.missing_at(next_ledger)
    return subscription | {
        "not_indexed": sorted(contract for contract, state in states.items() if state in (None, "unrequested")),
        "waiting_for": LedgerRange(*missing.ledgers) if missing else None,
        "hint": _hint(reader, row_filter.spec),
    }


def _expiry_status(reader: Reader, terms: Terms, next_ledger: int | None) -> Row:
    """Returns `not_indexed`, `waiting_for` and `hint` of an `expiry` subscription."""
    spec, newest = reader.table(expiries.expiry_source(reader).table), expiries.newest_ledger(reader) or 0
    status = reader.status(spec)
    states = {contract: status.states_of(contract).state_of(newest) for contract in terms.contracts}
    gaps = expiries.gaps_since(reader, spec, terms, next_ledger - 1, newest) if next_ledger else ()
    return {
        "not_indexed": sorted(contract for contract, state in states.items() if state in (None, "unrequested")),
        "waiting_for": next((LedgerRange(*gap) for gap in gaps), None),
        "hint": _hint(reader, spec),
    }


def _hint(reader: Reader, spec: TableSpec) -> str | None:
    """Returns how to get the table's rows if the newest ledger was not read whole, and otherwise None."""
    indexed = reader.list_coverage(EVENTS.name, None).ledgers
    return WHOLE_LEDGERS_HINT if indexed and reader.not_read_whole(spec, None).span_of(indexed.last) else None


def _terms_of(subscription: Row) -> Terms:
    return Terms.model_validate({name: value for name, value in subscription.items() if name in Terms.model_fields})


def _position_since(reader: Reader, query: FeedQuery, since: str) -> RowPosition:
    """Returns the position in the chain that `since` names, when it is a time or `last N`."""
    if (match := re.fullmatch("last +([0-9]{1,5})", since)) and 0 < (count := int(match[1])) <= MAX_LAST_ROWS:
        return _start_of_last_rows(reader, query.filters[0], count)
    with suppress(ValidationError):
        return RowPosition(
            headers.ledgers_between(reader.connection, TypeAdapter(Time).validate_python(since), None)[0] or 0, 0
        )
    raise BadRequestError(f'since: expected a ledger, an RFC 3339 time, or "last N" with N up to {MAX_LAST_ROWS}')


def _start_of_last_rows(reader: Reader, row_filter: Filter, count: int) -> RowPosition:
    """Returns the position at which the newest `count` matching rows start.

    One event can give several rows, so the position's `served` counts those of its event that are older.
    """
    if row_filter.spec.name not in reader.tables():
        return RowPosition(0, 0)
    selection = tables.selection_of(reader, row_filter)
    columns = tables.columns_of(reader, row_filter.spec) if selection.row_filter else "true"
    try:
        start = reader.pager.page(selection, columns, limit=count, may_stop_early=False).resume_at
    except SearchTimeoutError:
        raise BadRequestError(f"since: the last {count} rows take too long to find; give a ledger or a time") from None
    if start is None or not start.served:
        return start or RowPosition(0, 0)
    selection.narrow(start.ledger, start.ledger)
    older = reader.pager.page(selection, columns, limit=MAX_LAST_ROWS, before=start, may_stop_early=False).rows
    return start._replace(served=sum(row[:2] == start[:2] for row in older))


def create(connection: Connection, owner: UUID, terms: Terms, start: Cursor | None, box: SecretBox) -> Row:
    """Stores a subscription and returns it with its new secret. `box` encrypts the stored copy of the secret."""
    secret = secrets.token_hex(32)
    with connection.transaction():
        if (
            scalar(connection, "select count(*) from lumen.subscriptions where owner = %s", [owner])
            >= MAX_SUBSCRIPTIONS
        ):
            raise BadRequestError(f"a key can have at most {MAX_SUBSCRIPTIONS} subscriptions")
        subscription_id = scalar(
            connection,
            "insert into lumen.subscriptions (owner, terms, secret) values (%s, %s, %s) returning id",
            [owner, terms.model_dump_json(), bytes(box.encrypt(secret.encode()))],
        )
        if terms.kind == "expiry":
            expiries.start(connection, subscription_id, start.ledger if start else None)
            connection.execute(_NOTIFY)
        else:
            add_cursor(connection, subscription_id, start, None)
    return Subscription(connection, owner, subscription_id).describe() | {"secret": secret}


def add_cursor(connection: Connection, subscription: UUID, cursor: Cursor | None, last: int | None) -> None:
    """Adds a cursor for the dispatcher to advance: a replay up to ledger `last`, or the live one if that is None."""
    connection.execute(
        "insert into lumen.subscription_cursors (subscription_id, cursor, to_ledger) values (%s, %s, %s)",
        [subscription, cursor and str(cursor), last],
    )
    connection.execute(_NOTIFY)


@dataclass(frozen=True)
class Subscription:
    """A handle on one stored subscription. Call `describe` first, because only that checks the owner."""

    connection: Connection
    owner: UUID
    id: UUID

    def describe(self) -> Row:
        """Locks the subscription and returns it as the API shows it.

        Raises `NotFoundError` if the owner has none such.
        """
        query = f"{_SELECT} and id = %s for no key update"
        if row := self.connection.cursor(row_factory=dict_row).execute(query, [self.owner, self.id]).fetchone():
            return _to_reply(row)
        raise NotFoundError("no such webhook")

    def terms(self) -> Terms:
        return _terms_of(self.describe())

    def _set(self, assignments: str, *values: Any) -> None:
        """Updates columns with these SQL assignments, and wakes the dispatchers."""
        self.connection.execute(f"update lumen.subscriptions set {assignments} where id = %s", [*values, self.id])
        self.connection.execute(_NOTIFY)

    def change(self, terms: Terms, active: bool | None) -> Row:
        """Stores new terms and returns the subscription.

        Unless `active` is None, it is set and failures are cleared.
        """
        self._set("terms = %s", terms.model_dump_json())
        if active is not None:
            self._set("active = %s, failures = 0, auto_disabled_at = null, auto_disabled_reason = null", active)
        return self.describe()

    def delete(self) -> None:
        self.connection.execute("delete from lumen.subscriptions where id = %s", [self.id])

    def rotate(self, box: SecretBox, grace_seconds: int) -> tuple[str, datetime]:
        """Replaces the secret. Returns the new one, and the time until which the old one also signs deliveries."""
        secret = secrets.token_hex(32)
        self._set(
            "previous_secret = secret, secret = %s, previous_secret_valid_until = now() + %s * interval '1s'",
            bytes(box.encrypt(secret.encode())),
            grace_seconds,
        )
        query = "select previous_secret_valid_until from lumen.subscriptions where id = %s"
        return secret, scalar(self.connection, query, [self.id])

    def replay(self, start: Cursor, span: Span) -> None:
        """Starts a replay from the cursor `start` to the end of `span`."""
        query = "select count(to_ledger) from lumen.subscription_cursors where subscription_id = %s"
        if scalar(self.connection, query, [self.id]) >= MAX_REPLAYS:
            raise BadRequestError(f"a subscription can have at most {MAX_REPLAYS} replays under way")
        add_cursor(self.connection, self.id, start, span.last)
