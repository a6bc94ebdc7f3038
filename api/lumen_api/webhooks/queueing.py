"""Reads the feed for each webhook subscription and queues what it finds as deliveries.

Deliveries commit together with the cursor that passed their rows, so none is lost or queued twice. A subscription has
one live cursor, and one more for each *replay*, which sends a range of ledgers again. A *rewind* is a record that rows
of some ledgers have changed. It gives the subscriber a notice and starts a replay.
"""

import logging
import random
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple
from uuid import UUID

import msgspec
import psycopg
from cachetools import TTLCache

from lumen_api.database_access import DatabaseAccess
from lumen_api.feed import pages
from lumen_api.feed.filters import FeedQuery
from lumen_api.feed.pages import FeedResult
from lumen_api.feed.rows import SHARED_LEDGERS
from lumen_api.http.errors import CursorExpiredError, to_api_error
from lumen_api.http.replies import Row
from lumen_api.queries.interfaces import history_entry
from lumen_api.reader import Reader
from lumen_api.webhooks import deliveries
from lumen_api.webhooks.subscriptions import add_cursor
from lumen_api.webhooks.terms import Terms
from lumen_etl.chain.ranges import LAST_LEDGER, Ranges, Span
from lumen_etl.formats.cursors import Cursor
from lumen_etl.formats.feed import Notice
from lumen_etl.store.access import api_keys
from lumen_etl.store.coverage import progress, rewinds
from lumen_etl.store.coverage.frontier import GapPolicy, MissingLedgers
from lumen_etl.store.coverage.rewinds import RewindKind, RewindTarget
from lumen_etl.store.interfaces import contract_versions
from lumen_etl.store.postgres.database import Connection, Lock, scalar
from lumen_etl.store.schema.tables import EVENTS

_log = logging.getLogger(__name__)

_CATCH_UP_SECS = 0.05
_ROWS_PER_INSERT = 5_000
_INTERFACE_WAIT_SECS = 30  # An upgrade's message waits this long for the new interface, so as to carry the diff.
_SELECT_CURSORS = f"""select place.id, subscription.id, terms::text, cursor, to_ledger, created_at,
                     overtaken_at is not null
              from lumen.subscriptions as subscription
              join lumen.subscription_cursors as place on subscription_id = subscription.id
              where (active or auto_disabled_at is not null) and {api_keys.HAS_A_KEY}"""
# This finds the first ledger that is new to a subscription which was made before any follower ran.
_FIRST_LIVE = """select least(followed_from, (select sequence from lumen.ledgers
                                              where closed_at between %s and now() order by closed_at limit 1))
                 from lumen.progress"""

Message = tuple[str, Row | Notice]
"""A delivery's event header and its body."""


class _StoredCursor(NamedTuple):
    """One of a subscription's cursors, with the subscription's terms as JSON."""

    id: int
    subscription: UUID
    terms: str
    cursor: Cursor | None
    """None until a follower has run, if the subscription was made before one had."""
    last: int | None
    """The last ledger of a replay, or None for the live cursor."""
    created_at: datetime
    is_overtaken: bool
    """Whether retention is waiting for this cursor before it drops older ledgers."""

    def is_live_after(self, ledger: int) -> bool:
        """Returns whether this is a live cursor, not a replay, that is past `ledger` or has not started yet."""
        return not self.last and (not self.cursor or self.cursor.ledger > ledger)


class _InterfacePendingError(Exception):
    """An upgrade's message needs a contract interface that is about to be fetched."""


