"""Defines the explorer's routes. Plugins add tabs to a contract's page, and make up an address's page."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from apiflask import APIBlueprint, APIFlask
from flask import (
    Response,
    abort,
    current_app,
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
from lumen_api.explorer import charts, formatting, tabs
from lumen_api.explorer.panels import Panels
from lumen_api.extensions import Extensions
from lumen_api.feed import streams
from lumen_api.feed.events import after_event, events_of
from lumen_api.feed.pages import FeedResult
from lumen_api.http.errors import ApiError, BadRequestError, UnauthorizedError, to_api_error
from lumen_api.http.parameters import ContractPaging, TransactionFilters
from lumen_api.http.replies import Row, plain
from lumen_api.queries import events, transactions
from lumen_api.queries.health import read_health
from lumen_api.queries.lookups import describe_tokens
from lumen_api.queries.plugin_reader import run_handler
from lumen_api.reader import Reader
from lumen_etl.chain.addresses import is_address, is_contract
from lumen_etl.chain.networks import SIMULATED_PASSPHRASE
from lumen_etl.chain.positions import parse_id
from lumen_etl.config.settings import host_and_port
from lumen_etl.formats.feed import encode_frame
from lumen_etl.plugin.api import NotFoundError, NotIndexedError, PanelRequest, TableReader
from lumen_etl.plugin.api.display import clipped

routes = APIBlueprint(
    "explorer",
    __name__,
    enable_openapi=False,
    template_folder="templates",
)

_POLICY = "default-src 'self'; img-src 'self' data:; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
_CONTRACTS_SHOWN, _MAX_COVERAGE_BARS = 15, 300

for _name, _filter in formatting.FILTERS.items():
    routes.add_app_template_filter(_filter, _name)
routes.add_app_template_test(formatting.is_strkey, "strkey")
routes.add_app_template_test(lambda value: isinstance(value, list), "list")


def install(app: APIFlask, extensions: Extensions) -> None:
    """Adds the explorer to the application, with the tabs and sections that plugins declare."""
    app.register_blueprint(routes)
    app.extensions["lumen_panels"] = Panels.compile(extensions, app.jinja_env, tabs.CORE_TABS)


def _panels() -> Panels:
    return cast(Panels, current_app.extensions["lumen_panels"])


@routes.get("/explorer/static/<filename>")
@needs("nothing")
def static(filename: str) -> Response:
    return send_from_directory(Path(__file__).with_name("static"), filename)


@routes.after_request
def protect(response: Response) -> Response:
    """Forbids foreign scripts and frames, and deletes a key's cookie once the key no longer works."""
    response.headers["Content-Security-Policy"] = _POLICY
    if KEY_COOKIE in request.cookies and g.get("key", True) is None:  # The key was looked up, and is not usable.
        response.delete_cookie(KEY_COOKIE)
    return response


@routes.errorhandler(Exception)
def render_error(cause: Exception) -> tuple[str, int, dict[str, str]]:
    error = to_api_error(cause)
    page = render_template("error.html", error=error) if error.status >= 500 else _render("error", error=error)
    return page, error.status, dict(error.headers)


def _render(template: str, **values: Any) -> str:
    network = backend().db.identify().network
    simulated = bool(network and network.passphrase == SIMULATED_PASSPHRASE)
    return render_template(f"{template}.html", network=network, simulated=simulated, **values)


@routes.get("/")
@needs("nothing")
def home() -> str:
    try:
        gate().admit("read", is_counted=False)
    except ApiError as error:
        return _render("error", error=error)
    host, port = host_and_port(backend().settings.dagster_bind_addr)
    host = request.host.rsplit(":", 1)[0] if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    return _render("home", dagster=f"http://{host}:{port}/asset-groups", **backend().db.read(_home_variables))


def _home_variables(reader: Reader) -> Row:
    """Returns the indexer's health, each table's coverage, and the busiest contracts."""
    whole, coverage = reader.list_coverage("events", None).ledgers, []
    for spec in sorted(reader.tables().values(), key=lambda spec: (spec.name != "events", spec.name)) if whole else ():
        assert whole
        status = reader.status(spec)
        held = status.states.held
        parts = {"held": held, "skipped": status.states.skipped, "gap": status.gaps}
        bars = {kind: charts.coverage_bars(ranges, whole)[:_MAX_COVERAGE_BARS] for kind, ranges in parts.items()}
        coverage.append({"spec": spec, "bars": bars, "held": held.size, "missing": status.gaps.size})
    contracts = events.contracts(reader, ContractPaging(limit=_CONTRACTS_SHOWN, sort="event_count")).rows
    tokens = describe_tokens(reader, {row["contract_id"] for row in contracts})
    return {
        "health": read_health(reader),
        "whole": whole,
        "coverage": coverage,
        "contracts": contracts,
        "tokens": tokens,
    }


