"""Queues the warnings of `expiry` subscriptions. They follow the lifetimes in a plugin's latest table, not the feed.

A *lifetime* is the last ledger in which an entry is live. A *check* searches for the lifetimes that end in a window of
ledgers, which reaches from the ledger of the subscription's last check to `ledgers_ahead` past the newest one.

A warning is noted in `lumen.expiry_warnings` by the transaction that queues it, so a check can be repeated freely. Only
to save work does a dispatcher remember its last check, and search just for what has changed since.
"""

import logging
import random
import time
from dataclasses import dataclass, replace
from typing import NamedTuple
from uuid import UUID

import msgspec
import psycopg
from cachetools import TTLCache

from lumen_api.database_access import DatabaseAccess
from lumen_api.filters import Filter
from lumen_api.http.errors import to_api_error
from lumen_api.queries.plugin_reader import PluginReader
from lumen_api.reader import Reader
from lumen_api.webhooks import deliveries
from lumen_api.webhooks.terms import Terms
from lumen_etl.chain.ranges import FIRST_LEDGER, Ranges
from lumen_etl.plugin.api import BadRequestError, ExpirySource, ExpiryWindow, Paging, Row
from lumen_etl.plugin.api.parameters import MAX_LIMIT, checked_contract
from lumen_etl.store.access import api_keys
from lumen_etl.store.coverage import progress
from lumen_etl.store.postgres.database import Connection, Lock, scalar
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.store.snapshots.records import Snapshots, read_snapshots

_log = logging.getLogger(__name__)

EVENT = "entry.expiring"
_MAX_LAG_LEDGERS = 100  # An indexer that is further behind has not seen recent extensions, so warnings wait for it.
_ROUND_SECS = 0.05
_SELECT = f"""select id, terms::text, checked_ledger from lumen.subscriptions as subscription
              join lumen.expiry_checks on subscription_id = id
              where (active or auto_disabled_at is not null) and {api_keys.HAS_A_KEY}"""


class _Subscription(NamedTuple):
    id: UUID
    terms: str
    checked_ledger: int | None
    """The ledger of its last finished check. Every lifetime that ended before it has been dealt with."""


@dataclass
class _Check:
    """One check of one subscription, which can take several rounds."""

    terms: str
    window: ExpiryWindow
    searches: list[Row]
    """The parameters of the pages that are still to be read."""
    is_outdated: bool = False
    """Whether older ledgers or a snapshot came in since it began, so that the next check searches the whole window."""


def expiry_source(reader: Reader) -> ExpirySource:
    """Returns the first plugin's source of lifetimes, or raises BadRequestError if there is none."""
    for source in reader.extensions.of_kind(ExpirySource):
        return source
    raise BadRequestError("no installed plugin keeps lifetimes, which the kind `expiry` needs")


def check_terms(reader: Reader, terms: Terms) -> None:
    """Raises an `ApiError` unless the terms of an `expiry` subscription can match a lifetime."""
    for contract in terms.contracts:
        checked_contract(contract)
    spec = reader.tables().get(table := expiry_source(reader).table)
    if spec:
        Filter(spec, terms.filter or {})
    elif terms.filter:
        raise BadRequestError(f"filter: the table {table} does not exist until the first ledger is indexed")


def start(connection: Connection, subscription: UUID, ledger: int | None) -> None:
    """Makes a new subscription due for checks, of the lifetimes that end in `ledger` or later."""
    connection.execute("insert into lumen.expiry_checks values (%s, %s)", [subscription, ledger])


def newest_ledger(reader: Reader) -> int | None:
    """Returns the newest ledger whose lifetimes are indexed, or None if there is none."""
    return PluginReader(reader).newest_ledger(expiry_source(reader).table)


def gaps_since(reader: Reader, spec: TableSpec, terms: Terms, checked: int, newest: int) -> Ranges:
    """Returns the gaps since a subscription's last check. It waits for them, since they may hold extensions."""
    status = reader.status(spec)
    gaps = status.gaps & status.wanted_for(terms.contracts)
    return gaps & Ranges([(checked + 1, newest)])


