"""Instance state, storage entries, balances and tokens."""

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any

import msgspec

from lumen_api.filters import Filter
from lumen_api.http.errors import BadRequestError, NotFoundError, NotIndexedError
from lumen_api.http.page_cursors import FirstPage, KeyCursor, format_cursor
from lumen_api.http.parameters import AsOf, Limit, Paging, Parameters, clamped
from lumen_api.http.replies import Listing, Row
from lumen_api.queries import latest, tables
from lumen_api.queries.archival import Archival
from lumen_api.queries.completeness import latest_extent
from lumen_api.queries.history import History, not_indexed, vanished
from lumen_api.reader import Reader
from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.store.coverage.records import ALL_LEDGERS
from lumen_etl.store.interfaces import specs
from lumen_etl.store.read.fetching import MAX_PAGE_BYTES
from lumen_etl.store.read.key_paging import SortOrder
from lumen_etl.store.read.paging import SCAN_SECS
from lumen_etl.store.read.selection import Selection

_LEFT_OUT = "A G account's XLM and classic assets are not in contract storage, so they are not listed."
_BALANCE_FIELDS = ("contract_id", "holder", "amount", "authorized", "ledger", "as_of_ledger", "archived")
_TOKEN_FIELDS = ("name", "symbol", "decimals", "asset")


class StateFilters(Parameters):
    limit: Annotated[int, clamped(200)] = 1
    ledger: AsOf = None


class EntryFilters(Parameters):
    limit: Annotated[int, clamped(500)] = 1
    ledger: AsOf = None


class ValuePaging(Paging):
    limit: Limit = 100
    ledger: AsOf = None


def _history(reader: Reader, name: str) -> History:
    if name not in reader.tables():
        raise NotFoundError("no storage has been indexed")
    return History(reader, reader.tables()[name])


def _claim(history: History, contract: str, versions: Sequence[Row], ledger: int | None, what: str) -> int:
    """The ledger that the first of `versions` is known to hold at."""
    if not versions:
        if ledger is None or history.is_whole(contract, ledger):
            raise NotFoundError(
                f"no {what} is indexed" if ledger is None else f"there was no {what} at ledger {ledger}"
            )
        raise not_indexed(ledger)
    known_until = history.known_until(contract, versions[0].get("read_at_ledger") or versions[0]["ledger"])
    if ledger is not None and ledger > known_until:
        raise not_indexed(ledger, known_until)
    return known_until if ledger is None else ledger


def _version(row: Row, field: str) -> Row:
    return {"ledger": row["ledger"], field: row[field], "captured_at": row["created_at"], **vanished(row)}


def _versions_listed(
    reader: Reader, history: History, contract: str, rows: list[Row], as_of: int, body: Row
) -> Listing:
    extent = reader.list_coverage(history.changes.name, contract, Span(rows[-1]["ledger"], as_of), bounded_below=True)
    return Listing(rows, None, extent, {"contract_id": contract, **body, "count": len(rows), "as_of_ledger": as_of})


def state(reader: Reader, contract: str, filters: StateFilters) -> Listing:
    history, ledger = _history(reader, "contract_state_latest"), filters.ledger
    reader.watched(history.latest, contract)
    newest = history.newest(contract, {})
    rows = [row for own in newest for row in history.versions(own, {}, filters.limit, ledger)]
    by_ledger = {row["ledger"]: row for row in rows}
    read = specs.read_instances(reader.connection, [contract]).get(contract)
    if read and ledger and newest and read.read_ledger < ledger < newest[0]["ledger"]:
        # Retention keeps only the newest change, and may have dropped others since the reading.
        read = read if reader.covered(history.changes, contract).span_of(read.read_ledger + 1) else None
    if read and read.modified_ledger <= (ledger or ALL_LEDGERS.last):
        for row in read.plugin_rows.get("contract_state", ()):
            by_ledger.setdefault(
                read.modified_ledger, row | {"ledger": read.modified_ledger, "created_at": read.read_at}
            )
            by_ledger[read.modified_ledger]["read_at_ledger"] = read.read_ledger
    rows = [by_ledger[changed] for changed in sorted(by_ledger, reverse=True)[: filters.limit]]
    as_of = _claim(history, contract, rows, ledger, "state of this contract")
    return _versions_listed(reader, history, contract, [_version(row, "storage") for row in rows], as_of, {})