@routes.post("/explorer/key")
@needs("nothing")
def remember_key() -> Redirect:
    """Stores the API key from the form in a cookie, which only the explorer's pages accept."""
    text = request.form.get("key", "").strip()
    if gate().key_of(text) is None:
        gate().count_keyless()
        raise UnauthorizedError("that key is unknown, expired or revoked")
    response = redirect(url_for(".home"), 303)
    response.set_cookie(KEY_COOKIE, text, httponly=True, samesite="Strict", secure=request.is_secure)
    return response


@routes.get("/explorer/search")
def search() -> Redirect:
    """Redirects to the page of whatever the text names."""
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
        f"“{clipped(text, 80)}” is not a contract (C…), an account (G…), a transaction hash or an event id"
    )


@routes.route("/explorer/contracts/<contract_id>", methods=["GET"])
@routes.route("/explorer/contracts/<contract_id>/<tab>", methods=["GET", "POST"])
def contract(contract_id: str, tab: str = "events") -> str:
    """Renders one tab of a contract's page. The tab is one of the API's own, or one that a plugin added."""
    plugin_tab = _panels().contract_tabs.get(tab)
    if plugin_tab is None and tab not in tabs.CORE_TABS:
        abort(404)
    tokens = backend().db.read(describe_tokens, [contract_id])
    try:
        if plugin_tab:
            loaded = run_handler(backend().db, plugin_tab.panel.load, PanelRequest(contract_id, request.args))
            content: Row = {"panel": plugin_tab.render(contract_id, loaded, tokens | loaded.get("tokens", {}))}
        else:
            content = tabs.CORE_TABS[tab](backend(), contract_id)
            tokens |= content.pop("tokens", {})
    except ApiError as error:
        content = {"problem": error}
    first_tab, *last_tabs = tabs.CORE_TABS
    names = [first_tab, *_panels().contract_tabs, *last_tabs]
    totals = backend().db.read(events.contract_totals, contract_id)
    return _render("contract", contract=contract_id, tab=tab, tabs=names, totals=totals, tokens=tokens, **content)


@routes.get("/explorer/live/<contract_id>")
def live_events(contract_id: str) -> Response:
    """Streams each new event of a contract as a rendered row, for the top of its event list."""
    render_row = get_template_attribute("parts.html", "event_row")
    tokens = backend().db.read(describe_tokens, {contract_id})

    def frames(page: FeedResult) -> Iterator[bytes]:
        for row in plain(page.rows):
            yield encode_frame(json.dumps(str(render_row(row, tokens))).encode(), id=row["event_id"])

    after = request.headers.get("last-event-id") or request.args.get("after", "")
    query = events_of(contract_id, {"event_name": name} if (name := request.args.get("event_name")) else {})
    return streams.stream(query, after_event(after), frames)


@routes.get("/explorer/accounts/<address>")
def account(address: str) -> str:
    sections, panel_request = _panels().account_sections.values(), PanelRequest(address, request.args)

    def load_all(reader: TableReader) -> list[Row]:
        return [section.panel.load(reader, panel_request) for section in sections]

    loaded = run_handler(backend().db, load_all)
    tokens = {contract: token for variables in loaded for contract, token in variables.get("tokens", {}).items()}
    html = [section.render(address, variables, tokens) for section, variables in zip(sections, loaded, strict=True)]
    return _render("account", address=address, sections=html)


@routes.get("/explorer/transactions/<tx_hash>")
def transaction(tx_hash: str) -> str:
    listing = backend().db.read(events.transaction_events, tx_hash, TransactionFilters(limit=1000))
    rows, found, absence = plain(listing.rows), None, None
    try:
        found = plain(backend().db.read(transactions.transaction, tx_hash).body)
    except (NotFoundError, NotIndexedError) as error:
        absence = error
    calls = list(_every_call(found["calls"])) if found else []
    variables = {"transaction": found, "absence": absence, "calls": calls, "rows": rows, "listing": listing}
    return _render("transaction", tx_hash=tx_hash, tokens=tabs.tokens_in(backend(), rows + calls), **variables)


def _every_call(tree: list[Row]) -> Iterator[Row]:
    for call in tree:
        yield call
        yield from _every_call(call["calls"])


@routes.get("/explorer/events/<event_id>")
def event(event_id: str) -> str:
    row = plain(backend().db.read(events.event, event_id))
    return _render("event", row=row, tokens=tabs.tokens_in(backend(), [row]))
