"""The explorer's routes."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from apiflask import APIBlueprint
from flask import (
    Response,
    abort,
    g,
    get_template_attribute,
    redirect,
    render_template,
    request,
    send_from_directory,
    url_for,
)
from werkzeug.wrappers import Response as Redirect

from lumen_api.access.guard import KEY_COOKIE, gate, needs
from lumen_api.backend import backend
from lumen_api.explorer import charts, spelling, tabs
from lumen_api.feed import streams
from lumen_api.feed.events import after_event, events_of
from lumen_api.feed.pages import FeedResult
from lumen_api.http.errors import ApiError, BadRequestError, UnauthorizedError, explained
from lumen_api.http.parameters import ContractPaging, Paging, TransactionFilters
from lumen_api.http.replies import Row, plain
from lumen_api.queries import events, storage, tables
from lumen_api.queries.health import read_health
from lumen_api.reader import Reader
from lumen_etl.chain.addresses import is_address, is_contract, is_muxed_account, split_muxed
from lumen_etl.chain.networks import SIMULATED_PASSPHRASE
from lumen_etl.chain.positions import parse_id
from lumen_etl.config.settings import host_and_port
from lumen_etl.formats.feed import encode_frame

routes = APIBlueprint(
    "explorer",
    __name__,
    enable_openapi=False,
    template_folder="templates",
)

_POLICY = "default-src 'self'; img-src 'self' data:; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
_CONTRACTS_SHOWN, _MAX_PIECES = 15, 300

for _filter in spelling.FILTERS:
    routes.add_app_template_filter(_filter)
routes.add_app_template_test(spelling.is_strkey, "strkey")
routes.add_app_template_test(lambda value: isinstance(value, list), "list")


@routes.get("/explorer/static/<filename>")
@needs("nothing")
def static(filename: str) -> Response:
    return send_from_directory(Path(__file__).with_name("static"), filename)


@routes.after_request
def protect(response: Response) -> Response:
    response.headers["Content-Security-Policy"] = _POLICY
    if KEY_COOKIE in request.cookies and g.get("key", True) is None:  # It has been tried, and has ended.
        response.delete_cookie(KEY_COOKIE)
    return response


@routes.errorhandler(Exception)
def failed(cause: Exception) -> tuple[str, int, dict[str, str]]:
    error = explained(cause)
    page = render_template("error.html", error=error) if error.status >= 500 else _page("error", error=error)
    return page, error.status, dict(error.headers)


def _page(template: str, **values: Any) -> str:
    network = backend().db.identify().network
    simulated = bool(network and network.passphrase == SIMULATED_PASSPHRASE)
    return render_template(f"{template}.html", network=network, simulated=simulated, **values)


@routes.get("/")
@needs("nothing")
def home() -> str:
    try:
        gate().admit("read", is_counted=False)
    except ApiError as error:
        return _page("error", error=error)
    host, port = host_and_port(backend().settings.dagster_bind_addr)
    host = request.host.rsplit(":", 1)[0] if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    return _page("home", dagster=f"http://{host}:{port}/asset-groups", **backend().db.read(_status))


def _status(reader: Reader) -> Row:
    whole, coverage = reader.list_coverage("events", None).ledgers, []
    for spec in sorted(reader.tables().values(), key=lambda spec: (spec.name != "events", spec.name)) if whole else ():
        assert whole
        standing = reader.status(spec)
        held = standing.states.held
        parts = {"held": held, "skipped": standing.states.skipped, "gap": standing.gaps}
        drawn = {kind: charts.pieces(ranges, whole)[:_MAX_PIECES] for kind, ranges in parts.items()}
        coverage.append({"spec": spec, "pieces": drawn, "held": held.size, "missing": standing.gaps.size})
    contracts = events.contracts(reader, ContractPaging(limit=_CONTRACTS_SHOWN, sort="event_count")).rows
    known = storage.tokens(reader, {row["contract_id"] for row in contracts})
    return {
        "health": read_health(reader),
        "whole": whole,
        "coverage": coverage,
        "contracts": contracts,
        "tokens": known,
    }


@routes.post("/explorer/key")
@needs("nothing")
def remember_key() -> Redirect:
    text = request.form.get("key", "").strip()
    if gate().key_of(text) is None:
        gate().count_keyless()
        raise UnauthorizedError("that key is unknown, expired or revoked")
    response = redirect(url_for(".home"), 303)
    response.set_cookie(KEY_COOKIE, text, httponly=True, samesite="Strict", secure=request.is_secure)
    return response


@routes.get("/explorer/search")
def search() -> Redirect:
    text = request.args.get("q", "").strip()
    if is_contract(text.upper()):
        return redirect(url_for(".contract", contract_id=text.upper()))
    if is_address(text.upper()):
        return redirect(url_for(".account", address=text.upper()))
    if match := re.fullmatch("(?:0x)?([0-9a-f]{64})", text.lower()):
        return redirect(url_for(".transaction", tx_hash=match[1]))
    if parse_id(text):
        return redirect(url_for(".event", event_id=text))
    raise BadRequestError(
        f"“{spelling.clipped(text, 80)}” is not a contract (C…), an account (G…), a transaction hash or an event id"
    )


@routes.route("/explorer/contracts/<contract_id>", methods=["GET"])
@routes.route("/explorer/contracts/<contract_id>/<tab>", methods=["GET", "POST"])
def contract(contract_id: str, tab: str = "events") -> str:
    if tab not in tabs.TABS:
        abort(404)
    try:
        content = tabs.TABS[tab](backend(), contract_id)
    except ApiError as error:
        content = {"problem": error}
    known = backend().db.read(storage.tokens, {contract_id}) | content.pop("tokens", {})
    totals = backend().db.read(events.contract_totals, contract_id)
    return _page(
        "contract", contract=contract_id, tab=tab, tabs=list(tabs.TABS), totals=totals, tokens=known, **content
    )


@routes.get("/explorer/live/<contract_id>")
def live_events(contract_id: str) -> Response:
    """Rows for the top of a contract's event list."""
    draw = get_template_attribute("parts.html", "event_row")
    known = backend().db.read(storage.tokens, {contract_id})

    def frames(page: FeedResult) -> Iterator[bytes]:
        for row in plain(page.rows):
            yield encode_frame(json.dumps(str(draw(row, known))).encode(), id=row["event_id"])

    after = request.headers.get("last-event-id") or request.args.get("after", "")
    query = events_of(contract_id, {"event_name": name} if (name := request.args.get("event_name")) else {})
    return streams.stream(query, after_event(after), frames)