class ExpiryQueuer:
    """Checks every `expiry` subscription at each new ledger. An advisory lock lets one dispatcher do so at a time."""

    def __init__(self, db: DatabaseAccess) -> None:
        self._db = db
        self._checks: dict[UUID, _Check] = {}
        self._stored: dict[tuple[str, str], Ranges] = {}
        """The table's coverage at the last round, by contract and version."""
        self._snapshots: Snapshots = {}
        """The table's snapshots at the last round."""
        self._resting: TTLCache[UUID, bool] = TTLCache(100_000, deliveries.REST_SECS)

    def advance(self) -> bool:
        """Queues the next warnings, and returns whether there is more to do at once."""
        try:
            return self._db.write(self._run_round)
        except BaseException:
            self._checks.clear()  # What this round found was not committed.
            raise

    def _run_round(self, connection: Connection) -> bool:
        if not self._db.extensions.of_kind(ExpirySource):
            return False
        with connection.transaction():
            if not scalar(connection, "select pg_try_advisory_xact_lock(%s, 1)", [Lock.WEBHOOK_QUEUE.value]):
                return False
            subscriptions = [_Subscription(*row) for row in connection.execute(_SELECT)]
            self._checks = {one.id: self._checks[one.id] for one in subscriptions if one.id in self._checks}
            if not subscriptions:
                return False
            backlogged = deliveries.backlogged(connection, deliveries.MAX_PENDING)
            due = [one for one in subscriptions if one.id not in backlogged and one.id not in self._resting]
            random.shuffle(due)  # The deadline can cut a round short, so no subscription may always come last.
            with self._db.blocking_reader() as reader:
                return self._check_all(connection, reader, due)

    def _check_all(self, connection: Connection, reader: Reader, subscriptions: list[_Subscription]) -> bool:
        """Works on the subscriptions' checks for one round. Returns whether any is unfinished."""
        spec, newest = reader.tables().get(expiry_source(reader).table), newest_ledger(reader)
        state = progress.read_progress(connection)
        if spec is None or newest is None or (state.chain_tip or 0) - newest > _MAX_LAG_LEDGERS:
            return False
        self._note_backfills(reader, spec)
        self._note_snapshots(reader, spec)
        followed_from = scalar(connection, "select followed_from from lumen.progress")
        deadline = time.monotonic() + _ROUND_SECS
        for subscription in subscriptions:
            checked = subscription.checked_ledger or newest
            if checked > max(newest, state.last_ledger or 0):  # The chain began again.
                connection.execute("delete from lumen.expiry_warnings where subscription_id = %s", [subscription.id])
                self._checks.pop(subscription.id, None)
                checked = newest
            # What expired before a follower first ran is history.
            first = max(checked, min(followed_from - 1, newest) if followed_from else newest)
            try:
                check = self._check_to_run(reader, spec, subscription, first, newest)
                while check and check.searches:
                    _queue(connection, subscription.id, check.window, first, _search(reader, spec, check))
                    if check.searches and time.monotonic() > deadline:
                        return True
            except Exception as error:
                # Its filter's column may have been dropped, for example. It delays no other subscription.
                if reader.connection.closed or isinstance(error, psycopg.IntegrityError) or _has_failed(connection):
                    raise
                self._checks.pop(subscription.id, None)
                self._resting[subscription.id] = True
                _log.warning("The webhook %s is waiting: %s", subscription.id, to_api_error(error))
                continue
            if check:
                _finish(connection, subscription.id, max(checked, check.window.ledger))
                if time.monotonic() > deadline or check.is_outdated or check.window.ledger < newest:
                    return True
        return False

    def _note_backfills(self, reader: Reader, spec: TableSpec) -> None:
        """Marks the checks as outdated whose ledgers have gained rows, which a search for recent changes would miss."""
        stored: dict[tuple[str, str], Ranges] = {}
        for entry in reader.status(spec).coverage.entries:
            key = entry.contract, entry.version
            stored[key] = stored.get(key, Ranges()) | entry.ledgers
        gained = Ranges.union(ledgers - self._stored.get(key, Ranges()) for key, ledgers in stored.items())
        self._stored = stored
        for check in self._checks.values() if gained else ():
            check.is_outdated |= bool(gained & Ranges([(FIRST_LEDGER, check.window.ledger)]))

    def _note_snapshots(self, reader: Reader, spec: TableSpec) -> None:
        """Marks every check as outdated after a snapshot, whose lifetimes can end anywhere in the window."""
        snapshots = read_snapshots(reader.connection, spec)
        if snapshots != self._snapshots:
            for check in self._checks.values():
                check.is_outdated = True
        self._snapshots = snapshots

    def _check_to_run(
        self, reader: Reader, spec: TableSpec, subscription: _Subscription, first: int, newest: int
    ) -> _Check | None:
        """Returns the subscription's unfinished check, or else a new one. Returns None if none is due."""
        last = self._checks.get(subscription.id)
        if last and last.terms != subscription.terms:
            last = None
        if last and last.searches:
            return last
        previous = replace(last.window, previous=None) if last and not last.is_outdated else None
        if first > newest or (previous and previous.ledger >= newest):
            return None
        terms = Terms.model_validate_json(subscription.terms)
        if gaps_since(reader, spec, terms, first, newest):
            return None
        window = ExpiryWindow(first, newest + (terms.ledgers_ahead or 0), newest, previous)
        source, plugin_reader = expiry_source(reader), PluginReader(reader)
        contracts: list[str | None] = [*terms.contracts] or [None]
        searches = [search for contract in contracts for search in source.searches(plugin_reader, contract, window)]
        check = self._checks[subscription.id] = _Check(subscription.terms, window, searches)
        return check


