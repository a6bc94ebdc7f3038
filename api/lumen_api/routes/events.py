"""Defines the routes that list contracts and their events, and those of one transaction."""

from apiflask import APIBlueprint
from flask import Response, request

from lumen_api.backend import backend
from lumen_api.database_access import DatabaseAccess
from lumen_api.http import shapes
from lumen_api.http.parameters import ContractPaging, Paging, TransactionFilters
from lumen_api.http.query_strings import FILTERED_TABLE, with_every_value
from lumen_api.http.replies import PageBody, page_reply, reply
from lumen_api.queries import events, stats, tables, transactions
from lumen_api.shortcut import has_shortcut

routes = APIBlueprint("events", __name__)


@routes.get("/contracts")
@routes.input(ContractPaging, "query", "paging")
@routes.output(shapes.array_or_page_of(shapes.Contract))
def contracts(paging: ContractPaging) -> Response:
    """Every contract with events, busiest first. If a parameter is given, a page in the order of their ids."""
    is_paged = bool(request.args)
    return page_reply(backend().db.read(events.contracts, paging if is_paged else None), bare=not is_paged)


def _page_of_events(db: DatabaseAccess, paging: Paging, contract_id: str) -> PageBody:
    # A page without filters is quick, so it is worth saving it a round trip.
    read = db.read_page if tables.is_plain(paging) else db.read
    return PageBody.of(read(tables.rows, "events", contract_id, paging))


@routes.get("/contracts/<contract_id>/events")
@routes.input(Paging, "query", "paging")
@routes.output(shapes.page_of(shapes.Event))
@routes.doc(extensions={FILTERED_TABLE: "events"})
@has_shortcut(_page_of_events)
def contract_events(contract_id: str, paging: Paging) -> Response:
    """A page of a contract's events."""
    return _page_of_events(backend().db, with_every_value(paging), contract_id).reply(offset=paging.offset)


@routes.get("/contracts/<contract_id>/stats")
@routes.input(stats.StatsFilters, "query", "filters")
@routes.output(shapes.Stats)
def contract_stats(contract_id: str, filters: stats.StatsFilters) -> Response:
    """A contract's events, counted by time or by ledger."""
    listing = backend().db.read(stats.stats, contract_id, filters)
    return reply({"data": listing.rows, **listing.extra}, coverage=listing.coverage)


@routes.get("/events/<event_id>")
@routes.output(shapes.Event)
def event(event_id: str) -> Response:
    """One event."""
    return reply(backend().db.read(events.event, event_id))


@routes.get("/transactions/<tx_hash>")
@routes.output(shapes.Transaction)
def transaction(tx_hash: str) -> Response:
    """A transaction, failed or not, with the tree of its contract calls."""
    body, coverage = backend().db.read(transactions.transaction, tx_hash)
    return reply(body, coverage=coverage)


@routes.get("/transactions/<tx_hash>/events")
@routes.input(TransactionFilters, "query", "filters")
@routes.output(shapes.TransactionEvents)
@routes.doc(extensions={FILTERED_TABLE: "events"})
def transaction_events(tx_hash: str, filters: TransactionFilters) -> Response:
    """A transaction's events, in chain order."""
    listing = backend().db.read(events.transaction_events, tx_hash, with_every_value(filters))
    return reply(listing.extra, coverage=listing.coverage)