@routes.get("/explorer/accounts/<address>")
def account(address: str) -> str:
    paging, first = tabs.paging(Paging), Paging(limit=10)
    transfers = backend().db.read(tables.rows, "transfers", None, paging, party=(("from_addr", "to_addr"), address))
    owner = split_muxed(address)[0] if is_muxed_account(address) else address  # Only a payment has a muxed id.
    swaps = backend().db.read(tables.rows, "swaps", None, first, party=(("sender",), owner))
    balances = backend().db.read(storage.balances, None, owner, storage.ValuePaging(limit=25, sort="ledger"))
    known = tabs.tokens_in(backend(), [*transfers.rows, *swaps.rows, *balances.rows])
    return _page("account", address=address, transfers=transfers, swaps=swaps, balances=balances, tokens=known)


@routes.get("/explorer/transactions/<tx_hash>")
def transaction(tx_hash: str) -> str:
    listing = backend().db.read(events.transaction_events, tx_hash, TransactionFilters(limit=1000))
    rows = plain(listing.rows)
    return _page("transaction", tx_hash=tx_hash, rows=rows, listing=listing, tokens=tabs.tokens_in(backend(), rows))


@routes.get("/explorer/events/<event_id>")
def event(event_id: str) -> str:
    row = plain(backend().db.read(events.event, event_id))
    return _page("event", row=row, tokens=tabs.tokens_in(backend(), [row]))