def _has_failed(connection: Connection) -> bool:
    return connection.info.transaction_status != psycopg.pq.TransactionStatus.INTRANS


def _search(reader: Reader, spec: TableSpec, check: _Check) -> list[Row]:
    """Reads the next page of a check, and returns the warnings for its rows."""
    source, plugin_reader, search = expiry_source(reader), PluginReader(reader), check.searches.pop()
    page = plugin_reader.page(source.table, Paging.model_validate(search | {"limit": MAX_LIMIT}))
    if page.next_cursor:
        check.searches.append(search | {"after": page.next_cursor})
    row_filter = Filter(spec, Terms.model_validate_json(check.terms).filter or {}, is_stored=True)
    warnings = (source.warning(plugin_reader, row, check.window) for row in page.rows if row_filter.matches(row))
    return list(filter(None, warnings))


def _queue(connection: Connection, subscription: UUID, window: ExpiryWindow, first: int, warnings: list[Row]) -> None:
    """Queues the warnings that the subscription has not had.

    Lifetimes that ended before the ledger `first` are left out. Another dispatcher has dealt with them since this check
    began, and their notes are gone.
    """
    by_lifetime = {(row["ledger_key_hash"], row["live_until_ledger"]): row for row in warnings}
    if not (lifetimes := [lifetime for lifetime in by_lifetime if lifetime[1] >= first]):
        return
    noted = connection.execute(
        """insert into lumen.expiry_warnings (subscription_id, ledger_key_hash, live_until_ledger)
           select %s, * from unnest(%s::text[], %s::int8[]) on conflict do nothing
           returning ledger_key_hash, live_until_ledger""",
        [subscription, *map(list, zip(*lifetimes, strict=True))],
    )
    bodies = [
        {"type": EVENT, **by_lifetime[key_hash, live_until]}
        | {"as_of_ledger": window.ledger, "ledgers_left": live_until - window.ledger}
        for key_hash, live_until in noted.fetchall()
    ]
    deliveries.add(connection, [(subscription, EVENT, msgspec.json.encode(body)) for body in bodies])


def _finish(connection: Connection, subscription: UUID, ledger: int) -> None:
    """Records a finished check, and deletes the notes of the lifetimes that no later window can include."""
    connection.execute(
        """with forgotten as (delete from lumen.expiry_warnings
                              where subscription_id = %(id)s and live_until_ledger < %(ledger)s)
           update lumen.expiry_checks set checked_ledger = %(ledger)s where subscription_id = %(id)s""",
        {"id": subscription, "ledger": ledger},
    )