class Queuer:
    """Advances every subscription's cursors. An advisory lock lets only one dispatcher do so at a time."""

    def __init__(self, db: DatabaseAccess) -> None:
        self._db = db
        self._queries: dict[str, tuple[Terms, FeedQuery]] = {}
        self._declared: object = None
        self._resting: TTLCache[int, bool] = TTLCache(100_000, deliveries.REST_SECS)

    def advance(self) -> bool:
        """Queues the next deliveries, and returns whether there is more to do at once.

        Cursors at the tip get a round of their own, so that those which are catching up never delay them.
        """
        return any([self._db.write(self._run_round, at_tip=True), self._db.write(self._run_round, at_tip=False)])

    def _run_round(self, connection: Connection, *, at_tip: bool) -> bool:
        """Advances either the cursors at the tip or all the others, in one transaction.

        Returns whether more remains.
        """
        with connection.transaction():
            if not scalar(connection, "select pg_try_advisory_xact_lock(%s, 0)", [Lock.WEBHOOK_QUEUE.value]):
                return False
            near_tip = (progress.read_progress(connection).last_ledger or 0) - SHARED_LEDGERS
            cursors = [
                _StoredCursor(row[0], row[1], row[2], row[3] and Cursor.parse(row[3]), *row[4:])
                for row in connection.execute(_SELECT_CURSORS, binary=True)
            ]
            if len(self._queries) > 2 * len(cursors):
                self._queries = {}
            cursors = [stored for stored in cursors if stored.is_live_after(near_tip) == at_tip]
            backlogged = deliveries.backlogged(connection, deliveries.MAX_PENDING) if cursors else set()
            cursors = [
                stored for stored in cursors if stored.subscription not in backlogged and stored.id not in self._resting
            ]
            random.shuffle(cursors)  # The deadline can cut a round short, so no cursor may always come last.
            deadline = float("inf") if at_tip else time.monotonic() + _CATCH_UP_SECS
            with self._db.blocking_reader() as reader:
                reader.max_scan_secs = _CATCH_UP_SECS
                return self._advance_cursors(connection, reader, cursors, deadline)

    def _advance_cursors(
        self, connection: Connection, reader: Reader, cursors: list[_StoredCursor], deadline: float
    ) -> bool:
        """Queues one page for each cursor until `deadline`, and stores the cursors. Returns whether more remains."""
        if self._declared != reader.tables():
            self._declared, self._queries = reader.tables(), {}
        has_more, new = False, []
        moved: dict[int, str | None] = {}
        finished: list[int] = []
        for stored in cursors:
            if time.monotonic() > deadline:
                has_more |= bool(moved or finished)
                break
            try:
                messages, cursor, cursor_has_more = self._read(connection, reader, stored)
            except _InterfacePendingError:
                continue
            except Exception as error:
                # Its table may have been dropped, for example. The cursor stays where it is and delays no other.
                if connection.closed or reader.connection.closed or isinstance(error, psycopg.IntegrityError):
                    raise
                self._resting[stored.id] = True
                _log.warning("The webhook %s is waiting: %s", stored.subscription, to_api_error(error))
                continue
            has_more |= cursor_has_more
            new += [(stored.subscription, event, msgspec.json.encode(body)) for event, body in messages]
            if stored.last and (cursor is None or cursor.ledger > stored.last):
                finished.append(stored.id)
            elif cursor != stored.cursor:
                moved[stored.id] = cursor and str(cursor)
            if len(new) >= _ROWS_PER_INSERT:
                deliveries.add(connection, new)
                new = []
        deliveries.add(connection, new)
        if moved:
            connection.execute(
                """update lumen.subscription_cursors as place set cursor = moved.cursor
                   from unnest(%b::int8[], %b::text[]) as moved (id, cursor) where place.id = moved.id""",
                [list(moved), list(moved.values())],
            )
        if finished:
            connection.execute("delete from lumen.subscription_cursors where id = any(%s)", [finished])
        return has_more

    def _read(
        self, connection: Connection, reader: Reader, stored: _StoredCursor
    ) -> tuple[list[Message], Cursor | None, bool]:
        """Returns a cursor's next messages, the cursor after them, and whether more follow."""
        if stored.terms not in self._queries:
            terms = Terms.model_validate_json(stored.terms)
            self._queries[stored.terms] = terms, terms.query(reader.tables())
        _, query = self._queries[stored.terms]
        cursor = stored.cursor
        if cursor is None:
            if (first := scalar(connection, _FIRST_LIVE, [stored.created_at])) is None:
                return [], None, False
            cursor = Cursor.before(first)
        messages, after, has_more = self._read_page(connection, reader, stored, cursor)
        if after and cursor.database == after.database and after.generation > cursor.generation:
            _replay_added_contracts(connection, reader, stored, cursor, after, query)
        return messages, after, has_more

    def _read_page(
        self, connection: Connection, reader: Reader, stored: _StoredCursor, cursor: Cursor
    ) -> tuple[list[Message], Cursor | None, bool]:
        """Turns the page after `cursor` into messages, and starts replays for any rewind.

        Returns the same as `_read`.
        """
        terms, query = self._queries[stored.terms]
        table, floor = query.filters[0].spec.name, pages.frontier_of(reader, query).retention_floor
        # Retention would drop the rows after a gap while the cursor waited at it, so such a cursor passes gaps.
        # If the gap is filled later, that is a rewind, and its rows are replayed.
        policy = GapPolicy.PASS_GAPS if stored.is_overtaken or cursor.ledger < floor else GapPolicy.PASS_HOLES
        try:
            page = pages.read(reader, query, cursor, stored.last or LAST_LEDGER, policy=policy)
        except CursorExpiredError:
            floor = pages.frontier_of(reader, query).retention_floor
            return (
                [_skipped_notice(table, MissingLedgers(Span(cursor.ledger, floor - 1), "pruned"))],
                cursor.moved_to(floor),
                True,
            )
        if (rewind := page.rewind) is None:
            skipped = [_skipped_notice(table, passed) for passed in page.skipped]
            return [*skipped, *self._messages(reader, terms, page)], page.cursor, page.has_more
        if rewind.is_reset:
            if stored.last:
                return [], None, False
            # If only the table was dropped, the chain goes on, and what a rebuild brings back is history.
            newer = rewinds.between(
                connection, cursor.generation, rewind.cursor_in_place.generation, [RewindTarget(EVENTS.name)]
            )
            is_new_chain = any(one.is_reset for one in newer)
            notices = [_notice("reset", table, span) for span in rewind.ledgers]
            return notices, None if is_new_chain else rewind.cursor_in_place, True
        _start_replays(connection, stored, rewind.cursor_in_place, rewind.ledgers)
        return [_notice("rewind", table, span) for span in rewind.ledgers], rewind.cursor_in_place, True

    def _messages(self, reader: Reader, terms: Terms, page: FeedResult) -> Iterator[Message]:
        """Yields the messages for a page's rows, in the form that the subscription's kind calls for."""
        for row in page.rows:
            if terms.kind == "event":
                yield "contract.event", pages.as_rest_event(row)
            elif terms.kind == "table":
                yield "table.row", row
            else:
                yield from self._upgrade_messages(reader, row)

    def _upgrade_messages(self, reader: Reader, event: Row) -> Iterator[Message]:
        """Yields a `contract.upgraded` message for the version that this `executable_update` event began."""
        contract, new_executable = event["contract_id"], str(msgspec.json.decode(event["decoded_topics"])[-1])
        versions = contract_versions.versions(reader.connection, contract)
        for index, version in enumerate(versions):
            if index and version.ledger == event["ledger"] and version.wasm_hash in new_executable:
                entry = history_entry(reader, versions, index)
                if (
                    entry["diff"] is None
                    and (datetime.now(UTC) - event["created_at"]).total_seconds() < _INTERFACE_WAIT_SECS
                ):
                    raise _InterfacePendingError
                yield "contract.upgraded", {"type": "contract.upgraded", "contract_id": contract, **entry}


