"""Reads the values that a latest table's keys had at any ledger, and claims only what coverage proves.

A latest table has the newest row for each key, and its append table has the earlier ones. Coverage is the record of
which ledgers a table holds. A value is known at a ledger only if no ledger is missing between its change and there.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import dropwhile
from operator import itemgetter
from typing import Any

import msgspec

from lumen_api.filters import Filter
from lumen_api.queries import latest, tables
from lumen_api.queries.completeness import first_possible_ledger, latest_coverage, optional_rows_of
from lumen_api.queries.layouts import layout_of
from lumen_api.queries.lookups import check_parameters
from lumen_api.queries.snapshots import SNAPSHOT_HINT, TableSnapshots
from lumen_api.reader import Reader
from lumen_etl.chain.ranges import FIRST_LEDGER, Ranges, Span
from lumen_etl.plugin.api import (
    AsOfPaging,
    BadRequestError,
    KeyRules,
    ListCoverage,
    Listing,
    NotFoundError,
    NotIndexedError,
    Party,
    Row,
)
from lumen_etl.plugin.api.page_cursors import FirstPage, KeyCursor, format_cursor
from lumen_etl.store.coverage.scope import EVERY_CONTRACT
from lumen_etl.store.read.fetching import MAX_PAGE_BYTES
from lumen_etl.store.read.key_paging import KeyPager, SortOrder
from lumen_etl.store.read.paging import SCAN_SECS
from lumen_etl.store.read.selection import Selection
from lumen_etl.store.schema.tables import TableSpec

_MAX_NEWEST_KEYS = 10


class KeyHistory:
    """Implements `lumen_etl.plugin.api.History`, which documents each public method."""

    def __init__(self, reader: Reader, latest_table: TableSpec, append_table: TableSpec, rules: KeyRules) -> None:
        self._reader, self._latest, self._append, self._rules = reader, latest_table, append_table, rules
        self._layout = layout_of(reader, latest_table, "created_at")
        self._snapshots = TableSnapshots(reader, latest_table)

    def newest(self, contract: str, **equal: str) -> list[Row]:
        check_parameters(equal.values())
        # Coverage is read and cached before the rows, so that it never claims more than they hold.
        self._reader.watched(self._latest, contract)
        selection = _with_equal(Selection(self._latest, contract), equal)
        pager = KeyPager(self._reader.connection, selection, SortOrder(), with_instances=False)
        rows = self._layout.rows(pager.page(self._layout.sql, limit=_MAX_NEWEST_KEYS, may_stop_early=False).rows)
        return sorted(rows, key=itemgetter(self._latest.id_column), reverse=True)

    def versions(self, newest: Row, limit: int, ledger: int | None) -> list[Row]:
        """Returns up to `limit` values that one key has had, newest first, as of `ledger` if that is given.

        `newest` is the key's row in the latest table. Older values come from the append table, one for each ledger,
        and from the table's snapshot.
        """
        rows, contract = self._changes(newest, limit, ledger), newest["contract_id"]
        checkpoint = self._snapshots.checkpoint(contract)
        if checkpoint is None or (rows and rows[-1]["ledger"] > checkpoint and len(rows) == limit):
            return rows
        if limit == 1 and rows and rows[0] is newest:
            return rows
        last = newest["ledger"] - 1 if ledger is None else min(newest["ledger"] - 1, ledger)
        # A change that retention has dropped may have come after a seed.
        after = max((span.last for span in self._pruned(contract, last)), default=0)
        found = self._snapshots.displaced_seeds(self._layout, {"contract_id": contract, **self._identity(newest)})
        seeds = {row["ledger"]: row for row in found if after <= row["ledger"] <= last}
        rows = sorted(({row["ledger"]: row for row in rows} | seeds).values(), key=itemgetter("ledger"), reverse=True)

        def is_overruled(row: Row) -> bool:
            is_change = row is not newest and row["ledger"] not in seeds
            return is_change and self._snapshots.is_superseded(contract, row["ledger"])

        # From the checkpoint on, the snapshot tells the key's value, or that it had none.
        return list(dropwhile(is_overruled, rows) if ledger and ledger >= checkpoint else rows)[:limit]

    def _changes(self, newest: Row, limit: int, ledger: int | None) -> list[Row]:
        """Returns what `versions` does, from the key's newest row and the append table alone."""
        rows = [newest] if ledger is None or newest["ledger"] <= ledger else []
        below = newest["ledger"] if ledger is None else min(newest["ledger"], ledger + 1)
        while len(rows) < limit:
            selection = _with_equal(Selection(self._append, newest["contract_id"]), self._identity(newest))
            selection.narrow(None, below - 1)
            needed = limit - len(rows)
            page = self._reader.pager.page(selection, self._layout.sql, limit=needed, may_stop_early=False)
            changes = self._layout.rows(page.rows)
            for change in changes:
                if change["ledger"] < below:  # Only the last change of each ledger counts.
                    rows.append(change)
                    below = change["ledger"]
            if len(changes) < needed:
                break
        return rows

    def valid_at(self, contract: str, seen_at: int | None, ledger: int | None, what: str) -> int:
        """Returns the ledger at which a value that last changed at `seen_at` is known to hold: `ledger`, or the
        newest.

        It raises if there is no value, or if unindexed ledgers could hide a later change. `what` names the value in
        that error.
        """
        return self._valid_at(contract, seen_at, ledger, what, is_optional=False)

    def _valid_at(self, contract: str, seen_at: int | None, ledger: int | None, what: str, *, is_optional: bool) -> int:
        """Does the work of `valid_at`. `is_optional` says that the key's rows come from an optional input."""
        unseen = self._reader.without_optional_inputs(self._latest, contract) if is_optional else Ranges()
        if seen_at is None:
            if ledger is None:
                hint = f". {SNAPSHOT_HINT}" if self._snapshots.would_help(contract) else ""
                raise NotFoundError(f"no {what} is indexed{hint}")
            first = FIRST_LEDGER if is_optional else first_possible_ledger(self._reader, self._latest, contract)
            # Having no row means having no value only if every change up to that ledger is held.
            needed = self._snapshots.ledgers_needed(
                contract, first, ledger, may_skip=not self._pruned(contract, ledger)
            )
            if not needed - (self._reader.covered(self._latest, contract) - unseen):
                raise NotFoundError(f"there was no {what} at ledger {ledger}")
            raise _not_indexed(ledger, "no earlier change is indexed")
        if (checkpoint := self._snapshots.checkpoint(contract)) and (ledger is None or ledger >= checkpoint):
            seen_at = max(seen_at, checkpoint)
        following = (self._reader.watched(self._latest, contract) - unseen).span_of(seen_at + 1)
        known_until = following.last if following else seen_at
        if ledger is not None and ledger > known_until:
            raise _not_indexed(ledger, f"ledgers {known_until + 1} to {ledger} are not all indexed")
        return known_until if ledger is None else ledger

    def coverage(self, contract: str, first: int, last: int) -> ListCoverage:
        return self._reader.list_coverage(self._append.name, contract, Span(first, last), bounded_below=True)

    def page(
        self,
        paging: AsOfPaging,
        *,
        contract: str | None = None,
        party: Party | None = None,
        recent_first: bool = False,
        annotate: Callable[[Row], Row] | None = None,
    ) -> Listing:
        """Returns a page of the keys' values. With `recent_first`, a default first page has the latest changes."""
        row_filter = tables.filter_of(self._latest, contract, paging, party)
        if not recent_first or any((paging.sort, paging.order, paging.after, paging.offset, paging.ledger)):
            return self._page_of_values(row_filter, paging, annotate)
        listing = self._page_of_values(row_filter, paging.model_copy(update={"sort": "ledger"}), annotate)
        return replace(listing, next_cursor=listing.next_cursor and self._cursor_after_first_page(listing.rows))

    def _page_of_values(self, row_filter: Filter, paging: AsOfPaging, annotate: Callable[[Row], Row] | None) -> Listing:
        """Reads a page of the latest table, and replaces each row by the key's row at the ledger asked for."""
        ledger, keys = paging.ledger, self._page_of_keys(row_filter, paging)
        first_page = paging.after.first_page if isinstance(paging.after, KeyCursor) else None
        optional = optional_rows_of(self._reader, self._latest)
        rows: list[Row] = []
        unknown: list[tuple[Row, NotIndexedError]] = []
        next_cursor, deadline, bytes_left = keys.next_cursor, time.monotonic() + SCAN_SECS, MAX_PAGE_BYTES
        for index, newest in enumerate(keys.rows):
            # Each key needs a search of its history, so the page ends early when it runs out of time or room.
            if index and ledger is not None and (bytes_left < 0 or time.monotonic() > deadline):
                next_cursor = keys.cursors()[index - 1]
                break
            if first_page and self._was_on(first_page, newest):
                continue
            row = next(iter(self.versions(newest, 1, ledger)), None)
            seen_at, is_optional = row["ledger"] if row else None, bool(optional and optional.is_optional(newest))
            try:
                as_of = self._valid_at(newest["contract_id"], seen_at, ledger, "value", is_optional=is_optional)
            except NotIndexedError as error:
                unknown.append(({"contract_id": newest["contract_id"], **self._identity(newest)}, error))
                continue
            except NotFoundError:
                continue
            if row and not self._rules.is_deletion(row) and row_filter.matches(row):
                rows.append(row | {"as_of_ledger": as_of} | (annotate(row) if annotate else {}))
                bytes_left -= sum(len(value) for value in row.values() if isinstance(value, msgspec.Raw))
        if unknown and not rows and not next_cursor and not paging.after:
            raise unknown[0][1]
        coverage = replace(keys.coverage, is_complete=keys.coverage.is_complete and not unknown)
        return Listing(rows, next_cursor, coverage, {"not_indexed": [key for key, _ in unknown]})

    def _page_of_keys(self, row_filter: Filter, paging: AsOfPaging) -> Listing:
        """Returns the newest rows of a page of the keys that may match at the ledger asked for."""
        if paging.ledger is None:
            selection = self._select_present_keys(row_filter)
        elif paging.sort not in (None, "key") or paging.offset:
            raise BadRequestError("a list as of a ledger goes by key, and takes neither `sort` nor `offset`")
        else:
            selection = self._select_keys_as_of(row_filter, paging.ledger)
        since = row_filter.selection(self._reader.connection).span.first if row_filter.bounds else 0
        coverage = latest_coverage(self._reader, row_filter, since=since, as_of=paging.ledger)
        return latest.page(self._reader, selection, paging, self._layout, coverage)

    def _select_present_keys(self, row_filter: Filter) -> Selection:
        selection = row_filter.selection(self._reader.connection)
        for pattern in self._rules.deleted_when:
            matches = " and ".join(f'"{column}" = %s' for column in pattern)
            selection.require(f"({matches}) is not true", *pattern.values())
        return selection

    def _select_keys_as_of(self, row_filter: Filter, ledger: int) -> Selection:
        """Selects by the columns that never change, since a key's newest row says nothing else of its earlier ones."""
        if contracts := row_filter.search.contracts:
            held = Ranges.union(self._reader.watched(self._latest, contract) for contract in contracts)
        else:
            held = self._reader.status(self._latest).coverage.stored_for_any
        if not held.span_of(ledger) and ledger not in map(self._snapshots.checkpoint, contracts or [EVERY_CONTRACT]):
            raise NotIndexedError(f"ledger {ledger} is not indexed with state; backfill it")
        return row_filter.selection_by({*self._latest.key, *self._rules.constant})

    def _cursor_after_first_page(self, rows: Sequence[Row]) -> str:
        """Returns a cursor that starts the list by key, and leaves out these most recently changed keys."""
        first_page = None
        if rows:
            stored_at = max(row["created_at"] for row in rows)
            first_page = FirstPage(rows[-1][self._latest.id_column], rows[0]["ledger"], stored_at)
        return format_cursor(KeyCursor(SortOrder(), (), first_page))

    def _was_on(self, first_page: FirstPage, newest: Row) -> bool:
        """Returns whether the first page had this key, going by the row that the key had when that page was read."""
        return any(
            row[self._latest.id_column] >= first_page.oldest_id and row["created_at"] <= first_page.stored_at
            for row in self.versions(newest, 1, first_page.newest_ledger)
        )

    def _pruned(self, contract: str, last: int) -> Ranges:
        """Returns the ledgers up to `last` that went into the table, and whose rows retention has dropped."""
        watched, held = self._reader.watched(self._latest, contract), self._reader.covered(self._latest, contract)
        return (watched - held) & Ranges([(0, last)])

    def _identity(self, row: Row) -> Row:
        return {column: row[column] for column in self._rules.identity}


def _with_equal(selection: Selection, values: Mapping[str, Any]) -> Selection:
    for column, value in values.items():
        selection.require_equal(column, value)
    return selection


def _not_indexed(ledger: int, missing: str) -> NotIndexedError:
    return NotIndexedError(f"the value at ledger {ledger} is not known: {missing} with state; backfill them")
