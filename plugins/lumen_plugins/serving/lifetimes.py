"""Serves the table `lifetimes`, and finds the lifetimes that `expiry` webhooks warn of.

A *lifetime* is the last ledger in which a storage entry or a WASM module is live. Many contracts can run one module, so
its row has no contract, and is found by the hash of its key.
"""

import hashlib
from dataclasses import replace
from operator import itemgetter

from lumen_etl.plugin.api import (
    ApiExtension,
    BadRequestError,
    ContractId,
    ExpirySource,
    ExpiryWindow,
    FilterRules,
    GraphQLField,
    KeyRules,
    ListCoverage,
    Listing,
    Paging,
    Row,
    TableReader,
    TextFormat,
    route,
    tool,
)
from lumen_plugins.serving import formats, shapes

_TABLE = "lifetimes"
_CONTRACT_CODE = (7).to_bytes(4)  # The type with which a WASM module's LedgerKey starts.
_FIELDS = ("entry_type", "durability", "key", "ledger_key_hash", "wasm_hash", "live_until_ledger", "ledger")
_SOONEST_FIRST = {"sort": "expiry_ledger", "order": "asc"}
_sort_key = itemgetter("expiry_ledger", "contract_id", "ledger_key_hash")


class LifetimePaging(Paging):
    expired: bool | None = None
    """`false` lists only what is live, and `true` only what is not known to be."""


def _code_key(reader: TableReader, contract: str) -> str | None:
    """Returns the `ledger_key_hash` of the WASM that the contract runs, or None if it has none or that is not known."""
    wasm_hash = reader.wasm_hash(contract)
    return wasm_hash and hashlib.sha256(_CONTRACT_CODE + bytes.fromhex(wasm_hash)).hexdigest()


def list_lifetimes(reader: TableReader, paging: LifetimePaging, contract: str) -> Listing:
    """Returns a page of the lifetimes of a contract's entries and of its code, those that end soonest first."""
    if paging.offset or paging.sort or paging.order == "desc":
        raise BadRequestError("this list goes soonest first, and takes no `offset`, `sort` or descending `order`")
    if (now := reader.newest_ledger(_TABLE)) is None:
        unknown = {"as_of_ledger": None, "instance": None, "code": None, "not_indexed": ["instance", "code"]}
        hint = reader.page(_TABLE, Paging(limit=1), contract=contract).coverage.hint
        return Listing([], None, ListCoverage(None, is_complete=False, hint=hint), {"contract_id": contract, **unknown})
    bounds = {None: {}, False: {"min_expiry_ledger": now + 1}, True: {"max_expiry_ledger": now}}[paging.expired]
    if repeated := bounds.keys() & paging.column_filters.keys():
        raise BadRequestError(f"give `expired` or `{min(repeated)}`, not both")
    paging = paging.model_copy(update=bounds | _SOONEST_FIRST)
    listing, code_key = reader.page(_TABLE, paging, contract=contract), _code_key(reader, contract)
    if code_key and code_key in _as_list(paging.column_filters.get("ledger_key_hash", code_key)):
        listing = _with_code(reader, listing, paging.model_copy(update={"ledger_key_hash": code_key}))

    def first_row(**filters: str) -> Row | None:
        found = reader.page(_TABLE, Paging.model_validate(filters)).rows
        return _shown(reader, found[0], contract, now) if found else None

    vital = {
        "instance": first_row(contract_id=contract, entry_type="instance"),
        "code": first_row(ledger_key_hash=code_key) if code_key else None,
    }
    needed = ["instance"] if reader.is_asset(contract) else ["instance", "code"]
    not_indexed = [name for name in needed if vital[name] is None]
    return replace(
        listing,
        rows=[_shown(reader, row, contract, now) for row in listing.rows],
        coverage=replace(listing.coverage, is_complete=listing.coverage.is_complete and not not_indexed),
        extra={"contract_id": contract, "as_of_ledger": now, **vital, "not_indexed": not_indexed},
    )


def _as_list(given: object) -> list[object]:
    return given if isinstance(given, list) else [given]


def _with_code(reader: TableReader, entries: Listing, of_code: Paging) -> Listing:
    """Returns a page of a contract's entries with its code's row put in, if that sorts within the page."""
    code = reader.page(_TABLE, of_code)
    if not code.rows:
        return entries
    if entries.next_cursor:
        next_page = of_code.model_copy(update={"after": Paging.model_validate({"after": entries.next_cursor}).after})
        if reader.page(_TABLE, next_page).rows:
            return entries
    pairs = zip([*entries.rows, *code.rows], [*entries.cursors(), *code.cursors()], strict=True)
    merged = sorted(pairs, key=lambda pair: _sort_key(pair[0]))
    rows, cursors = (list(part) for part in zip(*merged[: of_code.limit], strict=True))
    next_cursor = cursors[-1] if len(merged) > of_code.limit else entries.next_cursor
    return replace(entries, rows=rows, next_cursor=next_cursor, cursors=cursors.copy)