def _start_replays(connection: Connection, stored: _StoredCursor, cursor: Cursor, ledgers: Ranges) -> None:
    """Adds a replay for each range in `ledgers`.

    A replay's origin is its own first ledger, so that a rewind of earlier ledgers reaches only the live cursor.
    """
    for first, last in ledgers:
        add_cursor(connection, stored.subscription, cursor.moved_to(first)._replace(origin=first), last)


def _replay_added_contracts(
    connection: Connection, reader: Reader, stored: _StoredCursor, before: Cursor, after: Cursor, query: FeedQuery
) -> None:
    """Replays the rows of contracts that were backfilled into ledgers after retention had dropped the other rows.

    `before` and `after` are the cursor before and after one read. Only the rewinds between them are considered.
    """
    (row_filter,) = query.filters
    search = before.generation, after.generation, (RewindTarget(row_filter.spec.name, RewindKind.PRUNED),)
    newer = reader.cached(("rewinds", search), lambda: rewinds.between(reader.connection, *search))
    added = Ranges((one.first, one.last) for one in newer if one.concerns(row_filter.search.contracts))
    _start_replays(connection, stored, after, added & Ranges([(before.origin, before.last_entered)]))


def _notice(kind: str, table: str, span: Span, reason: str | None = None) -> Message:
    notice = Notice(f"feed.{kind}", table, span.first, span.last, reason)
    return notice.type, notice


def _skipped_notice(table: str, passed: MissingLedgers) -> Message:
    return _notice("skipped", table, passed.ledgers, reason=passed.reason)
