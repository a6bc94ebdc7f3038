"""Turns the feed into deliveries. They commit with the cursor that passed them, so none is lost or queued twice."""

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
from lumen_api.http.errors import CursorExpiredError, explained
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
from lumen_etl.store.interfaces import contract_versions
from lumen_etl.store.postgres.database import Connection, Lock, scalar
from lumen_etl.store.schema.tables import EVENTS

_log = logging.getLogger(__name__)

MAX_PENDING = 20_000  # Beyond it a subscription keeps its place and waits, so a dead endpoint fills no disk.
_CATCH_UP_SECS = 0.05
_ROWS_PER_INSERT = 5_000
_SPEC_WAIT_SECS = _REST_SECS = 30
_PLACES = f"""select place.id, own.id, terms::text, cursor, to_ledger, created_at, overtaken_at is not null
              from lumen.subscriptions as own join lumen.subscription_cursors as place on subscription_id = own.id
              where (active or auto_disabled_at is not null) and {api_keys.HAS_A_KEY}"""
_FIRST_LIVE = """select least(followed_from, (select sequence from lumen.ledgers
                                              where closed_at between %s and now() order by closed_at limit 1))
                 from lumen.progress"""

Message = tuple[str, Row | Notice]  # Its event header, and its body.


class _Place(NamedTuple):
    id: int
    subscription: UUID
    terms: str
    cursor: Cursor | None
    last: int | None
    created_at: datetime
    is_overtaken: bool
    """Retention is waiting for it."""


class _TooSoonError(Exception):
    """What a message needs is about to be fetched."""