def entry(reader: Reader, contract: str, key_hash: str, filters: EntryFilters) -> Listing:
    history, key_hash = _history(reader, "contract_data_latest"), key_hash.lower()
    reader.watched(history.latest, contract)
    found = []
    if re.fullmatch("[0-9a-f]{64}", key_hash):
        found = history.newest(contract, {"key_hash": key_hash}) or history.newest(
            contract, {"ledger_key_hash": key_hash}
        )
    rows = history.versions(found[0], _identity(found[0]), filters.limit, filters.ledger) if found else []
    as_of = _claim(history, contract, rows, filters.ledger, "such entry")
    return _versions_listed(reader, history, contract, [_version(row, "value") for row in rows], as_of, _key(found[0]))


def _key(row: Row) -> Row:
    return {name: row[name] for name in ("key_hash", "ledger_key_hash", "key", "durability", "label")}


def _identity(row: Row) -> Row:
    return {name: row[name] for name in ("ledger_key_hash", "holder") if name in row}


def _values(
    reader: Reader, history: History, own: Filter, paging: ValuePaging, more: Callable[[Row], Row] = lambda row: {}
) -> Listing:
    """A page of keys, each with its value at the ledger asked for. Those whose value there is not known are named
    in `not_indexed`. `more` gives further fields of a row."""
    ledger = paging.ledger
    selection = _present_keys(reader, own) if ledger is None else _keys_as_of(reader, history, own, paging, ledger)
    since = own.selection(reader.connection).span.first if own.bounds else 0
    extent = latest_extent(reader, history.latest, selection.contracts, since=since, as_of=ledger)
    listing = latest.page(reader, selection, paging, history.layout, extent)
    rows, unknown, next_cursor, deadline = [], [], listing.next_cursor, time.monotonic() + SCAN_SECS
    room = MAX_PAGE_BYTES
    for number, newest in enumerate(listing.rows):
        if number and ledger is not None and (room < 0 or time.monotonic() > deadline):
            next_cursor = listing.cursors()[number - 1]  # Each key is a search of its history, so the page ends here.
            break
        if isinstance(paging.after, KeyCursor) and _was_on(paging.after.first_page, history, newest):
            continue
        try:
            versions = history.versions(newest, _identity(newest), 1, ledger)
            as_of = _claim(history, newest["contract_id"], versions, ledger, "value")
        except NotIndexedError as error:
            unknown.append(({"contract_id": newest["contract_id"], **_identity(newest)}, error))
        except NotFoundError:
            continue
        else:
            if "deleted" not in vanished(versions[0]) and own.matches(versions[0]):
                rows.append(versions[0] | {"as_of_ledger": as_of} | more(versions[0]))
                room -= sum(len(value) for value in versions[0].values() if isinstance(value, msgspec.Raw))
    if unknown and not rows and not next_cursor and not paging.after:
        raise unknown[0][1]
    extent = replace(extent, is_complete=extent.is_complete and not unknown)
    return Listing(rows, next_cursor, extent, {"not_indexed": [key for key, _ in unknown]})


def _was_on(first_page: FirstPage | None, history: History, newest: Row) -> bool:
    if first_page is None:
        return False
    then = history.versions(newest, _identity(newest), 1, first_page.newest_ledger)
    return any(row["change_id"] >= first_page.oldest_id and row["created_at"] <= first_page.stored_at for row in then)


def _after_newest(rows: Sequence[Row]) -> str:
    """The cursor after a first page of the newest keys."""
    first_page = None
    if rows:
        first_page = FirstPage(rows[-1]["change_id"], rows[0]["ledger"], max(row["created_at"] for row in rows))
    return format_cursor(KeyCursor(SortOrder(), (), first_page))


