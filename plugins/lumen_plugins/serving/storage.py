"""Reads contract storage as of any ledger.

A contract's *instance* is the one entry that holds its code and its instance storage. The table `contract_state` has
the instance's changes, and `contract_data` those of every other entry.
"""

import re
from dataclasses import replace
from typing import Annotated

from lumen_etl.plugin.api import (
    AsOf,
    AsOfPaging,
    Creation,
    FetchedInstance,
    History,
    KeyRules,
    Listing,
    NotFoundError,
    Parameters,
    Row,
    RowFinder,
    TableReader,
    clamped,
)

# An evicted persistent entry is archived, and can be restored. An evicted temporary one is gone.
ENTRY_RULES = KeyRules(
    identity=["ledger_key_hash"],
    constant=["label", "key", "ledger_key_hash"],
    deleted_when=[{"change_type": "removed"}, {"change_type": "evicted", "durability": "temporary"}],
)
_INSTANCE_RULES = KeyRules(identity=[])
_KEY_FIELDS = ("key_hash", "ledger_key_hash", "key", "durability", "label")


class StateFilters(Parameters):
    limit: Annotated[int, clamped(200)] = 1
    ledger: AsOf = None


class EntryFilters(Parameters):
    limit: Annotated[int, clamped(500)] = 1
    ledger: AsOf = None


def instance_versions(reader: TableReader, contract: str, filters: StateFilters) -> Listing:
    """Returns the contract's instance storage at each ledger that changed it, newest first.

    An instance that was fetched over RPC counts as one more version.
    """
    history, ledger = _history(reader, "contract_state_latest", _INSTANCE_RULES), filters.ledger
    newest = next(iter(history.newest(contract)), None)
    by_ledger = {row["ledger"]: row for row in (history.versions(newest, filters.limit, ledger) if newest else ())}
    seen_at = {changed_at: changed_at for changed_at in by_ledger}
    if fetched := _fetched_instance(reader, contract, newest, ledger):
        changed_at = fetched.modified_ledger
        for row in fetched.plugin_rows.get("contract_state", ()):
            by_ledger.setdefault(changed_at, row | {"ledger": changed_at, "created_at": fetched.read_at})
            seen_at[changed_at] = fetched.read_ledger
    ledgers = sorted(by_ledger, reverse=True)[: filters.limit]
    as_of = history.valid_at(contract, seen_at[ledgers[0]] if ledgers else None, ledger, "state of this contract")
    versions = [_version(by_ledger[changed_at], "storage") for changed_at in ledgers]
    return _versions_listing(history, contract, versions, as_of, {})


def _fetched_instance(
    reader: TableReader, contract: str, newest: Row | None, ledger: int | None
) -> FetchedInstance | None:
    """Returns the instance that was fetched over RPC, unless it can say nothing about `ledger`.

    `newest` is the instance's newest indexed change, if it has one.
    """
    fetched = reader.fetched_instances([contract]).get(contract)
    if fetched is None or ledger is None:
        return fetched
    if fetched.modified_ledger > ledger:
        return None
    # Retention keeps only the newest change, and may have dropped others that came after the fetch.
    has_changed_since = newest is not None and fetched.read_ledger < ledger < newest["ledger"]
    if has_changed_since and not reader.holds("contract_state", contract, fetched.read_ledger + 1):
        return None
    return fetched


def entry_versions(reader: TableReader, contract: str, key_hash: str, filters: EntryFilters) -> Listing:
    """Returns an entry's value at each ledger that changed it, newest first. Either hash of its key finds it."""
    history, key_hash = _history(reader, "contract_data_latest", ENTRY_RULES), key_hash.lower()
    found = []
    if re.fullmatch("[0-9a-f]{64}", key_hash):
        found = history.newest(contract, key_hash=key_hash) or history.newest(contract, ledger_key_hash=key_hash)
    rows = history.versions(found[0], filters.limit, filters.ledger) if found else []
    as_of = history.valid_at(contract, rows[0]["ledger"] if rows else None, filters.ledger, "such entry")
    return _versions_listing(history, contract, [_version(row, "value") for row in rows], as_of, _key_fields(found[0]))


def entries(reader: TableReader, contract: str, paging: AsOfPaging) -> Listing:
    """Returns a page of the contract's entries, each with its value. Raises NotFoundError if there is none at all."""
    history = _history(reader, "contract_data_latest", ENTRY_RULES)
    # Lumenqraph gives the most recently changed keys and has no second page, so our first page has those too.
    listing = history.page(paging, contract=contract, recent_first=True)
    if not listing.rows and not listing.next_cursor and not paging.after:
        matching = " that matches these filters" if paging.model_extra else ""
        hint = f". {listing.coverage.hint}" if listing.coverage.hint else ""
        raise NotFoundError(f"no storage entry of this contract{matching} is indexed{hint}")
    rows = [_key_fields(row) | _version(row, "value") | {"as_of_ledger": row["as_of_ledger"]} for row in listing.rows]
    return replace(listing, rows=rows, extra={"contract_id": contract, "count": len(rows), **listing.extra})


def find_creation(reader: RowFinder, contract: str) -> Creation | None:
    """Returns when the contract's instance was created, or None if that is not indexed."""
    columns, created = ["ledger", "wasm_hash"], {"contract_id": contract, "change_type": "created"}
    first = reader.first_ledger("contract_state", contract)
    rows = reader.find("contract_state", columns, ledger=first, **created) if first else []
    # Retention drops the history, but the latest table keeps an instance that has not changed since its creation.
    rows = rows or reader.find("contract_state_latest", columns, **created)
    return Creation(rows[0]["ledger"], has_wasm=bool(rows[0]["wasm_hash"])) if rows else None


def _history(reader: TableReader, table: str, rules: KeyRules) -> History:
    if not reader.has_table(table):
        raise NotFoundError("no storage has been indexed")
    return reader.history(table, rules)


def _key_fields(row: Row) -> Row:
    return {name: row[name] for name in _KEY_FIELDS}


def _version(row: Row, value_column: str) -> Row:
    """Returns a change as the API shows it. `deleted` or `archived` is added if the change took the entry away."""
    version = {"ledger": row["ledger"], value_column: row[value_column], "captured_at": row["created_at"]}
    if ENTRY_RULES.is_deletion(row):
        return version | {"deleted": True}
    return version | {"archived": True} if row["change_type"] == "evicted" else version


def _versions_listing(history: History, contract: str, versions: list[Row], as_of: int, key_fields: Row) -> Listing:
    """Returns the versions with the coverage of the ledgers from the oldest of them to `as_of`."""
    extra = {"contract_id": contract, **key_fields, "count": len(versions), "as_of_ledger": as_of}
    return Listing(versions, None, history.coverage(contract, versions[-1]["ledger"], as_of), extra)