def _is_current(reader: TableReader, row: Row, contract: str | None, now: int) -> bool:
    """Returns whether every ledger since the row's is indexed, so that no later change can have been missed."""
    indexed = reader.indexed_ledgers(_TABLE, contract).span_of(row["ledger"])
    return row["ledger"] >= now or (indexed is not None and indexed.last >= now)


def _shown(reader: TableReader, row: Row, contract: str, now: int) -> Row:
    """Returns a row as the route gives it, with its `status` at the ledger `now`."""
    live_until = row["live_until_ledger"]
    if live_until is not None and live_until >= now:
        status = "live"
    elif not _is_current(reader, row, contract, now):
        status = "unknown"  # A ledger that is not indexed may have extended or restored it.
    else:
        status = "archived" if live_until is None else "expired"
    ledgers_left = live_until - now if status == "live" else None
    return {name: row[name] for name in _FIELDS} | {"status": status, "ledgers_left": ledgers_left}


@route(
    "/contracts/<contract_id>/lifetimes",
    parameters=LifetimePaging,
    response=shapes.Lifetimes,
    filtered_table=_TABLE,
    tag="Storage",
)
def _lifetimes_route(reader: TableReader, paging: LifetimePaging, contract_id: str) -> Listing:
    """A page of a contract's storage entries, instance and code, those that expire soonest first."""
    return list_lifetimes(reader, paging, contract_id)


class _Arguments(LifetimePaging):
    contract_id: ContractId


@tool(_Arguments, filtered_table=_TABLE)
def get_contract_lifetimes(reader: TableReader, arguments: _Arguments) -> Row:
    """A contract's storage entries, instance and code, those that expire soonest first."""
    listing = list_lifetimes(reader, arguments, arguments.contract_id)
    return listing.page("lifetimes") | listing.completeness()


def _resolve(reader: TableReader, arguments: Row, filters: Row) -> Listing:
    renamed = {"contractId": "contract_id", "first": "limit"}
    asked = _Arguments.model_validate(filters | {renamed.get(name, name): value for name, value in arguments.items()})
    return list_lifetimes(reader, asked, asked.contract_id)


def _expiry_searches(reader: TableReader, contract: str | None, window: ExpiryWindow) -> list[Row]:
    """Returns the searches that together find each lifetime which may have entered the window."""
    changed = {"sort": "ledger", "order": "asc"}
    first = max(window.first, window.previous.last + 1) if window.previous else window.first
    searches: list[Row] = []
    if first <= window.last:
        searches.append(_SOONEST_FIRST | {"min_expiry_ledger": first + 1, "max_expiry_ledger": window.last + 1})
    if window.previous:
        searches.append(changed | {"from_ledger": window.previous.ledger + 1})
    elif window.is_late:
        searches.append(changed | {"from_ledger": window.first + 1, "change_type": "evicted"})
    if contract is None:
        return searches
    code_key = _code_key(reader, contract)
    of_code = [{"ledger_key_hash": code_key}] if code_key else []
    return [*(search | {"contract_id": contract} for search in searches), *of_code]


def _expiry_warning(reader: TableReader, row: Row, window: ExpiryWindow) -> Row | None:
    """Returns the fields of the warning for a row, or None if its lifetime does not end in the window."""
    live_until = row["live_until_ledger"]
    if row["change_type"] == "evicted" and window.is_late:
        # It may have expired while no warnings were being sent, and only the row before the eviction says when.
        versions = reader.history(_TABLE, KeyRules(identity=["ledger_key_hash"])).versions(row, 2, None)
        live_until = versions[-1]["live_until_ledger"]
    if live_until is None or not window.first <= live_until <= window.last:
        return None
    contract = row["contract_id"] or None
    is_current = _is_current(reader, row, contract, window.ledger)
    fields = {name: row[name] for name in _FIELDS}
    return {"contract_id": contract, **fields, "live_until_ledger": live_until, "complete": is_current}


EXTENSIONS: list[ApiExtension] = [
    _lifetimes_route,
    get_contract_lifetimes,
    GraphQLField(
        "contractLifetimes",
        "Lifetime",
        """entryType: String! durability: String! key: JSON ledgerKeyHash: String! wasmHash: String
           liveUntilLedger: Long ledger: Int! status: String! ledgersLeft: Long""",
        _resolve,
        arguments={"contractId": "String!", "expired": "Boolean"},
        filtered_table=_TABLE,
        excluded_filters=["contract_id"],
        is_paged=True,
    ),
    ExpirySource(_TABLE, _expiry_searches, _expiry_warning),
    FilterRules(
        "lifetime_history",
        {
            "change_type": formats.CHANGE_TYPE,
            "durability": formats.DURABILITY,
            "entry_type": TextFormat.one_of("instance", "data", "code"),
            "ledger_key_hash": formats.HASH,
            "wasm_hash": formats.HASH,
        },
    ),
]
