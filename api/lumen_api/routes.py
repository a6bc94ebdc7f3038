"""The routes that serve indexed data."""

import re

from flask import Blueprint, Response, request

from lumen_api import queries
from lumen_api.backend import backend
from lumen_api.errors import BadRequestError, NotFoundError
from lumen_api.parameters import (
    ContractPaging,
    EventFilters,
    Paging,
    TransactionFilters,
    TransferFilters,
    checked_contract,
    parsed,
)
from lumen_api.replies import page_body, reply
from lumen_etl.addresses import is_contract

data = Blueprint("data", __name__)


@data.get("/contracts")
def contracts() -> Response:
    """Every contract with events, busiest first. A page if `limit` or `after` is given."""
    if "limit" not in request.args and "after" not in request.args:
        return reply(backend().read(lambda connection: queries.contracts(connection, None, None)))
    paging = parsed(ContractPaging)
    if paging.after and not is_contract(paging.after):
        raise BadRequestError("after: not a cursor; pass the next_cursor of the page before")
    rows = backend().read(lambda connection: queries.contracts(connection, paging.limit + 1, paging.after or None))
    return reply(page_body(rows[: paging.limit], rows[-2]["contract_id"] if len(rows) > paging.limit else None))


@data.get("/contracts/<contract_id>/events")
def contract_events(contract_id: str) -> Response:
    """A page of a contract's events, newest first."""
    contract, filters, size = checked_contract(contract_id), parsed(EventFilters), backend().database.segment_ledgers
    page = backend().read(lambda connection: queries.contract_events(connection, size, contract, filters))
    return _paged_reply(page_body(*page), filters)


@data.get("/transfers")
@data.get("/contracts/<contract_id>/transfers")
def transfers(contract_id: str | None = None) -> Response:
    """Token movements, newest first. A page if `after` is given, even empty."""
    contract = checked_contract(contract_id) if contract_id else None
    filters, size, paged = parsed(TransferFilters), backend().database.segment_ledgers, "after" in request.args
    rows, cursor = backend().read(
        lambda connection: queries.transfers(connection, size, contract, filters, paged=paged)
    )
    return _paged_reply(page_body(rows, cursor) if paged else rows, filters)


@data.get("/events/<event_id>")
def event(event_id: str) -> Response:
    """One event."""
    if (row := backend().read(lambda connection: queries.event(connection, event_id))) is None:
        raise NotFoundError("no such event")
    return reply(row)


@data.get("/transactions/<tx_hash>/events")
def transaction_events(tx_hash: str) -> Response:
    """A transaction's events, in chain order."""
    if not re.fullmatch("[0-9a-fA-F]{64}", tx_hash):
        raise BadRequestError("invalid transaction hash: expected 64 hex digits")
    filters, size, wanted = parsed(TransactionFilters), backend().database.segment_ledgers, bytes.fromhex(tx_hash)
    rows = backend().read(lambda connection: queries.transaction_events(connection, size, wanted, filters))
    shown = rows[: filters.limit]
    return reply({"tx_hash": wanted.hex(), "count": len(shown), "data": shown, "has_more": len(rows) > len(shown)})


def _paged_reply(body: object, paging: Paging) -> Response:
    response = reply(body)
    if paging.offset:
        response.headers["Deprecation"] = "true"
    return response