def _present_keys(reader: Reader, own: Filter) -> Selection:
    selection = own.selection(reader.connection)
    selection.require("change_type <> 'removed'")
    if "durability" in own.spec.key:
        selection.require("(change_type, durability) <> ('evicted', 'temporary')")
    return selection


def _keys_as_of(reader: Reader, history: History, own: Filter, paging: ValuePaging, ledger: int) -> Selection:
    """A key's newest row says nothing of its earlier value, so only what a key keeps for good can narrow them."""
    if paging.sort not in (None, "key") or paging.offset:
        raise BadRequestError("a list as of a ledger goes by key, and takes neither `sort` nor `offset`")
    if contracts := own.search.contracts:
        held = Ranges.union(reader.watched(history.latest, contract) for contract in contracts)
    else:
        held = reader.status(history.latest).coverage.held_for_any
    if not held.span_of(ledger):
        raise NotIndexedError(f"ledger {ledger} is not indexed with state; backfill it")
    return own.selection_by({*history.latest.key, "label", "key", "ledger_key_hash"})


def data(reader: Reader, contract: str, paging: ValuePaging) -> Listing:
    """Lumenqraph gives the newest keys and has no second page. So the first page does too, and the rest go by key."""
    history = _history(reader, "contract_data_latest")
    own = tables.filter_of(history.latest, contract, paging)
    if any((paging.sort, paging.order, paging.after, paging.offset, paging.ledger)):
        listing = _values(reader, history, own, paging)
    else:
        listing = _values(reader, history, own, paging.model_copy(update={"sort": "ledger"}))
        listing = replace(listing, next_cursor=listing.next_cursor and _after_newest(listing.rows))
    if not listing.rows and not listing.next_cursor and not paging.after:
        matching = " that matches these filters" if paging.model_extra else ""
        raise NotFoundError(f"no storage entry of this contract{matching} is indexed")
    rows = [_key(row) | _version(row, "value") | {"as_of_ledger": row["as_of_ledger"]} for row in listing.rows]
    return replace(listing, rows=rows, extra={"contract_id": contract, "count": len(rows), **listing.extra})


def balances(reader: Reader, contract: str | None, holder: str | None, paging: ValuePaging) -> Listing:
    left_out = {"left_out": None if holder and not holder.startswith("G") else _LEFT_OUT}
    if "balances" not in reader.tables():
        return replace(tables.NOTHING, extra={"not_indexed": [], **left_out})
    history = _history(reader, "balances")
    own = tables.filter_of(history.latest, contract, paging, (["holder"], holder) if holder else None)
    listing = _values(reader, history, own, paging, Archival(reader, history.changes, paging.ledger).of)
    known = tokens(reader, {row["contract_id"] for row in listing.rows})
    rows = [
        {name: row[name] for name in _BALANCE_FIELDS}
        | {name: known.get(row["contract_id"], {}).get(name) for name in _TOKEN_FIELDS[1:]}
        for row in listing.rows
    ]
    return replace(listing, rows=rows, extra=listing.extra | left_out)


def tokens(reader: Reader, contracts: set[str]) -> dict[str, Row]:
    """From the `tokens` table or from an instance read over RPC, whichever is newer."""
    found: dict[str, dict[str, Any]] = {}
    if "tokens" in reader.tables() and contracts:
        fields = ("contract_id", "ledger", *_TOKEN_FIELDS)
        query = f"select {', '.join(fields)} from lumen_rows.tokens where contract_id = any(%s)"
        found = {
            row[0]: dict(zip(fields, row, strict=True)) for row in reader.connection.execute(query, [list(contracts)])
        }
    for contract, read in specs.read_instances(reader.connection, contracts).items():
        if read.modified_ledger > found.get(contract, {}).get("ledger", 0):
            for row in read.plugin_rows.get("tokens", ()):
                found[contract] = row | {"ledger": read.modified_ledger}
    return {contract: row | {"verified": row["asset"] is not None} for contract, row in found.items()}


def token(reader: Reader, contract: str) -> Row:
    if contract not in (found := tokens(reader, {contract})):
        raise NotFoundError("no token is known at this address")
    return found[contract]
