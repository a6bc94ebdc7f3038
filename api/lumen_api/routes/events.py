"""Contracts and their events."""

from apiflask import APIBlueprint
from flask import Response, request

from lumen_api import shapes
from lumen_api.backend import backend
from lumen_api.parameters import ContractPaging, EventFilters, TransactionFilters
from lumen_api.queries import events, stats
from lumen_api.replies import page_reply, reply

routes = APIBlueprint("events", __name__)


@routes.get("/contracts")
@routes.input(ContractPaging, "query", "paging")
@routes.output(shapes.array_or_page_of(shapes.Contract))
def contracts(paging: ContractPaging) -> Response:
    """Every contract with events, busiest first. A page if `limit` or `after` is given."""
    is_paged = "limit" in request.args or "after" in request.args
    return page_reply(backend().read(events.contracts, paging if is_paged else None), bare=not is_paged)


@routes.get("/contracts/<contract_id>/events")
@routes.input(EventFilters, "query", "filters")
@routes.output(shapes.page_of(shapes.Event))
def contract_events(contract_id: str, filters: EventFilters) -> Response:
    """A page of a contract's events."""
    read = backend().read_page if filters.model_fields_set <= {"limit", "after"} else backend().read
    return page_reply(read(events.contract_events, contract_id, filters), offset=filters.offset)


@routes.get("/contracts/<contract_id>/stats")
@routes.input(stats.StatsFilters, "query", "filters")
@routes.output(shapes.Stats)
def contract_stats(contract_id: str, filters: stats.StatsFilters) -> Response:
    """A contract's events, counted by time or by ledger."""
    listing = backend().read(stats.stats, contract_id, filters)
    return reply({"data": listing.rows, **listing.extra}, extent=listing.extent)


@routes.get("/events/<event_id>")
@routes.output(shapes.Event)
def event(event_id: str) -> Response:
    """One event."""
    return reply(backend().read(events.event, event_id))


@routes.get("/transactions/<tx_hash>/events")
@routes.input(TransactionFilters, "query", "filters")
@routes.output(shapes.TransactionEvents)
def transaction_events(tx_hash: str, filters: TransactionFilters) -> Response:
    """A transaction's events, in chain order."""
    listing = backend().read(events.transaction_events, tx_hash, filters)
    return reply(listing.extra, extent=listing.extent)
