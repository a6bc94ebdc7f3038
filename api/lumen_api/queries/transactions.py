"""Reads one transaction with the tree of its contract calls.

The outermost call is in the transaction itself. *Inner* calls are known only from *diagnostics*, which a node need not
record.
"""

from typing import Literal

from lumen_api.http.parameters import MAX_LIMIT, TransactionFilters, checked_tx_hash
from lumen_api.queries import events, tables
from lumen_api.reader import Reader
from lumen_etl.chain.ranges import Span
from lumen_etl.plugin.api import ListCoverage, NotFoundError, NotIndexedError, Paging, Reply, Row, plain
from lumen_etl.store.schema.tables import CALLS, TRANSACTIONS

InnerCalls = Literal["complete", "partial", "unknown"]


def transaction(reader: Reader, tx_hash: str) -> Reply:
    """Returns a transaction's row with its `calls`, in which each call has the `calls` that it made.

    Raises NotFoundError if the indexed ledgers do not have it, and NotIndexedError if they may.
    """
    row = _find(reader, checked_tx_hash(tx_hash))
    ledger = row["ledger"]
    inner_calls = _inner_calls(reader, row)
    paging = Paging.model_validate({"tx_hash": row["tx_hash"], "ledger": ledger, "order": "asc", "limit": MAX_LIMIT})
    calls, next_cursor = list[Row](), None
    if reader.has_detail_table(CALLS.name):
        listing = tables.rows(reader, CALLS.name, None, paging)
        calls, next_cursor = listing.rows, listing.next_cursor
    body = row | {"calls": _as_tree(calls), "inner_calls": inner_calls, "calls_next_cursor": next_cursor}
    return Reply(body, ListCoverage(Span(ledger, ledger), is_complete=inner_calls == "complete"))


def _find(reader: Reader, tx_hash: str) -> Row:
    """Returns the transaction's row, or raises an error that tells "none" from "not indexed"."""
    advice = ""
    if reader.has_detail_table(TRANSACTIONS.name):
        paging = Paging.model_validate({"tx_hash": tx_hash, "limit": 1})
        listing = tables.rows(reader, TRANSACTIONS.name, None, paging, may_stop_early=False)
        if listing.rows:
            return listing.rows[0]
        if listing.coverage.is_complete:
            raise NotFoundError(
                f"there is no such transaction in ledgers {listing.coverage.ledgers}; "
                "a fee bump is found only by its outer hash"
            )
        advice = f". {listing.coverage.hint}" if listing.coverage.hint else ""
    if found := events.transaction_events(reader, tx_hash, TransactionFilters(limit=1)).rows:
        problem = f"only the events of this transaction are indexed; backfill ledger {found[0]['ledger']}"
    else:
        problem = "no such transaction is indexed, but transactions are missing for some ledgers or contracts"
    raise NotIndexedError(problem + advice)


def _inner_calls(reader: Reader, row: Row) -> InnerCalls:
    """Returns whether all of a transaction's inner calls are stored, those of some contracts, or maybe none."""
    operations, ledger = plain(row["operation_types"]), row["ledger"]
    if operations is not None and "invoke_host_function" not in operations:
        return "complete"
    if not reader.has_detail_table(CALLS.name) or reader.without_diagnostics(None).span_of(ledger):
        return "unknown"
    return "complete" if reader.covered(CALLS, None).span_of(ledger) else "partial"


def _as_tree(calls: list[Row]) -> list[Row]:
    """Nests calls that are in the order in which they were made, and returns the outermost ones.

    A contract filter can leave out a call's parent. The call then goes under the transaction's own call if that is
    stored, and otherwise to the top.
    """
    outermost: list[Row] = []
    last_at_depth: dict[int, Row] = {}
    for call in calls:
        call["calls"] = []
        parent = last_at_depth.get(call["depth"] - 1)
        if parent is None or parent["contract_id"] != call["caller"]:
            parent = last_at_depth.get(0)
        (parent["calls"] if parent else outermost).append(call)
        last_at_depth[call["depth"]] = call
    return outermost
