"""Loads what every contract's page has, whatever the plugins: events, calls, the interface and simulation."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from flask import request

from lumen_api.backend import Backend
from lumen_api.explorer import charts, formatting, live
from lumen_api.explorer.event_names import name_filters
from lumen_api.http.errors import to_api_error
from lumen_api.http.parameters import Call, Paging
from lumen_api.http.replies import ListCoverage, Listing, Row, plain
from lumen_api.queries import calls, interfaces, tables
from lumen_api.queries.completeness import WHOLE_LEDGERS_HINT
from lumen_api.queries.lookups import describe_tokens
from lumen_api.reader import Reader
from lumen_etl.chain.ranges import FIRST_LEDGER
from lumen_etl.contracts.diff import signature
from lumen_etl.contracts.spec import Type
from lumen_etl.plugin.api import FormField, PanelRequest
from lumen_etl.store.schema.tables import CALLS, EVENTS

_TEXT_TYPES = {"String", "Symbol", "Bytes", "BytesN", "Address", "MuxedAddress"}
_FAILURES_GROUPED, _EVENTS_IN_OVERVIEW = 100, 5
_FAILURE_LEDGERS = 17_280  # Failures have no index, so the overview searches only about a day for them.


class CoreTab(NamedTuple):
    label: str
    template: str
    load: Callable[[Backend, PanelRequest], Row]
    """Returns the template's variables, as a plugin's panel does."""
    fields: Sequence[FormField] = ()


def tokens_in(backend: Backend, rows: Iterable[Row]) -> dict[str, Row]:
    """Returns the description of each token among the contracts of these events or calls."""
    return backend.db.read(describe_tokens, [row["contract_id"] for row in rows])


def _page_of_calls(reader: Reader, contract: str, paging: Paging) -> Listing:
    if not reader.has_detail_table(CALLS.name):
        return Listing([], None, ListCoverage(None, is_complete=False, hint=WHOLE_LEDGERS_HINT))
    return tables.rows(reader, CALLS.name, contract, paging)


def _read_overview(reader: Reader, contract: str) -> Row:
    """Returns the contract's newest events, and its recent failures grouped by function and reason."""
    paging = Paging.model_validate({"successful": False, "limit": _FAILURES_GROUPED})
    newest, indexed = _page_of_calls(reader, contract, Paging(limit=1)), reader.list_coverage(EVENTS.name, None).ledgers
    if newest.rows and indexed:
        paging.from_ledger = max(newest.rows[0]["ledger"] - _FAILURE_LEDGERS, indexed.first)
    failures = _page_of_calls(reader, contract, paging)
    by_reason: dict[tuple[str, str], list[Row]] = {}
    for call in plain(failures.rows):
        by_reason.setdefault((call["function"], formatting.failure_reason(call)), []).append(call)
    events = tables.rows(reader, EVENTS.name, contract, Paging(limit=_EVENTS_IN_OVERVIEW))
    return {
        "failures": failures,
        "reasons": sorted(by_reason.values(), key=len, reverse=True),
        "events": events,
        "rows": plain(events.rows),
    }


def _load_overview(backend: Backend, panel: PanelRequest) -> Row:
    return backend.db.read(_read_overview, panel.address)


def _read_events(reader: Reader, panel: PanelRequest) -> Row:
    """Returns a page of a contract's events, its chart, and the cursor from which the browser streams new events."""
    contract, paging = panel.address, panel.parameters(Paging)
    meaning = name_filters(reader, contract, name := panel.query.get("event_name", "").strip())[0]
    cursor = live.cursor_after_stored(reader, contract)
    last = cursor.ledger - 1 if cursor else None  # Later events reach the browser through its stream.
    listing = tables.rows(reader, EVENTS.name, contract, paging.model_copy(update={"to_ledger": last, **meaning}))
    # The stream reports changes to any ledger from its cursor's origin on, so that must be the page's first ledger.
    origin = listing.rows[-1]["ledger"] if listing.rows and listing.next_cursor else FIRST_LEDGER
    return {
        "listing": listing,
        "rows": plain(listing.rows),
        "chart": None if paging.after or name else charts.events_chart(reader, contract),
        "is_live": not paging.after,
        "cursor": cursor and str(cursor._replace(origin=origin)),
        "max_rows": live.MAX_ROWS,
    }


def _load_events(backend: Backend, panel: PanelRequest) -> Row:
    return backend.db.read(_read_events, panel)


def _load_calls(backend: Backend, panel: PanelRequest) -> Row:
    paging = panel.parameters(Paging, "function", "caller")
    if outcome := panel.query.get("outcome"):
        paging.column_filters["successful"] = outcome != "failed"
    listing = backend.db.read(_page_of_calls, panel.address, paging)
    return {"listing": listing, "rows": plain(listing.rows)}


def _load_interface(backend: Backend, panel: PanelRequest) -> Row:
    """Returns a contract's versions, and its functions, events and types as signatures with their docs."""
    contract = panel.address
    interface = interfaces.interface_of(backend, contract).interface
    groups: dict[str, Any] = {
        "Functions": interface.functions,
        "Events": interface.events,
        "Types": interface.definitions,
    }
    return {
        "history": interfaces.history(backend, contract, interfaces.HistoryPaging(limit=20)).rows,
        "groups": {title: [(signature(entry), entry.doc) for entry in entries] for title, entries in groups.items()},
    }


def _load_simulation(backend: Backend, panel: PanelRequest) -> Row:
    """Returns the form's functions. For a POST it also makes the call, and adds its `outcome` or `failure`."""
    contract = panel.address
    interface = interfaces.callable_interface(backend, contract).interface
    functions = [function for function in interface.functions if not function.name.startswith("__")]
    function = interface.function(request.values.get("function", "")) or next(iter(functions), None)
    variables: Row = {"functions": functions, "function": function}
    if request.method == "POST" and function:
        args = [
            _parse_argument(field.type, request.form.get(f"arg{index}", ""))
            for index, field in enumerate(function.inputs)
        ]
        body = Call(function=function.name, args=args, source_account=request.form.get("source", "").strip() or None)
        try:
            run = calls.simulate if request.form.get("mode") == "simulate" else calls.call
            variables["outcome"] = plain(run(backend, contract, body))
            variables["tokens"] = tokens_in(backend, variables["outcome"].get("events", ()))
        except Exception as error:
            variables["failure"] = to_api_error(error)
    return variables


def _parse_argument(declared: Type, text: str) -> Any:
    """Returns a form field as an argument: unchanged if its type is text, and otherwise as JSON if it parses."""
    if declared.kind == "Option":
        return _parse_argument(declared.parts[0], text) if text.strip() else None
    if declared.kind not in _TEXT_TYPES:
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return text if declared.kind == "String" else text.strip()


CORE_OVERVIEW = CoreTab("Overview", "overview.html", _load_overview)
"""It follows the plugins' sections."""
_CALL_FIELDS = (
    FormField("function", "Function"),
    FormField("caller", "Caller"),
    FormField("outcome", "Outcome", ["succeeded", "failed"]),
)
CORE_TABS = {
    "events": CoreTab("Events", "events.html", _load_events, [FormField("event_name", "Event name")]),
    "calls": CoreTab("Calls", "calls.html", _load_calls, _CALL_FIELDS),
    "interface": CoreTab("Interface", "interface.html", _load_interface),
    "call": CoreTab("Simulate", "simulate.html", _load_simulation),
}
LEADING_TABS = ("events", "calls")
"""These come before the plugins' tabs, and the others after."""
