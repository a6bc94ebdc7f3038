"""Serves the pages of a transaction and of an event, and the search that leads to any page."""

import re
from collections.abc import Iterator

from flask import redirect, request, url_for
from werkzeug.wrappers import Response as Redirect

from lumen_api.backend import backend
from lumen_api.explorer.blueprint import render_page, routes
from lumen_api.explorer.panels import panels
from lumen_api.explorer.tabs import tokens_in
from lumen_api.http.errors import BadRequestError, NotFoundError, NotIndexedError
from lumen_api.http.parameters import TransactionFilters
from lumen_api.http.replies import Row, plain
from lumen_api.queries import events, transactions
from lumen_api.reader import Reader
from lumen_etl.chain.addresses import is_address, is_contract
from lumen_etl.chain.positions import parse_id
from lumen_etl.chain.ranges import Span
from lumen_etl.plugin.api import PanelRequest, SearchSection, TransactionSection
from lumen_etl.plugin.api.display import clipped

_MAX_SEARCH_CHARS = 80


@routes.get("/explorer/search")
def search() -> Redirect | str:
    """Redirects to the page of whatever the text names, or else renders what the plugins find for it."""
    text = request.args.get("q", "").strip()
    if is_contract(text.upper()):
        return redirect(url_for(".contract", contract_id=text.upper()))
    if is_address(text.upper()):
        return redirect(url_for(".account", address=text.upper()))
    if match := re.fullmatch("(?:0x)?([0-9a-f]{64})", text.lower()):
        return redirect(url_for(".transaction", tx_hash=match[1]))
    if parse_id(text):
        return redirect(url_for(".event", event_id=text))
    if text in backend().db.read(Reader.tables):
        return redirect(url_for(".table", name=text))
    results = panels().show_all(SearchSection, PanelRequest(text[:_MAX_SEARCH_CHARS], {}), {})
    if results.html.strip():
        return render_page("search", text=clipped(text, _MAX_SEARCH_CHARS), results=results)
    raise BadRequestError(
        f"nothing that is indexed matches “{clipped(text, _MAX_SEARCH_CHARS)}”. "
        "It is not a contract (C…), an account (G…), a transaction hash, an event id or a table."
    )


@routes.get("/explorer/transactions/<tx_hash>")
def transaction(tx_hash: str) -> str:
    listing = backend().db.read(events.transaction_events, tx_hash, TransactionFilters(limit=1000))
    rows, found, absence, sections = plain(listing.rows), None, None, None
    try:
        found = plain(backend().db.read(transactions.transaction, tx_hash).body)
    except (NotFoundError, NotIndexedError) as error:
        absence = error
    calls = list(_every_call(found["calls"])) if found else []
    tokens = tokens_in(backend(), rows + calls)
    if placed := found or next(iter(rows), None):
        sections = panels().show_all(TransactionSection, PanelRequest(tx_hash.lower(), {}, placed["ledger"]), tokens)
    variables = {"transaction": found, "absence": absence, "calls": calls, "rows": rows, "listing": listing}
    return render_page("transaction", tx_hash=tx_hash, tokens=tokens, sections=sections, **variables)


def _every_call(tree: list[Row]) -> Iterator[Row]:
    for call in tree:
        yield call
        yield from _every_call(call["calls"])


@routes.get("/explorer/events/<event_id>")
def event(event_id: str) -> str:
    row = plain(backend().db.read(_find_event, event_id))
    return render_page("event", row=row, tokens=tokens_in(backend(), [row]))


def _find_event(reader: Reader, event_id: str) -> object:
    """Returns the event, or raises an error that tells "there is none" from "its ledger is not indexed"."""
    try:
        return events.event(reader, event_id)
    except NotFoundError:
        place = parse_id(event_id)
        if place and not reader.list_coverage("events", None, Span(place[0], place[0]), bounded_below=True).is_complete:
            raise NotIndexedError(f"ledger {place[0]} is not indexed for every contract") from None
        raise