class Queuer:
    def __init__(self, db: DatabaseAccess) -> None:
        self._db = db
        self._queries: dict[str, tuple[Terms, FeedQuery]] = {}
        self._declared: object = None
        self._resting: TTLCache[int, bool] = TTLCache(100_000, _REST_SECS)

    def advance(self) -> bool:
        """Whether there is more to do at once. Subscriptions that are behind never hold up those at the tip."""
        return any([self._db.write(self._round, at_tip=True), self._db.write(self._round, at_tip=False)])

    def _round(self, connection: Connection, *, at_tip: bool) -> bool:
        with connection.transaction():
            if not scalar(connection, "select pg_try_advisory_xact_lock(%s, 0)", [Lock.WEBHOOK_QUEUE.value]):
                return False
            near = (progress.read_progress(connection).last_ledger or 0) - SHARED_LEDGERS
            places = [
                _Place(row[0], row[1], row[2], row[3] and Cursor.parse(row[3]), *row[4:])
                for row in connection.execute(_PLACES, binary=True)
            ]
            if len(self._queries) > 2 * len(places):
                self._queries = {}
            places = [p for p in places if (not p.last and (not p.cursor or p.cursor.ledger > near)) == at_tip]
            full = deliveries.backlogged(connection, MAX_PENDING) if places else set()
            random.shuffle(
                places := [
                    place for place in places if place.subscription not in full and place.id not in self._resting
                ]
            )
            deadline = float("inf") if at_tip else time.monotonic() + _CATCH_UP_SECS
            with self._db.blocking_reader() as reader:
                reader.max_scan_secs = _CATCH_UP_SECS
                return self._move(connection, reader, places, deadline)

    def _move(self, connection: Connection, reader: Reader, places: list[_Place], deadline: float) -> bool:
        if self._declared != reader.tables():
            self._declared, self._queries = reader.tables(), {}
        has_more, new = False, []
        moved: dict[int, str | None] = {}
        finished: list[int] = []
        for place in places:
            if time.monotonic() > deadline:
                has_more |= bool(moved or finished)
                break
            try:
                messages, cursor, goes_on = self._read(connection, reader, place)
            except _TooSoonError:
                continue
            except Exception as error:  # Its table may have gone, say. It keeps its place, and holds up no other.
                if connection.closed or reader.connection.closed or isinstance(error, psycopg.IntegrityError):
                    raise
                self._resting[place.id] = True
                _log.warning("The webhook %s is waiting: %s", place.subscription, explained(error))
                continue
            has_more |= goes_on
            new += [(place.subscription, event, msgspec.json.encode(body)) for event, body in messages]
            if place.last and (cursor is None or cursor.ledger > place.last):
                finished.append(place.id)
            elif cursor != place.cursor:
                moved[place.id] = cursor and str(cursor)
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

    def _read(self, connection: Connection, reader: Reader, place: _Place) -> tuple[list[Message], Cursor | None, bool]:
        """The messages, the cursor after them, and whether more follow."""
        if place.terms not in self._queries:
            terms = Terms.model_validate_json(place.terms)
            self._queries[place.terms] = terms, terms.query(reader.tables())
        _, query = self._queries[place.terms]
        cursor = place.cursor
        if cursor is None:
            if (first := scalar(connection, _FIRST_LIVE, [place.created_at])) is None:
                return [], None, False
            cursor = Cursor.before(first)
        messages, after, has_more = self._read_page(connection, reader, place, cursor)
        if after and cursor.database == after.database and after.generation > cursor.generation:
            _replay_added_contracts(connection, reader, place, cursor, after, query)
        return messages, after, has_more

    def _read_page(
        self, connection: Connection, reader: Reader, place: _Place, cursor: Cursor
    ) -> tuple[list[Message], Cursor | None, bool]:
        terms, query = self._queries[place.terms]
        table, floor = query.filters[0].spec.name, pages.frontier_of(reader, query).retention_floor
        # Waiting at a gap under retention would lose the rows after it. If it is filled, a rewind brings its own.
        policy = GapPolicy.PASS_GAPS if place.is_overtaken or cursor.ledger < floor else GapPolicy.PASS_HOLES
        try:
            page = pages.read(reader, query, cursor, place.last or LAST_LEDGER, policy=policy)
        except CursorExpiredError:
            floor = pages.frontier_of(reader, query).retention_floor
            return (
                [_skipped(table, MissingLedgers(Span(cursor.ledger, floor - 1), "pruned"))],
                cursor.moved_to(floor),
                True,
            )
        if (rewind := page.rewind) is None:
            skipped = [_skipped(table, passed) for passed in page.skipped]
            return [*skipped, *self._messages(reader, terms, page)], page.cursor, page.has_more
        if rewind.is_reset:
            if place.last:
                return [], None, False
            # If only the table was dropped, the chain goes on, and what a rebuild brings back is history.
            since = rewinds.between(connection, cursor.generation, rewind.kept.generation, [EVENTS.name])
            is_new_chain = any(one.is_reset for one in since)
            notices = [_notice("reset", table, span) for span in rewind.ledgers]
            return notices, None if is_new_chain else rewind.kept, True
        _replay(connection, place, rewind.kept, rewind.ledgers)
        return [_notice("rewind", table, span) for span in rewind.ledgers], rewind.kept, True

    def _messages(self, reader: Reader, terms: Terms, page: FeedResult) -> Iterator[Message]:
        for row in page.rows:
            if terms.kind == "event":
                yield "contract.event", pages.as_rest_event(row)
            elif terms.kind == "table":
                yield "table.row", row
            else:
                yield from self._upgrades(reader, row)

    def _upgrades(self, reader: Reader, event: Row) -> Iterator[Message]:
        contract, code = event["contract_id"], str(msgspec.json.decode(event["decoded_topics"])[-1])
        known = contract_versions.versions(reader.connection, contract)
        for place, version in enumerate(known):
            if place and version.ledger == event["ledger"] and version.wasm_hash in code:
                entry = history_entry(reader, known, place)
                if (
                    entry["diff"] is None
                    and (datetime.now(UTC) - event["created_at"]).total_seconds() < _SPEC_WAIT_SECS
                ):
                    raise _TooSoonError
                yield "contract.upgraded", {"type": "contract.upgraded", "contract_id": contract, **entry}


def _replay(connection: Connection, place: _Place, cursor: Cursor, ledgers: Ranges) -> None:
    """Each replay starts its own reading, so that rewinds of earlier ledgers reach only the live cursor."""
    for first, last in ledgers:
        add_cursor(connection, place.subscription, cursor.moved_to(first)._replace(origin=first), last)


def _replay_added_contracts(
    connection: Connection, reader: Reader, place: _Place, before: Cursor, after: Cursor, query: FeedQuery
) -> None:
    """Sends the rows of contracts that were backfilled into ledgers after retention had dropped the others'."""
    (own,) = query.filters
    asked = before.generation, after.generation, (rewinds.of_pruned(own.spec.name),)
    since = reader.cached(("rewinds", asked), lambda: rewinds.between(reader.connection, *asked))
    added = Ranges((one.first, one.last) for one in since if one.concerns(own.search.contracts))
    _replay(connection, place, after, added & Ranges([(before.origin, before.last_entered)]))


def _notice(kind: str, table: str, span: Span, reason: str | None = None) -> Message:
    notice = Notice(f"feed.{kind}", table, span.first, span.last, reason)
    return notice.type, notice


def _skipped(table: str, passed: MissingLedgers) -> Message:
    return _notice("skipped", table, passed.ledgers, reason=passed.reason)
